//! One link: its two rings, and when either end's doorbell rings.

use std::ops::ControlFlow;

use super::doorbell::{Doorbell, Heard};
use super::lending::{Borrower, Lender};
use super::rendezvous::Channel;
use super::ring::{Reader, Room, Writer, corrupt};
use crate::memory::{Span, VolatileSlice};
use crate::transport::{Capabilities, CloseCause, InPlaceHandler, PostError};
use crate::{Error, Result};

/// What a poll has found on a link.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Readiness {
    pub is_readable: bool,
    /// The message that found no room now has some.
    pub is_writable: bool,
    pub has_ended: bool,
}

pub struct RingLink {
    pub doorbell: Doorbell,
    writer: Writer,
    reader: Reader,
    lender: Lender,
    borrower: Borrower,
    /// The length of an entry that found no room, and whether its payload is lent.
    blocked: Option<(usize, bool)>,
    /// This end has asked to be woken for a message, and for room.
    awaits_message: bool,
    awaits_room: bool,
    /// The peer has answered that, and its byte has not been taken.
    is_rung: bool,
    /// The peer is to be woken at the end of this burst.
    owes_ring: bool,
    has_peer_left: bool,
    /// Once there is one, nothing more is read.
    closing: Option<CloseCause>,
    /// Its transport polls it, and it has had traffic since that last asked.
    pub is_polled: bool,
    pub is_used: bool,
}

impl RingLink {
    pub fn new(Channel { socket, outgoing, incoming }: Channel) -> Self {
        Self {
            doorbell: Doorbell(socket),
            writer: Writer::new(outgoing),
            reader: Reader::new(incoming),
            lender: Lender::default(),
            borrower: Borrower::default(),
            blocked: None,
            awaits_message: false,
            awaits_room: false,
            is_rung: false,
            owes_ring: false,
            has_peer_left: false,
            closing: None,
            is_polled: false,
            is_used: true,
        }
    }

    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_message: self.writer.max_message(),
            max_transfer: usize::MAX,
            // A head and one payload, which can be lent whole.
            max_gather: 2,
            max_inject: self.writer.max_message(),
            send_depth: usize::MAX,
            receive_depth: usize::MAX,
            remote_data_bytes: 0,
            completes_injects: false,
            buffers_messages: true,
            receives_in_place: true,
            pins_memory: false,
            has_device_writes: false,
            has_remote_memory: false,
            keeps_keys: true,
            exposes_sends: false,
            orders_sends_after_writes: false,
            confirms_writes: false,
        }
    }

    pub fn close(&mut self) {
        self.closing.get_or_insert(CloseCause::Local);
    }

    fn fail(&mut self, error: Error) {
        self.closing.get_or_insert(CloseCause::Violation(error));
    }

    pub fn into_close_cause(mut self) -> CloseCause {
        // A reader that has broken the ring's rules is not believed.
        self.take_back_loans().ok();
        self.closing.unwrap_or(CloseCause::Peer)
    }

    #[inline]
    pub fn send(&mut self, parts: &[&Span]) -> Result<(), PostError> {
        if let [head, payload] = parts
            && let Some(reference) = self.lender.reference_to(payload, &self.writer.ring, &self.doorbell)
        {
            self.write([reference[..].into(), head.as_volatile()].into_iter(), true)?;
            self.lender.lend((*payload).clone(), self.writer.written);
            return Ok(());
        }
        self.write(parts.iter().map(|part| part.as_volatile()), false)
    }

    #[inline]
    pub fn write<'a>(
        &mut self,
        parts: impl Iterator<Item = VolatileSlice<'a>> + Clone,
        is_lent: bool,
    ) -> Result<(), PostError> {
        if self.closing.is_some() || self.has_peer_left {
            return Err(PostError::Busy);
        }
        let len = parts.clone().map(VolatileSlice::len).sum();
        let room = self.find_room(len, is_lent);
        self.blocked = room.is_none().then_some((len, is_lent));
        self.owes_ring |= self.writer.write(room.ok_or(PostError::Busy)?, parts);
        // A reference is written far more quickly than its payload is read. A reader that was woken now could take this core,
        // read one piece, and have to be woken again.
        if !is_lent {
            self.end_burst();
        }
        Ok(())
    }

    #[inline]
    pub fn end_burst(&mut self) {
        if std::mem::take(&mut self.owes_ring) {
            self.doorbell.ring();
        }
    }

    #[inline]
    fn find_room(&mut self, len: usize, is_lent: bool) -> Option<Room> {
        let found = if is_lent { self.take_back_loans() } else { Ok(()) }.and_then(|()| self.writer.find_room(len));
        let room = found.map_err(|error| self.fail(error)).ok()??;
        (!is_lent || self.lender.has_room()).then(|| room.into_lent(is_lent))
    }

    #[inline]
    fn take_back_loans(&mut self) -> Result<()> {
        if self.lender.has_loans() {
            self.writer.look_at_reader()?;
            self.lender.handle_read(self.writer.read);
        }
        Ok(())
    }

    #[inline]
    pub fn receive(&mut self, handle: &mut InPlaceHandler<'_>) {
        if self.closing.is_none() {
            self.try_receive(handle).unwrap_or_else(|error| self.fail(error));
        }
    }

    #[inline]
    fn try_receive(&mut self, handle: &mut InPlaceHandler<'_>) -> Result<()> {
        self.reader.look_at_writer()?;
        loop {
            let flow = self.reader.read(|entry, is_lent| {
                let (page, payload) = if is_lent { self.borrower.resolve(entry)? } else { (entry, entry.take(0)) };
                Some(handle(page, payload))
            })?;
            let flow = flow.map(|flow| flow.ok_or_else(|| corrupt("a payload lies outside its files"))).transpose()?;
            let must_ring = self.reader.release();
            if must_ring {
                self.doorbell.ring();
            }
            if flow != Some(ControlFlow::Continue(())) || self.reader.has_caught_up() {
                return Ok(());
            }
        }
    }

    /// It makes no system call.
    #[inline]
    pub fn readiness(&mut self) -> Readiness {
        self.take_back_loans().unwrap_or_else(|error| self.fail(error));
        let is_writable = self.blocked.is_some_and(|(len, is_lent)| self.find_room(len, is_lent).is_some());
        if self.closing.is_some() {
            return Readiness { has_ended: true, ..Readiness::default() };
        }
        let is_readable = self.reader.is_readable();
        // What the peer wrote before it left is read first.
        Readiness { is_readable, is_writable, has_ended: self.has_peer_left && !is_readable }
    }

    /// Its sender has been told to try again.
    pub fn forget_blocked_send(&mut self) {
        self.blocked = None;
    }

    /// A flag that the peer has cleared stands for a byte on the doorbell.
    fn note_answers(&mut self) {
        let awaited = (self.awaits_message, self.awaits_room);
        self.awaits_message &= self.reader.ring.written().is_armed();
        self.awaits_room &= self.writer.ring.read().is_armed();
        self.is_rung |= awaited != (self.awaits_message, self.awaits_room);
    }

    pub fn answer_doorbell(&mut self) {
        self.note_answers();
        let heard = self.doorbell.drain(|seat, file| self.borrower.handle_seat(seat, file, &self.reader.ring));
        self.is_rung &= heard == Heard::Nothing;
        self.has_peer_left |= heard == Heard::HangUp;
    }

    /// Has the peer ring when there is something to do. Returns false if there is already.
    pub fn arm(&mut self) -> bool {
        self.note_answers();
        if self.is_rung {
            self.answer_doorbell();
        }
        (self.awaits_message, self.awaits_room) = (true, self.blocked.is_some());
        self.reader.ring.written().arm();
        if self.awaits_room {
            self.writer.ring.read().arm();
        }
        self.readiness() == Readiness::default()
    }

    /// For an end that polls, so that its peer makes no system call.
    pub fn disarm(&mut self) {
        if self.awaits_message {
            self.is_rung |= !self.reader.ring.written().disarm();
        }
        if self.awaits_room {
            self.is_rung |= !self.writer.ring.read().disarm();
        }
        (self.awaits_message, self.awaits_room) = (false, false);
    }

    pub fn free_seats(&mut self) {
        self.take_back_loans().ok();
        self.lender.free_seats(&self.doorbell);
    }

    pub fn trim(&mut self) {
        self.writer.trim().unwrap_or_else(|error| self.fail(error));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::shm::rendezvous::tests::channels;

    fn send(link: &mut RingLink, len: usize) -> bool {
        link.write([vec![1; len][..].into()].into_iter(), false).is_ok()
    }

    fn receive_all(link: &mut RingLink) {
        link.receive(&mut |_, _| ControlFlow::Continue(()));
    }

    #[test]
    fn only_an_end_that_has_asked_is_rung_and_only_once() {
        let [mut writer, mut reader] = channels().map(RingLink::new);
        assert!(reader.arm());
        reader.disarm();
        assert!(send(&mut writer, 10) && reader.doorbell.drain(|_, _| {}) == Heard::Nothing);
        assert!(!reader.arm());
        receive_all(&mut reader);

        assert!(reader.arm() && send(&mut writer, 10) && reader.doorbell.drain(|_, _| {}) == Heard::Ring);
        assert!(send(&mut writer, 10) && reader.doorbell.drain(|_, _| {}) == Heard::Nothing);
        receive_all(&mut reader);
        assert!(writer.doorbell.drain(|_, _| {}) == Heard::Nothing);

        while send(&mut writer, 100_000) {}
        assert!(writer.arm());
        receive_all(&mut reader);
        assert!(writer.doorbell.drain(|_, _| {}) == Heard::Ring && writer.readiness().is_writable);
    }

    #[test]
    fn a_link_ends_only_after_what_its_peer_wrote_has_been_read() {
        let [mut writer, mut reader] = channels().map(RingLink::new);
        assert!(send(&mut writer, 10));
        drop(writer);
        reader.answer_doorbell();
        assert!(reader.readiness() == Readiness { is_readable: true, ..Readiness::default() });
        receive_all(&mut reader);
        assert!(reader.readiness().has_ended);
    }
}
