//! What the control plane does for listeners: opens and closes them, and answers their callers.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::Subject;
use super::directory::Stage;
use super::handshake::{LinkSettings, Opening};
use super::listeners::{CallerLimits, ListenerEvent, ListenerId};
use super::membership::Membership;
use super::state::Control;
use crate::connection::{ConnectionId, Joining};
use crate::error::closed;
use crate::link::{LinkRequest, ListenPlan, PollScope, QueueEvent, SocketId};
use crate::protocol::{Greeting, Handshake, MemberId, Refusal, Side};
use crate::tls::Tls;
use crate::{Address, ConnectionOptions, Protocol, Result};

/// How a caller is to be answered.
struct AcceptPlan {
    settings: LinkSettings,
    opening: Opening,
    joins: Option<ConnectionId>,
}

impl Control {
    /// Listens at each address. Returns the listener, and its addresses with the ports that were picked.
    pub fn listen(
        &mut self,
        plans: Vec<ListenPlan>,
        options: Arc<ConnectionOptions>,
        limits: CallerLimits,
    ) -> Result<(ListenerId, Vec<Address>)> {
        let request_size = if options.protocol == Protocol::Raw { 0 } else { Greeting::SIZE };
        let id = self.listeners.add(u64::from_le_bytes(self.context.random()?), options, limits)?;
        let mut addresses = Vec::new();
        for plan in plans {
            let move_policy = plan.move_policy.clone();
            let (sockets, address) =
                self.context.around.network.listen(plan, request_size).inspect_err(|_| self.release_listener(id))?;
            if let Some(listener) = self.listeners.get_mut(id) {
                listener.sockets.extend(sockets.into_iter().map(|socket| (socket, move_policy.clone())));
            }
            addresses.push(move_policy.advertise(address));
        }
        Ok((id, addresses))
    }

    /// Makes a listener a mesh member that others find at this address. Call this under the same lock as [`Self::listen`].
    pub fn join_mesh(&mut self, id: ListenerId, address: &Address) -> Result<MemberId> {
        let member = self.context.random()?;
        self.listeners.get_mut(id).ok_or_else(|| closed("the listener is closed"))?.mesh =
            Some(Membership::new(member, address));
        Ok(member)
    }

    pub(super) fn handle_socket_events(&mut self) {
        let mut events = VecDeque::new();
        self.context.around.network.queues().iter().for_each(|queue| queue.sockets.take_into(&mut events));
        for event in events {
            match event {
                QueueEvent::Request { socket, request, data } => self.handle_request(socket, *request, &data),
                QueueEvent::CannotAccept { socket, error } => self.listeners.handle_cannot_accept(socket, error),
                QueueEvent::SocketClosed(socket) => self.listeners.handle_socket_closed(socket),
                _ => {}
            }
        }
    }

    fn handle_request(&mut self, socket: SocketId, mut request: LinkRequest, data: &[u8]) {
        let answers = |id: &ListenerId| self.listeners.get(*id).is_some_and(|listener| listener.answers(data));
        let Some(listener) = self.listeners.owner_of(socket).filter(answers) else { return };
        let remote = request.remote.clone();
        if let Some(move_policy) = self.listeners.get(listener).and_then(|listener| listener.move_policy_of(socket)) {
            request.move_policy = move_policy.at(&remote);
        }
        let accepted = match self.plan_accept(listener, &request, data) {
            Ok(AcceptPlan { settings, opening, joins }) => {
                self.handshakes.make_room(&mut self.listeners, listener);
                self.handshakes.begin(&self.context, (request, settings, opening), joins, Some(listener), None)
            }
            Err(refusal) => {
                self.context.around.network.reject(request, &refusal.encode());
                Err(refusal.error())
            }
        };
        if let Err(error) = accepted {
            self.listeners.report(listener, ListenerEvent::Rejected(error.at(&remote)));
        }
    }

    fn plan_accept(&self, id: ListenerId, request: &LinkRequest, data: &[u8]) -> Result<AcceptPlan, Refusal> {
        let listener = self.listeners.get(id).ok_or(Refusal::NoResources)?;
        let first_rail =
            || LinkSettings::new(&listener.options, &self.context.options, &request.capabilities, 1, listener.member());
        if listener.options.protocol == Protocol::Raw {
            let has_room = !listener.is_full() && self.handshakes.caller_count(id) < listener.limits.max_connections;
            return if has_room {
                Ok(AcceptPlan { settings: first_rail(), opening: Opening::Raw(Side::Acceptor), joins: None })
            } else {
                Err(Refusal::Full)
            };
        }
        let theirs = Greeting::decode(data)?;
        let (settings, joins) = match theirs.joins() {
            Some(target) if target.listener != listener.name => return Err(Refusal::OtherListener),
            Some(target) => {
                let id = self.directory.find_joinable(target.cookie).ok_or(Refusal::NoSuchConnection)?;
                let terms = self.directory.join_terms(id).filter(|terms| terms.target == target);
                let terms = terms.ok_or(Refusal::NoSuchConnection)?;
                (terms.settings.clone(), Some(id))
            }
            None => (first_rail(), None),
        };
        let random = self.context.random().map_err(|_| Refusal::NoResources)?;
        let mut ours = theirs.answer(random, settings.secret.is_some(), listener.name).with_tls(settings.tls_mode());
        if request.move_policy.required().is_some() {
            ours.demand_move();
        }
        let tls = settings.tls.as_ref().map(Tls::accept).transpose().map_err(|_| Refusal::NoResources)?;
        let handshake = Handshake::new(Side::Acceptor, settings.secret.clone(), tls, ours, theirs)?;
        Ok(AcceptPlan { settings, opening: Opening::Accept(handshake.into()), joins })
    }

    /// Ends the listener's handshakes too. [`ListenerEvent::Closed`] follows.
    pub fn stop_listening(&mut self, id: ListenerId) {
        self.drain_listener(id);
        self.close_sockets(id);
    }

    /// As [`Self::stop_listening`], but the listener keeps its ports until its connections that can resume have closed. So an outage
    /// does not cut their closes short.
    pub fn drain_listener(&mut self, id: ListenerId) {
        self.catch_up_with_callers(id);
        let Some(listener) = self.listeners.get_mut(id).filter(|listener| !listener.is_stopped) else { return };
        (listener.is_stopped, listener.is_draining) = (true, true);
        listener.mesh.iter().for_each(|mesh| mesh.changed.notify_waiters());
        self.close_sockets_if_drained(id);
        self.handshakes.abandon_callers(&mut self.listeners, id);
        for connection in self.unready_connections(id) {
            self.directory.fail(connection, closed("the listener is closed"));
        }
    }

    /// A dialler may have begun to use a connection, though this end has yet to read the page that makes the connection ready.
    fn catch_up_with_callers(&mut self, id: ListenerId) {
        let look = self.context.poller().look(PollScope::All);
        self.context.around.network.queues().iter().for_each(|queue| _ = queue.poll(look.scope));
        for handshake in self.handshakes.callers_of(id) {
            self.handle_news(Subject::Handshake(handshake));
        }
        for connection in self.unready_connections(id) {
            self.directory
                .get(connection)
                .inspect(|entry| entry.connection.change_for_control(|it| _ = it.poll_links(look)));
            self.handle_news(Subject::Connection(connection));
        }
    }

    fn unready_connections(&self, id: ListenerId) -> Vec<ConnectionId> {
        let is_unready =
            |id: &ConnectionId| self.directory.get(*id).is_some_and(|entry| entry.stage != Stage::HandedOut);
        self.listeners
            .get(id)
            .into_iter()
            .flat_map(|listener| &listener.connections)
            .copied()
            .filter(is_unready)
            .collect()
    }

    pub(super) fn close_sockets_if_drained(&mut self, id: ListenerId) {
        let Some(listener) = self.listeners.get(id).filter(|listener| listener.is_draining) else { return };
        let may_resume = |id: &ConnectionId| {
            self.directory.is_joinable(*id)
                && self.directory.get(*id).is_some_and(|entry| entry.ask(|it| it.is_resumable()))
        };
        if !listener.connections.iter().any(may_resume) {
            self.close_sockets(id);
        }
    }

    fn close_sockets(&mut self, id: ListenerId) {
        if !self.listeners.close_sockets(id, &*self.context.around.network) {
            return;
        }
        self.handshakes.abandon_callers(&mut self.listeners, id);
        let connections = self.listeners.get(id).into_iter().flat_map(|listener| &listener.connections);
        for entry in connections.filter(|id| self.directory.is_joinable(**id)).filter_map(|id| self.directory.get(*id))
        {
            entry.connection.change_for_control(|connection| Joining(connection).stop_resuming());
        }
    }

    /// Forgets a listener, with the connections that nobody has taken from it.
    pub fn release_listener(&mut self, id: ListenerId) {
        self.stop_listening(id);
        let Some(listener) = self.listeners.remove(id) else { return };
        for event in listener.events {
            if let ListenerEvent::Connection(connection) = event {
                self.release(connection);
            }
        }
    }
}
