//! A manager's counters.

use super::Engine;
use super::connections::Entry;
use crate::Result;
use crate::connection::{ConnectionId, ConnectionStats};
use crate::memory::RegistrationCacheStats;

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
    pub(super) fn add(&mut self, Entry { connection, setup, .. }: &mut Entry) {
        if setup.is_some() {
            return;
        }
        let [(messages_sent, bytes_sent), (messages_received, bytes_received)] = connection.traffic();
        self.connections += usize::from(!connection.is_closed());
        self.connections_opened += 1;
        self.connections_failed += u64::from(connection.failure().is_some());
        self.messages_sent += messages_sent;
        self.messages_received += messages_received;
        self.bytes_sent += bytes_sent;
        self.bytes_received += bytes_received;
    }
}

impl Engine {
    pub fn stats(&mut self) -> ManagerStats {
        let mut stats = ManagerStats {
            registered_bytes: self.io.transport.registered_bytes(),
            registration_cache: self.io.transport.registration_cache().stats(),
            ..self.connections.totals_of_removed
        };
        let mut with_pages = Vec::new();
        for (id, entry) in self.connections.iter_mut() {
            stats.add(entry);
            with_pages.extend(entry.connection.has_queued_pages().then_some(id));
        }
        // Counting has taken what was packed out of the open pages, so flushing those would not send it.
        with_pages.into_iter().for_each(|id| self.connections.dirty.push(id));
        stats
    }

    pub fn connection_stats(&mut self, id: ConnectionId) -> Result<ConnectionStats> {
        let now = self.io.platform.now();
        let connection = self.connection_mut(id)?;
        let stats = connection.stats(now);
        if connection.has_queued_pages() {
            self.connections.dirty.push(id);
        }
        Ok(stats)
    }
}
