//! Decides how long a waiting thread polls before it sleeps.
//!
//! A *spin* is a hit if traffic comes within the budget, and a miss if none does. After a miss the next waits skip
//! their spins, and more of them after each further miss. The cause does not matter: traffic that is sparse, a peer that needs
//! this core, or a machine that is crowded.
//!
//! In a large transfer through shared memory, a spin also yields the core between its polls, as the peer may need that core to copy.
//! A spin for a small message never yields. A wait that skips its spin may yield before it sleeps, which [`YieldPolicy`] decides.

use std::time::{Duration, Instant};

use super::yield_policy::YieldPolicy;
use crate::options::SpinBudget;

/// However bad spinning is, one wait in this many tries it. That costs under a microsecond for each.
const LONGEST_BACKOFF: u32 = 256;
/// A peer that has a core of its own fills the next page of a stream within this time, so a spin yields only after it.
const YIELD_AFTER: Duration = Duration::from_micros(10);

/// How to go on waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Poll,
    /// Let other threads run, call [`SpinPolicy::handle_yield`], and poll.
    Yield,
    /// `Yield` if the peer is on this host, and otherwise `Poll`.
    YieldToLocalPeer,
    Sleep,
}

pub struct SpinPolicy {
    budget: SpinBudget,
    /// The first poll that found nothing. What the caller did before that is not waiting.
    spinning_since: Option<Instant>,
    /// How many spins the last miss has skipped. A miss makes it four times as many, and a hit half.
    backoff: u32,
    spins_to_skip: u32,
    yields: YieldPolicy,
}

impl SpinPolicy {
    pub fn new(budget: SpinBudget) -> Self {
        Self { budget, spinning_since: None, backoff: 0, spins_to_skip: 0, yields: YieldPolicy::default() }
    }

    /// The caller has been sending or reading, so the wait starts afresh.
    pub fn restart(&mut self) {
        self.spinning_since = None;
    }

    /// Whether the spin that would begin now is to be skipped.
    pub fn is_backing_off(&self) -> bool {
        self.spins_to_skip > 0
    }

    pub fn skip(&mut self) {
        self.spins_to_skip = self.spins_to_skip.saturating_sub(1);
    }

    pub fn skip_if_backing_off(&mut self) -> bool {
        let is_backing_off = self.is_backing_off();
        self.skip();
        is_backing_off
    }

    /// A poll has found something.
    pub fn handle_traffic(&mut self) {
        if self.spinning_since.is_some() {
            self.backoff /= 2;
        }
        // The peer may have a core of its own by now, and then a spin is quicker than a yield.
        if self.yields.handle_traffic() {
            self.skip();
        }
        self.restart();
    }

    pub fn handle_empty_poll(&mut self, is_transferring: bool, now: Instant) -> Wait {
        if self.is_backing_off() {
            if !self.budget.usual.is_zero() && self.yields.should_yield() {
                return Wait::Yield;
            }
            self.skip();
            return Wait::Sleep;
        }
        let budget = if is_transferring { self.budget.longest } else { self.budget.usual };
        let since = *self.spinning_since.get_or_insert(now);
        if now - since >= budget {
            self.handle_miss();
            return Wait::Sleep;
        }
        if is_transferring && now - since >= YIELD_AFTER { Wait::YieldToLocalPeer } else { Wait::Poll }
    }

    /// In a spin, a yield that has cost a time slice is a miss, whatever has come meanwhile. Traffic would have woken a sleeping thread sooner.
    pub fn handle_yield(&mut self, time_away: Duration) {
        if self.is_backing_off() {
            self.yields.handle_yield(time_away);
        } else if time_away >= self.budget.longest {
            self.handle_miss();
        }
    }

    fn handle_miss(&mut self) {
        self.backoff = (4 * self.backoff).clamp(1, LONGEST_BACKOFF);
        self.spins_to_skip = self.backoff;
        self.restart();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Duration = Duration::from_micros(200);
    const STEP: Duration = Duration::from_micros(10);

    fn policy() -> SpinPolicy {
        SpinPolicy::new(SpinBudget::at_most(BUDGET))
    }

    /// Waits for traffic that comes after `gap`, and returns how long was spent polling.
    fn wait(spin: &mut SpinPolicy, gap: Duration) -> Duration {
        let (start, mut spent) = (Instant::now(), Duration::ZERO);
        while spent < gap {
            match spin.handle_empty_poll(false, start + spent) {
                Wait::Poll => spent += STEP,
                Wait::Yield => {}
                Wait::YieldToLocalPeer | Wait::Sleep => break,
            }
        }
        spin.handle_traffic();
        spent
    }

    #[test]
    fn sparse_traffic_is_rarely_spun_for_and_dense_traffic_brings_it_back() {
        let mut spin = policy();
        let sparse: Duration = (0..1000).map(|_| wait(&mut spin, Duration::from_millis(10))).sum();
        assert!(sparse < BUDGET * 10, "{sparse:?}");
        let missed = (0..1000).filter(|_| wait(&mut spin, STEP * 2) < STEP * 2).count();
        assert!(missed <= LONGEST_BACKOFF as usize, "{missed}");
    }

    #[test]
    fn quick_replies_between_long_pauses_do_not_keep_it_spinning() {
        let mut spin = policy();
        let spent: Duration = (0..1000).map(|_| wait(&mut spin, STEP * 5) + wait(&mut spin, BUDGET * 10)).sum();
        assert!(spent < BUDGET * 20, "{spent:?}");
    }

    #[test]
    fn a_pause_now_and_then_costs_one_spin_more() {
        let mut spin = policy();
        for _ in 0..100 {
            wait(&mut spin, BUDGET * 10);
            assert_eq!((0..10).filter(|_| wait(&mut spin, STEP) < STEP).count(), 1);
        }
    }

    #[test]
    fn a_wait_after_a_miss_yields_and_a_later_wait_spins_again_though_the_yield_has_paid() {
        let mut spin = policy();
        wait(&mut spin, BUDGET * 10);
        assert_eq!(spin.handle_empty_poll(false, Instant::now()), Wait::Yield);
        spin.handle_traffic();
        assert_eq!(spin.handle_empty_poll(false, Instant::now()), Wait::Poll);
    }

    #[test]
    fn a_budget_of_zero_never_spins() {
        let mut spin = SpinPolicy::new(SpinBudget::at_most(Duration::ZERO));
        assert_eq!(spin.handle_empty_poll(true, Instant::now()), Wait::Sleep);
        assert_eq!(spin.handle_empty_poll(true, Instant::now()), Wait::Sleep, "nor does it yield");
    }

    #[test]
    fn a_budget_that_was_given_holds_in_a_transfer_too() {
        let (mut spin, start) = (policy(), Instant::now());
        assert_eq!(spin.handle_empty_poll(true, start), Wait::Poll);
        assert_eq!(spin.handle_empty_poll(true, start + BUDGET), Wait::Sleep);
    }

    #[test]
    fn only_a_spin_in_a_transfer_yields() {
        for (is_transferring, later) in [(true, Wait::YieldToLocalPeer), (false, Wait::Poll)] {
            let (mut spin, start) = (policy(), Instant::now());
            assert_eq!(spin.handle_empty_poll(is_transferring, start), Wait::Poll);
            assert_eq!(spin.handle_empty_poll(is_transferring, start + YIELD_AFTER), later);
        }
    }

    #[test]
    fn a_yield_that_gives_a_time_slice_away_is_a_miss() {
        let mut spin = policy();
        spin.handle_yield(STEP);
        assert!(!spin.is_backing_off());
        spin.handle_yield(BUDGET);
        spin.handle_traffic();
        assert!(spin.is_backing_off());
    }

    #[test]
    fn time_spent_on_what_was_found_is_not_waiting() {
        let (mut spin, start) = (policy(), Instant::now());
        spin.handle_empty_poll(false, start);
        spin.handle_traffic();
        assert_eq!(spin.handle_empty_poll(false, start + BUDGET * 10), Wait::Poll);
    }
}
