//! Makes sure that writes are in the peer's memory.
//!
//! On verbs a write completes when the peer's adapter has it. It is sure to be in memory only once a message behind it on
//! the same rail has been received. Such a message is a *barrier*. Transfers that end together share a *round* of them, which
//! has one barrier for each rail.

use std::collections::BTreeMap;

use crate::memory::Span;
use crate::protocol::{ExposureId, Frame, MAX_RAILS, Session};

/// A barrier is an ASK for an id that no exposure has, which the peer answers with UNKNOWN. The id is the number of the
/// barrier's round, and no round has the number 0.
pub fn barrier(round: u64) -> Frame {
    Frame::Ask(u128::from(round).to_le_bytes())
}

#[derive(Default)]
struct Round {
    /// A bit for each rail that it needs a barrier on.
    rails: u8,
    answers: u32,
    /// The handles of the transfers that wait for it.
    transfers: Vec<u64>,
}

#[derive(Default)]
pub struct Barriers {
    unsent: Round,
    sent: BTreeMap<u64, Round>,
    rounds_sent: u64,
}

impl Barriers {
    /// `rails` has a bit for each rail that the transfer has written by.
    pub fn require(&mut self, handle: u64, rails: u8) {
        self.unsent.rails |= rails;
        self.unsent.transfers.push(handle);
    }

    pub fn is_all_sent(&self) -> bool {
        self.unsent.rails == 0
    }

    pub fn send(&mut self, session: &mut Session<Span>) {
        if self.is_all_sent() {
            return;
        }
        self.rounds_sent += 1;
        for rail in (0..MAX_RAILS).filter(|rail| self.unsent.rails >> rail & 1 == 1) {
            session.send_on_rail(rail, barrier(self.rounds_sent));
        }
        self.sent.insert(self.rounds_sent, std::mem::take(&mut self.unsent));
    }

    /// If an UNKNOWN for this id completes a round, this returns the transfers whose writes are now known to be in memory.
    pub fn handle_unknown(&mut self, id: &ExposureId) -> Option<Vec<u64>> {
        let number = u128::from_le_bytes(*id).try_into().ok()?;
        let round = self.sent.get_mut(&number)?;
        round.answers += 1;
        if round.answers < round.rails.count_ones() {
            return None;
        }
        self.sent.remove(&number).map(|round| round.transfers)
    }
}
