use std::collections::VecDeque;

use crate::memory::WeakSpan;

/// Counts, in order, the sends whose lent memory has come back.
#[derive(Default)]
pub struct Loans {
    open: VecDeque<Vec<WeakSpan>>,
    pub returned: u64,
}

impl Loans {
    /// Returns what `returned` will be when this one is over.
    pub fn push(&mut self, watches: Vec<WeakSpan>) -> u64 {
        self.open.push_back(watches);
        self.returned + self.open.len() as u64
    }

    pub fn is_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn settle(&mut self) {
        while self.open.front().is_some_and(|watches| watches.iter().all(WeakSpan::is_released)) {
            self.open.pop_front();
            self.returned += 1;
        }
    }
}
