//! What has become of each rail: where it led, how often it has come back, and what its user has yet to be told.

use std::collections::BTreeMap;

use crate::Address;
use crate::link::LinkInfo;
use crate::protocol::RailId;

/// Of a rail that flaps while nobody asks, older changes than these are dropped in pairs.
const KEPT_CHANGES: u64 = 64;

/// A rail has gone down, or has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailChange {
    /// Its place among the dialler's addresses.
    pub index: usize,
    /// Whether it carries traffic from now on.
    pub up: bool,
}

pub struct RailRecord {
    /// The peer's end of it.
    pub address: Address,
    /// What carried its last link, if it has had one.
    pub transport: Option<String>,
    /// The links that have joined since the connection was handed out.
    pub redials: u64,
    /// Its address has led to another listener since it last had a link.
    pub is_foreign: bool,
    /// It starts down, and each change turns that over.
    changes: u64,
    changes_told: u64,
}

#[derive(Default)]
pub struct RailHistory {
    records: BTreeMap<RailId, RailRecord>,
    changes: u64,
}

impl RailHistory {
    pub fn iter(&self) -> impl Iterator<Item = (RailId, &RailRecord)> {
        self.records.iter().map(|(rail, record)| (*rail, record))
    }

    pub fn get(&self, rail: RailId) -> Option<&RailRecord> {
        self.records.get(&rail)
    }

    /// It grows with each change.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// For a rail that may never join.
    pub fn name(&mut self, rail: RailId, address: Address) -> &mut RailRecord {
        self.records.entry(rail).or_insert(RailRecord {
            address,
            transport: None,
            redials: 0,
            is_foreign: false,
            changes: 0,
            changes_told: 0,
        })
    }

    pub fn handle_joined(&mut self, rail: RailId, link: &LinkInfo, is_redial: bool) {
        let record = self.name(rail, link.remote.clone());
        (record.address, record.transport) = (link.remote.clone(), Some(link.transport.clone()));
        record.redials += u64::from(is_redial);
        record.is_foreign = false;
        self.set_up(rail, true);
    }

    /// Returns whether that is news.
    pub fn mark_foreign(&mut self, rail: RailId) -> bool {
        let Some(record) = self.records.get_mut(&rail).filter(|record| !record.is_foreign) else { return false };
        record.is_foreign = true;
        self.changes += 1;
        true
    }

    pub fn set_up(&mut self, rail: RailId, is_up: bool) {
        if let Some(record) = self.records.get_mut(&rail).filter(|record| is_up != (record.changes % 2 == 1)) {
            record.changes += 1;
            self.changes += 1;
        }
    }

    /// What has happened so far is no change to a user who starts now.
    pub fn skip_changes(&mut self) {
        for record in self.records.values_mut() {
            record.changes_told = record.changes;
        }
    }

    /// Each rail's come in their order.
    pub fn take_change(&mut self) -> Option<RailChange> {
        let (&index, record) = self.records.iter_mut().find(|(_, record)| record.changes_told < record.changes)?;
        let dropped = (record.changes - record.changes_told).saturating_sub(KEPT_CHANGES) / 2 * 2;
        record.changes_told += dropped + 1;
        Some(RailChange { index, up: record.changes_told % 2 == 1 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rail_that_flaps_unseen_keeps_few_changes_and_they_end_as_it_is() {
        let mut history = RailHistory::default();
        history.name(1, "127.0.0.1:1".parse().unwrap());
        for is_up in (0..1001).map(|turn| turn % 2 == 0) {
            history.set_up(1, is_up);
        }
        let told: Vec<_> = std::iter::from_fn(|| history.take_change()).map(|change| change.up).collect();
        assert_eq!(told, Vec::from_iter((0..=KEPT_CHANGES).map(|turn| turn % 2 == 0)));
    }
}
