//! A client's connection to one server: gives calls their channels.

use std::collections::HashMap;
use std::time::Instant;

use slab::Slab;

use super::client_call::{Call, CallId, NewCall};
use super::places::{Lane, Places};
use super::wire::*;
use crate::frames::{Body, FrameWriter, Head, Open};
use crate::protocol::violation;
use crate::{Address, ErrorKind, Result};

pub struct Session {
    pub writer: FrameWriter,
    pub address: Address,
    pub peer_max_bytes: usize,
    methods: HashMap<String, u16>,
    /// A call keeps its place until the server's last frame, even if it is cancelled.
    places: Places,
    /// By channel, less 1. `None` is a cancelled call.
    channels: Slab<(Option<CallId>, Lane)>,
    unsettled_calls: usize,
    is_draining: bool,
}

impl Session {
    pub fn new(address: &Address, open: Open) -> Result<Self> {
        let (limit, names) = read_server_additions(open.additions)?;
        Ok(Self {
            writer: FrameWriter::default(),
            address: address.clone(),
            peer_max_bytes: open.max_bytes,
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

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    /// Whether it could take a call to some method.
    pub fn has_room(&self) -> bool {
        !self.is_draining && !self.places.is_full()
    }

    pub fn has_room_for(&self, call: &NewCall) -> bool {
        self.has_room() && self.lane_of(call).is_none_or(|lane| self.places.has_room_in(lane))
    }

    fn lane_of(&self, call: &NewCall) -> Option<Lane> {
        Some(Lane { method: *self.methods.get(&call.method)?, is_stream: call.is_stream() })
    }

    /// Sends a call that it has room for, and returns its channel.
    pub fn start(&mut self, id: CallId, call: &mut Call, now: Instant) -> Result<u32> {
        let lane = self.lane_of(&call.terms).ok_or_else(|| call.error(ErrorKind::NoMethod, "does not exist"))?;
        check_size("request", call.terms.request_bytes, self.peer_max_bytes)?;
        let channel = self.channels.insert((Some(id), lane)) as u32 + 1;
        self.places.take(lane);
        self.unsettled_calls += 1;
        self.writer.send(Head::new(CALL, channel).with(lane.method), call.take_frame(now));
        if call.has_request_ended {
            self.writer.send(Head::new(END, channel), Body::EMPTY);
        }
        Ok(channel)
    }

    /// `None` if the call has been cancelled.
    pub fn call_on(&self, channel: u32) -> Result<Option<CallId>> {
        let in_use = self.channels.get((channel as usize).wrapping_sub(1));
        Ok(in_use.ok_or_else(|| violation("a frame belongs to no call"))?.0)
    }

    /// Its calls that have not settled, with their channels.
    pub fn calls(&self) -> impl Iterator<Item = (CallId, u32)> {
        self.channels.iter().filter_map(|(index, (id, _))| Some(((*id)?, index as u32 + 1)))
    }

    pub fn cancel(&mut self, channel: u32, reason: u16) {
        let was_unsent = self.writer.discard(channel).contains(&CALL);
        if was_unsent {
            return self.free(channel);
        }
        self.channels[channel as usize - 1].0 = None;
        self.writer.send(Head::new(CANCEL, channel).with(reason), Body::EMPTY);
        self.unsettled_calls -= 1;
        self.close_if_drained();
    }

    pub fn handle_last_frame(&mut self, channel: u32) {
        self.writer.discard(channel);
        self.free(channel);
    }

    fn free(&mut self, channel: u32) {
        let (id, lane) = self.channels.remove(channel as usize - 1);
        self.places.free(lane);
        self.unsettled_calls -= usize::from(id.is_some());
        self.close_if_drained();
    }

    /// It takes no more calls, and closes when those that it has have settled.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.close_if_drained();
    }

    fn close_if_drained(&mut self) {
        if self.is_draining && self.unsettled_calls == 0 {
            self.writer.finish();
        }
    }
}
