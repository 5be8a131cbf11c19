//! What a session does for its streams other than stream 0.

use super::Session;
use crate::protocol::record::{RecordTotals, fragmented_charge};
use crate::protocol::{Payload, StreamId, Ticket};

impl<P: Payload> Session<P> {
    /// Withdraws what has not wholly left on a stream. Returns the oldest such message.
    pub fn cancel_stream(&mut self, stream: StreamId) -> Option<Ticket> {
        let first = self.streams.first_unsent(stream)?;
        self.control.extend(self.streams.cancel(stream));
        Some(first)
    }

    /// Call this before the END. Returns whether a message will never arrive.
    pub fn stop_streams(&mut self) -> bool {
        self.streams.stop().map(|abandons| self.control.extend(abandons)).is_some()
    }

    /// The reader has taken a stream's message. Returns whether the peer is to be told now.
    pub fn free_stream_credit(&mut self, stream: StreamId, len: usize) -> bool {
        let credit = self.inbound.stream_credit.free(stream, fragmented_charge(len));
        credit.map(|credit| self.control.push_back(credit)).is_some()
    }

    /// Takes the next page of the records that wait on streams, of up to `most` bytes, if the window has room. The caller must
    /// push it to `outbound` next.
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
