//! One link: its two rings, and when either end's doorbell rings.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;

use super::buffer::{Reader, Room, Writer, corrupt};
use super::doorbell::{Doorbell, Heard};
use super::lending::{Borrower, Lender};
use super::rendezvous::Channel;
use crate::link::doorbells::{Bell, LookCost};
use crate::link::{
    Capabilities, CloseCause, Doorbells, Link, LinkEvent, LinkInfo, Look, OpenLink, PostError, Rest, Sleep,
};
use crate::memory::{Span, VolatileSlice};
use crate::rma::DeviceId;
use crate::{Error, Result};

const DEVICE: DeviceId = DeviceId(u64::MAX);

/// Makes a link in shared memory, which is connected already. It keeps the addresses of the link that its ends met on.
pub fn open(channel: Channel, met_on: &LinkInfo) -> OpenLink {
    let link = RingLink::new(channel);
    let info =
        LinkInfo { transport: super::NAME.into(), device: DEVICE, capabilities: link.capabilities(), ..met_on.clone() };
    OpenLink { info, link: Box::new(link) }
}

struct RingLink {
    doorbell: Doorbell,
    bell: Option<Bell>,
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
    /// An entry has been shown, and the writer has not been told that it may reuse the entry.
    has_unreleased: bool,
    has_reported_close: bool,
}

impl RingLink {
    fn new(Channel { socket, outgoing, incoming }: Channel) -> Self {
        Self {
            doorbell: Doorbell(socket),
            bell: None,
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
            has_unreleased: false,
            has_reported_close: false,
        }
    }

    fn capabilities(&self) -> Capabilities {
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

    fn fail(&mut self, error: Error) {
        self.closing.get_or_insert(CloseCause::Violation(error));
    }

    #[inline]
    fn write<'a>(
        &mut self,
        parts: impl Iterator<Item = VolatileSlice<'a>> + Clone,
        is_lent: bool,
    ) -> Result<(), PostError> {
        if self.closing.is_some() || self.has_peer_left {
            return Err(PostError::Busy);
        }
        self.bell.iter_mut().for_each(Bell::note_traffic);
        let len = parts.clone().map(VolatileSlice::len).sum();
        let room = self.find_room(len, is_lent);
        self.blocked = room.is_none().then_some((len, is_lent));
        self.owes_ring |= self.writer.write(room.ok_or(PostError::Busy)?, parts);
        // A reference is written far more quickly than its payload is read. A reader that was woken now could take this core,
        // read one piece, and have to be woken again.
        if !is_lent {
            self.flush();
        }
        Ok(())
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

    /// Whether the message that found no room now has some.
    #[inline]
    fn is_writable(&mut self) -> bool {
        self.blocked.is_some_and(|(len, is_lent)| self.find_room(len, is_lent).is_some())
    }

    #[inline]
    fn release_entry(&mut self) {
        if std::mem::take(&mut self.has_unreleased) && self.reader.release() {
            self.doorbell.ring();
        }
    }

    /// The event that follows the messages, if there is one.
    #[inline]
    fn event_after_messages(&mut self) -> Option<LinkEvent<'static>> {
        if self.is_writable() {
            self.blocked = None;
            return Some(LinkEvent::Writable);
        }
        // What the peer wrote before it left is read first.
        let has_ended = self.closing.is_some() || (self.has_peer_left && !self.reader.is_readable());
        if !has_ended || std::mem::replace(&mut self.has_reported_close, true) {
            return None;
        }
        // A reader that has broken the ring's rules is not believed.
        self.take_back_loans().ok();
        self.lender = Lender::default();
        Some(LinkEvent::Closed(self.closing.get_or_insert(CloseCause::Peer).clone()))
    }

    fn remove_bell(&mut self) {
        if let Some(bell) = self.bell.take() {
            bell.remove(&[self.doorbell.as_fd()]);
        }
    }

    /// A flag that the peer has cleared stands for a byte on the doorbell.
    fn note_answers(&mut self) {
        let awaited = (self.awaits_message, self.awaits_room);
        self.awaits_message &= self.reader.ring.written().is_armed();
        self.awaits_room &= self.writer.ring.read().is_armed();
        self.is_rung |= awaited != (self.awaits_message, self.awaits_room);
    }

    fn answer_doorbell(&mut self) {
        self.note_answers();
        let heard = self.doorbell.drain(|seat, file| self.borrower.handle_seat(seat, file, &self.reader.ring));
        self.is_rung &= heard == Heard::Nothing;
        self.has_peer_left |= heard == Heard::HangUp;
    }

    /// For an end that polls, so that its peer makes no system call.
    fn disarm(&mut self) {
        if self.awaits_message {
            self.is_rung |= !self.reader.ring.written().disarm();
        }
        if self.awaits_room {
            self.is_rung |= !self.writer.ring.read().disarm();
        }
        (self.awaits_message, self.awaits_room) = (false, false);
    }
}

impl Link for RingLink {
    fn attach(&mut self, waker: &Waker, doorbells: &Arc<Doorbells>) -> Result<()> {
        self.remove_bell();
        self.bell = Some(doorbells.add(&[self.doorbell.as_fd()], LookCost::Load, waker)?);
        Ok(())
    }

    fn send(&mut self, head: &[u8], parts: &[Span], _: u64) -> Result<(), PostError> {
        if let [payload] = parts
            && !head.is_empty()
            && let Some(reference) = self.lender.reference_to(payload, &self.writer.ring, &self.doorbell)
        {
            self.write([reference[..].into(), head.into()].into_iter(), true)?;
            self.lender.lend(payload.clone(), self.writer.written);
            return Ok(());
        }
        self.write([head.into()].into_iter().chain(parts.iter().map(Span::as_volatile)), false)
    }

    fn inject(&mut self, parts: &[VolatileSlice<'_>]) -> bool {
        self.write(parts.iter().copied(), false).is_ok()
    }

    #[inline]
    fn flush(&mut self) {
        if std::mem::take(&mut self.owes_ring) {
            self.doorbell.ring();
        }
    }

    /// It makes no system call, unless the doorbell has rung.
    fn poll(&mut self, look: Look) {
        if self.bell.as_mut().is_some_and(|bell| bell.note_poll(look.scope)) {
            self.answer_doorbell();
        }
        if look.is_spinning {
            self.disarm();
        }
        self.take_back_loans().and_then(|()| self.reader.look_at_writer()).unwrap_or_else(|error| self.fail(error));
    }

    fn next_event(&mut self) -> Option<LinkEvent<'_>> {
        self.release_entry();
        if self.closing.is_some() || self.reader.has_caught_up() {
            return self.event_after_messages();
        }
        self.has_unreleased = true;
        self.bell.iter_mut().for_each(Bell::note_traffic);
        let borrower = &self.borrower;
        let resolve = |(entry, is_lent)| {
            let parts = if is_lent { borrower.resolve(entry) } else { Some((entry, VolatileSlice::take(entry, 0))) };
            parts.ok_or_else(|| corrupt("a payload lies outside its files"))
        };
        match self.reader.read().and_then(|entry| entry.map(resolve).transpose()) {
            Ok(Some((page, payload))) => Some(LinkEvent::InPlace { page, payload }),
            // The writer has gone back to the ring's start with no entry there, which only a faulty peer does.
            Ok(None) => Some(LinkEvent::Writable),
            Err(error) => {
                self.closing = Some(CloseCause::Violation(error));
                Some(LinkEvent::Writable)
            }
        }
    }

    fn wants_polling(&self) -> bool {
        self.bell.as_ref().is_some_and(Bell::wants_polling)
    }

    fn arm(&mut self, rest: Rest) -> Sleep {
        if self.has_reported_close {
            // A socket whose peer has hung up stays readable.
            self.remove_bell();
            return Sleep::UntilWoken;
        }
        self.release_entry();
        self.bell.iter_mut().for_each(|bell| bell.note_rest(rest));
        self.note_answers();
        if self.is_rung {
            self.answer_doorbell();
        }
        (self.awaits_message, self.awaits_room) = (true, self.blocked.is_some());
        self.reader.ring.written().arm();
        if self.awaits_room {
            self.writer.ring.read().arm();
        }
        self.take_back_loans().unwrap_or_else(|error| self.fail(error));
        let has_event = self.is_writable() || self.reader.is_readable() || self.closing.is_some() || self.has_peer_left;
        if has_event { Sleep::NotYet } else { Sleep::UntilWoken }
    }

    fn close(&mut self) {
        self.closing.get_or_insert(CloseCause::Local);
    }

    fn trim(&mut self, is_idle: bool) {
        self.take_back_loans().ok();
        self.lender.free_seats(&self.doorbell);
        if is_idle {
            self.writer.trim().unwrap_or_else(|error| self.fail(error));
        }
    }

    fn shares_queue(&self) -> bool {
        false
    }
}

impl Drop for RingLink {
    fn drop(&mut self) {
        self.take_back_loans().ok();
        self.remove_bell();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::PollScope;
    use crate::link::ring::rendezvous::tests::channels;

    fn send(link: &mut RingLink, len: usize) -> bool {
        link.write([vec![1; len][..].into()].into_iter(), false).is_ok()
    }

    fn receive_all(link: &mut RingLink) {
        events(link);
    }

    fn events(link: &mut RingLink) -> Vec<&'static str> {
        link.poll(Look { scope: PollScope::Data, is_spinning: false });
        let name = |event: LinkEvent<'_>| match event {
            LinkEvent::InPlace { .. } => "message",
            LinkEvent::Writable => "writable",
            _ => "closed",
        };
        std::iter::from_fn(|| link.next_event().map(name)).collect()
    }

    fn arm(link: &mut RingLink) -> bool {
        link.arm(Rest::Dormant) == Sleep::UntilWoken
    }

    #[test]
    fn only_an_end_that_has_asked_is_rung_and_only_once() {
        let [mut writer, mut reader] = channels().map(RingLink::new);
        assert!(arm(&mut reader));
        reader.disarm();
        assert!(send(&mut writer, 10) && reader.doorbell.drain(|_, _| {}) == Heard::Nothing);
        assert!(!arm(&mut reader));
        receive_all(&mut reader);

        assert!(arm(&mut reader) && send(&mut writer, 10) && reader.doorbell.drain(|_, _| {}) == Heard::Ring);
        assert!(send(&mut writer, 10) && reader.doorbell.drain(|_, _| {}) == Heard::Nothing);
        receive_all(&mut reader);
        assert!(writer.doorbell.drain(|_, _| {}) == Heard::Nothing);

        while send(&mut writer, 100_000) {}
        assert!(arm(&mut writer));
        receive_all(&mut reader);
        assert!(writer.doorbell.drain(|_, _| {}) == Heard::Ring && events(&mut writer) == ["writable"]);
    }

    #[test]
    fn a_link_ends_only_after_what_its_peer_wrote_has_been_read() {
        let [mut writer, mut reader] = channels().map(RingLink::new);
        assert!(send(&mut writer, 10));
        drop(writer);
        reader.answer_doorbell();
        assert_eq!(events(&mut reader), ["message", "closed"]);
        assert!(arm(&mut reader));
    }
}
