//! The host's lease on a poller, and the platform's one timer.
//!
//! While the host has the lease, traffic does not wake the background thread. The host renews the lease as it polls, and
//! the timer fires only if it does not: it is blocked, or traffic has stopped. With no lease, the timer is set to the next
//! thing that is due.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::platform::Platform;

/// The watchdog's time while anything waits for the next poll.
const SHORT: Duration = Duration::from_millis(2);
/// Its time otherwise. This lies beyond the kernel's next tick, so resetting it does not reprogram the hardware timer,
/// which in a virtual machine takes as long as a round trip.
const LONG: Duration = Duration::from_millis(10);
/// A host that sleeps on the poller renews the lease only when this much is left.
const RENEWAL_MARGIN: Duration = Duration::from_millis(5);

pub struct Watchdog {
    platform: Arc<dyn Platform>,
    due: Option<Instant>,
    short_until: Instant,
    is_leased: bool,
    last_pause: Option<Instant>,
}

impl Watchdog {
    pub fn new(platform: Arc<dyn Platform>, now: Instant) -> Self {
        Self { platform, due: None, short_until: now, is_leased: false, last_pause: None }
    }

    pub fn start(&mut self, now: Instant) {
        self.is_leased = true;
        self.reset(now);
    }

    /// It stays set until [`Self::set_timer`].
    pub fn stop(&mut self) {
        self.is_leased = false;
    }

    /// The host stops polling. Returns whether it is likely to poll again before a lease would end.
    pub fn note_pause(&mut self, now: Instant) -> bool {
        self.last_pause.replace(now).is_some_and(|last| now - last < RENEWAL_MARGIN)
    }

    /// Until when a sleeping host's polls need not renew the lease.
    pub fn renewal_due(&self) -> Option<Instant> {
        self.due?.checked_sub(RENEWAL_MARGIN)
    }

    /// Ends the lease no later than this.
    pub fn expire_by(&mut self, latest: Option<Instant>, now: Instant) {
        if latest.is_some_and(|latest| self.due.is_none_or(|due| latest < due)) {
            self.set_timer(latest, now);
        }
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
        if self.is_leased {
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
        assert_eq!(watchdog.due, Some(at(10)));
        watchdog.shorten(at(1));
        assert_eq!(watchdog.due, Some(at(3)));
        watchdog.reset(at(2));
        assert_eq!(watchdog.due, Some(at(4)));
        watchdog.reset(at(11));
        assert_eq!(watchdog.due, Some(at(21)));

        watchdog.stop();
        watchdog.set_timer(None, at(12));
        watchdog.shorten(at(13));
        assert_eq!(watchdog.due, None);
        watchdog.start(at(14));
        assert_eq!(watchdog.due, Some(at(16)));
    }
}
