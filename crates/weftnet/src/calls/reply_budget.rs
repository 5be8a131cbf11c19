//! Bounds the replies that one connection can make a server hold. A reply exists once its method has returned, so it is the
//! starting of methods that waits. A *claim* is the right to make one reply, or one item of a stream.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::channels::{Outbox, Wait};

/// While a connection has this much queued, only the methods with less than `METHOD_SHARE` queued may start.
const MOST_QUEUED_BYTES: usize = 256 << 20;
const METHOD_SHARE: usize = 1 << 20;
/// At first, the claims of one method may be expected to bring this much.
const FIRST_ALLOWANCE: usize = 64 << 20;
/// Calls may be waiting for each other. So the allowance doubles this often while calls wait and the method has nothing queued.
const GROWTH_INTERVAL: Duration = Duration::from_millis(50);
/// For replies of a known size it passes `MOST_QUEUED_BYTES` only after so many intervals in which no claim has ended.
const STUCK_INTERVALS: u32 = 100;
const UNKNOWN_REPLY_BYTES: usize = 2 << 20;

/// What a method's replies have lately been like, on all connections. 0 is unknown.
#[derive(Default)]
pub struct ReplySize(AtomicUsize);

impl ReplySize {
    fn is_known(&self) -> bool {
        self.0.load(Relaxed) > 0
    }

    fn expected(&self) -> usize {
        if self.is_known() { self.0.load(Relaxed) } else { UNKNOWN_REPLY_BYTES }
    }

    pub fn note(&self, bytes: usize) {
        self.0.store(bytes.max(self.0.load(Relaxed) / 8 * 7).max(1), Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    None,
    /// With its place in the line.
    Awaited(u64),
    Held,
}

/// A budget of one method on one connection: for its first replies, or for the later items of its streams.
#[derive(Default)]
pub struct ReplyBudget {
    claims: usize,
    doublings: u32,
    stuck_intervals: u32,
    grows_at: Option<Instant>,
    line: BTreeMap<u64, Waker>,
    joins: u64,
}

impl ReplyBudget {
    pub fn poll_claim(
        &mut self,
        claim: &mut Claim,
        (method, size): (u16, &ReplySize),
        outbox: &Outbox,
        now: Instant,
        waker: &Waker,
    ) -> Wait<()> {
        let place = match *claim {
            Claim::Held => return Wait::Ready(()),
            Claim::Awaited(place) => place,
            Claim::None => self.joins,
        };
        let (queued, is_first) = (outbox.queued_bytes_of(method), self.line.range(..place).next().is_none());
        let is_backed_up = outbox.queued_bytes() >= MOST_QUEUED_BYTES && queued >= METHOD_SHARE;
        let is_growth_due = is_first && self.grows_at.take_if(|at| *at <= now).is_some();
        if is_backed_up {
            self.doublings = 0;
        } else if is_growth_due && queued == 0 {
            self.grow(size);
        }
        if is_first && !is_backed_up && (self.claims * size.expected()) >> self.doublings < FIRST_ALLOWANCE {
            self.release(claim);
            (self.claims, *claim) = (self.claims + 1, Claim::Held);
            return Wait::Ready(());
        }
        self.line.insert(place, waker.clone());
        (self.joins, *claim) = (self.joins + 1, Claim::Awaited(place));
        Wait::Until((is_first && !is_backed_up).then(|| *self.grows_at.get_or_insert(now + GROWTH_INTERVAL)))
    }

    fn grow(&mut self, size: &ReplySize) {
        self.stuck_intervals += 1;
        let is_modest = !size.is_known() || FIRST_ALLOWANCE << self.doublings < MOST_QUEUED_BYTES;
        if is_modest || self.stuck_intervals == STUCK_INTERVALS {
            (self.doublings, self.stuck_intervals) = (self.doublings + 1, 0);
        }
    }

    /// Gives a claim up, or a place in the line.
    pub fn release(&mut self, claim: &mut Claim) {
        match std::mem::replace(claim, Claim::None) {
            Claim::None => return,
            Claim::Awaited(place) => drop(self.line.remove(&place)),
            Claim::Held => (self.claims, self.stuck_intervals) = (self.claims - 1, 0),
        }
        self.grows_at.take_if(|_| self.line.is_empty());
        self.wake_first();
    }

    pub fn wake_first(&self) {
        self.line.values().take(1).for_each(Waker::wake_by_ref);
    }
}
