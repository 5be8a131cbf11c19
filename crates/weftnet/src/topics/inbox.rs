//! A subscriber's subscriptions, which outlive its connections: their messages and gaps in order, and their credit.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::deliveries::{Deliveries, Delivery, Gap, Publication, Rounds};
use super::wire::*;
use super::{Topic, TopicFilter};
use crate::Result;
use crate::channels::{BodyRef, CONNECTION, Frame, Head, Outbox, Wait, Waiter};
use crate::error::{check_range, closed};
use crate::protocol::record::admits;
use crate::protocol::{LARGE_MESSAGE, require, violation};

/// A slow reader can take minutes over a quarter of its queue. Reports this often keep its publisher moving evenly.
const LONGEST_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Its channel, less 1. It holds from `subscribe` until `unsubscribe`.
pub type SubscriptionId = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Subscribing,
    Subscribed,
    /// It waits for the publisher to free its channel.
    Leaving,
}

struct Inbox {
    terms: Terms,
    state: State,
    deliveries: Deliveries,
    /// For [`WhenSlow::Latest`], which gives credit as messages arrive, so that it has the newest at hand.
    rounds: Option<Rounds>,
    unreported: u64,
    skips_reported: u64,
    /// When it next reports what has been read, however little that is.
    report_at: Option<Instant>,
    is_publisher_stalled: bool,
    topics: FxHashMap<u16, Topic>,
    reader: Waiter,
}

impl Inbox {
    /// The cost of the messages that the publisher has yet to get credit for, by being read.
    fn unread(&self) -> u64 {
        if self.rounds.is_some() { 0 } else { self.deliveries.bytes }
    }

    fn skipped(&self) -> u64 {
        self.rounds.as_ref().map_or(0, |rounds| rounds.skipped)
    }

    fn send_subscribe(&mut self, outbox: &mut Outbox, id: SubscriptionId) {
        (self.unreported, self.skips_reported, self.is_publisher_stalled) = (0, self.skipped(), false);
        self.topics.clear();
        outbox.send(head(SUBSCRIBE, id).with(self.terms.when_slow as u16), &self.terms.encode(self.unread()));
    }

    #[inline]
    fn report_if_due(&mut self, outbox: &mut Outbox, id: SubscriptionId) {
        let is_awaited = self.is_publisher_stalled && (self.unreported > 0 || self.unread() == 0);
        if is_awaited || 4 * self.unreported >= self.terms.window {
            self.report(outbox, id);
        }
    }

    fn report_if_late(&mut self, outbox: &mut Outbox, id: SubscriptionId, interval: Duration, now: Instant) {
        if now < *self.report_at.get_or_insert(now + interval) {
            return;
        }
        self.report_at = Some(now + interval);
        if self.unreported > 0 {
            self.report(outbox, id);
        }
    }

    fn report(&mut self, outbox: &mut Outbox, id: SubscriptionId) {
        outbox.send(head(CREDIT, id), &counts([self.unreported, self.skipped() - self.skips_reported]));
        (self.unreported, self.skips_reported, self.is_publisher_stalled) = (0, self.skipped(), false);
    }

    #[inline(always)]
    fn push_message(&mut self, topic_id: u16, data: Bytes, now: Instant) -> Result<()> {
        let topic =
            self.topics.get(&topic_id).ok_or_else(|| violation("a message has a topic that it has not named"))?;
        let (cost, mut message) = (cost(data.len()), Publication { topic: topic.clone(), data });
        require(admits(self.terms.window, self.unread(), cost), "it has overrun a subscription")?;
        match &mut self.rounds {
            Some(rounds) => {
                // It may outlast the messages that came with it, and must not keep their memory alive.
                if message.data.len() < LARGE_MESSAGE {
                    message.data = Bytes::copy_from_slice(&message.data);
                }
                rounds.push_message(&mut self.deliveries, message, now);
                self.unreported += cost;
            }
            None => self.deliveries.push_message(message),
        }
        self.reader.wake();
        Ok(())
    }

    fn push_gap(&mut self, gap: Gap) {
        self.deliveries.push_gap(gap);
        self.reader.wake();
    }

    fn pop(&mut self, now: Instant) -> Option<Delivery> {
        let unread = self.unread();
        let delivery = match &mut self.rounds {
            Some(rounds) => rounds.pop(&mut self.deliveries, now),
            None => self.deliveries.pop(),
        };
        self.unreported += unread - self.unread();
        delivery
    }
}

fn head(kind: u8, id: SubscriptionId) -> Head {
    Head::new(kind, id as u32 + 1)
}

#[derive(Default)]
pub struct Inboxes {
    inboxes: Slab<Inbox>,
    filter_count: usize,
    /// While it is connected.
    pub outbox: Option<Outbox>,
    report_interval: Duration,
    is_end_announced: bool,
    /// Nothing more will come.
    pub has_ended: bool,
}

/// What the subscriber's user does.
impl Inboxes {
    pub fn subscribe(&mut self, terms: Terms) -> Result<SubscriptionId> {
        terms.check()?;
        self.check_open()?;
        check_range("the number of subscriptions", self.inboxes.len() + 1, 1, MAX_SUBSCRIPTIONS)?;
        check_range("the number of topics in all", self.filter_count + terms.filters.len(), 1, MAX_FILTERS)?;
        self.filter_count += terms.filters.len();
        let id = self.inboxes.insert(Inbox {
            rounds: (terms.when_slow == WhenSlow::Latest).then(|| Rounds::new(terms.window)),
            terms,
            state: State::Subscribing,
            deliveries: Deliveries::default(),
            unreported: 0,
            skips_reported: 0,
            report_at: None,
            is_publisher_stalled: false,
            topics: FxHashMap::default(),
            reader: Waiter::default(),
        });
        if let Some(outbox) = &mut self.outbox {
            self.inboxes[id].send_subscribe(outbox, id);
        }
        Ok(id)
    }

    fn check_open(&self) -> Result<()> {
        if self.has_ended { Err(closed("the subscriber is closed, or its feed is over")) } else { Ok(()) }
    }

    pub fn poll_subscribed(&mut self, id: SubscriptionId, waker: &Waker) -> Result<Wait<()>> {
        if self.inboxes[id].state == State::Subscribed {
            return Ok(Wait::Ready(()));
        }
        self.check_open()?;
        Ok(self.inboxes[id].reader.until(waker, None))
    }

    /// `None` at the end.
    pub fn poll_delivery(&mut self, id: SubscriptionId, now: Instant, waker: &Waker) -> Wait<Option<Delivery>> {
        let inbox = &mut self.inboxes[id];
        let delivery = inbox.pop(now);
        if let Some(outbox) = self.outbox.as_mut().filter(|_| delivery.is_some()) {
            inbox.report_if_due(outbox, id);
            inbox.report_if_late(outbox, id, self.report_interval, now);
        }
        if delivery.is_some() || self.has_ended { Wait::Ready(delivery) } else { inbox.reader.until(waker, None) }
    }

    /// Moves up to `count` small deliveries out, and counts them as read. None can go where a late report would cost messages, or
    /// where a later message may replace them.
    pub fn take_several(&mut self, id: SubscriptionId, count: usize, taken: &mut VecDeque<Delivery>) {
        let inbox = &mut self.inboxes[id];
        if inbox.rounds.is_none() && self.report_interval >= LONGEST_REPORT_INTERVAL {
            inbox.unreported += inbox.deliveries.move_small(count, taken);
            self.outbox.iter_mut().for_each(|outbox| inbox.report_if_due(outbox, id));
        }
    }

    pub fn unsubscribe(&mut self, id: SubscriptionId) {
        let Some(outbox) = &mut self.outbox else { return self.forget(id) };
        outbox.send(head(UNSUBSCRIBE, id), BodyRef::EMPTY);
        self.inboxes[id].state = State::Leaving;
        self.inboxes[id].deliveries = Deliveries::default();
    }

    /// Ends every subscription, and drops what is unread.
    pub fn close(&mut self) {
        self.has_ended = true;
        for (_, inbox) in &mut self.inboxes {
            inbox.deliveries = Deliveries::default();
            inbox.reader.wake();
        }
    }

    fn forget(&mut self, id: SubscriptionId) {
        self.filter_count -= self.inboxes.remove(id).terms.filters.len();
    }
}

/// What the connection does.
impl Inboxes {
    pub fn handle_open(&mut self, outbox: Outbox, additions: &[u8]) -> Result<()> {
        let slow_timeout = read_publisher_additions(additions)?;
        self.report_interval = LONGEST_REPORT_INTERVAL.min(slow_timeout.unwrap_or(Duration::MAX) / 4);
        let outbox = self.outbox.insert(outbox);
        for (id, inbox) in &mut self.inboxes {
            inbox.send_subscribe(outbox, id);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn handle_frame(&mut self, Frame { head, mut body }: Frame, now: Instant) -> Result<()> {
        let Some(outbox) = self.outbox.as_mut().filter(|_| !self.has_ended) else { return Ok(()) };
        outbox.check_backlog()?;
        if (head.kind, head.channel) == (END, CONNECTION) {
            self.is_end_announced = true;
            return Ok(());
        }
        let id = (head.channel as usize).wrapping_sub(1);
        let inbox = self.inboxes.get_mut(id).ok_or_else(|| violation("a frame belongs to no subscription"))?;
        match (head.kind, inbox.state) {
            (UNSUBSCRIBED, State::Leaving) => self.forget(id),
            (_, State::Leaving) => {}
            (MESSAGE, _) => {
                inbox.push_message(head.argument, body, now)?;
                inbox.report_if_due(outbox, id);
            }
            (GAP, _) if head.argument == SLOW => inbox.push_gap(Gap::Slow(body.try_get_u64_le()?)),
            (GAP, _) if head.argument == TOO_LARGE => inbox.push_gap(Gap::TooLarge(body.try_get_u64_le()?)),
            (TOPIC, _) => {
                let TopicFilter::Topic(topic) = take_filter(&mut &body[..])? else {
                    return Err(violation("a topic is malformed"));
                };
                inbox.topics.insert(head.argument, topic);
            }
            (STALLED, _) => {
                inbox.is_publisher_stalled = true;
                inbox.report_if_due(outbox, id);
            }
            (SUBSCRIBED, _) => {
                inbox.state = State::Subscribed;
                inbox.reader.wake();
            }
            _ => return Err(violation("a frame does not suit its subscription")),
        }
        Ok(())
    }

    pub fn handle_close(&mut self, is_graceful: bool) {
        let is_complete = self.has_ended || (self.is_end_announced && is_graceful);
        self.outbox = None;
        self.has_ended |= self.is_end_announced;
        self.inboxes.retain(|_, inbox| inbox.state != State::Leaving);
        self.filter_count = self.inboxes.iter().map(|(_, inbox)| inbox.terms.filters.len()).sum();
        for (_, inbox) in &mut self.inboxes {
            if inbox.state == State::Subscribed && !is_complete {
                inbox.push_gap(Gap::Disconnected);
            }
            inbox.reader.wake();
        }
    }
}
