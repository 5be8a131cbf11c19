//! Finds a message room in pages: as one record if it fits, and otherwise a page at a time.

use super::Framed;
use crate::Result;
use crate::connection::io::Io;
use crate::connection::send::{
    Awaited, Interrupted, Outgoing, Overflow, Polled, Room, SendBuffers, SendOutcome, refused_by_peer,
};
use crate::memory::{Part, Span, SpanMut, Target, VolatileSlice};
use crate::protocol::record::{Record, fragmented_charge};

/// A send stages this much beyond its pool, so that the message leaves even if its thread then blocks.
const MAX_STAGED_BYTES: usize = 16 << 20;

impl Framed {
    pub fn send_copy(
        &mut self,
        io: &Io,
        buffers: &mut SendBuffers,
        message: &mut Outgoing<'_>,
        polled: &mut Polled,
    ) -> Result<SendOutcome, Interrupted> {
        match message.filled.take() {
            Some(Room::Record(tail)) => {
                self.take_back_tail(tail, message.record());
                return Ok(SendOutcome::Packed);
            }
            Some(Room::Bytes(copy)) => {
                message.taken = message.taken.map(|taken| taken + copy.len());
                self.supply(io, copy.freeze());
            }
            None => {}
        }
        if message.taken.is_none() {
            let outcome = self.begin_copy(buffers, message, polled)?;
            if !matches!(outcome, SendOutcome::Queued) {
                return Ok(outcome);
            }
            message.taken = Some(0);
        }
        self.continue_copy(io, buffers, message, polled)
    }

    /// Finds room for the message as a record, or begins it as one whose bytes are to follow.
    fn begin_copy(
        &mut self,
        buffers: &mut SendBuffers,
        message: &Outgoing<'_>,
        polled: &mut Polled,
    ) -> Result<SendOutcome, Interrupted> {
        let record = message.record();
        let page_size = buffers.page_size();
        let is_offered = self.session.should_offer(record.len, false);
        let is_record = !is_offered && record.size() <= page_size.min(self.session.max_payload());
        let tail = if is_record { self.page.lend_tail(record) } else { None };
        if let Some(tail) = tail {
            return Ok(SendOutcome::NeedsCopy(Room::Record(tail)));
        }

        let charge = if is_record { record.size() as u64 } else { fragmented_charge(record.len) };
        let awaited = self.admit_or_block(charge, *polled)?;
        if let Some(awaited) = awaited {
            return Ok(SendOutcome::Blocked(awaited));
        }
        let has_page = self.open_page(buffers, record.size().min(page_size), polled)?;
        if has_page && is_record {
            self.page.allow(record.size());
            let tail = self.page.lend_tail(record);
            return Ok(
                tail.map_or(SendOutcome::Blocked(Awaited::Buffer), |tail| SendOutcome::NeedsCopy(Room::Record(tail)))
            );
        }
        if !has_page {
            if message.overflow != Overflow::StageWithoutBuffer && !buffers.is_starved() {
                return Ok(SendOutcome::Blocked(Awaited::Buffer));
            }
            // With no page it cannot be a record, and so has another charge.
            let awaited = self.admit_or_block(fragmented_charge(record.len), *polled)?;
            if let Some(awaited) = awaited {
                return Ok(SendOutcome::Blocked(awaited));
            }
        }
        self.session.begin_message(record.len, record.tag, is_offered);
        Ok(SendOutcome::Queued)
    }

    /// `None` if the window admits a message with this charge. Otherwise the peer is told that one waits.
    pub fn admit_or_block(&mut self, charge: u64, polled: Polled) -> Result<Option<Awaited>, Interrupted> {
        self.queue_packed();
        if self.session.admits(charge) {
            return Ok(None);
        }
        if polled == Polled::NotYet {
            return Err(Interrupted::NeedsPoll);
        }
        if self.session.is_peer_stopped() {
            // No smaller message may follow, or the peer would have a gap.
            self.is_send_closed = true;
            self.has_lost_send = true;
            self.page.block_writes();
            return Err(refused_by_peer().into());
        }
        self.session.set_blocked(charge);
        Ok(Some(Awaited::Window(charge)))
    }

    fn take_back_tail(&mut self, tail: Target, record: Record) {
        let taken_back = self.page.take_back_tail(tail, record);
        if let Err(tail) = taken_back {
            // A poll has given the rest of the page back, so this part becomes the open page.
            self.release_page();
            let position = tail.offset() + record.size();
            self.page.replace(Some(tail));
            self.page.cursor().publish(position);
        }
        self.batching.is_active = true;
        // A record that the window lets in only because nothing else waits must travel alone.
        if self.session.free_window() < record.size() as u64 {
            self.queue_packed();
        }
        self.publish_limit();
    }

    /// Returns whether the open page now has this much space, with everything before it queued.
    fn open_page(&mut self, buffers: &mut SendBuffers, space: usize, polled: &mut Polled) -> Result<bool, Interrupted> {
        self.queue_packed();
        if self.page.space() < space {
            let is_in_burst = self.page.is_open() || self.session.awaits_supply();
            self.release_page();
            // A poll sends the last page, and mostly gets it back while it is still in the processor's cache.
            if is_in_burst && *polled == Polled::NotYet {
                return Err(Interrupted::NeedsPoll);
            }
            let Some(buffer) = buffers.take_or_poll(*polled)? else { return Ok(false) };
            self.page.replace(Some(buffers.cut_to_page(buffer)));
            *polled = Polled::NotYet;
        }
        self.batching.is_active = true;
        Ok(true)
    }

    fn continue_copy(
        &mut self,
        io: &Io,
        buffers: &mut SendBuffers,
        message: &Outgoing<'_>,
        polled: &mut Polled,
    ) -> Result<SendOutcome, Interrupted> {
        let left = message.len().saturating_sub(message.taken.unwrap_or(0));
        if left == 0 {
            return Ok(SendOutcome::Queued);
        }
        let has_page = self.open_page(buffers, 1, polled)?;
        let may_stage = message.overflow != Overflow::StageUpToLimit || left <= MAX_STAGED_BYTES;
        if !has_page && !may_stage && !buffers.is_starved() {
            return Ok(SendOutcome::Blocked(Awaited::Buffer));
        }
        Ok(SendOutcome::NeedsCopy(Room::Bytes(self.take_room(io, buffers, left)?)))
    }

    pub fn send_zero_copy(
        &mut self,
        io: &Io,
        buffers: &mut SendBuffers,
        parts: &[Part<'_>],
        tag: u64,
        polled: Polled,
    ) -> Result<SendOutcome, Interrupted> {
        let len = Part::total_len(parts);
        let awaited = self.admit_or_block(fragmented_charge(len), polled)?;
        if let Some(awaited) = awaited {
            return Ok(SendOutcome::Blocked(awaited));
        }
        self.session.begin_message(len, tag, self.session.should_offer(len, true));
        for part in parts {
            match part {
                Part::Copied(bytes) => self.supply_all(io, buffers, *bytes)?,
                Part::Uncopied(span) => {
                    self.rails.cut_for_devices(span.clone()).for_each(|span| self.session.supply(span))
                }
            }
        }
        Ok(SendOutcome::Queued)
    }

    /// Adds bytes to the message that has begun. It never waits: what the pool cannot take is staged.
    fn supply_all(
        &mut self,
        io: &Io,
        buffers: &mut SendBuffers,
        mut bytes: VolatileSlice<'_>,
    ) -> Result<(), Interrupted> {
        while !bytes.is_empty() {
            self.open_page(buffers, 1, &mut Polled::Enough)?;
            let copy = self.take_room(io, buffers, bytes.len())?.into_copy_of(bytes);
            bytes = bytes.skip(copy.len());
            self.supply(io, copy);
        }
        Ok(())
    }

    /// Room for up to `len` more bytes of the message that has begun.
    fn take_room(&mut self, io: &Io, buffers: &mut SendBuffers, len: usize) -> Result<Target> {
        let at_hand = self.page.take_room(len).or_else(|| buffers.take_reserve().map(SpanMut::into_target));
        // Half a message cannot be taken back.
        at_hand
            .map_or_else(|| io.poller.staging.take(len).map(SpanMut::into_target), Ok)
            .inspect_err(|error| self.session.fail(error.clone()))
    }

    /// Each page leaves while the next fills.
    fn supply(&mut self, io: &Io, copy: Span) {
        self.session.supply(copy);
        if !self.page.is_open() {
            self.transmit(io);
        }
    }
}
