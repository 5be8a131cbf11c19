//! What opens links, and memory to their peers.

use std::sync::Arc;

use super::{EndpointRequest, LinkInfo, LinkRequest, ListenPlan, OpenLink, Receives, SharedQueue, SocketId};
use crate::memory::{KeyRequest, PendingKeys, SharedCache};
use crate::rma::DeviceId;
use crate::{Address, Result};

/// How a new link's events are to reach its owner.
#[derive(Clone, Copy)]
pub struct Routing {
    /// On shared receives, the messages that begin with this number are the link's.
    pub cookie: Option<u64>,
    /// The owner would gain from being polled apart from other links.
    pub may_have_own_queue: bool,
}

/// A host's devices, real or simulated.
pub trait Network: Send + Sync {
    /// The queues that links share, which one poller must poll. The first has the events of listening sockets.
    fn queues(&self) -> Vec<Arc<SharedQueue>>;

    /// Returns the sockets and their address. `request_size` is how much private data callers usually send.
    fn listen(&self, plan: ListenPlan, request_size: usize) -> Result<(Vec<SocketId>, Address)>;

    /// [`QueueEvent::SocketClosed`](super::QueueEvent::SocketClosed) follows.
    fn stop_listening(&self, socket: SocketId);

    /// Dials or accepts, with private data for the peer. The link's first event says whether it has connected.
    fn open(&self, request: LinkRequest, receives: &Receives, data: &[u8], routing: Routing) -> Result<OpenLink>;

    /// Turns a caller down, with private data that says why.
    fn reject(&self, request: LinkRequest, data: &[u8]);

    /// Begins a link on a connectionless fabric, beside the link that its ends have met on. The new link's first event says whether
    /// it has opened, and what it is.
    fn open_endpoint(&self, request: EndpointRequest, met_on: &LinkInfo) -> Result<OpenLink>;

    /// Begins to make the keys with which peers on these devices can read or write some memory.
    fn register_for_peers(&self, devices: &[DeviceId], request: KeyRequest) -> Box<dyn PendingKeys>;

    fn registration_cache(&self) -> &SharedCache;

    /// Everything that is registered with its devices.
    fn registered_bytes(&self) -> usize;

    /// Gives up every device, once every link has closed.
    fn close(&self);
}
