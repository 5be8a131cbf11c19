//! The counters that users can ask for.

use std::time::{Duration, Instant};

use super::send::Awaited;
use super::{Connection, Kind};
use crate::Address;
use crate::protocol::RailBytes;
use crate::transport::AUTO;

/// What an empty message takes of the window.
const SMALLEST_CHARGE: u64 = 8;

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
    /// The bytes of the messages that have arrived and that nobody has read.
    pub unread_bytes: u64,
    /// Why a send would wait now, if it would.
    pub waiting_for: Option<WaitingFor>,
    /// The time since anything came from the peer, heartbeats included.
    pub silent_for: Duration,
    /// In the order of the dialler's addresses.
    pub rails: Vec<RailStats>,
}

/// What holds a send up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitingFor {
    /// The peer has the messages, and its program has not read them.
    Reader,
    /// This end's pool has no free buffer.
    Buffers,
    /// A rail is full, or the last is down.
    Link,
}

/// One rail's counters. They include headers and remote memory that this end read or wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailStats {
    /// The peer's end of it.
    pub remote_address: Address,
    /// Whether it carries traffic.
    pub up: bool,
    /// It is down because its address has turned out to lead to another listener than the connection's.
    pub leads_elsewhere: bool,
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
            Kind::Framed(framed) => (framed.session.sent().messages, framed.session.sent().bytes),
            Kind::Raw(raw) => (raw.sent, raw.bytes_sent),
        }
    }

    /// The messages that it has sent and their bytes, and the same of those received. It first hands the session what has
    /// been packed, so that they include that.
    pub fn traffic(&mut self) -> [(u64, u64); 2] {
        if let Some(framed) = self.as_framed_mut() {
            framed.queue_packed();
        }
        [self.sent(), (self.inbox().messages, self.inbox().bytes)]
    }

    pub fn has_queued_pages(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.session.has_queued())
    }

    fn waiting_for(&self, now: Instant) -> Option<WaitingFor> {
        if !self.is_live() || !self.description.sends {
            return None;
        }
        let session = self.as_framed().map(|framed| &framed.session);
        let own_cause = match self.sender.blocked_on {
            _ if self.is_in_outage() => WaitingFor::Link,
            Some(Awaited::Link) => WaitingFor::Link,
            Some(Awaited::Window(_)) => WaitingFor::Reader,
            _ if session.is_some_and(|session| !session.admits(SMALLEST_CHARGE)) => WaitingFor::Reader,
            Some(Awaited::Buffer) => WaitingFor::Buffers,
            None if !self.sender.has_buffer() && !self.has_open_page() => WaitingFor::Buffers,
            None => return None,
        };
        // A slow path fills the window and holds the buffers too.
        Some(if session.is_some_and(|session| session.is_path_behind(now)) { WaitingFor::Link } else { own_cause })
    }

    pub fn stats(&mut self, now: Instant) -> ConnectionStats {
        let [(messages_sent, bytes_sent), (messages_received, bytes_received)] = self.traffic();
        let last_heard = match &self.kind {
            Kind::Framed(framed) => framed.session.last_heard().unwrap_or(now),
            Kind::Raw(raw) => raw.last_heard,
        };
        let rails = self.rail_history.iter().map(|(rail, record)| {
            let (up, bytes) = match self.as_framed() {
                Some(framed) => (framed.session.is_rail_up(rail), framed.session.rail_bytes(rail)),
                None => (!self.is_closed, RailBytes { sent: bytes_sent, received: bytes_received }),
            };
            RailStats {
                remote_address: record.address.clone(),
                up,
                leads_elsewhere: record.is_foreign,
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
            unread_bytes: self.inbox().unread_bytes(),
            waiting_for: self.waiting_for(now),
            silent_for: now.saturating_duration_since(last_heard),
            rails: rails.collect(),
        }
    }
}
