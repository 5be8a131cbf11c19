//! Listeners: their sockets, their limits, and the events that they have for their host.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::membership::Membership;
use crate::connection::ConnectionId;
use crate::error::closed;
use crate::link::{MovePolicy, Network, SocketId};
use crate::progress::Signal;
use crate::protocol::{Greeting, Member};
use crate::table::{Id, Table};
use crate::worklist::Worklist;
use crate::{Address, ConnectionOptions, Error, Result};

/// Past this many connections that nobody has taken, callers are refused.
const BACKLOG: usize = 4096;
/// Past this many waiting events, failed handshakes are only logged.
const REPORTED_REJECTIONS: usize = 1024;

pub type ListenerId = Id;

/// Which callers a listener lets in.
#[derive(Clone, Copy, Debug)]
pub struct CallerLimits {
    pub max_connections: usize,
    /// Each caller waits for [`Control::decide`](super::Control::decide).
    pub asks_host: bool,
}

#[derive(Debug)]
pub enum ListenerEvent {
    /// It waits for [`Control::decide`](super::Control::decide).
    Caller {
        handshake: Id,
        remote: Address,
        metadata: Vec<u8>,
        certificate: Option<Vec<u8>>,
    },
    /// Whoever takes this must release the connection. A mesh reports those that it dialled, too.
    Connection(ConnectionId),
    Rejected(Error),
    /// Every port is free again.
    Closed,
}

pub struct Listener {
    /// It is random, and shows whether two addresses lead to one listener.
    pub name: u64,
    pub options: Arc<ConnectionOptions>,
    pub limits: CallerLimits,
    pub sockets: Vec<(SocketId, MovePolicy)>,
    /// It takes no new connections.
    pub is_stopped: bool,
    /// It has stopped, and keeps its sockets only for its connections to resume by.
    pub is_draining: bool,
    pub connections: BTreeSet<ConnectionId>,
    pub events: VecDeque<ListenerEvent>,
    /// Connections that its host has taken, and that wait for a user there.
    host_backlog: usize,
    pub mesh: Option<Membership>,
    /// It is raised when there are events, unless the host has a notice board.
    pub signal: Arc<Signal>,
}

impl Listener {
    pub fn is_full(&self) -> bool {
        self.connections.len() >= self.limits.max_connections || self.events.len() + self.host_backlog >= BACKLOG
    }

    /// Whether it answers a caller whose request has this private data.
    pub fn answers(&self, data: &[u8]) -> bool {
        !self.is_stopped
            || (self.is_draining && Greeting::decode(data).is_ok_and(|greeting| greeting.joins().is_some()))
    }

    /// What its first address says.
    pub fn move_policy(&self) -> Option<&MovePolicy> {
        self.sockets.first().map(|(_, policy)| policy)
    }

    pub fn move_policy_of(&self, socket: SocketId) -> Option<&MovePolicy> {
        self.sockets.iter().find(|(id, _)| *id == socket).map(|(_, policy)| policy)
    }

    pub fn member(&self) -> Option<Member> {
        self.mesh.as_ref().map(|mesh| mesh.roster.me)
    }
}

#[derive(Default)]
pub struct Listeners {
    all: Table<Listener>,
    pub with_events: Worklist,
}

impl Listeners {
    /// `name` must be random.
    pub fn add(&mut self, name: u64, options: Arc<ConnectionOptions>, limits: CallerLimits) -> Result<ListenerId> {
        let (sockets, connections, events, signal) = Default::default();
        let (is_stopped, is_draining, host_backlog, mesh) = (false, false, 0, None);
        self.all.insert_with(|_| {
            Ok(Listener {
                name,
                options,
                limits,
                sockets,
                is_stopped,
                is_draining,
                connections,
                events,
                host_backlog,
                mesh,
                signal,
            })
        })
    }

    pub fn remove(&mut self, id: ListenerId) -> Option<Listener> {
        self.all.remove(id)
    }

    pub fn next_event(&mut self, id: ListenerId) -> Option<ListenerEvent> {
        self.get_mut(id)?.events.pop_front()
    }

    pub fn set_host_backlog(&mut self, id: ListenerId, connections: usize) {
        self.get_mut(id).into_iter().for_each(|listener| listener.host_backlog = connections);
    }

    /// An error once the mesh is closed.
    pub fn mesh(&self, id: ListenerId) -> Result<&Membership> {
        self.get_open(id).and_then(|listener| listener.mesh.as_ref()).ok_or_else(|| closed("the mesh is closed"))
    }

    pub fn mesh_mut(&mut self, id: ListenerId) -> Option<&mut Membership> {
        self.get_mut(id)?.mesh.as_mut()
    }

    /// For a listener that has stopped. [`ListenerEvent::Closed`] follows. Returns false if its sockets are closing already.
    pub fn close_sockets(&mut self, id: ListenerId, network: &dyn Network) -> bool {
        let Some(listener) = self.get_mut(id).filter(|listener| listener.is_draining) else { return false };
        listener.is_draining = false;
        listener.sockets.iter().for_each(|(socket, _)| network.stop_listening(*socket));
        if listener.sockets.is_empty() {
            self.report(id, ListenerEvent::Closed);
        }
        true
    }

    pub fn get(&self, id: ListenerId) -> Option<&Listener> {
        self.all.get(id)
    }

    pub fn get_mut(&mut self, id: ListenerId) -> Option<&mut Listener> {
        self.all.get_mut(id)
    }

    pub fn get_open(&self, id: ListenerId) -> Option<&Listener> {
        self.all.get(id).filter(|listener| !listener.is_stopped)
    }

    pub fn owner_of(&self, socket: SocketId) -> Option<ListenerId> {
        self.all.iter().find(|(_, listener)| listener.move_policy_of(socket).is_some()).map(|(id, _)| id)
    }

    pub fn report(&mut self, id: ListenerId, event: ListenerEvent) {
        let Some(listener) = self.all.get_mut(id) else { return };
        if let ListenerEvent::Rejected(error) = &event {
            tracing::info!(%error, "a caller failed its handshake");
            if listener.events.len() >= REPORTED_REJECTIONS || listener.is_stopped {
                return;
            }
        }
        listener.events.push_back(event);
        self.with_events.push(id);
    }

    pub fn handle_cannot_accept(&mut self, socket: SocketId, error: Error) {
        tracing::warn!(%error, "callers are left waiting");
        if let Some(id) = self.owner_of(socket) {
            self.report(id, ListenerEvent::Rejected(error));
        }
    }

    pub fn handle_socket_closed(&mut self, socket: SocketId) {
        let Some(id) = self.owner_of(socket) else { return };
        let Some(listener) = self.all.get_mut(id) else { return };
        listener.sockets.retain(|(other, _)| *other != socket);
        if listener.sockets.is_empty() {
            self.report(id, ListenerEvent::Closed);
        }
    }
}
