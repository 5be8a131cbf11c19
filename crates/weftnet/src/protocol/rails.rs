//! Spreads sequenced pages over rails by their credits, puts them back in order, and sends again what a lost rail did
//! not deliver. With one rail, nothing is kept and nothing is reordered.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::delivery_rate::{DeliveryRate, InFlight};
use super::outbound::{OutgoingFrame, Payload, Write};
use super::silence::Silence;
use super::wire::{Frame, Head, Header, MAX_RAILS};
use super::{require, violation};
use crate::Result;
use crate::rma::RemoteAddress;

/// How far a page may be ahead of the oldest that has not arrived. This bounds the receiver's memory.
const REORDER_PAGES: u64 = 256;
/// A rail may have its share of the window in flight, going by its rate: with more, a slow rail would hold up the
/// others. It may always have this much, so that its rate can be learnt.
const LEAST_IN_FLIGHT: usize = 384 << 10;

pub type RailId = usize;

/// A page to send, after its write if it has one.
#[derive(Debug)]
pub struct Transmit<P> {
    pub rail: RailId,
    pub head: Head,
    pub parts: ArrayVec<P, 3>,
    pub write: Option<(RemoteAddress, P)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailStats {
    pub up: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

/// The pages of one direction, over all rails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    /// Those that are known to have arrived.
    pub sequenced: u64,
    /// Heartbeats and receipts.
    pub unsequenced: u64,
}

#[derive(Debug)]
struct Sequenced<P> {
    sequence: u64,
    bytes: usize,
    piece: OutgoingFrame<P>,
}

#[derive(Debug)]
struct Rail<P> {
    id: RailId,
    stats: RailStats,
    peer_cookie: u64,
    /// What the peer allows us, and what we allow it.
    credits: u16,
    granted: u16,
    sent: u16,
    delivered: u16,
    received: u16,
    reported: u16,
    in_flight: VecDeque<(Sequenced<P>, InFlight)>,
    bytes_in_flight: usize,
    rate: DeliveryRate,
    silence: Silence,
    last_sent: Instant,
    state_due: bool,
    /// The lost rails that the peer has yet to be told of on this one.
    losses_due: u8,
    /// The peer has closed it too, and has said how much it had received.
    settled: bool,
}

#[derive(Debug)]
pub struct Rails<P> {
    rails: Vec<Rail<P>>,
    is_multiple: bool,
    /// The peer's window, and the most payload in one of its pages.
    window: u64,
    page: usize,
    pub sent: PageCounts,
    pub received: PageCounts,
    /// Frames that must follow what has been posted on one rail.
    rail_bound: VecDeque<(RailId, Frame)>,
    next_sequence: u64,
    again: BTreeMap<u64, Sequenced<P>>,
    expected: u64,
    early: BTreeMap<u64, (u8, Vec<u8>)>,
}

impl<P: Payload> Rails<P> {
    pub fn new(is_multiple: bool, window: u64, page: usize) -> Self {
        Self {
            rails: Vec::new(),
            is_multiple,
            window,
            page,
            sent: PageCounts::default(),
            received: PageCounts::default(),
            rail_bound: VecDeque::new(),
            next_sequence: 0,
            again: BTreeMap::new(),
            expected: 0,
            early: BTreeMap::new(),
        }
    }

    pub fn is_multiple(&self) -> bool {
        self.is_multiple
    }

    pub fn add(&mut self, id: RailId, peer_cookie: u64, credits: u16, granted: u16, now: Instant) {
        let losses_due = self.lost();
        self.rails.push(Rail {
            id,
            stats: RailStats { up: true, ..RailStats::default() },
            peer_cookie,
            credits,
            granted,
            sent: 0,
            delivered: 0,
            received: 0,
            reported: 0,
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            rate: DeliveryRate::default(),
            silence: Silence::since(now),
            last_sent: now,
            state_due: false,
            losses_due,
            settled: false,
        });
    }

    fn get(&self, id: RailId) -> Option<&Rail<P>> {
        self.rails.iter().find(|rail| rail.id == id)
    }

    fn get_mut(&mut self, id: RailId) -> Option<&mut Rail<P>> {
        self.rails.iter_mut().find(|rail| rail.id == id)
    }

    fn live(&self) -> impl Iterator<Item = &Rail<P>> {
        self.rails.iter().filter(|rail| rail.stats.up)
    }

    fn lost(&self) -> u8 {
        self.rails.iter().filter(|rail| !rail.stats.up).fold(0, |lost, rail| lost | 1 << rail.id)
    }

    pub fn stats(&self, id: RailId) -> Option<RailStats> {
        self.get(id).map(|rail| rail.stats)
    }

    pub fn is_up(&self, id: RailId) -> bool {
        self.get(id).is_some_and(|rail| rail.stats.up)
    }

    /// Nothing that was sent on this rail can still reach the peer.
    pub fn is_settled(&self, id: RailId) -> bool {
        self.get(id).is_some_and(|rail| rail.settled)
    }

    pub fn any_up(&self) -> bool {
        self.live().next().is_some()
    }

    /// Counts traffic that passed outside of pages. Any that came in is a sign of life.
    pub fn count(&mut self, id: RailId, sent: usize, received: usize, heard: Option<Instant>) {
        if let Some(rail) = self.get_mut(id) {
            rail.stats.bytes_sent += sent as u64;
            rail.stats.bytes_received += received as u64;
            rail.silence = heard.map_or(rail.silence, Silence::since);
        }
    }

    /// Whether the rail's next timeout would count against the peer.
    pub fn is_silence_check_due(&self, id: RailId, timeout: Duration, now: Instant) -> bool {
        self.get(id).is_some_and(|rail| rail.silence.next_timeout(timeout) <= now)
    }

    /// Bytes came by the rail at this time, though they may have finished no page.
    pub fn hear(&mut self, id: RailId, at: Instant) {
        if let Some(rail) = self.get_mut(id) {
            rail.silence.hear(at);
        }
    }

    /// Sends a frame on this rail, or on any once both ends have given that one up.
    pub fn send_on(&mut self, id: RailId, frame: Frame) {
        self.rail_bound.push_back((id, frame));
    }

    /// Takes in a page's counters. Returns whether its frame is to be handled now, and not kept for later.
    pub fn handle_page(&mut self, id: RailId, header: &Header, body: &[u8], now: Instant) -> Result<bool> {
        let is_multiple = self.is_multiple;
        let rail = self
            .rails
            .iter_mut()
            .find(|rail| rail.id == id)
            .ok_or_else(|| violation("it used a rail that has not joined"))?;
        rail.silence = Silence::since(now);
        rail.stats.bytes_received += (super::wire::HEADER + body.len()) as u64;
        self.sent.sequenced += rail.acknowledge(header.pages_received, now)?;
        if !header.is_sequenced() {
            self.received.unsequenced += 1;
            return Ok(true);
        }
        self.received.sequenced += 1;
        rail.received = rail.received.wrapping_add(1);
        // With several rails the sender paces each by its receipts, and keeps every page until it has one.
        rail.state_due |= is_multiple || rail.received.wrapping_sub(rail.reported) >= rail.granted.div_ceil(2);
        let ahead = u64::from(header.sequence.wrapping_sub(self.expected as u32));
        if ahead == 0 {
            self.expected += 1;
            return Ok(true);
        }
        require(is_multiple && ahead < REORDER_PAGES, "a page is out of sequence")?;
        require(self.early.insert(self.expected + ahead, (header.kind, body.to_vec())).is_none(), "a page came twice")?;
        Ok(false)
    }

    /// A page that came early, and whose turn it now is.
    pub fn next_in_order(&mut self) -> Option<(u8, Vec<u8>)> {
        let page = self.early.first_entry().filter(|entry| *entry.key() == self.expected)?.remove();
        self.expected += 1;
        Some(page)
    }

    /// From now on, pages that come by this rail must be ignored.
    pub fn lose(&mut self, id: RailId) {
        if let Some(rail) = self.get_mut(id).filter(|rail| rail.stats.up) {
            rail.stats.up = false;
            // Earlier news may have been on the rail that is gone.
            let lost = self.lost();
            self.rails.iter_mut().for_each(|rail| rail.losses_due = lost);
        }
    }

    pub fn handle_lost(&mut self, id: RailId, pages_received: u16, now: Instant) -> Result<()> {
        require(self.is_multiple && id < MAX_RAILS, "it lost a rail that does not exist")?;
        if self.get(id).is_none() {
            // It joined at the peer's end alone, and the peer waits to hear that nothing came by it.
            self.add(id, 0, 0, 0, now);
        }
        self.lose(id);
        let Some(rail) = self.rails.iter_mut().find(|rail| rail.id == id && !rail.settled) else { return Ok(()) };
        rail.acknowledge(pages_received, now)?;
        rail.settled = true;
        self.again.extend(rail.in_flight.drain(..).map(|(page, _)| (page.sequence, page)));
        Ok(())
    }

    pub(super) fn drop_payloads(&mut self) {
        (self.again, self.early, self.rail_bound) = Default::default();
        for rail in &mut self.rails {
            (rail.in_flight, rail.stats.up) = Default::default();
        }
    }

    /// Makes sure that the peer soon gets a fresh header. It goes on every rail, as any one may be silently dead.
    pub fn request_state(&mut self) {
        self.rails.iter_mut().for_each(|rail| rail.state_due = true);
    }

    /// Sends heartbeats that are due, and loses rails that have been silent.
    pub fn handle_timeout(&mut self, heartbeat: Option<Duration>, timeout: Option<Duration>, now: Instant) {
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            if heartbeat.is_some_and(|interval| now >= rail.last_sent + interval) {
                (rail.state_due, rail.last_sent) = (true, now);
            }
            if rail.stats.up && timeout.is_some_and(|timeout| rail.silence.handle_timeout(timeout, now)) {
                let id = rail.id;
                self.lose(id);
            }
        }
    }

    pub fn next_timeout(&self, heartbeat: Option<Duration>, timeout: Option<Duration>) -> Option<Instant> {
        let both = |rail: &Rail<P>| {
            [heartbeat.map(|wait| rail.last_sent + wait), timeout.map(|wait| rail.silence.next_timeout(wait))]
        };
        self.live().flat_map(both).flatten().min()
    }

    /// The next page. `usable` has a bit for each rail that can take one, and `fresh` makes a new sequenced frame.
    pub fn poll_transmit(
        &mut self,
        usable: u8,
        mut header: Header,
        fresh: impl FnOnce() -> Option<OutgoingFrame<P>>,
        now: Instant,
    ) -> Option<Result<Transmit<P>>> {
        let is_usable = |rail: &Rail<P>| rail.stats.up && usable >> rail.id & 1 == 1;
        let has_credit = |rail: &Rail<P>| is_usable(rail) && rail.has_credit();
        // A page that is sent again is older, and may be what the others wait for.
        let rail_bound = self.rail_bound.front().filter(|_| self.again.is_empty()).and_then(|(id, _)| {
            self.rails.iter().position(|rail| has_credit(rail) && (rail.id == *id || self.is_settled(*id)))
        });
        let with_room = self.rails.iter().enumerate().filter(|(_, rail)| has_credit(rail) && self.has_room(rail));
        let least_loaded = with_room.min_by_key(|(_, rail)| rail.bytes_in_flight).map(|(index, _)| index);
        if let Some(index) = rail_bound.or(least_loaded)
            && let Some(page) = self.next_sequenced(rail_bound.is_some(), fresh)
        {
            let rail = &mut self.rails[index];
            rail.sent = rail.sent.wrapping_add(1);
            header.sequence = page.sequence as u32;
            let piece = if self.is_multiple {
                rail.bytes_in_flight += page.bytes;
                let piece = page.piece.clone();
                rail.in_flight.push_back((page, InFlight { since: now, bytes_in_flight: rail.bytes_in_flight }));
                piece
            } else {
                page.piece
            };
            return Some(rail.transmit(header, piece, now));
        }
        let index = self.rails.iter().position(|rail| is_usable(rail) && (rail.state_due || rail.losses_due != 0))?;
        let lost = self.rails[index].losses_due.trailing_zeros() as usize;
        let frame =
            self.get(lost).map_or(Frame::State, |rail| Frame::Lost { rail: lost as u8, pages_received: rail.received });
        let rail = &mut self.rails[index];
        rail.losses_due &= rail.losses_due.wrapping_sub(1);
        self.sent.unsequenced += 1;
        Some(rail.transmit(header, frame.into(), now))
    }

    fn has_room(&self, rail: &Rail<P>) -> bool {
        // The next page may be a full one, and must fit the share too.
        rail.bytes_in_flight < LEAST_IN_FLIGHT
            || rail.bytes_in_flight + self.page <= rail.rate.share_of(self.window, self.live().map(|rail| rail.rate))
    }

    fn next_sequenced(
        &mut self,
        is_rail_bound: bool,
        fresh: impl FnOnce() -> Option<OutgoingFrame<P>>,
    ) -> Option<Sequenced<P>> {
        if self.is_multiple {
            if let Some((_, page)) = self.again.pop_first() {
                return Some(page);
            }
            let oldest = self.rails.iter().flat_map(|rail| &rail.in_flight).map(|(page, _)| page.sequence).min();
            if oldest.is_some_and(|oldest| self.next_sequence - oldest >= REORDER_PAGES) {
                return None;
            }
        }
        let piece = if is_rail_bound { self.rail_bound.pop_front()?.1.into() } else { fresh()? };
        let bytes = piece.parts.iter().chain(piece.write.as_ref().map(|write| &write.data)).map(P::size).sum();
        self.next_sequence += 1;
        Some(Sequenced { sequence: self.next_sequence - 1, bytes, piece })
    }
}

impl<P: Payload> Rail<P> {
    fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.delivered) < self.credits
    }

    /// Returns how many pages have newly arrived.
    fn acknowledge(&mut self, pages_received: u16, now: Instant) -> Result<u64> {
        let newly = pages_received.wrapping_sub(self.delivered);
        require(newly <= self.sent.wrapping_sub(self.delivered), "it returned credits that were never used")?;
        self.delivered = pages_received;
        for (page, in_flight) in self.in_flight.drain(..self.in_flight.len().min(newly.into())) {
            self.bytes_in_flight -= page.bytes;
            self.rate.handle_arrival(in_flight, now);
        }
        Ok(newly.into())
    }

    fn transmit(&mut self, header: Header, piece: OutgoingFrame<P>, now: Instant) -> Result<Transmit<P>> {
        let head = piece.frame.encode(Header { cookie: self.peer_cookie, pages_received: self.received, ..header });
        (self.reported, self.state_due, self.last_sent) = (self.received, false, now);
        let mut write = None;
        if let Some(Write { keys, offset, data }) = piece.write {
            let start = keys[self.id].ok_or_else(|| violation("it granted a place that a rail cannot reach"))?;
            write = Some((start.plus(offset), data));
        }
        let payload: usize = piece.parts.iter().chain(write.as_ref().map(|write| &write.1)).map(P::size).sum();
        self.stats.bytes_sent += (head.len() + payload) as u64;
        Ok(Transmit { rail: self.id, head, parts: piece.parts, write })
    }
}
