//! What a poller needs of the system besides links. A simulation puts a virtual clock and a seed in its place.
#![forbid(unsafe_code)]

mod brief_lock;
mod lock;
mod reactor;
mod ready_set;
#[cfg(test)]
pub mod simulated;
mod worker;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

pub use brief_lock::{BriefGuard, BriefLock};
pub use lock::{Lock, LockGuard, give_way};
pub use reactor::{EventFd, Reactor, Readiness, Sleeper, Watchers, is_readable};
pub use ready_set::ReadySet;
pub use worker::Worker;

use crate::{Error, ErrorKind, Result};

pub trait Platform: Send + Sync {
    fn now(&self) -> Instant;

    /// The bytes must be unpredictable: they become nonces and keys.
    fn fill_random(&self, bytes: &mut [u8]) -> Result<()>;

    /// Has the poller run after this long, in place of any earlier time. `None` stops the timer.
    fn set_timer(&self, after: Option<Duration>);

    /// Has the poller run soon. Any thread may call this.
    fn wake(&self);

    /// Adds a descriptor that threads can sleep on. It wakes nobody until it is watched.
    fn add_queue(&self, queue: &dyn AsFd) -> Result<()>;

    fn watch_queue(&self, sleeper: Sleeper, queue: &dyn AsFd, is_watched: bool);
}

impl dyn Platform {
    pub fn random<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill_random(&mut bytes)?;
        Ok(bytes)
    }
}

/// The real system: a poller is run by whoever sleeps on the reactor.
impl Platform for Reactor {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        getrandom::fill(bytes).map_err(|error| Error::new(ErrorKind::Fabric, format!("no random numbers: {error}")))
    }

    fn set_timer(&self, after: Option<Duration>) {
        Reactor::set_timer(self, after);
    }

    fn wake(&self) {
        Reactor::wake(self);
    }

    fn add_queue(&self, queue: &dyn AsFd) -> Result<()> {
        self.add(queue)
    }

    fn watch_queue(&self, sleeper: Sleeper, queue: &dyn AsFd, is_watched: bool) {
        self.watch(sleeper, queue, is_watched);
    }
}
