//! What a session knows of its rails, and what it does as they are lost and come back.

use std::time::Instant;

use super::Session;
use crate::protocol::wire::DONE;
use crate::protocol::{PageCounts, Payload, RailBytes, RailId, RailTerms, Transmit};
use crate::{Error, Result};

impl<P: Payload> Session<P> {
    /// Whether the dialler has named more than one rail.
    pub fn has_several_rails(&self) -> bool {
        self.has_several_rails
    }

    /// Whether both ends have agreed to outlive the last rail.
    pub fn is_resumable(&self) -> bool {
        self.is_resumable
    }

    /// Whether each page is kept until the peer has it, so that it can be sent again by another link.
    pub fn keeps_pages(&self) -> bool {
        self.has_several_rails || self.is_resumable
    }

    #[inline]
    pub fn is_rail_up(&self, rail: RailId) -> bool {
        self.rails.is_up(rail)
    }

    pub fn is_any_rail_up(&self) -> bool {
        self.rails.any_up()
    }

    /// Whether nothing that was sent on the rail can still reach the peer.
    pub fn is_rail_settled(&self, rail: RailId) -> bool {
        self.rails.is_settled(rail)
    }

    /// Whether the keys that the peer has given out hold on the rail's link.
    pub fn can_use_keys(&self, rail: RailId) -> bool {
        self.rails.can_use_keys(rail)
    }

    /// The generation of the rail's latest link, if the rail has had a link.
    pub fn generation(&self, rail: RailId) -> Option<u32> {
        self.rails.generation(rail)
    }

    /// The sequenced pages that have come by all of the rail's links, modulo 2^16.
    pub fn pages_received(&self, rail: RailId) -> u16 {
        self.rails.pages_received(rail)
    }

    pub fn rail_bytes(&self, rail: RailId) -> RailBytes {
        self.rails.bytes(rail)
    }

    /// The pages that have been sent and received, over all rails.
    pub fn page_counts(&self) -> (PageCounts, PageCounts) {
        (self.rails.sent, self.rails.received)
    }

    pub fn last_heard(&self) -> Option<Instant> {
        self.rails.last_heard()
    }

    /// Bytes came by the rail at this time, though they may have finished no page.
    pub fn hear(&mut self, rail: RailId, at: Instant) {
        self.rails.hear(rail, at);
    }

    /// Counts a read or a write of remote memory that has completed, which is a sign of life.
    pub fn record_transfer(&mut self, rail: RailId, sent: usize, received: usize, now: Instant) {
        self.rails.record_traffic(rail, sent, received, Some(now));
    }

    /// Call this for each rail, with the most bytes and buffers that its link takes in a page.
    pub fn limit_pages(&mut self, bytes: usize, buffers: usize) {
        self.outbound.limit_pages(bytes, buffers);
    }

    /// The peer has closed the rail's link, and had so many pages by it. The other pages are sent again.
    pub fn settle_rail(&mut self, rail: RailId, pages_received: u16, now: Instant) -> Result<()> {
        self.rails.settle(rail, pages_received, now).inspect_err(|error| self.fail(error.clone()))
    }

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

    /// No rail can come back, so from now on the session ends with its last.
    pub fn stop_resuming(&mut self) {
        self.outage.forbid().unwrap_or_else(|error| self.fail(error));
    }

    /// The last page of a rail, once a resumable session has ended. Without it, the peer would wait for the rail to come back.
    pub fn transmit_reset(&mut self, rail: RailId, now: Instant) -> Option<Transmit<P>> {
        self.rails.transmit_reset(rail, self.header(), now)
    }
}
