//! One subscription at its publisher: its window, what it has been told of topics, and what it has missed.

use std::collections::BTreeSet;
use std::time::Instant;

use super::kept::{KeptMessage, KeptMessages, Position};
use super::retained::{Owed, RetainedMessages};
use super::routes::{Routes, TopicId};
use super::subscriber::Subscriber;
use super::wire::*;
use super::{PublishId, SubscriberId, Topic};
use crate::Result;
use crate::channels::{Body, BodyRef, Head};
use crate::protocol::record::admits;
use crate::protocol::require;

pub struct RemoteSubscription {
    pub subscriber: SubscriberId,
    channel: u32,
    pub terms: Terms,
    /// Whether publishes wait for it.
    pub is_waited_for: bool,
    /// The publishes that wait for it, each the oldest of its topic.
    pub blocked: BTreeSet<PublishId>,
    /// The cost of what has been sent, and of what has been reported read.
    sent: u64,
    read: u64,
    /// The positions of the next message that matches, and of the first that has been neither sent nor reported missing.
    offered: Position,
    told: Position,
    /// A subscription that has timed out has caught up once it has read this much.
    sent_at_last_drop: u64,
    is_stalled: bool,
    /// The length of the message that it has turned away, until it has room for that.
    refused_len: Option<usize>,
    kept: KeptMessages,
    owed: Option<Owed>,
    /// A bit for each topic id of this epoch that it has been told.
    named: Vec<u64>,
    epoch: u64,
}

impl RemoteSubscription {
    pub fn new(subscriber: SubscriberId, channel: u32, terms: Terms, unread: u64) -> Self {
        Self {
            subscriber,
            channel,
            is_waited_for: terms.when_slow == WhenSlow::Wait,
            terms,
            blocked: BTreeSet::new(),
            sent: unread,
            read: 0,
            offered: Position::default(),
            told: Position::default(),
            sent_at_last_drop: 0,
            is_stalled: false,
            refused_len: None,
            kept: KeptMessages::default(),
            owed: None,
            named: Vec::new(),
            epoch: 0,
        }
    }

    /// What has left and is known to be holding it up.
    pub fn stalled_bytes(&self, subscriber: &Subscriber) -> u64 {
        let queued = subscriber.outbox.queued_bytes_on(self.channel) as u64;
        if self.is_stalled { (self.sent - self.read).saturating_sub(queued) } else { 0 }
    }

    #[inline]
    fn has_room(&self, subscriber: &Subscriber, len: usize) -> bool {
        let is_backed_up = subscriber.is_backed_up() && subscriber.outbox.queued_bytes_on(self.channel) > 0;
        !is_backed_up && admits(self.terms.window, self.sent - self.read, cost(len))
    }

    #[inline]
    fn is_behind(&self) -> bool {
        self.owed.is_some() || !self.kept.is_empty()
    }

    /// Whether a publish with this place in the order of calls has to wait for it.
    #[inline]
    pub fn holds_up(&self, subscriber: &Subscriber, len: usize, order: PublishId) -> bool {
        let is_behind_another = self.blocked.first().is_some_and(|first| *first < order) || self.is_behind();
        self.is_waited_for && len <= subscriber.max_bytes && (is_behind_another || !self.has_room(subscriber, len))
    }

    /// A publish is waiting for it, or has been turned away.
    pub fn handle_holding_up(&mut self, subscriber: &mut Subscriber, len: usize, now: Instant) {
        self.stall(subscriber);
        subscriber.has_refused = true;
        if self.refused_len.is_none() {
            self.refused_len = Some(len);
            subscriber.full_since.insert(self.channel, now);
            subscriber.watch.start();
        }
    }

    pub fn end_holding_up_if_room(&mut self, subscriber: &mut Subscriber) {
        if self.refused_len.is_some_and(|len| self.has_room(subscriber, len)) {
            self.end_holding_up(subscriber);
        }
    }

    fn end_holding_up(&mut self, subscriber: &mut Subscriber) {
        if self.refused_len.take().is_some() {
            subscriber.full_since.remove(&self.channel);
        }
    }

    /// Its messages are dropped until it has caught up.
    pub fn stop_waiting_for(&mut self, subscriber: &mut Subscriber) {
        self.end_holding_up(subscriber);
        self.is_waited_for = false;
        self.sent_at_last_drop = self.sent;
    }

    fn stall(&mut self, subscriber: &mut Subscriber) {
        if !self.is_stalled {
            subscriber.outbox.send(Head::new(STALLED, self.channel), BodyRef::EMPTY);
        }
        self.is_stalled = true;
    }

    /// From now on it is owed the retained messages, which go as it has room, and before any other.
    pub fn start(&mut self, subscriber: &mut Subscriber, routes: &mut Routes, retained: &RetainedMessages) {
        self.owed = retained.matching(&self.terms.filters);
        self.pay_owed(subscriber, routes, retained, Self::has_room);
    }

    fn pay_owed(
        &mut self,
        subscriber: &mut Subscriber,
        routes: &mut Routes,
        retained: &RetainedMessages,
        may_go: impl Fn(&Self, &Subscriber, usize) -> bool,
    ) {
        while let Some(len) = self.owed.as_ref().map(|owed| owed.data.len()) {
            let is_accepted = len <= subscriber.max_bytes;
            if is_accepted && !may_go(self, subscriber, len) {
                return self.stall(subscriber);
            }
            let Some((topic, body)) = self.take_owed(retained) else { return };
            if is_accepted {
                let position = self.take_position();
                self.send(subscriber, &topic, routes.find(&topic).topic_id, (&body).into(), position);
            } else {
                self.keep_or_drop(subscriber, &topic, (&body).into(), true);
            }
        }
    }

    /// A message that does not wait is about to follow what is owed, and may replace some of it at the publisher.
    #[cold]
    fn keep_owed(&mut self, subscriber: &mut Subscriber, retained: &RetainedMessages) {
        while let Some((topic, body)) = self.take_owed(retained) {
            self.keep_or_drop(subscriber, &topic, (&body).into(), true);
        }
    }

    fn take_owed(&mut self, retained: &RetainedMessages) -> Option<(Topic, Body)> {
        let Owed { topic, data, later } = self.owed.take()?;
        self.owed = later.into_owed(retained);
        Some((topic, Body::Whole(data)))
    }

    #[inline]
    fn take_position(&mut self) -> Position {
        let position = self.offered;
        self.offered.number += 1;
        position
    }

    /// Sends a message, or keeps or drops it if there is no room. If it is waited for, the publish has found room
    /// already, and its other subscriptions must not take that away.
    #[inline]
    pub fn offer(
        &mut self,
        subscriber: &mut Subscriber,
        topic: &Topic,
        topic_id: TopicId,
        body: BodyRef<'_>,
        retained: &RetainedMessages,
    ) {
        if !self.is_waited_for && self.owed.is_some() {
            self.keep_owed(subscriber, retained);
        }
        let may_go = self.is_waited_for || (self.kept.is_empty() && self.has_room(subscriber, body.len()));
        if may_go && body.len() <= subscriber.max_bytes {
            let position = self.take_position();
            self.send(subscriber, topic, topic_id, body, position);
        } else {
            self.keep_or_drop(subscriber, topic, body, false);
        }
    }

    fn keep_or_drop(&mut self, subscriber: &mut Subscriber, topic: &Topic, body: BodyRef<'_>, is_retained: bool) {
        let (position, kept_before) = (self.take_position(), self.kept.len());
        let message = KeptMessage { topic: topic.clone(), body: body.to_body(), position };
        match self.terms.when_slow {
            _ if body.len() > subscriber.max_bytes => self.offered.too_large += 1,
            _ if is_retained => self.kept.keep_newest(&mut subscriber.kept, message),
            WhenSlow::Latest => self.kept.keep_newest(&mut subscriber.kept, message),
            WhenSlow::Drop => self.kept.keep_if_starved(&mut subscriber.kept, message, self.terms.window),
            WhenSlow::Wait => {}
        }
        subscriber.dropped += (kept_before + 1 - self.kept.len()) as u64;
        self.sent_at_last_drop = self.sent;
        self.stall(subscriber);
    }

    #[inline]
    fn send(
        &mut self,
        subscriber: &mut Subscriber,
        topic: &Topic,
        topic_id: TopicId,
        body: BodyRef<'_>,
        position: Position,
    ) {
        if position.number > self.told.number {
            self.report_gap_before(subscriber, position);
        }
        self.name(subscriber, topic, topic_id);
        self.told.number += 1;
        self.sent += cost(body.len());
        self.kept.note_sent(&mut subscriber.kept, topic, position.number);
        if self.blocked.is_empty() {
            self.end_holding_up(subscriber);
        }
        if body.has_lent() {
            subscriber.watch.start();
        }
        subscriber.delivered += 1;
        subscriber.outbox.send(Head::new(MESSAGE, self.channel).with(topic_id.id), body);
    }

    /// Tells it what an id stands for, unless it knows.
    #[inline]
    fn name(&mut self, subscriber: &mut Subscriber, topic: &Topic, TopicId { id, epoch }: TopicId) {
        if epoch != self.epoch {
            self.named.clear();
            self.epoch = epoch;
        }
        let (word, bit) = (usize::from(id / 64), 1 << (id % 64));
        self.named.resize(self.named.len().max(word + 1), 0);
        if self.named[word] & bit == 0 {
            let mut frame = Vec::new();
            put_filter(&mut frame, &topic.into());
            subscriber.outbox.send(Head::new(TOPIC, self.channel).with(id), &frame[..]);
        }
        self.named[word] |= bit;
    }

    fn report_gap_before(&mut self, subscriber: &mut Subscriber, position: Position) {
        let too_large = position.too_large - self.told.too_large;
        for (cause, count) in [(SLOW, position.number - self.told.number - too_large), (TOO_LARGE, too_large)] {
            if count > 0 {
                subscriber.outbox.send(Head::new(GAP, self.channel).with(cause), &counts([count]));
            }
        }
        self.told = position;
    }

    /// Call `catch_up` afterwards.
    pub fn handle_credit(&mut self, credit: u64) -> Result<()> {
        require(credit <= self.sent - self.read, "it has given credit for more than it was sent")?;
        self.read += credit;
        self.is_stalled = false;
        self.is_waited_for |= self.terms.when_slow == WhenSlow::Wait && self.read >= self.sent_at_last_drop;
        Ok(())
    }

    /// There may be room now. It sends what it has kept, or else says what has been missed.
    pub fn catch_up(&mut self, subscriber: &mut Subscriber, routes: &mut Routes, retained: &RetainedMessages) {
        self.end_holding_up_if_room(subscriber);
        self.pay_owed(subscriber, routes, retained, Self::has_room);
        if self.terms.when_slow != WhenSlow::Latest {
            while self.kept.oldest().is_some_and(|oldest| self.has_room(subscriber, oldest.body.len())) {
                self.send_oldest(subscriber, routes);
            }
        } else if self.has_room(subscriber, 0) && !subscriber.is_backed_up() {
            self.send_round(subscriber, routes);
        }
        if self.kept.is_empty() {
            self.report_gap_before(subscriber, self.offered);
        } else if self.sent > self.read {
            self.stall(subscriber);
        }
    }

    /// The newest messages go all together, whatever their size. Sent one by one, the topics that are published first
    /// would be the oldest again before the others had had their turn.
    fn send_round(&mut self, subscriber: &mut Subscriber, routes: &mut Routes) {
        while !self.kept.is_empty() {
            self.send_oldest(subscriber, routes);
        }
    }

    fn send_oldest(&mut self, subscriber: &mut Subscriber, routes: &mut Routes) {
        let oldest = self.kept.oldest().map(|oldest| oldest.topic.clone());
        let oldest = oldest.and_then(|topic| self.kept.remove(&mut subscriber.kept, &topic));
        let Some(KeptMessage { topic, body, position }) = oldest else { return };
        self.send(subscriber, &topic, routes.find(&topic).topic_id, (&body).into(), position);
    }

    /// The publisher is closing, and does not wait for the reader.
    pub fn flush(&mut self, subscriber: &mut Subscriber, routes: &mut Routes, retained: &RetainedMessages) {
        let widens = self.terms.when_slow == WhenSlow::Wait && self.is_behind();
        if widens {
            subscriber.outbox.send(Head::new(WIDEN, self.channel), BodyRef::EMPTY);
            self.pay_owed(subscriber, routes, retained, |this, _, len| this.fits_when_widened(len));
        }
        self.keep_owed(subscriber, retained);
        if self.terms.when_slow == WhenSlow::Latest {
            self.send_round(subscriber, routes);
        }
        while widens && self.kept.oldest().is_some_and(|oldest| self.fits_when_widened(oldest.body.len())) {
            self.send_oldest(subscriber, routes);
        }
        subscriber.dropped += self.kept.len() as u64;
        self.close(subscriber);
        self.report_gap_before(subscriber, self.offered);
    }

    fn fits_when_widened(&self, len: usize) -> bool {
        admits(self.terms.window + MOST_RETAINED_BYTES, self.sent - self.read, cost(len))
    }

    pub fn close(&mut self, subscriber: &mut Subscriber) {
        self.stop_waiting_for(subscriber);
        self.owed = None;
        self.kept.clear(&mut subscriber.kept);
    }
}
