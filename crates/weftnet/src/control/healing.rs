//! Tells a dialler which rails to dial again, and takes what it learns from that.

use tokio::sync::futures::OwnedNotified;

use super::directory::Directory;
use crate::connection::{ConnectionId, Joining};
use crate::protocol::{RailId, Refusal};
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

impl Directory {
    pub fn redial(&self, id: ConnectionId, rail: RailId) -> Redial {
        let Some(entry) = self.join_terms(id).and(self.get(id)) else { return Redial::Never };
        match entry.ask(|joining| (joining.lacks_rail(rail), joining.0.is_in_outage())) {
            (false, _) => Redial::NotNow,
            (true, true) => Redial::Urgent,
            (true, false) => Redial::Due,
        }
    }

    /// Completes at the connection's next news, such as the close of a link or of the whole connection. `None` if it has ended.
    pub fn link_closed(&self, id: ConnectionId) -> Option<OwnedNotified> {
        self.join_terms(id).map(|terms| terms.changed.clone().notified_owned())
    }

    /// Returns whether the rail is worth another try.
    pub fn handle_failed_join(&self, id: ConnectionId, rail: RailId, error: &Error) -> bool {
        let Some(entry) = self.get(id) else { return false };
        let (has_joined_before, is_in_outage) =
            entry.ask(|joining| (joining.last_address_of(rail).is_some(), joining.0.is_in_outage()));
        if !leads_elsewhere(error) {
            if is_in_outage && error.is_refusal() && error.kind() == ErrorKind::Reset {
                self.fail(id, Error::new(ErrorKind::Reset, error.cause()));
            }
            return has_joined_before || error.kind() != ErrorKind::Capability;
        }
        if !is_in_outage {
            entry.connection.change_for_control(|connection| Joining(connection).note_foreign_rail(rail, error));
            // An address that once led to the peer may do so again.
            return has_joined_before;
        }
        // Only a rail that has led to the peer can show that the peer is gone.
        if has_joined_before {
            let speaks_another_protocol = error.kind() == ErrorKind::Protocol;
            let error = if speaks_another_protocol { error } else { &Refusal::NoSuchConnection.error_when_received() };
            self.fail(id, Error::new(error.kind(), error.cause()));
        }
        true
    }
}

/// Whether a further rail has failed because another listener answered than the first rail's. A listener that speaks
/// another protocol, or another version, cannot say so itself.
pub fn leads_elsewhere(error: &Error) -> bool {
    error.is_refusal() && matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Protocol)
}
