//! A subscriber's subscriptions, which outlive its connections and cover all of its publishers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::TopicFilter;
use super::deliveries::{Deliveries, Delivery, Gap};
use super::inflow::Inflow;
use super::wire::*;
use crate::channels::{BodyRef, CONNECTION, Frame, Head, Outbox, Wait, Waiter};
use crate::error::{check_range, closed};
use crate::protocol::{Ticket, violation};
use crate::{Address, Result};

/// A slow reader can take minutes over a quarter of its queue. Reports this often keep its publisher moving evenly.
const LONGEST_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Its channel on every connection, less 1. It holds from `subscribe` until `unsubscribe`.
pub type SubscriptionId = usize;
/// Stands for one publisher, across its connections. It holds from `add_source` until `forget_source`.
pub type SourceId = usize;
/// It holds from `handle_open` until `handle_close`.
pub type FeedLinkId = usize;

/// Why a peer is no longer wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeavingCause {
    User,
    /// A name no longer has its address.
    Lookup,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Subscribing,
    Subscribed,
    /// It waits for the publishers to free its channel.
    Leaving,
}

#[derive(Default)]
struct Source {
    /// Set by its first connection.
    address: Option<Arc<Address>>,
    link: Option<FeedLinkId>,
    /// It is kept only for its unread messages.
    is_forgotten: bool,
}

/// One connection.
struct FeedLink {
    outbox: Outbox,
    address: Arc<Address>,
    /// `None` once its publisher has been left out.
    source: Option<SourceId>,
    report_interval: Duration,
    is_end_announced: bool,
}

struct Inbox {
    terms: Terms,
    state: State,
    inflows: FxHashMap<SourceId, Inflow>,
    /// The inflows that have something unread. Each hands out one delivery in its turn, so a busy one starves no other.
    turns: VecDeque<SourceId>,
    /// How many inflows are awaited.
    awaited: usize,
    /// Whether any publisher has confirmed the subscription.
    is_covered: bool,
    reader: Waiter,
}

impl Inbox {
    fn subscribe_at(&mut self, id: SubscriptionId, source: SourceId, outbox: &mut Outbox) {
        let inflow = self.inflows.entry(source).or_insert_with(|| Inflow::new(&self.terms, id as u32 + 1));
        inflow.send_subscribe(outbox, &self.terms);
        if std::mem::take(&mut inflow.is_gap_due) {
            self.push_gap(source, Gap::Disconnected);
        }
        self.set_awaited(source, self.state == State::Subscribing);
    }

    fn set_awaited(&mut self, source: SourceId, is_awaited: bool) {
        let Some(inflow) = self.inflows.get_mut(&source) else { return };
        self.awaited += usize::from(is_awaited);
        self.awaited -= usize::from(std::mem::replace(&mut inflow.is_awaited, is_awaited));
        self.reader.wake();
    }

    fn push_gap(&mut self, source: SourceId, gap: Gap) {
        let Some(inflow) = self.inflows.get_mut(&source) else { return };
        self.turns.extend(inflow.deliveries.is_empty().then_some(source));
        inflow.deliveries.push_gap(gap);
        self.reader.wake();
    }

    fn drop_unread(&mut self) {
        self.turns.clear();
        self.inflows.values_mut().for_each(|inflow| inflow.deliveries = Deliveries::default());
    }

    fn has_left(&self) -> bool {
        self.state == State::Leaving && self.awaited == 0
    }

    fn handle_control(&mut self, source: SourceId, head: Head, mut body: Bytes, outbox: &mut Outbox) -> Result<()> {
        let inflow = self.inflows.get_mut(&source).ok_or_else(|| violation("a frame belongs to no subscription"))?;
        match (head.kind, self.state) {
            (UNSUBSCRIBED, State::Leaving) => self.set_awaited(source, false),
            (_, State::Leaving) => {}
            (GAP, _) if head.argument == SLOW => self.push_gap(source, Gap::Slow(body.try_get_u64_le()?)),
            (GAP, _) if head.argument == TOO_LARGE => self.push_gap(source, Gap::TooLarge(body.try_get_u64_le()?)),
            (TOPIC, _) => {
                let TopicFilter::Topic(topic) = take_filter(&mut &body[..])? else {
                    return Err(violation("a topic is malformed"));
                };
                inflow.topics.insert(head.argument, topic);
            }
            (STALLED, _) => {
                inflow.is_publisher_stalled = true;
                inflow.report_if_due(outbox);
            }
            (WIDEN, _) => inflow.widen(),
            (SUBSCRIBED, _) => {
                (inflow.was_subscribed, self.is_covered) = (true, true);
                self.set_awaited(source, false);
            }
            _ => return Err(violation("a frame does not suit its subscription")),
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Inboxes {
    inboxes: Slab<Inbox>,
    filter_count: usize,
    sources: Slab<Source>,
    links: Slab<FeedLink>,
    /// Nothing more will come.
    has_ended: bool,
}

/// What the subscriber's user does.
impl Inboxes {
    pub fn subscribe(&mut self, terms: Terms) -> Result<SubscriptionId> {
        terms.check()?;
        self.check_open()?;
        check_range("the number of subscriptions", self.inboxes.len() + 1, 1, MAX_SUBSCRIPTIONS)?;
        check_range("the number of topics in all", self.filter_count + terms.filters.len(), 1, MAX_FILTERS)?;
        self.filter_count += terms.filters.len();
        let (state, (inflows, turns, reader)) = (State::Subscribing, Default::default());
        let id = self.inboxes.insert(Inbox { terms, state, inflows, turns, awaited: 0, is_covered: false, reader });
        for (_, FeedLink { outbox, source, .. }) in &mut self.links {
            source.inspect(|source| self.inboxes[id].subscribe_at(id, *source, outbox));
        }
        Ok(id)
    }

    fn check_open(&self) -> Result<()> {
        if self.has_ended { Err(closed("the subscriber is closed, or its feed is over")) } else { Ok(()) }
    }

    /// Is ready when every connected publisher has the subscription, and at least one has had it.
    pub fn poll_subscribed(&mut self, id: SubscriptionId, waker: &Waker) -> Result<Wait<()>> {
        let inbox = &mut self.inboxes[id];
        if inbox.is_covered && inbox.awaited == 0 {
            inbox.state = State::Subscribed;
            return Ok(Wait::Ready(()));
        }
        self.check_open()?;
        Ok(self.inboxes[id].reader.until(waker, None))
    }

    /// The next delivery, or `None` at the end.
    pub fn poll_delivery(&mut self, id: SubscriptionId, now: Instant, waker: &Waker) -> Wait<Option<Delivery>> {
        let inbox = &mut self.inboxes[id];
        let Some((source, inflow)) = inbox.turns.pop_front().and_then(|it| Some((it, inbox.inflows.get_mut(&it)?)))
        else {
            return if self.has_ended { Wait::Ready(None) } else { inbox.reader.until(waker, None) };
        };
        let delivery = inflow.pop(now);
        inbox.turns.extend((!inflow.deliveries.is_empty()).then_some(source));
        if let Some(FeedLink { outbox, report_interval, .. }) =
            self.sources[source].link.map(|link| &mut self.links[link])
        {
            inflow.report_if_due(outbox);
            inflow.report_if_late(outbox, *report_interval, now);
        }
        Wait::Ready(delivery)
    }

    /// The publisher whose delivery comes next.
    pub fn next_publisher(&self, id: SubscriptionId) -> Option<&Arc<Address>> {
        self.sources[*self.inboxes[id].turns.front()?].address.as_ref()
    }

    /// Moves up to `count` small deliveries out, if one publisher alone has any. None can go where a late report would cost messages.
    pub fn take_several(&mut self, id: SubscriptionId, count: usize, taken: &mut VecDeque<Delivery>) {
        let inbox = &mut self.inboxes[id];
        let Some(&source) = inbox.turns.front().filter(|_| inbox.turns.len() == 1) else { return };
        let link = self.sources[source].link.map(|link| &mut self.links[link]);
        let may_be_late = link.as_ref().is_none_or(|link| link.report_interval >= LONGEST_REPORT_INTERVAL);
        let Some(inflow) = inbox.inflows.get_mut(&source).filter(|_| may_be_late) else { return };
        inflow.take_several(count, taken);
        link.into_iter().for_each(|link| inflow.report_if_due(&mut link.outbox));
        if inflow.deliveries.is_empty() {
            inbox.turns.clear();
        }
    }

    pub fn unsubscribe(&mut self, id: SubscriptionId) {
        let inbox = &mut self.inboxes[id];
        inbox.state = State::Leaving;
        inbox.drop_unread();
        for (_, FeedLink { outbox, source, .. }) in &mut self.links {
            let Some(source) = source else { continue };
            outbox.send(Head::new(UNSUBSCRIBE, id as u32 + 1), BodyRef::EMPTY);
            inbox.set_awaited(*source, true);
        }
        self.forget_if_left(id);
    }

    pub fn is_connected(&self) -> bool {
        self.links.iter().any(|(_, link)| link.source.is_some())
    }

    /// No more will come. What is unread can still be read.
    pub fn end(&mut self) {
        for source in self.links.iter().filter_map(|(_, link)| link.source).collect::<Vec<_>>() {
            self.leave(source, LeavingCause::Lookup);
        }
        self.has_ended = true;
        self.inboxes.iter_mut().for_each(|(_, inbox)| inbox.reader.wake());
    }

    /// As `end`, and it drops what is unread.
    pub fn close(&mut self) {
        self.end();
        self.inboxes.iter_mut().for_each(|(_, inbox)| inbox.drop_unread());
    }

    fn forget_if_left(&mut self, id: SubscriptionId) {
        if self.inboxes[id].has_left() {
            self.filter_count -= self.inboxes.remove(id).terms.filters.len();
        }
    }
}

/// What the publishers and their connections do.
impl Inboxes {
    pub fn add_source(&mut self) -> SourceId {
        self.sources.insert(Source::default())
    }

    /// The source has no connection, and will have none. Earlier such sources go too, once their messages have been read.
    pub fn forget_source(&mut self, id: SourceId) {
        self.sources[id].is_forgotten = true;
        self.sources.retain(|id, source| {
            let is_needed = !source.is_forgotten
                || self
                    .inboxes
                    .iter()
                    .any(|(_, inbox)| inbox.inflows.get(&id).is_some_and(|it| !it.deliveries.is_empty()));
            if !is_needed {
                self.inboxes.iter_mut().for_each(|(_, inbox)| _ = inbox.inflows.remove(&id));
            }
            is_needed
        });
    }

    pub fn handle_open(
        &mut self,
        source: SourceId,
        address: &Address,
        mut outbox: Outbox,
        additions: &[u8],
    ) -> Result<FeedLinkId> {
        let slow_timeout = read_publisher_additions(additions)?;
        let report_interval = LONGEST_REPORT_INTERVAL.min(slow_timeout.unwrap_or(Duration::MAX) / 4);
        self.check_open()?;
        for (id, inbox) in self.inboxes.iter_mut().filter(|(_, inbox)| inbox.state != State::Leaving) {
            inbox.subscribe_at(id, source, &mut outbox);
        }
        let address = self.sources[source].address.insert(address.clone().into()).clone();
        let link = FeedLink { outbox, address, source: Some(source), report_interval, is_end_announced: false };
        Ok(*self.sources[source].link.insert(self.links.insert(link)))
    }

    pub fn handle_sent(&mut self, link: FeedLinkId, tickets: &[Ticket]) {
        self.links[link].outbox.handle_sent(tickets);
    }

    #[inline(always)]
    pub fn handle_frame(&mut self, link: FeedLinkId, Frame { head, body }: Frame, now: Instant) -> Result<()> {
        let FeedLink { outbox, address, source: Some(source), is_end_announced, .. } = &mut self.links[link] else {
            return Ok(());
        };
        outbox.check_backlog()?;
        if (head.kind, head.channel) == (END, CONNECTION) {
            *is_end_announced = true;
            return Ok(());
        }
        let id = (head.channel as usize).wrapping_sub(1);
        let inbox = self.inboxes.get_mut(id).ok_or_else(|| violation("a frame belongs to no subscription"))?;
        let Some(inflow) =
            inbox.inflows.get_mut(source).filter(|_| head.kind == MESSAGE && inbox.state != State::Leaving)
        else {
            inbox.handle_control(*source, head, body, outbox)?;
            self.forget_if_left(id);
            return Ok(());
        };
        let was_empty = inflow.deliveries.is_empty();
        inflow.push_message(address, head.argument, body, now)?;
        inflow.report_if_due(outbox);
        if was_empty {
            inbox.turns.push_back(*source);
            inbox.reader.wake();
        }
        Ok(())
    }

    /// The publisher is no longer wanted. If the user has asked for that, nothing that the user wants is missed.
    pub fn leave(&mut self, source: SourceId, cause: LeavingCause) {
        let Some(link) = self.sources[source].link else { return };
        self.links[link].outbox.finish();
        self.detach(link, Some(cause));
    }

    /// Returns whether the publisher has ended its feed.
    pub fn handle_close(&mut self, link: FeedLinkId, is_graceful: bool) -> bool {
        let is_complete = self.links[link].is_end_announced && is_graceful;
        self.detach(link, (!is_complete).then_some(LeavingCause::Lookup));
        self.links.remove(link).is_end_announced
    }

    /// Without a `cut`, the publisher has sent all that it had.
    fn detach(&mut self, link: FeedLinkId, cut: Option<LeavingCause>) {
        let Some(source) = self.links[link].source.take() else { return };
        self.sources[source].link = None;
        for (_, inbox) in &mut self.inboxes {
            inbox.set_awaited(source, false);
            let inflow = inbox.inflows.get_mut(&source).filter(|it| it.was_subscribed && inbox.state != State::Leaving);
            match (inflow, cut) {
                (Some(inflow), Some(LeavingCause::User)) => inflow.is_gap_due = true,
                (Some(_), Some(_)) => inbox.push_gap(source, Gap::Disconnected),
                _ => {}
            }
        }
        self.inboxes.retain(|_, inbox| !inbox.has_left());
        self.filter_count = self.inboxes.iter().map(|(_, inbox)| inbox.terms.filters.len()).sum();
    }
}
