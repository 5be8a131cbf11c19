//! All of a connection's reads and writes: checks them against the peer's exposures, gives them turns to send, and ends them.
//!
//! A transfer is looked at only when something has happened to it, or when it is its turn. So the cost of one does not grow with
//! the number of others.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::barriers::{Barriers, barrier};
use super::budget::SERVED;
use super::chunk::ChunkState;
use super::dispatch::{Dispatch, TurnEnd};
use super::peer_exposures::PeerExposures;
use super::reports::Reports;
use super::requests::Requests;
use super::transfer::{Transfer, denied, handle_in};
use super::{Local, Ranges, Report, Staged};
use crate::connection::Io;
use crate::connection::rail_set::RailSet;
use crate::memory::Span;
use crate::protocol::{Exposed, ExposureId, MAX_RAILS, Session};
use crate::{Error, ErrorKind, Result};

const MAX_TRANSFERS: usize = 1 << 16;
/// The most ranges of all of a connection's transfers. Each takes 24 bytes.
const MAX_PENDING_RANGES: usize = 1 << 24;
/// A peer cannot see a device use its memory, so it is shown this often that a long transfer is moving.
const SIGN_OF_PROGRESS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Transfers {
    by_handle: BTreeMap<u64, Transfer>,
    last_handle: u64,
    /// The number of ranges that the running transfers began with.
    pending_ranges: usize,
    /// The transfers that something has happened to since the last advance.
    changed: BTreeSet<u64>,
    /// The transfers that have more to send. The queue may also name transfers that have ended.
    awaiting_turn: VecDeque<u64>,
    awaiting_staging: BTreeSet<u64>,
    failed_in_flight: BTreeSet<u64>,
    /// The exposure of each write that ended before its barrier, by the write's handle. The exposure is in use until the barrier passes.
    unconfirmed: BTreeMap<u64, ExposureId>,
    /// The exposure of each request that outlived its transfer, by the request's context. The exposure is in use until the peer answers.
    abandoned: BTreeMap<u64, ExposureId>,
    exposures: PeerExposures,
    dispatch: Dispatch,
    barriers: Barriers,
    pub reports: Reports,
    chunks_completed: u64,
    next_sign_of_progress: Option<Instant>,
}

impl Transfers {
    pub fn is_idle(&self) -> bool {
        self.by_handle.is_empty() && self.abandoned.is_empty() && !self.exposures.has_revocations()
    }

    pub fn chunks_completed(&self) -> u64 {
        self.chunks_completed
    }

    pub fn requests(&mut self) -> &mut Requests {
        &mut self.dispatch.requests
    }

    pub fn start(&mut self, session: &mut Session<Span>, id: ExposureId, local: Local, ranges: Ranges) -> Result<u64> {
        if self.by_handle.len() + self.unconfirmed.len() >= MAX_TRANSFERS
            || self.pending_ranges + ranges.count() > MAX_PENDING_RANGES
        {
            let limit =
                format!("a connection has at most {MAX_TRANSFERS} transfers, with {MAX_PENDING_RANGES} ranges in all");
            return Err(Error::new(ErrorKind::OutOfRange, limit));
        }
        let handle = self.last_handle + 1;
        let mut transfer = Transfer::new(handle, id, local, ranges);
        if let Some(exposed) = self.exposures.get(&id) {
            transfer.authorize(exposed)?;
            self.exposures.add_user(&id);
        } else {
            self.exposures.wait_for(id, handle, session);
        }
        self.last_handle = handle;
        self.pending_ranges += transfer.ranges.count();
        self.by_handle.insert(handle, transfer);
        self.changed.insert(handle);
        Ok(handle)
    }

    /// It ends with this error as soon as what is in flight has.
    pub fn cancel(&mut self, handle: u64, error: Error) {
        let Some(transfer) = self.by_handle.get_mut(&handle) else { return };
        transfer.failure.get_or_insert(error);
        if transfer.is_in_flight() {
            self.failed_in_flight.insert(handle);
        } else {
            self.finish(handle);
        }
    }

    pub fn forget(&mut self, handle: u64) {
        if let Some(transfer) = self.by_handle.get_mut(&handle) {
            transfer.is_forgotten = true;
        }
        self.reports.take(Some(handle));
    }

    pub fn copy_staged(&mut self, handle: u64, copy: impl FnMut(usize, Staged<'_>)) {
        if let Some(transfer) = self.by_handle.get_mut(&handle).filter(|transfer| transfer.awaits_copy()) {
            transfer.copy_staged(copy);
            self.changed.insert(handle);
        }
    }

    pub fn handle_expose(&mut self, exposed: Exposed) -> Result<()> {
        let id = exposed.id;
        self.exposures.handle_expose(exposed.clone())?;
        for handle in self.exposures.take_waiting(id) {
            match self.by_handle.get_mut(&handle).map(|transfer| transfer.authorize(&exposed)) {
                Some(Ok(())) => self.exposures.add_user(&id),
                Some(Err(error)) => self.cancel(handle, error),
                None => {}
            }
            self.changed.insert(handle);
        }
        Ok(())
    }

    pub fn handle_unknown(&mut self, id: &ExposureId) {
        for handle in self.barriers.handle_unknown(id).unwrap_or_default() {
            if let Some(transfer) = self.by_handle.get_mut(&handle) {
                transfer.awaits_barrier = false;
                self.changed.insert(handle);
            } else if let Some(exposure) = self.unconfirmed.remove(&handle) {
                self.exposures.remove_user(&exposure);
            }
        }
        for handle in self.exposures.take_waiting(*id) {
            self.cancel(
                handle,
                denied("the token has been revoked, its memory has been freed, or it is another connection's"),
            );
        }
    }

    pub fn handle_revoke(&mut self, id: ExposureId) {
        self.exposures.handle_revoke(id);
    }

    pub fn handle_completion(&mut self, session: &mut Session<Span>, rail_set: &RailSet, context: u64, now: Instant) {
        let handle = handle_in(context);
        let Some(transfer) = self.by_handle.get_mut(&handle) else { return };
        let is_read = transfer.is_read();
        let Some(chunk) = transfer.chunk_of(context) else { return };
        let ChunkState::InFlight(rail, in_flight) = chunk.state else { return };
        self.dispatch.budgets.handle_completed(rail, chunk.len, in_flight, now);
        chunk.state = if is_read && chunk.is_staged { ChunkState::AwaitsCopy } else { ChunkState::Done };
        if rail != SERVED {
            let (sent, received) = if is_read { (0, chunk.len) } else { (chunk.len, 0) };
            session.record_transfer(rail, sent, received, now);
            transfer.unconfirmed_rails |= u8::from(!is_read && !rail_set.limits().confirms_writes) << rail;
        }
        self.chunks_completed += 1;
        self.changed.insert(handle);
        if self.next_sign_of_progress.is_none_or(|due| due <= now) {
            self.next_sign_of_progress = Some(now + SIGN_OF_PROGRESS);
            session.send_control(barrier(0));
        }
    }

    pub fn advance(&mut self, io: &Io, session: &mut Session<Span>, rail_set: &mut RailSet) {
        if self.is_idle() && self.barriers.is_all_sent() {
            return;
        }
        while let Some(context) = self.dispatch.requests.pop_completed() {
            match self.abandoned.remove(&context) {
                Some(exposure) => self.exposures.remove_user(&exposure),
                None => self.handle_completion(session, rail_set, context, io.now),
            }
        }
        self.recover_lost_chunks(session, rail_set);
        self.abandon_requests(session, rail_set);
        while let Some(handle) = self.changed.pop_first() {
            self.settle(handle);
        }
        // The bytes of a write that has been reported as cancelled must not come after those of a later one.
        if session.is_any_rail_up() && self.unconfirmed.is_empty() && self.abandoned.is_empty() {
            self.give_turns(io, session, rail_set);
        }
        self.barriers.send(session);
        self.exposures.answer_revocations(session);
    }

    /// Only when both ends have closed a rail can nothing of a chunk's first try arrive late. A transfer that has failed makes no
    /// second try, so it has its memory back once this end has, and a barrier stands for a write that may yet land.
    pub fn recover_lost_chunks(&mut self, session: &Session<Span>, rail_set: &RailSet) {
        let budgets = &mut self.dispatch.budgets;
        if (0..MAX_RAILS).all(|rail| budgets.chunks_in_flight(rail) == 0 || rail_set.has_link(rail)) {
            return;
        }
        for (&handle, transfer) in &mut self.by_handle {
            let (has_failed, is_write, mut unsettled_rails) = (transfer.failure.is_some(), !transfer.is_read(), 0);
            for (_, chunk) in transfer.chunks_mut() {
                let ChunkState::InFlight(rail @ ..SERVED, _) = chunk.state else { continue };
                let is_settled = session.is_rail_settled(rail);
                if rail_set.has_link(rail) || !(is_settled || has_failed) {
                    continue;
                }
                budgets.release(rail, chunk.len);
                chunk.state = ChunkState::Ready;
                unsettled_rails |= u8::from(is_write && !is_settled) << rail;
                self.changed.insert(handle);
            }
            transfer.unconfirmed_rails |= unsettled_rails;
        }
    }

    /// A served read that has failed gives its memory back without waiting for the peer's answers. A write does so only in an outage,
    /// as a link may be sending from its memory.
    fn abandon_requests(&mut self, session: &mut Session<Span>, rail_set: &RailSet) {
        for &handle in &self.failed_in_flight {
            let can_abandon = |transfer: &&mut Transfer| transfer.is_read() || rail_set.links.is_empty();
            let Some(transfer) = self.by_handle.get_mut(&handle).filter(can_abandon) else { continue };
            let exposure = transfer.exposure;
            for (context, chunk) in transfer.chunks_mut() {
                if matches!(chunk.state, ChunkState::InFlight(SERVED, _)) {
                    chunk.state = ChunkState::Ready;
                    self.dispatch.budgets.release(SERVED, chunk.len);
                    self.dispatch.requests.abandon(session, context);
                    self.exposures.add_user(&exposure);
                    self.abandoned.insert(context, exposure);
                    self.changed.insert(handle);
                }
            }
        }
    }

    /// Acts on what has happened to a transfer: reports it, ends it, or queues it to send more.
    fn settle(&mut self, handle: u64) {
        let Some(transfer) = self.by_handle.get_mut(&handle) else { return };
        let done_before = transfer.bytes_done;
        self.dispatch.staging_bytes -= transfer.retire_chunks();
        if let Some(failure) = transfer.failure.clone() {
            return self.cancel(handle, failure);
        }
        if transfer.reach.is_none() {
            return;
        }
        if transfer.is_all_done() {
            transfer.await_barrier(&mut self.barriers);
            if !transfer.awaits_barrier {
                return self.finish(handle);
            }
        } else if !std::mem::replace(&mut transfer.is_queued, true) {
            self.awaiting_turn.push_back(handle);
        }
        if transfer.bytes_done > done_before || transfer.awaits_copy() {
            self.reports.put(transfer.progress());
        }
    }

    /// A transfer that fills the rails goes to the back of the queue, so that a long one holds up no other.
    fn give_turns(&mut self, io: &Io, session: &mut Session<Span>, rail_set: &mut RailSet) {
        loop {
            if let Some(&handle) = self.awaiting_staging.first()
                && let Some(oldest) = self.by_handle.get_mut(&handle).filter(|it| self.dispatch.has_staging_for(it))
            {
                self.awaiting_staging.remove(&handle);
                if !std::mem::replace(&mut oldest.is_queued, true) {
                    self.awaiting_turn.push_front(handle);
                }
            }
            let Some(handle) = self.awaiting_turn.pop_front() else { return };
            let Some(transfer) = self.by_handle.get_mut(&handle).filter(|it| it.failure.is_none()) else { continue };
            transfer.is_queued = false;
            let end = self.dispatch.take_turn(io, transfer, session, rail_set);
            if transfer.awaits_copy() {
                self.reports.put(transfer.progress());
            }
            match end {
                Ok(TurnEnd::Idle) => {}
                Ok(TurnEnd::NoStaging) => _ = self.awaiting_staging.insert(handle),
                Ok(TurnEnd::NoRoom { has_sent }) => {
                    transfer.is_queued = true;
                    return self.awaiting_turn.insert(if has_sent { self.awaiting_turn.len() } else { 0 }, handle);
                }
                Err(error) => self.cancel(handle, error),
            }
        }
    }

    fn finish(&mut self, handle: u64) {
        self.reports.take(Some(handle));
        self.changed.remove(&handle);
        let Some(mut transfer) = self.by_handle.remove(&handle) else { return };
        self.pending_ranges -= transfer.ranges.count();
        self.dispatch.staging_bytes -= transfer.staging_bytes();
        transfer.await_barrier(&mut self.barriers);
        if transfer.awaits_barrier {
            self.unconfirmed.insert(handle, transfer.exposure);
        } else if transfer.reach.is_some() {
            self.exposures.remove_user(&transfer.exposure);
        } else {
            self.exposures.stop_waiting(transfer.exposure, handle);
        }
        self.awaiting_staging.remove(&handle);
        self.failed_in_flight.remove(&handle);
        // While the peer stalls, nothing else takes cancelled transfers out of the queue.
        if self.awaiting_turn.len() > 2 * MAX_TRANSFERS {
            self.awaiting_turn.retain(|handle| self.by_handle.contains_key(handle));
        }
        if !transfer.is_forgotten {
            let outcome = Some(transfer.failure.take().map_or(Ok(()), Err));
            self.reports.put(Report { outcome, ..transfer.progress() });
        }
    }

    /// Call this once every link has closed.
    pub fn fail_all(&mut self, error: &Error) {
        while let Some(mut entry) = self.by_handle.first_entry() {
            entry.get_mut().failure.get_or_insert_with(|| error.clone());
            let handle = *entry.key();
            self.finish(handle);
        }
        let Self { reports, chunks_completed, last_handle, .. } = std::mem::take(self);
        *self = Self { reports, chunks_completed, last_handle, ..Self::default() };
    }
}
