//! Admits messages to the peer's window, and cuts them into frames.
//!
//! Whatever is admitted can be delivered without the peer's reader, so a flush or a close never waits on it.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::record::{RecordTotals, admits, fragmented_charge};
use super::wire::{Frame, Keys, payload_in};
use super::{require, violation};
use crate::Result;

/// From this size on, the round trip that lets the receiver choose a message's place is worth it.
pub const LARGE_MESSAGE: usize = 128 << 10;
pub(super) const MAX_OPEN_MESSAGES: usize = 32;
/// A page is gathered from its head and at most this many parts.
pub const PARTS: usize = 3;

/// Bytes that the protocol cuts up but never reads.
pub trait Payload: Clone {
    fn size(&self) -> usize;
    /// Takes off the first `len` bytes, or all if there are fewer.
    fn take_front(&mut self, len: usize) -> Self;
}

/// Bytes to write into the peer's memory before the page that tells of them.
#[derive(Clone, Debug)]
pub struct Write<P> {
    pub keys: Box<Keys>,
    pub offset: u64,
    pub data: P,
}

/// A frame and what goes with it.
#[derive(Clone, Debug)]
pub struct OutgoingFrame<P> {
    pub frame: Frame,
    pub parts: ArrayVec<P, PARTS>,
    pub write: Option<Write<P>>,
}

impl<P: Payload> OutgoingFrame<P> {
    pub fn payload_size(&self) -> usize {
        self.parts.iter().chain(self.write.as_ref().map(|write| &write.data)).map(P::size).sum()
    }
}

impl<P> From<Frame> for OutgoingFrame<P> {
    fn from(frame: Frame) -> Self {
        Self { frame, parts: ArrayVec::new(), write: None }
    }
}

#[derive(Debug)]
enum Queued<P> {
    Records(P),
    /// The next fragmented message that has not been opened.
    MessageStart {
        offered: bool,
    },
    End,
}

#[derive(Debug)]
enum State {
    Unopened,
    Offered,
    Paged,
    Placed(Box<Keys>),
}

/// A message that is not a record: it travels in frames of its own.
#[derive(Debug)]
struct OutgoingMessage<P> {
    number: u32,
    tag: u64,
    len: usize,
    supplied: usize,
    sent: usize,
    parts: VecDeque<P>,
    state: State,
}

#[derive(Debug)]
pub struct Outbound<P> {
    window: u64,
    /// The most payload in a page, and in a write.
    max_payload: usize,
    max_write: usize,
    /// The most parts in a page, which every rail can gather.
    max_parts: usize,
    pub charged: u64,
    pub consumed: u64,
    pub messages: u64,
    pub bytes: u64,
    pub acknowledged: u64,
    queue: VecDeque<Queued<P>>,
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
            max_payload,
            max_write,
            max_parts: PARTS,
            charged: 0,
            consumed: 0,
            messages: 0,
            bytes: 0,
            acknowledged: 0,
            queue: VecDeque::new(),
            fragmented: VecDeque::new(),
            open: 0,
            next_number: 0,
            ended: false,
        }
    }

    /// Call this for each rail, with the most bytes and buffers that its link takes in a page. It holds for the pages that
    /// are cut from now on.
    pub fn limit_pages(&mut self, bytes: usize, buffers: usize) {
        self.max_payload = self.max_payload.min(payload_in(bytes));
        self.max_parts = self.max_parts.min(buffers.saturating_sub(1));
    }

    /// The most bytes of records in one page.
    pub fn max_payload(&self) -> usize {
        self.max_payload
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
        self.charged += records.size() as u64;
        self.messages += totals.messages;
        self.bytes += totals.bytes;
        self.queue.push_back(Queued::Records(records));
    }

    /// Begins a message that the window admits. Its bytes follow through [`Self::supply`].
    pub fn begin(&mut self, len: usize, tag: u64, offered: bool) {
        self.charged += fragmented_charge(len);
        self.messages += 1;
        self.bytes += len as u64;
        let number = self.next_number;
        self.next_number = number.wrapping_add(1);
        self.fragmented.push_back(OutgoingMessage {
            number,
            tag,
            len,
            supplied: 0,
            sent: 0,
            parts: VecDeque::new(),
            state: State::Unopened,
        });
        self.queue.push_back(Queued::MessageStart { offered: offered && len > 0 });
    }

    /// The bytes that the last message begun still lacks.
    pub fn unsupplied(&self) -> usize {
        self.fragmented.back().map_or(0, |message| message.len - message.supplied)
    }

    pub fn supply(&mut self, mut part: P) {
        if let Some(message) =
            self.fragmented.back_mut().filter(|message| part.size() > 0 && message.supplied < message.len)
        {
            let part = part.take_front(message.len - message.supplied);
            message.supplied += part.size();
            message.parts.push_back(part);
        }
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
        let is_waiting =
            |message: &&mut OutgoingMessage<P>| message.number == number && matches!(message.state, State::Offered);
        let message = self.fragmented.iter_mut().take(self.open).find(is_waiting);
        let message = message.ok_or_else(|| violation("it answered an offer that was not made"))?;
        message.state = keys.map_or(State::Paged, State::Placed);
        Ok(())
    }

    /// Offers go ahead of earlier messages' bytes, so that their answers are back in time.
    pub fn next_frame(&mut self) -> Option<OutgoingFrame<P>> {
        if matches!(self.queue.front(), Some(Queued::MessageStart { offered: true })) {
            self.next_queued().or_else(|| self.next_continuation())
        } else {
            self.next_continuation().or_else(|| self.next_queued())
        }
    }

    fn next_queued(&mut self) -> Option<OutgoingFrame<P>> {
        if matches!(self.queue.front()?, Queued::MessageStart { .. }) && self.open == MAX_OPEN_MESSAGES {
            return None;
        }
        Some(match self.queue.pop_front()? {
            Queued::Records(records) => {
                OutgoingFrame { parts: [records].into_iter().collect(), ..Frame::Records.into() }
            }
            Queued::End => Frame::End.into(),
            Queued::MessageStart { offered } => {
                let message = self.fragmented.get_mut(self.open)?;
                let (len, tag) = (message.len as u32, message.tag);
                message.state = if offered { State::Offered } else { State::Paged };
                self.open += 1;
                if offered {
                    Frame::Offer { len, tag }.into()
                } else {
                    self.cut(self.open - 1, Some(Frame::First { len, tag }))?
                }
            }
        })
    }

    fn next_continuation(&mut self) -> Option<OutgoingFrame<P>> {
        let is_ready = |message: &OutgoingMessage<P>| {
            matches!(message.state, State::Paged | State::Placed(_)) && !message.parts.is_empty()
        };
        self.cut(self.fragmented.iter().take(self.open).position(is_ready)?, None)
    }

    fn cut(&mut self, position: usize, first_frame: Option<Frame>) -> Option<OutgoingFrame<P>> {
        let OutgoingMessage { number, len, sent, parts, state, .. } = self.fragmented.get_mut(position)?;
        let mut take = |most: usize| {
            let part = parts.front_mut().filter(|_| most > 0)?.take_front(most);
            if parts.front()?.size() == 0 {
                parts.pop_front();
            }
            Some(part)
        };
        let mut outgoing = OutgoingFrame::from(first_frame.unwrap_or(Frame::More { number: *number }));
        let mut taken = 0;
        if let State::Placed(keys) = state {
            let data = take(self.max_write)?;
            taken = data.size();
            outgoing.frame = Frame::Placed { number: *number, len: taken as u32 };
            outgoing.write = Some(Write { keys: keys.clone(), offset: *sent as u64, data });
        } else {
            while outgoing.parts.len() < self.max_parts
                && let Some(part) = take(self.max_payload - taken)
            {
                taken += part.size();
                outgoing.parts.push(part);
            }
        }
        *sent += taken;
        if sent == len {
            self.fragmented.remove(position);
            self.open -= 1;
        }
        Some(outgoing)
    }
}
