//! Gives a new connection to its user once its rails have joined and, in a mesh, it has been picked. Also forgets one
//! that has closed.

use std::time::Duration;

use super::connections::Setup;
use super::mesh::connected_anew;
use super::timers::Timer;
use super::{Engine, ListenerEvent};
use crate::Address;
use crate::connection::{ConnectionId, Notices};
use crate::protocol::{RailId, Verdict};

/// Closing a mesh's duplicate at once could lose our hello, and its dialler would not learn whom it has reached.
const DUPLICATE_TIME: Duration = Duration::from_millis(100);

impl Engine {
    /// The dialler has opened all the rails that it will; `missing` are those that failed. A mesh's connection belongs
    /// to its listener from here on.
    pub fn finish_dialling(&mut self, id: ConnectionId, missing: Vec<(RailId, Address)>) {
        let Some(entry) = self.connections.get_mut(id) else { return };
        entry.connection.finish_joining(missing);
        if entry.listener.is_none() {
            // One that has closed already still has messages and an ending for its dialler.
            return self.hand_out(id);
        }
        if entry.connection.is_closed() {
            return self.release(id);
        }
        entry.is_unowned = true;
        if let Some(setup) = &mut entry.setup {
            setup.is_held = false;
        }
        self.io.read_clock();
        self.advance(id);
    }

    /// For a listener's connection that has not been handed out.
    pub(super) fn try_hand_out(&mut self, id: ConnectionId) {
        let is_impostor = self.has_id_of_another_member(id);
        if !is_impostor {
            self.drop_abandoned_connection(id);
        }
        let Some(entry) = self.connections.get_mut(id) else { return };
        let is_held = entry.setup.as_ref().is_none_or(|setup| setup.is_held);
        if is_held || !entry.connection.is_live() || !entry.connection.has_all_rails() {
            return;
        }
        let listener = entry.listener.and_then(|listener| self.listeners.get_mut(listener));
        let Some(listener) = listener.filter(|listener| !listener.is_stopped) else { return self.release(id) };
        let (Some(mesh), Some(member)) = (&mut listener.mesh, entry.connection.description().member) else {
            return self.hand_out(id);
        };
        let is_picked = entry.connection.is_picked_by_peer();
        let verdict = if is_impostor { Verdict::Duplicate } else { mesh.roster.judge(member, id, is_picked) };
        match verdict {
            Verdict::Wait => {}
            Verdict::Duplicate => {
                entry.setup = Some(Setup { deadline: Some(self.io.now + DUPLICATE_TIME), is_held: true })
            }
            Verdict::Keep { replaces, picked } => {
                mesh.changed.notify_waiters();
                if picked {
                    entry.connection.pick();
                }
                for old in replaces {
                    self.fail(old, connected_anew());
                }
                self.hand_out(id);
            }
        }
    }

    fn hand_out(&mut self, id: ConnectionId) {
        let Some(entry) = self.connections.get_mut(id) else { return };
        entry.setup = None;
        entry.is_unowned = false;
        entry.connection.hand_out();
        if let Some(listener) = entry.listener {
            self.listeners.report(listener, ListenerEvent::Connection(id));
        }
        self.io.read_clock();
        self.advance(id);
        // What happened before now went unreported.
        self.connections.notify(id, Notices { readable: true, status: true, ..Notices::default() });
    }

    pub(super) fn handle_connection_closed(&mut self, id: ConnectionId) {
        self.timers.cancel(Timer::Connection(id));
        self.connections.end_joins(id);
        self.leave_listener(id);
        let Some(entry) = self.connections.get_mut(id) else { return };
        if let Some(setup) = &mut entry.setup {
            setup.deadline = None;
        }
        if entry.is_unowned {
            self.connections.remove(id);
        }
    }

    fn leave_listener(&mut self, id: ConnectionId) {
        let Some(entry) = self.connections.get(id) else { return };
        let Some(listener_id) = entry.listener else { return };
        let Some(listener) = self.listeners.get_mut(listener_id) else { return };
        listener.connections.remove(&id);
        if let (Some(mesh), Some(member)) = (&mut listener.mesh, entry.connection.description().member) {
            mesh.handle_connection_closed(&member.id, id);
        } else if entry.setup.is_some() {
            self.listeners.report(listener_id, ListenerEvent::Rejected(entry.connection.closed_error()));
        }
        self.close_sockets_if_drained(listener_id);
    }
}
