//! A link, and what it is opened from.

use std::any::Any;
use std::sync::Arc;

use super::{Capabilities, MovePolicy};
use crate::Address;
use crate::memory::{Pool, PoolSize};
use crate::rma::DeviceId;
use crate::table::Id;

pub type LinkId = Id;

/// What a link is and what it can do. A link is one TCP socket, verbs queue pair, endpoint or pair of rings.
#[derive(Clone, Debug)]
pub struct LinkInfo {
    /// Its name in its queue, if it has one.
    pub id: LinkId,
    /// What carries it. If it has moved, its addresses name another provider: the one that its ends met over.
    pub transport: String,
    pub local: Address,
    pub remote: Address,
    pub device: DeviceId,
    pub capabilities: Capabilities,
}

/// What a link can be opened from: a route to dial, or a caller's request.
pub struct LinkRequest {
    pub remote: Address,
    /// Those that the link will have.
    pub capabilities: Capabilities,
    /// What this end's address allows. A caller's request says `Never`, as it is its listener that knows.
    pub move_policy: MovePolicy,
    /// Only the network that made it can read this.
    pub(super) details: Box<dyn Any + Send>,
}

/// What a connectionless link is opened from.
pub struct EndpointRequest {
    pub provider: String,
    /// It picks the device, where there are several.
    pub rail: usize,
    /// This end has not named the provider, so it is held to a number of endpoints.
    pub is_automatic: bool,
}

/// A connectionless link that has yet to be given its peer.
pub struct OpenEndpoint {
    pub link: LinkInfo,
    /// What the peer needs to reach it.
    pub name: Vec<u8>,
    /// How many devices a connection's rails could be spread over.
    pub device_count: usize,
}

/// Where a link's receives come from.
pub enum Receives {
    /// Its own buffers. `first` is posted before the link connects, and there is room for `depth` in all.
    Own { first: Arc<Pool>, depth: usize },
    /// Buffers that the device's links share. The first such link makes them, with this size.
    Shared(PoolSize),
}

/// Shows that a link is moving while no message or write has finished.
pub type LinkActivity = crate::fabric::SocketActivity;
