//! Tells a connection that is slow from one that is stuck, for the deadlines that count only time without progress.

use std::time::Duration;

use super::Engine;
use super::channel::{Channel, Kind};
use crate::protocol::PageCounts;
use crate::table::Id;
use crate::transport::Transport;

/// More than a heartbeat takes on the wire. What passes beyond this for each is traffic.
const HEARTBEAT_BYTES: u64 = 128;
/// Allows for the heartbeats that were on their way at one look, and counted at another.
const LEAST_TRAFFIC: u64 = 4 * HEARTBEAT_BYTES;

/// One direction's counters.
#[derive(Clone, Copy, Default)]
struct Flow {
    /// Anything that has been finished: pages, pieces of transfers, and bytes that were read.
    steps: u64,
    heartbeats: u64,
    /// Where the kernel counts them. They show a page or a piece that takes long.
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
}

impl Channel {
    fn measure_progress(&mut self, transport: &dyn Transport) -> Progress {
        let (mut outbound, mut inbound, links) = match &self.kind {
            Kind::Messages(messages) => {
                let (session, pieces) = (&messages.session, messages.transfers.pieces_finished);
                let outbound = Flow::of(session.rails.sent, session.outbound.consumed + pieces);
                (outbound, Flow::of(session.rails.received, 0), messages.ports.iter().map(|port| port.link).collect())
            }
            Kind::Raw(raw) => {
                (Flow { steps: raw.completed, ..Flow::default() }, Flow::default(), Vec::from_iter(raw.link))
            }
        };
        let mut round_trip = Duration::ZERO;
        for activity in links.into_iter().filter_map(|link| transport.activity(link)) {
            outbound.wire_bytes += activity.bytes_delivered;
            inbound.wire_bytes += activity.bytes_received;
            round_trip = round_trip.max(activity.round_trip);
        }
        // The peer's answers queue behind its own traffic. But that traffic does not help a send that waits for its reader.
        let awaits_answer = match &self.kind {
            Kind::Messages(messages) => {
                let sent = &messages.session.outbound;
                sent.acknowledged < sent.messages || self.need.is_none_or(|need| need.charge == 0)
            }
            Kind::Raw(_) => false,
        };
        let meter = &mut self.progress;
        meter.count += u64::from(outbound.is_past(meter.outbound) || (awaits_answer && inbound.is_past(meter.inbound)));
        (meter.outbound, meter.inbound) = (outbound, inbound);
        Progress { count: meter.count, round_trip }
    }
}

impl Engine {
    /// Look a few times a second at most: less than a few hundred bytes between two looks can go unseen.
    pub fn progress(&mut self, id: Id) -> Progress {
        self.channels.get_mut(id).map(|channel| channel.measure_progress(&*self.io.transport)).unwrap_or_default()
    }
}
