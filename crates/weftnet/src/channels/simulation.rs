//! One direction of a connection, in memory, for the seeded tests and the fuzzing of calls and topics.
#![cfg_attr(not(test), allow(dead_code, reason = "fuzzing only sends"))]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::{Body, BodyRef, Frame, Head, Link, Open};
use crate::protocol::{LARGE_MESSAGE, Ticket};

pub const MAX_BYTES: usize = 1 << 20;
const PAGE: usize = 256 << 10;

/// What a peer says that accepts [`MAX_BYTES`].
pub fn open_with(additions: Vec<u8>) -> Open {
    Open { max_bytes: MAX_BYTES, additions: additions.into() }
}

struct Queued {
    head: Head,
    ticket: Ticket,
    body: Body,
    unsent: usize,
}

#[derive(Default)]
pub struct WireState {
    /// How many small frames can have left and not have arrived.
    pub capacity: usize,
    in_flight: VecDeque<(Head, Body)>,
    /// In the order in which they were sent.
    queued: VecDeque<Queued>,
    sent: Vec<Ticket>,
    is_closing: bool,
    /// Its sender has finished, and everything has arrived.
    pub is_closed: bool,
    pub is_in_outage: bool,
    /// Its sender's end reads nothing from the other direction.
    pub is_paused: bool,
    /// How many pages have crossed it.
    pub moved: u64,
    /// How long a whole page takes to cross.
    pub time_per_page: Duration,
    /// Nothing crosses before this.
    pub ready_at: Option<Instant>,
}

pub struct Wire(Mutex<WireState>);

impl Wire {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self(WireState { capacity, ..WireState::default() }.into()))
    }

    pub fn state(&self) -> MutexGuard<'_, WireState> {
        self.0.lock()
    }

    /// For the sender's [`Outbox::handle_sent`](super::Outbox::handle_sent).
    pub fn take_sent(&self) -> Vec<Ticket> {
        std::mem::take(&mut self.state().sent)
    }

    /// Moves one page, and returns the frame that it completes.
    pub fn step(&self, now: Instant) -> Option<Frame> {
        let state = &mut *self.state();
        if Some(now) < state.ready_at {
            return None;
        }
        state.is_closed = state.is_closing && state.in_flight.is_empty();
        let (len, frame) = match state.in_flight.pop_front() {
            Some(frame) => (frame.1.len(), Some(frame)),
            None => state.cut_page()?,
        };
        state.moved += 1;
        state.ready_at = Some(now + state.time_per_page.mul_f64(len as f64 / PAGE as f64));
        frame.map(|(head, body)| Frame { head, body: body.to_bytes() })
    }
}

impl WireState {
    /// Pages go by turns to the oldest frame and to the channel of the newest, so channels overtake each other.
    fn cut_page(&mut self) -> Option<(usize, Option<(Head, Body)>)> {
        let channel = if self.moved.is_multiple_of(2) { self.queued.front() } else { self.queued.back() }?.head.channel;
        let index = self.queued.iter().position(|frame| frame.head.channel == channel)?;
        let len = self.queued[index].unsent.min(PAGE);
        self.queued[index].unsent -= len;
        if self.queued[index].unsent > 0 {
            return Some((len, None));
        }
        let Queued { head, ticket, body, .. } = self.queued.remove(index)?;
        self.sent.push(ticket);
        Some((len, Some((head, body))))
    }
}

impl Link for Wire {
    fn try_pack(&self, head: Head, body: &[u8]) -> bool {
        let mut state = self.state();
        let has_room = body.len() < LARGE_MESSAGE && state.in_flight.len() < state.capacity;
        state.in_flight.extend(has_room.then(|| (head, body.to_vec().into())));
        has_room
    }

    fn send(&self, head: Head, ticket: Ticket, body: BodyRef<'_>) -> bool {
        self.state().queued.push_back(Queued { head, ticket, body: body.to_body(), unsent: body.len() });
        false
    }

    fn first_unsent(&self, channel: u32) -> Option<Ticket> {
        self.state().queued.iter().find(|frame| frame.head.channel == channel).map(|frame| frame.ticket)
    }

    fn withdraw(&self, channel: u32) -> Option<Ticket> {
        let (first, WireState { queued, sent, .. }) = (self.first_unsent(channel), &mut *self.state());
        sent.extend(queued.iter().filter(|frame| frame.head.channel == channel).map(|frame| frame.ticket));
        queued.retain(|frame| frame.head.channel != channel);
        first
    }

    fn check_ended(&self) {}

    fn is_in_outage(&self) -> bool {
        self.state().is_in_outage
    }

    fn shares_memory(&self) -> bool {
        false
    }

    fn set_paused(&self, is_paused: bool) {
        self.state().is_paused = is_paused;
    }

    fn close(&self) {
        self.state().is_closing = true;
    }
}
