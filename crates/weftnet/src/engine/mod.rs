//! Drives every connection and listener of one manager: the only code that polls the transport.
//!
//! The [`Engine`] is a plain state machine, which any thread may drive, one at a time. It routes the transport's events,
//! keeps the timers, takes links through their handshakes, and collects the notices that its host waits for.
#![forbid(unsafe_code)]

mod connections;
mod establishing;
mod handing_out;
mod handshake_pages;
mod handshakes;
mod link_handshake;
mod link_move;
mod link_settings;
mod listeners;
mod mesh;
mod polling;
mod redialling;
mod sending;
#[cfg(test)]
mod simulation;
mod sleeping;
mod stats;
mod streams;
mod timers;
mod watchdog;
mod worklist;

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use connections::Connections;
pub use handshakes::Dial;
use handshakes::Handshakes;
use listeners::Listeners;
pub use listeners::{Admission, ListenerEvent, ListenerId};
pub use redialling::{Redial, leads_elsewhere};
use sending::SendScheduler;
pub use stats::ManagerStats;
use timers::Timers;
use watchdog::Watchdog;

use crate::connection::{Connection, ConnectionId, Io, Notices, PagePolicy, Progress, Status, Urgency};
use crate::error::closed;
use crate::platform::Platform;
use crate::transport::{PollScope, Transport, TransportEvent};
use crate::{Error, ManagerOptions, Result};

pub struct Engine {
    io: Io,
    options: ManagerOptions,
    connections: Connections,
    listeners: Listeners,
    /// The links whose handshakes are unfinished.
    handshakes: Handshakes,
    sends: SendScheduler,
    timers: Timers,
    watchdog: Watchdog,
    next_tick: Instant,
    transferring_until: Instant,
    /// The latest page came through shared memory.
    is_peer_local: bool,
    /// The host's event loop sleeps on the transport.
    is_host_watching: bool,
    /// The host has been woken, and its poll found nothing.
    was_woken_for_nothing: bool,
    /// Kept between polls for its capacity.
    events: Vec<TransportEvent>,
}

impl Engine {
    pub fn new(options: ManagerOptions, transport: Box<dyn Transport>, platform: Arc<dyn Platform>) -> Result<Self> {
        let io = Io::new(transport, platform.clone());
        Ok(Self {
            connections: Connections::default(),
            listeners: Listeners::default(),
            handshakes: Handshakes::default(),
            sends: SendScheduler::new(options.shared_send)?,
            timers: Timers::default(),
            watchdog: Watchdog::new(platform, io.now),
            next_tick: io.now,
            transferring_until: io.now,
            is_peer_local: false,
            is_host_watching: false,
            was_woken_for_nothing: false,
            events: Vec::new(),
            options,
            io,
        })
    }

    pub fn connection(&self, id: ConnectionId) -> Result<&Connection> {
        self.connections.get(id).map(|entry| &entry.connection).ok_or_else(gone)
    }

    /// For calls that leave the connection nothing to do, such as taking what it has ready. Others need [`Self::update`].
    #[inline]
    pub fn connection_mut(&mut self, id: ConnectionId) -> Result<&mut Connection> {
        self.connections.get_mut(id).map(|entry| &mut entry.connection).ok_or_else(gone)
    }

    /// How many rails a connection may have.
    pub fn rail_count(&self, id: ConnectionId) -> usize {
        self.connections.join_terms(id).map_or(1, |terms| terms.rails)
    }

    /// Changes a connection, and lets it act on that.
    pub fn update<T>(&mut self, id: ConnectionId, change: impl FnOnce(&mut Connection, &mut Io) -> T) -> Result<T> {
        let entry = self.connections.get_mut(id).ok_or_else(gone)?;
        self.io.read_clock();
        let result = change(&mut entry.connection, &mut self.io);
        self.advance(id);
        Ok(result)
    }

    /// Lets a connection do what it can, and then sees to what it has asked for.
    fn advance(&mut self, id: ConnectionId) {
        self.connections.dirty.remove(id);
        let Some(entry) = self.connections.get_mut(id) else { return };
        if !entry.connection.is_closed() {
            let urgency = entry.connection.advance(&mut self.io);
            let (is_closed, is_handed_out) = (entry.connection.is_closed(), entry.setup.is_none());
            self.apply_urgency(urgency);
            if is_closed {
                self.handle_connection_closed(id);
            } else if !is_handed_out {
                self.try_hand_out(id);
            }
        }
        self.sync_timer_and_notices(id);
    }

    /// Sets a connection's timer, lists it where it waits, and takes its notices.
    fn sync_timer_and_notices(&mut self, id: ConnectionId) {
        let Some(entry) = self.connections.get_mut(id) else { return };
        if let Some(due) = entry.next_timeout() {
            // A timer that is early finds nothing to do. That is cheaper than moving it, unless it would wake a thread.
            self.timers.set_for_connection(id, due, self.watchdog.is_leased());
        }
        let notices = entry.connection.take_notices();
        self.sends.track(id, &entry.connection);
        self.connections.notify(id, notices);
    }

    fn apply_urgency(&mut self, urgency: Urgency) {
        if urgency != Urgency::Idle {
            self.watchdog.shorten(self.io.now);
            self.next_tick = self.next_tick.min(self.io.now + polling::TICK);
        }
        if urgency == Urgency::Transferring {
            self.transferring_until = self.io.now + polling::TRANSFER_LASTS;
        }
    }

    /// A connection that has been released counts as closed.
    pub fn status(&self, id: ConnectionId) -> Status {
        let entry = self.connections.get(id);
        entry.map_or(Status { closed: true, ..Status::default() }, |entry| entry.connection.status())
    }

    /// Gives window back. Returns whether that had anything sent, or set a timer.
    pub fn consume(&mut self, id: ConnectionId, charge: u64) -> bool {
        let Some(entry) = self.connections.get_mut(id) else { return false };
        let is_due = entry.connection.consume(charge, self.io.now);
        if is_due {
            self.io.read_clock();
            self.advance(id);
        }
        is_due
    }

    pub fn progress(&mut self, id: ConnectionId) -> Progress {
        self.connections.get_mut(id).map(|entry| entry.connection.measure_progress(&self.io)).unwrap_or_default()
    }

    /// For whoever frees, outside the engine, something that the connection may wait for.
    pub fn waker(&self, id: ConnectionId) -> Waker {
        self.io.wakeups.waker(id)
    }

    fn fail(&mut self, id: ConnectionId, error: Error) {
        self.update(id, |connection, _| connection.fail(error)).ok();
    }

    /// Closes a connection at once. It is closed when this returns, unless it has a connectionless link: that closes on a
    /// worker, and a `status` notice follows.
    pub fn destroy(&mut self, id: ConnectionId, error: Error) {
        self.fail(id, error);
        self.poll(PagePolicy::KeepFilling, PollScope::Data);
    }

    /// Forgets a connection, destroying it if it is open.
    pub fn release(&mut self, id: ConnectionId) {
        let Some(entry) = self.connections.get_mut(id) else { return };
        entry.is_unowned = true;
        if entry.connection.is_closed() {
            self.connections.remove(id);
        } else {
            self.fail(id, closed("the connection was dropped"));
        }
    }

    pub fn has_notices(&self) -> bool {
        self.connections.has_notices() || self.has_listener_events()
    }

    /// The connection that has waited longest to be looked at, and why.
    pub fn take_notices(&mut self) -> Option<(ConnectionId, Notices)> {
        self.connections.take_notices()
    }

    /// For when every connection has closed. A registration would keep its device open.
    pub fn unregister_shared_pool(&self) {
        if let Some(pool) = &self.sends.shared_pool {
            pool.unregister();
            pool.trim();
        }
    }

    /// Call this every few seconds. Returns the connections to [`Self::trim`].
    pub fn survey_idle(&mut self) -> Vec<ConnectionId> {
        self.io.staging.trim();
        self.io.sealed_staging.trim();
        self.io.file_stagings.retain(|staging| staging.upgrade().inspect(|staging| staging.trim()).is_some());
        self.io.transport.trim();
        let mut idle = Vec::new();
        for (id, entry) in self.connections.iter_mut() {
            let is_due = entry.connection.survey_usage();
            idle.extend(is_due.then_some(id));
        }
        idle
    }

    /// Only a page's writer can give it up, so any other thread leaves an `idle` notice for it to call too.
    pub fn trim(&mut self, id: ConnectionId, page_policy: PagePolicy) {
        if page_policy == PagePolicy::SendOnly && self.connection(id).is_ok_and(Connection::has_open_page) {
            self.connections.notify(id, Notices { idle: true, ..Notices::default() });
        } else {
            self.update(id, Connection::trim).ok();
        }
    }
}

fn gone() -> Error {
    closed("the connection is closed")
}
