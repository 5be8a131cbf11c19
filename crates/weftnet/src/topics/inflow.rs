//! What one publisher gives one subscription, across connections: its unread messages and gaps, and the credit for them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::Topic;
use super::deliveries::{Deliveries, Delivery, Publication, Rounds};
use super::wire::*;
use crate::channels::{Head, Outbox};
use crate::protocol::record::admits;
use crate::protocol::{LARGE_MESSAGE, require, violation};
use crate::{Address, Result};

pub struct Inflow {
    pub deliveries: Deliveries,
    /// Whether the publisher has ever confirmed the subscription, so that a lost connection is a gap.
    pub was_subscribed: bool,
    /// The user has left the publisher out. If it comes back, there is a gap to tell of.
    pub is_gap_due: bool,
    /// The publisher has yet to confirm a subscribe or an unsubscribe that somebody waits for.
    pub is_awaited: bool,
    pub is_publisher_stalled: bool,
    pub topics: FxHashMap<u16, Topic>,
    channel: u32,
    window: u64,
    /// How far a closing publisher may go past the window.
    widening: u64,
    /// For [`WhenSlow::Latest`], which gives credit as messages arrive, so that it has the newest at hand.
    rounds: Option<Rounds>,
    unreported: u64,
    skips_reported: u64,
    /// When it next reports what has been read, however little that is.
    report_at: Option<Instant>,
}

impl Inflow {
    pub fn new(terms: &Terms, channel: u32) -> Self {
        Self {
            deliveries: Deliveries::default(),
            was_subscribed: false,
            is_gap_due: false,
            is_awaited: false,
            is_publisher_stalled: false,
            topics: FxHashMap::default(),
            channel,
            window: terms.window,
            widening: 0,
            rounds: (terms.when_slow == WhenSlow::Latest).then(|| Rounds::new(terms.window)),
            unreported: 0,
            skips_reported: 0,
            report_at: None,
        }
    }

    /// The cost of the messages that the publisher has yet to get credit for, by being read.
    fn unread(&self) -> u64 {
        if self.rounds.is_some() { 0 } else { self.deliveries.bytes }
    }

    fn skipped(&self) -> u64 {
        self.rounds.as_ref().map_or(0, |rounds| rounds.skipped)
    }

    pub fn send_subscribe(&mut self, outbox: &mut Outbox, terms: &Terms) {
        (self.unreported, self.skips_reported, self.is_publisher_stalled, self.widening) =
            (0, self.skipped(), false, 0);
        self.topics.clear();
        outbox.send(Head::new(SUBSCRIBE, self.channel).with(terms.when_slow as u16), &terms.encode(self.unread()));
    }

    /// The publisher is closing, and sends the retained messages that have had no room.
    pub fn widen(&mut self) {
        self.widening = MOST_RETAINED_BYTES;
    }

    #[inline]
    pub fn report_if_due(&mut self, outbox: &mut Outbox) {
        let is_awaited = self.is_publisher_stalled && (self.unreported > 0 || self.unread() == 0);
        if is_awaited || 4 * self.unreported >= self.window {
            self.report(outbox);
        }
    }

    pub fn report_if_late(&mut self, outbox: &mut Outbox, interval: Duration, now: Instant) {
        if now < *self.report_at.get_or_insert(now + interval) {
            return;
        }
        self.report_at = Some(now + interval);
        if self.unreported > 0 {
            self.report(outbox);
        }
    }

    fn report(&mut self, outbox: &mut Outbox) {
        outbox.send(Head::new(CREDIT, self.channel), &counts([self.unreported, self.skipped() - self.skips_reported]));
        (self.unreported, self.skips_reported, self.is_publisher_stalled) = (0, self.skipped(), false);
    }

    #[inline(always)]
    pub fn push_message(&mut self, publisher: &Arc<Address>, topic_id: u16, data: Bytes, now: Instant) -> Result<()> {
        let topic =
            self.topics.get(&topic_id).ok_or_else(|| violation("a message has a topic that it has not named"))?;
        let cost = cost(data.len());
        let mut message = Publication { topic: topic.clone(), data, publisher: publisher.clone() };
        require(admits(self.window + self.widening, self.unread(), cost), "it has overrun a subscription")?;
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
        Ok(())
    }

    pub fn pop(&mut self, now: Instant) -> Option<Delivery> {
        let unread = self.unread();
        let delivery = match &mut self.rounds {
            Some(rounds) => rounds.pop(&mut self.deliveries, now),
            None => self.deliveries.pop(),
        };
        self.unreported += unread - self.unread();
        delivery
    }

    /// Moves up to `count` small deliveries out, and counts them as read. None can go where a later message may replace them.
    pub fn take_several(&mut self, count: usize, taken: &mut std::collections::VecDeque<Delivery>) {
        if self.rounds.is_none() {
            self.unreported += self.deliveries.move_small(count, taken);
        }
    }
}
