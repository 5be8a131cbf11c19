//! Sending: admits a message to the peer's window, and then copies it or takes its memory.
//!
//! A send that would gain from a poll returns [`Interrupted::NeedsPoll`]. The engine polls and calls again, and the call
//! starts from the top, so nothing that it has checked can have changed under it.

mod batching;
mod buffers;
mod bursts;
mod copying;
mod cursor;
#[cfg(test)]
mod cursor_model;
mod open_page;
mod outgoing;
mod page_writer;
mod streams;
mod zero_copy;

// `cursor.rs` takes its atomics from here, so that `cursor_model.rs` can give it loom's.
use std::sync::atomic;

pub use batching::{Batching, PagePolicy};
pub use buffers::SendBuffers;
pub use bursts::Bursts;
pub use cursor::PageCursor;
pub use open_page::OpenPage;
pub use outgoing::{Outgoing, Overflow, Room};
pub use page_writer::{Packed, PageWriter};
pub use streams::{StreamLoans, StreamMessage};
use zero_copy::ZeroCopySends;

use super::{Connection, Io, Kind};
use crate::error::{closed, incapable};
use crate::memory::SpanMut;
use crate::protocol::record::{Record, fragmented_charge};
use crate::protocol::{MAX_TAG, payload_in};
use crate::transport::{Link, LinkId};
use crate::{Error, ErrorKind, Result};

pub enum SendOutcome {
    /// The message is in the open page.
    Packed,
    /// Its sender is to copy into this, and call again at once.
    NeedsCopy(Room),
    /// It is on its way.
    Queued,
    /// It, or the rest of it, found no room. A `writable` notice will follow.
    Blocked(Awaited),
}

/// What a send that found no room waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The peer's reader, to free this much of the window.
    Window(u64),
    Buffer,
    /// Room in a raw link's send queue.
    Link,
}

pub enum Interrupted {
    /// A poll may bring room.
    NeedsPoll,
    Failed(Error),
}

impl From<Error> for Interrupted {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// How far the engine has polled for a send, since that last got a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    NotYet,
    Once,
    /// No poll is to follow. A second one has taken back the open pages of other connections, or the send cannot stop.
    Enough,
}

/// What sending needs, whichever protocol the connection speaks.
pub(super) struct Sender {
    /// `None` if this end does not send.
    buffers: Option<SendBuffers>,
    pub zero_copy: ZeroCopySends,
    pub blocked_on: Option<Awaited>,
    /// A call waits to be lent a buffer.
    is_acquiring: bool,
    pub stalls: u64,
}

impl Sender {
    pub fn new(buffers: Option<SendBuffers>) -> Self {
        Self { buffers, zero_copy: ZeroCopySends::default(), blocked_on: None, is_acquiring: false, stalls: 0 }
    }

    pub fn awaits_peer(&self) -> bool {
        self.zero_copy.is_any_unfinished() || self.blocked_on.is_some()
    }

    pub fn register_pool(&self, io: &mut Io, link: LinkId) -> Result<()> {
        self.buffers.as_ref().map_or(Ok(()), |buffers| io.transport.register_pool(link, buffers.pool()))
    }

    pub fn limit_pages(&mut self, link: &Link) {
        if let Some(buffers) = &mut self.buffers {
            buffers.limit_pages(payload_in(link.capabilities.max_message));
        }
    }

    /// JavaScript may keep the pool mapped until its next garbage collection, but need not keep it locked.
    pub fn unregister_own_pool(&self) {
        if let Some(buffers) = self.buffers.as_ref().filter(|buffers| !buffers.is_shared()) {
            buffers.pool().unregister();
        }
    }

    pub fn trim(&mut self) {
        if let Some(buffers) = &mut self.buffers {
            buffers.trim();
        }
    }

    fn stall(&mut self, awaited: Awaited) {
        self.stalls += u64::from(self.blocked_on.is_none());
        self.blocked_on = Some(awaited);
    }

    pub fn has_buffer(&self) -> bool {
        self.buffers.as_ref().is_some_and(SendBuffers::has_buffer)
    }
}

pub(super) fn refused_by_peer() -> Error {
    closed("the peer has closed the connection, and takes no more messages")
}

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
    pub fn send(
        &mut self,
        io: &mut Io,
        message: &mut Outgoing<'_>,
        polled: &mut Polled,
    ) -> Result<SendOutcome, Interrupted> {
        if message.taken.is_none() {
            self.check_send(message.len(), message.tag)?;
        }
        let is_live = self.is_live();
        let Some(buffers) = self.sender.buffers.as_mut().filter(|_| is_live) else {
            return Err(self.closed_error().into());
        };
        let outcome = match &mut self.kind {
            Kind::Framed(framed) => framed.send_copy(io, buffers, message, polled),
            Kind::Raw(raw) => raw.send_copy(io, buffers, message, *polled),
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
    pub fn has_room_to_send(&mut self, len: usize, polled: Polled) -> Result<bool, Interrupted> {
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
    pub fn acquire_buffer(&mut self, polled: Polled) -> Result<Option<SpanMut>, Interrupted> {
        self.check_send(0, 0)?;
        if let Some(framed) = self.as_framed_mut() {
            framed.release_page();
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
    pub fn waits_for_shared_pool(&self) -> bool {
        let wants_buffer = self.sender.is_acquiring || self.sender.blocked_on == Some(Awaited::Buffer);
        wants_buffer && self.sender.buffers.as_ref().is_some_and(SendBuffers::waits_for_others)
    }

    /// It has been told to try again, and will say anew what it waits for.
    pub fn forget_blocked_calls(&mut self) {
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
}
