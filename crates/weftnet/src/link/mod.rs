//! Carries bytes between two processes. Nothing above this module knows of libfabric.
//!
//! A [`Link`] belongs to its connection or handshake. A link in shared memory (`ring`) needs nothing else. libfabric's links report
//! through a [`Queue`], which several links may share: `connected` and `connectionless` are its two kinds of endpoint. A [`Network`]
//! listens and opens links, and `resolve.rs` says which addresses lead to which kind.
#![forbid(unsafe_code)]

mod capabilities;
mod connected;
mod connectionless;
mod device_link;
mod devices;
mod doorbells;
mod fallback;
mod gather;
mod host_network;
mod info;
mod interface;
mod moving;
mod network;
mod own_queue;
mod pools;
mod queue;
mod queue_event;
mod raw;
mod resolve;
pub mod ring;
mod shared_queue;
#[cfg(test)]
pub mod simulated;
mod sleep;

pub use capabilities::Capabilities;
pub use connected::ConnectedQueue;
pub use connectionless::{ConnectionlessProvider, TOO_MANY_ENDPOINTS, automatic_providers, connectionless_providers};
pub use device_link::{DeviceLink, LONGEST_HEAD};
pub use devices::Devices;
pub use doorbells::Doorbells;
pub use fallback::{Fallback, UNANSWERED_TIME, may_try_another};
pub use gather::join;
pub use host_network::HostNetwork;
pub use info::{EndpointRequest, LinkActivity, LinkId, LinkInfo, LinkRequest, OpenEndpoint, Receives};
pub use interface::{Link, LinkEvent, Look, OpenLink, Rest};
pub use moving::MovePolicy;
pub use network::{Network, Routing};
pub use pools::choose_send_pool;
pub use queue::{MAX_GATHER, PostError, Queue};
pub use queue_event::{CloseCause, QueueEvent, SocketId};
pub use raw::{RawLink, SendKey};
pub use resolve::{AUTO, Candidate, ListenPlan, candidates};
pub use shared_queue::{Mailbox, SharedQueue};
pub use sleep::{PollScope, Sleep};

/// Loads libfabric, if this is the first use. That takes a while, so the caller picks the thread.
pub fn load() -> crate::Result<()> {
    crate::log::print_if_asked();
    crate::fabric::load().map(drop)
}
