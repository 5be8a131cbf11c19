//! The reactor's one timer: the next thing due while the engine is watched, and the watchdog while it is attended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::platform::Reactor;

/// The watchdog's time while anything waits for the next poll.
const PRESSED: Duration = Duration::from_millis(2);
/// Its time otherwise. This lies beyond the kernel's next tick, so winding it does not reprogram the hardware timer,
/// which in a virtual machine takes as long as a round trip.
const RELAXED: Duration = Duration::from_millis(6);

pub struct Alarm {
    reactor: Arc<Reactor>,
    due: Option<Instant>,
    pressed_until: Instant,
}

impl Alarm {
    pub fn new(reactor: Arc<Reactor>, now: Instant) -> Self {
        Self { reactor, due: None, pressed_until: now }
    }

    /// One that is right already is left alone.
    pub fn set(&mut self, due: Option<Instant>, now: Instant) {
        if std::mem::replace(&mut self.due, due) != due || due.is_some_and(|due| due <= now) {
            self.reactor.set_timer(due.map(|due| due.saturating_duration_since(now)));
        }
    }

    /// An attending thread does this at every tick, so the timer fires only if that thread stops polling.
    pub fn wind(&mut self, now: Instant) {
        self.set(Some(now + if now < self.pressed_until { PRESSED } else { RELAXED }), now);
    }

    /// Something waits for the next poll, so the background thread is to take over soon if none comes.
    pub fn press(&mut self, is_attended: bool, now: Instant) {
        let was_relaxed = now >= std::mem::replace(&mut self.pressed_until, now + RELAXED);
        if is_attended && was_relaxed {
            self.wind(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_watchdog_is_short_from_the_moment_that_anything_waits_until_nothing_has_for_a_while() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut alarm = Alarm::new(Arc::new(Reactor::new().unwrap()), start);
        alarm.wind(at(0));
        assert_eq!(alarm.due, Some(at(6)));
        alarm.press(true, at(1));
        assert_eq!(alarm.due, Some(at(3)));
        alarm.wind(at(2));
        assert_eq!(alarm.due, Some(at(4)));
        alarm.wind(at(7));
        assert_eq!(alarm.due, Some(at(13)));

        alarm.set(None, at(8));
        alarm.press(false, at(9));
        assert_eq!(alarm.due, None);
        alarm.wind(at(10));
        assert_eq!(alarm.due, Some(at(12)));
    }
}
