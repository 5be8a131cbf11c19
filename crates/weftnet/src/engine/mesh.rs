//! What makes a listener a mesh member.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Notify;

use super::{Engine, ListenerId};
use crate::connection::ConnectionId;
use crate::error::closed;
use crate::protocol::{Member, MemberId, Roster};
use crate::{Address, Result};

pub struct Membership {
    pub roster: Roster<ConnectionId>,
    /// Told when the roster changes, a connection that might have joined it closes, or the mesh does.
    pub changed: Arc<Notify>,
    /// Whom this end's dials have found, by the addresses as they were given.
    dialled: HashMap<Vec<Address>, MemberId>,
}

impl Membership {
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

impl Engine {
    /// Makes a listener a mesh member that others find at this address. Call this before the engine is next polled.
    pub fn join_mesh(&mut self, id: ListenerId, address: &Address) -> Result<MemberId> {
        let ip = address.host().split('%').next().and_then(|ip| ip.parse().ok()).unwrap_or([0; 4].into());
        let me = Member { id: self.io.platform.random()?, address: SocketAddr::new(ip, address.port()) };
        let listener = self.listeners.get_mut(id).ok_or_else(|| closed("the listener is closed"))?;
        listener.mesh = Some(Membership { roster: Roster::new(me), changed: Arc::default(), dialled: HashMap::new() });
        Ok(me.id)
    }

    /// An error once the mesh is closed.
    pub fn mesh(&self, id: ListenerId) -> Result<&Membership> {
        let listener = self.listeners.get_open(id);
        listener.and_then(|listener| listener.mesh.as_ref()).ok_or_else(|| closed("the mesh is closed"))
    }

    /// For [`Membership::member_at`].
    pub fn remember_member(&mut self, id: ListenerId, addresses: Vec<Address>, member: MemberId) {
        if let Some(mesh) = self.listeners.get_mut(id).and_then(|listener| listener.mesh.as_mut()) {
            mesh.dialled.insert(addresses, member);
        }
    }
}
