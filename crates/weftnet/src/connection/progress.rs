//! Tells a connection that is slow from one that is stuck, for the deadlines that count only time without progress.

use std::time::Duration;

use super::send::Awaited;
use super::{Connection, Io, Kind};
use crate::protocol::PageCounts;

/// More than a heartbeat takes on the wire. What passes beyond this for each is traffic.
const HEARTBEAT_BYTES: u64 = 128;
/// Allows for the heartbeats that were on their way at one look, and counted at another.
const LEAST_TRAFFIC: u64 = 4 * HEARTBEAT_BYTES;

/// One direction's counters.
#[derive(Clone, Copy, Default)]
struct Flow {
    /// Anything that has been finished: pages, chunks of transfers, and bytes that were read.
    steps: u64,
    heartbeats: u64,
    /// Where the kernel counts them. They show a page or a chunk that takes long.
    wire_bytes: u64,
}

impl Flow {
    fn of(pages: PageCounts, other_steps: u64) -> Self {
        Self { steps: pages.sequenced + other_steps, heartbeats: pages.unsequenced, wire_bytes: 0 }
    }

    fn is_past(self, earlier: Self) -> bool {
        let idle_bytes = (self.heartbeats - earlier.heartbeats) * HEARTBEAT_BYTES;
        self.steps > earlier.steps || self.wire_bytes >= earlier.wire_bytes + idle_bytes + LEAST_TRAFFIC
    }
}

#[derive(Default)]
pub struct ProgressMeter {
    outbound: Flow,
    inbound: Flow,
    count: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// It is larger than at any earlier look if the connection has moved since.
    pub count: u64,
    /// The longest of its rails', where that is known.
    pub round_trip: Duration,
    /// How long it can take to tell that a connection which can resume has lost its path. No stall is shorter.
    pub time_to_notice_outage: Duration,
}

impl Connection {
    /// Look a few times a second at most: less than a few hundred bytes between two looks can go unseen.
    pub fn measure_progress(&mut self, io: &Io) -> Progress {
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
        for activity in self.link_ids().into_iter().filter_map(|link| io.transport.activity(link)) {
            outbound.wire_bytes += activity.bytes_delivered;
            inbound.wire_bytes += activity.bytes_received;
            round_trip = round_trip.max(activity.round_trip);
        }
        // The peer's answers queue behind its own traffic. But that traffic does not help a send that waits for its reader.
        let awaits_answer = self.as_framed().is_some_and(|framed| {
            let sent = framed.session.sent();
            sent.acknowledged < sent.messages || !matches!(self.sender.blocked_on, Some(Awaited::Window(_)))
        });
        // An outage has a deadline of its own.
        self.progress.count += u64::from(self.is_in_outage());
        let resumable = self.as_framed().filter(|framed| framed.session.is_resumable());
        let time_to_notice_outage = resumable.map_or(Duration::ZERO, |framed| framed.session.peer_timeout() * 3 / 2);
        let meter = &mut self.progress;
        meter.count += u64::from(outbound.is_past(meter.outbound) || (awaits_answer && inbound.is_past(meter.inbound)));
        (meter.outbound, meter.inbound) = (outbound, inbound);
        Progress { count: meter.count, round_trip, time_to_notice_outage }
    }
}
