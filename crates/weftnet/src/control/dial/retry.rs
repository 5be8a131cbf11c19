//! Repeats a dial until its deadline, and gives each attempt a deadline of its own.

use std::time::Duration;

use tokio::time::sleep;

use super::timeout_while_running;
use crate::link::{UNANSWERED_TIME, may_try_another};
use crate::{Error, ErrorKind, Result};

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// Stands in for a peer timeout that is off.
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// How long one attempt waits for each step.
#[derive(Clone, Copy, Debug)]
pub struct AttemptLimits {
    /// For the name's addresses, and then for any answer from one of them.
    pub answer: Duration,
    /// For the rest of the handshake, which includes the listener's `admit`.
    pub handshake: Duration,
}

impl AttemptLimits {
    pub const NONE: Self = Self { answer: Duration::MAX, handshake: Duration::MAX };
}

/// The waits between attempts, which double up to a limit.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST_BACKOFF)
    }
}

impl Backoff {
    pub fn next_wait(&mut self) -> Duration {
        let longest = self.0;
        self.0 = LONGEST_BACKOFF.min(longest * 2);
        // Jitter keeps a thousand senders from coming back all at once.
        longest / 2 + longest * (getrandom::u32().unwrap_or(0) % 256) / 512
    }
}

/// When and for how long to dial.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub timeout: Duration,
    pub retries: bool,
    pub peer_timeout: Option<Duration>,
}

impl Schedule {
    /// The error of the deadline names no address.
    pub async fn run<T, F: Future<Output = Result<T>>>(self, attempt: impl Fn(AttemptLimits) -> F) -> Result<T> {
        let mut last = None;
        if !self.timeout.is_zero()
            && let Some(outcome) = timeout_while_running(self.timeout, self.repeat(attempt, &mut last)).await
        {
            return outcome;
        }
        Err(self.deadline_error(last))
    }

    pub fn deadline_error(self, last: Option<Error>) -> Error {
        let why = last.map(|error| format!("; the last try gave: {}", error.cause())).unwrap_or_default();
        Error::new(ErrorKind::TimedOut, format!("could not connect in {} ms{why}", self.timeout.as_millis()))
    }

    async fn repeat<T, F: Future<Output = Result<T>>>(
        self,
        attempt: impl Fn(AttemptLimits) -> F,
        last: &mut Option<Error>,
    ) -> Result<T> {
        if !self.retries {
            return attempt(AttemptLimits::NONE).await;
        }
        let peer_timeout = self.peer_timeout.unwrap_or(DEFAULT_PEER_TIMEOUT).max(UNANSWERED_TIME);
        let mut limits = AttemptLimits { answer: UNANSWERED_TIME, handshake: peer_timeout };
        let mut backoff = Backoff::default();
        loop {
            let error = match attempt(limits).await {
                Err(error) if may_pass(&error) => error,
                outcome => return outcome,
            };
            // A peer that is only slow gets through once the limits have grown to suit it.
            if error.kind() == ErrorKind::TimedOut {
                limits.answer = peer_timeout.min(limits.answer * 2);
                limits.handshake = limits.handshake.saturating_mul(2);
            }
            *last = Some(error);
            sleep(backoff.next_wait()).await;
        }
    }
}

/// Whether a later attempt may fare better: the failure is neither the peer's answer nor a mistake of this end's.
fn may_pass(error: &Error) -> bool {
    use ErrorKind::{Capability, InvalidInput, NoProvider, OutOfRange};
    may_try_another(error) && !matches!(error.kind(), Capability | InvalidInput | NoProvider | OutOfRange)
}
