//! The engine's table of connections: which link is whose, which need advancing, and which have notices.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Notify;

use super::link_settings::LinkSettings;
use super::worklist::Worklist;
use super::{ListenerId, ManagerStats};
use crate::Result;
use crate::connection::{Connection, ConnectionId, Notices};
use crate::protocol::JoinTarget;
use crate::table::{IdMap, Table};
use crate::transport::LinkId;

/// What a connection keeps until it is handed out.
pub struct Setup {
    pub deadline: Option<Instant>,
    /// It is not to be handed out yet: its dialler is still opening rails, or it is a mesh's duplicate.
    pub is_held: bool,
}

/// How further rails join a connection.
#[derive(Clone)]
pub struct JoinTerms {
    /// With the secret that they must prove.
    pub settings: LinkSettings,
    pub target: JoinTarget,
    /// How many the dialler has named. Their numbers are below this.
    pub rails: usize,
    /// Tells whoever redials that a link has closed, or that no more may join.
    pub changed: Arc<Notify>,
}

pub struct Entry {
    pub connection: Connection,
    /// The listener that accepted it, or the mesh that dialled it.
    pub listener: Option<ListenerId>,
    pub setup: Option<Setup>,
    pub join_terms: Option<JoinTerms>,
    /// Nobody holds it, so it goes as soon as it has closed.
    pub is_unowned: bool,
    pub notices: Notices,
}

impl Entry {
    pub fn next_timeout(&self) -> Option<Instant> {
        let setup_deadline = self.setup.as_ref().and_then(|setup| setup.deadline);
        self.connection.next_timeout().into_iter().chain(setup_deadline).min()
    }
}

#[derive(Default)]
pub struct Connections {
    entries: Table<Entry>,
    by_link: IdMap<ConnectionId>,
    /// The accepted ones that rails can join, by [`JoinTarget::cookie`].
    joinable: HashMap<u64, ConnectionId>,
    /// Those that have had events since they were last advanced.
    pub dirty: Worklist,
    notified: Worklist,
    pub totals_of_removed: ManagerStats,
}

impl Connections {
    pub fn insert_with(&mut self, make: impl FnOnce(ConnectionId) -> Entry) -> Result<ConnectionId> {
        self.entries.insert_with(|id| Ok(make(id)))
    }

    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Entry> {
        self.entries.get(id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Entry> {
        self.entries.get_mut(id)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (ConnectionId, &mut Entry)> {
        self.entries.iter_mut()
    }

    pub fn remove(&mut self, id: ConnectionId) {
        if let Some(mut entry) = self.entries.remove(id) {
            self.totals_of_removed.add(&mut entry);
        }
    }

    pub fn add_link(&mut self, link: LinkId, id: ConnectionId) {
        self.by_link.insert(link, id);
    }

    pub fn remove_link(&mut self, link: LinkId) {
        let owner = self.by_link.remove(&link);
        if let Some(terms) = owner.and_then(|id| self.join_terms(id)) {
            terms.changed.notify_waiters();
        }
    }

    pub fn owner_of(&self, link: LinkId) -> Option<ConnectionId> {
        self.by_link.get(&link).copied()
    }

    /// The link's connection, to hand an event to. It will be advanced after this batch of events.
    pub fn mark_dirty(&mut self, link: LinkId) -> Option<&mut Connection> {
        let id = self.owner_of(link)?;
        let entry = self.entries.get_mut(id)?;
        self.dirty.push(id);
        Some(&mut entry.connection)
    }

    pub fn allow_joins(&mut self, id: ConnectionId, cookie: u64) {
        self.joinable.insert(cookie, id);
    }

    pub fn end_joins(&mut self, id: ConnectionId) {
        let Some(terms) = self.entries.get_mut(id).and_then(|entry| entry.join_terms.take()) else { return };
        terms.changed.notify_waiters();
        // A dialler's cookie is the peer's choice, and may be that of a connection which this engine has accepted.
        if self.joinable.get(&terms.target.cookie) == Some(&id) {
            self.joinable.remove(&terms.target.cookie);
        }
    }

    pub fn find_joinable(&self, cookie: u64) -> Option<ConnectionId> {
        self.joinable.get(&cookie).copied()
    }

    /// Whether this engine has accepted it, and rails can still join it.
    pub fn is_joinable(&self, id: ConnectionId) -> bool {
        self.join_terms(id).is_some_and(|terms| self.find_joinable(terms.target.cookie) == Some(id))
    }

    pub fn join_terms(&self, id: ConnectionId) -> Option<&JoinTerms> {
        self.entries.get(id).filter(|entry| entry.connection.is_live())?.join_terms.as_ref()
    }

    /// A connection that has not been handed out has nobody to tell.
    pub fn notify(&mut self, id: ConnectionId, notices: Notices) {
        if let Some(entry) = self.entries.get_mut(id).filter(|entry| !notices.is_empty() && entry.setup.is_none()) {
            entry.notices |= notices;
            self.notified.push(id);
        }
    }

    pub fn has_notices(&self) -> bool {
        !self.notified.is_empty()
    }

    pub fn take_notices(&mut self) -> Option<(ConnectionId, Notices)> {
        loop {
            let id = self.notified.pop()?;
            if let Some(entry) = self.entries.get_mut(id) {
                return Some((id, std::mem::take(&mut entry.notices)));
            }
        }
    }
}
