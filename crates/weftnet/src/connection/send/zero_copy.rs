//! Counts the sends that are done with their callers' memory.

use std::collections::VecDeque;

use crate::memory::{Part, WeakSpan};

/// They complete in order.
#[derive(Default)]
pub struct ZeroCopySends {
    /// The uncopied parts of each.
    unfinished: VecDeque<Vec<WeakSpan>>,
    completed: u64,
}

impl ZeroCopySends {
    pub fn completed(&self) -> u64 {
        self.completed
    }

    pub fn is_any_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Returns what `completed` will be when this one is.
    pub fn push(&mut self, parts: &[Part<'_>]) -> u64 {
        let uncopied = parts.iter().filter_map(|part| match part {
            Part::Uncopied(span) => Some(span.downgrade()),
            Part::Copied(_) => None,
        });
        self.unfinished.push_back(uncopied.collect());
        self.completed + self.unfinished.len() as u64
    }

    /// Returns whether any send has completed since the last call.
    #[inline]
    pub fn count_completions(&mut self) -> bool {
        let before = self.completed;
        while self.unfinished.front().is_some_and(|parts| parts.iter().all(WeakSpan::is_released)) {
            self.unfinished.pop_front();
            self.completed += 1;
        }
        self.completed > before
    }
}
