//! What a connection shows of itself, and how it says that something has changed.

use std::ops::BitOrAssign;

use crate::Address;
use crate::protocol::{Member, Pattern};

/// What is fixed when a connection opens.
#[derive(Clone, Debug)]
pub struct Description {
    /// The same at both ends, unless it is raw.
    pub id: String,
    /// What carries its first rail.
    pub transport: String,
    pub local: Address,
    pub remote: Address,
    pub peer_metadata: Vec<u8>,
    /// As DER.
    pub peer_certificate: Option<Vec<u8>>,
    /// What both ends' options allow.
    pub sends: bool,
    pub receives: bool,
    pub sends_from_shared_pool: bool,
    pub pattern: Pattern,
    /// At the end that has dialled, it names the listener, and so shows whether two addresses lead to one peer.
    pub listener: u64,
    /// The largest message that the peer accepts.
    pub max_message: usize,
    /// This end's receive window.
    pub window: usize,
    /// The bytes in a send buffer.
    pub buffer_size: usize,
    /// The peer, if it is a mesh member.
    pub member: Option<Member>,
}

/// What calls wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// How many messages the peer is known to have.
    pub acknowledged: u64,
    /// How many zero-copy sends are done with their memory.
    pub zero_copy_completed: u64,
    /// No message will come beyond those in the inbox.
    pub peer_ended: bool,
    /// The peer has a message that it cannot send until more is read.
    pub peer_blocked: bool,
    pub end_acknowledged: bool,
    /// Every link has closed.
    pub closed: bool,
}

/// What has changed on a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notices {
    /// The inbox is no longer empty.
    pub readable: bool,
    /// A send or an acquire that found no room is worth another try.
    pub writable: bool,
    /// Its [`Status`] has changed in a way that someone may wait for.
    pub status: bool,
    /// A transfer has moved, or an exposure has ended.
    pub remote_memory: bool,
    /// It is idle, and only the thread that writes its open page can trim it.
    pub idle: bool,
    /// A rail has gone down or come up.
    pub rails: bool,
    /// There is news of the messages that wait on its streams.
    pub streams: bool,
}

impl Notices {
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl BitOrAssign for Notices {
    fn bitor_assign(&mut self, other: Self) {
        self.readable |= other.readable;
        self.writable |= other.writable;
        self.status |= other.status;
        self.remote_memory |= other.remote_memory;
        self.idle |= other.idle;
        self.rails |= other.rails;
        self.streams |= other.streams;
    }
}
