//! What a connection shows of itself, and what its user is to be told.

use std::time::{Duration, Instant};

use super::progress::{Flow, Progress};
use super::rail_history::RailChange;
use super::send::Awaited;
use super::state::{Connection, Kind};
use super::stats::{ConnectionStats, RailStats, WaitingFor};
use super::status::{Notices, Status};
use crate::link::AUTO;
use crate::protocol::RailBytes;
use crate::protocol::record::SMALLEST_CHARGE;

impl Connection {
    pub fn status(&self) -> Status {
        let zero_copy_completed = self.sender.zero_copy.completed();
        let common = Status { zero_copy_completed, closed: self.is_closed(), ..Status::default() };
        match &self.kind {
            Kind::Framed(framed) => Status {
                acknowledged: framed.session.sent().acknowledged,
                peer_ended: framed.session.is_peer_ended(),
                peer_blocked: framed.session.is_peer_blocked(),
                end_acknowledged: framed.session.is_end_acknowledged(),
                ..common
            },
            Kind::Raw(raw) => {
                let is_over = self.is_closed() && self.failure().is_none();
                Status { acknowledged: raw.completed, peer_ended: is_over, end_acknowledged: is_over, ..common }
            }
        }
    }

    /// What has changed since the last call.
    pub(super) fn take_notices(&mut self) -> Notices {
        let status = self.status();
        let mut has_flushed = false;
        while self.reported.flush_targets.front().is_some_and(|target| *target <= status.acknowledged) {
            self.reported.flush_targets.pop_front();
            has_flushed = true;
        }
        // An acknowledgement that nobody waits for wakes nobody.
        let has_other_change = Status { acknowledged: status.acknowledged, ..self.reported.status } != status;
        let remote_changes = self.as_framed().map_or(0, |framed| framed.remote_changes());
        let mut notices = Notices {
            readable: self.take_readable_notice(),
            writable: self.take_writable_notice(),
            status: has_flushed || has_other_change,
            remote_memory: remote_changes != self.reported.remote_changes,
            idle: false,
            streams: self.as_framed_mut().is_some_and(|framed| framed.stream_loans.gather_news(&mut framed.session)),
            rails: self.rail_history.changes() != self.reported.rail_changes,
        };
        self.reported.status = status;
        self.reported.remote_changes = remote_changes;
        self.reported.rail_changes = self.rail_history.changes();
        notices |= std::mem::take(&mut self.reported.extra);
        notices
    }

    /// Whether the inbox has filled since its reader last heard of it.
    #[inline]
    pub(super) fn take_readable_notice(&mut self) -> bool {
        let was_readable = self.reported.is_readable;
        self.reported.is_readable = self.has_delivery();
        self.reported.is_readable && !was_readable
    }

    /// How many messages it has taken to send, and their bytes.
    pub(super) fn sent(&self) -> (u64, u64) {
        match &self.kind {
            Kind::Framed(framed) => (framed.session.sent().messages, framed.session.sent().bytes),
            Kind::Raw(raw) => (raw.sent, raw.bytes_sent),
        }
    }

    /// The messages that it has sent and their bytes, and the same of those received. It first hands the session what has
    /// been packed, so that they include that.
    pub(super) fn traffic(&mut self) -> [(u64, u64); 2] {
        if let Some(framed) = self.as_framed_mut() {
            framed.queue_packed();
        }
        [self.sent(), (self.inbox().messages, self.inbox().bytes)]
    }

    pub(super) fn has_queued_pages(&self) -> bool {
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

    pub(super) fn stats(&mut self) -> ConnectionStats {
        let now = self.io.poller.platform.now();
        let [(messages_sent, bytes_sent), (messages_received, bytes_received)] = self.traffic();
        let last_heard = match &self.kind {
            Kind::Framed(framed) => framed.session.last_heard().unwrap_or(now),
            Kind::Raw(raw) => raw.last_heard,
        };
        let rails = self.rail_history.iter().map(|(rail, record)| {
            let (up, bytes) = match self.as_framed() {
                Some(framed) => (framed.session.is_rail_up(rail), framed.session.rail_bytes(rail)),
                None => (!self.is_closed(), RailBytes { sent: bytes_sent, received: bytes_received }),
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

    /// Look a few times a second at most: less than a few hundred bytes between two looks can go unseen.
    pub fn measure_progress(&mut self) -> Progress {
        let (mut outbound, mut inbound) = match &self.kind {
            Kind::Framed(framed) => {
                let session = &framed.session;
                let other_steps = session.sent().consumed + framed.transfers.chunks_completed();
                let (sent, received) = session.page_counts();
                (Flow::of(sent, other_steps), Flow::of(received, 0))
            }
            Kind::Raw(raw) => (Flow { steps: raw.completed, ..Flow::default() }, Flow::default()),
        };
        let mut round_trip = Duration::ZERO;
        for activity in self.links().filter_map(|link| link.device()?.activity()) {
            outbound.wire_bytes += activity.bytes_delivered;
            inbound.wire_bytes += activity.bytes_received;
            round_trip = round_trip.max(activity.round_trip);
        }
        // The peer's answers queue behind its own traffic. But that traffic does not help a send that waits for its reader.
        let awaits_answer = self.as_framed().is_some_and(|framed| {
            let sent = framed.session.sent();
            sent.acknowledged < sent.messages || !matches!(self.sender.blocked_on, Some(Awaited::Window(_)))
        });
        let resumable = self.as_framed().filter(|framed| framed.session.is_resumable());
        let time_to_notice_outage = resumable.map_or(Duration::ZERO, |framed| framed.session.peer_timeout() * 3 / 2);
        let count = self.progress.measure(outbound, inbound, awaits_answer, self.is_in_outage());
        Progress { count, round_trip, time_to_notice_outage }
    }

    /// A `rails` notice says that there is one.
    pub fn take_rail_change(&mut self) -> Option<RailChange> {
        self.rail_history.take_change()
    }
}
