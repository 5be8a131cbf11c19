//! What a session does for its streams other than stream 0.

use super::Session;
use crate::protocol::fragments::OutgoingFrame;
use crate::protocol::outbound::Outbound;
use crate::protocol::record::{RecordTotals, fragmented_charge};
use crate::protocol::served::ServedQueue;
use crate::protocol::streams::Streams;
use crate::protocol::{Content, Payload, StreamId, Ticket};

impl<P: Payload> Session<P> {
    /// Withdraws what has not wholly left on a stream. Returns the oldest such message.
    pub fn cancel_stream(&mut self, stream: StreamId) -> Option<Ticket> {
        let first = self.streams.first_unsent(stream)?;
        self.control.extend(self.streams.cancel(stream));
        Some(first)
    }

    /// Queues a message on a stream. Everything that was queued on stream 0 before it arrives first.
    pub fn push_to_stream(&mut self, stream: StreamId, ticket: Ticket, content: Content<P>) {
        self.streams.push(stream, ticket, content, &self.outbound);
    }

    /// The oldest message of a stream that has not wholly left.
    pub fn first_unsent(&self, stream: StreamId) -> Option<Ticket> {
        self.streams.first_unsent(stream)
    }

    /// Whether small messages wait on streams for room in the window.
    #[inline]
    pub fn has_waiting_records(&self) -> bool {
        self.streams.has_waiting_records()
    }

    /// The messages that wait for more of their bytes.
    pub fn starved(&self) -> impl Iterator<Item = Ticket> {
        self.streams.starved()
    }

    /// Whether a message has run out of bytes since the last call.
    #[inline]
    pub fn take_starvation(&mut self) -> bool {
        std::mem::take(&mut self.streams.has_starved)
    }

    pub fn supply_stream(&mut self, ticket: Ticket, part: P) {
        self.streams.supply(ticket, part);
    }

    #[inline]
    pub fn has_finished_tickets(&self) -> bool {
        !self.streams.finished.is_empty()
    }

    /// The messages that have left or been cancelled since the last call.
    pub fn take_finished_tickets(&mut self) -> impl Iterator<Item = Ticket> {
        self.streams.finished.drain(..)
    }

    /// The reader has taken a stream's message. Returns whether the peer is to be told now.
    pub fn free_stream_credit(&mut self, stream: StreamId, len: usize) -> bool {
        let credit = self.inbound.stream_credit.free(stream, fragmented_charge(len));
        credit.map(|credit| self.control.push_back(credit)).is_some()
    }

    /// Takes the next page of the records that wait on streams, of up to `most` bytes, if the window has room. The caller must
    /// give that page to [`Self::push_records`] next.
    pub fn take_waiting_records(&mut self, most: usize) -> Option<(Vec<u8>, RecordTotals)> {
        let first = self.streams.next_record_size()?;
        if !self.outbound.admits(first as u64) {
            self.set_blocked(first as u64);
            return None;
        }
        let room = most.min(self.outbound.max_payload()).min(self.outbound.room() as usize);
        Some(self.streams.take_records(room.max(first), &self.outbound))
    }
}

/// Stream 0, served memory and the other streams take turns, a page each.
pub(super) fn next_in_turn<P: Payload>(
    turn: &mut usize,
    outbound: &mut Outbound<P>,
    streams: &mut Streams<P>,
    served: &mut ServedQueue<P>,
    is_held_back: bool,
) -> Option<OutgoingFrame<P>> {
    if served.must_go_first() {
        return served.next_frame(outbound.max_payload(), is_held_back);
    }
    (0..3).find_map(|_| {
        *turn = (*turn + 1) % 3;
        match *turn {
            0 => outbound.next_frame(),
            1 => served.next_frame(outbound.max_payload(), is_held_back),
            // A message of stream 0 may stand for an earlier one of any stream.
            _ if streams.is_idle() || is_held_back || outbound.has_open_message() => None,
            _ => streams.next_frame(outbound),
        }
    })
}
