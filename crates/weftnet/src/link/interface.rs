//! What every link does.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Waker;

use super::{CloseCause, DeviceLink, Doorbells, LinkInfo, OpenEndpoint, PollScope, PostError, Sleep};
use crate::memory::{Span, SpanMut, VolatileSlice};
use crate::{Address, Result};

/// Carries whole messages to one peer, reliably and in order. No call blocks. Dropping a link closes it.
pub trait Link: Send {
    /// Says whom to wake when there may be events, and which poller's doorbells watch the link. A later call replaces both.
    fn attach(&mut self, waker: &Waker, doorbells: &Arc<Doorbells>) -> Result<()>;

    /// Sends a copy of `head`, and then the parts, as one message. The link keeps a clone of each part until it has left.
    /// A link that has completions gives `context` back in [`LinkEvent::Completed`].
    fn send(&mut self, head: &[u8], parts: &[Span], context: u64) -> Result<(), PostError>;

    /// Sends a copy of up to [`max_inject`](super::Capabilities::max_inject) bytes as one message. Returns false if the message has
    /// to go by [`Self::send`] instead.
    fn inject(&mut self, parts: &[VolatileSlice<'_>]) -> bool;

    /// Must follow each series of sends. The peer may not be woken before.
    fn flush(&mut self) {}

    /// Looks for what has happened. Call [`Self::next_event`] afterwards, until that gives `None`.
    fn poll(&mut self, look: Look);

    fn next_event(&mut self) -> Option<LinkEvent<'_>>;

    /// Whether the owner is to go on calling [`Self::poll`], because that is quicker than being woken.
    fn wants_polling(&self) -> bool;

    /// Sees that the next event wakes the owner. Returns how long the owner may leave the link alone.
    fn arm(&mut self, rest: Rest) -> Sleep;

    /// [`LinkEvent::Closed`] follows. What has not been sent, or has arrived and not been taken, may be lost.
    fn close(&mut self);

    /// Gives back memory that the link keeps in case it is needed again. An idle link gives back its buffers' memory too.
    fn trim(&mut self, is_idle: bool);

    /// Whether other links report through the same queue, so that it must stay with that queue's poller.
    fn shares_queue(&self) -> bool;

    /// For posted receives, registration and remote memory, which a link in shared memory does not have.
    fn device(&mut self) -> Option<&mut DeviceLink> {
        None
    }
}

pub enum LinkEvent<'a> {
    /// Until now the link may not have known its own address. A dialler gets the acceptor's private data.
    Connected { local: Address, data: Vec<u8> },
    /// A connectionless link waits for its peer's name.
    EndpointOpened(Box<OpenEndpoint>),
    /// Dropping the buffer returns it to its pool.
    Received(SpanMut),
    /// A message where it lies, which the peer can change at any moment. `payload` is empty, unless the sender has left the
    /// message's last part in a staging file.
    InPlace { page: VolatileSlice<'a>, payload: VolatileSlice<'a> },
    /// The send, read or write with this context has succeeded. An operation that fails closes its link.
    Completed(u64),
    /// A send that found no room is worth another try.
    Writable,
    /// The last event. The link has let go of all its buffers.
    Closed(CloseCause),
}

/// How a link is polled.
#[derive(Clone, Copy, Debug)]
pub struct Look {
    pub scope: PollScope,
    /// No thread sleeps on the link, so its peer need not wake anyone.
    pub is_spinning: bool,
}

/// Why a link is armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Its thread is about to sleep, and will poll it on waking. With [`PollScope::Data`], the link may miss something rare, so a
    /// poll with [`PollScope::All`] must follow within milliseconds.
    Sleep(PollScope),
    /// It will not be polled until it has woken its owner, though its thread may go on spinning.
    Dormant,
}

/// A link, with what it is and what it can do.
pub struct OpenLink {
    pub info: LinkInfo,
    pub link: Box<dyn Link>,
}

impl Deref for OpenLink {
    type Target = dyn Link;

    fn deref(&self) -> &Self::Target {
        &*self.link
    }
}

impl DerefMut for OpenLink {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.link
    }
}
