//! The rules of topics from seeds: 200 topics, and subscribers that come, go, stall and die.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::*;
use crate::Address;
use crate::frames::simulation::{MAX_BYTES, Wire};
use crate::frames::{Body, Frame, Head, Wait};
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

#[derive(Default)]
struct Peer {
    inboxes: Inboxes,
    link: Option<(SubscriberId, Wire, Wire)>,
}

struct Reader {
    peer: usize,
    id: SubscriptionId,
    terms: Terms,
    is_stalled: bool,
    /// How many publishes had been made when it was first seen to be subscribed.
    from: Option<u32>,
    deliveries: Vec<Delivery>,
}

struct World {
    random: Random,
    now: Instant,
    feed: Feed,
    peers: [Peer; 3],
    readers: Vec<Reader>,
    count: u32,
    waiting: BTreeMap<PublishId, u32>,
    /// The topic of each publish that has not been withdrawn.
    published: BTreeMap<u32, Topic>,
}

impl World {
    fn publish(&mut self) {
        let among = self.random.pick(&[8, 200]);
        let sizes = if self.random.one_in(100) { [300_000, MAX_BYTES + 1] } else { [4, 900] };
        let (topic, mut data) = (topic(self.random.below(among)), vec![0; self.random.pick(&sizes)]);
        data[..4].copy_from_slice(&self.count.to_le_bytes());
        let waiting = self.feed.publish(topic.clone(), Body::from(data), self.now).unwrap();
        self.waiting.extend(waiting.map(|id| (id, self.count)));
        self.published.insert(self.count, topic);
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
        let id = self.peers[peer].inboxes.subscribe(terms.clone()).unwrap();
        self.readers.push(Reader { peer, id, terms, is_stalled: false, from: None, deliveries: Vec::new() });
    }

    fn connect(&mut self, peer: usize) {
        let id = self.feed.add_subscriber(&Address::new("127.0.0.1", 1, None).unwrap(), MAX_BYTES);
        self.peers[peer].inboxes.handle_open();
        self.peers[peer].link = Some((id, Wire::open(frame_limit, &[]).0, Wire::open(frame_limit, &[]).0));
    }

    fn close(&mut self, peer: usize, is_graceful: bool) {
        let Some((id, ..)) = self.peers[peer].link.take() else { return };
        self.feed.handle_close(id, self.now);
        self.peers[peer].inboxes.handle_close(is_graceful);
    }

    /// Moves a message each way for one peer, and lets one reader read.
    fn step(&mut self) {
        self.now += Duration::from_micros(10);
        self.feed.poll_timeouts(self.now, Waker::noop());
        let peer = self.random.below(3);
        if let Peer { inboxes, link: Some((id, up, down)) } = &mut self.peers[peer] {
            if let Some(frame) = up.step(inboxes.writer.as_mut().unwrap()) {
                self.feed.handle_frame(*id, frame, self.now).unwrap();
            }
            if let Some(frame) = down.step(self.feed.writer(*id)) {
                inboxes.handle_frame(frame).unwrap();
            }
            if down.is_closed {
                self.close(peer, true);
            }
        }
        let index = self.random.below(self.readers.len());
        let reader = &mut self.readers[index];
        let inboxes = &mut self.peers[reader.peer].inboxes;
        if let Ok(Wait::Ready(())) = inboxes.poll_subscribed(reader.id, Waker::noop()) {
            reader.from.get_or_insert(self.count);
        }
        if !reader.is_stalled
            && let Wait::Ready(delivery) = inboxes.poll_delivery(reader.id, Waker::noop())
        {
            reader.deliveries.extend(delivery);
        }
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
                Delivery::Message(Publication { topic, data }) => {
                    let number = u32::from_le_bytes(data[..4].try_into().unwrap());
                    assert!(self.published[&number] == *topic && matches(&reader.terms.filters, topic));
                    assert!(last_of_topic.insert(topic, number) < Some(number));
                    accounted += 1;
                }
                Delivery::Gap(Gap::Slow(count)) => {
                    cover("slow");
                    accounted += *count as usize;
                }
                Delivery::Gap(Gap::Disconnected) => is_exact = false,
            }
        }
        let offered = |from| self.published.range(from..).filter(|(_, it)| matches(&reader.terms.filters, it)).count();
        assert!(accounted <= offered(0));
        assert!(!is_exact || accounted >= offered(reader.from.unwrap_or(self.count)));
        if is_exact && reader.from == Some(0) {
            cover("exact from the start");
        }
    }
}

#[test]
fn each_subscription_gets_every_message_or_an_exact_gap() {
    for_each_seed(0..200, |mut random| {
        let slow_timeout = random.one_in(2).then_some(Duration::from_millis(5));
        let (peers, readers, waiting, published) = Default::default();
        let feed = Feed::new(slow_timeout);
        let mut world = World { random, now: Instant::now(), feed, peers, readers, count: 0, waiting, published };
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
        world.step_until(|world| matches!(world.feed.poll_close(world.now, Waker::noop()), Wait::Ready(())));
        for (id, ..) in world.peers.iter().filter_map(|peer| peer.link.as_ref()) {
            world.feed.finish(*id, true);
        }
        world.step_until(|world| world.peers.iter().all(|peer| peer.link.is_none()));
        for mut reader in std::mem::take(&mut world.readers) {
            let inboxes = &mut world.peers[reader.peer].inboxes;
            while let Wait::Ready(Some(delivery)) = inboxes.poll_delivery(reader.id, Waker::noop()) {
                reader.deliveries.push(delivery);
            }
            world.check(&reader);
        }
        assert_eq!(world.feed.subscriber_count(&topic(1)), 0);
    });
    assert_eq!(take_coverage().into_keys().collect::<Vec<_>>(), ["exact from the start", "slow", "withdrawn"]);
}

#[test]
fn a_subscriber_that_takes_nothing_has_64_mib_queued_and_its_wait_subscriptions_still_lose_nothing() {
    let (mut feed, now) = (Feed::new(None), Instant::now());
    let id = feed.add_subscriber(&Address::new("127.0.0.1", 1, None).unwrap(), MAX_BYTES);
    let terms = Terms { filters: ["a".into()].into(), when_slow: WhenSlow::Wait, window: 1 << 30 };
    for channel in 1..=3 {
        let frame = Frame { head: Head::new(wire::SUBSCRIBE, channel), body: terms.encode(0).to_bytes() };
        feed.handle_frame(id, frame, now).unwrap();
    }
    let body = Body::from(vec![0; 1 << 20]);
    while feed.try_publish(&"a".into(), &body, now).unwrap() {}
    assert_eq!((feed.stats()[0].delivered, feed.stats()[0].dropped), (66, 0));

    let waiting = feed.publish("a".into(), body, now).unwrap().unwrap();
    while matches!(feed.poll_published(waiting, Waker::noop()), Wait::Until(_)) {
        assert!(matches!(feed.poll_transmits(id, now, Waker::noop()), Wait::Ready(Some(_))), "it needs credit");
    }
}

#[test]
fn a_close_waits_10_s_for_stuck_subscriptions_whatever_the_timeout() {
    for slow_timeout in [None, Some(Duration::from_secs(3600))] {
        let (mut feed, now, waker) = (Feed::new(slow_timeout), Instant::now(), Waker::noop());
        let id = feed.add_subscriber(&Address::new("127.0.0.1", 1, None).unwrap(), MAX_BYTES);
        let terms = Terms { filters: ["a".into()].into(), when_slow: WhenSlow::Wait, window: 1 };
        for channel in 1..=2 {
            let frame = Frame { head: Head::new(wire::SUBSCRIBE, channel), body: terms.encode(0).to_bytes() };
            feed.handle_frame(id, frame, now).unwrap();
        }
        let waiting = [0, 1].map(|_| feed.publish("a".into(), Body::EMPTY, now).unwrap().is_some());
        assert_eq!(waiting, [false, true]);
        let is_closed = [0, 9, 10].map(|seconds| {
            let no_credit = Frame { head: Head::new(wire::CREDIT, 1), body: wire::count(0).to_bytes() };
            feed.handle_frame(id, no_credit, now + Duration::from_secs(seconds)).unwrap();
            feed.poll_timeouts(now + Duration::from_secs(seconds), waker);
            matches!(feed.poll_close(now + Duration::from_secs(seconds), waker), Wait::Ready(()))
        });
        assert_eq!(is_closed, [false, false, true]);
    }
}

#[test]
fn topics_that_do_not_fit_one_frame_are_refused() {
    let filters = (0..1 << 16).map(|index| format!("{index:255}").as_str().into()).collect();
    let refusal = Inboxes::default().subscribe(Terms { filters, when_slow: WhenSlow::Wait, window: 1 }).unwrap_err();
    assert!(refusal.to_string().contains("the length of the topics in all"), "{refusal}");
}
