//! Gives a new connection to its user once its rails have joined and, in a mesh, it has been picked.

use std::time::{Duration, Instant};

use super::directory::{Directory, Stage};
use super::listeners::{ListenerEvent, ListenerId, Listeners};
use crate::connection::{Connection, ConnectionId, Description, Joining};
use crate::error::closed;
use crate::protocol::Verdict;
use crate::tls::Holder;
use crate::{Error, ErrorKind};

/// Closing a mesh's duplicate at once could lose our hello, and its dialler would not learn whom it has reached.
const DUPLICATE_TIME: Duration = Duration::from_millis(100);

pub struct HandingOut<'a> {
    pub listeners: &'a mut Listeners,
    pub directory: &'a mut Directory,
    pub now: Instant,
}

impl HandingOut<'_> {
    /// For a connection that has not been handed out. Call this again whenever the connection has changed.
    pub fn try_hand_out(&mut self, id: ConnectionId) {
        let Some(entry) = self.directory.get(id) else { return };
        let (connection, listener_id) = (entry.connection.clone(), entry.listener);
        let description = &connection.description;
        let is_impostor =
            listener_id.is_some_and(|mesh| has_other_certificate(self.listeners, self.directory, mesh, description));
        let (is_ready, is_picked) = entry.ask(|joining| (joining.is_ready(), joining.is_picked_by_peer()));
        let stage = entry.stage;
        if is_ready && !is_impostor {
            self.drop_abandoned_connection(id);
        }
        if stage != Stage::Waiting || !is_ready {
            return;
        }
        let listener = listener_id.and_then(|listener| self.listeners.get_mut(listener));
        let Some(listener) = listener.filter(|listener| !listener.is_stopped) else {
            return self.directory.fail(id, closed("the connection was dropped"));
        };
        let (Some(mesh), Some(member)) = (&mut listener.mesh, description.member) else { return self.hand_out(id) };
        match if is_impostor { Verdict::Duplicate } else { mesh.roster.judge(member, id, is_picked) } {
            Verdict::Wait => {}
            Verdict::Duplicate => {
                self.directory.get_mut(id).into_iter().for_each(|entry| entry.stage = Stage::Held);
                self.directory.deadlines.set(&id, Some(self.now + DUPLICATE_TIME));
            }
            Verdict::Keep { replaces, picked } => {
                mesh.changed.notify_waiters();
                if picked {
                    connection.change_for_control(|connection| Joining(connection).pick());
                }
                replaces.into_iter().for_each(|old| self.directory.fail(old, connected_anew()));
                self.hand_out(id);
            }
        }
    }

    pub fn hand_out(&mut self, id: ConnectionId) {
        self.directory.deadlines.set(&id, None);
        let Some(entry) = self.directory.get_mut(id) else { return };
        (entry.stage, entry.is_unowned) = (Stage::HandedOut, false);
        entry.connection.change_for_control(Connection::hand_out);
        if let Some(listener) = entry.listener {
            self.listeners.report(listener, ListenerEvent::Connection(id));
        }
    }

    /// A member that dials anew has given up its earlier connection, and so will never resume that.
    fn drop_abandoned_connection(&mut self, new: ConnectionId) {
        let mut drop_earlier = || {
            let entry = self.directory.get(new)?;
            let (member, mesh) =
                (entry.connection.description.member?, self.listeners.get_mut(entry.listener?)?.mesh.as_mut()?);
            let old = mesh.roster.get(&member.id)?;
            let are_both_accepted = [old, new].iter().all(|id| self.directory.is_joinable(*id));
            if are_both_accepted && self.directory.connection(old).ok()?.lock().is_in_outage() {
                self.directory.fail(old, connected_anew());
                // The news of that close comes too late for the new connection, which is judged next.
                mesh.handle_connection_closed(&member.id, old);
            }
            Some(())
        };
        drop_earlier();
    }
}

/// Whether this mesh has a connection to the member, on which the member has proved the certificate of another holder. A member only
/// claims its id, so it could otherwise be sent what is meant for another.
pub fn has_other_certificate(
    listeners: &Listeners,
    directory: &Directory,
    mesh: ListenerId,
    peer: &Description,
) -> bool {
    let kept = || directory.connection(listeners.mesh(mesh).ok()?.roster.get(&peer.member?.id)?).ok();
    let holder = |peer: &Description| peer.peer_certificate.as_deref().map(Holder::of);
    kept().is_some_and(|kept| holder(&kept.description) != holder(peer))
}

fn connected_anew() -> Error {
    Error::new(ErrorKind::Reset, "connection reset: the member has connected anew")
}
