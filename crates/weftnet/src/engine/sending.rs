//! The engine's side of sending: polls for a send that asks for it, flushes open pages, and shares out the shared pool.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::polling::TICK;
use super::worklist::Worklist;
use super::{Engine, gone};
use crate::Result;
use crate::connection::{
    Connection, ConnectionId, Interrupted, Io, Notices, Outgoing, PagePolicy, PageWriter, Polled, Room, SendOutcome,
    Urgency,
};
use crate::memory::{Part, Pool, PoolSize, STUCK_TIME, SpanMut};
use crate::protocol::record::MAX_HEADER;
use crate::transport::PollScope;

pub struct SendScheduler {
    pub shared_pool: Option<Arc<Pool>>,
    /// The connections that wait for the shared pool, oldest first.
    pool_waiters: Worklist,
    /// The connections whose open pages the next poll flushes.
    active_pages: Worklist,
    /// Records may be in a page with nothing else to get them sent.
    pages_need_look: bool,
    /// A writer has sent an uncorked page since the pages were last flushed.
    has_sent_at_once: bool,
    /// The connection whose page a writer has sent last.
    last_sent: Option<ConnectionId>,
}

impl SendScheduler {
    pub fn new(shared_pool: Option<PoolSize>) -> Result<Self> {
        Ok(Self {
            shared_pool: shared_pool.map(|size| Pool::new(size.plus(MAX_HEADER))).transpose()?,
            pool_waiters: Worklist::default(),
            active_pages: Worklist::default(),
            pages_need_look: false,
            has_sent_at_once: false,
            last_sent: None,
        })
    }

    /// Lists a connection for what it waits for.
    pub fn track(&mut self, id: ConnectionId, connection: &Connection) {
        if connection.has_active_page() {
            self.active_pages.push(id);
        }
        if connection.waits_for_shared_pool() {
            self.pool_waiters.push(id);
        }
    }

    pub fn longest_sleep(&self) -> Option<Duration> {
        let has_waiters = !self.pool_waiters.is_empty();
        let can_serve_waiters = has_waiters && self.shared_pool.as_ref().is_some_and(|pool| pool.available() > 0);
        if self.pages_need_look || can_serve_waiters { Some(TICK) } else { has_waiters.then_some(STUCK_TIME) }
    }
}

/// These calls are for the thread that writes the open pages.
impl Engine {
    /// Calls `attempt` until it no longer asks for a poll.
    fn poll_while_asked<T>(
        &mut self,
        id: ConnectionId,
        mut attempt: impl FnMut(&mut Connection, &mut Io, &mut Polled) -> Result<T, Interrupted>,
    ) -> Result<T> {
        self.io.read_clock();
        let mut polled = Polled::NotYet;
        loop {
            let entry = self.connections.get_mut(id).ok_or_else(gone)?;
            let interruption = match attempt(&mut entry.connection, &mut self.io, &mut polled) {
                Ok(outcome) => return Ok(outcome),
                Err(interruption) => interruption,
            };
            self.advance(id);
            if let Interrupted::Failed(error) = interruption {
                return Err(error);
            }
            let is_first = polled == Polled::NotYet;
            self.poll(if is_first { PagePolicy::KeepFilling } else { PagePolicy::Release }, PollScope::Data);
            polled = if is_first { Polled::Once } else { Polled::Enough };
        }
    }

    /// Copies a message. Returns how many of its bytes have been taken, or `None` if it could not begin. Unless that is
    /// all, a `writable` notice will follow.
    pub fn send(&mut self, id: ConnectionId, mut message: Outgoing<'_>) -> Result<Option<usize>> {
        while let Some(room) = self.advance_send(id, &mut message)? {
            message.copy_into(room);
        }
        Ok(message.taken)
    }

    /// One step of [`Self::send`], for a caller that lets go of the engine while it copies. No other send on the
    /// connection may come between the steps.
    pub fn advance_send(&mut self, id: ConnectionId, message: &mut Outgoing<'_>) -> Result<Option<Room>> {
        let outcome = self.poll_while_asked(id, |connection, io, polled| connection.send(io, message, polled))?;
        match outcome {
            SendOutcome::NeedsCopy(room) => return Ok(Some(room)),
            // Advancing it would send the page, which is to go on filling.
            SendOutcome::Packed if self.connection(id)?.is_corked() => self.sync_timer_and_notices(id),
            SendOutcome::Packed => self.send_packed(id),
            SendOutcome::Queued | SendOutcome::Blocked(_) => self.advance(id),
        }
        Ok(None)
    }

    /// See [`Connection::send_zero_copy`].
    pub fn send_zero_copy(&mut self, id: ConnectionId, parts: Vec<Part<'_>>, tag: u64) -> Result<Option<u64>> {
        let number =
            self.poll_while_asked(id, |connection, io, polled| connection.send_zero_copy(io, &parts, tag, *polled))?;
        // The send cannot complete while these hold its memory.
        drop(parts);
        self.advance(id);
        Ok(number)
    }

    /// See [`Connection::has_room_to_send`].
    pub fn has_room_to_send(&mut self, id: ConnectionId, len: usize) -> Result<bool> {
        let has_room = self.poll_while_asked(id, |connection, _, polled| connection.has_room_to_send(len, *polled))?;
        self.advance(id);
        Ok(has_room)
    }

    /// See [`Connection::acquire_buffer`].
    pub fn acquire_buffer(&mut self, id: ConnectionId) -> Result<Option<SpanMut>> {
        let buffer = self.poll_while_asked(id, |connection, _, polled| connection.acquire_buffer(*polled))?;
        self.advance(id);
        Ok(buffer)
    }

    /// See [`Connection::page_writer`].
    pub fn page_writer(&self, id: ConnectionId) -> Result<Option<PageWriter>> {
        Ok(self.connection(id)?.page_writer(&self.io))
    }

    /// For a writer that has just polled, and is about to sleep. Takes the second look at once, which removes the corks of a
    /// round and so spares a timer.
    pub fn end_round(&mut self) {
        if self.sends.pages_need_look {
            self.sends.has_sent_at_once = false;
            self.flush_pages(PagePolicy::Release);
        }
    }

    /// For a writer that has been in the engine since `start`. That time was no pause, so a burst that lasted until then goes on.
    pub fn extend_burst(&self, start: Instant) {
        if self.io.bursts.is_on(start) {
            self.io.bursts.extend(self.io.platform.now());
        }
    }

    /// See [`Connection::send_packed`].
    pub fn send_packed(&mut self, id: ConnectionId) {
        (self.sends.pages_need_look, self.sends.has_sent_at_once) = (true, true);
        let follows_another = self.sends.last_sent.replace(id) != Some(id);
        self.update(id, |connection, io| connection.send_packed(io, follows_another)).ok();
    }

    /// See [`Connection::cork`].
    pub fn cork(&mut self, id: ConnectionId) {
        let Some(entry) = self.connections.get_mut(id) else { return };
        self.io.read_clock();
        entry.connection.cork(&self.io);
        self.sends.pages_need_look = true;
        self.sync_timer_and_notices(id);
        self.apply_urgency(Urgency::AwaitsPoll);
    }
}

impl Engine {
    pub(super) fn flush_pages(&mut self, page_policy: PagePolicy) {
        self.sends.pages_need_look = false;
        let has_sent_at_once = std::mem::take(&mut self.sends.has_sent_at_once);
        for _ in 0..self.sends.active_pages.len() {
            let Some(id) = self.sends.active_pages.pop() else { break };
            let Some(entry) = self.connections.get_mut(id) else { continue };
            let flush = entry.connection.flush_page(&mut self.io, page_policy, has_sent_at_once);
            self.sends.pages_need_look |= flush.needs_second_look;
            self.sends.track(id, &entry.connection);
            if flush.has_changed {
                self.advance(id);
            }
        }
        if self.sends.pages_need_look {
            self.apply_urgency(Urgency::AwaitsPoll);
        }
    }

    /// Tells as many of the shared pool's waiters to try again as it has buffers for.
    pub(super) fn share_out_buffers(&mut self, page_policy: PagePolicy, is_tick: bool) {
        let Some(pool) = self.sends.shared_pool.as_ref().filter(|_| !self.sends.pool_waiters.is_empty()) else {
            return;
        };
        // Only the writer can take back an open page, so the background thread has it try.
        let may_free_page = page_policy == PagePolicy::SendOnly && !self.sends.active_pages.is_empty();
        let chances = pool.available().max(usize::from(may_free_page));
        if is_tick && pool.is_stuck(self.io.now) {
            // A waiter that holds no buffer may now use its reserve, and gets a notice. The others are listed again.
            for _ in 0..self.sends.pool_waiters.len() {
                let Some(id) = self.sends.pool_waiters.pop() else { break };
                self.sync_timer_and_notices(id);
            }
        }
        for _ in 0..chances {
            let Some(id) = self.sends.pool_waiters.pop() else { break };
            if let Some(entry) = self.connections.get_mut(id) {
                entry.connection.forget_blocked_calls();
                self.connections.notify(id, Notices { writable: true, ..Notices::default() });
            }
        }
    }
}
