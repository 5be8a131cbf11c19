//! Decides how long a waiting thread polls before it sleeps.

use std::time::{Duration, Instant};

/// Polling for longer than this, the thread offers its core to others between polls.
const ALONE: Duration = Duration::from_micros(30);
/// A yield that takes this long let another thread run: probably the peer, on the same core.
const SHARED_CORE: Duration = Duration::from_micros(4);
/// One that takes this long gave a time slice to unrelated work. Sleeping would have been woken sooner.
const LOST_SLICE: Duration = Duration::from_micros(1500);
/// A spell that finds nothing adds 2 to the doubt, and a find takes 1 off. From here on, spells are skipped.
const DOUBTFUL: u32 = 6;
const HOPELESS: u32 = 12;

/// A spell of polling starts with traffic, and ends when none has come for the budget.
pub struct Spin {
    budget: Duration,
    last_traffic: Option<Instant>,
    has_waited: bool,
    doubt: u32,
    spells_to_skip: u32,
    /// How many yields in a row have let another thread run.
    shared_yields: u32,
}

impl Spin {
    pub fn new(budget: Duration) -> Self {
        Self { budget, last_traffic: None, has_waited: false, doubt: 0, spells_to_skip: 0, shared_yields: 0 }
    }

    /// The caller has been sending or reading, so the wait starts afresh.
    pub fn restart(&mut self) {
        (self.last_traffic, self.has_waited) = (None, false);
    }

    /// Notes a poll, and returns whether to go on. A long transfer shows nothing until it is over, so it earns more time.
    pub fn goes_on(&mut self, found: bool, is_transferring: bool, now: Instant) -> bool {
        if found {
            if std::mem::take(&mut self.has_waited) {
                (self.doubt, self.spells_to_skip) = (self.doubt.saturating_sub(1), 0);
            }
            self.last_traffic = Some(now);
            return true;
        }
        let since = *self.last_traffic.get_or_insert(now);
        if self.spells_to_skip > 0 {
            self.spells_to_skip -= 1;
        } else if now - since < self.budget.saturating_mul(if is_transferring { 5 } else { 1 }) {
            self.has_waited = true;
            return true;
        } else {
            self.give_up(self.doubt + 2);
        }
        self.restart();
        false
    }

    fn give_up(&mut self, doubt: u32) {
        self.doubt = doubt.min(HOPELESS);
        self.spells_to_skip = self.doubt.checked_sub(DOUBTFUL).map_or(0, |excess| 1 << excess);
    }

    pub fn should_yield(&self, now: Instant) -> bool {
        self.has_waited && (self.shared_yields > 0 || self.last_traffic.is_some_and(|since| now - since >= ALONE))
    }

    /// Two threads that yield to each other can stay on one core while another is idle. A thread that wakes from a
    /// sleep is given the idle one. If there is none, this is tried less and less often.
    pub fn should_move(&self) -> bool {
        self.shared_yields >= 4 && (self.shared_yields.is_power_of_two() || self.shared_yields.is_multiple_of(1024))
    }

    pub fn yielded(&mut self, took: Duration) {
        self.shared_yields = if took >= SHARED_CORE { self.shared_yields.wrapping_add(1) } else { 0 };
        if took >= LOST_SLICE {
            self.has_waited = false;
            self.give_up(self.doubt + 4);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Duration = Duration::from_micros(200);
    const STEP: Duration = Duration::from_micros(10);

    /// Waits for traffic that comes after `gap`, and returns how long was spent polling.
    fn wait(spin: &mut Spin, now: &mut Instant, gap: Duration) -> Duration {
        let (start, mut spent) = (*now, Duration::ZERO);
        while spent < gap && spin.goes_on(false, false, start + spent) {
            spent += STEP;
        }
        *now = start + gap;
        spin.goes_on(true, false, *now);
        spent
    }

    #[test]
    fn sparse_traffic_is_rarely_spun_for_and_dense_traffic_brings_it_back() {
        let (mut spin, mut now) = (Spin::new(BUDGET), Instant::now());
        let sparse: Duration = (0..1000).map(|_| wait(&mut spin, &mut now, Duration::from_millis(10))).sum();
        assert!(sparse < BUDGET * 25, "{sparse:?}");
        let caught = (0..1000).filter(|_| wait(&mut spin, &mut now, STEP * 2) == STEP * 2).count();
        assert!(caught >= 930, "{caught}");
    }

    #[test]
    fn a_budget_of_zero_never_spins() {
        assert!(!Spin::new(Duration::ZERO).goes_on(false, true, Instant::now()));
    }
}
