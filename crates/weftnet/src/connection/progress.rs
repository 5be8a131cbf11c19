//! Tells a connection that is slow from one that is stuck, for the deadlines that count only time without progress.

use std::time::Duration;

use crate::protocol::PageCounts;

/// More than a heartbeat takes on the wire. What passes beyond this for each is traffic.
const HEARTBEAT_BYTES: u64 = 128;
/// Allows for the heartbeats that were on their way at one look, and counted at another.
const LEAST_TRAFFIC: u64 = 4 * HEARTBEAT_BYTES;

/// One direction's counters.
#[derive(Clone, Copy, Default)]
pub struct Flow {
    /// Anything that has been finished: pages, chunks of transfers, and bytes that were read.
    pub steps: u64,
    pub heartbeats: u64,
    /// Where the kernel counts them. They show a page or a chunk that takes long.
    pub wire_bytes: u64,
}

impl Flow {
    pub fn of(pages: PageCounts, other_steps: u64) -> Self {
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

impl ProgressMeter {
    /// Returns [`Progress::count`]. `counts_inbound` says that what arrives is progress too. An outage has a deadline of its own, and so
    /// counts as progress here.
    pub fn measure(&mut self, outbound: Flow, inbound: Flow, counts_inbound: bool, is_in_outage: bool) -> u64 {
        let has_moved = outbound.is_past(self.outbound) || (counts_inbound && inbound.is_past(self.inbound));
        self.count += u64::from(has_moved) + u64::from(is_in_outage);
        (self.outbound, self.inbound) = (outbound, inbound);
        self.count
    }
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
