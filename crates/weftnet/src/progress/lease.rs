//! What a poller remembers of its recent past, in order to choose between polling and sleeping.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Urgency;
use super::spin_policy::SpinPolicy;
use super::watchdog::Watchdog;
use crate::options::SpinBudget;
use crate::platform::Platform;

/// How often a thread that keeps polling also looks for links that have come or gone, and sends every half-filled page.
pub const TICK: Duration = Duration::from_millis(1);
/// How long after the last sign of a transfer more of it is expected.
const TRANSFER_LASTS: Duration = Duration::from_millis(2);

pub struct Lease {
    pub watchdog: Watchdog,
    pub spin: SpinPolicy,
    pub next_tick: Instant,
    transferring_until: Instant,
    /// The latest page came through shared memory, so the peer shares processors with this end.
    pub is_peer_local: bool,
    /// The host's event loop sleeps on the poller's descriptor.
    pub is_host_watching: bool,
    /// The host has been woken, and its poll found nothing.
    pub was_woken_for_nothing: bool,
}

impl Lease {
    pub fn new(platform: Arc<dyn Platform>, spin: SpinBudget) -> Self {
        let now = platform.now();
        Self {
            watchdog: Watchdog::new(platform, now),
            spin: SpinPolicy::new(spin),
            next_tick: now,
            transferring_until: now,
            is_peer_local: false,
            is_host_watching: false,
            was_woken_for_nothing: false,
        }
    }

    /// Returns whether the poll that begins now is a tick, which renews the lease.
    #[inline]
    pub fn begin_poll(&mut self, now: Instant) -> bool {
        let is_tick = now >= self.next_tick;
        if is_tick {
            self.next_tick = now + TICK;
            self.watchdog.reset(now);
        }
        is_tick
    }

    pub fn apply_urgency(&mut self, urgency: Urgency, now: Instant) {
        if urgency != Urgency::Idle {
            self.watchdog.shorten(now);
            self.next_tick = self.next_tick.min(now + TICK);
        }
        if urgency == Urgency::Transferring {
            self.transferring_until = now + TRANSFER_LASTS;
        }
    }

    /// Whether large amounts are in flight, which show nothing until they are through.
    #[inline]
    pub fn is_transferring(&self, now: Instant) -> bool {
        now < self.transferring_until
    }
}
