//! How far a send has got.
//!
//! A send that would gain from a poll returns [`Interrupted::NeedsPoll`]. Its caller polls and calls again, and the call
//! starts from the top, so nothing that it has checked can have changed under it.

use super::Room;
use crate::Error;
use crate::error::closed;

pub enum SendOutcome {
    /// The message is in the open page.
    Packed,
    /// Its sender is to copy into this, and call again at once.
    NeedsCopy(Room),
    /// It is on its way.
    Queued,
    /// It, or the rest of it, found no room. A `writable` notice will follow.
    Blocked(Awaited),
}

/// What a send that found no room waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The peer's reader, to free this much of the window.
    Window(u64),
    Buffer,
    /// Room in a raw link's send queue.
    Link,
}

pub enum Interrupted {
    /// A poll may bring room.
    NeedsPoll,
    Failed(Error),
}

impl From<Error> for Interrupted {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// How often a send has polled since it last got a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    NotYet,
    Once,
    /// No poll is to follow. A second one has taken back the open pages of other connections, or the send cannot stop.
    Enough,
}

pub fn refused_by_peer() -> Error {
    closed("the peer has closed the connection, and takes no more messages")
}
