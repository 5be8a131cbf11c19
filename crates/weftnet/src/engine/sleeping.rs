//! Says when a thread may sleep, and sees that something will wake it.

use super::Engine;
use crate::platform::Sleeper;
use crate::transport::{PollScope, Sleep};

impl Engine {
    /// Whether the host has said that it will poll: in a loop, or when traffic wakes it.
    pub fn is_leased(&self) -> bool {
        self.watchdog.is_leased()
    }

    /// The host will poll. Traffic does not wake the background thread from now on, unless the lease runs out.
    #[inline]
    pub fn take_lease(&mut self) {
        if !self.watchdog.is_leased() {
            self.io.transport.watch(Sleeper::Background, false);
            self.watchdog.start(self.io.platform.now());
        }
    }

    /// [`Self::prepare_to_sleep`] must follow.
    pub fn end_lease(&mut self) {
        self.watchdog.stop();
    }

    /// The host polls in a loop, so traffic need not wake its event loop.
    pub fn start_spinning(&mut self) {
        self.io.transport.watch(Sleeper::Host, false);
    }

    /// The host stops polling, and [`Self::prepare_to_sleep`] must follow. A lease that runs out wakes the background
    /// thread for nothing, so with sparse traffic the host keeps none.
    pub fn pause(&mut self, is_host_watching: bool) {
        self.is_host_watching = is_host_watching;
        let is_traffic_dense = self.watchdog.note_pause(self.io.now);
        if is_host_watching && is_traffic_dense { self.take_lease() } else { self.end_lease() }
    }

    /// Sees that traffic and the next timer wake a thread. Returns false if there is more to do first.
    pub fn prepare_to_sleep(&mut self) -> bool {
        if !self.connections.dirty.is_empty() || !self.io.wakeups.is_empty() {
            return false;
        }
        let is_leased = self.is_leased();
        // What a quick look misses, the background thread finds when the lease ends.
        let scope = if is_leased && !self.was_woken_for_nothing { PollScope::Data } else { PollScope::All };
        let sleep = self.io.transport.prepare_to_sleep(scope);
        if sleep == Sleep::NotYet {
            return false;
        }
        self.was_woken_for_nothing = false;
        self.io.transport.watch(Sleeper::Host, sleep.uses_descriptors() && self.is_host_watching);
        self.io.transport.watch(Sleeper::Background, sleep.uses_descriptors() && !is_leased);

        let now = self.io.platform.now();
        let latest = sleep.limit().into_iter().chain(self.sends.longest_sleep()).min().map(|limit| now + limit);
        if is_leased {
            // A timer can wait for the host's next poll, or for the end of its lease.
            self.watchdog.expire_by(latest, now);
            // The descriptor shows links that come or go, so a tick has only the lease to renew.
            self.next_tick = self.watchdog.renewal_due().map_or(self.next_tick, |due| due.max(self.next_tick));
        } else {
            self.watchdog.set_timer(latest.into_iter().chain(self.timers.next()).min(), now);
        }
        true
    }
}
