//! A subscription's unread messages, in order, with the gaps between them.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Topic;
use super::wire::{MOST_KEPT_BYTES, MOST_KEPT_TOPICS, cost};
use crate::Address;
use crate::protocol::record::admits;

/// A reader that wants the latest is slow once it has had messages waiting for this long without a break.
const SLOW_TIME: Duration = Duration::from_millis(100);
/// A reader that is not slow yet may be this far behind, beyond its queue.
const MOST_BURST_BYTES: u64 = 64 << 20;
/// A quick reader holds this much beyond its queue.
const MOST_MOVED_BYTES: u64 = 16 << 10;

/// A message of a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Publication {
    /// What it was published on.
    pub topic: Topic,
    /// Its bytes.
    pub data: Bytes,
    /// Who has published it.
    pub publisher: Arc<Address>,
}

/// Messages were missed. [`Subscription::last_publisher`](crate::Subscription::last_publisher) says whose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gap {
    /// Exactly this many were dropped, as the reader or its link was slow.
    Slow(u64),
    /// The connection was lost, so any number may be missing.
    Disconnected,
    /// Exactly this many were larger than the subscriber's `max_message_size`.
    TooLarge(u64),
}

/// What comes next in a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// A message.
    Message(Publication),
    /// Messages are missing at this place.
    Gap(Gap),
}

#[derive(Default)]
pub struct Deliveries {
    entries: VecDeque<Delivery>,
    /// The cost of the messages.
    pub bytes: u64,
}

impl Deliveries {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn push_message(&mut self, message: Publication) {
        self.bytes += cost(message.data.len());
        self.entries.push_back(Delivery::Message(message));
    }

    /// It joins an earlier gap of its cause if no message is between them, so that gaps never outnumber messages by much.
    pub fn push_gap(&mut self, gap: Gap) {
        for earlier in self.entries.iter_mut().rev() {
            match (earlier, gap) {
                (Delivery::Message(_), _) => break,
                (Delivery::Gap(Gap::Disconnected), _) => return,
                (Delivery::Gap(Gap::Slow(earlier)), Gap::Slow(later))
                | (Delivery::Gap(Gap::TooLarge(earlier)), Gap::TooLarge(later)) => {
                    *earlier = earlier.saturating_add(later);
                    return;
                }
                _ => {}
            }
        }
        self.entries.push_back(Delivery::Gap(gap));
    }

    /// Moves the first deliveries, up to `count` of them and up to a cost of `MOST_MOVED_BYTES`. Returns their cost.
    pub fn move_small(&mut self, count: usize, taken: &mut VecDeque<Delivery>) -> u64 {
        let mut moved = 0;
        let fits = |delivery: &&Delivery| {
            let total = moved + if let Delivery::Message(message) = delivery { cost(message.data.len()) } else { 0 };
            moved = if total <= MOST_MOVED_BYTES { total } else { moved };
            moved == total
        };
        let count = self.entries.iter().take(count).take_while(fits).count();
        taken.extend(self.entries.drain(..count));
        self.bytes -= moved;
        moved
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Delivery> {
        let delivery = self.entries.pop_front()?;
        if let Delivery::Message(message) = &delivery {
            self.bytes -= cost(message.data.len());
        }
        Some(delivery)
    }
}

/// Keeps the [`Deliveries`] of a [`WhenSlow::Latest`](super::WhenSlow::Latest) subscription fresh. A slow reader is shown
/// rounds: the newest message of each topic that has one waiting, in their order. A round is read to its end whatever
/// comes meanwhile, or the first topics would take every turn.
pub struct Rounds {
    /// How many messages it has dropped as outdated.
    pub skipped: u64,
    window: u64,
    waiting_since: Option<Instant>,
    /// The messages of the round that are unread.
    round_left: usize,
    skipped_before_round: u64,
    was_slow_in_last_round: bool,
    /// Outdated messages are also skipped at this size, so that memory is bounded while nobody reads.
    full_at: u64,
}

impl Rounds {
    pub fn new(window: u64) -> Self {
        Self {
            skipped: 0,
            window,
            waiting_since: None,
            round_left: 0,
            skipped_before_round: 0,
            was_slow_in_last_round: false,
            full_at: window,
        }
    }

    fn is_slow(&self, now: Instant) -> bool {
        let has_skipped = self.was_slow_in_last_round || self.skipped > self.skipped_before_round;
        has_skipped || self.waiting_since.is_some_and(|since| now - since > SLOW_TIME)
    }

    /// It grows with what is left, so that the time spent on skipping stays in proportion.
    fn next_full_at(&self, deliveries: &Deliveries) -> u64 {
        deliveries.bytes + self.window.max(deliveries.bytes / 8)
    }

    pub fn push_message(&mut self, deliveries: &mut Deliveries, message: Publication, now: Instant) {
        if deliveries.bytes == 0 {
            self.waiting_since = Some(now);
        }
        deliveries.push_message(message);
        let excess = deliveries.bytes.saturating_sub(self.full_at);
        if excess > MOST_BURST_BYTES || (excess > 0 && self.is_slow(now)) {
            self.skip_outdated(deliveries);
        }
    }

    pub fn pop(&mut self, deliveries: &mut Deliveries, now: Instant) -> Option<Delivery> {
        if self.round_left == 0 && deliveries.bytes > 0 && self.is_slow(now) {
            self.round_left = self.skip_outdated(deliveries);
            self.was_slow_in_last_round = self.skipped > self.skipped_before_round;
            self.skipped_before_round = self.skipped;
        }
        let delivery = deliveries.pop()?;
        self.round_left = self.round_left.saturating_sub(matches!(delivery, Delivery::Message(_)).into());
        self.full_at = self.full_at.min(self.next_full_at(deliveries));
        Some(delivery)
    }

    /// Returns how many messages it has kept for the next round.
    fn skip_outdated(&mut self, deliveries: &mut Deliveries) -> usize {
        let all = std::mem::take(deliveries).entries;
        let messages =
            all.iter().filter_map(|it| if let Delivery::Message(message) = it { Some(message) } else { None });
        let newest = newest_of(&messages.collect::<Vec<_>>(), self.round_left);
        let mut index = 0;
        for delivery in all {
            match delivery {
                Delivery::Gap(gap) => deliveries.push_gap(gap),
                Delivery::Message(message) => {
                    if index < self.round_left || newest.contains(&index) {
                        deliveries.push_message(message);
                    } else {
                        self.skipped += 1;
                        deliveries.push_gap(Gap::Slow(1));
                    }
                    index += 1;
                }
            }
        }
        self.full_at = self.next_full_at(deliveries);
        newest.len()
    }
}

/// The index of each topic's newest message, from `start` on. Past the bounds, the topics that have been quiet for longest
/// are left out.
fn newest_of(messages: &[&Publication], start: usize) -> HashSet<usize> {
    let (mut topics, mut newest, mut bytes) = (HashSet::new(), HashSet::new(), 0);
    for (index, Publication { topic, data, .. }) in messages.iter().enumerate().skip(start).rev() {
        let is_newest = topics.insert(topic);
        if !is_newest {
            continue;
        }
        if newest.len() == MOST_KEPT_TOPICS || !admits(MOST_KEPT_BYTES, bytes, cost(data.len())) {
            break;
        }
        newest.insert(index);
        bytes += cost(data.len());
    }
    newest
}
