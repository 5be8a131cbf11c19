//! Decides whether a thread that is about to sleep first yields its core.
//!
//! When both ends share one core, a spin only keeps the peer from answering. A yield runs the peer, and costs far less than a sleep
//! and a wake-up. But an unrelated thread that gets the core keeps it for a whole time slice, which is hundreds of round trips.
//! So a poller keeps an account of the time that its yields have saved and lost, and yields only while it is not in debt.

use std::time::Duration;

/// The scheduler may pass the peer over, if the peer has had more than its share of the core.
const YIELDS_IN_A_WAIT: u32 = 4;
/// A yield that lasts this long has gone to an unrelated thread, or to a peer so slow that a sleep would add little.
const SLOW_YIELD: Duration = Duration::from_micros(200);
/// About what a sleep and a wake-up cost beyond a yield. Amounts are in microseconds.
const SAVED_BY_A_HIT: i64 = 8;
/// Yields that bring nothing are quick, but are charged this much so that sparse traffic seldom tries them.
const CHARGE_FOR_A_MISS: i64 = 64;
/// Each wait without a yield repays this much, so yields that never pay cost a wait no more than this on average.
const REPAID_BY_A_WAIT: i64 = 1;
/// Savings cover the peer's occasional pauses, such as its garbage collections. A process that was stopped owes no more than this.
const LARGEST_BALANCE: i64 = 10_000;

#[derive(Default)]
pub struct YieldPolicy {
    balance: i64,
    yields_in_this_wait: u32,
}

impl YieldPolicy {
    /// A poll has found nothing, and the thread will not spin. Returns whether to yield and poll again, and not to sleep.
    pub fn should_yield(&mut self) -> bool {
        if self.balance >= 0 && self.yields_in_this_wait < YIELDS_IN_A_WAIT {
            self.yields_in_this_wait += 1;
            return true;
        }
        let has_yielded = std::mem::take(&mut self.yields_in_this_wait) > 0;
        self.book(if has_yielded { -CHARGE_FOR_A_MISS } else { REPAID_BY_A_WAIT });
        false
    }

    /// A poll has found something. Returns whether that ends a wait that has yielded.
    #[inline]
    pub fn handle_traffic(&mut self) -> bool {
        let has_yielded = std::mem::take(&mut self.yields_in_this_wait) > 0;
        if has_yielded {
            self.book(SAVED_BY_A_HIT);
        }
        has_yielded
    }

    pub fn handle_yield(&mut self, time_away: Duration) {
        if time_away >= SLOW_YIELD {
            self.book(-time_away.as_micros().try_into().unwrap_or(LARGEST_BALANCE));
        }
    }

    fn book(&mut self, amount: i64) {
        self.balance = self.balance.saturating_add(amount).clamp(-LARGEST_BALANCE, LARGEST_BALANCE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME_SLICE: Duration = Duration::from_millis(3);

    /// Makes waits whose traffic follows the first yield, and returns how many have yielded. Every `slow_one_in`th yield loses a time slice.
    fn count_yields(policy: &mut YieldPolicy, waits: usize, slow_one_in: usize) -> usize {
        let mut yields = 0;
        for _ in 0..waits {
            if policy.should_yield() {
                yields += 1;
                if yields % slow_one_in == 0 {
                    policy.handle_yield(TIME_SLICE);
                }
            }
            policy.handle_traffic();
        }
        yields
    }

    #[test]
    fn a_peer_on_this_core_is_always_yielded_to_though_it_pauses_now_and_then() {
        assert_eq!(count_yields(&mut YieldPolicy::default(), 100_000, 1000), 100_000);
    }

    #[test]
    fn a_crowded_core_costs_each_wait_about_a_microsecond() {
        let lost = TIME_SLICE * (count_yields(&mut YieldPolicy::default(), 100_000, 2) / 2) as u32;
        assert!(lost < Duration::from_micros(110_000), "{lost:?}");
    }

    #[test]
    fn sparse_traffic_seldom_yields() {
        let mut policy = YieldPolicy::default();
        let yields: usize = (0..6500).map(|_| std::iter::from_fn(|| policy.should_yield().then_some(())).count()).sum();
        assert_eq!(yields, 100 * YIELDS_IN_A_WAIT as usize);
    }

    #[test]
    fn yields_come_back_after_a_long_stop() {
        let mut policy = YieldPolicy::default();
        policy.handle_yield(Duration::MAX);
        assert_eq!(count_yields(&mut policy, LARGEST_BALANCE as usize + 10, usize::MAX), 10);
    }
}
