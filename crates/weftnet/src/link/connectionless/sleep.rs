//! How long to sleep when no descriptor will say that something has come.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_micros(50);
/// The first message after a pause may wait this long. Waking so often takes about 1% of a core.
const LONGEST: Duration = Duration::from_millis(10);

/// Sleeps for a quarter of the time that has passed since the last traffic, so waiting adds a quarter to any pause at most.
pub struct SleepSchedule {
    last_traffic: Instant,
    has_had_traffic: bool,
}

impl SleepSchedule {
    pub fn new(now: Instant) -> Self {
        Self { last_traffic: now, has_had_traffic: false }
    }

    #[inline]
    pub fn note_traffic(&mut self) {
        self.has_had_traffic = true;
    }

    pub fn next_sleep(&mut self, now: Instant) -> Duration {
        if self.has_had_traffic {
            *self = Self::new(now);
        }
        ((now - self.last_traffic) / 4).clamp(SHORTEST, LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_second_takes_few_wake_ups_and_traffic_brings_short_sleeps_back() {
        let start = Instant::now();
        let (mut schedule, mut now, mut wake_ups) = (SleepSchedule::new(start), start, 0);
        while now < start + Duration::from_secs(1) {
            now += schedule.next_sleep(now);
            wake_ups += 1;
        }
        assert!((100..130).contains(&wake_ups), "{wake_ups}");
        schedule.note_traffic();
        assert_eq!(schedule.next_sleep(now), SHORTEST);
    }
}
