//! What makes a listener a mesh member.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Notify;

use super::{Engine, ListenerId};
use crate::connection::{ConnectionId, Description};
use crate::error::closed;
use crate::protocol::{Member, MemberId, Roster};
use crate::{Address, Error, ErrorKind, Result};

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

pub(super) fn connected_anew() -> Error {
    Error::new(ErrorKind::Reset, "connection reset: the member has connected anew")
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

    /// Whether this mesh has a connection to the member, on which that has proved another certificate. A member only
    /// claims its id, so it could otherwise be sent what is meant for another.
    pub fn has_other_certificate(&self, mesh: ListenerId, peer: &Description) -> bool {
        let kept = || self.connection(self.mesh(mesh).ok()?.roster.get(&peer.member?.id)?).ok();
        kept().is_some_and(|kept| kept.description().peer_certificate != peer.peer_certificate)
    }

    /// A member that dials anew has given up its earlier connection, and so will never resume that.
    pub(super) fn drop_abandoned_connection(&mut self, new: ConnectionId) {
        let earlier = || {
            let entry = self.connections.get(new).filter(|entry| entry.connection.has_all_rails())?;
            let old = self.mesh(entry.listener?).ok()?.roster.get(&entry.connection.description().member?.id)?;
            let are_both_accepted = [old, new].iter().all(|id| self.connections.is_joinable(*id));
            (are_both_accepted && self.connection(old).ok()?.is_in_outage()).then_some(old)
        };
        if let Some(old) = earlier() {
            self.fail(old, connected_anew());
        }
    }

    pub(super) fn has_id_of_another_member(&self, id: ConnectionId) -> bool {
        let Some(entry) = self.connections.get(id) else { return false };
        entry.listener.is_some_and(|mesh| self.has_other_certificate(mesh, entry.connection.description()))
    }

    /// For [`Membership::member_at`].
    pub fn remember_member(&mut self, id: ListenerId, addresses: Vec<Address>, member: MemberId) {
        if let Some(mesh) = self.listeners.get_mut(id).and_then(|listener| listener.mesh.as_mut()) {
            mesh.dialled.insert(addresses, member);
        }
    }
}
