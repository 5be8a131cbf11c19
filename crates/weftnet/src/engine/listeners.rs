//! Listeners: their sockets, their limits, and the events that they have for their host.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::Engine;
use super::mesh::Membership;
use super::worklist::Worklist;
use crate::connection::{Connection, ConnectionId};
use crate::error::closed;
use crate::protocol::{Greeting, Member};
use crate::table::{Id, Table};
use crate::transport::{LinkId, ListenPlan, MovePolicy, SocketId};
use crate::{Address, ConnectionOptions, Error, Protocol, Result};

/// Past this many connections that nobody has taken, callers are refused.
const BACKLOG: usize = 4096;
/// Past this many waiting events, failed handshakes are only logged.
const REPORTED_REJECTIONS: usize = 1024;

pub type ListenerId = Id;

/// Which callers a listener lets in.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub max_connections: usize,
    /// Each caller waits for [`Engine::decide`].
    pub asks_host: bool,
}

#[derive(Debug)]
pub enum ListenerEvent {
    /// It waits for [`Engine::decide`].
    Caller {
        link: LinkId,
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
    pub admission: Admission,
    sockets: Vec<(SocketId, MovePolicy)>,
    /// It takes no new connections.
    pub is_stopped: bool,
    /// It has stopped, and keeps its sockets only for its connections to resume by.
    pub is_draining: bool,
    /// Its callers' unfinished handshakes, oldest first.
    pub handshakes: VecDeque<LinkId>,
    pub connections: BTreeSet<ConnectionId>,
    events: VecDeque<ListenerEvent>,
    /// Connections that its host has taken, and that wait for a user there.
    host_backlog: usize,
    pub mesh: Option<Membership>,
}

impl Listener {
    pub fn is_full(&self) -> bool {
        self.connections.len() >= self.admission.max_connections || self.events.len() + self.host_backlog >= BACKLOG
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
    with_events: Worklist,
}

impl Listeners {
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

impl Engine {
    /// Listens at each address. Returns the listener, and its addresses with the ports that were picked.
    pub fn listen(
        &mut self,
        plans: Vec<ListenPlan>,
        options: Arc<ConnectionOptions>,
        admission: Admission,
    ) -> Result<(ListenerId, Vec<Address>)> {
        let request_size = if options.protocol == Protocol::Raw { 0 } else { Greeting::SIZE };
        let listener = Listener {
            name: u64::from_le_bytes(self.io.platform.random()?),
            options,
            admission,
            sockets: Vec::new(),
            is_stopped: false,
            is_draining: false,
            handshakes: VecDeque::new(),
            connections: BTreeSet::new(),
            events: VecDeque::new(),
            host_backlog: 0,
            mesh: None,
        };
        let id = self.listeners.all.insert_with(|_| Ok(listener))?;
        let mut addresses = Vec::new();
        for plan in plans {
            let move_policy = plan.move_policy.clone();
            let (sockets, address) =
                self.io.transport.listen(plan, request_size).inspect_err(|_| self.release_listener(id))?;
            if let Some(listener) = self.listeners.get_mut(id) {
                listener.sockets.extend(sockets.into_iter().map(|socket| (socket, move_policy.clone())));
            }
            addresses.push(move_policy.advertise(address));
        }
        Ok((id, addresses))
    }

    pub fn has_listener_events(&self) -> bool {
        !self.listeners.with_events.is_empty()
    }

    /// A listener that has had events since it was last given out.
    pub fn take_listener_with_events(&mut self) -> Option<ListenerId> {
        self.listeners.with_events.pop()
    }

    pub fn next_listener_event(&mut self, id: ListenerId) -> Option<ListenerEvent> {
        self.listeners.get_mut(id)?.events.pop_front()
    }

    pub fn set_host_backlog(&mut self, id: ListenerId, connections: usize) {
        if let Some(listener) = self.listeners.get_mut(id) {
            listener.host_backlog = connections;
        }
    }

    /// Ends its handshakes too. [`ListenerEvent::Closed`] follows.
    pub fn stop_listening(&mut self, id: ListenerId) {
        self.drain_listener(id);
        self.close_sockets(id);
    }

    /// The same, but it keeps its ports until its connections that can resume have closed, so that an outage does not cut
    /// their closes short.
    pub fn drain_listener(&mut self, id: ListenerId) {
        let Some(listener) = self.listeners.get_mut(id).filter(|listener| !listener.is_stopped) else { return };
        (listener.is_stopped, listener.is_draining) = (true, true);
        if let Some(mesh) = &listener.mesh {
            mesh.changed.notify_waiters();
        }
        let (handshakes, connections) = (listener.handshakes.clone(), listener.connections.clone());
        self.close_sockets_if_drained(id);
        for link in handshakes {
            self.abandon_handshake(link);
        }
        for connection in connections {
            if self.connections.get(connection).is_some_and(|entry| entry.setup.is_some()) {
                self.fail(connection, closed("the listener is closed"));
            }
        }
    }

    pub(super) fn close_sockets_if_drained(&mut self, id: ListenerId) {
        let Some(listener) = self.listeners.get(id).filter(|listener| listener.is_draining) else { return };
        let may_resume = |id: &ConnectionId| {
            self.connections.is_joinable(*id) && self.connection(*id).is_ok_and(Connection::is_resumable)
        };
        if !listener.connections.iter().any(may_resume) {
            self.close_sockets(id);
        }
    }

    fn close_sockets(&mut self, id: ListenerId) {
        let Some(listener) = self.listeners.get_mut(id).filter(|listener| listener.is_draining) else { return };
        listener.is_draining = false;
        for (socket, _) in &listener.sockets {
            self.io.transport.stop_listening(*socket);
        }
        let (handshakes, connections) = (listener.handshakes.clone(), listener.connections.clone());
        if listener.sockets.is_empty() {
            self.listeners.report(id, ListenerEvent::Closed);
        }
        for link in handshakes {
            self.abandon_handshake(link);
        }
        for connection in connections {
            if self.connections.is_joinable(connection) {
                self.update(connection, |connection, _| connection.stop_resuming()).ok();
            }
        }
    }

    /// Forgets a listener, with the connections that nobody has taken from it.
    pub fn release_listener(&mut self, id: ListenerId) {
        self.stop_listening(id);
        let Some(listener) = self.listeners.all.remove(id) else { return };
        for event in listener.events {
            if let ListenerEvent::Connection(connection) = event {
                self.release(connection);
            }
        }
    }
}
