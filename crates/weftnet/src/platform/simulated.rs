//! A platform on a virtual clock, whose random numbers follow from a seed.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Platform, Sleeper};
use crate::Result;
use crate::seeded::Random;

/// Stands still until it is set. Clones show the same time.
#[derive(Clone)]
pub struct Clock(Arc<Mutex<Instant>>);

impl Clock {
    pub fn new() -> Self {
        Self(Arc::new(Instant::now().into()))
    }

    pub fn now(&self) -> Instant {
        *self.0.lock()
    }

    /// It never goes back.
    pub fn advance_to(&self, time: Instant) {
        let mut now = self.0.lock();
        *now = time.max(*now);
    }
}

pub struct SimulatedPlatform {
    clock: Clock,
    random: Mutex<Random>,
    timer: Mutex<Option<Instant>>,
    woken_at: Mutex<Option<Instant>>,
}

impl SimulatedPlatform {
    pub fn new(clock: Clock, random: Random) -> Self {
        Self { clock, random: random.into(), timer: None.into(), woken_at: None.into() }
    }

    /// When a thread that sleeps on it would wake.
    pub fn next_wakeup(&self) -> Option<Instant> {
        self.timer.lock().iter().chain(&*self.woken_at.lock()).copied().min()
    }

    /// Clears what has fired. Returns whether anything had.
    pub fn take_wakeup(&self) -> bool {
        let has_expired = self.timer.lock().take_if(|due| *due <= self.now()).is_some();
        let was_woken = self.woken_at.lock().take().is_some();
        has_expired || was_woken
    }
}

impl Platform for SimulatedPlatform {
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        let mut random = self.random.lock();
        bytes.fill_with(|| random.below(256) as u8);
        Ok(())
    }

    fn set_timer(&self, after: Option<Duration>) {
        *self.timer.lock() = after.map(|after| self.now() + after);
    }

    fn wake(&self) {
        self.woken_at.lock().get_or_insert(self.now());
    }

    fn add_queue(&self, _: &dyn AsFd) -> Result<()> {
        unreachable!("a simulated link has no descriptor")
    }

    fn watch_queue(&self, _: Sleeper, _: &dyn AsFd, _: bool) {}
}
