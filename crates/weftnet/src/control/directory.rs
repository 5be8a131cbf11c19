//! A manager's connections, from their first link until their users let go of them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Notify;

use super::handshake::LinkSettings;
use super::listeners::ListenerId;
use crate::connection::{ConnectionId, Joining, SharedConnection};
use crate::error::closed;
use crate::memory::RegistrationCacheStats;
use crate::progress::Timers;
use crate::protocol::JoinTarget;
use crate::table::Table;
use crate::{Error, ErrorKind, Result};

/// A manager's counters. The totals are over every connection that it has had, so they never fall.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ManagerStats {
    /// Connections that are open.
    pub connections: usize,
    /// The total of connections that have opened, dialled or accepted.
    pub connections_opened: u64,
    /// How many of those have ended without a goodbye.
    pub connections_failed: u64,
    /// The total of messages sent.
    pub messages_sent: u64,
    /// The total of messages received.
    pub messages_received: u64,
    /// The bytes of the messages sent.
    pub bytes_sent: u64,
    /// The bytes of the messages received.
    pub bytes_received: u64,
    /// Everything that is registered with a device: pools, the cache and exposures.
    pub registered_bytes: usize,
    /// The cache of regions and staging buffers.
    pub registration_cache: RegistrationCacheStats,
}

impl ManagerStats {
    /// A connection that has not been handed out does not count.
    fn add(&mut self, Entry { connection, stage, .. }: &Entry) {
        if *stage != Stage::HandedOut {
            return;
        }
        let [(messages_sent, bytes_sent), (messages_received, bytes_received)] = connection.traffic();
        let connection = connection.lock();
        self.connections += usize::from(!connection.is_closed());
        self.connections_opened += 1;
        self.connections_failed += u64::from(connection.failure().is_some());
        self.messages_sent += messages_sent;
        self.messages_received += messages_received;
        self.bytes_sent += bytes_sent;
        self.bytes_received += bytes_received;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Its dialler is still opening rails, or it is a mesh's duplicate.
    Held,
    /// It is handed out as soon as its rails have joined and, in a mesh, it has been picked.
    Waiting,
    HandedOut,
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
    pub connection: Arc<SharedConnection>,
    /// The listener that accepted it, or the mesh that dialled it, until it has closed.
    pub listener: Option<ListenerId>,
    pub stage: Stage,
    pub join_terms: Option<JoinTerms>,
    /// Nobody holds it, so it goes as soon as it has closed.
    pub is_unowned: bool,
}

impl Entry {
    /// Asks the connection something.
    pub fn ask<T>(&self, question: impl FnOnce(Joining<'_>) -> T) -> T {
        question(Joining(&mut self.connection.lock()))
    }
}

#[derive(Default)]
pub struct Directory {
    entries: Table<Entry>,
    /// The accepted connections that rails can join, by [`JoinTarget::cookie`].
    joinable: HashMap<u64, ConnectionId>,
    /// By when each connection must have been handed out.
    pub deadlines: Timers<ConnectionId>,
    totals_of_removed: ManagerStats,
}

pub fn gone() -> Error {
    closed("the connection is closed")
}

impl Directory {
    pub fn insert_with(&mut self, make: impl FnOnce(ConnectionId) -> Entry) -> Result<ConnectionId> {
        self.entries.insert_with(|id| Ok(make(id)))
    }

    pub fn get(&self, id: ConnectionId) -> Option<&Entry> {
        self.entries.get(id)
    }

    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Entry> {
        self.entries.get_mut(id)
    }

    pub fn connection(&self, id: ConnectionId) -> Result<&Arc<SharedConnection>> {
        self.get(id).map(|entry| &entry.connection).ok_or_else(gone)
    }

    pub fn connections(&self) -> impl Iterator<Item = &Arc<SharedConnection>> {
        self.entries.iter().map(|(_, entry)| &entry.connection)
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.end_joins(id);
        self.deadlines.set(&id, None);
        self.entries.remove(id).iter().for_each(|entry| self.totals_of_removed.add(entry));
    }

    pub fn fail(&self, id: ConnectionId, error: Error) {
        if let Some(entry) = self.get(id) {
            entry.connection.change_for_control(|connection| connection.fail(error));
        }
    }

    pub fn handle_timeouts(&mut self, now: Instant) {
        while let Some(id) = self.deadlines.pop_due(now) {
            self.fail(id, Error::new(ErrorKind::TimedOut, "the peer did not finish its handshake in time"));
        }
    }

    /// Fills in the manager's counters of connections. The counters of registered memory are left at zero.
    pub fn stats(&self) -> ManagerStats {
        let mut stats = self.totals_of_removed;
        self.entries.iter().for_each(|(_, entry)| stats.add(entry));
        stats
    }

    pub fn allow_joins(&mut self, id: ConnectionId, cookie: u64) {
        self.joinable.insert(cookie, id);
    }

    pub fn end_joins(&mut self, id: ConnectionId) {
        let Some(terms) = self.entries.get_mut(id).and_then(|entry| entry.join_terms.take()) else { return };
        terms.changed.notify_waiters();
        // A dialler's cookie is the peer's choice, and may be that of a connection which this manager has accepted.
        if self.joinable.get(&terms.target.cookie) == Some(&id) {
            self.joinable.remove(&terms.target.cookie);
        }
    }

    pub fn find_joinable(&self, cookie: u64) -> Option<ConnectionId> {
        self.joinable.get(&cookie).copied()
    }

    /// Whether this manager has accepted it, and rails can still join it.
    pub fn is_joinable(&self, id: ConnectionId) -> bool {
        self.join_terms(id).is_some_and(|terms| self.find_joinable(terms.target.cookie) == Some(id))
    }

    pub fn join_terms(&self, id: ConnectionId) -> Option<&JoinTerms> {
        self.entries.get(id).filter(|entry| entry.connection.lock().is_live())?.join_terms.as_ref()
    }
}
