//! The counters that users can ask for.

use std::time::Duration;

use crate::Address;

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
