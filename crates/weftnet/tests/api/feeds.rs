//! Several publishers for one subscriber, and retained messages.

use futures_util::{FutureExt, StreamExt};
use weftnet::{
    Address, ConnectOptions, Delivery, ErrorKind, Gap, Manager, PeerEvent, PublishOptions, Publisher, SubscribeOptions,
    Subscriber, Subscription, TopicFilter, WhenSlow,
};

use crate::common::{free_port, manager};
use crate::{in_time, until};

async fn publish_at(manager: &Manager, address: &Address) -> Publisher {
    Publisher::listen(manager, address, PublishOptions::default()).await.unwrap()
}

async fn feeds<const N: usize>() -> ([Publisher; N], Subscriber, Manager) {
    let (manager, address) = (manager(), free_port(0));
    let publishers = futures_util::future::join_all([&address; N].map(|address| publish_at(&manager, address))).await;
    let addresses = publishers.iter().map(Publisher::address);
    let subscriber = Subscriber::connect_to_all(&manager, addresses, ConnectOptions::default()).await.unwrap();
    (publishers.try_into().unwrap(), subscriber, manager)
}

async fn subscribe_with(subscriber: &Subscriber, options: SubscribeOptions) -> Subscription {
    subscriber.subscribe([TopicFilter::Prefix("t".into())], options).await.unwrap()
}

/// It covers each topic that starts with `t`, at each of the publishers.
async fn subscribe(subscriber: &Subscriber, publishers: &[Publisher]) -> Subscription {
    let subscription = subscribe_with(subscriber, SubscribeOptions::default()).await;
    until(|| publishers.iter().all(|publisher| publisher.subscriber_count("t") > 0)).await;
    subscription
}

fn text_of(delivery: Delivery) -> String {
    match delivery {
        Delivery::Message(message) => String::from_utf8_lossy(&message.data).trim_end().into(),
        Delivery::Gap(gap) => format!("{gap:?}"),
    }
}

async fn read(subscription: &mut Subscription, count: usize) -> Vec<String> {
    in_time(subscription.take(count).map(text_of).collect()).await
}

async fn read_all(subscription: &mut Subscription) -> Vec<String> {
    read(subscription, usize::MAX).await
}

#[tokio::test]
async fn a_publisher_lives_as_long_as_any_clone() {
    let ([first], subscriber, _manager) = feeds().await;
    let mut subscription = subscribe(&subscriber, &[]).await;
    let (second, third) = (first.clone(), first.clone());
    drop(first);
    tokio::spawn(async move { second.publish("t", "from a task").await }).await.unwrap().unwrap();
    assert_eq!(read(&mut subscription, 1).await, ["from a task"]);
    third.publish("t", "last").await.unwrap();
    drop(third);
    assert_eq!(read(&mut subscription, 2).await, ["last", "Disconnected"]);
}

#[tokio::test]
async fn each_publishers_messages_keep_their_order_and_name_it() {
    let (publishers, subscriber, _manager) = feeds::<3>().await;
    let mut subscription = subscribe_with(&subscriber, SubscribeOptions::default().queue_bytes(4096)).await;
    until(|| publishers.iter().all(|publisher| publisher.subscriber_count("t") == 1)).await;
    let publishing = publishers.clone().map(|publisher| {
        tokio::spawn(async move {
            for index in 0..2000u32 {
                publisher.publish("t", format!("{} {index}", publisher.address().port())).await.unwrap();
            }
            publisher.end().await.unwrap();
        })
    });
    let mut counts = [0; 3];
    while let Some(delivery) = in_time(subscription.recv()).await {
        let from = subscription.last_publisher().unwrap();
        assert!(matches!(&delivery, Delivery::Message(message) if *message.publisher == *from), "{delivery:?}");
        let count = &mut counts[publishers.iter().position(|it| it.address().port() == from.port()).unwrap()];
        assert_eq!(text_of(delivery), format!("{} {count}", from.port()));
        *count += 1;
    }
    assert_eq!(counts, [2000; 3]);
    futures_util::future::try_join_all(publishing).await.unwrap();
}

#[tokio::test]
async fn publishers_take_turns_and_the_feed_is_over_when_all_have_ended() {
    let (publishers, subscriber, _manager) = feeds().await;
    let (mut subscription, mut events) = (subscribe(&subscriber, &publishers).await, subscriber.events());
    let [busy, quiet, last] = publishers;
    for (publisher, text, count) in [(&busy, "busy", 100), (&quiet, "quiet", 2)] {
        for _ in 0..count {
            publisher.publish("t", text).await.unwrap();
        }
        publisher.end().await.unwrap();
        let event = in_time(events.recv()).await.unwrap();
        assert!(matches!(event, PeerEvent::Disconnected(at) if at.port() == publisher.address().port()));
    }
    assert_eq!(read(&mut subscription, 4).await, ["busy", "quiet", "busy", "quiet"]);
    assert_eq!(read(&mut subscription, 98).await, ["busy"; 98]);
    assert!(subscription.recv().now_or_never().is_none() && subscriber.is_connected());
    last.publish("t", "last").await.unwrap();
    last.end().await.unwrap();
    assert_eq!(read_all(&mut subscription).await, ["last"]);
}

#[tokio::test]
async fn a_gap_names_its_publisher_and_leaving_that_out_ends_the_feed() {
    let (publishers, subscriber, _manager) = feeds().await;
    let (mut subscription, [ending, closing]) = (subscribe(&subscriber, &publishers).await, publishers);
    ending.end().await.unwrap();
    closing.close().await.unwrap();
    assert_eq!(in_time(subscription.recv()).await, Some(Delivery::Gap(Gap::Disconnected)));
    assert_eq!(subscription.last_publisher().unwrap().port(), closing.address().port());
    assert_eq!(subscription.recv().now_or_never(), None);
    subscriber.set_publishers([ending.address()]).unwrap();
    assert_eq!(in_time(subscription.recv()).await, None);
}

#[tokio::test]
async fn a_subscription_follows_a_new_list_of_publishers_and_a_return_is_a_gap() {
    let ([old], subscriber, manager) = feeds().await;
    let (mut subscription, mut witness) = (subscribe(&subscriber, &[]).await, subscribe(&subscriber, &[]).await);
    old.publish("t", "arrived").await.unwrap();
    assert_eq!(read(&mut witness, 1).await, ["arrived"]);
    let new = publish_at(&manager, &free_port(0)).await;
    new.publish_retained("t", "retained").await.unwrap();
    subscriber.set_publishers([new.address()]).unwrap();
    old.publish("t", "too late").await.unwrap();
    until(|| (old.subscriber_count("t"), new.subscriber_count("t")) == (0, 2)).await;
    assert_eq!(read(&mut subscription, 2).await, ["arrived", "retained"]);
    subscriber.set_publishers([new.address()]).unwrap();
    subscriber.set_publishers([new.address(), old.address()]).unwrap();
    until(|| old.subscriber_count("t") == 2).await;
    old.publish("t", "back").await.unwrap();
    tokio::try_join!(old.end(), new.end()).unwrap();
    assert_eq!(read_all(&mut subscription).await, ["Disconnected", "back"]);
}

#[tokio::test]
async fn a_publisher_counts_once_and_a_move_between_its_addresses_is_a_gap() {
    let (manager, rails) = (manager(), [free_port(0), free_port(1)]);
    let publisher = Publisher::listen(&manager, rails, PublishOptions::default()).await.unwrap();
    publisher.publish_retained("t", "state").await.unwrap();
    let (addresses, options) = (publisher.addresses(), ConnectOptions::default);
    let moving = Subscriber::connect_to_all(&manager, &addresses[..1], options()).await.unwrap();
    let both = Subscriber::connect_to_all(&manager, addresses, options()).await.unwrap();
    let (mut moved, mut once) = (subscribe(&moving, &[]).await, subscribe(&both, &[]).await);
    assert_eq!(read(&mut moved, 1).await, ["state"]);
    moving.set_publishers(&addresses[1..]).unwrap();
    assert_eq!(read(&mut moved, 2).await, ["Disconnected", "state"]);
    publisher.publish("t", "live").await.unwrap();
    publisher.end().await.unwrap();
    assert_eq!(read_all(&mut moved).await, ["live"]);
    assert_eq!(read(&mut once, 2).await, ["state", "live"]);
}

#[tokio::test]
async fn retained_messages_come_first_and_once_until_they_are_forgotten() {
    let ([publisher], subscriber, _manager) = feeds().await;
    for (topic, text) in [("t1", "outdated"), ("t2", "two"), ("t1", "one"), ("t3", "forgotten"), ("u", "other")] {
        publisher.publish_retained(topic, text).await.unwrap();
    }
    publisher.publish("t1", "not retained").await.unwrap();
    publisher.forget("t3");
    let overlapping = [TopicFilter::Prefix("t".into()), "t1".into()];
    let mut early = subscriber.subscribe(overlapping, SubscribeOptions::default()).await.unwrap();
    publisher.publish_retained("t2", "newer").await.unwrap();
    let mut late = subscriber.subscribe(["t2", "t3"], SubscribeOptions::default()).await.unwrap();
    publisher.end().await.unwrap();
    assert_eq!(read_all(&mut early).await, ["two", "one", "newer"]);
    assert_eq!(read_all(&mut late).await, ["newer"]);
}

#[tokio::test]
async fn a_subscription_that_redials_gets_the_retained_message_again() {
    let ([publisher], _subscriber, _manager) = feeds().await;
    let own_manager = manager();
    let subscriber = Subscriber::connect(&own_manager, publisher.address(), ConnectOptions::default()).await.unwrap();
    publisher.publish_retained("t", "state").await.unwrap();
    let mut subscription = subscribe(&subscriber, &[]).await;
    assert_eq!(read(&mut subscription, 1).await, ["state"]);
    own_manager.connections().iter().for_each(|connection| connection.destroy());
    assert_eq!(read(&mut subscription, 2).await, ["Disconnected", "state"]);
    publisher.end().await.unwrap();
    assert_eq!(read_all(&mut subscription).await, [""; 0]);
}

/// Retains 50 messages of which each is larger than a queue of 1,000 bytes, and returns their texts.
async fn retain_much(publisher: &Publisher) -> Vec<String> {
    let texts = Vec::from_iter((0..50).map(|index| format!("t{index}")));
    for text in &texts {
        publisher.publish_retained(&**text, format!("{text:2000}")).await.unwrap();
    }
    texts
}

#[tokio::test]
async fn retained_messages_that_outgrow_the_queue_all_come_before_any_other() {
    for when_slow in [WhenSlow::Wait, WhenSlow::Drop, WhenSlow::Latest] {
        let ([publisher], subscriber, _manager) = feeds().await;
        let texts = retain_much(&publisher).await;
        let options = SubscribeOptions::default().queue_bytes(1000).when_slow(when_slow);
        let mut subscription = subscribe_with(&subscriber, options).await;
        let (published, read_first) = tokio::join!(publisher.publish("t", "live"), read(&mut subscription, 50));
        assert_eq!((published.ok(), read_first), (Some(()), texts), "{when_slow:?}");
        let next = read(&mut subscription, 1).await;
        assert!(next == ["live"] || (when_slow == WhenSlow::Drop && next == ["Slow(1)"]), "{when_slow:?}: {next:?}");
    }
}

#[tokio::test]
async fn any_number_of_subscriptions_that_are_waited_for_lose_no_retained_message() {
    const TOPICS: usize = 60_000;
    let ([publisher], subscriber, _manager) = feeds().await;
    for index in 0..TOPICS {
        publisher.publish_retained(&*format!("t{index}"), "").await.unwrap();
    }
    // Together they are behind by more messages than a publisher would keep for a subscriber that it does not wait for.
    let mut subscriptions = Vec::new();
    for _ in 0..5 {
        subscriptions.push(subscribe_with(&subscriber, SubscribeOptions::default().queue_bytes(64 << 10)).await);
    }
    let all = read(&mut subscriptions[4], TOPICS / 2).await;
    assert_eq!((all.iter().find(|text| !text.is_empty()), publisher.stats()[0].dropped), (None, 0));
}

#[tokio::test]
async fn a_subscription_that_is_not_waited_for_keeps_what_it_was_owed_when_that_is_replaced() {
    let ([publisher], subscriber, _manager) = feeds().await;
    let texts = retain_much(&publisher).await;
    let options = SubscribeOptions::default().queue_bytes(1000).when_slow(WhenSlow::Drop);
    let mut subscription = subscribe_with(&subscriber, options).await;
    publisher.publish_retained("t40", "replaced").await.unwrap();
    assert_eq!(read(&mut subscription, 51).await, [texts, vec!["Slow(1)".into()]].concat());
}

#[tokio::test]
async fn a_close_delivers_the_retained_messages_that_have_had_no_room() {
    let ([publisher], subscriber, _manager) = feeds().await;
    let texts = retain_much(&publisher).await;
    let mut subscription = subscribe_with(&subscriber, SubscribeOptions::default().queue_bytes(1000)).await;
    in_time(publisher.end()).await.unwrap();
    assert_eq!(read_all(&mut subscription).await, texts);
}

#[tokio::test]
async fn a_message_past_the_bounds_of_what_is_retained_is_not_published() {
    let ([publisher], subscriber, _manager) = feeds().await;
    let mut subscription = subscribe(&subscriber, &[]).await;
    let too_large = publisher.publish_retained("u", vec![0; (256 << 20) + 1]).await;
    assert_eq!(too_large.unwrap_err().kind(), ErrorKind::OutOfMemory);
    for topic in 0..1u64 << 16 {
        publisher.publish_retained(topic, "").await.unwrap();
    }
    assert_eq!(publisher.publish_retained("t", "refused").await.unwrap_err().kind(), ErrorKind::OutOfMemory);
    publisher.publish_retained(0u64, "takes its own place").await.unwrap();
    publisher.forget(0u64);
    publisher.publish_retained("t", "fits").await.unwrap();
    assert_eq!(read(&mut subscription, 1).await, ["fits"]);
}
