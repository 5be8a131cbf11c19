//! One subscription at its publisher: its window, what it has been told of topics, and what it has missed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use super::routes::{Routes, TopicId};
use super::wire::*;
use super::{PublishId, SubscriberId, Topic};
use crate::Result;
use crate::frames::{Body, FrameWriter, Head};
use crate::protocol::record::admits;
use crate::protocol::require;

/// A subscriber chooses its windows, so what it can make the publisher queue, and keep as latest, is bounded here.
const MOST_HELD_BYTES: u64 = 64 << 20;

/// What a subscriber's subscriptions share.
#[derive(Default)]
pub struct Account {
    pub writer: FrameWriter,
    pub max_bytes: usize,
    pub delivered: u64,
    pub dropped: u64,
    pub kept_bytes: u64,
}

impl Account {
    pub fn is_backed_up(&self) -> bool {
        self.writer.queued_bytes() as u64 >= MOST_HELD_BYTES
    }
}

pub struct RemoteSubscription {
    pub subscriber: SubscriberId,
    channel: u32,
    pub terms: Terms,
    /// Whether publishes wait for it.
    pub is_waited_for: bool,
    /// The publishes that wait for it, each the oldest of its topic.
    pub blocked: BTreeSet<PublishId>,
    /// When it stops being waited for, unless credit comes first.
    pub times_out_at: Option<Instant>,
    /// The cost of what has been sent, and of what has been reported read.
    sent: u64,
    read: u64,
    /// Each matching message has a number. Those below `told` have been sent or reported missing.
    offered: u64,
    told: u64,
    /// One that has timed out has caught up once it has read this much.
    sent_at_last_drop: u64,
    is_stalled: bool,
    /// By number, the newest message of each topic that had no room.
    kept: BTreeMap<u64, (Topic, Body)>,
    kept_numbers: HashMap<Topic, u64>,
    kept_bytes: u64,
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
            times_out_at: None,
            sent: unread,
            read: 0,
            offered: 0,
            told: 0,
            sent_at_last_drop: 0,
            is_stalled: false,
            kept: BTreeMap::new(),
            kept_numbers: HashMap::new(),
            kept_bytes: 0,
            named: Vec::new(),
            epoch: 0,
        }
    }

    /// What has left and is known to be holding it up.
    pub fn stalled_bytes(&self, account: &Account) -> u64 {
        let queued = account.writer.queued_bytes_on(self.channel) as u64;
        if self.is_stalled { (self.sent - self.read).saturating_sub(queued) } else { 0 }
    }

    fn has_room(&self, account: &Account, len: usize, window: u64) -> bool {
        let is_backed_up = account.is_backed_up() && account.writer.queued_bytes_on(self.channel) > 0;
        !is_backed_up && admits(window, self.sent - self.read, cost(len))
    }

    /// Whether a publish with this place in the order of calls has to wait for it.
    pub fn holds_up(&self, account: &Account, len: usize, order: PublishId) -> bool {
        let is_behind_another = self.blocked.first().is_some_and(|first| *first < order);
        self.is_waited_for
            && len <= account.max_bytes
            && (is_behind_another || !self.has_room(account, len, self.terms.window))
    }

    pub fn stall(&mut self, account: &mut Account) {
        if !self.is_stalled {
            account.writer.send(Head::new(STALLED, self.channel), Body::EMPTY);
        }
        self.is_stalled = true;
    }

    pub fn stop_waiting_for(&mut self) {
        self.is_waited_for = false;
        self.sent_at_last_drop = self.sent;
    }

    /// Sends a message, or keeps or drops it if there is no room. If it is waited for, the publish has found room
    /// already, and its other subscriptions must not take that away.
    pub fn offer(&mut self, account: &mut Account, topic: &Topic, topic_id: TopicId, body: &Body) {
        let number = self.offered;
        self.offered += 1;
        if body.len() > account.max_bytes {
            self.drop_one(account);
        } else if self.is_waited_for || (self.kept.is_empty() && self.has_room(account, body.len(), self.terms.window))
        {
            self.send(account, topic, topic_id, body.clone(), number);
        } else if self.terms.when_slow == WhenSlow::Latest {
            self.keep(account, topic, body, number);
        } else {
            self.drop_one(account);
        }
    }

    fn drop_one(&mut self, account: &mut Account) {
        account.dropped += 1;
        self.sent_at_last_drop = self.sent;
        self.stall(account);
    }

    fn keep(&mut self, account: &mut Account, topic: &Topic, body: &Body, number: u64) {
        if let Some(&older) = self.kept_numbers.get(topic) {
            self.take_kept(account, older);
            self.drop_one(account);
        }
        let cost = cost(body.len());
        if !admits(self.terms.window, self.kept_bytes, cost) || !admits(MOST_HELD_BYTES, account.kept_bytes, cost) {
            return self.drop_one(account);
        }
        self.kept.insert(number, (topic.clone(), body.clone()));
        self.kept_numbers.insert(topic.clone(), number);
        self.kept_bytes += cost;
        account.kept_bytes += cost;
        self.stall(account);
    }

    fn take_kept(&mut self, account: &mut Account, number: u64) -> Option<(Topic, Body)> {
        let (topic, body) = self.kept.remove(&number)?;
        self.kept_numbers.remove(&topic);
        self.kept_bytes -= cost(body.len());
        account.kept_bytes -= cost(body.len());
        Some((topic, body))
    }

    fn send(&mut self, account: &mut Account, topic: &Topic, topic_id: TopicId, body: Body, number: u64) {
        self.report_gap_before(account, number);
        self.name(account, topic, topic_id);
        self.told = number + 1;
        self.sent += cost(body.len());
        account.delivered += 1;
        account.writer.send(Head::new(MESSAGE, self.channel).with(topic_id.id), body);
    }

    /// Tells it what an id stands for, unless it knows.
    fn name(&mut self, account: &mut Account, topic: &Topic, TopicId { id, epoch }: TopicId) {
        if epoch != self.epoch {
            self.named.clear();
            self.epoch = epoch;
        }
        let (word, bit) = (usize::from(id / 64), 1 << (id % 64));
        self.named.resize(self.named.len().max(word + 1), 0);
        if self.named[word] & bit == 0 {
            let mut frame = Vec::new();
            put_filter(&mut frame, &topic.into());
            account.writer.send(Head::new(TOPIC, self.channel).with(id), frame.into());
        }
        self.named[word] |= bit;
    }

    fn report_gap_before(&mut self, account: &mut Account, number: u64) {
        if number > self.told {
            account.writer.send(Head::new(GAP, self.channel), count(number - self.told));
        }
        self.told = number;
    }

    /// Returns whether that is progress.
    pub fn handle_credit(&mut self, account: &mut Account, routes: &mut Routes, credit: u64) -> Result<bool> {
        require(credit <= self.sent - self.read, "it has given credit for more than it was sent")?;
        self.read += credit;
        let is_progress = credit > 0 || self.read == self.sent;
        self.is_stalled = false;
        self.is_waited_for |= self.terms.when_slow == WhenSlow::Wait && self.read >= self.sent_at_last_drop;
        self.send_kept(account, routes, self.terms.window);
        if self.kept.is_empty() {
            self.report_gap_before(account, self.offered);
        } else {
            self.stall(account);
        }
        Ok(is_progress)
    }

    pub fn send_kept(&mut self, account: &mut Account, routes: &mut Routes, window: u64) {
        while let Some((&number, (_, body))) = self.kept.first_key_value()
            && self.has_room(account, body.len(), window)
        {
            let Some((topic, body)) = self.take_kept(account, number) else { return };
            self.send(account, &topic, routes.find(&topic).topic_id, body, number);
        }
    }

    /// The publisher is closing, and cannot wait for the reader.
    pub fn flush(&mut self, account: &mut Account, routes: &mut Routes) {
        self.send_kept(account, routes, 2 * self.terms.window);
        account.dropped += self.kept.len() as u64;
        self.forget_kept(account);
        self.report_gap_before(account, self.offered);
    }

    pub fn forget_kept(&mut self, account: &mut Account) {
        self.kept.clear();
        self.kept_numbers.clear();
        account.kept_bytes -= std::mem::take(&mut self.kept_bytes);
    }
}
