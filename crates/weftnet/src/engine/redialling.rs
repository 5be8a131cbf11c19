//! Tells a dialler which rails to dial again, and takes what it learns from that.

use tokio::sync::futures::OwnedNotified;

use super::Engine;
use crate::connection::ConnectionId;
use crate::protocol::RailId;
use crate::{Error, ErrorKind};

/// What a rail needs of its dialler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redial {
    NotNow,
    /// It is down beside a rail that is up.
    Due,
    /// The connection waits for it, against its deadline.
    Urgent,
    Never,
}

impl Engine {
    pub fn redial(&self, id: ConnectionId, rail: RailId) -> Redial {
        match self.connections.join_terms(id).and(self.connection(id).ok()) {
            None => Redial::Never,
            Some(connection) if !connection.lacks_rail(rail) => Redial::NotNow,
            Some(connection) if connection.is_in_outage() => Redial::Urgent,
            Some(_) => Redial::Due,
        }
    }

    /// Completes when one of the connection's links has closed, or it has. `None` if it has ended already.
    pub fn link_closed(&self, id: ConnectionId) -> Option<OwnedNotified> {
        self.connections.join_terms(id).map(|terms| terms.changed.clone().notified_owned())
    }

    /// Returns whether the rail is worth another try.
    pub fn handle_failed_join(&mut self, id: ConnectionId, rail: RailId, error: &Error) -> bool {
        let is_unknown_there = error.is_refusal() && error.kind() == ErrorKind::Reset;
        let Ok(connection) = self.connection_mut(id) else { return false };
        let has_joined_before = connection.last_address_of(rail).is_some();
        if !is_unknown_there {
            return has_joined_before || error.kind() != ErrorKind::Capability;
        }
        if !has_joined_before {
            // The rail has never joined, so its address is another peer's.
            connection.note_foreign_rail();
            return false;
        }
        if connection.is_in_outage() {
            self.fail(id, Error::new(ErrorKind::Reset, error.cause()));
        }
        true
    }
}
