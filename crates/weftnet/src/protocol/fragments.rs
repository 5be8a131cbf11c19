//! Cuts a message that is not a record into frames, whichever stream it is on.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::wire::{Frame, Keys, StreamId};
use crate::table::pop_front_if;

/// A page of a message is gathered from its head and at most this many parts.
pub const PARTS: usize = 3;

/// What follows a page's head. Only a page of served memory has more than [`PARTS`].
pub type Parts<P> = SmallVec<[P; PARTS]>;

/// Bytes that the protocol cuts up but never reads.
pub trait Payload: Clone {
    /// For bytes that the protocol has written itself.
    fn of(bytes: Vec<u8>) -> Self;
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
    pub parts: Parts<P>,
    pub write: Option<Write<P>>,
}

impl<P: Payload> OutgoingFrame<P> {
    pub fn payload_size(&self) -> usize {
        self.parts.iter().chain(self.write.as_ref().map(|write| &write.data)).map(P::size).sum()
    }
}

impl<P> From<Frame> for OutgoingFrame<P> {
    fn from(frame: Frame) -> Self {
        Self { frame, parts: Parts::new(), write: None }
    }
}

/// What every rail takes in one frame.
#[derive(Clone, Copy, Debug)]
pub struct FrameLimits {
    pub max_payload: usize,
    pub max_write: usize,
    pub max_parts: usize,
}

#[derive(Debug)]
enum State {
    Unopened { is_offered: bool },
    Offered,
    Paged,
    Placed(Box<Keys>),
}

#[derive(Debug)]
pub struct OutgoingMessage<P> {
    pub number: u32,
    pub len: usize,
    tag: u64,
    supplied: usize,
    sent: usize,
    parts: VecDeque<P>,
    state: State,
}

impl<P: Payload> OutgoingMessage<P> {
    /// Its bytes follow through [`Self::supply`].
    pub fn new(len: usize, tag: u64, is_offered: bool) -> Self {
        let state = State::Unopened { is_offered: is_offered && len > 0 };
        Self { number: 0, len, tag, supplied: 0, sent: 0, parts: VecDeque::new(), state }
    }

    pub fn supply(&mut self, mut part: P) {
        if part.size() > 0 && self.unsupplied() > 0 {
            let part = part.take_front(self.unsupplied());
            self.supplied += part.size();
            self.parts.push_back(part);
        }
    }

    pub fn unsupplied(&self) -> usize {
        self.len - self.supplied
    }

    pub fn unsent(&self) -> usize {
        self.len - self.sent
    }

    /// Whether it cannot go on until more is supplied.
    pub fn is_starved(&self) -> bool {
        self.parts.is_empty() && self.unsupplied() > 0
    }

    pub fn is_to_be_offered(&self) -> bool {
        matches!(self.state, State::Unopened { is_offered: true })
    }

    pub fn awaits_grant(&self) -> bool {
        matches!(self.state, State::Offered)
    }

    /// Whether [`Self::cut`] has anything to give.
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Paged | State::Placed(_)) && !self.parts.is_empty()
    }

    /// Returns whether it was waiting for this grant.
    pub fn handle_grant(&mut self, keys: Option<Box<Keys>>) -> bool {
        let is_waiting = self.awaits_grant();
        if is_waiting {
            self.state = keys.map_or(State::Paged, State::Placed);
        }
        is_waiting
    }

    /// Its FIRST or OFFER.
    pub fn open(&mut self, stream: StreamId, limits: FrameLimits) -> OutgoingFrame<P> {
        let (len, tag) = (self.len as u32, self.tag);
        if self.is_to_be_offered() {
            self.state = State::Offered;
            return Frame::Offer { len, stream, tag }.into();
        }
        self.state = State::Paged;
        OutgoingFrame { frame: Frame::First { len, stream, tag }, ..self.cut(limits) }
    }

    /// Its next MORE or PLACED.
    pub fn cut(&mut self, limits: FrameLimits) -> OutgoingFrame<P> {
        let Self { number, sent, parts, state, .. } = self;
        let mut take = |most: usize| {
            let part = parts.front_mut().filter(|_| most > 0)?.take_front(most);
            pop_front_if(parts, |rest| rest.size() == 0);
            Some(part)
        };
        let mut outgoing = OutgoingFrame::from(Frame::More { number: *number });
        if let State::Placed(keys) = state {
            outgoing.write =
                take(limits.max_write).map(|data| Write { keys: keys.clone(), offset: *sent as u64, data });
            outgoing.frame = Frame::Placed { number: *number, len: outgoing.payload_size() as u32 };
        } else {
            while outgoing.parts.len() < limits.max_parts
                && let Some(part) = take(limits.max_payload - outgoing.payload_size())
            {
                outgoing.parts.push(part);
            }
        }
        *sent += outgoing.payload_size();
        outgoing
    }

    pub fn drop_payload(&mut self) {
        self.parts.clear();
    }
}
