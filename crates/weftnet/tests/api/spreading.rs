//! A client with several servers.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::broadcast::Receiver;
use tokio::time::sleep;
use weftnet::{
    Address, ConnectOptions, ConnectionOptions, ErrorKind, ListenOptions, Manager, PeerEvent, RemoteError, RpcClient,
    RpcServer, ServeOptions, Service,
};

use crate::common::{free_port, manager, start};
use crate::{in_time, until};

/// Its method `who` gives `index` after so many milliseconds.
fn answering(index: usize, millis: u64) -> Service {
    Service::new().method("who", move |(): (), _| async move {
        if millis > 0 {
            sleep(Duration::from_millis(millis)).await;
        }
        Ok(index)
    })
}

async fn serve(manager: &Manager, service: Service, options: impl Into<ServeOptions>) -> RpcServer {
    RpcServer::listen(manager, free_port(0), service, options).await.unwrap()
}

async fn dial_all(manager: &Manager, servers: &[RpcServer]) -> RpcClient {
    let addresses = servers.iter().map(RpcServer::address);
    let client = RpcClient::connect_to_all(manager, addresses, ConnectOptions::default()).await.unwrap();
    until(|| client.servers().len() == servers.len()).await;
    client
}

/// How many of the calls each of four servers has answered, and then how many have failed.
async fn shares(client: &RpcClient, calls: usize, callers: usize) -> [usize; 5] {
    let (started, shares) = (AtomicUsize::new(0), Mutex::new([0; 5]));
    let call_on = async |_| {
        while started.fetch_add(1, SeqCst) < calls {
            let index = client.call("who", &()).await.unwrap_or(4);
            shares.lock()[index] += 1;
        }
    };
    in_time(join_all((0..callers).map(call_on))).await;
    shares.into_inner()
}

#[tokio::test]
async fn a_broken_server_of_four_draws_a_quarter_at_most() {
    let usual = ServeOptions::default;
    for (callers, options) in [(32, usual()), (1, usual()), (32, usual().max_concurrent_calls(1))] {
        let manager = manager();
        let broken = Service::new().method("who", async |(): (), _| Err::<usize, _>(RemoteError::new("broken")));
        let services = [broken, answering(1, 1), answering(2, 1), answering(3, 1)];
        let servers = join_all(services.map(|service| serve(&manager, service, options.clone()))).await;
        let shares = shares(&dial_all(&manager, &servers).await, 200, callers).await;
        assert!((1..=50).contains(&shares[4]), "{callers} callers, {options:?}: {shares:?}");
    }
}

#[tokio::test]
async fn a_slow_server_gets_less() {
    for callers in [1, 8] {
        let manager = manager();
        let services = [answering(0, 100), answering(1, 0), answering(2, 0), answering(3, 0)];
        let servers = join_all(services.map(|service| serve(&manager, service, ServeOptions::default()))).await;
        let shares = shares(&dial_all(&manager, &servers).await, 80, callers).await;
        assert!((1..20).contains(&shares[0]) && shares[4] == 0, "{callers} callers: {shares:?}");
    }
}

#[tokio::test]
async fn a_server_that_is_not_ready_gets_calls_only_if_none_is() {
    let manager = manager();
    let options = |index| ServeOptions::default().ready(index == 0);
    let servers = join_all([0, 1].map(|index| serve(&manager, answering(index, 0), options(index)))).await;
    let client = dial_all(&manager, &servers).await;
    let readiness = |client: &RpcClient| Vec::from_iter(client.stats().servers.iter().map(|server| server.is_ready));
    assert_eq!(readiness(&client), [true, false]);
    assert_eq!(shares(&client, 20, 4).await, [20, 0, 0, 0, 0]);

    servers[0].set_ready(false);
    until(|| readiness(&client) == [false, false]).await;
    assert_eq!(shares(&client, 20, 4).await[4], 0);

    servers[1].set_ready(true);
    until(|| readiness(&client) == [false, true]).await;
    assert_eq!(shares(&client, 20, 4).await, [0, 20, 0, 0, 0]);
    assert_eq!(readiness(&dial_all(&manager, &servers).await), [false, true]);
}

#[tokio::test]
async fn changing_the_servers_fails_no_call() {
    let manager = manager();
    let servers = join_all([0, 1, 2].map(|index| serve(&manager, answering(index, 2), ServeOptions::default()))).await;
    let client = dial_all(&manager, &servers[..1]).await;
    for list in [&[1][..], &[1, 2], &[0], &[2], &[0, 1, 2], &[1]] {
        let under_way = start(shares(&client, 64, 16)).await;
        client.set_servers(list.iter().map(|index| servers[*index].address())).unwrap();
        assert_eq!(under_way.await[4], 0);
        until(|| (0..3).all(|index| servers[index].stats().clients == usize::from(list.contains(&index)))).await;
        until(|| client.servers().len() == list.len()).await;
        let shares = shares(&client, 12, 12).await;
        assert!((0..5).all(|index| (shares[index] > 0) == list.contains(&index)), "{list:?}: {shares:?}");
        assert_eq!(client.stats().servers.len(), list.len());
    }

    client.set_servers([""; 0]).unwrap();
    let unsent = client.method("who").timeout(Duration::from_millis(20)).call::<usize>(&()).await.unwrap_err();
    assert!(unsent.to_string().ends_with("the list of servers is empty"), "{unsent}");
    let waiting = start(client.call::<usize>("who", &())).await;
    assert_eq!((client.stats().waiting, client.servers()), (1, vec![]));
    assert_eq!(client.set_servers(["no port"]).unwrap_err().kind(), ErrorKind::InvalidInput);
    client.set_servers([servers[1].address()]).unwrap();
    assert_eq!(waiting.await.unwrap(), 1);
}

#[tokio::test]
async fn two_addresses_of_one_server_count_once() {
    let (manager, rails) = (manager(), [free_port(0), free_port(1)]);
    let admitted = std::sync::Arc::new(AtomicUsize::new(0));
    let counter = admitted.clone();
    let options = ListenOptions::default().admit_caller(move |_| counter.fetch_add(1, SeqCst) < usize::MAX);
    let server = RpcServer::listen(&manager, rails, answering(0, 0), options).await.unwrap();
    let client = RpcClient::connect_to_all(&manager, server.addresses(), ConnectOptions::default()).await.unwrap();
    until(|| admitted.load(SeqCst) == 2 && client.stats().servers.len() == 1 && server.stats().clients == 1).await;
    assert_eq!(client.servers().len(), 1);

    let mut events = client.events();
    for address in server.addresses() {
        client.set_servers([server.addresses()[0].clone(), server.addresses()[1].clone()]).unwrap();
        until(|| client.stats().servers.len() == 1).await;
        client.set_servers([address]).unwrap();
        assert_eq!(shares(&client, 4, 2).await, [4, 0, 0, 0, 0]);
    }
    assert!(events.try_recv().is_err(), "the connection is kept while any of its server's addresses is listed");
    assert_eq!(client.stats().servers[0].calls.succeeded, 8);
}

#[tokio::test]
async fn a_name_in_a_list_is_looked_up() {
    let manager = manager();
    let server =
        RpcServer::listen(&manager, "tcp://127.0.0.1:0", answering(0, 0), ServeOptions::default()).await.unwrap();
    let name = format!("tcp://localhost:{}", server.address().port());
    let client = RpcClient::connect_to_all(&manager, [&name], ConnectOptions::default()).await.unwrap();
    assert_eq!(shares(&client, 4, 2).await, [4, 0, 0, 0, 0]);
    assert_eq!(Vec::from_iter(client.servers().iter().map(Address::host)), ["127.0.0.1"]);
    server.close().await;
    let error = RpcClient::connect_to_all(&manager, [&name], ConnectOptions::default()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
}

/// Returns the events before the first that `is_awaited` holds for.
async fn events_before(events: &mut Receiver<PeerEvent>, is_awaited: impl Fn(&PeerEvent) -> bool) -> Vec<PeerEvent> {
    let mut earlier = Vec::new();
    loop {
        match in_time(events.recv()).await.unwrap() {
            event if is_awaited(&event) => return earlier,
            event => earlier.push(event),
        }
    }
}

#[tokio::test]
async fn events_tell_of_a_loss_of_each_reason_once_and_of_the_return() {
    let (manager, secret) = (manager(), || ConnectionOptions::default().secret("shared"));
    let first = serve(&manager, answering(0, 0), secret()).await;
    let address = first.address().clone();
    let client = RpcClient::connect(&manager, &address, secret()).await.unwrap();
    let (mut events, known_as) = (client.events(), client.servers().remove(0));
    first.close().await;
    assert!(matches!(in_time(events.recv()).await, Ok(PeerEvent::Disconnected(lost)) if lost == known_as));
    let has_failed_with = |kind| move |event: &_| matches!(event, PeerEvent::DialFailed(error) if error.kind() == kind);
    events_before(&mut events, has_failed_with(ErrorKind::Refused)).await;
    let status = client.stats().servers.remove(0);
    assert!(!status.is_connected && !status.is_ready && status.last_error.is_some());

    let dials = std::sync::Arc::new(AtomicUsize::new(0));
    let counter = dials.clone();
    let options = ListenOptions::from(secret()).admit_caller(move |_| counter.fetch_add(1, SeqCst) >= 3);
    let _second = RpcServer::listen(&manager, &address, answering(1, 0), options).await.unwrap();
    let failures = events_before(&mut events, |it| matches!(it, PeerEvent::Connected(at) if *at == known_as)).await;
    assert!(dials.load(SeqCst) == 4 && matches!(failures[..], [PeerEvent::DialFailed(_)]), "{failures:?}");
    assert_eq!(client.call::<usize>("who", &()).await.unwrap(), 1);
    assert!(client.stats().servers[0].last_error.is_none());
}
