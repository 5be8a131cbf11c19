//! What a connection tells its user about each transfer.

use std::collections::BTreeMap;

use crate::Result;

/// How far a transfer is. Once it has an outcome, its memory is no longer used.
#[derive(Clone, Debug)]
pub struct Report {
    pub handle: u64,
    /// The bytes that have moved, and those of all its ranges.
    pub done: usize,
    pub total: usize,
    pub outcome: Option<Result<()>>,
}

/// The latest report of each transfer, until it is taken.
#[derive(Default)]
pub struct Reports {
    latest: BTreeMap<u64, Report>,
    changes: u64,
}

impl Reports {
    /// It grows with each new report.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn put(&mut self, report: Report) {
        self.latest.insert(report.handle, report);
        self.changes += 1;
    }

    /// The transfers that have a report.
    pub fn handles(&self) -> impl Iterator<Item = u64> {
        self.latest.keys().copied()
    }

    /// The report of this transfer, or with no handle, of the oldest that has one.
    pub fn take(&mut self, handle: Option<u64>) -> Option<Report> {
        match handle {
            Some(handle) => self.latest.remove(&handle),
            None => self.latest.pop_first().map(|(_, report)| report),
        }
    }
}
