//! Sending: admits a message to the peer's window, and then copies it or takes its memory.

use std::sync::Arc;

use super::send::{
    Awaited, Interrupted, Outgoing, PageCursor, PageWriter, Polled, SendBuffers, SendOutcome, refused_by_peer,
};
use super::state::{Connection, Kind};
use crate::error::{closed, incapable};
use crate::memory::{Memory, Part, SpanMut};
use crate::progress::{PagePolicy, Urgency};
use crate::protocol::record::{Record, fragmented_charge};
use crate::protocol::{Ending, LARGE_MESSAGE, MAX_TAG, Pattern};
use crate::{Error, ErrorKind, Result};

impl Connection {
    /// Says why no message can have this tag, if so.
    pub fn check_tag(&self, tag: u64) -> Result<()> {
        if tag > MAX_TAG {
            return Err(Error::new(ErrorKind::OutOfRange, format!("tag must be at most {MAX_TAG}, not {tag}")));
        }
        if tag != 0 && matches!(self.kind, Kind::Raw(_)) {
            return Err(self.at_peer(incapable("a raw connection has no tags")));
        }
        Ok(())
    }

    /// Says why this message can never be sent, if so.
    pub fn check_send(&self, len: usize, tag: u64) -> Result<()> {
        let (is_send_closed, is_peer_stopped, is_raw) = match &self.kind {
            Kind::Framed(framed) => (framed.is_send_closed, framed.session.is_peer_stopped(), false),
            Kind::Raw(raw) => (raw.is_send_closed, false, true),
        };
        if let Some(failure) = self.failure() {
            return Err(failure);
        }
        let refusal = if !self.description.sends {
            incapable("this end is receive-only, or the peer is send-only")
        } else if is_send_closed && is_peer_stopped {
            refused_by_peer()
        } else if is_send_closed || !self.is_live() {
            closed("the connection is closed for sending")
        } else if let Err(error) = self.check_tag(tag) {
            return Err(error);
        } else if len > self.description.max_message {
            let limit = if is_raw { "one send buffer holds" } else { "the peer's `max_message_size` is" };
            let cause = format!("a message of {len} bytes is too large: {limit} {}", self.description.max_message);
            Error::new(ErrorKind::MessageSize, cause)
        } else {
            return Ok(());
        };
        Err(self.at_peer(refusal))
    }

    /// Begins a message, or goes on with one that has begun, and says in `message` how much has been taken.
    pub(super) fn send(&mut self, message: &mut Outgoing<'_>, polled: &mut Polled) -> Result<SendOutcome, Interrupted> {
        if message.taken.is_none() {
            self.check_send(message.len(), message.tag)?;
        }
        let is_live = self.is_live();
        let Some(buffers) = self.sender.buffers.as_mut().filter(|_| is_live) else {
            return Err(self.closed_error().into());
        };
        let outcome = match &mut self.kind {
            Kind::Framed(framed) => framed.send_copy(&self.io, buffers, message, polled),
            Kind::Raw(raw) => raw.send_copy(buffers, message, *polled),
        };
        match outcome {
            Ok(SendOutcome::Blocked(awaited)) if message.taken.is_some() => self.sender.blocked_on = Some(awaited),
            Ok(SendOutcome::Blocked(awaited)) => self.sender.stall(awaited),
            Ok(SendOutcome::Packed | SendOutcome::Queued) => message.taken = Some(message.len()),
            Err(Interrupted::Failed(error)) => return Err(self.at_peer(error).into()),
            Ok(SendOutcome::NeedsCopy(_)) | Err(Interrupted::NeedsPoll) => {}
        }
        outcome
    }

    /// Returns whether a message of up to `len` bytes would be taken now, if it may be staged. That holds until something
    /// else is sent. If not, a `writable` notice will follow.
    pub(super) fn has_room_to_send(&mut self, len: usize, polled: Polled) -> Result<bool, Interrupted> {
        self.check_send(len, 0)?;
        let charge = fragmented_charge(len).max(Record { len, tag: MAX_TAG }.size() as u64);
        let awaited = match &mut self.kind {
            Kind::Framed(framed) => framed.admit_or_block(charge, polled),
            Kind::Raw(raw) => Ok(raw.block_if_link_is_full()),
        };
        match awaited {
            Ok(Some(awaited)) => {
                self.sender.stall(awaited);
                Ok(false)
            }
            Ok(None) => Ok(true),
            Err(Interrupted::Failed(error)) => Err(self.at_peer(error).into()),
            Err(Interrupted::NeedsPoll) => Err(Interrupted::NeedsPoll),
        }
    }

    /// No send waits for room any more.
    pub fn cancel_send(&mut self) {
        self.sender.blocked_on = None;
        if let Some(framed) = self.as_framed_mut() {
            framed.session.set_blocked(0);
        }
    }

    /// Lends a send buffer to fill, for a zero-copy send. With none free, a `writable` notice will follow.
    pub(super) fn acquire_buffer(&mut self, polled: Polled) -> Result<Option<SpanMut>, Interrupted> {
        self.check_send(0, 0)?;
        if let Some(framed) = self.as_framed_mut() {
            framed.release_page_unless_sole();
        }
        let Some(buffers) = &mut self.sender.buffers else { return Err(self.closed_error().into()) };
        let mut buffer = buffers.take_any(polled)?;
        if let Some(buffer) = &mut buffer {
            buffer.truncate(self.description.buffer_size);
        }
        self.sender.is_acquiring = buffer.is_none();
        Ok(buffer)
    }

    /// For the page's writer: the buffers that it could take now.
    pub fn available_buffers(&mut self) -> usize {
        self.release_idle_page();
        self.sender.buffers.as_ref().map_or(0, SendBuffers::available)
    }

    /// For the page's writer: the fewest buffers that its pool has had since the last call.
    pub fn take_fewest_available_buffers(&mut self) -> usize {
        self.release_idle_page();
        self.sender.buffers.as_ref().map_or(0, |buffers| buffers.pool().take_fewest_available())
    }

    /// Whether it waits for a buffer that other connections hold.
    pub(super) fn waits_for_shared_pool(&self) -> bool {
        let wants_buffer = self.sender.is_acquiring || self.sender.blocked_on == Some(Awaited::Buffer);
        wants_buffer && self.sender.buffers.as_ref().is_some_and(SendBuffers::waits_for_others)
    }

    /// It has been told to try again, and will say anew what it waits for.
    pub(super) fn forget_blocked_calls(&mut self) {
        self.sender.blocked_on = None;
        self.sender.is_acquiring = false;
    }

    pub(super) fn take_writable_notice(&mut self) -> bool {
        let can_send = self.sender.blocked_on.is_some_and(|awaited| self.is_worth_retrying(awaited));
        let is_writable = can_send || (self.sender.is_acquiring && self.sender.has_buffer());
        if is_writable {
            self.forget_blocked_calls();
        }
        is_writable
    }

    fn is_worth_retrying(&self, awaited: Awaited) -> bool {
        match (&self.kind, awaited) {
            // A send that can never be admitted is to fail, and one that was overtaken is to tell the peer again.
            (Kind::Framed(framed), Awaited::Window(charge)) => {
                let session = &framed.session;
                session.admits(charge)
                    || framed.is_send_closed
                    || session.is_peer_stopped()
                    || session.is_block_overtaken()
            }
            (Kind::Framed(_), _) => self.sender.has_buffer(),
            (Kind::Raw(raw), Awaited::Buffer) => self.sender.has_buffer() && !raw.is_busy,
            (Kind::Raw(raw), _) => !raw.is_busy,
        }
    }

    /// Returns what `zero_copy_completed` will be when the send is done with its parts, or `None` if there is no room:
    /// then a `writable` notice will follow.
    pub(super) fn send_zero_copy(
        &mut self,
        parts: &[Part<'_>],
        tag: u64,
        polled: Polled,
    ) -> Result<Option<u64>, Interrupted> {
        self.check_send(Part::total_len(parts), tag)?;
        let Some(buffers) = &mut self.sender.buffers else { return Err(self.closed_error().into()) };
        let outcome = match &mut self.kind {
            Kind::Framed(framed) => framed.send_zero_copy(&self.io, buffers, parts, tag, polled),
            Kind::Raw(raw) => raw.send(buffers, parts, polled),
        };
        match outcome {
            Ok(SendOutcome::Blocked(awaited)) => {
                self.sender.stall(awaited);
                Ok(None)
            }
            Ok(_) => Ok(Some(self.sender.zero_copy.push(parts))),
            Err(Interrupted::Failed(error)) => Err(self.at_peer(error).into()),
            Err(Interrupted::NeedsPoll) => Err(Interrupted::NeedsPoll),
        }
    }

    /// Returns whether any zero-copy send has completed since the last call.
    #[inline]
    pub(super) fn count_zero_copy_completions(&mut self) -> bool {
        // A failure drops spans too, and those sends did not complete.
        !matches!(self.ending(), Some(Ending::Failed(_))) && self.sender.zero_copy.count_completions()
    }
}

/// The open page. A raw connection packs nothing, and has none.
impl Connection {
    /// For a writer that packs by itself: the cursor, and the memory that it points into.
    pub fn page_cursor(&self) -> Option<(Arc<PageCursor>, Arc<Memory>)> {
        let memory = self.sender.buffers.as_ref()?.pool().memory();
        Some((self.as_framed()?.page.cursor().clone(), memory.clone()))
    }

    pub fn is_corked(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.page.is_corked())
    }

    pub fn has_open_page(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.page.is_open())
    }

    pub(super) fn page_writer(&self) -> Option<PageWriter> {
        let framed = self.as_framed().filter(|_| self.description.sends)?;
        Some(framed.page.writer(self.description.max_message.min(LARGE_MESSAGE - 1)))
    }

    /// Says whether one writer packs with no lock. Returns whether that is so now, which it never is with a shared pool: a page
    /// that only its writer can give back would be missed there. Nor is it so with calls or topics, which are a writer themselves.
    pub fn set_sole_writer(&mut self, is_sole: bool) -> bool {
        let is_sole = is_sole && !self.description.sends_from_shared_pool && self.description.pattern == Pattern::Plain;
        let Some(framed) = self.as_framed_mut() else { return false };
        (framed.page.has_sole_writer, framed.batching.is_active) = (is_sole, true);
        is_sole
    }

    /// See [`Framed::send_alone`](super::framed::Framed::send_alone).
    #[inline]
    pub(super) fn send_alone(&mut self, data: &[u8], tag: u64) -> bool {
        let Kind::Framed(framed) = &mut self.kind else { return false };
        let is_sent = framed.send_alone(&self.io, data, tag);
        if framed.page.is_corked() {
            self.urgency = self.urgency.max(Urgency::AwaitsPoll);
        }
        // A link that has failed is being closed.
        self.is_behind |= !self.is_live();
        is_sent
    }

    pub(super) fn send_packed(&mut self) {
        if let Kind::Framed(framed) = &mut self.kind {
            framed.send_packed(&self.io);
        }
        self.advance();
    }

    pub(super) fn cork(&mut self) {
        if let Kind::Framed(framed) = &mut self.kind {
            framed.cork(&self.io);
            self.urgency = self.urgency.max(Urgency::AwaitsPoll);
        }
    }

    /// Whether the next poll is to call [`Self::flush_page`].
    #[inline]
    pub(super) fn has_active_page(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.batching.is_active)
    }

    /// Whether records may be in the open page with nothing but a poll to get them sent.
    #[inline]
    pub fn needs_second_look(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.batching.needs_second_look)
    }

    pub(super) fn flush_page(&mut self, page_policy: PagePolicy, has_sent_at_once: bool) {
        let Kind::Framed(framed) = &mut self.kind else { return };
        self.is_behind |= framed.flush_page(&self.io, &self.sender, page_policy, has_sent_at_once);
        if framed.batching.needs_second_look {
            self.urgency = self.urgency.max(Urgency::AwaitsPoll);
        }
    }

    /// A page that is only kept ready is as good as free.
    fn release_idle_page(&mut self) {
        if let Some(framed) = self.as_framed_mut().filter(|framed| !framed.batching.is_active) {
            framed.release_page_unless_sole();
        }
    }
}
