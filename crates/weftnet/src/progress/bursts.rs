//! Tells a writer that keeps sending from a writer that has paused.
//!
//! A *burst* is a series of sends with no pause between them, on any of a poller's connections. One connection alone could
//! not tell: a writer that serves 16 connections in turn comes back to each only after 15 system calls.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

/// A longer time between the end of one send and the start of the next is a pause.
const LONGEST_GAP: Duration = Duration::from_micros(20);

/// Counts from 1.
pub type BurstNumber = u64;

/// Writers that race here may misjudge one pause. That changes only whether a message leaves at once or at the next poll.
#[repr(align(128))]
pub struct Bursts {
    origin: Instant,
    number: AtomicU64,
    /// The burst lasts until so many nanoseconds after `origin`.
    lasts_until: AtomicU64,
    /// The connection that has last sent a message by itself, and whether any has since the pages were last flushed.
    last_sender: AtomicU64,
    has_sent_at_once: AtomicBool,
}

impl Bursts {
    pub fn new(origin: Instant) -> Self {
        Self { origin, number: 0.into(), lasts_until: 0.into(), last_sender: 0.into(), has_sent_at_once: false.into() }
    }

    /// A connection sends without waiting for a poll. Returns whether the last connection to do so was another.
    #[inline]
    pub fn note_sent_at_once(&self, connection: u64) -> bool {
        self.has_sent_at_once.store(true, Relaxed);
        let follows_another = self.last_sender.load(Relaxed) != connection;
        self.last_sender.store(connection, Relaxed);
        follows_another
    }

    #[inline]
    pub fn take_sent_at_once(&self) -> bool {
        let has_sent = self.has_sent_at_once.load(Relaxed);
        self.has_sent_at_once.store(false, Relaxed);
        has_sent
    }

    /// A send begins. Returns the burst that it belongs to.
    pub fn join(&self, now: Instant) -> BurstNumber {
        let number = self.number.load(Relaxed) + u64::from(!self.is_on(now));
        self.number.store(number, Relaxed);
        self.extend(now);
        number
    }

    /// A send has ended. The time that it took is no pause.
    pub fn extend(&self, now: Instant) {
        self.lasts_until.store(self.nanoseconds_until(now + LONGEST_GAP), Relaxed);
    }

    pub fn is_on(&self, time: Instant) -> bool {
        self.nanoseconds_until(time) < self.lasts_until.load(Relaxed)
    }

    pub fn latest(&self) -> BurstNumber {
        self.number.load(Relaxed)
    }

    fn nanoseconds_until(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64
    }
}
