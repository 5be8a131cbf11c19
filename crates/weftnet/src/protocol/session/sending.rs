//! What a session takes to send: the messages of stream 0, and the requests and answers of served memory.

use std::time::Instant;

use super::Session;
use crate::Result;
use crate::protocol::record::RecordTotals;
use crate::protocol::wire::{HEADER, ListedRange};
use crate::protocol::{ExposureId, Frame, Payload, RailId};

/// What has been sent on stream 0, and what the peer has said of it.
#[derive(Clone, Copy, Debug)]
pub struct SentCounts {
    pub messages: u64,
    pub bytes: u64,
    pub acknowledged: u64,
    /// The bytes of the window that the messages have taken, and that the peer's reader has given back.
    pub charged: u64,
    pub consumed: u64,
}

impl<P: Payload> Session<P> {
    #[inline]
    pub fn sent(&self) -> SentCounts {
        let outbound = &self.outbound;
        let (messages, bytes, acknowledged) = (outbound.messages, outbound.bytes, outbound.acknowledged);
        SentCounts { messages, bytes, acknowledged, charged: outbound.charged, consumed: outbound.consumed }
    }

    /// The most bytes of records in one page.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.outbound.max_payload()
    }

    /// The bytes of the peer's window that are free.
    #[inline]
    pub fn free_window(&self) -> u64 {
        self.outbound.room()
    }

    /// Whether the peer's window lets in a message with this charge.
    pub fn admits(&self, charge: u64) -> bool {
        self.outbound.admits(charge)
    }

    /// Queues a page of records, which must fit a page and the window.
    pub fn push_records(&mut self, records: P, totals: RecordTotals) {
        self.outbound.push_records(records, totals);
    }

    /// Gives the header for a page of `len` bytes of records, if that page can leave now and need not be kept for sending again.
    /// The page then counts as sent, and the caller must put it on the session's only rail.
    #[inline]
    pub fn transmit_records(&mut self, len: usize, totals: RecordTotals, now: Instant) -> Option<[u8; HEADER]> {
        let is_next = self.ending.is_none() && !self.outbound.ended && !self.has_new_frames();
        if !is_next || len > self.max_payload() || len as u64 > self.free_window() {
            return None;
        }
        let header = self.rails.transmit_unkept_records(self.header(), len, now)?;
        self.outbound.count_records(len, totals);
        self.note_transmitted(header, now);
        Some(header.to_bytes())
    }

    /// Begins a message that the window admits. Its bytes follow through [`Self::supply`].
    pub fn begin_message(&mut self, len: usize, tag: u64, is_offered: bool) {
        self.outbound.begin(len, tag, is_offered);
    }

    pub fn supply(&mut self, part: P) {
        self.outbound.supply(part);
    }

    /// Whether the last message that was begun still lacks bytes.
    pub fn awaits_supply(&self) -> bool {
        self.outbound.unsupplied() > 0
    }

    /// Whether any records, or the first frame of any message, have yet to be sent on stream 0.
    #[inline]
    pub fn has_queued(&self) -> bool {
        self.outbound.has_queued()
    }

    /// Whether any byte of a message, on any stream, has yet to be sent.
    #[inline]
    pub fn has_unsent_messages(&self) -> bool {
        !self.outbound.is_drained() || !self.streams.is_idle()
    }

    /// Queues the END. Returns whether a message of a stream will never arrive.
    pub fn end(&mut self) -> bool {
        let abandons = self.streams.stop();
        let has_lost_message = abandons.is_some();
        self.control.extend(abandons.into_iter().flatten());
        self.outbound.end();
        has_lost_message
    }

    #[inline]
    pub fn has_queued_end(&self) -> bool {
        self.outbound.ended
    }

    /// While this is set, no large page of a stream or of served memory is cut. A page that has been cut cannot be overtaken.
    #[inline]
    pub fn hold_back_large_pages(&mut self, is_held_back: bool) {
        self.is_held_back = is_held_back;
    }

    /// Sends a frame behind whatever has been posted on one rail.
    pub fn send_on_rail(&mut self, rail: RailId, frame: Frame) {
        self.rails.send_on(rail, frame);
    }
}

/// Served memory.
impl<P: Payload> Session<P> {
    #[inline]
    pub fn is_serving(&self) -> bool {
        !self.served.is_empty()
    }

    pub fn request_read(&mut self, exposure: ExposureId, ranges: impl Iterator<Item = ListedRange>) {
        self.served.request_read(exposure, ranges);
    }

    pub fn request_write(
        &mut self,
        exposure: ExposureId,
        ranges: impl Iterator<Item = ListedRange>,
        parts: impl Iterator<Item = P>,
    ) {
        self.served.request_write(exposure, ranges, parts);
    }

    pub fn answer_read(&mut self, part: P) -> Result<()> {
        self.served.answer_read(part)
    }

    pub fn answer_write(&mut self, len: usize) {
        self.served.answer_write(len);
    }

    /// Replaces every part of a served write that the session still holds, and sends those writes before anything else.
    pub fn detach_served_writes(&mut self, copy: impl Fn(&P) -> P) {
        let kept = self.rails.kept_frames().filter(|kept| matches!(kept.frame, Frame::Write { .. }));
        kept.flat_map(|kept| &mut kept.parts).chain(self.served.write_parts()).for_each(|part| *part = copy(part));
        self.served.send_writes_first();
    }
}
