//! Deadlines that count only the time in which a connection does not move, so that a slow link does not trip them.

use std::time::Duration;

use super::progress::Progress;
use crate::{Error, ErrorKind, Result};

/// How long a call that is given no deadline may go without progress.
const STALL_TIME: Duration = Duration::from_secs(10);

/// What waits for the connection to move.
#[derive(Clone, Debug)]
pub enum StallSubject {
    /// A call, by its verb: "close", say.
    Call(String),
    /// Only destroying the connection frees its memory.
    CancelledTransfer,
}

/// Its host brings the timer. Checks are counted and not timed, so a stretch in which the host was blocked, and could not
/// feed the connection, counts as one.
pub struct StallWatch {
    subject: StallSubject,
    seen: u64,
    still_for: Duration,
}

impl StallWatch {
    pub const CHECK_INTERVAL: Duration = Duration::from_millis(250);

    pub fn new(subject: StallSubject, progress: Progress) -> Self {
        Self { subject, seen: progress.count, still_for: Duration::ZERO }
    }

    /// Call this every [`Self::CHECK_INTERVAL`], until it fails.
    pub fn check(&mut self, progress: Progress) -> Result<()> {
        self.still_for =
            if progress.count == self.seen { self.still_for + Self::CHECK_INTERVAL } else { Duration::ZERO };
        self.seen = progress.count;
        if self.still_for < progress.time_to_notice_outage {
            return Ok(());
        }
        // A congested link pauses for many round trips while it resends.
        let transfer_limit = STALL_TIME.min(Duration::from_secs(1) + 40 * progress.round_trip);
        let cause = match &self.subject {
            StallSubject::Call(verb) if self.still_for >= STALL_TIME => {
                format!("could not {verb}: nothing moved for {} ms", STALL_TIME.as_millis())
            }
            StallSubject::CancelledTransfer if self.still_for >= transfer_limit => {
                "a cancelled transfer was stuck".into()
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::TimedOut, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long it takes to fail, when nothing more moves.
    fn time_to_fail(watch: &mut StallWatch, progress: Progress) -> Duration {
        let checks = std::iter::repeat_with(|| watch.check(progress)).take(1000).take_while(Result::is_ok).count();
        StallWatch::CHECK_INTERVAL * (checks as u32 + 1)
    }

    #[test]
    fn progress_starts_the_time_afresh() {
        let mut watch = StallWatch::new(StallSubject::Call("close".into()), Progress::default());
        let after = |checks: u64| Progress { count: checks / 39, ..Progress::default() };
        assert!((0..=390).all(|checks| watch.check(after(checks)).is_ok()));
        assert_eq!(time_to_fail(&mut watch, after(390)), STALL_TIME);
    }

    #[test]
    fn a_cancelled_transfer_gets_longer_on_a_long_link() {
        for (round_trip, limit) in [(0, 1), (100, 5), (5000, 10)] {
            let progress = Progress { round_trip: Duration::from_millis(round_trip), ..Progress::default() };
            let mut watch = StallWatch::new(StallSubject::CancelledTransfer, progress);
            assert_eq!(time_to_fail(&mut watch, progress), Duration::from_secs(limit));
        }
    }
}
