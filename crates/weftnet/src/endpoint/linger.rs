//! The wait of a close for the sends that were posted before it.

use std::time::{Duration, Instant};

use crate::link::{ConnectedQueue, LinkActivity, Queue, RawLink};
use crate::{Error, ErrorKind};

/// Nothing signals that a socket has emptied, so it is looked at this often.
const SOCKET_CHECK: Duration = Duration::from_millis(1);

pub struct Linger {
    began: Instant,
    limit: Duration,
    /// How many bytes the socket had delivered, if the last check found it empty.
    empty_at: Option<u64>,
    has_timed_out: bool,
}

impl Linger {
    pub fn new(limit: Duration) -> Self {
        Self { began: Instant::now(), limit, empty_at: None, has_timed_out: false }
    }

    /// Call this after each poll. Returns whether the link is to be closed now.
    pub fn check(&mut self, raw: &RawLink, queue: &ConnectedQueue) -> bool {
        let is_delivered = if raw.unfinished() == 0 { self.check_socket(raw, queue) } else { false };
        self.has_timed_out = !is_delivered && self.began.elapsed() >= self.limit;
        is_delivered || self.has_timed_out
    }

    /// tcp completes a send once the kernel has it, and an inject never. The provider has none left if a poll has put
    /// nothing into an empty socket.
    fn check_socket(&mut self, raw: &RawLink, queue: &ConnectedQueue) -> bool {
        let Some(activity) = queue.activity(raw.link.id) else { return true };
        let before = self.empty_at;
        self.empty_at = (!activity.has_undelivered).then_some(activity.bytes_delivered);
        self.empty_at.is_some() && self.empty_at == before
    }

    pub fn time_to_next_check(&self, raw: &RawLink) -> Duration {
        let left = self.limit.saturating_sub(self.began.elapsed());
        if raw.unfinished() == 0 { left.min(SOCKET_CHECK) } else { left }
    }

    /// For a link that the last poll has closed.
    pub fn failure(&self, raw: &RawLink, queue: &ConnectedQueue) -> Option<Error> {
        if self.has_timed_out {
            let cause = format!("the peer did not take every send within {} ms", self.limit.as_millis());
            return Some(Error::new(ErrorKind::TimedOut, cause));
        }
        // The end of the stream counts as one byte.
        let has_lost_bytes = |last: LinkActivity| last.bytes_written > last.bytes_delivered + 1;
        let is_cut_short = raw.unfinished() > 0
            || (self.empty_at.is_none() && queue.activity(raw.link.id).is_some_and(has_lost_bytes));
        is_cut_short.then(|| Error::new(ErrorKind::Reset, "it closed before its last sends had reached the peer"))
    }
}
