//! All of a connection's reads and writes: checks them against the peer's exposures, and spreads them over the rails.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::barriers::{Barriers, barrier, handle_in};
use super::budget::{Budgets, CHUNKS_IN_A_BUDGET};
use super::exposures::MAX_EXPOSURES;
use super::requests::Requests;
use super::transfer::{ChunkMemory, ChunkState, Transfer, denied};
use super::{Local, Staged, Token};
use crate::connection::Io;
use crate::connection::rail_link::RailLink;
use crate::connection::rail_set::RailSet;
use crate::memory::Span;
use crate::protocol::{Exposed, ExposureId, Frame, Keys, MAX_RAILS, RailId, Reach, Session, violation};
use crate::transport::PostError;
use crate::{Error, ErrorKind, Result};

const MAX_TRANSFERS: usize = 1 << 16;
/// The oldest transfers move, and the rest wait for them.
const MOVING_TRANSFERS: usize = 32;
/// A staged transfer holds this many staging buffers, on several rails.
const STAGED_CHUNKS_ON_RAILS: usize = 32;
/// On verbs a peer cannot see its memory being used, so it is shown this often that a long transfer is moving.
const SIGN_OF_PROGRESS: Duration = Duration::from_secs(1);

/// The session picks the rails of served chunks, so they all share this rail's budget.
const SERVED: RailId = 0;

/// How far a transfer is. Once it has an outcome, its memory is no longer used.
#[derive(Clone, Debug)]
pub struct Report {
    pub handle: u64,
    pub done: usize,
    pub outcome: Option<Result<()>>,
}

/// The latest report of each transfer, until it is taken.
#[derive(Default)]
struct Reports {
    latest: BTreeMap<u64, Report>,
    changes: u64,
}

impl Reports {
    fn put(&mut self, handle: u64, done: usize, outcome: Option<Result<()>>) {
        self.latest.insert(handle, Report { handle, done, outcome });
        self.changes += 1;
    }
}

#[derive(Default)]
pub struct Transfers {
    /// What the peer has exposed.
    exposed: HashMap<ExposureId, Exposed>,
    /// Revoked by the peer, which waits for the transfers in flight.
    revoking: Vec<ExposureId>,
    by_handle: BTreeMap<u64, Transfer>,
    /// Writes that ended early, by handle. Their exposures count as in use until their barriers have passed.
    unconfirmed: BTreeMap<u64, (ExposureId, Barriers)>,
    pub requests: Requests,
    reports: Reports,
    chunks_completed: u64,
    budgets: Budgets,
    next_sign_of_progress: Option<Instant>,
    /// The last handle or context that was given out.
    last_number: u64,
}

impl Transfers {
    pub fn is_idle(&self) -> bool {
        self.by_handle.is_empty() && self.revoking.is_empty()
    }

    /// It grows with each new report.
    pub fn changes(&self) -> u64 {
        self.reports.changes
    }

    pub fn chunks_completed(&self) -> u64 {
        self.chunks_completed
    }

    pub fn start(&mut self, token: &Token, local: Local, remote_offset: u64) -> Result<u64> {
        if self.by_handle.len() + self.unconfirmed.len() >= MAX_TRANSFERS {
            return Err(Error::new(
                ErrorKind::OutOfRange,
                format!("a connection has at most {MAX_TRANSFERS} transfers"),
            ));
        }
        let mut transfer = Transfer::new(token.id, local, remote_offset);
        if let Some(exposed) = self.exposed.get(&token.id) {
            transfer.authorize(exposed)?;
        }
        self.last_number += 1;
        self.by_handle.insert(self.last_number, transfer);
        Ok(self.last_number)
    }

    /// It ends with this error as soon as what is in flight has.
    pub fn cancel(&mut self, handle: u64, error: Error) {
        let Some(transfer) = self.by_handle.get_mut(&handle) else { return };
        transfer.failure.get_or_insert(error);
        if !transfer.is_posted() {
            self.finish(handle);
        }
    }

    pub fn forget(&mut self, handle: u64) {
        if let Some(transfer) = self.by_handle.get_mut(&handle) {
            transfer.is_forgotten = true;
        }
        self.reports.latest.remove(&handle);
    }

    pub fn copy_staged(&mut self, handle: u64, copy: impl FnMut(usize, Staged<'_>)) {
        if let Some(transfer) = self.by_handle.get_mut(&handle).filter(|transfer| transfer.failure.is_none()) {
            transfer.copy_staged(copy);
        }
    }

    pub fn take_report(&mut self, handle: Option<u64>) -> Option<Report> {
        let handle = handle.or_else(|| self.reports.latest.keys().next().copied())?;
        self.reports.latest.remove(&handle)
    }

    fn awaiting_exposure(&mut self, id: ExposureId) -> impl Iterator<Item = &mut Transfer> {
        self.by_handle.values_mut().filter(move |transfer| transfer.exposure == id && transfer.reach.is_none())
    }

    pub fn handle_expose(&mut self, exposed: Exposed) -> Result<()> {
        if self.exposed.len() + self.revoking.len() >= MAX_EXPOSURES {
            return Err(violation("it has too many exposures"));
        }
        for transfer in self.awaiting_exposure(exposed.id) {
            if let Err(error) = transfer.authorize(&exposed) {
                transfer.failure.get_or_insert(error);
            }
        }
        self.exposed.insert(exposed.id, exposed);
        Ok(())
    }

    pub fn handle_unknown(&mut self, id: &ExposureId) {
        let barriers = handle_in(id).and_then(|handle| self.barriers_of(handle));
        if let Some(barriers) = barriers.filter(|barriers| barriers.awaits_answer()) {
            return barriers.handle_answer();
        }
        for transfer in self.awaiting_exposure(*id) {
            transfer.failure.get_or_insert_with(|| denied("the token has been revoked, or is another connection's"));
        }
    }

    fn barriers_of(&mut self, handle: u64) -> Option<&mut Barriers> {
        let of_running = self.by_handle.get_mut(&handle).map(|transfer| &mut transfer.barriers);
        of_running.or(self.unconfirmed.get_mut(&handle).map(|(_, barriers)| barriers))
    }

    pub fn handle_revoke(&mut self, id: ExposureId) {
        let known = self.exposed.remove(&id);
        self.revoking.extend(known.map(|exposed| exposed.id));
    }

    pub fn handle_completion(&mut self, session: &mut Session<Span>, context: u64, now: Instant) {
        for (&handle, transfer) in self.by_handle.iter_mut().take(MOVING_TRANSFERS) {
            let (is_read, is_staged) = (transfer.is_read(), transfer.is_staged());
            let Some(chunk) = transfer.chunks.iter_mut().find(|chunk| chunk.context == context) else { continue };
            match chunk.state {
                ChunkState::Posted(rail, in_flight) => {
                    self.budgets.handle_completed(rail, chunk.len, in_flight, now);
                    let (sent, received) = if is_read { (0, chunk.len) } else { (chunk.len, 0) };
                    session.rails.record_traffic(rail, sent, received, Some(now));
                }
                ChunkState::Requested(in_flight) => self.budgets.handle_completed(SERVED, chunk.len, in_flight, now),
                _ => return,
            }
            self.chunks_completed += 1;
            chunk.state = if is_read && is_staged { ChunkState::AwaitsCopy } else { ChunkState::Done };
            self.reports.put(handle, transfer.bytes_done, None);
            if self.next_sign_of_progress.is_none_or(|due| due <= now) {
                self.next_sign_of_progress = Some(now + SIGN_OF_PROGRESS);
                session.send_control(barrier(0));
            }
            return;
        }
    }

    pub fn advance(&mut self, io: &mut Io, session: &mut Session<Span>, rail_set: &RailSet) {
        while let Some(context) = self.requests.pop_completed() {
            self.handle_completion(session, context, io.now);
        }
        self.recover_lost_chunks(session, rail_set);
        self.unconfirmed.retain(|_, (_, barriers)| !barriers.have_passed());
        let (mut next, mut moving) = (0, 0);
        while moving < MOVING_TRANSFERS
            && let Some((&handle, _)) = self.by_handle.range(next..).next()
        {
            self.advance_one(io, handle, session, rail_set).unwrap_or_else(|error| self.cancel(handle, error));
            moving += usize::from(self.by_handle.contains_key(&handle));
            next = handle + 1;
        }
        for (&handle, (_, barriers)) in &mut self.unconfirmed {
            barriers.send(handle, session);
        }
        let is_in_use = |id| {
            self.by_handle.values().any(|transfer| transfer.exposure == id && transfer.reach.is_some())
                || self.unconfirmed.values().any(|(exposure, _)| *exposure == id)
        };
        for id in self.revoking.extract_if(.., |id| !is_in_use(*id)) {
            session.send_control(Frame::Revoked(id));
        }
    }

    /// Only when both ends have closed a rail can nothing of a chunk's first try arrive late. A transfer that has failed makes no
    /// second try, so it has its memory back once this end has, and a barrier stands for a write that may yet land.
    pub fn recover_lost_chunks(&mut self, session: &Session<Span>, rail_set: &RailSet) {
        for transfer in self.by_handle.values_mut().take(MOVING_TRANSFERS) {
            let (has_failed, is_write) = (transfer.failure.is_some(), !transfer.is_read());
            for chunk in &mut transfer.chunks {
                let ChunkState::Posted(rail, _) = chunk.state else { continue };
                let is_settled = session.rails.is_settled(rail);
                if rail_set.has_link(rail) || !(is_settled || has_failed) {
                    continue;
                }
                self.budgets.handle_lost(rail, chunk.len);
                chunk.state = ChunkState::Ready;
                if is_write && !is_settled {
                    transfer.barriers.require_on(rail);
                }
            }
        }
    }

    fn advance_one(&mut self, io: &mut Io, handle: u64, session: &mut Session<Span>, rail_set: &RailSet) -> Result<()> {
        let Some(transfer) = self.by_handle.get_mut(&handle) else { return Ok(()) };
        let mut is_worth_reporting = transfer.retire_chunks();
        if let Some(failure) = &transfer.failure {
            return Err(failure.clone());
        }
        let Some(mut reach) = transfer.reach.clone() else {
            // A token can outrun its EXPOSE.
            if !transfer.has_asked {
                transfer.has_asked = true;
                session.send_control(Frame::Ask(transfer.exposure));
            }
            return Ok(());
        };
        if transfer.is_all_done() {
            transfer.barriers.send(handle, session);
            if transfer.barriers.have_passed() {
                self.finish(handle);
            }
            return Ok(());
        }

        if !session.rails.any_up() {
            return Ok(());
        }
        let mut rails = usable_rails(&reach, session, rail_set);
        if rails.is_empty() {
            reach = Reach::Served;
            rails.push(SERVED);
        }
        self.budgets.limit_to(session.larger_window(), &rails);
        // The session cuts a served chunk into pages. One of memory with keys may yet be posted, if their rail comes back.
        let largest = if transfer.reach == Some(Reach::Served) { usize::MAX } else { rail_set.limits().max_transfer };
        let chunk_size = self.budgets.chunk_size(&rails).min(largest);
        let is_pinned = rail_set.limits().pins_memory;
        let most_chunks = match (transfer.is_staged(), rails.len()) {
            // Chunks are retired in order, so a fast rail needs room to run ahead of a slow one.
            (false, _) => (2 * self.budgets.total(&rails) / chunk_size).max(CHUNKS_IN_A_BUDGET),
            (true, 2..) => STAGED_CHUNKS_ON_RAILS,
            (true, _) => CHUNKS_IN_A_BUDGET,
        };
        while !transfer.is_all_cut() && transfer.chunks.len() < most_chunks {
            self.last_number += 1;
            transfer.cut_chunk(chunk_size, is_pinned, self.last_number, &io.staging)?;
            is_worth_reporting |= transfer.is_staged();
        }
        if is_worth_reporting {
            self.reports.put(handle, transfer.bytes_done, None);
        }
        // The bytes of a write that has been reported as cancelled must not come after those of a later one.
        if self.unconfirmed.values().any(|(exposure, _)| *exposure == transfer.exposure) {
            return Ok(());
        }
        match reach {
            Reach::Keys(keys) => post_chunks(io, transfer, &keys, &mut self.budgets, &rail_set.links, &rails)?,
            Reach::Served => request_chunks(session, transfer, &mut self.requests, &mut self.budgets, io.now),
        }
        Ok(())
    }

    fn finish(&mut self, handle: u64) {
        self.reports.latest.remove(&handle);
        let Some(transfer) = self.by_handle.remove(&handle) else { return };
        if !transfer.barriers.have_passed() {
            self.unconfirmed.insert(handle, (transfer.exposure, transfer.barriers));
        }
        if !transfer.is_forgotten {
            self.reports.put(handle, transfer.bytes_done, Some(transfer.failure.map_or(Ok(()), Err)));
        }
    }

    /// Call this once every link has closed.
    pub fn fail_all(&mut self, error: &Error) {
        self.requests = Requests::default();
        while let Some(mut entry) = self.by_handle.first_entry() {
            entry.get_mut().failure.get_or_insert_with(|| error.clone());
            let handle = *entry.key();
            self.finish(handle);
        }
        self.unconfirmed.clear();
        self.exposed = HashMap::new();
    }
}

/// The rails whose budgets a transfer may use.
fn usable_rails(reach: &Reach, session: &Session<Span>, rail_set: &RailSet) -> ArrayVec<RailId, MAX_RAILS> {
    let Reach::Keys(keys) = reach else { return [SERVED].into_iter().collect() };
    // A rail that was not up when the memory was exposed has no key to it.
    let is_usable = |rail: &RailId| session.rails.can_use_keys(*rail) && keys[*rail].is_some();
    // A sealed link uses no keys, whatever the peer has offered.
    rail_set
        .links
        .iter()
        .filter(|link| link.link.capabilities.has_remote_memory)
        .map(|link| link.rail)
        .filter(is_usable)
        .collect()
}

fn request_chunks(
    session: &mut Session<Span>,
    transfer: &mut Transfer,
    requests: &mut Requests,
    budgets: &mut Budgets,
    now: Instant,
) {
    for chunk in transfer.chunks.iter_mut().filter(|chunk| chunk.state == ChunkState::Ready) {
        if !requests.has_room() || budgets.choose(&[SERVED]).is_none() {
            break;
        }
        let offset = transfer.remote_offset + chunk.offset as u64;
        match &chunk.memory {
            ChunkMemory::Target(into) => requests.read(session, transfer.exposure, offset, into, chunk.context),
            ChunkMemory::Source(from) => requests.write(session, transfer.exposure, offset, from, chunk.context),
            ChunkMemory::Unfilled(_) => continue,
        }
        chunk.state = ChunkState::Requested(budgets.handle_posted(SERVED, chunk.len, now));
    }
}

fn post_chunks(
    io: &mut Io,
    transfer: &mut Transfer,
    keys: &Keys,
    budgets: &mut Budgets,
    links: &[RailLink],
    rails: &[RailId],
) -> Result<()> {
    let is_read = transfer.is_read();
    for chunk in transfer.chunks.iter_mut().filter(|chunk| chunk.state == ChunkState::Ready) {
        let chosen = budgets.choose(rails);
        let Some(RailLink { rail, link, .. }) = links.iter().find(|link| Some(link.rail) == chosen) else { break };
        let Some(start) = keys[*rail] else { break };
        let at = start.plus(transfer.remote_offset + chunk.offset as u64);
        let posted = match &chunk.memory {
            ChunkMemory::Target(into) => io.transport.read(link.id, into, at, chunk.context),
            ChunkMemory::Source(from) => io.transport.write(link.id, from, at, true, chunk.context),
            ChunkMemory::Unfilled(_) => continue,
        };
        match posted {
            Ok(()) => {}
            Err(PostError::Busy) => break,
            Err(PostError::Failed(error)) => return Err(error),
        }
        chunk.state = ChunkState::Posted(*rail, budgets.handle_posted(*rail, chunk.len, io.now));
        if !is_read && !link.capabilities.confirms_writes {
            transfer.barriers.require_on(*rail);
        }
    }
    Ok(())
}
