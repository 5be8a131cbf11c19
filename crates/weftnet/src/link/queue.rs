//! Links that report through the same completion queues, as libfabric's do.

use std::os::fd::BorrowedFd;

use super::{LinkActivity, LinkId, PollScope, QueueEvent, Sleep};
use crate::memory::{Pool, Span, SpanMut, Target};
use crate::platform::Sleeper;
use crate::rma::RemoteAddress;
use crate::{Error, Result};

/// The most spans that any queue gathers into one message.
pub const MAX_GATHER: usize = crate::fabric::MAX_PARTS;

/// Why an operation was not posted.
pub enum PostError {
    /// Try again after the link's next event.
    Busy,
    Failed(Error),
}

/// A plain state machine: calls go in, none of which blocks, and [`Self::poll`] gives events out.
///
/// Each posted operation has a `context` of the caller's choice, which comes back in [`QueueEvent::Completed`] unless
/// the link closes first. The queue keeps a clone of the operation's spans until then. A call on a link that is closing or gone
/// does nothing, or says [`PostError::Busy`].
pub trait Queue: Send {
    /// Links that are closing count too.
    fn link_count(&self) -> usize;

    /// Gives a connectionless link the name of its peer's endpoint. The link can be used from then on.
    fn set_peer(&mut self, _link: LinkId, _peer_name: &[u8]) -> Result<()> {
        Ok(())
    }

    /// [`QueueEvent::Closed`] follows, after whatever had arrived. What has not been sent may be lost.
    fn close(&mut self, link: LinkId);

    /// Closes a connectionless link whose peer is known to have gone.
    fn close_after_peer(&mut self, link: LinkId) {
        self.close(link);
    }

    /// Registers a pool with a link's device now, so that a failure comes before any message depends on the pool.
    fn register_pool(&mut self, link: LinkId, pool: &Pool) -> Result<()>;

    /// Posts the buffers that `take` gives as receives, as far as the link has room.
    fn post_receives(&mut self, link: LinkId, take: &dyn Fn() -> Option<SpanMut>) -> Result<()>;

    /// Posts the free buffers of [`Receives::Shared`](super::Receives::Shared) again. Call this once received buffers have been dropped.
    fn post_shared_receives(&mut self) {}

    /// Sends the parts as one message. There is at least one, and at most [`max_gather`](super::Capabilities::max_gather).
    fn send(&mut self, link: LinkId, parts: &[&Span], remote_data: Option<u64>, context: u64) -> Result<(), PostError>;

    /// Sends one buffer of a pool, and takes it over. That spares a small message the cost of gathering.
    fn send_buffer(
        &mut self,
        link: LinkId,
        buffer: Span,
        remote_data: Option<u64>,
        context: u64,
    ) -> Result<(), PostError> {
        self.send(link, &[&buffer], remote_data, context)
    }

    /// Sends a copy of up to [`max_inject`](super::Capabilities::max_inject) bytes. The send has a completion only if the link
    /// [`completes_injects`](super::Capabilities::completes_injects).
    fn inject(&mut self, link: LinkId, bytes: &[u8], remote_data: Option<u64>, context: u64) -> Result<(), PostError>;

    /// Fills a target from the peer's memory.
    fn read(&mut self, link: LinkId, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError>;

    /// Writes the peer's memory. With `confirm`, on a link that [`confirms_writes`](super::Capabilities::confirms_writes), the write
    /// completes only when the bytes are there.
    fn write(
        &mut self,
        link: LinkId,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        context: u64,
    ) -> Result<(), PostError>;

    /// Makes progress once, and appends what has happened.
    fn poll(&mut self, scope: PollScope, events: &mut Vec<QueueEvent>);

    /// Readies the queue's descriptors to be slept on. With [`PollScope::Data`] they may wake the sleeper for nothing, or miss
    /// something rare, so a call with [`PollScope::All`] must follow within milliseconds.
    fn prepare_to_sleep(&mut self, scope: PollScope) -> Sleep;

    /// Says whether traffic is to wake this thread. The background thread is woken once for each call.
    fn watch(&mut self, sleeper: Sleeper, is_watched: bool);

    /// The descriptors of a queue that has no reactor, for its owner to watch.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// What the queue has seen of a link below the level of messages, if it can tell. It answers for a closed link until
    /// the next poll.
    fn activity(&self, _link: LinkId) -> Option<LinkActivity> {
        None
    }

    /// Gives the memory of an idle link's posted receives back to the system, if it can.
    fn trim_link(&mut self, _link: LinkId) {}

    /// Frees whatever else the queue keeps in case it is needed again.
    fn trim(&mut self) {}
}
