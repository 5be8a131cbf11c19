//! Carries bytes between two processes. The engine and the `endpoint` API are its two clients, and nothing above it
//! knows of libfabric.
//!
//! `connected` and `connectionless` are libfabric's two kinds of endpoint, and `shm` is shared memory. `combined.rs` makes
//! one [`Transport`] of the three, and `resolve.rs` says which addresses lead to which.
#![forbid(unsafe_code)]

mod capabilities;
mod combined;
mod connected;
mod connectionless;
mod devices;
mod event;
mod fallback;
mod gather;
mod link;
mod moving;
mod pools;
mod raw;
mod resolve;
pub mod shm;
#[cfg(test)]
pub mod simulated;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

pub use capabilities::Capabilities;
pub use connectionless::{ConnectionlessProvider, TOO_MANY_ENDPOINTS, automatic_providers, connectionless_providers};
pub use devices::Devices;
pub use event::{CloseCause, TransportEvent};
pub use fallback::{Fallback, UNANSWERED_TIME, may_try_another};
pub use gather::join;
pub use link::{EndpointRequest, Link, LinkActivity, LinkId, LinkRequest, OpenEndpoint, Receives};
pub use moving::MovePolicy;
pub use pools::choose_send_pool;
pub use raw::{RawLink, SendKey};
pub use resolve::{AUTO, Candidate, ListenPlan, candidates};

pub use crate::fabric::environment_hint;
use crate::memory::{KeyRequest, PendingKeys, Pool, RegistrationCache, Span, SpanMut, Target, VolatileSlice};
use crate::platform::{Reactor, Sleeper};
use crate::rma::{DeviceId, RemoteAddress};
use crate::table::Id;
use crate::{Address, Error, ErrorKind, Result};

/// Names one listening port of one provider.
pub type SocketId = Id;

/// The most spans that any transport gathers into one message.
pub const MAX_GATHER: usize = crate::fabric::MAX_PARTS;

/// Gets a message where it lies, in two parts. The second is empty, unless the sender has left its last span in a staging file.
pub type InPlaceHandler<'a> = dyn FnMut(VolatileSlice<'_>, VolatileSlice<'_>) -> ControlFlow<()> + 'a;

/// Why an operation was not posted.
pub enum PostError {
    /// Try again after the next completion, or [`TransportEvent::Writable`].
    Busy,
    Failed(Error),
}

/// How much a poll looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollScope {
    /// Messages and completions. This is the poll of a thread that spins.
    Data,
    /// Also links that have come or gone, which costs a system call more.
    All,
}

/// Whether a thread that has nothing to do may sleep on the reactor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// No: it must poll again.
    NotYet,
    /// This long, and not on its descriptors: they would wake it for nothing.
    ByTheClock(Duration),
    /// No longer than this, as something may come that no descriptor shows.
    AtMost(Duration),
    UntilWoken,
}

impl Sleep {
    pub fn limit(self) -> Option<Duration> {
        match self {
            Self::NotYet => Some(Duration::ZERO),
            Self::ByTheClock(limit) | Self::AtMost(limit) => Some(limit),
            Self::UntilWoken => None,
        }
    }

    pub fn uses_descriptors(self) -> bool {
        matches!(self, Self::AtMost(_) | Self::UntilWoken)
    }

    /// The sleep that suits two transports.
    fn and(self, other: Self) -> Self {
        match self.limit().into_iter().chain(other.limit()).min() {
            _ if self == Self::NotYet || other == Self::NotYet => Self::NotYet,
            Some(limit) if self.uses_descriptors() && other.uses_descriptors() => Self::AtMost(limit),
            Some(limit) => Self::ByTheClock(limit),
            None => Self::UntilWoken,
        }
    }
}

/// Reliable links that carry whole messages in order, as a plain state machine: calls go in, none of which blocks, and
/// [`Self::poll`] gives events out.
///
/// Each posted operation has a `context` of the caller's choice, which comes back in [`TransportEvent::Completed`] unless
/// the link closes first. The transport keeps a clone of its spans until then. A call on a link that is closing or gone
/// does nothing, or says [`PostError::Busy`]. A link that receives in place copies each send during the call, and has no
/// completions.
pub trait Transport: Send {
    /// Returns the sockets and their address. `request_size` is how much private data callers usually send.
    fn listen(&mut self, plan: ListenPlan, request_size: usize) -> Result<(Vec<SocketId>, Address)>;

    /// [`TransportEvent::SocketClosed`] follows.
    fn stop_listening(&mut self, socket: SocketId);

    /// Dials or accepts, with private data for the peer. [`TransportEvent::Connected`] or [`TransportEvent::Closed`]
    /// follows.
    fn open(&mut self, request: LinkRequest, receives: &Receives, data: &[u8]) -> Result<Link>;

    /// Makes a link in shared memory, beside the one that its ends have met on. It is connected already.
    fn open_shared(&mut self, _channel: shm::Channel, _met_on: &Link) -> Result<Link> {
        Err(Error::new(ErrorKind::NoProvider, "this transport has no shared memory"))
    }

    /// Begins a link on a connectionless fabric, beside the one that its ends have met on.
    /// [`TransportEvent::EndpointOpened`] or [`TransportEvent::Closed`] follows.
    fn open_endpoint(&mut self, _request: EndpointRequest, _met_on: &Link) -> Result<LinkId> {
        Err(Error::new(ErrorKind::NoProvider, "this transport has no connectionless fabric"))
    }

    /// Gives such a link the name of its peer's endpoint. It can be used from then on.
    fn connect_endpoint(&mut self, _link: LinkId, _peer_name: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Closes the link that two ends have met on, as soon as the one that they have moved to has no more use for it.
    fn retire(&mut self, met_on: LinkId, _moved_to: LinkId) {
        self.close(met_on);
    }

    /// Turns a caller down, with private data that says why. Dropping its request does the same with none.
    fn reject(&mut self, request: LinkRequest, data: &[u8]);

    /// [`TransportEvent::Closed`] follows, after whatever had arrived. What has not been sent may be lost.
    fn close(&mut self, link: LinkId);

    /// Registers a pool with a link's device now, so that a failure comes before any message depends on it.
    fn register_pool(&mut self, link: LinkId, pool: &Pool) -> Result<()>;

    /// Posts the buffers that `take` gives as receives, as far as the link has room.
    fn post_receives(&mut self, link: LinkId, take: &dyn Fn() -> Option<SpanMut>) -> Result<()>;

    /// Posts the free buffers of [`Receives::Shared`] again. Call this once received buffers have been dropped.
    fn post_shared_receives(&mut self);

    /// Shows `handle` the messages that wait on a [`TransportEvent::Readable`] link, until it breaks. The peer can change
    /// their bytes at any moment.
    fn receive_in_place(&mut self, _link: LinkId, _handle: &mut InPlaceHandler<'_>) {}

    /// On a link that receives in place, this must follow each burst of sends. The peer may not be woken before.
    fn end_burst(&mut self, _link: LinkId) {}

    /// Sends the parts as one message. There is at least one, and at most [`Capabilities::max_gather`] unless the link
    /// receives in place.
    fn send(&mut self, link: LinkId, parts: &[&Span], remote_data: Option<u64>, context: u64) -> Result<(), PostError>;

    /// The same for one buffer of a pool, which it takes over. That spares a small message the cost of gathering.
    fn send_buffer(
        &mut self,
        link: LinkId,
        buffer: Span,
        remote_data: Option<u64>,
        context: u64,
    ) -> Result<(), PostError> {
        self.send(link, &[&buffer], remote_data, context)
    }

    /// Sends a copy of up to [`Capabilities::max_inject`] bytes. It completes only if [`Capabilities::completes_injects`].
    fn inject(&mut self, link: LinkId, bytes: &[u8], remote_data: Option<u64>, context: u64) -> Result<(), PostError>;

    /// Fills a target from the peer's memory.
    fn read(&mut self, link: LinkId, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError>;

    /// Writes the peer's memory. With `confirm`, it completes only when the bytes are there, if
    /// [`Capabilities::confirms_writes`].
    fn write(
        &mut self,
        link: LinkId,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        context: u64,
    ) -> Result<(), PostError>;

    /// Begins to make the keys with which peers on these devices can read or write some memory.
    fn register_for_peers(&mut self, devices: &[DeviceId], request: KeyRequest) -> Box<dyn PendingKeys>;

    fn registration_cache(&mut self) -> &mut RegistrationCache;

    /// Everything that is registered with its devices.
    fn registered_bytes(&self) -> usize;

    /// Makes progress once, and appends what has happened.
    fn poll(&mut self, scope: PollScope, events: &mut Vec<TransportEvent>);

    /// Readies its descriptors to be slept on. With [`PollScope::Data`] they may wake the sleeper for nothing, or miss
    /// something rare, so a call with [`PollScope::All`] must follow within milliseconds.
    fn prepare_to_sleep(&mut self, scope: PollScope) -> Sleep;

    /// Says whether traffic is to wake this thread. The background thread is woken once for each call.
    fn watch(&mut self, sleeper: Sleeper, is_watched: bool);

    /// What it has seen of a link below the level of messages, if it can tell. It answers for one that has closed until
    /// the next poll.
    fn activity(&self, _link: LinkId) -> Option<LinkActivity> {
        None
    }

    /// Gives the memory of an idle link's posted receives or ring back to the system, if it can.
    fn trim_link(&mut self, _link: LinkId) {}

    /// Frees whatever else it keeps in case it is needed again. Once its reactor has closed, that is every device and link.
    fn trim(&mut self) {}
}

/// libfabric alone, for links that never move. Its devices are opened as they are first used.
pub fn open_connected(reactor: &Arc<Reactor>, registration_cache_bytes: usize, can_sleep: bool) -> Box<dyn Transport> {
    let transport = connected::ConnectedTransport::new(reactor.clone(), registration_cache_bytes, Devices::default());
    Box::new(if can_sleep { transport } else { transport.never_sleeping() })
}

/// Every transport of this host.
pub fn open(reactor: &Arc<Reactor>, registration_cache_bytes: usize, devices: &Devices) -> Box<dyn Transport> {
    Box::new(combined::CombinedTransport::new(reactor, registration_cache_bytes, devices))
}

/// Loads libfabric, if this is the first use. That takes a while, so the caller picks the thread.
pub fn load() -> Result<()> {
    crate::log::print_if_asked();
    crate::fabric::load().map(drop)
}
