//! Receiving: gives out what has arrived, takes window back, and lets the reader name places for large messages.

use std::time::Instant;

use super::state::{Connection, Kind};
use crate::memory::Target;
use crate::protocol::{Delivery, LARGE_MESSAGE};

impl Connection {
    /// The next delivery. It stays charged to the window until it is consumed, and a stream's message gives its credit back at once. Once the inbox is empty, a `readable`
    /// notice will follow.
    #[inline]
    pub fn take_delivery(&mut self) -> Option<Delivery> {
        let delivery = match &mut self.kind {
            Kind::Framed(framed) => framed.session.inbox_mut().pop(),
            Kind::Raw(raw) => raw.inbox.pop(),
        };
        self.reported.is_readable = self.has_delivery();
        if let (Some(Delivery::Message { stream: stream @ 1.., data, .. }), Kind::Framed(framed)) =
            (&delivery, &mut self.kind)
        {
            self.must_answer_reader |= framed.session.free_stream_credit(*stream, data.len());
        }
        delivery
    }

    /// When the next delivery reached this host. It is known only on a connection that carries calls.
    #[inline]
    pub fn next_arrival(&self) -> Option<Instant> {
        self.inbox().next_arrival()
    }

    pub fn has_delivery(&self) -> bool {
        !self.inbox().is_empty()
    }

    /// Gives window back.
    #[inline]
    pub fn consume(&mut self, charge: u64) {
        self.must_answer_reader |= match &mut self.kind {
            Kind::Framed(framed) => framed.session.consume(charge, self.io.now),
            Kind::Raw(raw) => raw.consume(charge),
        };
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
