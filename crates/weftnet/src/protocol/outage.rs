//! Lets a session outlive its last rail for a while.

use std::time::{Duration, Instant};

use crate::Error;

#[derive(Debug, Default)]
pub struct Outage {
    /// How long one may last. `None` if the session cannot be resumed.
    allowed: Option<Duration>,
    /// While one lasts: its deadline, and the error that the session would have failed with at once.
    current: Option<(Instant, Error)>,
}

impl Outage {
    pub fn allowing(time: Option<Duration>) -> Self {
        Self { allowed: time, current: None }
    }

    pub fn is_under_way(&self) -> bool {
        self.current.is_some()
    }

    /// Begins one, unless it has begun. Gives the error back if none is allowed.
    pub fn begin(&mut self, error: Error, now: Instant) -> Result<(), Error> {
        let Some(allowed) = self.allowed else { return Err(error) };
        self.current.get_or_insert((now + allowed, error));
        Ok(())
    }

    pub fn end(&mut self) {
        self.current = None;
    }

    /// Allows none from now on. Fails if one is under way.
    pub fn forbid(&mut self) -> Result<(), Error> {
        self.allowed = None;
        self.current.take().map_or(Ok(()), |(_, error)| Err(error))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.current.as_ref().map(|(deadline, _)| *deadline)
    }

    /// Fails once the deadline has passed.
    pub fn handle_timeout(&mut self, now: Instant) -> Result<(), Error> {
        if self.deadline().is_some_and(|deadline| deadline <= now) { self.forbid() } else { Ok(()) }
    }
}
