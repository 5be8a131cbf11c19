//! The control plane's state, and what it does for dials and for connections' news.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::admission::Admission;
use super::context::{Context, Subject};
use super::directory::{Directory, Stage, gone};
use super::handing_out::HandingOut;
use super::handshake::{HandshakeId, Handshakes, LinkSettings, Opening};
use super::listeners::{ListenerEvent, ListenerId, Listeners};
use crate::connection::{ConnectionId, Joining};
use crate::error::closed;
use crate::link::{LinkRequest, MovePolicy};
use crate::protocol::{Greeting, RailId, Side};
use crate::{Address, ConnectionOptions, Protocol, Result};

/// What to dial.
#[derive(Clone)]
pub struct Dial {
    pub options: Arc<ConnectionOptions>,
    /// As the user has named it, for its certificate.
    pub host: String,
    pub rail: RailId,
    /// How many rails the connection is to have.
    pub rails: usize,
    /// The connection that this is a further rail of. It may be in use, and the rail one that was lost.
    pub joins: Option<ConnectionId>,
    /// The listener of the mesh member that dials.
    pub mesh: Option<ListenerId>,
}

pub struct Control {
    pub listeners: Listeners,
    pub directory: Directory,
    pub(super) handshakes: Handshakes,
    pub(super) context: Context,
}

impl Control {
    pub(super) fn new(context: Context) -> Self {
        Self {
            listeners: Listeners::default(),
            directory: Directory::default(),
            handshakes: Handshakes::default(),
            context,
        }
    }

    pub(super) fn handle_news(&mut self, subject: Subject) {
        match subject {
            Subject::Sockets => self.handle_socket_events(),
            Subject::Connection(id) => self.review(id),
            Subject::Handshake(id) => {
                while self.handshakes.advance(&self.context, &mut self.listeners, id) {
                    let connection = self.admission(id).admit_or_ask_host();
                    connection.into_iter().for_each(|connection| self.review(connection));
                }
            }
        }
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.handshakes.next_timeout().into_iter().chain(self.directory.deadlines.next()).min()
    }

    pub(super) fn handle_timeouts(&mut self) {
        self.handshakes.handle_timeouts(&self.context, &mut self.listeners);
        self.directory.handle_timeouts(self.context.now);
    }

    fn admission(&mut self, id: HandshakeId) -> Admission<'_> {
        let Self { listeners, directory, handshakes, context } = self;
        Admission { id, context, handshakes, listeners, directory }
    }

    fn handing_out(&mut self) -> HandingOut<'_> {
        HandingOut { listeners: &mut self.listeners, directory: &mut self.directory, now: self.context.now }
    }

    /// Answers [`ListenerEvent::Caller`].
    pub fn decide(&mut self, id: HandshakeId, is_admitted: bool) {
        let connection = self.admission(id).decide(is_admitted);
        connection.into_iter().for_each(|connection| self.review(connection));
    }

    /// Acts on how a connection stands now.
    fn review(&mut self, id: ConnectionId) {
        let Some(entry) = self.directory.get(id) else { return };
        entry.join_terms.iter().for_each(|terms| terms.changed.notify_waiters());
        let is_closed = entry.connection.lock().is_closed();
        // Another thread may have polled a raw connection to its close, and its messages still need a reader.
        if entry.stage != Stage::HandedOut {
            self.handing_out().try_hand_out(id);
        }
        if is_closed {
            self.handle_connection_closed(id);
        }
    }

    fn handle_connection_closed(&mut self, id: ConnectionId) {
        self.directory.end_joins(id);
        self.directory.deadlines.set(&id, None);
        let Some(entry) = self.directory.get(id) else { return };
        if let Some((listener_id, listener)) = entry.listener.and_then(|id| Some((id, self.listeners.get_mut(id)?)))
            && listener.connections.remove(&id)
        {
            if let (Some(mesh), Some(member)) = (&mut listener.mesh, entry.connection.description.member) {
                mesh.handle_connection_closed(&member.id, id);
            } else if entry.stage != Stage::HandedOut {
                self.listeners.report(listener_id, ListenerEvent::Rejected(entry.connection.lock().closed_error()));
            }
            self.close_sockets_if_drained(listener_id);
        }
        if self.directory.get(id).is_some_and(|entry| entry.is_unowned) {
            self.directory.remove(id);
        }
    }

    /// Forgets a connection, destroying it if it is open.
    pub fn release(&mut self, id: ConnectionId) {
        let Some(entry) = self.directory.get_mut(id) else { return };
        entry.is_unowned = true;
        let is_closed = entry.connection.lock().is_closed();
        if is_closed {
            self.handle_connection_closed(id)
        } else {
            self.directory.fail(id, closed("the connection was dropped"))
        }
    }

    /// Returns the handshake, and where its outcome will come. On success that is the connection, which needs
    /// [`Self::finish_dialling`] or [`Self::release`].
    pub fn dial(
        &mut self,
        mut request: LinkRequest,
        dial: &Dial,
    ) -> Result<(HandshakeId, oneshot::Receiver<Result<ConnectionId>>)> {
        // Otherwise a pair of members would get one transport or another, by which of them dialled.
        if request.move_policy == MovePolicy::IfPossible
            && let Some(of_member) = dial.mesh.and_then(|mesh| self.listeners.get(mesh)?.move_policy())
        {
            request.move_policy = of_member.clone();
        }
        let (settings, join_target) = match dial.joins {
            Some(id) => {
                let terms = self.directory.join_terms(id).ok_or_else(gone)?;
                let (mut settings, target) = (terms.settings.clone(), terms.target);
                let begin = |mut joining: Joining<'_>| {
                    Result::<_>::Ok((joining.begin_join(dial.rail)?, joining.pages_received_on(dial.rail)))
                };
                (settings.hello.generation, settings.hello.pages_received) =
                    self.directory.get(id).ok_or_else(gone)?.ask(begin)?;
                (settings, Some(target))
            }
            None => {
                let member = dial.mesh.and_then(|mesh| self.listeners.get(mesh)?.member());
                (
                    LinkSettings::new(&dial.options, &self.context.options, &request.capabilities, dial.rails, member),
                    None,
                )
            }
        };
        let opening = if settings.options.protocol == Protocol::Raw {
            Opening::Raw(Side::Dialler)
        } else {
            let greeting =
                Greeting::new(self.context.random()?, settings.secret.is_some(), dial.rail as u8, join_target);
            Opening::Dial(greeting.with_tls(settings.tls_mode()), dial.host.clone())
        };
        let (reply, outcome) = oneshot::channel();
        let id =
            self.handshakes.begin(&self.context, (request, settings, opening), dial.joins, dial.mesh, Some(reply))?;
        Ok((id, outcome))
    }

    /// Whether the peer has yet to answer a dialled link at all.
    pub fn is_unanswered(&self, id: HandshakeId) -> bool {
        self.handshakes.get(id).is_some_and(|pending| pending.link_handshake.is_unanswered())
    }

    /// Gives up a handshake, unless it has finished.
    pub fn abandon_handshake(&mut self, id: HandshakeId) {
        self.handshakes.abandon(&mut self.listeners, id);
    }

    /// The dialler has opened all the rails that it will; `missing` are those that failed. A mesh's connection belongs
    /// to its listener from here on.
    pub fn finish_dialling(&mut self, id: ConnectionId, missing: Vec<(RailId, Address)>) {
        let Some(entry) = self.directory.get_mut(id) else { return };
        entry.connection.change_for_control(|connection| Joining(connection).finish_joining(missing));
        if entry.listener.is_none() {
            // A connection that has closed already still has messages and an ending for its dialler.
            return self.handing_out().hand_out(id);
        }
        (entry.is_unowned, entry.stage) = (true, Stage::Waiting);
        self.review(id);
    }
}
