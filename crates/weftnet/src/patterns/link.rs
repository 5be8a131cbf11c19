//! A connection, as the rules of calls and topics see it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::burst_splitter::BurstSplitter;
use crate::channels::{BodyRef, Head, Link, Part};
use crate::connection::{Quickly, SharedConnection, StreamMessage, Streams};
use crate::memory::{self, Span, Staging};
use crate::protocol::{LARGE_MESSAGE, StreamId, Ticket};
use crate::{Connection, ErrorKind, Result};

/// A shorter part of a large frame is copied together with its neighbours, as it would leave in a page of its own.
const LEAST_UNCOPIED: usize = 32 << 10;

fn stream_of(channel: u32) -> StreamId {
    channel + 1
}

pub struct ConnectionLink {
    pub connection: Connection,
    staging: Arc<Staging>,
    shares_memory: bool,
    pins_memory: bool,
    splitter: BurstSplitter,
    /// Once a frame has been refused, no later frame may leave.
    first_refused: AtomicU64,
    pub is_in_outage: AtomicBool,
    pub is_paused: AtomicBool,
    pub is_closing: AtomicBool,
}

impl ConnectionLink {
    pub fn new(connection: Connection) -> Self {
        let staging = connection.shared().poller().staging.clone();
        let ask = |streams: Streams<'_>| (streams.can_lend_files(), streams.pins_memory());
        let (shares_memory, pins_memory) = ask(Streams(&mut connection.shared().lock()));
        let (first_refused, (is_in_outage, is_paused, is_closing)) = (Ticket::MAX.into(), Default::default());
        let splitter = BurstSplitter::new();
        Self {
            connection,
            staging,
            shares_memory,
            pins_memory,
            splitter,
            first_refused,
            is_in_outage,
            is_paused,
            is_closing,
        }
    }

    /// So many frames have arrived together, and their answers are to leave together.
    pub fn expect_answers(&self, frames: usize) {
        self.splitter.note_burst(frames);
        self.connection.shared().cork();
    }

    /// Makes a call that sends. The task that follows the connection then polls, which takes the answer and sends the tail of a burst.
    fn send_with<T>(&self, send: impl FnOnce(&SharedConnection) -> T) -> T {
        let result = send(self.connection.shared());
        self.wake_follower();
        result
    }

    fn wake_follower(&self) {
        self.connection.shared().signal.raise();
    }

    fn try_send(&self, message: StreamMessage, body: BodyRef<'_>) -> Result<bool> {
        if let Some(bytes) = body.as_slice().filter(|bytes| bytes.len() < LARGE_MESSAGE) {
            return self.send_with(|shared| shared.send_on_stream(message, &[bytes.into()]));
        }
        let parts = body.to_body().to_parts();
        if body.len() < LARGE_MESSAGE {
            let parts: Vec<_> = parts.iter().map(Part::bytes).collect();
            return self.send_with(|shared| shared.send_on_stream(message, &parts));
        }
        let spans = self.staging.stage(&parts.iter().map(|part| self.choose_copy(part)).collect::<Vec<_>>())?;
        self.send_with(|shared| {
            shared.update(|connection| Streams(connection).queue_large(message, body.len(), spans))
        })?;
        Ok(false)
    }

    /// Pinning a `Bytes` for one send would cost more than copying it.
    fn choose_copy<'a>(&self, part: &'a Part) -> memory::Part<'a> {
        match part {
            Part::Span(span) if span.len() >= LEAST_UNCOPIED || span.is_library_owned() => {
                memory::Part::Uncopied(span.clone())
            }
            Part::Bytes(bytes) if bytes.len() >= LEAST_UNCOPIED && !self.pins_memory => {
                memory::Part::Uncopied(Span::of_bytes(bytes))
            }
            _ => memory::Part::Copied(part.bytes()),
        }
    }

    #[inline]
    fn first_refused(&self) -> Option<Ticket> {
        Some(self.first_refused.load(SeqCst)).filter(|ticket| *ticket != Ticket::MAX)
    }
}

impl Link for ConnectionLink {
    fn try_pack(&self, head: Head, body: &[u8]) -> bool {
        if self.first_refused().is_some() {
            return false;
        }
        let (shared, sends_now) = (self.connection.shared(), self.splitter.note_answer());
        match shared.send_quickly(body, head.tag(), || true) {
            Quickly::Refused => return false,
            Quickly::Packed if sends_now => self.send_with(SharedConnection::send_packed),
            Quickly::Packed => {}
            Quickly::Sent => self.wake_follower(),
        }
        true
    }

    fn send(&self, head: Head, ticket: Ticket, body: BodyRef<'_>) -> bool {
        let message = StreamMessage { stream: stream_of(head.channel), tag: head.tag(), ticket };
        self.first_refused().is_none()
            && self.try_send(message, body).unwrap_or_else(|error| {
                self.first_refused.store(ticket, SeqCst);
                // A failed send ends the connection, or a frame would be missing. If the peer has closed, it is ending already.
                if error.kind() != ErrorKind::Closed {
                    self.connection.fail(error);
                }
                false
            })
    }

    fn first_unsent(&self, channel: u32) -> Option<Ticket> {
        Streams(&mut self.connection.shared().lock()).first_unsent(stream_of(channel)).or(self.first_refused())
    }

    fn withdraw(&self, channel: u32) -> Option<Ticket> {
        let first = self.send_with(|shared| shared.update(|connection| Streams(connection).cancel(stream_of(channel))));
        first.or(self.first_refused())
    }

    fn check_ended(&self) {
        self.connection.shared().is_live_after_polling();
    }

    fn is_in_outage(&self) -> bool {
        self.is_in_outage.load(SeqCst)
    }

    fn shares_memory(&self) -> bool {
        self.shares_memory
    }

    fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, SeqCst);
        self.wake_follower();
    }

    fn close(&self) {
        self.is_closing.store(true, SeqCst);
        self.wake_follower();
    }
}
