//! A client's connection to one server: gives calls their channels.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::client_call::{Call, CallId, NewCall};
use super::counts::{CallCounts, Totals};
use super::places::{Lane, Places};
use super::request_tally::RequestTally;
use super::wire::*;
use crate::channels::{Body, BodyRef, Head, Open, Outbox};
use crate::protocol::{Ticket, violation};
use crate::{Address, ErrorKind, Result};

/// Asking the network costs several system calls, so a busy connection does it only this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// It holds from `add_session` until `handle_close`.
pub type SessionId = usize;

struct Channel {
    /// `None` once the call has been cancelled.
    call: Option<CallId>,
    lane: Lane,
    request_bytes: usize,
    /// That of its CALL, if the CALL did not leave at once.
    ticket: Option<Ticket>,
}

pub struct Session {
    pub outbox: Outbox,
    pub address: Address,
    pub peer_max_bytes: usize,
    /// Those of its server, across connections.
    pub totals: Arc<Totals>,
    /// What the server says.
    pub is_ready: bool,
    methods: HashMap<String, u16>,
    /// A call keeps its place until the server's last frame, even if it is cancelled.
    places: Places,
    /// The requests under way, which the server may have to hold.
    requests: RequestTally,
    /// By channel, less 1.
    channels: Slab<Channel>,
    checked_at: Instant,
    unsettled_calls: usize,
    is_draining: bool,
}

impl Session {
    pub fn new(address: &Address, totals: Arc<Totals>, outbox: Outbox, open: Open, now: Instant) -> Result<Self> {
        let (limit, names, is_ready) = read_server_additions(open.additions)?;
        Ok(Self {
            outbox,
            totals,
            is_ready,
            checked_at: now,
            address: address.clone(),
            peer_max_bytes: open.max_bytes,
            requests: RequestTally::new(names.len(), open.max_bytes),
            methods: names.into_iter().zip(0..=u16::MAX).collect(),
            places: Places::new(limit),
            channels: Slab::new(),
            unsettled_calls: 0,
            is_draining: false,
        })
    }

    pub fn load(&self) -> usize {
        self.places.len()
    }

    /// Whether its connection waits to be resumed.
    pub fn is_cut_off(&self) -> bool {
        self.outbox.link.is_in_outage()
    }

    pub fn add_calls_under_way(&self, counts: &mut CallCounts) {
        let waiting = self.calls().filter(|(_, channel)| self.unsent_call(*channel).is_some()).count();
        counts.waiting += waiting as u64;
        counts.running += (self.unsettled_calls - waiting) as u64;
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// Whether it could take a call to some method.
    pub fn has_room(&self) -> bool {
        !self.is_draining && !self.places.is_full()
    }

    pub fn has_room_for(&self, call: &NewCall) -> bool {
        self.has_room()
            && self
                .lane_of(call)
                .is_none_or(|lane| self.places.has_room_in(lane) && self.requests.has_room_for(lane.method))
    }

    fn lane_of(&self, call: &NewCall) -> Option<Lane> {
        Some(Lane { method: *self.methods.get(&call.method)?, is_stream: call.is_stream() })
    }

    /// Sends a call that it has room for, and returns its channel.
    pub fn start(&mut self, id: CallId, call: &mut Call, now: Instant) -> Result<u32> {
        let lane = self.lane_of(&call.terms).ok_or_else(|| call.error(ErrorKind::NoMethod, "does not exist"))?;
        check_size("request", call.terms.request_bytes, self.peer_max_bytes)?;
        // A call that went to a connection that has already ended could not be told from one that has run.
        if now > self.checked_at + CHECK_INTERVAL {
            self.checked_at = now;
            self.outbox.link.check_ended();
        }
        let (channel, frame) = (self.channels.vacant_key() as u32 + 1, call.take_frame(now));
        let ticket = self.outbox.send(Head::new(CALL, channel).with(lane.method), &frame);
        if let Some(ticket) = ticket {
            self.outbox.keep(ticket, frame);
        }
        self.channels.insert(Channel { call: Some(id), lane, request_bytes: call.terms.request_bytes, ticket });
        self.requests.change(lane.method, 0, call.terms.request_bytes);
        self.places.take(lane);
        self.unsettled_calls += 1;
        if call.has_request_ended {
            self.outbox.send(Head::new(END, channel), BodyRef::EMPTY);
        }
        Ok(channel)
    }

    /// `None` if the call has been cancelled.
    pub fn call_on(&self, channel: u32) -> Result<Option<CallId>> {
        let in_use = self.channels.get((channel as usize).wrapping_sub(1));
        Ok(in_use.ok_or_else(|| violation("a frame belongs to no call"))?.call)
    }

    /// Its calls that have not settled, with their channels.
    pub fn calls(&self) -> impl Iterator<Item = (CallId, u32)> {
        self.channels.iter().filter_map(|(index, channel)| Some((channel.call?, index as u32 + 1)))
    }

    /// The CALL of a channel that is in use, if it has not wholly left.
    pub fn unsent_call(&self, channel: u32) -> Option<&Body> {
        self.outbox.unsent(self.channels[channel as usize - 1].ticket?)
    }

    pub fn cancel(&mut self, channel: u32, reason: u16) {
        let ticket = self.channels[channel as usize - 1].ticket;
        let was_unsent = self.outbox.withdraw(channel).is_some_and(|first| Some(first) <= ticket);
        if was_unsent {
            return self.free(channel);
        }
        self.channels[channel as usize - 1].call = None;
        self.outbox.send(Head::new(CANCEL, channel).with(reason), BodyRef::EMPTY);
        self.unsettled_calls -= 1;
        self.close_if_drained();
    }

    pub fn handle_last_frame(&mut self, channel: u32) {
        self.outbox.withdraw(channel);
        self.free(channel);
    }

    fn free(&mut self, channel: u32) {
        let Channel { call, lane, request_bytes, .. } = self.channels.remove(channel as usize - 1);
        self.places.free(lane);
        self.requests.change(lane.method, request_bytes, 0);
        self.unsettled_calls -= usize::from(call.is_some());
        self.close_if_drained();
    }

    /// It takes no more calls, and closes when those that it has have settled.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.close_if_drained();
    }

    fn close_if_drained(&mut self) {
        if self.is_draining && self.unsettled_calls == 0 {
            self.outbox.finish();
        }
    }
}
