//! Every host's links, and the delays and faults between them.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;
use std::time::Instant;

use super::Profile;
use super::end::{Completion, End, Operation, Packet, Timeline};
use super::keys::KeyTable;
use crate::link::{CloseCause, LinkId, PostError, SocketId};
use crate::memory::SpanMut;
use crate::platform::Sleeper;
use crate::platform::simulated::Clock;
use crate::seeded::{Random, cover};
use crate::table::Id;
use crate::{Error, ErrorKind};

/// A dial on its way to a listener.
pub struct Request {
    pub caller: LinkId,
    pub from_host: usize,
    pub rail: usize,
    pub data: Vec<u8>,
}

/// A host's network card.
#[derive(Default)]
pub struct Adapter {
    /// By rail.
    pub sockets: BTreeMap<usize, SocketId>,
    pub closed_sockets: Vec<SocketId>,
    pub requests: Timeline<Request>,
    pub shared_receives: VecDeque<SpanMut>,
    /// The messages that have been announced as readable in place.
    pub unread: Vec<(LinkId, Vec<u8>)>,
    /// The host's threads that traffic wakes.
    pub sleepers: Vec<Sleeper>,
}

pub struct Network {
    pub profile: Profile,
    pub clock: Clock,
    pub keys: KeyTable,
    pub key_requests: usize,
    pub(super) random: Random,
    pub(super) adapters: Vec<Adapter>,
    pub(super) ends: BTreeMap<LinkId, End>,
    /// For the slow registrations.
    pub(super) wakers: Timeline<Waker>,
    last_id: u64,
}

pub fn failed(kind: ErrorKind, rejection: &[u8]) -> CloseCause {
    CloseCause::Failed { error: Error::new(kind, "the simulated link failed"), rejection: rejection.into() }
}

impl Network {
    pub fn new(profile: Profile, hosts: usize, clock: Clock, random: Random) -> Self {
        Self {
            profile,
            clock,
            keys: KeyTable::default(),
            key_requests: 0,
            random,
            adapters: (0..hosts).map(|_| Adapter::default()).collect(),
            ends: BTreeMap::new(),
            wakers: Timeline::default(),
            last_id: 0,
        }
    }

    pub fn has_links(&self) -> bool {
        !self.ends.is_empty()
    }

    pub(super) fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }

    pub(super) fn arrival_on(&mut self, rail: usize) -> Instant {
        self.clock.now() + self.random.micros(self.profile.delays[rail])
    }

    /// Puts a packet on its way to an end, behind the earlier ones that keep their order.
    pub(super) fn deliver(&mut self, to: LinkId, packet: Packet) {
        let Some(rail) = self.ends.get(&to).filter(|end| !end.is_cut_off).map(|end| end.rail) else { return };
        let arrival = self.arrival_on(rail);
        let end = self.ends.get_mut(&to).unwrap();
        let due = arrival.max(end.ordered_until);
        if matches!(packet, Packet::Write { .. }) && !self.profile.capabilities.orders_sends_after_writes {
            return end.packets.insert(due + self.random.micros(4 * self.profile.delays[rail]), packet);
        }
        let is_later_write =
            |(other, packet): &(Instant, Packet)| *other > due && matches!(packet, Packet::Write { .. });
        if matches!(packet, Packet::Message { .. }) && end.packets.0.iter().any(is_later_write) {
            cover("a send overtakes a write");
        }
        end.ordered_until = due;
        end.packets.insert(due, packet);
    }

    pub(super) fn send_from(&mut self, link: LinkId, packet: Packet) {
        if let Some(peer) = self.ends[&link].peer {
            self.deliver(peer, packet);
        }
    }

    /// Joins a new end to its caller's, if that is still there.
    pub(super) fn accept(&mut self, link: LinkId, caller: LinkId, data: &[u8]) {
        let Some(callers_end) = self.ends.get_mut(&caller).filter(|end| !end.is_closing && !end.is_cut_off) else {
            return self.deliver(link, Packet::Close(CloseCause::Peer));
        };
        callers_end.peer = Some(link);
        self.ends.get_mut(&link).unwrap().peer = Some(caller);
        self.deliver(link, Packet::Accept(Vec::new()));
        self.deliver(caller, Packet::Accept(data.into()));
    }

    /// Takes a place in the send queue, and returns the operation's number.
    pub(super) fn post(&mut self, link: LinkId, operation: Operation) -> Result<u64, PostError> {
        let end = self.ends.get_mut(&link).filter(|end| !end.is_closing).ok_or(PostError::Busy)?;
        if end.operations.len() >= self.profile.capabilities.send_depth {
            cover("a send queue is full");
            return Err(PostError::Busy);
        }
        end.last_number += 1;
        end.operations.insert(end.last_number, operation);
        Ok(end.last_number)
    }

    pub(super) fn complete(&mut self, link: Option<LinkId>, completion: Completion) {
        let Some((link, rail)) = link.and_then(|link| Some((link, self.ends.get(&link)?.rail))) else { return };
        let due = self.arrival_on(rail);
        self.ends.get_mut(&link).unwrap().completions.insert(due, completion);
    }

    /// The peer gets what has left already, and then the close.
    pub(super) fn close(&mut self, link: LinkId) {
        let Some(end) = self.ends.get_mut(&link).filter(|end| !end.is_closing) else { return };
        end.is_closing = true;
        let (Some(peer), rail, has_unfinished) = (end.peer.take(), end.rail, !end.operations.is_empty()) else {
            return;
        };
        let last_arrival = self.arrival_on(rail);
        if let Some(peer) = self.ends.get_mut(&peer).filter(|_| has_unfinished && !self.profile.completes_early) {
            peer.packets.drop_later_than(last_arrival);
        }
        self.deliver(peer, Packet::Close(CloseCause::Peer));
    }

    /// Loses what is in flight on every link of a rail, and all that follows. With `is_silent`, some ends are never told.
    /// Links that are dialled later work.
    pub fn break_rail(&mut self, rail: usize, is_silent: bool) {
        let now = self.clock.now();
        for end in self.ends.values_mut().filter(|end| end.rail == rail && !end.is_cut_off) {
            cover("a link breaks");
            (end.peer, end.is_cut_off) = (None, true);
            end.packets.drop_later_than(now);
            end.completions.drop_later_than(now);
            if !is_silent || self.random.one_in(3) {
                end.packets.insert(now + self.random.micros(5000), Packet::Close(failed(ErrorKind::Reset, &[])));
            }
        }
    }

    /// When a poll of this host will next find something.
    pub(super) fn next_due(&self, host: usize) -> Option<Instant> {
        let (adapter, now) = (&self.adapters[host], self.clock.now());
        let of_end = |end: &End| {
            let packet = self.next_packet_due(end);
            [packet, end.completions.next_due(), end.is_closing.then_some(now)]
        };
        let of_adapter = [adapter.requests.next_due(), adapter.closed_sockets.first().map(|_| now)];
        self.ends.values().filter(|end| end.host == host).flat_map(of_end).chain(of_adapter).flatten().min()
    }

    /// When traffic will wake one of this host's threads.
    pub fn next_wakeup(&self, host: usize, sleeper: Sleeper) -> Option<Instant> {
        self.next_due(host).filter(|_| self.adapters[host].sleepers.contains(&sleeper))
    }

    pub fn next_registration(&self) -> Option<Instant> {
        self.wakers.next_due()
    }

    pub fn finish_registrations(&mut self) {
        while let Some(waker) = self.wakers.pop_due(self.clock.now()) {
            waker.wake();
        }
    }
}
