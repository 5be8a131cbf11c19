//! What makes a listener a mesh member.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::Address;
use crate::connection::ConnectionId;
use crate::protocol::{Member, MemberId, Roster};

pub struct Membership {
    pub roster: Roster<ConnectionId>,
    /// Told when the roster changes, a connection that might have joined it closes, or the mesh does.
    pub changed: Arc<Notify>,
    /// Whom this end's dials have found, by the addresses as they were given.
    dialled: HashMap<Vec<Address>, MemberId>,
}

impl Membership {
    /// For a member that others find at this address. `id` must be random.
    pub fn new(id: MemberId, address: &Address) -> Self {
        let ip = address.host().split('%').next().and_then(|ip| ip.parse().ok()).unwrap_or([0; 4].into());
        let me = Member { id, address: SocketAddr::new(ip, address.port()) };
        Self { roster: Roster::new(me), changed: Arc::default(), dialled: HashMap::new() }
    }

    /// For [`Self::member_at`].
    pub fn remember(&mut self, addresses: Vec<Address>, member: MemberId) {
        self.dialled.insert(addresses, member);
    }

    /// The member that was found there, while it is connected.
    pub fn member_at(&self, addresses: &[Address]) -> Option<MemberId> {
        self.dialled.get(addresses).copied().filter(|member| self.roster.get(member).is_some())
    }

    pub fn handle_connection_closed(&mut self, member: &MemberId, connection: ConnectionId) {
        self.roster.remove(member, connection);
        self.dialled.retain(|_, member| self.roster.get(member).is_some());
        self.changed.notify_waiters();
    }
}
