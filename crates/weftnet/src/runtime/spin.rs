//! Decides how long a waiting thread polls before it sleeps.

use std::time::{Duration, Instant};

use crate::options::SpinBudget;

/// Polling for longer than this, the thread offers its core to others between polls.
const ALONE: Duration = Duration::from_micros(30);
/// A yield that takes this long let another thread run: probably the peer, on the same core.
const SHARED_CORE: Duration = Duration::from_micros(4);
/// One that takes this long gave a time slice to unrelated work. Sleeping would have been woken sooner.
const LOST_SLICE: Duration = Duration::from_micros(1500);
/// A spell that finds nothing adds 2 to the doubt, and a find takes 1 off. From here on, spells are skipped.
const DOUBTFUL: u32 = 6;
const HOPELESS: u32 = 12;
/// Two ends that both sleep answer too slowly for either's spells to pay. So now and then, spells get the longest budget
/// for as long as they pay, up to this many: enough for the peer to try one of its own.
const PATIENT_SPELLS: u32 = 2 << (HOPELESS - DOUBTFUL);
const MISSES_PER_PATIENT_TRY: u32 = 64;
/// Only this many quick yields in a row show that the core is no longer shared. They outlast the peer's try at moving.
const QUICK_YIELDS: u32 = 128;

/// A spell of polling starts with traffic, and ends when none has come for the budget.
pub struct Spin {
    budget: SpinBudget,
    /// The first poll that found nothing. What the caller did before that is not waiting.
    waiting_since: Option<Instant>,
    has_waited: bool,
    doubt: u32,
    spells_to_skip: u32,
    /// Spells that were hopeless and found nothing, since the usual budget last cleared all doubt.
    misses: u32,
    patient_spells: u32,
    /// How many yields have let another thread run, since [`QUICK_YIELDS`] in a row last did not.
    shared_yields: u32,
    quick_yields: u32,
}

impl Spin {
    pub fn new(budget: SpinBudget) -> Self {
        Self {
            budget,
            waiting_since: None,
            has_waited: false,
            doubt: 0,
            spells_to_skip: 0,
            misses: 0,
            patient_spells: 0,
            shared_yields: 0,
            quick_yields: 0,
        }
    }

    /// The caller has been sending or reading, so the wait starts afresh.
    pub fn restart(&mut self) {
        (self.waiting_since, self.has_waited) = (None, false);
    }

    /// Returns whether the spell that would begin now is left out.
    pub fn skips(&mut self) -> bool {
        self.spells_to_skip.checked_sub(1).map(|left| self.spells_to_skip = left).is_some()
    }

    /// Notes a poll, and returns whether to go on.
    pub fn goes_on(&mut self, found: bool, is_transferring: bool, now: Instant) -> bool {
        let budget = if is_transferring || self.patient_spells > 0 { self.budget.longest } else { self.budget.usual };
        if found {
            if self.has_waited {
                self.reward();
            }
        } else if !self.skips() {
            if now - *self.waiting_since.get_or_insert(now) < budget {
                self.has_waited = true;
                return true;
            }
            self.give_up(self.doubt + 2);
        }
        self.restart();
        found
    }

    fn reward(&mut self) {
        (self.doubt, self.spells_to_skip) = (self.doubt.saturating_sub(1), 0);
        if self.patient_spells > 0 {
            self.patient_spells -= 1;
        } else if self.doubt == 0 {
            self.misses = 0;
        }
    }

    fn give_up(&mut self, doubt: u32) {
        self.doubt = doubt.min(HOPELESS);
        self.spells_to_skip = self.doubt.checked_sub(DOUBTFUL).map_or(0, |excess| 1 << excess);
        self.patient_spells = 0;
        if self.doubt == HOPELESS {
            self.misses = self.misses.wrapping_add(1);
            if self.misses.is_power_of_two() || self.misses.is_multiple_of(MISSES_PER_PATIENT_TRY) {
                self.patient_spells = PATIENT_SPELLS;
            }
        }
    }

    pub fn should_yield(&self, now: Instant) -> bool {
        self.has_waited && (self.shared_yields > 0 || self.waiting_since.is_some_and(|since| now - since >= ALONE))
    }

    /// Two threads that yield to each other can stay on one core while another is idle. A thread that wakes from a
    /// sleep is given the idle one. If there is none, this is tried less and less often.
    pub fn should_move(&self) -> bool {
        let is_due = self.shared_yields.is_power_of_two() || self.shared_yields.is_multiple_of(4096);
        self.shared_yields >= 4 && self.quick_yields == 0 && is_due
    }

    pub fn yielded(&mut self, took: Duration) {
        if took >= SHARED_CORE {
            (self.shared_yields, self.quick_yields) = (self.shared_yields.wrapping_add(1), 0);
        } else if self.quick_yields < QUICK_YIELDS {
            self.quick_yields += 1;
        } else {
            self.shared_yields = 0;
        }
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
    const DEFAULT: SpinBudget = SpinBudget { usual: BUDGET, longest: Duration::from_millis(1) };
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
        let (mut spin, mut now) = (Spin::new(SpinBudget::at_most(BUDGET)), Instant::now());
        let sparse: Duration = (0..1000).map(|_| wait(&mut spin, &mut now, Duration::from_millis(10))).sum();
        assert!(sparse < BUDGET * 25, "{sparse:?}");
        let caught = (0..1000).filter(|_| wait(&mut spin, &mut now, STEP * 2) == STEP * 2).count();
        assert!(caught >= 930, "{caught}");
    }

    #[test]
    fn two_ends_that_are_slow_to_wake_get_back_to_polling() {
        let (mut ends, mut now) = ([Spin::new(DEFAULT), Spin::new(DEFAULT)], Instant::now());
        let mut was_asleep = true;
        let mut asleep = |turn: usize| {
            let gap = if was_asleep { BUDGET * 3 } else { STEP };
            was_asleep = wait(&mut ends[turn % 2], &mut now, gap) < gap;
            was_asleep
        };
        assert!((0..100).all(&mut asleep));
        assert!((100..2000).filter(|turn| asleep(*turn)).count() < 300);
    }

    #[test]
    fn steady_traffic_just_past_the_usual_budget_is_rarely_spun_for() {
        let (mut spin, mut now) = (Spin::new(DEFAULT), Instant::now());
        let mut spent = |waits| (0..waits).map(|_| wait(&mut spin, &mut now, BUDGET * 2)).sum::<Duration>();
        spent(10_000);
        assert!(spent(20_000) < BUDGET * 2 * 20_000 / 20);
    }

    #[test]
    fn a_shared_core_is_offered_at_once_until_it_is_clearly_free() {
        let (mut spin, now) = (Spin::new(SpinBudget::at_most(BUDGET)), Instant::now());
        spin.goes_on(false, false, now);
        assert!(!spin.should_yield(now));
        spin.yielded(SHARED_CORE);
        let eager = (0..1000).take_while(|_| {
            spin.yielded(Duration::ZERO);
            spin.should_yield(now)
        });
        assert_eq!(eager.count(), QUICK_YIELDS as usize);
    }

    #[test]
    fn a_budget_of_zero_never_spins() {
        assert!(!Spin::new(SpinBudget::at_most(Duration::ZERO)).goes_on(false, true, Instant::now()));
    }

    #[test]
    fn a_budget_that_was_given_holds_in_a_transfer_too() {
        let (mut spin, start) = (Spin::new(SpinBudget::at_most(BUDGET)), Instant::now());
        assert!(spin.goes_on(false, true, start));
        assert!(!spin.goes_on(false, true, start + BUDGET));
    }

    #[test]
    fn time_spent_on_what_was_found_is_not_waiting() {
        let (mut spin, start) = (Spin::new(SpinBudget::at_most(BUDGET)), Instant::now());
        spin.goes_on(true, false, start);
        assert!(spin.goes_on(false, false, start + BUDGET * 10));
    }
}
