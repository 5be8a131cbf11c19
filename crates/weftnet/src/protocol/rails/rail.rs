//! One rail: its credits, its pages in flight, and whether it is still there.

use std::collections::VecDeque;
use std::time::Instant;

use super::{RailId, Sequenced, Transmit};
use crate::Result;
use crate::protocol::delivery_rate::{DeliveryRate, InFlight};
use crate::protocol::fragments::{OutgoingFrame, Payload};
use crate::protocol::require;
use crate::protocol::silence::Silence;
use crate::protocol::wire::{Frame, HEADER, Header};

/// What a rail's handshake has settled.
#[derive(Clone, Copy, Debug, Default)]
pub struct RailTerms {
    /// It is higher than that of any link that the rail has had before.
    pub generation: u32,
    /// What each page to the peer must begin with.
    pub peer_cookie: u64,
    /// How many pages may be in flight to the peer, and from it.
    pub peer_credits: u16,
    pub own_credits: u16,
    /// The keys that were made for the rail's earlier links do not hold on this one.
    pub has_stale_keys: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RailState {
    Up,
    /// This end has given it up.
    Lost,
    /// So has the peer, which has said how much it had received. Nothing more can arrive by it.
    Settled,
}

/// The bytes of all the links that a rail has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailBytes {
    pub sent: u64,
    pub received: u64,
}

#[derive(Debug)]
pub struct Rail<P> {
    pub id: RailId,
    pub terms: RailTerms,
    pub state: RailState,
    pub bytes: RailBytes,
    /// These four count the sequenced pages of all its links, modulo 2^16. Those that a lost link did not deliver are left out.
    sent: u16,
    delivered: u16,
    received: u16,
    reported: u16,
    /// The pages that may have to be sent again.
    in_flight: VecDeque<(Sequenced<P>, InFlight)>,
    pub bytes_in_flight: usize,
    pub rate: DeliveryRate,
    pub silence: Silence,
    pub last_sent: Instant,
    /// The peer is to get a header by it, even if nothing else is going.
    pub is_state_due: bool,
    /// A bit for each lost rail that the peer has yet to be told of on this one.
    pub losses_due: u8,
}

impl<P: Payload> Rail<P> {
    pub fn new(id: RailId, terms: RailTerms, now: Instant) -> Self {
        Self {
            id,
            terms,
            state: RailState::Up,
            bytes: RailBytes::default(),
            sent: 0,
            delivered: 0,
            received: 0,
            reported: 0,
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            rate: DeliveryRate::default(),
            silence: Silence::since(now),
            last_sent: now,
            is_state_due: false,
            losses_due: 0,
        }
    }

    /// For a link that takes the place of a settled one.
    pub fn continue_counts_of(&mut self, earlier: &Self) {
        self.bytes = earlier.bytes;
        (self.sent, self.delivered) = (earlier.delivered, earlier.delivered);
        (self.received, self.reported) = (earlier.received, earlier.received);
    }

    pub fn pages_received(&self) -> u16 {
        self.received
    }

    pub fn is_up(&self) -> bool {
        self.state == RailState::Up
    }

    /// `ready` has a bit for each rail whose link can take a page.
    pub fn is_usable(&self, ready: u8) -> bool {
        self.is_up() && ready >> self.id & 1 == 1
    }

    /// Whether a STATE or a LOST is due on it.
    pub fn owes_report(&self) -> bool {
        self.is_state_due || self.losses_due != 0
    }

    pub fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.delivered) < self.terms.peer_credits
    }

    /// A place that was granted before this rail first joined has no key for it.
    pub fn can_carry(&self, frame: &OutgoingFrame<P>) -> bool {
        frame.write.as_ref().is_none_or(|write| write.keys[self.id].is_some() && !self.terms.has_stale_keys)
    }

    pub fn oldest_in_flight(&self) -> Option<u64> {
        self.in_flight.iter().map(|(page, _)| page.sequence).min()
    }

    /// Counts a sequenced page from the peer, which is told once half its credits are used.
    pub fn handle_sequenced_page(&mut self) {
        self.received = self.received.wrapping_add(1);
        self.is_state_due |= self.received.wrapping_sub(self.reported) >= self.terms.own_credits.div_ceil(2);
    }

    /// Returns how many pages have newly arrived.
    pub fn acknowledge(&mut self, pages_received: u16, now: Instant) -> Result<u64> {
        let newly = pages_received.wrapping_sub(self.delivered);
        require(newly <= self.sent.wrapping_sub(self.delivered), "it returned credits that were never used")?;
        self.delivered = pages_received;
        for (page, in_flight) in self.in_flight.drain(..self.in_flight.len().min(newly.into())) {
            self.bytes_in_flight -= page.bytes;
            self.rate.handle_arrival(in_flight, now);
        }
        Ok(newly.into())
    }

    pub fn in_flight_mut(&mut self) -> impl Iterator<Item = &mut Sequenced<P>> {
        self.in_flight.iter_mut().map(|(page, _)| page)
    }

    pub fn take_in_flight(&mut self) -> impl Iterator<Item = Sequenced<P>> {
        (self.sent, self.bytes_in_flight) = (self.delivered, 0);
        self.in_flight.drain(..).map(|(page, _)| page)
    }

    pub fn lost_frame(&self) -> Frame {
        Frame::Lost { rail: self.id as u8, generation: self.terms.generation, pages_received: self.received }
    }

    /// With `keeps_page`, the page stays until the peer has it.
    pub fn transmit_sequenced(
        &mut self,
        header: Header,
        page: Sequenced<P>,
        keeps_page: bool,
        now: Instant,
    ) -> Transmit<P> {
        self.sent = self.sent.wrapping_add(1);
        if keeps_page {
            self.bytes_in_flight += page.bytes;
            self.in_flight.push_back((page.clone(), InFlight { since: now, bytes_in_flight: self.bytes_in_flight }));
        }
        self.transmit(Header { sequence: page.sequence as u32, ..header }, page.frame, now)
    }

    /// Completes the header of a sequenced page that has `len` bytes after its header, and that is not kept.
    #[inline]
    pub fn transmit_unkept(&mut self, header: Header, len: usize, now: Instant) -> Header {
        self.sent = self.sent.wrapping_add(1);
        self.bytes.sent += (HEADER + len) as u64;
        self.stamp(header, now)
    }

    /// Adds this rail's part to a header that is about to leave.
    #[inline]
    fn stamp(&mut self, header: Header, now: Instant) -> Header {
        self.reported = self.received;
        self.is_state_due = false;
        self.last_sent = now;
        Header { cookie: self.terms.peer_cookie, pages_received: self.received, ..header }
    }

    /// It must be able to carry the frame.
    pub fn transmit(&mut self, header: Header, outgoing: OutgoingFrame<P>, now: Instant) -> Transmit<P> {
        let head = outgoing.frame.encode(self.stamp(header, now));
        self.bytes.sent += (head.len() + outgoing.payload_size()) as u64;
        let write = outgoing.write.and_then(|write| Some((write.keys[self.id]?.plus(write.offset), write.data)));
        let is_fragment = matches!(outgoing.frame, Frame::First { .. } | Frame::More { .. });
        let has_list = matches!(outgoing.frame, Frame::Read(_) | Frame::Write { .. });
        let is_served = has_list || matches!(outgoing.frame, Frame::Data);
        Transmit { rail: self.id, head, parts: outgoing.parts, write, is_fragment, is_served, has_list }
    }
}
