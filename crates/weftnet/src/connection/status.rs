//! What a connection shows of itself, and how it says that something has changed.

use std::ops::BitOrAssign;

use super::{Connection, Kind};
use crate::Address;
use crate::protocol::Member;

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
    /// The largest message that the peer accepts.
    pub max_message: usize,
    /// This end's receive window.
    pub window: usize,
    /// The bytes in a send buffer.
    pub buffer_size: usize,
    /// Since it opened, a redial has found another listener at the address of one of its rails.
    pub has_foreign_rail: bool,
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

/// How things stood at the last notices.
#[derive(Default)]
pub(super) struct Reported {
    status: Status,
    remote_changes: u64,
    rail_changes: u64,
    pub is_readable: bool,
}

impl Connection {
    pub fn status(&self) -> Status {
        let zero_copy_completed = self.sender.zero_copy.completed();
        let common = Status { zero_copy_completed, closed: self.is_closed, ..Status::default() };
        match &self.kind {
            Kind::Framed(framed) => Status {
                acknowledged: framed.session.sent().acknowledged,
                peer_ended: framed.session.is_peer_ended(),
                peer_blocked: framed.session.is_peer_blocked(),
                end_acknowledged: framed.session.is_end_acknowledged(),
                ..common
            },
            Kind::Raw(raw) => {
                let is_over = self.is_closed && self.failure().is_none();
                Status { acknowledged: raw.completed, peer_ended: is_over, end_acknowledged: is_over, ..common }
            }
        }
    }

    /// What has changed since the last call.
    pub fn take_notices(&mut self) -> Notices {
        let status = self.status();
        let mut has_flushed = false;
        while self.flush_targets.front().is_some_and(|target| *target <= status.acknowledged) {
            self.flush_targets.pop_front();
            has_flushed = true;
        }
        // An acknowledgement that nobody waits for wakes nobody.
        let has_other_change = Status { acknowledged: status.acknowledged, ..self.reported.status } != status;
        let remote_changes = self.as_framed().map_or(0, |framed| framed.remote_changes());
        let notices = Notices {
            readable: self.take_readable_notice(),
            writable: self.take_writable_notice(),
            status: has_flushed || has_other_change,
            remote_memory: remote_changes != self.reported.remote_changes,
            idle: false,
            streams: self.as_framed_mut().is_some_and(|framed| framed.gather_stream_news()),
            rails: self.rail_history.changes() != self.reported.rail_changes,
        };
        self.reported.status = status;
        self.reported.remote_changes = remote_changes;
        self.reported.rail_changes = self.rail_history.changes();
        notices
    }

    /// Whether the inbox has filled since its reader last heard of it.
    pub fn take_readable_notice(&mut self) -> bool {
        let was_readable = self.reported.is_readable;
        self.reported.is_readable = self.has_delivery();
        self.reported.is_readable && !was_readable
    }
}
