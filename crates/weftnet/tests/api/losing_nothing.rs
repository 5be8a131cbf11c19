//! What default settings promise of calls and topics: nothing is lost, and no call or loop holds up another.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::runtime::Builder;
use tokio::time::sleep;
use weftnet::value::Array;
use weftnet::{
    ConnectOptions, ConnectionOptions, Delivery, ErrorKind, Gap, ItemSender, PublishOptions, Publisher, RemoteError,
    RpcClient, RpcServer, ServeOptions, Service, SubscribeOptions, Subscriber, WhenSlow,
};

use crate::common::{free_port, manager, start};

async fn served(service: Service, options: ConnectionOptions) -> (RpcClient, RpcServer) {
    let manager = manager();
    let server = RpcServer::listen(&manager, free_port(0), service, options.clone()).await.unwrap();
    (RpcClient::connect(&manager, server.address(), options).await.unwrap(), server)
}

/// Runs a future on a runtime and a thread of its own, so that its blocking holds up nothing else.
fn elsewhere<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> tokio::task::JoinHandle<T> {
    tokio::task::spawn_blocking(|| Builder::new_current_thread().enable_all().build().unwrap().block_on(future))
}

#[tokio::test]
async fn calls_that_hang_and_streams_that_stay_open_shut_out_no_call_and_are_dropped_when_given_up() {
    let running = Arc::new(());
    let (in_hang, in_follow) = (Arc::downgrade(&running), Arc::downgrade(&running));
    let hang = move |(): (), _| {
        let running = in_hang.upgrade();
        async move { pending::<Result<(), RemoteError>>().await.inspect(|()| drop(running)) }
    };
    let follow = move |(): (), _: ItemSender<()>, _| {
        let running = in_follow.upgrade();
        async move { pending::<Result<(), RemoteError>>().await.inspect(|()| drop(running)) }
    };
    let service = Service::new().method("hang", hang).stream("follow", follow).method("ping", async |(): (), _| Ok(()));
    let (client, _server) = served(service, ConnectionOptions::default()).await;
    let streams: Vec<_> = (0..1100).map(|_| client.stream::<()>("follow", &()).unwrap()).collect();
    let until_running = async |count: usize| {
        while Arc::strong_count(&running) != 1 + count {
            client.call::<()>("ping", &()).await.unwrap();
        }
    };
    tokio::select! {
        _ = join_all((0..1100).map(|_| client.call::<()>("hang", &()))) => panic!("it has returned"),
        () = until_running(1100 + 1024) => drop(streams),
    }
    until_running(0).await;
}

#[tokio::test]
async fn a_call_whose_deadline_passes_while_the_server_is_busy_never_runs() {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let compute = move |(): (), _| {
        counter.fetch_add(1, SeqCst);
        std::thread::sleep(Duration::from_millis(50));
        async { Ok(()) }
    };
    let (client, _server) = served(Service::new().method("compute", compute), ConnectionOptions::default()).await;
    join_all((0..100).map(|_| client.method("compute").timeout(Duration::from_millis(200)).call::<()>(&()))).await;
    client.call::<()>("compute", &()).await.unwrap();
    assert!(runs.load(SeqCst) < 50);
}

#[tokio::test]
async fn an_array_of_exactly_the_largest_size_fits_and_a_larger_reply_does_not_blame_its_method() {
    let service = Service::new()
        .method("echo", async |data: Array<u8>, _| Ok(data))
        .method("make", async |len: usize, _| Ok(Array::from(vec![0u8; len])));
    let (client, _server) = served(service, ConnectionOptions::default().max_message_size(1000)).await;
    assert_eq!(client.call::<Array<u8>>("echo", &Array::from(vec![0u8; 1000])).await.unwrap().len(), 1000);
    let error = client.call::<Array<u8>>("make", &1001).await.unwrap_err();
    assert_eq!(error.remote().unwrap().code.as_deref(), Some("EMSGSIZE"));
    assert!(error.to_string().contains("has run, but") && error.to_string().contains("1001 bytes"), "{error}");
}

#[tokio::test]
async fn a_service_with_two_methods_of_one_name_is_refused() {
    let service = Service::new().method("get", async |(): (), _| Ok(1)).method("get", async |(): (), _| Ok(2));
    let error = RpcServer::listen(&manager(), free_port(0), service, ServeOptions::default()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(r#"two methods named "get""#));
}

#[tokio::test]
async fn a_reader_that_blocks_for_every_message_loses_none_to_a_timeout() {
    const COUNT: usize = 3000;
    let options = PublishOptions::default().slow_subscriber_timeout(Duration::from_secs(2));
    let publisher = Publisher::listen(&manager(), free_port(0), options).await.unwrap();
    let (address, mut events) = (publisher.address().clone(), publisher.subscription_events());
    let reading = elsewhere(async move {
        let subscriber = Subscriber::connect(&manager(), address, ConnectOptions::default()).await.unwrap();
        let options = SubscribeOptions::default().queue_bytes(64 * 1000);
        let (mut subscription, mut read) = (subscriber.subscribe(["a"], options).await.unwrap(), 0);
        while let Some(Delivery::Message(_)) = subscription.recv().await {
            read += 1;
            std::thread::sleep(Duration::from_millis(if read < 150 { 25 } else { 0 }));
        }
        read
    });
    events.recv().await.unwrap();
    for _ in 0..COUNT {
        publisher.publish("a", [0; 64]).await.unwrap();
    }
    publisher.end().await.unwrap();
    assert_eq!(reading.await.unwrap(), COUNT);
}

#[tokio::test]
async fn the_close_of_a_plain_connection_waits_for_a_reader_that_is_slow_and_steady() {
    // They all but fill the window, and the last message must wait for a quarter of it.
    const COUNT: usize = 58_000;
    let listener = manager().listen(free_port(0), ConnectionOptions::default()).await.unwrap();
    // With no heartbeats, only the reader can show that it moves.
    let sender =
        manager().connect(listener.address(), ConnectionOptions::default().peer_timeout(Duration::ZERO)).await.unwrap();
    let (receiver, began) = (listener.accept().await.unwrap(), Instant::now());
    let reading = elsewhere(async move {
        sleep(Duration::from_millis(200)).await;
        let mut read = 0;
        while receiver.recv().await.unwrap().is_some() {
            read += 1;
            std::thread::sleep(Duration::from_millis(if began.elapsed().as_secs() < 12 { 50 } else { 0 }));
        }
        read
    });
    sender.send_many(&vec![&[0; 64][..]; COUNT], 0).await.unwrap();
    let last = start(sender.send(vec![0; 1 << 20])).await;
    tokio::try_join!(last, sender.close()).unwrap();
    assert_eq!(reading.await.unwrap(), COUNT + 1);
}

#[tokio::test]
async fn a_loop_of_try_publish_lets_a_subscriber_in() {
    let publisher = Publisher::listen(&manager(), free_port(0), PublishOptions::default()).await.unwrap();
    let address = publisher.address().clone();
    let receiving = elsewhere(async move {
        let subscriber = Subscriber::connect(&manager(), address, ConnectOptions::default()).await?;
        Ok::<_, weftnet::Error>(subscriber.subscribe(["a"], SubscribeOptions::default()).await?.recv().await)
    });
    while !receiving.is_finished() {
        if !publisher.try_publish("a", [0]).unwrap() {
            publisher.publish("a", [0]).await.unwrap();
        }
    }
    let received = receiving.await.unwrap();
    assert!(matches!(received, Ok(Some(Delivery::Message(_)))), "{received:?}");
}

#[tokio::test]
async fn a_bad_topic_fails_even_in_a_burst_that_is_due_to_be_refused() {
    let publisher = Publisher::listen(&manager(), free_port(0), PublishOptions::default()).await.unwrap();
    let (topic, start) = ("a".repeat(256), std::time::Instant::now());
    while start.elapsed() < Duration::from_millis(400) {
        assert_eq!(publisher.try_publish(&*topic, [0]).unwrap_err().kind(), weftnet::ErrorKind::OutOfRange);
    }
}

#[tokio::test]
async fn the_latest_ends_with_every_topic_at_a_close_and_a_message_that_is_too_large_says_so() {
    let (manager, options) = (manager(), ConnectionOptions::default().max_message_size(6 << 20));
    let publisher = Publisher::listen(&manager, free_port(0), PublishOptions::default()).await.unwrap();
    let subscriber = Subscriber::connect(&manager, publisher.address(), options).await.unwrap();
    let latest = SubscribeOptions::default().when_slow(WhenSlow::Latest);
    let mut subscription = subscriber.subscribe([0, 1, 2], latest).await.unwrap();
    for number in 0..9 {
        publisher.publish(u64::from(number % 3), vec![number; 6 << 20]).await.unwrap();
    }
    publisher.publish(0, vec![0; 7 << 20]).await.unwrap();
    publisher.end().await.unwrap();
    let mut all = Vec::new();
    while let Some(delivery) = subscription.recv().await {
        all.push(match delivery {
            Delivery::Message(message) => Ok(message.data[0]),
            Delivery::Gap(gap) => Err(gap),
        });
    }
    assert_eq!(all[all.len() - 4..], [Ok(6), Ok(7), Ok(8), Err(Gap::TooLarge(1))]);
}
