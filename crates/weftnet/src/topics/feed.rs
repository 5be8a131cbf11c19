//! A publisher: gives each publish to its subscriptions, and holds it while one that is waited for has no room.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Buf;
use rustc_hash::FxHashMap;

use super::audience::Audience;
use super::remote_subscription::RemoteSubscription;
use super::routes::{Route, Routes};
use super::subscriber::{State, Subscriber, SubscriberStats};
use super::watch::{Finding, LinkProgress};
use super::wire::*;
use super::{Topic, TopicFilter};
use crate::channels::{Body, BodyRef, CONNECTION, Frame, Head, Outbox, Wait, Waiter};
use crate::error::{check_range, closed};
use crate::memory::Staging;
use crate::protocol::{MAX_MESSAGE, Ticket, require, violation};
use crate::{Address, Error, ErrorKind, Result};

const MOST_WAITING: usize = 1 << 22;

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

struct WaitingPublish {
    topic: Topic,
    body: Body,
    retains: bool,
    /// The subscription that it waits for, if it is the oldest of its topic.
    blocker: Option<usize>,
    publisher: Waiter,
}

#[derive(Default)]
pub struct Feed {
    /// `None` is never.
    slow_timeout: Option<Duration>,
    routes: Routes,
    pub audience: Audience,
    /// The publishes that have waited, and have then found no room among the retained messages.
    refused: FxHashMap<PublishId, Error>,
    waiting: FxHashMap<PublishId, WaitingPublish>,
    waiting_by_topic: HashMap<Topic, BTreeSet<PublishId>>,
    next_id: PublishId,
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

    /// `None` if a message on this topic would go to nobody.
    pub fn staging_for(&mut self, topic: &Topic) -> Option<Arc<Staging>> {
        (check_topic(topic).is_ok() && self.subscriber_count(topic) > 0).then(|| self.audience.staging.clone())
    }

    /// What [`Self::try_publish`] would say. That is worth knowing before a large message is staged.
    pub fn has_room(&mut self, topic: &Topic, len: usize, now: Instant) -> Result<bool> {
        self.deliver_if_room(topic, len, || now, |_, _| {})
    }

    pub fn stats(&self) -> Vec<SubscriberStats> {
        let of = |subscriber: &Subscriber| {
            let subscriptions = subscriber.subscriptions.values().map(|key| &self.audience.subscriptions[*key]);
            let stalled: u64 = subscriptions.map(|subscription| subscription.stalled_bytes(subscriber)).sum();
            SubscriberStats {
                remote_address: subscriber.address.clone(),
                delivered: subscriber.delivered,
                dropped: subscriber.dropped,
                queued_bytes: subscriber.outbox.queued_bytes() as u64 + subscriber.kept.bytes + stalled,
            }
        };
        self.audience.subscribers.iter().map(|(_, subscriber)| of(subscriber)).collect()
    }

    /// To all of the topic's subscriptions or, returning false, to none. It needs the time only if it turns the publish away.
    #[inline]
    pub fn try_publish(&mut self, topic: &Topic, body: BodyRef<'_>, now: impl Fn() -> Instant) -> Result<bool> {
        self.deliver_if_room(topic, body.len(), now, |audience, route| audience.deliver(topic, route, body))
    }

    #[inline]
    fn deliver_if_room(
        &mut self,
        topic: &Topic,
        len: usize,
        now: impl Fn() -> Instant,
        deliver: impl FnOnce(&mut Audience, &Route),
    ) -> Result<bool> {
        if self.is_closing {
            return Err(closed("the publisher is closed"));
        }
        check_topic(topic)?;
        check_range("the length of a message", len, 0, MAX_MESSAGE)?;
        if !self.waiting.is_empty() && self.waiting_by_topic.contains_key(topic) {
            return Ok(false);
        }
        let route = self.routes.find(topic);
        let blocker = self.audience.find_blocker(route, len, PublishId::MAX, now);
        if blocker.is_none() {
            deliver(&mut self.audience, route);
        }
        Ok(blocker.is_none())
    }

    /// Returns the publish's id if it has to wait. A body that it `retains` must be neither staged nor lent.
    pub fn publish(
        &mut self,
        topic: Topic,
        body: BodyRef<'_>,
        retains: bool,
        now: Instant,
    ) -> Result<Option<PublishId>> {
        if retains {
            self.audience.retained.check_room(&topic, body.len())?;
        }
        let is_published = self.try_publish(&topic, body, || now)?;
        if is_published {
            retains.then(|| self.audience.retained.keep(&topic, body.to_body().to_bytes()));
            return Ok(None);
        }
        if self.waiting.len() >= MOST_WAITING {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("{MOST_WAITING} publishes are waiting for room")));
        }
        let (id, route, len) = (self.next_id, self.routes.find(&topic), body.len());
        let of_topic = self.waiting_by_topic.entry(topic.clone()).or_default();
        of_topic.insert(id);
        let blocker = if of_topic.len() == 1 { self.audience.find_blocker(route, len, id, || now) } else { None };
        self.waiting.insert(
            id,
            WaitingPublish { topic, body: body.to_body(), retains, blocker: None, publisher: Waiter::default() },
        );
        self.next_id += 1;
        self.block(id, blocker);
        Ok(Some(id))
    }

    pub fn poll_published(&mut self, id: PublishId, waker: &Waker) -> Wait<Result<()>> {
        match self.waiting.get_mut(&id) {
            Some(publish) => publish.publisher.until(waker, None),
            None => Wait::Ready(self.refused.remove(&id).map_or(Ok(()), Err)),
        }
    }

    /// Drops a topic's retained message. A publish that was made before this call retains nothing, even if it still waits.
    pub fn forget(&mut self, topic: &Topic) {
        self.audience.retained.forget(topic);
        for id in self.waiting_by_topic.get(topic).into_iter().flatten() {
            self.waiting.entry(*id).and_modify(|publish| publish.retains = false);
        }
    }

    /// Does nothing if it has been published.
    pub fn withdraw(&mut self, id: PublishId, now: Instant) {
        self.refused.remove(&id);
        let blocker = self.take_waiting(id).and_then(|publish| publish.blocker);
        if let Some(blocker) = blocker {
            self.handle_room(blocker, now);
        }
    }

    /// Takes no more publishes, and is ready when none waits.
    pub fn poll_close(&mut self, waker: &Waker) -> Wait<()> {
        self.is_closing = true;
        if self.waiting.is_empty() { Wait::Ready(()) } else { self.closer.until(waker, None) }
    }

    fn block(&mut self, id: PublishId, blocker: Option<usize>) {
        let Some(publish) = self.waiting.get_mut(&id) else { return };
        if let Some(earlier) = std::mem::replace(&mut publish.blocker, blocker) {
            self.audience.subscriptions[earlier].blocked.remove(&id);
        }
        if let Some(blocker) = blocker {
            self.audience.subscriptions[blocker].blocked.insert(id);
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
            self.audience.subscriptions[blocker].blocked.remove(&id);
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
        while let Some(&id) = self.audience.subscriptions[key].blocked.first() {
            let WaitingPublish { topic, body, .. } = &self.waiting[&id];
            let (route, len) = (self.routes.find(topic), body.len());
            if self.audience.holds_up(key, len, id) {
                return self.audience.handle_holding_up(key, len, now);
            }
            let blocker = self.audience.find_blocker(route, len, id, || now);
            if blocker.is_some() {
                self.block(id, blocker);
                continue;
            }
            let Some(WaitingPublish { topic, body, retains, .. }) = self.take_waiting(id) else { return };
            if retains && let Err(error) = self.audience.retained.check_room(&topic, len) {
                self.refused.insert(id, error);
                continue;
            }
            self.audience.deliver(&topic, self.routes.find(&topic), (&body).into());
            // This comes last, as a subscription may have been owed the message that this one replaces.
            retains.then(|| self.audience.retained.keep(&topic, body.to_bytes()));
        }
        let subscription = &mut self.audience.subscriptions[key];
        subscription.end_holding_up_if_room(&mut self.audience.subscribers[subscription.subscriber]);
    }
}

/// What the connections do.
impl Feed {
    pub fn add_subscriber(&mut self, address: &Address, outbox: Outbox, max_bytes: usize) -> SubscriberId {
        self.audience.subscribers.insert(Subscriber::new(address, outbox, max_bytes))
    }

    /// What has left may make room for what waited because too much was queued.
    pub fn handle_sent(&mut self, id: SubscriberId, tickets: &[Ticket], now: Instant) {
        let subscriber = &mut self.audience.subscribers[id];
        let was_backed_up = subscriber.is_backed_up();
        subscriber.outbox.handle_sent(tickets);
        if !was_backed_up || subscriber.state != State::Open {
            return;
        }
        let keys: Vec<_> = subscriber.subscriptions.values().copied().collect();
        // What has been kept goes first, as waiting publishes could take all the room every time.
        keys.iter().for_each(|key| {
            self.audience.subscriptions[*key].catch_up(subscriber, &mut self.routes, &self.audience.retained)
        });
        keys.iter().for_each(|key| self.handle_room(*key, now));
    }

    /// Is ready while the publisher waits for this subscriber, with the time to sleep before calling `check`.
    pub fn poll_check_interval(&mut self, id: SubscriberId, waker: &Waker) -> Wait<Duration> {
        let subscriber = &mut self.audience.subscribers[id];
        subscriber.watch.poll_interval(subscriber.patience(self.slow_timeout), waker)
    }

    /// Stops waiting for a subscriber that has stood still for too long.
    pub fn check(&mut self, id: SubscriberId, link: LinkProgress, now: Instant) -> Option<Finding> {
        let subscriber = &mut self.audience.subscribers[id];
        let (full_since, is_link_awaited) =
            (subscriber.full_since.values().min().copied(), subscriber.is_link_awaited());
        if full_since.is_none() && !is_link_awaited {
            subscriber.watch.stop();
            return None;
        }
        let patience = subscriber.patience(self.slow_timeout);
        let is_stuck = subscriber.watch.check_stuck(link, patience);
        if !is_stuck {
            let mut full = subscriber.full_since.keys().map(|channel| subscriber.subscriptions[channel]);
            let is_blocking = full.any(|key| !self.audience.subscriptions[key].blocked.is_empty());
            let is_holding_up = std::mem::take(&mut subscriber.has_refused) || is_blocking || is_link_awaited;
            let full_for = now - full_since.unwrap_or(now);
            return subscriber.watch.check_long_hold(full_for, is_holding_up).then_some(Finding::LongHold);
        }
        if is_link_awaited {
            let why =
                format!("the subscriber has taken nothing for {} ms, and has been disconnected", patience.as_millis());
            return Some(Finding::GivenUp(Error::new(ErrorKind::TimedOut, why).at(&subscriber.address)));
        }
        let full: Vec<_> = subscriber.full_since.keys().map(|channel| subscriber.subscriptions[channel]).collect();
        full.iter().for_each(|key| self.audience.subscriptions[*key].stop_waiting_for(subscriber));
        full.iter().for_each(|key| self.handle_room(*key, now));
        None
    }

    pub fn handle_frame(&mut self, id: SubscriberId, frame: Frame, now: Instant) -> Result<Option<SubscriptionEvent>> {
        let (Frame { head, body }, subscriber) = (frame, &mut self.audience.subscribers[id]);
        subscriber.outbox.check_backlog()?;
        match (head.kind, subscriber.subscriptions.get(&head.channel).copied()) {
            _ if subscriber.state != State::Open => Ok(None),
            (SUBSCRIBE, None) => self.subscribe(id, head, &body).map(Some),
            (CREDIT, Some(key)) => self.handle_credit(key, &body, now).map(|()| None),
            (UNSUBSCRIBE, Some(key)) => Ok(self.unsubscribe(id, head.channel, key, now)),
            (LIST, None) if head.channel == CONNECTION && !subscriber.has_listed => {
                self.list_retained(id);
                Ok(None)
            }
            _ => Err(violation("a frame does not suit its channel")),
        }
    }

    fn list_retained(&mut self, id: SubscriberId) {
        let Subscriber { outbox, has_listed, .. } = &mut self.audience.subscribers[id];
        *has_listed = true;
        for (topic, data) in self.audience.retained.all() {
            let mut frame = (data.len() as u64).to_le_bytes().to_vec();
            put_filter(&mut frame, &topic.into());
            outbox.send(Head::new(LISTED, CONNECTION), &frame[..]);
        }
        outbox.send(Head::new(LISTED, CONNECTION), BodyRef::EMPTY);
    }

    fn handle_credit(&mut self, key: usize, mut body: &[u8], now: Instant) -> Result<()> {
        let subscription = &mut self.audience.subscriptions[key];
        let subscriber = &mut self.audience.subscribers[subscription.subscriber];
        // Messages from an earlier connection may be among those that the subscriber has skipped.
        let (credit, skipped) = (body.try_get_u64_le()?, body.try_get_u64_le()?.min(subscriber.delivered));
        subscriber.delivered -= skipped;
        subscriber.dropped += skipped;
        if credit > 0 {
            subscriber.watch.handle_read();
        }
        subscription.handle_credit(credit)?;
        subscription.catch_up(subscriber, &mut self.routes, &self.audience.retained);
        self.handle_room(key, now);
        Ok(())
    }

    fn subscribe(&mut self, id: SubscriberId, head: Head, body: &[u8]) -> Result<SubscriptionEvent> {
        let subscriber = &mut self.audience.subscribers[id];
        require((1..=MAX_SUBSCRIPTIONS).contains(&(head.channel as usize)), "a subscription is past the limit")?;
        let (terms, unread) = Terms::decode(head.argument, body, MAX_FILTERS - subscriber.filter_count)?;
        let filters = terms.filters.clone();
        let key = self.audience.subscriptions.insert(RemoteSubscription::new(id, head.channel, terms, unread));
        self.routes.add(key, &filters);
        subscriber.subscriptions.insert(head.channel, key);
        subscriber.filter_count += filters.len();
        subscriber.outbox.send(Head::new(SUBSCRIBED, head.channel), BodyRef::EMPTY);
        self.audience.subscriptions[key].start(subscriber, &mut self.routes, &self.audience.retained);
        Ok(SubscriptionEvent { is_subscribed: true, filters, subscriber: subscriber.address.clone() })
    }

    fn unsubscribe(&mut self, id: SubscriberId, channel: u32, key: usize, now: Instant) -> Option<SubscriptionEvent> {
        let subscriber = &mut self.audience.subscribers[id];
        subscriber.subscriptions.remove(&channel);
        subscriber.outbox.withdraw(channel);
        subscriber.outbox.send(Head::new(UNSUBSCRIBED, channel), BodyRef::EMPTY);
        self.remove(id, &[key], now).pop()
    }

    fn remove(&mut self, id: SubscriberId, keys: &[usize], now: Instant) -> Vec<SubscriptionEvent> {
        for &key in keys {
            let subscription = &mut self.audience.subscriptions[key];
            subscription.close(&mut self.audience.subscribers[id]);
            self.audience.subscribers[id].filter_count -= subscription.terms.filters.len();
            self.routes.remove(key, &subscription.terms.filters);
        }
        let mut events = Vec::new();
        for &key in keys {
            self.handle_room(key, now);
            let (filters, subscriber) =
                (self.audience.subscriptions.remove(key).terms.filters, self.audience.subscribers[id].address.clone());
            events.push(SubscriptionEvent { is_subscribed: false, filters, subscriber });
        }
        events
    }

    /// Sends a subscriber what is left. Its connection is to close after that.
    pub fn finish(&mut self, id: SubscriberId, is_feed_over: bool) {
        let subscriber = &mut self.audience.subscribers[id];
        let keys: Vec<_> = subscriber.subscriptions.values().copied().collect();
        let wants_all = keys.iter().any(|key| self.audience.subscriptions[*key].terms.when_slow == WhenSlow::Wait);
        subscriber.state = State::Finishing { wants_all };
        keys.iter().for_each(|key| {
            self.audience.subscriptions[*key].flush(subscriber, &mut self.routes, &self.audience.retained)
        });
        if is_feed_over {
            subscriber.outbox.send(Head::new(END, CONNECTION), BodyRef::EMPTY);
        }
        subscriber.outbox.finish();
        subscriber.watch.start();
    }

    pub fn handle_close(&mut self, id: SubscriberId, now: Instant) -> Vec<SubscriptionEvent> {
        let keys: Vec<_> = self.audience.subscribers[id].subscriptions.values().copied().collect();
        let events = self.remove(id, &keys, now);
        self.audience.subscribers.remove(id);
        events
    }
}
