use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The calls of one method at its server, or of one server at its client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallCounts {
    /// Those that are under way.
    pub running: u64,
    /// Those that have not been sent yet, or have not started yet.
    pub waiting: u64,
    /// Those that have ended with a reply, or at the end of their stream.
    pub succeeded: u64,
    /// Those that have ended otherwise, by being cancelled too.
    pub failed: u64,
}

/// How calls have ended, on any number of connections.
#[derive(Default)]
pub struct Totals {
    succeeded: AtomicU64,
    failed: AtomicU64,
}

impl Totals {
    pub fn add(&self, has_succeeded: bool) {
        if has_succeeded { &self.succeeded } else { &self.failed }.fetch_add(1, Relaxed);
    }

    pub fn counts(&self) -> CallCounts {
        CallCounts {
            succeeded: self.succeeded.load(Relaxed),
            failed: self.failed.load(Relaxed),
            ..CallCounts::default()
        }
    }
}
