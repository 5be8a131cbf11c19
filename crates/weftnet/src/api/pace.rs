//! Makes a task yield now and then, though its sends and receives never have to wait.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// tokio has a task yield after 128 units of its budget. Taking a unit is slow beside packing a small message, and a
/// yield makes a system call. So several messages share a unit.
const CALLS_PER_UNIT: u32 = 3;

/// Threads that race here may lose a count, which only delays a yield.
#[derive(Default)]
pub struct Pace(AtomicU32);

impl Pace {
    /// Returns whether this call is to consume some of its task's budget.
    #[inline]
    pub fn count_call(&self) -> bool {
        let calls = self.0.load(Relaxed) + 1;
        let uses_budget = calls >= CALLS_PER_UNIT;
        self.0.store(if uses_budget { 0 } else { calls }, Relaxed);
        uses_budget
    }
}
