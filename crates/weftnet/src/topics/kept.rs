//! What a publisher keeps for a subscription that has no room and is not waited for: at most one message of each topic.

use std::collections::{BTreeMap, HashMap};

use super::Topic;
use super::wire::{MOST_KEPT_BYTES, MOST_KEPT_TOPICS, cost};
use crate::channels::Body;
use crate::protocol::record::admits;

/// Where a message stands among those that match a subscription.
#[derive(Clone, Copy, Default)]
pub struct Position {
    /// How many came before it.
    pub number: u64,
    /// How many of those were too large for the subscriber.
    pub too_large: u64,
}

pub struct KeptMessage {
    pub topic: Topic,
    pub body: Body,
    pub position: Position,
}

/// The totals of all of one subscriber's subscriptions, which are bounded together.
#[derive(Default)]
pub struct KeptTotals {
    pub bytes: u64,
    messages: usize,
    missed_topics: usize,
}

#[derive(Default)]
pub struct KeptMessages {
    by_number: BTreeMap<u64, KeptMessage>,
    numbers: HashMap<Topic, u64>,
    bytes: u64,
    /// For each topic that has missed messages since its last one was sent, the number of the first that it missed.
    missed_since: HashMap<Topic, u64>,
    /// The starved topics that have a message kept, by their `missed_since`.
    starved: BTreeMap<u64, Topic>,
    last_sent: Option<u64>,
}

impl KeptMessages {
    pub fn len(&self) -> usize {
        self.by_number.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    pub fn oldest(&self) -> Option<&KeptMessage> {
        self.by_number.values().next()
    }

    /// For [`WhenSlow::Latest`](super::WhenSlow::Latest), and for a retained message. The message takes the place of its topic's last one.
    pub fn keep_newest(&mut self, totals: &mut KeptTotals, message: KeptMessage) {
        self.remove(totals, &message.topic);
        self.add(totals, message);
    }

    /// For [`WhenSlow::Drop`](super::WhenSlow::Drop). Room goes to whichever message comes first, so the last topics of
    /// each burst, and large messages among small ones, would never get any. So once other topics have overtaken a topic,
    /// its next message is kept. Past `most_bytes`, the topics that have gone without for longest are preferred.
    pub fn keep_if_starved(&mut self, totals: &mut KeptTotals, message: KeptMessage, most_bytes: u64) {
        let Some(&since) = self.missed_since.get(&message.topic) else { return self.note_missed(totals, message) };
        if Some(since) > self.last_sent || self.numbers.contains_key(&message.topic) {
            return;
        }
        while !admits(most_bytes, self.bytes, cost(message.body.len())) {
            let Some(least_starved) = self.starved.last_entry().filter(|other| *other.key() > since) else { return };
            let topic = least_starved.remove();
            self.remove(totals, &topic);
        }
        let topic = message.topic.clone();
        let is_kept = self.add(totals, message);
        if is_kept {
            self.starved.insert(since, topic);
        }
    }

    fn note_missed(&mut self, totals: &mut KeptTotals, KeptMessage { topic, position, .. }: KeptMessage) {
        if totals.missed_topics >= MOST_KEPT_TOPICS && self.is_empty() {
            totals.missed_topics -= std::mem::take(&mut self.missed_since).len();
        }
        if totals.missed_topics < MOST_KEPT_TOPICS {
            self.missed_since.insert(topic, position.number);
            totals.missed_topics += 1;
        }
    }

    pub fn note_sent(&mut self, totals: &mut KeptTotals, topic: &Topic, number: u64) {
        self.last_sent = Some(number);
        if !self.missed_since.is_empty()
            && let Some(since) = self.missed_since.remove(topic)
        {
            self.starved.remove(&since);
            totals.missed_topics -= 1;
        }
    }

    fn add(&mut self, totals: &mut KeptTotals, message: KeptMessage) -> bool {
        let cost = cost(message.body.len());
        if totals.messages >= MOST_KEPT_TOPICS || !admits(MOST_KEPT_BYTES, totals.bytes, cost) {
            return false;
        }
        self.numbers.insert(message.topic.clone(), message.position.number);
        self.by_number.insert(message.position.number, message);
        self.bytes += cost;
        totals.bytes += cost;
        totals.messages += 1;
        true
    }

    pub fn remove(&mut self, totals: &mut KeptTotals, topic: &Topic) -> Option<KeptMessage> {
        let message = self.by_number.remove(&self.numbers.remove(topic)?)?;
        self.bytes -= cost(message.body.len());
        totals.bytes -= cost(message.body.len());
        totals.messages -= 1;
        Some(message)
    }

    pub fn clear(&mut self, totals: &mut KeptTotals) {
        let all = std::mem::take(self);
        totals.bytes -= all.bytes;
        totals.messages -= all.len();
        totals.missed_topics -= all.missed_since.len();
    }
}
