//! The counters that users can ask for.

use super::Engine;
use super::channel::{Channel, Kind};
use super::messages::Messages;
use crate::memory::RegistrationCacheStats;
use crate::protocol::RailId;
use crate::table::Id;
use crate::{Address, Result};

/// A manager's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ManagerStats {
    /// Connections that are open.
    pub connections: usize,
    /// Everything that is registered with a device: pools, the cache and exposures.
    pub registered_bytes: usize,
    /// The cache of regions and staging buffers.
    pub registration_cache: RegistrationCacheStats,
}

/// A connection's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// Messages that the library has taken to send.
    pub messages_sent: u64,
    /// Messages that have arrived whole, read or not.
    pub messages_received: u64,
    /// How many of the messages sent the peer is known to have.
    pub messages_acknowledged: u64,
    /// The bytes of the messages sent.
    pub bytes_sent: u64,
    /// The bytes of the messages received.
    pub bytes_received: u64,
    /// Times that a send found no room.
    pub send_stalls: u64,
    /// In the order of the dialler's addresses.
    pub rails: Vec<RailStats>,
}

/// One rail's counters. They include headers and remote memory that this end read or wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailStats {
    /// The peer's end of it.
    pub remote_address: Address,
    /// Whether it carries traffic.
    pub up: bool,
    /// Bytes sent on it.
    pub bytes_sent: u64,
    /// Bytes received on it.
    pub bytes_received: u64,
}

impl Channel {
    pub fn stats(&mut self) -> ConnectionStats {
        let (messages_received, bytes_received) = (self.inbox().messages, self.inbox().bytes);
        let (messages_sent, bytes_sent) = match &self.kind {
            Kind::Messages(messages) => (messages.session.outbound.messages, messages.session.outbound.bytes),
            Kind::Raw(raw) => (raw.sent, raw.bytes_sent),
        };
        self.rails.sort_by_key(|(rail, _)| *rail);
        let rail_stats = |(rail, address): &(RailId, Address)| {
            let remote_address = address.clone();
            match &self.kind {
                Kind::Messages(messages) => {
                    let stats = messages.session.rails.stats(*rail).unwrap_or_default();
                    RailStats {
                        remote_address,
                        up: stats.up,
                        bytes_sent: stats.bytes_sent,
                        bytes_received: stats.bytes_received,
                    }
                }
                Kind::Raw(_) => RailStats { remote_address, up: !self.is_closed, bytes_sent, bytes_received },
            }
        };
        ConnectionStats {
            messages_sent,
            messages_received,
            messages_acknowledged: self.status().acknowledged,
            bytes_sent,
            bytes_received,
            send_stalls: self.stalls,
            rails: self.rails.iter().map(rail_stats).collect(),
        }
    }
}

impl Engine {
    pub fn connection_stats(&mut self, id: Id) -> Result<ConnectionStats> {
        let channel = self.channel(id)?;
        channel.messages().map(Messages::collect);
        Ok(channel.stats())
    }

    pub fn stats(&mut self) -> ManagerStats {
        ManagerStats {
            connections: self
                .channels
                .iter()
                .filter(|(_, channel)| !channel.is_closed && channel.forming.is_none())
                .count(),
            registered_bytes: self.io.transport.registered_bytes(),
            registration_cache: self.io.transport.registration_cache().stats(),
        }
    }
}
