//! What a connection uses beside its links.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use crate::link::Network;
use crate::progress::Poller;
use crate::table::Id;

pub type ConnectionId = Id;

/// A page of up to this size is a request or a reply, not part of a stream.
pub const SMALL_PAGE: usize = 8 << 10;

pub struct Io {
    pub id: ConnectionId,
    /// When the clock was last read.
    pub now: Instant,
    pub network: Arc<dyn Network>,
    /// The connection's poller, for its clock, its staging memory and its bursts.
    pub poller: Arc<Poller>,
    /// For the connection's links. It schedules the connection and wakes no thread, as their events turn up in a poll.
    pub link_scheduler: Waker,
    /// For another thread that has finished or freed something which the connection waits for.
    pub waker: Waker,
}

impl Io {
    #[inline]
    pub fn read_clock(&mut self) {
        self.now = self.poller.platform.now();
    }
}

/// What a poll of a connection's links has brought.
#[derive(Clone, Copy, Default)]
pub struct Arrivals {
    pub events: usize,
    pub bytes: usize,
    /// Whether the latest page came through shared memory.
    pub is_local: bool,
    /// A bit for each rail whose link has closed.
    pub closed_rails: u8,
}
