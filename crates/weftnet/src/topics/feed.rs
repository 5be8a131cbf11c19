//! A publisher: gives each publish to its subscriptions, and holds it while one that is waited for has no room.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Buf;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::remote_subscription::{Account, RemoteSubscription};
use super::routes::{Route, Routes};
use super::wire::*;
use super::{Topic, TopicFilter};
use crate::error::{check_range, closed};
use crate::frames::{Body, CONNECTION, Frame, FrameWriter, Head, Transmit, Wait, Waiter};
use crate::protocol::{MAX_MESSAGE, require, violation};
use crate::{Address, Error, ErrorKind, Result};

const MOST_WAITING: usize = 1 << 22;
/// During a close, a subscription that makes no progress is waited for no longer than this.
const SLOW_TIMEOUT_WHEN_CLOSING: Duration = Duration::from_secs(10);

/// Never used twice, and in the order of the calls.
pub type PublishId = u64;
/// It holds from `add_subscriber` until `handle_close`.
pub type SubscriberId = usize;

/// A subscription has begun or ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriptionEvent {
    /// Whether it has begun.
    pub is_subscribed: bool,
    /// What it is for.
    pub filters: Arc<[TopicFilter]>,
    /// Its subscriber's address.
    pub subscriber: Address,
}

/// A publisher's counters for one subscriber.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriberStats {
    /// Its address.
    pub remote_address: Address,
    /// The messages that it has been sent.
    pub delivered: u64,
    /// The messages that it has missed.
    pub dropped: u64,
    /// What waits for it at the publisher, and what is unread in those of its queues that are full.
    pub queued_bytes: u64,
}

struct Subscriber {
    account: Account,
    address: Address,
    /// By channel.
    subscriptions: BTreeMap<u32, usize>,
    filter_count: usize,
    is_finishing: bool,
}

struct WaitingPublish {
    topic: Topic,
    body: Body,
    /// The subscription that it waits for, if it is the oldest of its topic.
    blocker: Option<usize>,
    publisher: Waiter,
}

#[derive(Default)]
pub struct Feed {
    /// `None` is never.
    pub slow_timeout: Option<Duration>,
    routes: Routes,
    subscribers: Slab<Subscriber>,
    subscriptions: Slab<RemoteSubscription>,
    waiting: FxHashMap<PublishId, WaitingPublish>,
    waiting_by_topic: HashMap<Topic, BTreeSet<PublishId>>,
    next_id: PublishId,
    timeouts: BTreeSet<(Instant, usize)>,
    timer: Waiter,
    closer: Waiter,
    is_closing: bool,
}

/// What the publisher's user does.
impl Feed {
    pub fn new(slow_timeout: Option<Duration>) -> Self {
        Self { slow_timeout, ..Self::default() }
    }

    pub fn subscriber_count(&mut self, topic: &Topic) -> usize {
        self.routes.find(topic).subscriptions.len()
    }

    pub fn stats(&self) -> Vec<SubscriberStats> {
        let of = |Subscriber { account, address, subscriptions, .. }: &Subscriber| {
            let stalled: u64 = subscriptions.values().map(|key| self.subscriptions[*key].stalled_bytes(account)).sum();
            SubscriberStats {
                remote_address: address.clone(),
                delivered: account.delivered,
                dropped: account.dropped,
                queued_bytes: account.writer.queued_bytes() as u64 + account.kept_bytes + stalled,
            }
        };
        self.subscribers.iter().map(|(_, subscriber)| of(subscriber)).collect()
    }

    /// To all of the topic's subscriptions or, returning false, to none.
    pub fn try_publish(&mut self, topic: &Topic, body: &Body, now: Instant) -> Result<bool> {
        if self.is_closing {
            return Err(closed("the publisher is closed"));
        }
        check_topic(topic)?;
        check_range("the length of a message", body.len(), 0, MAX_MESSAGE)?;
        if self.waiting_by_topic.contains_key(topic) {
            return Ok(false);
        }
        let route = self.routes.find(topic);
        let blocker = self.find_blocker(&route, body.len(), PublishId::MAX, now);
        if blocker.is_none() {
            self.deliver(topic, &route, body);
        }
        Ok(blocker.is_none())
    }

    /// Returns the publish's id if it has to wait.
    pub fn publish(&mut self, topic: Topic, body: Body, now: Instant) -> Result<Option<PublishId>> {
        let is_published = self.try_publish(&topic, &body, now)?;
        if is_published {
            return Ok(None);
        }
        if self.waiting.len() >= MOST_WAITING {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("{MOST_WAITING} publishes are waiting for room")));
        }
        let (id, route, len) = (self.next_id, self.routes.find(&topic), body.len());
        let of_topic = self.waiting_by_topic.entry(topic.clone()).or_default();
        of_topic.insert(id);
        let blocker = if of_topic.len() == 1 { self.find_blocker(&route, len, id, now) } else { None };
        self.waiting.insert(id, WaitingPublish { topic, body, blocker: None, publisher: Waiter::default() });
        self.next_id += 1;
        self.block(id, blocker);
        Ok(Some(id))
    }

    pub fn poll_published(&mut self, id: PublishId, waker: &Waker) -> Wait<()> {
        self.waiting.get_mut(&id).map_or(Wait::Ready(()), |publish| publish.publisher.until(waker, None))
    }

    /// Does nothing if it has been published.
    pub fn withdraw(&mut self, id: PublishId, now: Instant) {
        let blocker = self.take_waiting(id).and_then(|publish| publish.blocker);
        if let Some(blocker) = blocker {
            self.handle_room(blocker, now);
        }
    }

    /// Stops waiting for the subscriptions that have made no progress in time. It is never ready.
    pub fn poll_timeouts(&mut self, now: Instant, waker: &Waker) -> Wait<()> {
        while let Some(&(_, key)) = self.timeouts.first().filter(|(at, _)| *at <= now) {
            self.stop_timer(key);
            self.subscriptions[key].stop_waiting_for();
            self.handle_room(key, now);
        }
        self.timer.until(waker, self.timeouts.first().map(|(at, _)| *at))
    }

    /// Takes no more publishes, and is ready when none waits.
    pub fn poll_close(&mut self, now: Instant, waker: &Waker) -> Wait<()> {
        self.is_closing = true;
        if self.slow_timeout.is_none_or(|timeout| timeout > SLOW_TIMEOUT_WHEN_CLOSING) {
            self.restart_timers(SLOW_TIMEOUT_WHEN_CLOSING, now);
        }
        if self.waiting.is_empty() { Wait::Ready(()) } else { self.closer.until(waker, None) }
    }

    fn restart_timers(&mut self, slow_timeout: Duration, now: Instant) {
        self.slow_timeout = Some(slow_timeout);
        while let Some(&(_, key)) = self.timeouts.first() {
            self.stop_timer(key);
        }
        let oldest: Vec<_> = self.waiting_by_topic.values().filter_map(|of_topic| of_topic.first().copied()).collect();
        for id in oldest {
            let WaitingPublish { topic, body, .. } = &self.waiting[&id];
            let (route, len) = (self.routes.find(topic), body.len());
            self.find_blocker(&route, len, id, now);
        }
    }

    /// All that hold it up are told, so that their timeouts run side by side.
    fn find_blocker(&mut self, route: &Route, len: usize, order: PublishId, now: Instant) -> Option<usize> {
        let mut blocker = None;
        for &key in route.subscriptions.iter() {
            if self.holds_up(key, len, order) {
                self.handle_holding_up(key, now);
                blocker = blocker.or(Some(key));
            }
        }
        blocker
    }

    fn holds_up(&self, key: usize, len: usize, order: PublishId) -> bool {
        let subscription = &self.subscriptions[key];
        subscription.holds_up(&self.subscribers[subscription.subscriber].account, len, order)
    }

    fn handle_holding_up(&mut self, key: usize, now: Instant) {
        let subscription = &mut self.subscriptions[key];
        subscription.stall(&mut self.subscribers[subscription.subscriber].account);
        if subscription.times_out_at.is_none() {
            subscription.times_out_at = self.slow_timeout.and_then(|timeout| now.checked_add(timeout));
            self.timeouts.extend(subscription.times_out_at.map(|at| (at, key)));
            if self.timeouts.first().is_some_and(|(_, first)| *first == key) {
                self.timer.wake();
            }
        }
    }

    fn stop_timer(&mut self, key: usize) {
        if let Some(at) = self.subscriptions[key].times_out_at.take() {
            self.timeouts.remove(&(at, key));
        }
    }

    /// Lent memory goes only to subscriptions that are waited for. The others may keep a message, and share a copy.
    fn deliver(&mut self, topic: &Topic, route: &Route, body: &Body) {
        let mut copy = None;
        for &key in route.subscriptions.iter() {
            let subscription = &mut self.subscriptions[key];
            let body = if subscription.is_waited_for {
                body
            } else {
                copy.get_or_insert_with(|| Body::Whole(body.to_bytes()))
            };
            subscription.offer(&mut self.subscribers[subscription.subscriber].account, topic, route.topic_id, body);
        }
    }

    fn block(&mut self, id: PublishId, blocker: Option<usize>) {
        let Some(publish) = self.waiting.get_mut(&id) else { return };
        if let Some(earlier) = std::mem::replace(&mut publish.blocker, blocker) {
            self.subscriptions[earlier].blocked.remove(&id);
        }
        if let Some(blocker) = blocker {
            self.subscriptions[blocker].blocked.insert(id);
        }
    }

    /// The next publish of its topic takes its place, and is looked at in its turn.
    fn take_waiting(&mut self, id: PublishId) -> Option<WaitingPublish> {
        let mut publish = self.waiting.remove(&id)?;
        let of_topic = self.waiting_by_topic.get_mut(&publish.topic)?;
        of_topic.remove(&id);
        let next = of_topic.first().copied();
        if next.is_none() {
            self.waiting_by_topic.remove(&publish.topic);
        }
        if let Some(blocker) = publish.blocker {
            self.subscriptions[blocker].blocked.remove(&id);
            next.into_iter().for_each(|next| self.block(next, Some(blocker)));
        }
        publish.publisher.wake();
        if self.waiting.is_empty() {
            self.closer.wake();
        }
        Some(publish)
    }

    /// The publishes that wait for this subscription may be able to go.
    fn handle_room(&mut self, key: usize, now: Instant) {
        while let Some(&id) = self.subscriptions[key].blocked.first() {
            let WaitingPublish { topic, body, .. } = &self.waiting[&id];
            let (route, len) = (self.routes.find(topic), body.len());
            if self.holds_up(key, len, id) {
                return self.handle_holding_up(key, now);
            }
            let blocker = self.find_blocker(&route, len, id, now);
            if blocker.is_some() {
                self.block(id, blocker);
                continue;
            }
            let Some(WaitingPublish { topic, body, .. }) = self.take_waiting(id) else { return };
            self.deliver(&topic, &route, &body);
        }
    }
}

/// What the connections do.
impl Feed {
    pub fn add_subscriber(&mut self, address: &Address, max_bytes: usize) -> SubscriberId {
        self.subscribers.insert(Subscriber {
            account: Account { max_bytes, ..Account::default() },
            address: address.clone(),
            subscriptions: BTreeMap::new(),
            filter_count: 0,
            is_finishing: false,
        })
    }

    pub fn writer(&mut self, id: SubscriberId) -> &mut FrameWriter {
        &mut self.subscribers[id].account.writer
    }

    /// What leaves may make room for what waited because too much was queued.
    pub fn poll_transmits(&mut self, id: SubscriberId, now: Instant, waker: &Waker) -> Wait<Option<Vec<Transmit>>> {
        let subscriber = &mut self.subscribers[id];
        let was_backed_up = subscriber.account.is_backed_up();
        let transmits = subscriber.account.writer.poll_transmits(waker);
        if was_backed_up && !subscriber.is_finishing {
            for key in subscriber.subscriptions.values().copied().collect::<Vec<_>>() {
                self.handle_drain(key, now);
            }
        }
        transmits
    }

    fn handle_drain(&mut self, key: usize, now: Instant) {
        let first = self.subscriptions[key].blocked.first();
        if first.is_some_and(|id| !self.holds_up(key, self.waiting[id].body.len(), *id)) {
            self.stop_timer(key);
        }
        let subscription = &mut self.subscriptions[key];
        let account = &mut self.subscribers[subscription.subscriber].account;
        subscription.send_kept(account, &mut self.routes, subscription.terms.window);
        self.handle_room(key, now);
    }

    pub fn handle_frame(&mut self, id: SubscriberId, frame: Frame, now: Instant) -> Result<Option<SubscriptionEvent>> {
        let (Frame { head, mut body }, subscriber) = (frame, &mut self.subscribers[id]);
        subscriber.account.writer.check_backlog()?;
        match (head.kind, subscriber.subscriptions.get(&head.channel).copied()) {
            _ if subscriber.is_finishing => Ok(None),
            (SUBSCRIBE, None) => self.subscribe(id, head, &body).map(Some),
            (CREDIT, Some(key)) => {
                let (account, credit) = (&mut subscriber.account, body.try_get_u64_le()?);
                let is_progress = self.subscriptions[key].handle_credit(account, &mut self.routes, credit)?;
                if is_progress {
                    self.stop_timer(key);
                }
                self.handle_room(key, now);
                Ok(None)
            }
            (UNSUBSCRIBE, Some(key)) => {
                subscriber.subscriptions.remove(&head.channel);
                subscriber.account.writer.discard(head.channel);
                subscriber.account.writer.send(Head::new(UNSUBSCRIBED, head.channel), Body::EMPTY);
                Ok(self.remove(id, &[key], now).pop())
            }
            _ => Err(violation("a frame does not suit its channel")),
        }
    }

    fn subscribe(&mut self, id: SubscriberId, head: Head, body: &[u8]) -> Result<SubscriptionEvent> {
        let subscriber = &mut self.subscribers[id];
        require((1..=MAX_SUBSCRIPTIONS).contains(&(head.channel as usize)), "a subscription is past the limit")?;
        let (terms, unread) = Terms::decode(head.argument, body, MAX_FILTERS - subscriber.filter_count)?;
        let filters = terms.filters.clone();
        let key = self.subscriptions.insert(RemoteSubscription::new(id, head.channel, terms, unread));
        self.routes.add(key, &filters);
        subscriber.subscriptions.insert(head.channel, key);
        subscriber.filter_count += filters.len();
        subscriber.account.writer.send(Head::new(SUBSCRIBED, head.channel), Body::EMPTY);
        Ok(SubscriptionEvent { is_subscribed: true, filters, subscriber: subscriber.address.clone() })
    }

    fn remove(&mut self, id: SubscriberId, keys: &[usize], now: Instant) -> Vec<SubscriptionEvent> {
        for &key in keys {
            self.stop_timer(key);
            let subscription = &mut self.subscriptions[key];
            subscription.stop_waiting_for();
            subscription.forget_kept(&mut self.subscribers[id].account);
            self.subscribers[id].filter_count -= subscription.terms.filters.len();
            self.routes.remove(key, &subscription.terms.filters);
        }
        let mut events = Vec::new();
        for &key in keys {
            self.handle_room(key, now);
            let (filters, subscriber) =
                (self.subscriptions.remove(key).terms.filters, self.subscribers[id].address.clone());
            events.push(SubscriptionEvent { is_subscribed: false, filters, subscriber });
        }
        events
    }

    /// Sends a subscriber what is left. Its connection is to close after that.
    pub fn finish(&mut self, id: SubscriberId, is_feed_over: bool) {
        let Subscriber { account, subscriptions, is_finishing, .. } = &mut self.subscribers[id];
        *is_finishing = true;
        for key in subscriptions.values() {
            self.subscriptions[*key].flush(account, &mut self.routes);
        }
        if is_feed_over {
            account.writer.send(Head::new(END, CONNECTION), Body::EMPTY);
        }
        account.writer.finish();
    }

    pub fn handle_close(&mut self, id: SubscriberId, now: Instant) -> Vec<SubscriptionEvent> {
        let keys: Vec<_> = self.subscribers[id].subscriptions.values().copied().collect();
        let events = self.remove(id, &keys, now);
        self.subscribers.remove(id);
        events
    }
}
