//! Calls and topics between two Rust ends. `__test__/host/interop.test.mjs` has Node at one of them.
#![allow(clippy::unwrap_used, clippy::panic)]

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use common::{free_port, manager, pattern, region_of};
use tokio::runtime::Builder;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use weftnet::value::{Array, lend};
use weftnet::{
    Address, CallContext, ConnectOptions, ConnectionOptions, Delivery, ErrorKind, Gap, ItemSender, Items, Manager,
    PublishOptions, Publisher, RemoteError, RpcClient, RpcServer, ServeOptions, Service, SubscribeOptions, Subscriber,
    Subscription, Topic, TopicFilter, WhenSlow,
};

const MOMENT: Duration = Duration::from_millis(50);

async fn serve(manager: &Manager, address: &Address, service: &Service) -> RpcServer {
    RpcServer::listen(manager, address, service.clone(), ServeOptions::default()).await.unwrap()
}

async fn served(service: Service) -> (RpcClient, RpcServer) {
    let manager = manager();
    let server = serve(&manager, &free_port(0), &service).await;
    (RpcClient::connect(&manager, server.address(), ConnectOptions::default()).await.unwrap(), server)
}

async fn feed(options: PublishOptions) -> (Publisher, Subscriber, Manager) {
    let manager = manager();
    let publisher = Publisher::listen(&manager, free_port(0), options).await.unwrap();
    let subscriber = Subscriber::connect(&manager, publisher.address(), ConnectOptions::default()).await.unwrap();
    (publisher, subscriber, manager)
}

async fn until(is_reached: impl Fn() -> bool) {
    let polling = async {
        while !is_reached() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(Duration::from_secs(60), polling).await.unwrap();
}

/// The first byte of each message, and the gaps.
async fn read(subscription: &mut Subscription, count: usize) -> Vec<Result<u8, Gap>> {
    let mut all = Vec::new();
    while all.len() < count {
        all.push(match subscription.recv().await.unwrap() {
            Delivery::Message(message) => Ok(message.data[0]),
            Delivery::Gap(gap) => Err(gap),
        });
    }
    all
}

#[tokio::test]
async fn a_call_carries_arrays_headers_and_lent_memory() {
    let echo = async |data: Array<u8>, context: CallContext| Ok((data, context.headers().get("trace").cloned()));
    let (client, _server) = served(Service::new().method("echo", echo)).await;
    for len in [0, 100, 700_000] {
        let data = Array::from(pattern(len, 1));
        let reply = client.method("echo").header("trace", "7").call(&data).await.unwrap();
        assert!((data, Some("7".to_owned())) == reply);
    }
    let mut region = region_of(&pattern(1_500_000, 2));
    let (lent, released) = lend::<u8>(region.slice(1..).unwrap());
    let (reply, _): (Array<u8>, ()) = client.call("echo", &lent).await.unwrap();
    drop(lent);
    released.await;
    assert!(*reply == region.get_mut().unwrap()[1..]);
}

#[tokio::test]
async fn a_failure_is_that_of_its_own_call() {
    let service = Service::new()
        .method("fail", async |(): (), _| Err::<(), _>(RemoteError::new("no\x1b").with_code("E_MINE")))
        .method("panic", async |index: usize, _| Ok([0][index]))
        .stream("stream", async |(): (), _: ItemSender<()>, _| Ok(()));
    let (client, _server) = served(service).await;
    let error = client.call::<()>("fail", &()).await.unwrap_err();
    assert_eq!(error.remote(), Some(&RemoteError::new("no\x1b").with_code("E_MINE")));
    assert!(error.kind() == ErrorKind::Remote && !error.to_string().contains('\x1b'));
    assert_eq!(client.call::<u8>("panic", &1).await.unwrap_err().remote().unwrap().message, "the method panicked");
    let unreadable = client.call::<u8>("panic", "text").await.unwrap_err().to_string();
    assert!(unreadable.contains("has not run") && unreadable.contains("expected usize"), "{unreadable}");
    assert_eq!(client.call::<String>("panic", &0).await.unwrap_err().kind(), ErrorKind::Protocol);
    for method in ["absent", "stream"] {
        assert_eq!(client.call::<()>(method, &()).await.unwrap_err().kind(), ErrorKind::NoMethod);
    }
    assert_eq!(client.call::<u8>("panic", &0).await.unwrap(), 0);
}

#[tokio::test]
async fn streams_move_only_as_fast_as_they_are_read_and_dropping_one_cancels_it() {
    let (sent, (report, mut ends)) = (Arc::new(AtomicUsize::new(0)), mpsc::unbounded_channel());
    let counter = sent.clone();
    let count = move |(): (), mut items: ItemSender<usize>, _| {
        let (sent, report) = (counter.clone(), report.clone());
        async move {
            let mut next = 0;
            let error = loop {
                match items.send(&next).await {
                    Ok(()) => next += 1,
                    Err(error) => break error,
                }
                sent.fetch_add(1, SeqCst);
            };
            Ok(report.send(error.kind())?)
        }
    };
    let sum = async |mut items: Items<u32>, _| {
        let mut sum = 0;
        while let Some(item) = items.next().await? {
            sum += item;
        }
        Ok(sum)
    };
    let (client, _server) = served(Service::new().stream("count", count).method("sum", sum)).await;
    let mut items = client.stream::<usize>("count", &()).unwrap();
    until(|| sent.load(SeqCst) == 32).await;

    let (mut request, reply) = client.method("sum").call_with_items::<u32, u32>().unwrap();
    for item in 1..=100 {
        request.send(&item).await.unwrap();
    }
    request.finish();
    assert_eq!((reply.value().await.unwrap(), sent.load(SeqCst)), (5050, 32));
    let (_, unfinished) = client.method("sum").call_with_items::<u32, u32>().unwrap();
    assert_eq!(unfinished.value().await.unwrap_err().kind(), ErrorKind::Closed);

    let mut unreadable = client.stream::<String>("count", &()).unwrap();
    for _ in 0..2 {
        assert_eq!(unreadable.next().await.unwrap_err().kind(), ErrorKind::Protocol);
    }
    assert_eq!(ends.recv().await, Some(ErrorKind::Closed));

    for expected in 0..200 {
        assert_eq!(items.next().await.unwrap(), Some(expected));
    }
    drop(items);
    assert_eq!(ends.recv().await, Some(ErrorKind::Closed));
}

#[tokio::test]
async fn a_method_hears_why_its_caller_no_longer_waits() {
    let (report, mut events) = mpsc::unbounded_channel();
    let hang = move |(): (), context: CallContext| {
        let report = report.clone();
        async move {
            report.send(None)?;
            Ok(report.send(Some(context.aborted().await.kind()))?)
        }
    };
    let (client, server) = served(Service::new().method("hang", hang)).await;
    let late = client.method("hang").timeout(10 * MOMENT).call::<()>(&()).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!((events.recv().await, events.recv().await), (Some(None), Some(Some(ErrorKind::TimedOut))));
    tokio::select! {
        _ = client.call::<()>("hang", &()) => panic!("it has returned"),
        started = events.recv() => assert_eq!(started, Some(None)),
    }
    assert_eq!(events.recv().await, Some(Some(ErrorKind::Closed)));
    let close = async {
        events.recv().await;
        assert_eq!(server.close_within(MOMENT).await.aborted_calls, 1);
    };
    assert_eq!(tokio::join!(client.call::<()>("hang", &()), close).0.unwrap_err().kind(), ErrorKind::Reset);
    assert_eq!(events.recv().await, Some(Some(ErrorKind::Reset)));
    let unsent = client.method("hang").timeout(MOMENT).call::<()>(&()).await;
    assert_eq!(unsent.unwrap_err().kind(), ErrorKind::Unavailable);
    client.close().await;
    assert_eq!(client.call::<()>("hang", &()).await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn every_task_that_closes_a_client_returns_with_its_last_call() {
    let nap = async |(): (), _| {
        sleep(MOMENT).await;
        Ok(())
    };
    let (client, _server) = served(Service::new().method("nap", nap)).await;
    let close = |client: RpcClient| tokio::spawn(async move { client.close_within(Duration::MAX).await });
    let closers = [close(client.clone()), close(client.clone())];
    client.call::<()>("nap", &()).await.unwrap();
    for closer in closers {
        timeout(Duration::from_secs(60), closer).await.unwrap().unwrap();
    }
}

#[test]
fn a_subscription_ends_with_a_gap_when_its_runtime_stops() {
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let mut subscription = runtime().block_on(async {
        let (_publisher, subscriber, _) = feed(PublishOptions::default()).await;
        subscriber.subscribe(["a"], SubscribeOptions::default()).await.unwrap()
    });
    let rest = runtime().block_on(async { [subscription.recv().await, subscription.recv().await] });
    assert_eq!(rest, [Some(Delivery::Gap(Gap::Disconnected)), None]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rolling_restart_fails_no_call() {
    let service = Service::new().method("nap", async |number: usize, _| {
        sleep(Duration::from_millis(2)).await;
        Ok(number)
    });
    let manager = manager();
    let mut servers = [serve(&manager, &free_port(0), &service).await, serve(&manager, &free_port(0), &service).await];
    let addresses = servers.iter().map(RpcServer::address);
    let client = RpcClient::connect_to_all(&manager, addresses, ConnectOptions::default()).await.unwrap();
    let stop = Arc::new(Notify::new());
    let (caller, stopped) = (client.clone(), stop.clone());
    let calling = tokio::spawn(async move {
        for number in 0.. {
            let (a, b) = tokio::join!(caller.call::<usize>("nap", &number), caller.call::<usize>("nap", &number));
            assert_eq!((a.unwrap(), b.unwrap()), (number, number));
            if timeout(Duration::ZERO, stopped.notified()).await.is_ok() {
                break;
            }
        }
    });
    for index in [0, 1, 0] {
        until(|| client.servers().len() == 2).await;
        servers[index].close().await;
        servers[index] = serve(&manager, &servers[index].address().clone(), &service).await;
    }
    stop.notify_one();
    calling.await.unwrap();
}

#[tokio::test]
async fn each_kind_of_slow_subscription_gets_its_messages_or_an_exact_gap() {
    let (publisher, subscriber, manager) =
        feed(PublishOptions::default().slow_subscriber_timeout(Duration::ZERO)).await;
    let mut events = publisher.subscription_events();
    let options = |when_slow| SubscribeOptions::default().queue_bytes(128).when_slow(when_slow);
    let mut waits = subscriber.subscribe([u64::MAX], options(WhenSlow::Wait)).await.unwrap();
    let mut drops = subscriber.subscribe([TopicFilter::prefix("")], options(WhenSlow::Drop)).await.unwrap();
    let mut keeps = subscriber.subscribe(["a", "b"], options(WhenSlow::Latest)).await.unwrap();
    assert_eq!(*events.recv().await.unwrap().filters, [Topic::Id(u64::MAX).into()]);
    assert_eq!((publisher.subscriber_count("a"), publisher.subscriber_count(1)), (2, 0));

    let tries = [1, 2, 3].map(|byte| publisher.try_publish(u64::MAX, [byte]).unwrap());
    assert!(tries == [true, true, false] && timeout(MOMENT, publisher.publish(u64::MAX, [4])).await.is_err());
    // No credit comes between these, as nothing is awaited. A long burst is refused once.
    for (byte, topic) in (0..).zip(["a", "a", "a", "b", "a"]) {
        assert!((0..2).any(|_| publisher.try_publish(topic, [byte]).unwrap()));
    }
    assert_eq!(read(&mut drops, 3).await, [Ok(0), Ok(1), Err(Gap::Slow(3))]);
    assert_eq!(read(&mut keeps, 5).await, [Ok(0), Ok(1), Err(Gap::Slow(1)), Ok(3), Ok(4)]);
    let mut region = region_of(&pattern(300_000, 0));
    let parts = [region.slice(..).unwrap()];
    let (published, received) = tokio::join!(publisher.publish_zero_copy(u64::MAX, &[5], &parts), read(&mut waits, 3));
    drop(parts);
    assert!(published.is_ok() && received == [Ok(1), Ok(2), Ok(5)] && region.get_mut().is_some());
    assert_eq!(publisher.stats().iter().map(|stats| (stats.delivered, stats.dropped)).collect::<Vec<_>>(), [(9, 4)]);

    let wrong = RpcClient::connect(&manager, publisher.address(), ConnectOptions::default()).await.unwrap_err();
    assert!(
        wrong.kind() == ErrorKind::Protocol && wrong.to_string().contains("RpcClient, and has dialled a Publisher")
    );
}

#[tokio::test]
async fn a_subscription_outlasts_a_timeout_and_a_restart_until_the_feed_ends() {
    let (first, subscriber, manager) = feed(PublishOptions::default().slow_subscriber_timeout(MOMENT)).await;
    let mut subscription = subscriber.subscribe(["a"], SubscribeOptions::default().queue_bytes(1)).await.unwrap();
    for byte in 0..3 {
        first.publish("a", [byte]).await.unwrap();
    }
    first.close().await.unwrap();
    assert_eq!(read(&mut subscription, 3).await, [Ok(0), Err(Gap::Slow(2)), Err(Gap::Disconnected)]);
    let second = Publisher::listen(&manager, first.address(), PublishOptions::default()).await.unwrap();
    until(|| second.subscriber_count("a") == 1).await;
    second.publish("a", [3]).await.unwrap();
    second.end().await.unwrap();
    assert_eq!(read(&mut subscription, 1).await, [Ok(3)]);
    assert_eq!(subscription.recv().await, None);
    assert_eq!(subscriber.subscribe(["a"], SubscribeOptions::default()).await.unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_subscriber_that_takes_nothing_does_not_hold_up_a_zero_copy_publish() {
    let [publishing, stopped] = [0, 1].map(|_| Builder::new_current_thread().enable_all().build().unwrap());
    let (manager, options) = (manager(), PublishOptions::default().slow_subscriber_timeout(MOMENT));
    let publisher = publishing.block_on(Publisher::listen(&manager, free_port(0), options)).unwrap();
    let mut region = region_of(&pattern(2 << 20, 0));
    let (subscribed, address) = (Notify::new(), publisher.address());
    std::thread::scope(|scope| {
        let subscribing = scope.spawn(|| {
            stopped.block_on(async {
                let options = ConnectionOptions::default().receive_window_bytes(4096);
                let subscriber = Subscriber::connect(&common::manager(), address, options).await.unwrap();
                let subscription = subscriber.subscribe(["a"], SubscribeOptions::default()).await.unwrap();
                subscribed.notify_one();
                subscription
            })
        });
        publishing.block_on(subscribed.notified());
        let _subscription = subscribing.join().unwrap();
        // The subscriber's library takes the first message, which uses up the credit of its stream.
        for _ in 0..2 {
            publishing.block_on(publisher.publish_zero_copy("a", &[], &[region.slice(..).unwrap()])).unwrap();
        }
    });
    assert!(region.get_mut().is_some());
    // A subscriber that shares memory is sent a copy, and so need not be disconnected.
    let shares_memory = std::env::var("WEFTNET_TEST_PROVIDER").is_ok_and(|provider| provider == "shm");
    assert_eq!(publisher.subscriber_count("a"), usize::from(shares_memory));
}
