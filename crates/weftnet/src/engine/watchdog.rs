//! The platform's one timer. While a thread busy-polls the engine, it fires only if that thread stops. Otherwise it is set
//! to the next thing that is due.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::platform::Platform;

/// The watchdog's time while anything waits for the next poll.
const SHORT: Duration = Duration::from_millis(2);
/// Its time otherwise. This lies beyond the kernel's next tick, so resetting it does not reprogram the hardware timer,
/// which in a virtual machine takes as long as a round trip.
const LONG: Duration = Duration::from_millis(6);

pub struct Watchdog {
    platform: Arc<dyn Platform>,
    due: Option<Instant>,
    short_until: Instant,
    is_busy_polled: bool,
}

impl Watchdog {
    pub fn new(platform: Arc<dyn Platform>, now: Instant) -> Self {
        Self { platform, due: None, short_until: now, is_busy_polled: false }
    }

    pub fn is_busy_polled(&self) -> bool {
        self.is_busy_polled
    }

    pub fn start(&mut self, now: Instant) {
        self.is_busy_polled = true;
        self.reset(now);
    }

    /// It stays set until [`Self::set_timer`].
    pub fn stop(&mut self) {
        self.is_busy_polled = false;
    }

    /// A timer that is right already is left alone.
    pub fn set_timer(&mut self, due: Option<Instant>, now: Instant) {
        let is_right = self.due == due && due.is_none_or(|due| due > now);
        if !is_right {
            self.due = due;
            self.platform.set_timer(due.map(|due| due.saturating_duration_since(now)));
        }
    }

    /// The polling thread does this at every tick.
    pub fn reset(&mut self, now: Instant) {
        if self.is_busy_polled {
            self.set_timer(Some(now + if now < self.short_until { SHORT } else { LONG }), now);
        }
    }

    /// Something waits for the next poll, so the background thread is to take over soon if none comes.
    pub fn shorten(&mut self, now: Instant) {
        let was_long = now >= self.short_until;
        self.short_until = now + LONG;
        if was_long {
            self.reset(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::Reactor;

    #[test]
    fn the_watchdog_is_short_from_the_moment_that_anything_waits_until_nothing_has_for_a_while() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut watchdog = Watchdog::new(Arc::new(Reactor::new().unwrap()), start);
        watchdog.start(at(0));
        assert_eq!(watchdog.due, Some(at(6)));
        watchdog.shorten(at(1));
        assert_eq!(watchdog.due, Some(at(3)));
        watchdog.reset(at(2));
        assert_eq!(watchdog.due, Some(at(4)));
        watchdog.reset(at(7));
        assert_eq!(watchdog.due, Some(at(13)));

        watchdog.stop();
        watchdog.set_timer(None, at(8));
        watchdog.shorten(at(9));
        assert_eq!(watchdog.due, None);
        watchdog.start(at(10));
        assert_eq!(watchdog.due, Some(at(12)));
    }
}
