//! A session's rails, for its whole life: which are there, and the one order of the pages that they carry.
//!
//! A rail keeps its number, and its counts of pages. Once it is lost, a new link may take its place, as a later generation.
//! With one rail and no resuming, no page is kept and none is reordered.

mod rail;
mod scheduling;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rail::{Rail, RailState};
pub use rail::{RailBytes, RailTerms};

use super::fragments::{OutgoingFrame, Parts, Payload};
use super::silence::Silence;
use super::wire::{Frame, HEADER, Head, Header, MAX_RAILS};
use super::{require, violation};
use crate::Result;
use crate::memory::Block;
use crate::rma::RemoteAddress;

/// How far a page may be ahead of the oldest that has not arrived. This bounds the receiver's memory.
const REORDER_PAGES: u64 = 256;

pub type RailId = usize;

/// A page to send, after its write if it has one.
#[derive(Debug)]
pub struct Transmit<P> {
    pub rail: RailId,
    pub head: Head,
    pub parts: Parts<P>,
    pub write: Option<(RemoteAddress, P)>,
    /// Whether it carries a piece of a fragmented message.
    pub is_fragment: bool,
    /// Whether it carries ranges of served memory, or their bytes.
    pub is_served: bool,
    /// Whether its first part is a list of such ranges.
    pub has_list: bool,
}

/// The pages of one direction, over all rails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    /// Those that are known to have arrived.
    pub sequenced: u64,
    /// Heartbeats and receipts.
    pub unsequenced: u64,
}

#[derive(Clone, Debug)]
struct Sequenced<P> {
    sequence: u64,
    bytes: usize,
    frame: OutgoingFrame<P>,
}

#[derive(Debug)]
pub struct Rails<P> {
    /// Every rail that has ever joined, in its latest generation.
    rails: Vec<Rail<P>>,
    /// Each page is kept until the peer has it, so that it can be sent again by another link.
    keeps_pages: bool,
    /// The peer's window, and the most payload in one of its pages.
    window: u64,
    page: usize,
    pub sent: PageCounts,
    pub received: PageCounts,
    /// Frames that must follow what has been posted on one rail.
    rail_bound: VecDeque<(RailId, Frame)>,
    next_sequence: u64,
    /// Pages that have their numbers and need a rail, mostly because theirs was lost.
    unsent: BTreeMap<u64, Sequenced<P>>,
    expected: u64,
    /// The kinds and bodies of the pages that came ahead of `expected`.
    out_of_order: BTreeMap<u64, (u8, Block)>,
}

impl<P: Payload> Rails<P> {
    pub fn new(keeps_pages: bool, window: u64, page: usize) -> Self {
        Self {
            rails: Vec::new(),
            keeps_pages,
            window,
            page,
            sent: PageCounts::default(),
            received: PageCounts::default(),
            rail_bound: VecDeque::new(),
            next_sequence: 0,
            unsent: BTreeMap::new(),
            expected: 0,
            out_of_order: BTreeMap::new(),
        }
    }

    /// That of the rail's latest link, if it has had one.
    pub fn generation(&self, id: RailId) -> Option<u32> {
        self.get(id).map(|rail| rail.terms.generation)
    }

    /// The sequenced pages that have come by all of the rail's links, modulo 2^16.
    pub fn pages_received(&self, id: RailId) -> u16 {
        self.get(id).map_or(0, Rail::pages_received)
    }

    /// If the rail has had a link, that must be settled, and of an earlier generation.
    pub fn add(&mut self, id: RailId, terms: RailTerms, now: Instant) {
        let mut rail = Rail::new(id, terms, now);
        if let Some(earlier) = self.get(id) {
            rail.continue_counts_of(earlier);
        }
        self.rails.retain(|other| other.id != id);
        for other in &mut self.rails {
            // The hellos of this link have said all that a LOST would.
            other.losses_due &= !(1 << id);
        }
        rail.losses_due = self.lost();
        self.rails.push(rail);
    }

    fn get(&self, id: RailId) -> Option<&Rail<P>> {
        self.rails.iter().find(|rail| rail.id == id)
    }

    fn get_mut(&mut self, id: RailId) -> Option<&mut Rail<P>> {
        self.rails.iter_mut().find(|rail| rail.id == id)
    }

    fn live(&self) -> impl Iterator<Item = &Rail<P>> {
        self.rails.iter().filter(|rail| rail.is_up())
    }

    /// A bit for each rail that is down.
    fn lost(&self) -> u8 {
        self.rails.iter().filter(|rail| !rail.is_up()).fold(0, |lost, rail| lost | 1 << rail.id)
    }

    pub fn bytes(&self, id: RailId) -> RailBytes {
        self.get(id).map(|rail| rail.bytes).unwrap_or_default()
    }

    pub fn is_up(&self, id: RailId) -> bool {
        self.get(id).is_some_and(Rail::is_up)
    }

    /// Nothing that was sent on this rail can still reach the peer.
    pub fn is_settled(&self, id: RailId) -> bool {
        self.get(id).is_some_and(|rail| rail.state == RailState::Settled)
    }

    pub fn any_up(&self) -> bool {
        self.live().next().is_some()
    }

    /// When anything last came by any of them.
    pub fn last_heard(&self) -> Option<Instant> {
        self.rails.iter().map(|rail| rail.silence.last_heard()).max()
    }

    /// Whether keys that the peer has given out hold on this rail's link.
    pub fn can_use_keys(&self, id: RailId) -> bool {
        self.get(id).is_some_and(|rail| rail.is_up() && !rail.terms.has_stale_keys)
    }

    /// Counts traffic that passed outside of pages. Any that came in is a sign of life.
    pub fn record_traffic(&mut self, id: RailId, sent: usize, received: usize, heard: Option<Instant>) {
        if let Some(rail) = self.get_mut(id) {
            rail.bytes.sent += sent as u64;
            rail.bytes.received += received as u64;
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

    /// Takes in a page's counters. If it has come early, this returns its number, for [`Self::keep_early`].
    pub fn handle_page(&mut self, id: RailId, header: &Header, body_len: usize, now: Instant) -> Result<Option<u64>> {
        let rail = self.rails.iter_mut().find(|rail| rail.id == id);
        let rail = rail.ok_or_else(|| violation("it used a rail that has not joined"))?;
        rail.silence = Silence::since(now);
        rail.bytes.received += (HEADER + body_len) as u64;
        self.sent.sequenced += rail.acknowledge(header.pages_received, now)?;
        if !header.is_sequenced() {
            self.received.unsequenced += 1;
            return Ok(None);
        }
        self.received.sequenced += 1;
        rail.handle_sequenced_page();
        // A sender that keeps pages holds their buffers until it has their receipts, and paces each rail by those.
        rail.is_state_due |= self.keeps_pages;
        let ahead = u64::from(header.sequence.wrapping_sub(self.expected as u32));
        if ahead == 0 {
            self.expected += 1;
            return Ok(None);
        }
        require(self.keeps_pages && ahead < REORDER_PAGES, "a page is out of sequence")?;
        Ok(Some(self.expected + ahead))
    }

    pub fn keep_early(&mut self, number: u64, kind: u8, body: Block) -> Result<()> {
        let earlier_copy = self.out_of_order.insert(number, (kind, body));
        require(earlier_copy.is_none(), "a page came twice")
    }

    /// A page that came early, and is now the next.
    pub fn next_in_order(&mut self) -> Option<(u8, Block)> {
        let page = self.out_of_order.first_entry().filter(|entry| *entry.key() == self.expected)?.remove();
        self.expected += 1;
        Some(page)
    }

    /// From now on, pages that come by this rail must be ignored.
    pub fn lose(&mut self, id: RailId) {
        let Some(rail) = self.get_mut(id).filter(|rail| rail.is_up()) else { return };
        rail.state = RailState::Lost;
        // Word of earlier losses may have been on the rail that is gone.
        let lost = self.lost();
        for rail in &mut self.rails {
            rail.losses_due = lost;
        }
    }

    pub fn handle_lost(&mut self, id: RailId, generation: u32, pages_received: u16, now: Instant) -> Result<()> {
        require(self.keeps_pages && id < MAX_RAILS, "it lost a rail that does not exist")?;
        let latest = self.generation(id);
        if Some(generation) < latest {
            // A loss is told on every rail, and a slow one can bring it after the rail has been replaced.
            return Ok(());
        }
        self.settle(id, pages_received, now)?;
        if Some(generation) > latest {
            // It joined at the peer's end alone, and the peer waits to hear that nothing came by it.
            self.add(id, RailTerms { generation, ..RailTerms::default() }, now);
            self.settle(id, pages_received, now)?;
        }
        Ok(())
    }

    /// The peer has closed the rail, and had so many pages by it. The rest are sent again.
    pub fn settle(&mut self, id: RailId, pages_received: u16, now: Instant) -> Result<()> {
        self.lose(id);
        if let Some(rail) = self.rails.iter_mut().find(|rail| rail.id == id) {
            self.sent.sequenced += rail.acknowledge(pages_received, now)?;
            rail.state = RailState::Settled;
            self.unsent.extend(rail.take_in_flight().map(|page| (page.sequence, page)));
        }
        Ok(())
    }

    /// The frames that may have to be sent again.
    pub(super) fn kept_frames(&mut self) -> impl Iterator<Item = &mut OutgoingFrame<P>> {
        let in_flight = self.rails.iter_mut().flat_map(Rail::in_flight_mut);
        in_flight.chain(self.unsent.values_mut()).map(|page| &mut page.frame)
    }

    pub(super) fn drop_payloads(&mut self) {
        self.unsent.clear();
        self.out_of_order.clear();
        self.rail_bound.clear();
        for rail in &mut self.rails {
            rail.take_in_flight().for_each(drop);
            rail.state = RailState::Lost;
        }
    }

    /// Makes sure that the peer soon gets a fresh header. It goes on every rail, as any one may be silently dead.
    pub fn request_state(&mut self) {
        for rail in &mut self.rails {
            rail.is_state_due = true;
        }
    }

    /// Sends heartbeats that are due, and loses rails that have been silent.
    pub fn handle_timeout(&mut self, heartbeat: Option<Duration>, timeout: Option<Duration>, now: Instant) {
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            if heartbeat.is_some_and(|interval| now >= rail.last_sent + interval) {
                rail.is_state_due = true;
                rail.last_sent = now;
            }
            let Some(timeout) = timeout.filter(|_| rail.is_up()) else { continue };
            let (id, has_timed_out) = (rail.id, rail.silence.handle_timeout(timeout, now));
            if has_timed_out {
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
}
