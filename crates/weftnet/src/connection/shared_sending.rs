//! The sends that a connection's user makes. These calls are for the thread that writes the open page, or that is first in order.

use std::sync::atomic::Ordering::Relaxed;

use super::send::{Interrupted, Outgoing, Overflow, Packed, Polled, Room, SendOutcome};
use super::shared::{FollowUp, SharedConnection};
use super::state::Connection;
use super::streams::{StreamMessage, Streams};
use crate::Result;
use crate::memory::{Part, SpanMut, Target, VolatileSlice};
use crate::progress::{PagePolicy, Urgency};
use crate::protocol::record::Record;

/// A burst of small messages that have to wait is sent by a poll after so many of them, unless another poll comes first.
const QUEUED_BETWEEN_POLLS: u64 = 256;

/// What [`SharedConnection::send_quickly`] has done with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quickly {
    /// Nothing. The message needs [`SharedConnection::send`].
    Refused,
    /// The message leaves at the next poll.
    Packed,
    Sent,
}

impl Quickly {
    #[inline]
    pub fn is_taken(self) -> bool {
        self != Self::Refused
    }
}

impl SharedConnection {
    /// Sends a small message by the quickest way: into the open page during a burst, and otherwise straight to the link.
    /// `is_next` says that no [`Self::send`] is under way.
    ///
    /// Inlined into a future, this would keep its pointers in memory, and load them again after each store.
    #[inline(never)]
    pub fn send_quickly(&self, data: &[u8], tag: u64, is_next: impl Fn() -> bool) -> Quickly {
        let Some(writer) = &self.writer else { return Quickly::Refused };
        if !writer.is_corked() && self.send_alone(data, tag, &is_next) {
            return Quickly::Sent;
        }
        // Asked under the page's lock, so a full send that has taken that lock once has the page to itself.
        let packed = {
            let page = writer.lock();
            writer.pack(page.as_ref(), (data, tag), is_next(), || self.join_burst())
        };
        self.finish_packing(packed)
    }

    /// As [`Self::send_quickly`], for a sole writer, which takes no lock during a burst. `page` is from [`Self::open_page`].
    #[inline(never)]
    pub fn send_quickly_as_sole_writer(&self, page: Option<&Target>, data: &[u8], tag: u64) -> Quickly {
        let Some(writer) = &self.writer else { return Quickly::Refused };
        if !writer.is_corked() && self.send_alone(data, tag, || true) {
            return Quickly::Sent;
        }
        self.finish_packing(writer.pack(page, (data, tag), true, || self.join_burst()))
    }

    /// For a sole writer. The result is good until the writer's next [`Self::send`].
    pub fn open_page(&self) -> Option<Target> {
        self.writer.as_ref()?.lock().clone()
    }

    /// Packs as many as can leave with what is corked already, and returns how many.
    pub fn pack_corked(&self, messages: &[&[u8]], tag: u64, is_next: impl Fn() -> bool) -> usize {
        self.writer.as_ref().map_or(0, |writer| writer.pack_corked(messages, tag, is_next))
    }

    #[cold]
    fn join_burst(&self) -> u64 {
        let poller = self.poller();
        poller.bursts.join(poller.platform.now())
    }

    #[inline]
    fn finish_packing(&self, packed: Packed) -> Quickly {
        match packed {
            Packed::No => Quickly::Refused,
            Packed::Corked => Quickly::Packed,
            Packed::Uncorked => {
                self.send_packed();
                Quickly::Sent
            }
        }
    }

    #[inline(never)]
    fn send_alone(&self, data: &[u8], tag: u64, is_next: impl Fn() -> bool) -> bool {
        let fits = Record { len: data.len(), tag }.size() <= self.longest_alone.load(Relaxed);
        let Some(writer) = self.writer.as_ref().filter(|writer| fits && writer.accepts(data.len(), tag)) else {
            return false;
        };
        let (is_sent, FollowUp { urgency, now }) = self.call_without_follow_up(|connection| {
            let _no_packing = writer.lock();
            is_next() && connection.send_alone(data, tag)
        });
        // This follows up even if the message has not left. The message is packed next, and on a corked page that makes no call.
        self.poller().follow_up(urgency, now);
        is_sent
    }

    /// Sends what the open page holds. Unless messages have been coming one at a time, it then corks the page.
    pub fn send_packed(&self) {
        self.call(Connection::send_packed);
    }

    /// As [`Self::send_packed`], for a host that has slept since its last send. Returns whether the host must poll soon.
    pub fn send_packed_after_sleep(&self) -> bool {
        let ((), FollowUp { urgency, now }) = self.call_without_follow_up(Connection::send_packed);
        self.poller().follow_up_after_sleep(urgency, now)
    }

    /// For a writer that knows of a burst before its first message. A poll must follow.
    pub fn cork(&self) {
        self.call(Connection::cork);
    }

    /// Calls `attempt` until that no longer asks for a poll. `finish` runs under the same lock as the last attempt.
    fn poll_while_asked<T>(
        &self,
        mut attempt: impl FnMut(&mut Connection, &mut Polled) -> Result<T, Interrupted>,
        finish: impl Fn(&mut Connection, &T),
    ) -> (Result<T>, FollowUp) {
        let (mut polled, mut urgency) = (Polled::NotYet, Urgency::Idle);
        loop {
            let (outcome, mut follow_up) = self.call_without_follow_up(|connection| {
                attempt(connection, &mut polled)
                    .inspect(|done| finish(connection, done))
                    .inspect_err(|_| connection.advance())
            });
            urgency = urgency.max(follow_up.urgency);
            follow_up.urgency = urgency;
            match outcome {
                Ok(done) => return (Ok(done), follow_up),
                Err(Interrupted::Failed(error)) => return (Err(error), follow_up),
                Err(Interrupted::NeedsPoll) => {}
            }
            let is_first = polled == Polled::NotYet;
            self.poller().poll_within_call(if is_first { PagePolicy::KeepFilling } else { PagePolicy::Release });
            polled = if is_first { Polled::Once } else { Polled::Enough };
        }
    }

    fn call_with_polls<T>(
        &self,
        attempt: impl FnMut(&mut Connection, &mut Polled) -> Result<T, Interrupted>,
    ) -> Result<T> {
        let (outcome, FollowUp { urgency, now }) = self.poll_while_asked(attempt, |connection, _| connection.advance());
        self.poller().follow_up(urgency, now);
        outcome
    }

    /// Copies a message, with no lock held meanwhile. Returns how many of its bytes have been taken, or `None` if it could not begin.
    /// Unless that is all of them, a `writable` notice will follow.
    pub fn send(&self, mut message: Outgoing<'_>) -> Result<Option<usize>> {
        while let Some(room) = self.advance_send(&mut message)? {
            message.copy_into(room);
        }
        Ok(message.taken)
    }

    /// One step of [`Self::send`]. No other send on the connection may come between the steps.
    pub fn advance_send(&self, message: &mut Outgoing<'_>) -> Result<Option<Room>> {
        let finish = |connection: &mut Connection, outcome: &SendOutcome| match outcome {
            SendOutcome::NeedsCopy(_) => {}
            // Advancing the connection would send the page, which is to go on filling.
            SendOutcome::Packed if connection.is_corked() => {}
            SendOutcome::Packed => connection.send_packed(),
            SendOutcome::Queued | SendOutcome::Blocked(_) => connection.advance(),
        };
        let (outcome, FollowUp { urgency, now }) =
            self.poll_while_asked(|connection, polled| connection.send(message, polled), finish);
        if let Ok(SendOutcome::NeedsCopy(room)) = outcome {
            // The next step follows up.
            self.poller().note_urgency(urgency, now);
            return Ok(Some(room));
        }
        self.poller().follow_up(urgency, now);
        outcome.map(|_| None)
    }

    /// Returns what `zero_copy_completed` will be when the send is done with its parts, or `None` if there is no room: then a
    /// `writable` notice will follow.
    pub fn send_zero_copy(&self, mut parts: Vec<Part<'_>>, tag: u64) -> Result<Option<u64>> {
        self.call_with_polls(|connection, polled| {
            let number = connection.send_zero_copy(&parts, tag, *polled)?;
            // The send cannot complete while these hold its memory.
            parts.clear();
            Ok(number)
        })
    }

    /// Returns whether a message of up to `len` bytes would be taken now, if it may be staged. That holds until something
    /// else is sent. If not, a `writable` notice will follow.
    pub fn has_room_to_send(&self, len: usize) -> Result<bool> {
        self.call_with_polls(|connection, polled| connection.has_room_to_send(len, *polled))
    }

    /// Lends a send buffer to fill, for a zero-copy send. With none free, a `writable` notice will follow.
    pub fn acquire_buffer(&self) -> Result<Option<SpanMut>> {
        self.call_with_polls(|connection, polled| connection.acquire_buffer(*polled))
    }

    /// Copies a small message of a stream, and returns whether it has left. If not, it waits on its stream, and a poll must follow.
    pub fn send_on_stream(&self, message: StreamMessage, parts: &[VolatileSlice<'_>]) -> Result<bool> {
        let is_clear = Streams(&mut self.lock()).is_clear(message.stream);
        if is_clear && self.send(Outgoing::new(parts, message.tag, Overflow::StageAll, None))?.is_some() {
            return Ok(true);
        }
        self.call(|connection| {
            (connection.is_behind, connection.urgency) = (true, Urgency::AwaitsPoll);
            Streams(connection).queue_small(message, parts)
        })?;
        if message.ticket.is_multiple_of(QUEUED_BETWEEN_POLLS) {
            self.poller().poll_within_call(PagePolicy::KeepFilling);
            self.update(|_| ());
        }
        Ok(false)
    }
}
