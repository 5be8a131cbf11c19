//! Chooses the next page, and the rail that it goes by.

use std::time::Instant;

use super::rail::Rail;
use super::{REORDER_PAGES, RailId, Rails, Sequenced, Transmit};
use crate::protocol::fragments::{OutgoingFrame, Payload};
use crate::protocol::wire::{Frame, Header, kind};

/// A rail may have its share of the window in flight, going by its rate: with more, a slow rail would hold up the
/// others. It may always have this much, so that its rate can be learnt.
const LEAST_IN_FLIGHT: usize = 384 << 10;

impl<P: Payload> Rails<P> {
    /// Sends a frame on this rail, or on any once both ends have given that one up.
    pub fn send_on(&mut self, id: RailId, frame: Frame) {
        self.rail_bound.push_back((id, frame));
    }

    /// Whether any page waits here, so that there may be one to send even with no new frame.
    #[inline]
    pub fn has_waiting_pages(&self) -> bool {
        !self.unsent.is_empty() || !self.rail_bound.is_empty() || self.rails.iter().any(Rail::owes_report)
    }

    /// The next page. `ready` has a bit for each rail that can take one, and `fresh` makes a new sequenced frame.
    pub fn poll_transmit(
        &mut self,
        ready: u8,
        header: Header,
        fresh: impl FnOnce() -> Option<OutgoingFrame<P>>,
        now: Instant,
    ) -> Option<Transmit<P>> {
        // A page that has its number is older, and may be what the others wait for.
        let new_page = if self.unsent.is_empty() { self.next_new(ready, fresh) } else { None };
        if let Some((index, page)) = new_page.or_else(|| self.next_unsent(ready)) {
            return Some(self.rails[index].transmit_sequenced(header, page, self.keeps_pages, now));
        }
        self.next_unsequenced(ready, header, now)
    }

    /// Numbers a page of `len` bytes of records for the only rail, unless pages are kept or the rail has no credit.
    #[inline]
    pub fn transmit_unkept_records(&mut self, header: Header, len: usize, now: Instant) -> Option<Header> {
        let [rail] = &mut self.rails[..] else { return None };
        if self.keeps_pages || !rail.is_up() || !rail.has_credit() || !self.rail_bound.is_empty() {
            return None;
        }
        let header = Header { kind: kind::RECORDS, sequence: self.next_sequence as u32, ..header };
        self.next_sequence += 1;
        Some(rail.transmit_unkept(header, len, now))
    }

    /// Returns the rail's index too.
    fn next_new(
        &mut self,
        ready: u8,
        fresh: impl FnOnce() -> Option<OutgoingFrame<P>>,
    ) -> Option<(usize, Sequenced<P>)> {
        let oldest = self.rails.iter().filter_map(Rail::oldest_in_flight).min();
        if oldest.is_some_and(|oldest| self.next_sequence - oldest >= REORDER_PAGES) {
            return None;
        }
        let (index, frame) = match self.rail_for_bound_frame(ready) {
            Some(index) => (index, self.rail_bound.pop_front()?.1.into()),
            None => (self.least_loaded(ready, |_| true)?, fresh()?),
        };
        let page = Sequenced { sequence: self.next_sequence, bytes: frame.payload_size(), frame };
        self.next_sequence += 1;
        if self.rails[index].can_carry(&page.frame) {
            return Some((index, page));
        }
        self.unsent.insert(page.sequence, page);
        None
    }

    fn next_unsent(&mut self, ready: u8) -> Option<(usize, Sequenced<P>)> {
        let (_, oldest) = self.unsent.first_key_value()?;
        let index = self.least_loaded(ready, |rail| rail.can_carry(&oldest.frame))?;
        Some((index, self.unsent.pop_first()?.1))
    }

    /// A RESET for this rail, unless it is down.
    pub fn transmit_reset(&mut self, id: RailId, header: Header, now: Instant) -> Option<Transmit<P>> {
        Some(self.get_mut(id).filter(|rail| rail.is_up())?.transmit(header, Frame::Reset.into(), now))
    }

    /// Whether the page that all others wait for can go by no rail that is up.
    pub fn is_oldest_unsent_stranded(&self) -> bool {
        self.unsent.values().next().is_some_and(|page| !self.live().any(|rail| rail.can_carry(&page.frame)))
    }

    fn next_unsequenced(&mut self, ready: u8, header: Header, now: Instant) -> Option<Transmit<P>> {
        let is_due = |rail: &Rail<P>| rail.is_usable(ready) && rail.owes_report();
        let index = self.rails.iter().position(is_due)?;
        let lost = self.get(self.rails[index].losses_due.trailing_zeros() as usize);
        let (frame, told) = lost.map_or((Frame::State, 0), |lost| (lost.lost_frame(), 1 << lost.id));
        let rail = &mut self.rails[index];
        rail.losses_due &= !told;
        self.sent.unsequenced += 1;
        Some(rail.transmit(header, frame.into(), now))
    }

    fn rail_for_bound_frame(&self, ready: u8) -> Option<usize> {
        let &(id, _) = self.rail_bound.front()?;
        let may_carry = |rail: &Rail<P>| rail.id == id || self.is_settled(id);
        self.rails.iter().position(|rail| rail.is_usable(ready) && rail.has_credit() && may_carry(rail))
    }

    fn least_loaded(&self, ready: u8, is_suitable: impl Fn(&Rail<P>) -> bool) -> Option<usize> {
        let is_open = |rail: &Rail<P>| rail.is_usable(ready) && rail.has_credit() && self.has_room(rail);
        let candidates = self.rails.iter().enumerate().filter(|(_, rail)| is_open(rail) && is_suitable(rail));
        candidates.min_by_key(|(_, rail)| rail.bytes_in_flight).map(|(index, _)| index)
    }

    fn has_room(&self, rail: &Rail<P>) -> bool {
        // The next page may be a full one, and must fit the share too.
        rail.bytes_in_flight < LEAST_IN_FLIGHT
            || rail.bytes_in_flight + self.page <= rail.rate.share_of(self.window, self.live().map(|rail| rail.rate))
    }
}
