//! The counters that users can ask for.

use super::{Connection, Kind};
use crate::Address;
use crate::protocol::RailBytes;
use crate::transport::AUTO;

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
    /// What carries it, or last did. Until it has joined, this is the provider that its address names, or `auto`.
    pub transport: String,
    /// How often it has been dialled again, and has joined.
    pub redials: u64,
    /// Bytes sent on it.
    pub bytes_sent: u64,
    /// Bytes received on it.
    pub bytes_received: u64,
}

impl Connection {
    /// How many messages it has taken to send, and their bytes.
    pub(super) fn sent(&self) -> (u64, u64) {
        match &self.kind {
            Kind::Framed(framed) => (framed.session.outbound.messages, framed.session.outbound.bytes),
            Kind::Raw(raw) => (raw.sent, raw.bytes_sent),
        }
    }

    /// It first hands the session what has been packed, so that the counters include that.
    pub fn stats(&mut self) -> ConnectionStats {
        if let Some(framed) = self.as_framed_mut() {
            framed.queue_packed();
        }
        let (messages_sent, bytes_sent) = self.sent();
        let (messages_received, bytes_received) = (self.inbox().messages, self.inbox().bytes);
        let rails = self.rail_history.iter().map(|(rail, record)| {
            let (up, bytes) = match self.as_framed() {
                Some(framed) => (framed.session.rails.is_up(rail), framed.session.rails.bytes(rail)),
                None => (!self.is_closed, RailBytes { sent: bytes_sent, received: bytes_received }),
            };
            RailStats {
                remote_address: record.address.clone(),
                up,
                transport: record.transport.as_deref().or(record.address.provider()).unwrap_or(AUTO).into(),
                redials: record.redials,
                bytes_sent: bytes.sent,
                bytes_received: bytes.received,
            }
        });
        ConnectionStats {
            messages_sent,
            messages_received,
            messages_acknowledged: self.status().acknowledged,
            bytes_sent,
            bytes_received,
            send_stalls: self.sender.stalls,
            rails: rails.collect(),
        }
    }
}
