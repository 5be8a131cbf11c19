//! Admits records and the messages of stream 0 to the peer's window, and sends them in order.
//!
//! Whatever is admitted can be delivered without the peer's reader, so a flush or a close never waits on it.

use std::collections::VecDeque;

use super::fragments::{FrameLimits, OutgoingFrame, OutgoingMessage, PARTS, Payload};
use super::record::{RecordTotals, admits, fragmented_charge};
use super::require;
use super::wire::{Frame, Keys, ON_STREAM, payload_in};
use crate::Result;
use crate::table::pop_front_if;

/// From this size on, the round trip that lets the receiver choose a message's place is worth it.
pub const LARGE_MESSAGE: usize = 128 << 10;
pub(super) const MAX_OPEN_MESSAGES: usize = 32;

#[derive(Debug)]
enum Queued<P> {
    Records(P),
    /// The next fragmented message that has not been opened.
    MessageStart,
    End,
}

#[derive(Debug)]
pub struct Outbound<P> {
    window: u64,
    pub(super) limits: FrameLimits,
    pub charged: u64,
    pub consumed: u64,
    pub messages: u64,
    pub bytes: u64,
    pub acknowledged: u64,
    queue: VecDeque<Queued<P>>,
    /// How many entries have left the queue.
    pub(super) dequeued: u64,
    /// The first `open` have been opened.
    fragmented: VecDeque<OutgoingMessage<P>>,
    open: usize,
    next_number: u32,
    pub ended: bool,
}

impl<P: Payload> Outbound<P> {
    pub fn new(window: u64, max_payload: usize, max_write: usize) -> Self {
        Self {
            window,
            limits: FrameLimits { max_payload, max_write, max_parts: PARTS },
            charged: 0,
            consumed: 0,
            messages: 0,
            bytes: 0,
            acknowledged: 0,
            queue: VecDeque::new(),
            dequeued: 0,
            fragmented: VecDeque::new(),
            open: 0,
            next_number: 0,
            ended: false,
        }
    }

    /// Call this for each rail, with the most bytes and buffers that its link takes in a page. It holds for the pages that
    /// are cut from now on.
    pub fn limit_pages(&mut self, bytes: usize, buffers: usize) {
        self.limits.max_payload = self.limits.max_payload.min(payload_in(bytes));
        self.limits.max_parts = self.limits.max_parts.min(buffers.saturating_sub(1));
    }

    /// The most bytes of records in one page.
    pub fn max_payload(&self) -> usize {
        self.limits.max_payload
    }

    pub fn window(&self) -> u64 {
        self.window
    }

    #[inline]
    pub fn room(&self) -> u64 {
        self.window.saturating_sub(self.charged - self.consumed)
    }

    pub fn admits(&self, charge: u64) -> bool {
        admits(self.window, self.charged - self.consumed, charge)
    }

    /// The records must fit a page and the window.
    pub fn push_records(&mut self, records: P, totals: RecordTotals) {
        self.count_records(records.size(), totals);
        self.queue.push_back(Queued::Records(records));
    }

    #[inline]
    pub fn count_records(&mut self, len: usize, totals: RecordTotals) {
        self.charged += len as u64;
        self.messages += totals.messages;
        self.bytes += totals.bytes;
    }

    /// Begins a message that the window admits. Its bytes follow through [`Self::supply`].
    pub fn begin(&mut self, len: usize, tag: u64, offered: bool) {
        self.charged += fragmented_charge(len);
        self.messages += 1;
        self.bytes += len as u64;
        let mut message = OutgoingMessage::new(len, tag, offered);
        message.number = self.next_number;
        self.next_number = (self.next_number + 1) % ON_STREAM;
        self.fragmented.push_back(message);
        self.queue.push_back(Queued::MessageStart);
    }

    /// The bytes that the last message begun still lacks.
    pub fn unsupplied(&self) -> usize {
        self.fragmented.back().map_or(0, OutgoingMessage::unsupplied)
    }

    pub fn supply(&mut self, part: P) {
        if let Some(message) = self.fragmented.back_mut() {
            message.supply(part);
        }
    }

    /// What `dequeued` will be when everything that is queued now has left.
    pub(super) fn enqueued(&self) -> u64 {
        self.dequeued + self.queue.len() as u64
    }

    pub(super) fn has_open_message(&self) -> bool {
        self.open > 0
    }

    pub fn end(&mut self) {
        if !self.ended {
            self.ended = true;
            self.queue.push_back(Queued::End);
        }
    }

    /// Whether any records, or the first frame of any message, have yet to be sent.
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn is_drained(&self) -> bool {
        self.queue.is_empty() && self.fragmented.is_empty()
    }

    pub(super) fn drop_payloads(&mut self) {
        self.queue.clear();
        self.fragmented.clear();
        self.open = 0;
    }

    pub fn handle_ack(&mut self, messages: u64, consumed: u64) -> Result<()> {
        require(messages <= self.messages, "it acknowledged messages that were never sent")?;
        require(consumed <= self.charged, "it gave back more of the window than was taken")?;
        self.acknowledged = self.acknowledged.max(messages);
        self.consumed = self.consumed.max(consumed);
        Ok(())
    }

    pub fn handle_grant(&mut self, number: u32, keys: Option<Box<Keys>>) -> Result<()> {
        let message = self.fragmented.iter_mut().find(|message| message.number == number);
        require(message.is_some_and(|message| message.handle_grant(keys)), "it answered an offer that was not made")
    }

    /// Offers go ahead of earlier messages' bytes, so that their answers are back in time.
    pub fn next_frame(&mut self) -> Option<OutgoingFrame<P>> {
        let is_start_next = matches!(self.queue.front(), Some(Queued::MessageStart));
        if is_start_next && self.fragmented[self.open].is_to_be_offered() {
            self.next_queued().or_else(|| self.next_continuation())
        } else {
            self.next_continuation().or_else(|| self.next_queued())
        }
    }

    fn next_queued(&mut self) -> Option<OutgoingFrame<P>> {
        let may_open = self.open < MAX_OPEN_MESSAGES;
        let next = pop_front_if(&mut self.queue, |next| may_open || !matches!(next, Queued::MessageStart))?;
        self.dequeued += 1;
        Some(match next {
            Queued::Records(records) => {
                OutgoingFrame { parts: [records].into_iter().collect(), ..Frame::Records.into() }
            }
            Queued::End => Frame::End.into(),
            Queued::MessageStart => {
                let frame = self.fragmented[self.open].open(0, self.limits);
                self.open += 1;
                self.forget_if_sent(self.open - 1);
                frame
            }
        })
    }

    fn next_continuation(&mut self) -> Option<OutgoingFrame<P>> {
        let position = self.fragmented.iter().take(self.open).position(OutgoingMessage::is_ready)?;
        let frame = self.fragmented[position].cut(self.limits);
        self.forget_if_sent(position);
        Some(frame)
    }

    fn forget_if_sent(&mut self, position: usize) {
        if self.fragmented[position].unsent() == 0 {
            self.fragmented.remove(position);
            self.open -= 1;
        }
    }
}
