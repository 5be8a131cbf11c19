//! Decides how long a waiting thread polls before it sleeps.
//!
//! A *spin* starts with traffic. It is a hit if more comes within the budget, and a miss if none does. Misses lead to a
//! backoff, in which spins are skipped.

use std::time::{Duration, Instant};

use crate::options::SpinBudget;

/// Polling for longer than this, the thread offers its core to others between polls.
const YIELD_AFTER: Duration = Duration::from_micros(30);
/// A yield that takes this long let another thread run: probably the peer, on the same core.
const SHARED_CORE: Duration = Duration::from_micros(4);
/// One that takes this long gave a time slice to unrelated work. Sleeping would have been woken sooner.
const LOST_SLICE: Duration = Duration::from_micros(1500);
/// A miss adds 2 to the penalty, and a hit takes 1 off. From here on, spins are skipped.
const BACKOFF_PENALTY: u32 = 6;
const MAX_PENALTY: u32 = 12;
/// Two ends that both sleep answer too slowly for either's spins to hit. So now and then a probe gives spins the longest
/// budget for as long as they hit, up to this many: enough for the peer to try one of its own.
const SPINS_IN_A_PROBE: u32 = 2 << (MAX_PENALTY - BACKOFF_PENALTY);
const MISSES_PER_PROBE: u32 = 64;
/// Only this many quick yields in a row show that the core is no longer shared. They outlast the peer's try at moving.
const QUICK_YIELDS: u32 = 128;

/// How to go on waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Poll,
    Sleep,
}

pub struct SpinPolicy {
    budget: SpinBudget,
    /// The first poll that found nothing. What the caller did before that is not waiting.
    waiting_since: Option<Instant>,
    has_waited: bool,
    penalty: u32,
    spins_to_skip: u32,
    /// How often a spin has missed at the greatest penalty. It is reset when hits outside a probe bring that to 0.
    misses: u32,
    probe_spins_left: u32,
    /// How many yields have let another thread run, since [`QUICK_YIELDS`] in a row last did not.
    shared_yields: u32,
    quick_yields: u32,
}

impl SpinPolicy {
    pub fn new(budget: SpinBudget) -> Self {
        Self {
            budget,
            waiting_since: None,
            has_waited: false,
            penalty: 0,
            spins_to_skip: 0,
            misses: 0,
            probe_spins_left: 0,
            shared_yields: 0,
            quick_yields: 0,
        }
    }

    /// The caller has been sending or reading, so the wait starts afresh.
    pub fn restart(&mut self) {
        (self.waiting_since, self.has_waited) = (None, false);
    }

    /// Whether the spin that would begin now is to be skipped.
    pub fn is_backing_off(&self) -> bool {
        self.spins_to_skip > 0
    }

    pub fn skip(&mut self) {
        self.spins_to_skip = self.spins_to_skip.saturating_sub(1);
    }

    /// A poll has found something.
    pub fn handle_traffic(&mut self) {
        if self.has_waited {
            self.count_hit();
        }
        self.restart();
    }

    pub fn handle_empty_poll(&mut self, is_transferring: bool, now: Instant) -> Wait {
        let needs_longest = is_transferring || self.probe_spins_left > 0;
        let budget = if needs_longest { self.budget.longest } else { self.budget.usual };
        let waited = now - *self.waiting_since.get_or_insert(now);
        if self.is_backing_off() {
            self.skip();
        } else if waited < budget {
            self.has_waited = true;
            return Wait::Poll;
        } else {
            self.count_miss(2);
        }
        self.restart();
        Wait::Sleep
    }

    fn count_hit(&mut self) {
        (self.penalty, self.spins_to_skip) = (self.penalty.saturating_sub(1), 0);
        if self.probe_spins_left > 0 {
            self.probe_spins_left -= 1;
        } else if self.penalty == 0 {
            self.misses = 0;
        }
    }

    fn count_miss(&mut self, penalty: u32) {
        self.penalty = MAX_PENALTY.min(self.penalty + penalty);
        self.spins_to_skip = self.penalty.checked_sub(BACKOFF_PENALTY).map_or(0, |excess| 1 << excess);
        self.probe_spins_left = 0;
        if self.penalty == MAX_PENALTY {
            self.misses = self.misses.wrapping_add(1);
            if self.misses.is_power_of_two() || self.misses.is_multiple_of(MISSES_PER_PROBE) {
                self.probe_spins_left = SPINS_IN_A_PROBE;
            }
        }
    }

    pub fn should_yield(&self, now: Instant) -> bool {
        self.has_waited
            && (self.shared_yields > 0 || self.waiting_since.is_some_and(|since| now - since >= YIELD_AFTER))
    }

    /// Two threads that yield to each other can stay on one core while another is idle. A thread that wakes from a
    /// sleep is given the idle one. If there is none, this is tried less and less often.
    pub fn should_change_core(&self) -> bool {
        let is_due = self.shared_yields.is_power_of_two() || self.shared_yields.is_multiple_of(4096);
        self.shared_yields >= 4 && self.quick_yields == 0 && is_due
    }

    pub fn handle_yield(&mut self, took: Duration) {
        if took >= SHARED_CORE {
            (self.shared_yields, self.quick_yields) = (self.shared_yields.wrapping_add(1), 0);
        } else if self.quick_yields < QUICK_YIELDS {
            self.quick_yields += 1;
        } else {
            self.shared_yields = 0;
        }
        if took >= LOST_SLICE {
            self.has_waited = false;
            self.count_miss(4);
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
    fn wait(spin: &mut SpinPolicy, now: &mut Instant, gap: Duration) -> Duration {
        let (start, mut spent) = (*now, Duration::ZERO);
        while spent < gap {
            let Wait::Poll = spin.handle_empty_poll(false, start + spent) else { break };
            spent += STEP;
        }
        *now = start + gap;
        spin.handle_traffic();
        spent
    }

    #[test]
    fn sparse_traffic_is_rarely_spun_for_and_dense_traffic_brings_it_back() {
        let (mut spin, mut now) = (SpinPolicy::new(SpinBudget::at_most(BUDGET)), Instant::now());
        let sparse: Duration = (0..1000).map(|_| wait(&mut spin, &mut now, Duration::from_millis(10))).sum();
        assert!(sparse < BUDGET * 25, "{sparse:?}");
        let caught = (0..1000).filter(|_| wait(&mut spin, &mut now, STEP * 2) == STEP * 2).count();
        assert!(caught >= 930, "{caught}");
    }

    #[test]
    fn two_ends_that_are_slow_to_wake_get_back_to_polling() {
        let (mut ends, mut now) = ([SpinPolicy::new(DEFAULT), SpinPolicy::new(DEFAULT)], Instant::now());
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
        let (mut spin, mut now) = (SpinPolicy::new(DEFAULT), Instant::now());
        let mut spent = |waits| (0..waits).map(|_| wait(&mut spin, &mut now, BUDGET * 2)).sum::<Duration>();
        spent(10_000);
        assert!(spent(20_000) < BUDGET * 2 * 20_000 / 20);
    }

    #[test]
    fn a_shared_core_is_offered_at_once_until_it_is_clearly_free() {
        let (mut spin, now) = (SpinPolicy::new(SpinBudget::at_most(BUDGET)), Instant::now());
        spin.handle_empty_poll(false, now);
        assert!(!spin.should_yield(now));
        spin.handle_yield(SHARED_CORE);
        let eager = (0..1000).take_while(|_| {
            spin.handle_yield(Duration::ZERO);
            spin.should_yield(now)
        });
        assert_eq!(eager.count(), QUICK_YIELDS as usize);
    }

    #[test]
    fn a_budget_of_zero_never_spins() {
        assert_eq!(
            SpinPolicy::new(SpinBudget::at_most(Duration::ZERO)).handle_empty_poll(true, Instant::now()),
            Wait::Sleep
        );
    }

    #[test]
    fn a_budget_that_was_given_holds_in_a_transfer_too() {
        let (mut spin, start) = (SpinPolicy::new(SpinBudget::at_most(BUDGET)), Instant::now());
        assert_eq!(spin.handle_empty_poll(true, start), Wait::Poll);
        assert_eq!(spin.handle_empty_poll(true, start + BUDGET), Wait::Sleep);
    }

    #[test]
    fn time_spent_on_what_was_found_is_not_waiting() {
        let (mut spin, start) = (SpinPolicy::new(SpinBudget::at_most(BUDGET)), Instant::now());
        spin.handle_traffic();
        assert_eq!(spin.handle_empty_poll(false, start + BUDGET * 10), Wait::Poll);
    }
}
