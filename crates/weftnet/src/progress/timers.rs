//! Deadlines, by what they are for.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::time::Instant;

use rustc_hash::FxHashMap;

/// Each timer is set at most once.
pub struct Timers<K> {
    in_order: BTreeSet<(Instant, K)>,
    due: FxHashMap<K, Instant>,
    next: Option<Instant>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { in_order: BTreeSet::new(), due: FxHashMap::default(), next: None }
    }
}

impl<K: Clone + Ord + Hash> Timers<K> {
    #[inline]
    pub fn get(&self, timer: &K) -> Option<Instant> {
        self.due.get(timer).copied()
    }

    /// `None` cancels it.
    pub fn set(&mut self, timer: &K, due: Option<Instant>) {
        if let Some(earlier) = self.due.remove(timer) {
            self.in_order.remove(&(earlier, timer.clone()));
        }
        if let Some(due) = due {
            self.due.insert(timer.clone(), due);
            self.in_order.insert((due, timer.clone()));
        }
        self.next = self.in_order.first().map(|(due, _)| *due);
    }

    #[inline]
    pub fn next(&self) -> Option<Instant> {
        self.next
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        let (_, timer) = self.in_order.first().filter(|(due, _)| *due <= now)?.clone();
        self.set(&timer, None);
        Some(timer)
    }
}
