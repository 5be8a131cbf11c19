//! What a session does as its rails are lost and come back.

use std::time::Instant;

use super::Session;
use crate::Error;
use crate::protocol::wire::{DONE, Frame};
use crate::protocol::{Payload, RailId, RailTerms, Transmit};

impl<P: Payload> Session<P> {
    pub fn add_rail(&mut self, rail: RailId, terms: RailTerms, now: Instant) {
        self.rails.add(rail, terms, now);
        if self.outage.is_under_way() {
            self.outage.end();
            // The last header may have been lost, and nothing else would repeat it.
            self.rails.request_state();
        }
    }

    pub fn lose_rail(&mut self, rail: RailId, error: Error, now: Instant) {
        self.rails.lose(rail);
        if !self.rails.any_up() {
            self.begin_outage(error, now);
        }
    }

    pub(super) fn begin_outage(&mut self, error: Error, now: Instant) {
        let needs_nothing_more = self.peer_flags & self.flags & DONE != 0;
        let begun = if needs_nothing_more { Err(error) } else { self.outage.begin(error, now) };
        begun.unwrap_or_else(|error| self.fail(error));
    }

    /// It can go on only when a rail comes back.
    pub fn is_in_outage(&self) -> bool {
        self.outage.is_under_way() && self.ending.is_none()
    }

    /// Every part of a served write that it still holds. In an outage, the caller may put copies in their places.
    pub fn served_write_parts(&mut self) -> impl Iterator<Item = &mut P> {
        let kept = self.rails.kept_frames().filter(|kept| matches!(kept.frame, Frame::Write { .. }));
        kept.flat_map(|kept| &mut kept.parts).chain(self.served.write_parts())
    }

    /// No rail can come back, so from now on the session ends with its last.
    pub fn stop_resuming(&mut self) {
        self.outage.forbid().unwrap_or_else(|error| self.fail(error));
    }

    /// The last page of a rail, once a resumable session has ended. Without it, the peer would wait for the rail to come back.
    pub fn transmit_reset(&mut self, rail: RailId, now: Instant) -> Option<Transmit<P>> {
        self.rails.transmit_reset(rail, self.header(), now)
    }
}
