//! What the simulations share: random numbers from a seed, and a count of the situations that a run has reached.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From 1 µs up to this many.
    pub fn micros(&mut self, most: usize) -> Duration {
        Duration::from_micros(1 + self.below(most) as u64)
    }

    /// A generator whose numbers do not depend on how much this one is used afterwards.
    pub fn fork(&mut self) -> Self {
        Self(self.next())
    }
}

/// A failure names the first few seeds that fail.
pub fn for_each_seed(seeds: Range<u64>, run: impl Fn(Random)) {
    let fails = |seed: &u64| catch_unwind(AssertUnwindSafe(|| run(Random(*seed)))).is_err();
    let failed: Vec<_> = seeds.filter(fails).take(10).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

pub type Coverage = BTreeMap<&'static str, u64>;

thread_local! {
    static COVERAGE: RefCell<Coverage> = RefCell::default();
}

/// Counts a situation, so that a test can tell that its seeds still reach it.
pub fn cover(situation: &'static str) {
    COVERAGE.with_borrow_mut(|coverage| *coverage.entry(situation).or_default() += 1);
}

/// What this thread has counted since the last call.
pub fn take_coverage() -> Coverage {
    COVERAGE.take()
}
