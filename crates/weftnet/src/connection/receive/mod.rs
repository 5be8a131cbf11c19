//! Receiving: gives out what has arrived, takes window back, and lets the reader name places for large messages.

mod placement;

use std::time::Instant;

pub use placement::Placement;

use super::{Connection, Io, Kind};
use crate::memory::{SpanMut, Target, VolatileSlice};
use crate::protocol::{Delivery, LARGE_MESSAGE, StreamId};
use crate::transport::LinkId;

impl Connection {
    /// The next delivery. It stays charged to the window until it is consumed. Once the inbox is empty, a `readable`
    /// notice will follow.
    pub fn take_delivery(&mut self) -> Option<Delivery> {
        let delivery = match &mut self.kind {
            Kind::Framed(framed) => framed.session.inbox_mut().pop(),
            Kind::Raw(raw) => raw.inbox.pop(),
        };
        self.reported.is_readable = self.has_delivery();
        delivery
    }

    pub fn has_delivery(&self) -> bool {
        !self.inbox().is_empty()
    }

    pub fn handle_message(&mut self, io: &Io, link: LinkId, message: SpanMut) {
        match &mut self.kind {
            Kind::Framed(framed) => framed.handle_page(io, link, message),
            Kind::Raw(raw) => raw.handle_message(&message, io.now),
        }
    }

    /// Only a framed connection has links that receive in place.
    #[inline]
    pub fn handle_page_in_place(
        &mut self,
        link: LinkId,
        page: VolatileSlice<'_>,
        payload: VolatileSlice<'_>,
        now: Instant,
    ) {
        if let Some(framed) = self.as_framed_mut() {
            framed.handle_page_in_place(link, page, payload, now);
        }
    }

    /// Gives window back. Returns whether there is something to send, post or time for that.
    pub fn consume(&mut self, charge: u64, now: Instant) -> bool {
        match &mut self.kind {
            Kind::Framed(framed) => framed.session.consume(charge, now),
            Kind::Raw(raw) => raw.consume(charge),
        }
    }

    /// Gives a stream back the credit of a message that has been taken. Returns whether there is something to send for that.
    pub fn free_stream_credit(&mut self, stream: StreamId, len: usize) -> bool {
        self.as_framed_mut().is_some_and(|framed| framed.session.free_stream_credit(stream, len))
    }

    /// Names the place for the message that has `index` before it, should that one be large. Returns whether the
    /// place may be used.
    pub fn name_target(&mut self, index: u64, target: Target) -> bool {
        let is_worthwhile = self.is_live() && target.len() >= LARGE_MESSAGE;
        let Some(framed) = self.as_framed_mut().filter(|_| is_worthwhile) else {
            return false;
        };
        framed.session.start_placing();
        framed.placement.name_target(index, target);
        true
    }

    /// Takes a place back. Returns false if its message is on its way there, or has been put there and not yet taken.
    pub fn withdraw_target(&mut self, index: u64) -> bool {
        let Some(framed) = self.as_framed_mut() else { return true };
        framed.placement.withdraw(index);
        !framed.placement.is_granted(index) && !framed.session.inbox().holds_placed(index)
    }

    /// Whether it is too late to name a place for this message, as it has one or has arrived.
    pub fn is_placed_or_here(&self, index: u64) -> bool {
        index < self.inbox().messages || self.as_framed().is_some_and(|framed| framed.placement.is_granted(index))
    }

    /// Lets go of a place as soon as it can. A message that goes there is moved to the inbox first.
    pub fn abandon_target(&mut self, index: u64, target: Target) {
        let is_free = self.withdraw_target(index);
        if let Some(framed) = self.as_framed_mut().filter(|_| !is_free) {
            framed.placement.abandon(index, target, framed.session.inbox_mut());
        }
    }
}
