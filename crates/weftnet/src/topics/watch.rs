//! Watches a subscriber for as long as its publisher waits for it, and tells a slow one from one that is stuck.

use std::task::Waker;
use std::time::Duration;

use crate::Error;
use crate::channels::{Wait, Waiter};

/// A subscriber that has held its publisher up for this long is named in a warning.
pub const LONG_HOLD: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

/// Tells a link that is slow from one that is stuck.
#[derive(Clone, Copy, Default)]
pub struct LinkProgress {
    /// It is larger than at the last look if anything has moved either way, or if the link waits to be resumed.
    pub count: u64,
    /// How long a link that can resume may stand still before its outage is noticed.
    pub time_to_notice_outage: Duration,
}

/// What a check has found that the rules cannot act on themselves.
#[derive(Debug)]
pub enum Finding {
    /// The subscriber has held the publisher up for [`LONG_HOLD`], and is still waited for.
    LongHold,
    /// The subscriber lives, but is to be disconnected with messages still to be delivered.
    GivenUp(Error),
}

#[derive(Default)]
pub struct Watch {
    is_on: bool,
    watcher: Waiter,
    interval: Duration,
    reports: u64,
    seen: Option<u64>,
    /// Checks are counted and not timed, so a pause of this program counts as one.
    still_for: Duration,
    is_long_hold: bool,
}

impl Watch {
    /// Call it whenever the publisher begins to wait.
    pub fn start(&mut self) {
        self.is_on = true;
        self.watcher.wake();
    }

    pub fn stop(&mut self) {
        (self.is_on, self.seen, self.is_long_hold) = (false, None, false);
    }

    /// The subscriber has said that it has read something.
    pub fn handle_read(&mut self) {
        self.reports += 1;
    }

    /// Gives the time to sleep before the next check.
    pub fn poll_interval(&mut self, patience: Duration, waker: &Waker) -> Wait<Duration> {
        self.interval = LONGEST_INTERVAL.min(patience / 4);
        if self.is_on { Wait::Ready(self.interval) } else { self.watcher.until(waker, None) }
    }

    /// Returns whether the subscriber has stood still for longer than its patience.
    pub fn check_stuck(&mut self, link: LinkProgress, patience: Duration) -> bool {
        let progress = Some(link.count + self.reports);
        self.still_for = if progress == self.seen { self.still_for + self.interval } else { Duration::ZERO };
        self.seen = progress;
        self.still_for >= patience.max(link.time_to_notice_outage)
    }

    /// Returns true once for each time that the subscriber has been full, or stood still, for [`LONG_HOLD`]. A full
    /// subscriber holds nobody up while nothing is published, so that waits until it `is_holding_up`.
    pub fn check_long_hold(&mut self, full_for: Duration, is_holding_up: bool) -> bool {
        let was_long_hold = self.is_long_hold;
        self.is_long_hold = self.still_for.max(full_for) >= LONG_HOLD && (is_holding_up || was_long_hold);
        self.is_long_hold && !was_long_hold
    }
}
