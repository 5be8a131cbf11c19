//! One endpoint as a link: gives its messages the order that the fabric does not.
//!
//! The messages of each direction have consecutive tags, from a random one that their receiver has chosen. So each lands in
//! the receive that was posted for it however the fabric reorders them, and one for an earlier endpoint of the same address
//! lands nowhere.

use std::collections::VecDeque;

use super::opening::EndpointSlot;
use crate::fabric::{Errno, Limits, MAX_PARTS, Operation, Posted, RdmEndpoint};
use crate::link::{Capabilities, CloseCause, LinkId, QueueEvent};
use crate::memory::{Span, SpanMut, Staging, Target};
use crate::{ErrorKind, Result};

pub const RECEIVE_DEPTH: usize = 160;

/// A provider may take several exchanges over a longer message, and more such are likely to follow.
const SMALL_MESSAGE: usize = 8 << 10;

pub type Endpoint = RdmEndpoint<Span, Target>;

/// Whether a page's head and payload have to be copied into one buffer, as on cxi.
pub fn must_join_parts(limits: &Limits) -> bool {
    limits.parts < 2
}

pub fn capabilities_of(limits: &Limits) -> Capabilities {
    let joins_parts = must_join_parts(limits);
    let max_transfer = limits.max_message.min(if joins_parts { Staging::LARGEST } else { usize::MAX });
    Capabilities {
        max_message: limits.eager_limit.unwrap_or(max_transfer),
        max_transfer,
        max_gather: if joins_parts { MAX_PARTS } else { limits.parts },
        // What the provider turns away waits here, which an inject's bytes could not.
        max_inject: 0,
        send_depth: limits.link_send_depth(),
        receive_depth: RECEIVE_DEPTH.min(limits.receive_depth),
        remote_data_bytes: 0,
        completes_injects: true,
        buffers_messages: false,
        receives_in_place: false,
        pins_memory: limits.pins_memory,
        has_device_writes: limits.has_device_writes,
        has_remote_memory: limits.has_device(),
        // Some providers bind keys to an endpoint, and others have a domain for each.
        keeps_keys: false,
        exposes_sends: true,
        // No real fabric promises this order, so rxm and rxd go the way that those do. Only verbs, which cannot confirm a
        // write, must rely on it.
        orders_sends_after_writes: limits.orders_sends_after_writes && !limits.confirms_writes,
        confirms_writes: limits.confirms_writes,
    }
}

/// Operations with their tags. A provider may turn one away for no reason that a completion will end, such as a
/// connection of its own that it has yet to make.
#[derive(Default)]
struct Backlog(VecDeque<(Option<Posted<Span, Target>>, u32)>);

impl Backlog {
    fn post(&mut self, endpoint: &mut Endpoint) -> Result<(), Errno> {
        while let Some((operation, tag)) = self.0.front_mut() {
            match endpoint.post(operation, *tag) {
                Ok(()) => self.0.pop_front(),
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno),
            };
        }
        Ok(())
    }
}

pub struct EndpointLink {
    /// It closes before the buffers below are dropped.
    pub endpoint: Endpoint,
    _slot: EndpointSlot,
    pub capabilities: Capabilities,
    /// Unfinished sends, reads and writes.
    pub sends: usize,
    send_backlog: Backlog,
    receive_backlog: Backlog,
    next_send_tag: u32,
    /// That of the first of `receives`.
    next_arrival_tag: u32,
    /// One for each receive that has not been given out, with its message if that has come.
    receives: VecDeque<Option<SpanMut>>,
    failure: Option<Errno>,
}

impl EndpointLink {
    pub fn new(endpoint: Endpoint, slot: EndpointSlot, first_tag: u32) -> Self {
        Self {
            capabilities: capabilities_of(&endpoint.domain.limits),
            endpoint,
            _slot: slot,
            sends: 0,
            send_backlog: Backlog::default(),
            receive_backlog: Backlog::default(),
            next_send_tag: 0,
            next_arrival_tag: first_tag,
            receives: VecDeque::new(),
            failure: None,
        }
    }

    /// What the peer needs to reach it: its first tag, and its address.
    pub fn name(&self) -> Vec<u8> {
        [&self.next_arrival_tag.to_le_bytes(), &self.endpoint.address[..]].concat()
    }

    pub fn set_peer(&mut self, name: &[u8]) -> Result<()> {
        let (first_tag, address) = name.split_first_chunk().unwrap_or((&[0; 4], &[]));
        self.next_send_tag = u32::from_le_bytes(*first_tag);
        self.endpoint.set_peer(address)
    }

    pub fn has_room_to_send(&self) -> bool {
        self.sends < self.capabilities.send_depth
    }

    pub fn has_room_to_receive(&self) -> bool {
        self.receives.len() < self.capabilities.receive_depth
    }

    /// A failure shows at the next poll.
    pub fn post(&mut self, operation: Operation<Span, Target>, context: u64) {
        if matches!(operation, Operation::Receive(_)) {
            let tag = self.next_arrival_tag.wrapping_add(self.receives.len() as u32);
            self.receives.push_back(None);
            self.receive_backlog.0.push_back((Some(Posted { operation, context: tag.into() }), tag));
        } else {
            let tag = self.next_send_tag;
            self.next_send_tag = tag.wrapping_add(matches!(operation, Operation::Send { .. }).into());
            self.sends += 1;
            self.send_backlog.0.push_back((Some(Posted { operation, context }), tag));
        }
        self.post_backlogs();
    }

    fn post_backlogs(&mut self) {
        for backlog in [&mut self.receive_backlog, &mut self.send_backlog] {
            if self.failure.is_none() {
                self.failure = backlog.post(&mut self.endpoint).err();
            }
        }
    }

    /// Whether something may happen that its descriptor does not show, such as a provider's own retry.
    pub fn needs_polling(&self) -> bool {
        self.sends > 0 || !self.receive_backlog.0.is_empty() || self.failure.is_some()
    }

    /// Returns whether anything has finished, or else why it must close.
    pub fn poll(&mut self, id: LinkId, events: &mut Vec<QueueEvent>) -> Result<bool, CloseCause> {
        let Self { endpoint, sends, receives, next_arrival_tag, .. } = self;
        let mut longest = 0;
        let outcome = endpoint.read(|Posted { operation, context }, len| match operation {
            Operation::Receive(mut into) => {
                longest = longest.max(len);
                into.buffer.truncate(len);
                if let Some(place) = receives.get_mut((context as u32).wrapping_sub(*next_arrival_tag) as usize) {
                    *place = into.buffer.into_mut().ok();
                }
            }
            sent => {
                longest = longest.max(len_of(&sent));
                *sends -= 1;
                events.push(QueueEvent::Completed { link: id, context });
            }
        });
        if longest > SMALL_MESSAGE {
            events.push(QueueEvent::Transferring);
        }
        while let Some(buffer) = self.receives.front_mut().and_then(Option::take) {
            self.receives.pop_front();
            self.next_arrival_tag = self.next_arrival_tag.wrapping_add(1);
            events.push(QueueEvent::Received { link: Some(id), buffer, remote_data: None });
        }
        self.post_backlogs();
        self.failure.map_or(outcome, Err).map_err(close_cause)
    }
}

fn len_of(operation: &Operation<Span, Target>) -> usize {
    match operation {
        Operation::Send { parts, .. } => parts.iter().map(|part| part.buffer.len()).sum(),
        Operation::Receive(into) | Operation::Read { into, .. } => into.buffer.len(),
        Operation::Write { from, .. } => from.buffer.len(),
    }
}

fn close_cause(errno: Errno) -> CloseCause {
    match errno.kind() {
        ErrorKind::MessageSize => CloseCause::MessageTooLarge,
        ErrorKind::Reset => CloseCause::Peer,
        _ => CloseCause::Failed { error: errno.error(), rejection: Vec::new() },
    }
}
