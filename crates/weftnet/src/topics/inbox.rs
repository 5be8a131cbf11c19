//! A subscriber's subscriptions, which outlive its connections: their messages and gaps in order, and their credit.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;

use bytes::{Buf, Bytes};
use slab::Slab;

use super::wire::*;
use super::{Topic, TopicFilter};
use crate::Result;
use crate::error::{check_range, closed};
use crate::frames::{Body, CONNECTION, Frame, FrameWriter, Head, Wait, Waiter};
use crate::protocol::record::admits;
use crate::protocol::{require, violation};

/// Its channel, less 1. It holds from `subscribe` until `unsubscribe`.
pub type SubscriptionId = usize;

/// A message of a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Publication {
    /// What it was published on.
    pub topic: Topic,
    /// Its bytes.
    pub data: Bytes,
}

/// Messages were missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gap {
    /// The publisher dropped exactly this many.
    Slow(u64),
    /// The connection was lost, so any number may be missing.
    Disconnected,
}

/// What comes next in a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// A message.
    Message(Publication),
    /// Messages are missing at this place.
    Gap(Gap),
}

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
    deliveries: VecDeque<Delivery>,
    unread: u64,
    unreported: u64,
    is_publisher_stalled: bool,
    topics: HashMap<u16, Topic>,
    reader: Waiter,
}

impl Inbox {
    fn send_subscribe(&mut self, writer: &mut FrameWriter, id: SubscriptionId) {
        (self.unreported, self.is_publisher_stalled) = (0, false);
        self.topics.clear();
        writer.send(head(SUBSCRIBE, id).with(self.terms.when_slow as u16), self.terms.encode(self.unread));
    }

    fn report_if_due(&mut self, writer: &mut FrameWriter, id: SubscriptionId) {
        let is_awaited = self.is_publisher_stalled && (self.unreported > 0 || self.unread == 0);
        if is_awaited || 4 * self.unreported >= self.terms.window {
            writer.send(head(CREDIT, id), count(self.unreported));
            (self.unreported, self.is_publisher_stalled) = (0, false);
        }
    }

    fn push_message(&mut self, topic_id: u16, data: Bytes) -> Result<()> {
        let topic =
            self.topics.get(&topic_id).ok_or_else(|| violation("a message has a topic that it has not named"))?;
        let window = self.terms.window * if self.terms.when_slow == WhenSlow::Latest { 2 } else { 1 };
        require(admits(window, self.unread, cost(data.len())), "it has overrun a subscription")?;
        self.unread += cost(data.len());
        self.deliveries.push_back(Delivery::Message(Publication { topic: topic.clone(), data }));
        self.reader.wake();
        Ok(())
    }

    /// A gap joins the one before it, so that gaps never outnumber messages by much.
    fn push_gap(&mut self, gap: Gap) {
        match (self.deliveries.back_mut(), gap) {
            (Some(Delivery::Gap(Gap::Disconnected)), _) => {}
            (Some(Delivery::Gap(Gap::Slow(earlier))), Gap::Slow(later)) => *earlier = earlier.saturating_add(later),
            _ => self.deliveries.push_back(Delivery::Gap(gap)),
        }
        self.reader.wake();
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
    pub writer: Option<FrameWriter>,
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
            terms,
            state: State::Subscribing,
            deliveries: VecDeque::new(),
            unread: 0,
            unreported: 0,
            is_publisher_stalled: false,
            topics: HashMap::new(),
            reader: Waiter::default(),
        });
        if let Some(writer) = &mut self.writer {
            self.inboxes[id].send_subscribe(writer, id);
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
    pub fn poll_delivery(&mut self, id: SubscriptionId, waker: &Waker) -> Wait<Option<Delivery>> {
        let inbox = &mut self.inboxes[id];
        let delivery = inbox.deliveries.pop_front();
        if let Some(Delivery::Message(Publication { data, .. })) = &delivery {
            inbox.unread -= cost(data.len());
            inbox.unreported += cost(data.len());
            self.writer.iter_mut().for_each(|writer| inbox.report_if_due(writer, id));
        }
        if delivery.is_some() || self.has_ended { Wait::Ready(delivery) } else { inbox.reader.until(waker, None) }
    }

    pub fn unsubscribe(&mut self, id: SubscriptionId) {
        let Some(writer) = &mut self.writer else { return self.forget(id) };
        writer.send(head(UNSUBSCRIBE, id), Body::EMPTY);
        self.inboxes[id].state = State::Leaving;
        self.inboxes[id].deliveries = VecDeque::new();
    }

    /// Ends every subscription, and drops what is unread.
    pub fn close(&mut self) {
        self.has_ended = true;
        for (_, inbox) in &mut self.inboxes {
            inbox.deliveries.clear();
            inbox.reader.wake();
        }
    }

    fn forget(&mut self, id: SubscriptionId) {
        self.filter_count -= self.inboxes.remove(id).terms.filters.len();
    }
}

/// What the connection does.
impl Inboxes {
    pub fn handle_open(&mut self) {
        let writer = self.writer.insert(FrameWriter::default());
        for (id, inbox) in &mut self.inboxes {
            inbox.send_subscribe(writer, id);
        }
    }

    pub fn handle_frame(&mut self, Frame { head, mut body }: Frame) -> Result<()> {
        let Some(writer) = self.writer.as_mut().filter(|_| !self.has_ended) else { return Ok(()) };
        writer.check_backlog()?;
        if (head.kind, head.channel) == (END, CONNECTION) {
            self.is_end_announced = true;
            return Ok(());
        }
        let id = (head.channel as usize).wrapping_sub(1);
        let inbox = self.inboxes.get_mut(id).ok_or_else(|| violation("a frame belongs to no subscription"))?;
        match (head.kind, inbox.state) {
            (UNSUBSCRIBED, State::Leaving) => self.forget(id),
            (_, State::Leaving) => {}
            (MESSAGE, _) => inbox.push_message(head.argument, body)?,
            (GAP, _) => inbox.push_gap(Gap::Slow(body.try_get_u64_le()?)),
            (TOPIC, _) => {
                let TopicFilter::Topic(topic) = take_filter(&mut &body[..])? else {
                    return Err(violation("a topic is malformed"));
                };
                inbox.topics.insert(head.argument, topic);
            }
            (STALLED, _) => {
                inbox.is_publisher_stalled = true;
                inbox.report_if_due(writer, id);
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
        self.writer = None;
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
