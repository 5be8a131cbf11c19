//! The rules of topics from seeds: 200 topics, and subscribers that come, go, stall and die.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::*;
use crate::Address;
use crate::channels::simulation::{MAX_BYTES, Wire};
use crate::channels::{Body, Frame, Head, Outbox, Wait};
use crate::seeded::{Random, cover, for_each_seed, take_coverage};

fn topic(index: usize) -> Topic {
    if index.is_multiple_of(4) { Topic::Id((index as u64) << 56) } else { format!("t{index}").into() }
}

fn matches(filters: &[TopicFilter], topic: &Topic) -> bool {
    filters.iter().any(|filter| match (filter, topic) {
        (TopicFilter::Prefix(prefix), Topic::Name(name)) => name.starts_with(&**prefix),
        _ => *filter == topic.into(),
    })
}

fn add_subscriber(feed: &mut Feed, down: &Arc<Wire>) -> SubscriberId {
    feed.add_subscriber(&Address::new("127.0.0.1", 1, None).unwrap(), Outbox::new(down.clone()), MAX_BYTES)
}

/// One subscriber's connection.
struct Link {
    id: SubscriberId,
    /// What the subscriber calls it.
    at_subscriber: FeedLinkId,
    up: Arc<Wire>,
    down: Arc<Wire>,
    /// Until then it has no rail, and waits to be resumed.
    outage_until: Option<Instant>,
    checks_in_outage: u64,
    check_at: Option<Instant>,
}

impl Link {
    /// What the publisher's task for this subscriber does.
    fn watch(&mut self, feed: &mut Feed, now: Instant) -> Option<Finding> {
        if let (None, Wait::Ready(interval)) = (self.check_at, feed.poll_check_interval(self.id, Waker::noop())) {
            self.check_at = Some(now + interval);
        }
        self.check_at.take_if(|at| *at <= now)?;
        self.checks_in_outage += u64::from(Some(now) < self.outage_until);
        let count = self.up.state().moved + self.down.state().moved + self.checks_in_outage;
        feed.check(self.id, LinkProgress { count, ..LinkProgress::default() }, now)
    }
}

#[derive(Default)]
struct Peer {
    inboxes: Inboxes,
    source: Option<SourceId>,
    link: Option<Link>,
}

struct Reader {
    peer: usize,
    id: SubscriptionId,
    terms: Terms,
    is_stalled: bool,
    /// How long it takes over each message, and when it is done with the last.
    time_each: Duration,
    busy_until: Option<Instant>,
    /// How many publishes had been made when it was first seen to be subscribed.
    from: Option<u32>,
    deliveries: Vec<Delivery>,
}

struct World {
    random: Random,
    now: Instant,
    slow_timeout: Option<Duration>,
    feed: Feed,
    /// How much time a step takes.
    tick: Duration,
    findings: Vec<(Finding, Instant)>,
    peers: [Peer; 3],
    readers: Vec<Reader>,
    count: u32,
    waiting: BTreeMap<PublishId, u32>,
    /// The topic and length of each publish that has not been withdrawn.
    published: BTreeMap<u32, (Topic, usize)>,
}

impl World {
    fn new(random: Random, slow_timeout: Option<Duration>, tick: Duration) -> Self {
        let (peers, readers, waiting, published, findings) = Default::default();
        let (feed, now) = (Feed::new(slow_timeout), Instant::now());
        Self { random, now, slow_timeout, feed, tick, findings, peers, readers, count: 0, waiting, published }
    }

    /// A world whose first peer alone is connected, and has a subscription to every named topic.
    fn with_reader(random: Random, slow_timeout: Option<Duration>, when_slow: WhenSlow, window: u64) -> Self {
        let mut world = Self::new(random, slow_timeout, Duration::from_micros(100));
        world.connect(0);
        world.subscribe_to(0, Terms { filters: [TopicFilter::prefix("")].into(), when_slow, window });
        world.step_until(|world| world.readers[0].from.is_some());
        world
    }

    fn link(&mut self) -> &mut Link {
        self.peers[0].link.as_mut().unwrap()
    }

    fn publish(&mut self) {
        let among = self.random.pick(&[8, 200]);
        let sizes = if self.random.one_in(100) { [300_000, MAX_BYTES + 1] } else { [4, 900] };
        let (topic, len) = (topic(self.random.below(among)), self.random.pick(&sizes));
        self.publish_on(topic, len);
    }

    fn publish_on(&mut self, topic: Topic, len: usize) {
        let mut data = vec![0; len];
        data[..4].copy_from_slice(&self.count.to_le_bytes());
        let waiting = self.feed.publish(topic.clone(), data[..].into(), false, self.now).unwrap();
        self.waiting.extend(waiting.map(|id| (id, self.count)));
        self.published.insert(self.count, (topic, len));
        self.count += 1;
    }

    fn forget_published(&mut self) {
        self.waiting.retain(|id, _| matches!(self.feed.poll_published(*id, Waker::noop()), Wait::Until(_)));
    }

    fn withdraw(&mut self) {
        self.forget_published();
        let Some((id, number)) = self.waiting.pop_first() else { return };
        cover("withdrawn");
        self.feed.withdraw(id, self.now);
        self.published.remove(&number);
    }

    fn subscribe(&mut self, peer: usize) {
        let random = &mut self.random;
        let prefix = TopicFilter::prefix(random.pick(&["", "t1", "t12", "x"]));
        let filters = [prefix, topic(random.below(8)).into(), topic(random.below(200)).into()].into();
        let when_slow = random.pick(&[WhenSlow::Wait, WhenSlow::Drop, WhenSlow::Latest]);
        let terms = Terms { filters, when_slow, window: random.pick(&[1, 500, 5000, 1 << 20]) };
        self.subscribe_to(peer, terms);
    }

    fn subscribe_to(&mut self, peer: usize, terms: Terms) {
        let id = self.peers[peer].inboxes.subscribe(terms.clone()).unwrap();
        let (is_stalled, time_each, busy_until, from, deliveries) = Default::default();
        self.readers.push(Reader { peer, id, terms, is_stalled, time_each, busy_until, from, deliveries });
    }

    fn connect(&mut self, peer: usize) {
        let [up, down] = [0, 1].map(|_| Wire::new(4));
        let id = add_subscriber(&mut self.feed, &down);
        let Peer { inboxes, source, .. } = &mut self.peers[peer];
        let (source, address) =
            (*source.get_or_insert_with(|| inboxes.add_source()), Address::new("127.0.0.1", 1, None).unwrap());
        let at_subscriber = inboxes
            .handle_open(source, &address, Outbox::new(up.clone()), &publisher_additions(self.slow_timeout))
            .unwrap();
        self.peers[peer].link =
            Some(Link { id, at_subscriber, up, down, outage_until: None, checks_in_outage: 0, check_at: None });
    }

    fn close(&mut self, peer: usize, is_graceful: bool) {
        let Some(Link { id, at_subscriber, .. }) = self.peers[peer].link.take() else { return };
        self.feed.handle_close(id, self.now);
        let inboxes = &mut self.peers[peer].inboxes;
        if inboxes.handle_close(at_subscriber, is_graceful) {
            inboxes.end();
        }
    }

    /// Moves a message each way for one peer, and lets one reader read.
    fn step(&mut self) {
        self.now += self.tick;
        let (peer, index) = (self.random.below(3), self.random.below(self.readers.len()));
        self.step_link(peer);
        let reader = &mut self.readers[index];
        let inboxes = &mut self.peers[reader.peer].inboxes;
        if let Ok(Wait::Ready(())) = inboxes.poll_subscribed(reader.id, Waker::noop()) {
            reader.from.get_or_insert(self.count);
        }
        if !reader.is_stalled
            && Some(self.now) >= reader.busy_until
            && let Wait::Ready(Some(delivery)) = inboxes.poll_delivery(reader.id, self.now, Waker::noop())
        {
            reader.busy_until = matches!(delivery, Delivery::Message(_)).then(|| self.now + reader.time_each);
            reader.deliveries.push(delivery);
        }
    }

    fn step_link(&mut self, peer: usize) {
        let (Peer { inboxes, link: Some(link), .. }, now) = (&mut self.peers[peer], self.now) else { return };
        self.findings.extend(link.watch(&mut self.feed, now).map(|finding| (finding, now)));
        if Some(now) < link.outage_until {
            return;
        }
        let (request, delivery) = (link.up.step(now), link.down.step(now));
        inboxes.handle_sent(link.at_subscriber, &link.up.take_sent());
        self.feed.handle_sent(link.id, &link.down.take_sent(), now);
        if let Some(frame) = request {
            self.feed.handle_frame(link.id, frame, now).unwrap();
        }
        if let Some(frame) = delivery {
            inboxes.handle_frame(link.at_subscriber, frame, now).unwrap();
        }
        if link.down.state().is_closed {
            self.close(peer, true);
        }
    }

    fn step_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.step_until(|world| world.now >= end);
    }

    fn finish(&mut self) {
        self.step_until(|world| matches!(world.feed.poll_close(Waker::noop()), Wait::Ready(())));
        for link in self.peers.iter().filter_map(|peer| peer.link.as_ref()) {
            self.feed.finish(link.id, true);
        }
    }

    /// Ends the feed, lets every reader read the rest, and checks what each has got.
    fn end(&mut self) -> Vec<Reader> {
        self.finish();
        self.step_until(|world| world.peers.iter().all(|peer| peer.link.is_none()));
        let mut readers = std::mem::take(&mut self.readers);
        for reader in &mut readers {
            let inboxes = &mut self.peers[reader.peer].inboxes;
            while let Wait::Ready(Some(delivery)) = inboxes.poll_delivery(reader.id, self.now, Waker::noop()) {
                reader.deliveries.push(delivery);
            }
            self.check(reader);
        }
        readers
    }

    fn act(&mut self) {
        let (peer, reader) = (self.random.below(3), self.random.below(self.readers.len()));
        match self.random.below(1000) {
            0 if !self.readers[reader].is_stalled => self.close(peer, false),
            1 if self.readers.len() > 1 => {
                let Reader { peer, id, .. } = self.readers.swap_remove(reader);
                self.peers[peer].inboxes.unsubscribe(id);
            }
            2..5 => self.subscribe(peer),
            5..8 => self.withdraw(),
            8..15 => self.readers[reader].is_stalled ^= true,
            15..50 if self.peers[peer].link.is_none() => self.connect(peer),
            50..200 => self.publish(),
            200 => self.now += Duration::from_millis(self.random.pick(&[1, 150])),
            201..205 => {
                let Some(link) = &mut self.peers[peer].link else { return };
                link.down.state().time_per_page = Duration::from_millis(self.random.pick(&[0, 3]));
                link.outage_until = self.random.one_in(4).then(|| self.now + Duration::from_millis(10));
            }
            _ => {}
        }
    }

    fn step_until(&mut self, is_reached: impl Fn(&mut Self) -> bool) {
        for steps in 0.. {
            assert!(steps < 1_000_000, "it is stuck");
            if is_reached(self) {
                return;
            }
            self.step();
        }
    }

    /// Each topic keeps its order, and the messages and gaps add up to what was published for it.
    fn check(&self, reader: &Reader) {
        let (mut last_of_topic, mut accounted, mut is_exact) = (BTreeMap::new(), 0, true);
        for delivery in &reader.deliveries {
            match delivery {
                Delivery::Message(Publication { topic, data, .. }) => {
                    let number = u32::from_le_bytes(data[..4].try_into().unwrap());
                    assert!(self.published[&number].0 == *topic && matches(&reader.terms.filters, topic));
                    assert!(last_of_topic.insert(topic, number) < Some(number));
                    accounted += 1;
                }
                Delivery::Gap(Gap::Slow(count)) => {
                    cover("slow");
                    accounted += *count as usize;
                }
                Delivery::Gap(Gap::TooLarge(count)) => {
                    cover("too large");
                    accounted += *count as usize;
                }
                Delivery::Gap(Gap::Disconnected) => is_exact = false,
            }
        }
        let offered =
            |from| self.published.range(from..).filter(|(_, (topic, _))| matches(&reader.terms.filters, topic));
        let certain = offered(reader.from.unwrap_or(self.count));
        assert!(accounted <= offered(0).count());
        assert!(!is_exact || accounted >= certain.clone().count());
        if is_exact && reader.from == Some(0) {
            cover("exact from the start");
        }
        if is_exact && reader.terms.when_slow == WhenSlow::Latest {
            let fitting = certain.filter(|(_, (_, len))| *len <= MAX_BYTES);
            let newest: BTreeMap<_, _> = fitting.map(|(number, (topic, _))| (topic, number)).collect();
            assert!(newest.into_iter().all(|(topic, number)| last_of_topic.get(topic) == Some(number)));
        }
    }
}

impl Reader {
    fn messages(&self) -> impl DoubleEndedIterator<Item = &Publication> {
        self.deliveries.iter().filter_map(|it| if let Delivery::Message(message) = it { Some(message) } else { None })
    }
}

#[test]
fn each_subscription_gets_every_message_or_an_exact_gap() {
    for_each_seed(0..200, |mut random| {
        let slow_timeout = random.one_in(2).then_some(Duration::from_millis(5));
        let mut world = World::new(random, slow_timeout, Duration::from_micros(10));
        for peer in 0..3 {
            world.connect(peer);
            world.subscribe(peer);
        }
        world.step_until(|world| world.readers.iter().all(|reader| reader.from.is_some()));
        for _ in 0..3000 {
            world.act();
            world.step();
        }
        // Without a timeout, what waits must go as soon as the subscriptions that are waited for are read.
        for reader in &mut world.readers {
            reader.is_stalled &= slow_timeout.is_some() || reader.terms.when_slow != WhenSlow::Wait;
        }
        world.end();
        assert_eq!(world.feed.subscriber_count(&topic(1)), 0);
    });
    let reached: Vec<_> = take_coverage().into_keys().collect();
    assert_eq!(reached, ["exact from the start", "slow", "too large", "withdrawn"]);
}

/// Each hindrance alone lasts longer than the timeout, if there is one, and none of them may count towards it.
#[test]
fn a_steady_reader_loses_nothing_to_a_slow_link_a_pause_an_outage_or_messages_larger_than_its_queue() {
    for_each_seed(0..60, |mut random| {
        let millis = Duration::from_millis;
        let (slow_timeout, hindrance) = (random.pick(&[Some(millis(40)), Some(millis(40)), None]), random.below(5));
        let is_busy = hindrance == 0;
        let mut world = World::with_reader(random, slow_timeout, WhenSlow::Wait, if is_busy { 20_000 } else { 1000 });
        world.readers[0].time_each = millis(2);
        for _ in 0..600 {
            let len = if !is_busy && world.random.one_in(60) { MAX_BYTES } else { 64 };
            world.publish_on("a".into(), len);
        }
        let delay = if is_busy { millis(50) } else { world.random.micros(300_000) };
        world.step_for(delay);
        let now = world.now;
        match hindrance {
            // The reader's thread is busy with its queue, and reads nothing from the link.
            0 => world.link().down.state().ready_at = Some(now + millis(120)),
            1 => world.link().down.state().time_per_page = millis(25),
            2 => world.link().outage_until = Some(now + millis(500)),
            3 => world.now += Duration::from_secs(20),
            _ => world.readers[0].busy_until = slow_timeout.is_none().then(|| now + Duration::from_secs(11)),
        }
        let reader = &world.end()[0];
        assert_eq!((reader.deliveries.len(), reader.messages().count()), (600, 600));
    });
}

/// Cameras publish a frame each for every tick, faster than the reader or its link takes them.
#[test]
fn a_slow_reader_that_is_not_waited_for_is_shown_every_topic_and_the_latest_is_fresh() {
    for_each_seed(0..60, |mut random| {
        let (cameras, when_slow) = (random.pick(&[1, 8, 30]), random.pick(&[WhenSlow::Latest, WhenSlow::Drop]));
        let (window, time_per_page) = (random.pick(&[500, 4000, 1 << 20]), random.pick(&[0, 0, 2]));
        let mut world = World::with_reader(random, None, when_slow, window);
        world.link().down.state().time_per_page = Duration::from_secs(time_per_page);
        world.readers[0].time_each = Duration::from_millis(40);
        for _ in 0..120 {
            // The last camera's frames are larger than the two small queues.
            for camera in 1..=cameras {
                world.publish_on(format!("camera{camera}").into(), if camera == cameras { 5000 } else { 1000 });
            }
            world.step_for(Duration::from_millis(25));
        }
        let shown: BTreeSet<_> = world.readers[0].messages().map(|message| &message.topic).collect();
        assert_eq!(shown.len(), cameras as usize, "{when_slow:?}: a camera was never shown");
        let last = u32::from_le_bytes(world.readers[0].messages().next_back().unwrap().data[..4].try_into().unwrap());
        let ticks_old = (world.count - last) / cameras;
        assert!(when_slow == WhenSlow::Drop || time_per_page > 0 || ticks_old < 6 + cameras * 40 / 25);
        world.end();
    });
}

#[test]
fn a_subscriber_that_takes_nothing_has_64_mib_queued_and_its_wait_subscriptions_still_lose_nothing() {
    let (mut feed, now) = (Feed::new(None), Instant::now());
    let down = Wire::new(4);
    let id = add_subscriber(&mut feed, &down);
    let terms = Terms { filters: ["a".into()].into(), when_slow: WhenSlow::Wait, window: 1 << 30 };
    for channel in 1..=3 {
        let frame = Frame { head: Head::new(wire::SUBSCRIBE, channel), body: terms.encode(0).to_bytes() };
        feed.handle_frame(id, frame, now).unwrap();
    }
    let body = Body::from(vec![0; 1 << 20]);
    while feed.try_publish(&"a".into(), (&body).into(), || now).unwrap() {}
    assert_eq!((feed.stats()[0].delivered, feed.stats()[0].dropped), (66, 0));

    let waiting = feed.publish("a".into(), (&body).into(), false, now).unwrap().unwrap();
    while matches!(feed.poll_published(waiting, Waker::noop()), Wait::Until(_)) {
        let moved = down.state().moved;
        down.step(now);
        assert!(down.state().moved > moved, "it needs credit");
        feed.handle_sent(id, &down.take_sent(), now);
    }
}

#[test]
fn a_subscriber_that_holds_up_a_close_is_reported_once_and_waited_for_only_if_it_asked() {
    for (when_slow, slow_timeout, expected) in [
        (WhenSlow::Wait, None, &[(false, 10)][..]),
        (WhenSlow::Wait, Some(Duration::from_secs(30)), &[(false, 10), (true, 30)]),
        (WhenSlow::Drop, None, &[(true, 10)]),
    ] {
        let mut world = World::with_reader(Random(1), slow_timeout, when_slow, 1 << 20);
        let (start, end) = (world.now, world.now + Duration::from_secs(40));
        world.link().down.state().ready_at = Some(end);
        world.publish_on("a".into(), 64);
        world.finish();
        world.step_until(|world| world.now >= end || matches!(world.findings.last(), Some((Finding::GivenUp(_), _))));
        let findings =
            world.findings.iter().map(|(it, at)| (matches!(it, Finding::GivenUp(_)), (*at - start).as_secs()));
        assert_eq!(findings.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_reader_that_polls_less_often_than_it_reports_still_gets_its_messages() {
    for when_slow in [WhenSlow::Wait, WhenSlow::Latest] {
        let mut world = World::with_reader(Random(1), None, when_slow, 1 << 20);
        world.readers[0].is_stalled = true;
        (0..10).for_each(|index| world.publish_on(format!("t{index}").into(), 64));
        world.step_for(Duration::from_millis(50));
        let (inboxes, id) = (&mut world.peers[0].inboxes, world.readers[0].id);
        let polls = (0..20).map(|n| inboxes.poll_delivery(id, world.now + n * Duration::from_secs(2), Waker::noop()));
        assert_eq!(polls.filter(|poll| matches!(poll, Wait::Ready(Some(_)))).count(), 10);
    }
}

#[test]
fn the_latest_is_sent_when_the_subscription_that_backed_up_its_link_ends() {
    let mut world = World::with_reader(Random(1), None, WhenSlow::Latest, 64);
    world.subscribe_to(0, Terms { filters: [7.into()].into(), when_slow: WhenSlow::Wait, window: 1 << 30 });
    world.step_until(|world| world.readers[1].from.is_some());
    (0..2).for_each(|_| world.publish_on("camera".into(), 64));
    let body = Body::from(vec![0; MAX_BYTES]);
    while world.feed.try_publish(&7.into(), (&body).into(), || world.now).unwrap() {}
    world.link().down.state().ready_at = Some(world.now + Duration::from_secs(1));
    let (id, now) = (world.link().id, world.now);
    let frames = [(wire::CREDIT, 1, wire::counts([64, 0]).to_bytes()), (wire::UNSUBSCRIBE, 2, Default::default())];
    let delivered = frames.map(|(kind, channel, body)| {
        world.feed.handle_frame(id, Frame { head: Head::new(kind, channel), body }, now).unwrap();
        let withdrawn = world.link().down.take_sent();
        world.feed.handle_sent(id, &withdrawn, now);
        world.feed.stats()[0].delivered
    });
    assert_eq!(delivered[1], delivered[0] + 1);
}

#[test]
fn a_full_subscriber_is_reported_only_while_it_holds_up_a_publish() {
    let mut world = World::with_reader(Random(1), None, WhenSlow::Wait, 64);
    (world.readers[0].is_stalled, world.tick) = (true, Duration::from_millis(10));
    let body = Body::from(vec![0; 64]);
    for expected in [0, 1, 1] {
        while world.feed.try_publish(&"a".into(), (&body).into(), || world.now).unwrap() {}
        world.step_for(Duration::from_secs(20));
        assert_eq!(world.findings.len(), expected);
    }
}

#[test]
fn topics_that_do_not_fit_one_frame_are_refused() {
    let filters = (0..1 << 16).map(|index| format!("{index:255}").as_str().into()).collect();
    let refusal = Inboxes::default().subscribe(Terms { filters, when_slow: WhenSlow::Wait, window: 1 }).unwrap_err();
    assert!(refusal.to_string().contains("the length of the topics in all"), "{refusal}");
}
