//! Deadlines that destroy a connection.

use std::time::{Duration, Instant};

use crate::connection::{SharedConnection, StallSubject, StallWatch};
use crate::{Error, ErrorKind};

/// How long a call may wait for the peer before it destroys the connection.
#[derive(Clone, Copy)]
pub enum Deadline {
    UntilStalled,
    Total { since: Instant, limit: Duration },
}

impl Deadline {
    pub fn total(limit: Duration) -> Self {
        Self::Total { since: Instant::now(), limit }
    }

    /// Waits until the deadline has passed, and gives the error of the call with this verb. Run this on the background thread.
    pub async fn passed(self, connection: &SharedConnection, verb: &str) -> Error {
        if let Self::Total { since, limit } = self {
            tokio::time::sleep(limit.saturating_sub(since.elapsed())).await;
            return Error::new(ErrorKind::TimedOut, format!("could not {verb} within {} ms", limit.as_millis()));
        }
        let progress = || connection.lock().measure_progress();
        let mut watch = StallWatch::new(StallSubject::Call(verb.into()), progress());
        loop {
            tokio::time::sleep(StallWatch::CHECK_INTERVAL).await;
            if let Err(error) = watch.check(progress()) {
                return error;
            }
        }
    }
}
