//! A count of bytes that one process advances and the other follows, with a flag by which the follower asks for its
//! doorbell. A ring has two: of what has been written, and of what has been read.
//!
//! The follower sets the flag and then looks at the count. The owner sets the count and then looks at the flag. With a
//! fence in each, at least one sees what the other has done, so no follower sleeps through a move.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU64, fence};

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub position: &'a AtomicU64,
    pub is_awaited: &'a AtomicU64,
}

impl Cursor<'_> {
    /// For its owner, when it is done with the bytes before `position`. Returns whether to ring the follower's doorbell.
    #[inline]
    #[must_use]
    pub fn publish(self, position: u64) -> bool {
        self.position.store(position, Release);
        fence(SeqCst);
        self.is_awaited.load(Relaxed) != 0 && self.is_awaited.swap(0, Relaxed) != 0
    }

    /// The peer may have put any number there.
    #[inline]
    pub fn load(self) -> u64 {
        self.position.load(Acquire)
    }

    /// Asks for the doorbell at the next move. The follower must [`Self::load`] once more before it sleeps.
    pub fn arm(self) {
        self.is_awaited.swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the owner has yet to answer [`Self::arm`].
    pub fn is_armed(self) -> bool {
        self.is_awaited.load(Relaxed) != 0
    }

    /// For a follower that polls. Returns false if the owner has answered already.
    pub fn disarm(self) -> bool {
        self.is_awaited.swap(0, Relaxed) != 0
    }
}
