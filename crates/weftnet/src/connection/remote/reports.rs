//! What a connection tells its user about each transfer.

use std::collections::{BTreeMap, BTreeSet};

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
    /// The handles of the reports that have come since the last [`Self::take_news`].
    news: BTreeSet<u64>,
    changes: u64,
}

impl Reports {
    /// It grows with each new report.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn put(&mut self, report: Report) {
        self.news.insert(report.handle);
        self.latest.insert(report.handle, report);
        self.changes += 1;
    }

    /// The transfers that have got a report since the last call, and still have it.
    pub fn take_news(&mut self) -> BTreeSet<u64> {
        std::mem::take(&mut self.news)
    }

    /// The report of this transfer, or with no handle, of the oldest that has one.
    pub fn take(&mut self, handle: Option<u64>) -> Option<Report> {
        let handle = handle.or_else(|| self.latest.keys().next().copied())?;
        self.news.remove(&handle);
        self.latest.remove(&handle)
    }
}
