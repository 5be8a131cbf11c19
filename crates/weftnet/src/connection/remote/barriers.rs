//! Makes sure that writes are in the peer's memory.
//!
//! On verbs a write completes when the peer's adapter has it. It is sure to be in memory only once a message behind it on
//! the same rail has been received.

use crate::memory::Span;
use crate::protocol::{ExposureId, Frame, MAX_RAILS, RailId, Session};

/// A barrier is an ASK for an id that no exposure has, which every version of the protocol answers with UNKNOWN. The id
/// is the transfer's handle, and 0 is nobody's.
pub fn barrier(handle: u64) -> Frame {
    Frame::Ask(u128::from(handle).to_le_bytes())
}

/// The transfer whose barrier an UNKNOWN may answer.
pub fn handle_in(id: &ExposureId) -> Option<u64> {
    u128::from_le_bytes(*id).try_into().ok()
}

/// Those of one transfer.
#[derive(Clone, Copy, Default)]
pub struct Barriers {
    /// A bit for each rail that has writes with no barrier behind them.
    unsent_rails: u8,
    unanswered: u8,
}

impl Barriers {
    pub fn require_on(&mut self, rail: RailId) {
        self.unsent_rails |= 1 << rail;
    }

    pub fn send(&mut self, handle: u64, session: &mut Session<Span>) {
        for rail in (0..MAX_RAILS).filter(|rail| self.unsent_rails >> rail & 1 == 1) {
            session.rails.send_on(rail, barrier(handle));
            self.unanswered += 1;
        }
        self.unsent_rails = 0;
    }

    pub fn awaits_answer(&self) -> bool {
        self.unanswered > 0
    }

    pub fn handle_answer(&mut self) {
        self.unanswered -= 1;
    }

    /// Whether every write is known to be in memory.
    pub fn have_passed(&self) -> bool {
        self.unsent_rails == 0 && self.unanswered == 0
    }
}
