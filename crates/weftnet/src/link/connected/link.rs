//! One connected endpoint and its posted receives.

use std::sync::Arc;

use super::blank::mark_blank;
use crate::fabric::{Domain, Endpoint, Errno, Limits, Operation};
use crate::link::{Capabilities, CloseCause};
use crate::memory::{SharedCache, Span, SpanMut, Target};
use crate::{Address, Result};

pub fn capabilities_of(limits: &Limits) -> Capabilities {
    Capabilities {
        max_message: limits.max_message,
        max_transfer: limits.max_message,
        max_gather: limits.parts,
        max_inject: limits.inject,
        send_depth: limits.link_send_depth(),
        receive_depth: limits.receive_depth,
        remote_data_bytes: limits.remote_data_bytes,
        completes_injects: !limits.is_tcp,
        buffers_messages: limits.is_tcp,
        receives_in_place: false,
        pins_memory: limits.pins_memory,
        has_device_writes: limits.has_device_writes,
        has_remote_memory: limits.has_device(),
        keeps_keys: true,
        exposes_sends: false,
        // `Info` asks for this order.
        orders_sends_after_writes: true,
        confirms_writes: limits.confirms_writes,
    }
}

pub struct LinkState {
    pub endpoint: Endpoint<Span, Target>,
    pub domain: Arc<Domain>,
    /// Its device and completion queue, by index.
    pub device: usize,
    pub queue: usize,
    pub local: Address,
    pub is_connected: bool,
    pub closing: Option<CloseCause>,
    pub send_depth: usize,
    pub sends: usize,
    /// 0 on a shared context.
    pub receive_depth: usize,
    pub receives: usize,
}

impl LinkState {
    pub fn takes_sends(&self) -> bool {
        self.closing.is_none() && self.sends < self.send_depth
    }

    pub fn shares_receives(&self) -> bool {
        self.receive_depth == 0
    }
}

/// Posts the buffers that `take` gives, and returns how many.
pub fn post_receives(
    endpoint: &mut Endpoint<Span, Target>,
    take: &dyn Fn() -> Option<SpanMut>,
    room: usize,
    domain: &Arc<Domain>,
    cache: &SharedCache,
) -> Result<usize> {
    let mut posted = 0;
    while posted < room
        && let Some(buffer) = take()
    {
        let buffer = cache.register(domain, mark_blank(buffer))?;
        match endpoint.post(Operation::Receive(buffer), 0) {
            Ok(()) => posted += 1,
            // There is room, so the peer has gone. The provider says so after what had arrived.
            Err(Errno::AGAIN) => break,
            Err(errno) => return Err(errno.during("fi_recv")),
        }
    }
    Ok(posted)
}
