//! One subscriber at its publisher: what its subscriptions share.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::kept::KeptTotals;
use super::watch::{LONG_HOLD, Watch};
use crate::Address;
use crate::channels::Outbox;

/// A subscriber chooses its windows, so what it can make the publisher queue for its link is bounded here.
const MOST_QUEUED_BYTES: usize = 64 << 20;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Open,
    /// The publisher's close waits for it. It `wants_all` if it has a subscription that must lose nothing.
    Finishing {
        wants_all: bool,
    },
}

pub struct Subscriber {
    pub address: Address,
    pub outbox: Outbox,
    pub max_bytes: usize,
    pub delivered: u64,
    pub dropped: u64,
    pub kept: KeptTotals,
    /// The keys of its subscriptions, by channel.
    pub subscriptions: BTreeMap<u32, usize>,
    pub filter_count: usize,
    /// By channel, since when each subscription has had no room for a publish that it turned away.
    pub full_since: BTreeMap<u32, Instant>,
    pub watch: Watch,
    /// Whether it has turned a publish away since the watch last looked.
    pub has_refused: bool,
    /// It may ask for the retained topics only once, which bounds what it can have queued that way.
    pub has_listed: bool,
    pub state: State,
}

impl Subscriber {
    pub fn new(address: &Address, outbox: Outbox, max_bytes: usize) -> Self {
        Self {
            address: address.clone(),
            outbox,
            max_bytes,
            delivered: 0,
            dropped: 0,
            kept: KeptTotals::default(),
            subscriptions: BTreeMap::new(),
            filter_count: 0,
            full_since: BTreeMap::new(),
            watch: Watch::default(),
            has_refused: false,
            has_listed: false,
            state: State::Open,
        }
    }

    pub fn is_backed_up(&self) -> bool {
        self.outbox.queued_bytes() >= MOST_QUEUED_BYTES
    }

    /// Frames that are on their way cannot be dropped, so this wait can be ended only with the connection.
    pub fn is_link_awaited(&self) -> bool {
        self.state != State::Open || self.outbox.holds_lent()
    }

    /// How long it may stand still. A close gives it 10 s at least, which is all if it has asked never to be waited for.
    pub fn patience(&self, slow_timeout: Option<Duration>) -> Duration {
        let slow_timeout = slow_timeout.unwrap_or(Duration::MAX);
        match self.state {
            State::Open => slow_timeout,
            State::Finishing { wants_all: true } => slow_timeout.max(LONG_HOLD),
            State::Finishing { wants_all: false } => LONG_HOLD,
        }
    }
}
