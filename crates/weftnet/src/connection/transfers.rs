//! Reads and writes of the peer's memory.
//!
//! A provider drops the connection over a bad key, so every transfer is checked first against what the peer has said.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::Token;
use super::engine::Io;
use super::exposures::MAX_EXPOSURES;
use super::port::Port;
use super::transfer_budget::{Budgets, PIECES_IN_A_BUDGET};
use crate::memory::{Span, SpanMut, Staging, Target, VolatileSlice, VolatileSliceMut};
use crate::protocol::{Departure, Exposed, ExposureId, Frame, Keys, MAX_RAILS, RailId, Session};
use crate::rma::Access;
use crate::transport::PostError;
use crate::{Error, ErrorKind, Result};

const MAX_TRANSFERS: usize = 1 << 16;
/// The oldest transfers move, and the rest wait their turn.
const MOVING_TRANSFERS: usize = 32;
/// A staged transfer holds this many staging buffers, on several rails.
const STAGED_PIECES_ON_RAILS: usize = 32;
/// On verbs a peer cannot see its memory being used, so it is shown this often that a long transfer is moving.
const SIGN_OF_PROGRESS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// This end's memory.
pub enum Local {
    ReadInto(Target),
    WriteFrom(Span),
    /// So many bytes, which pass through staging in [`Transfers::copy_staged`].
    StagedRead(usize),
    StagedWrite(usize),
}

impl Local {
    pub fn size(&self) -> usize {
        match self {
            Self::ReadInto(target) => target.len(),
            Self::WriteFrom(span) => span.len(),
            Self::StagedRead(len) | Self::StagedWrite(len) => *len,
        }
    }

    fn is_staged(&self) -> bool {
        matches!(self, Self::StagedRead(_) | Self::StagedWrite(_))
    }
}

/// A staging buffer that waits for the caller.
pub enum Staged<'a> {
    ToFill(VolatileSliceMut<'a>),
    ToEmpty(VolatileSlice<'a>),
}

enum Buffer {
    Unfilled(SpanMut),
    Source(Span),
    Target(Target),
}

impl Buffer {
    fn len(&self) -> usize {
        match self {
            Self::Unfilled(span) => span.len(),
            Self::Source(span) => span.len(),
            Self::Target(span) => span.len(),
        }
    }
}

/// How far a transfer is. Once it has an outcome, the memory is no longer touched.
#[derive(Clone, Debug)]
pub struct Report {
    pub done: usize,
    pub outcome: Option<Result<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Staging that has yet to be filled, or emptied.
    Copying,
    Ready,
    Posted(RailId, Departure),
    Done,
}

struct Chunk {
    serial: u64,
    offset: usize,
    span: Buffer,
    state: State,
}

struct Transfer {
    exposure: ExposureId,
    direction: Direction,
    local: Local,
    len: usize,
    remote_offset: u64,
    /// `Some` once it has been checked.
    keys: Option<Box<Keys>>,
    /// Nobody waits for its last report.
    is_forgotten: bool,
    has_asked: bool,
    cut: usize,
    done: usize,
    chunks: VecDeque<Chunk>,
    failure: Option<Error>,
    /// A bit for each rail whose writes may have completed before they were in the peer's memory.
    unconfirmed_rails: u8,
    /// The barriers that it has sent, and that have no answer yet.
    barriers: u8,
}

#[derive(Default)]
pub struct Transfers {
    known: HashMap<ExposureId, Exposed>,
    /// Revoked by the peer, which waits for the transfers under way.
    revoking: Vec<ExposureId>,
    transfers: BTreeMap<u64, Transfer>,
    pub reports: BTreeMap<u64, Report>,
    /// Counts changes to the reports.
    pub changes: u64,
    pub pieces_finished: u64,
    budgets: Budgets,
    next_sign_of_progress: Option<Instant>,
    serial: u64,
}

fn denied(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::RemoteAccess, why)
}

/// A barrier is an ASK for an id that no exposure has, which every version of the protocol answers with UNKNOWN. The id
/// is the transfer's handle, and 0 is nobody's.
fn barrier(handle: u64) -> Frame {
    Frame::Ask(u128::from(handle).to_le_bytes())
}

impl Transfer {
    /// On verbs a write completes when the peer's adapter has it. It is sure to be in memory only once a message behind
    /// it on the same rail has been received. Returns whether all of them are.
    fn confirm(&mut self, handle: u64, session: &mut Session<Span>) -> bool {
        for rail in (0..MAX_RAILS).filter(|rail| self.unconfirmed_rails >> rail & 1 == 1) {
            session.rails.send_on(rail, barrier(handle));
            self.barriers += 1;
        }
        self.unconfirmed_rails = 0;
        self.barriers == 0
    }

    fn check(&mut self, exposed: &Exposed) -> Result<()> {
        let (wanted, verb) =
            if self.direction == Direction::Read { (Access::Read, "read") } else { (Access::Write, "written") };
        if exposed.access != wanted && exposed.access != Access::ReadWrite {
            return Err(denied(format!("the memory was not exposed to be {verb}")));
        }
        if self.remote_offset.checked_add(self.len as u64).is_none_or(|end| end > exposed.len) {
            return Err(denied(format!(
                "{} bytes at offset {} are outside the {} exposed",
                self.len, self.remote_offset, exposed.len
            )));
        }
        if exposed.keys == Keys::default() {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                "the peer could not lock the memory; raise `ulimit -l` there",
            ));
        }
        self.keys = Some(Box::new(exposed.keys));
        Ok(())
    }

    fn cut_chunk(&mut self, most: usize, is_pinned: bool, serial: u64, staging: &Arc<Staging>) -> Result<()> {
        let len = most.min(self.len - self.cut);
        let fitted = |rest: &Span| if is_pinned { len.min(rest.len_in_one_granule()) } else { len };
        let (span, state) = match &mut self.local {
            Local::ReadInto(rest) => (Buffer::Target(rest.split_to(fitted(rest))), State::Ready),
            Local::WriteFrom(rest) => (Buffer::Source(rest.split_to(fitted(rest))), State::Ready),
            Local::StagedRead(_) => (Buffer::Target(staging.take(len)?.into_target()), State::Ready),
            Local::StagedWrite(_) => (Buffer::Unfilled(staging.take(len)?), State::Copying),
        };
        let offset = self.cut;
        self.cut += span.len();
        self.chunks.push_back(Chunk { serial, offset, span, state });
        Ok(())
    }

    fn is_posted(&self) -> bool {
        self.chunks.iter().any(|chunk| matches!(chunk.state, State::Posted(..)))
    }
}

impl Transfers {
    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty() && self.revoking.is_empty()
    }

    pub fn start(&mut self, token: &Token, local: Local, remote_offset: u64) -> Result<u64> {
        if self.transfers.len() >= MAX_TRANSFERS {
            return Err(Error::new(
                ErrorKind::OutOfRange,
                format!("a connection has at most {MAX_TRANSFERS} transfers"),
            ));
        }
        let len = local.size();
        let direction =
            if matches!(local, Local::ReadInto(_) | Local::StagedRead(_)) { Direction::Read } else { Direction::Write };
        let mut transfer = Transfer {
            exposure: token.id,
            direction,
            local,
            len,
            remote_offset,
            keys: None,
            is_forgotten: false,
            has_asked: false,
            cut: 0,
            done: 0,
            chunks: VecDeque::new(),
            failure: None,
            unconfirmed_rails: 0,
            barriers: 0,
        };
        self.known.get(&token.id).map_or(Ok(()), |exposed| transfer.check(exposed))?;
        self.serial += 1;
        self.transfers.insert(self.serial, transfer);
        Ok(self.serial)
    }

    /// It ends with this error as soon as what is under way has.
    pub fn cancel(&mut self, handle: u64, error: Error) {
        if let Some(transfer) = self.transfers.get_mut(&handle) {
            transfer.failure.get_or_insert(error);
            if !transfer.is_posted() {
                self.finish(handle);
            }
        }
    }

    pub fn forget(&mut self, handle: u64) {
        if let Some(transfer) = self.transfers.get_mut(&handle) {
            transfer.is_forgotten = true;
        }
        self.reports.remove(&handle);
    }

    /// Has `copy` fill each staging buffer of a write, or empty each of a read, given its offset in the caller's bytes.
    pub fn copy_staged(&mut self, handle: u64, mut copy: impl FnMut(usize, Staged<'_>)) {
        let Some(transfer) = self.transfers.get_mut(&handle).filter(|transfer| transfer.failure.is_none()) else {
            return;
        };
        for chunk in transfer.chunks.iter_mut().filter(|chunk| chunk.state == State::Copying) {
            match &mut chunk.span {
                Buffer::Unfilled(buffer) => {
                    copy(chunk.offset, Staged::ToFill(buffer.as_volatile_mut()));
                    chunk.span = Buffer::Source(buffer.split_to(usize::MAX).freeze());
                }
                Buffer::Target(buffer) => copy(chunk.offset, Staged::ToEmpty(buffer.as_volatile())),
                Buffer::Source(_) => {}
            }
            chunk.state = if transfer.direction == Direction::Write { State::Ready } else { State::Done };
        }
    }

    pub fn handle_expose(&mut self, exposed: Exposed) -> Result<()> {
        if self.known.len() + self.revoking.len() >= MAX_EXPOSURES {
            return Err(Error::new(ErrorKind::Protocol, "the peer broke the protocol: it has too many exposures"));
        }
        for transfer in
            self.transfers.values_mut().filter(|transfer| transfer.exposure == exposed.id && transfer.keys.is_none())
        {
            transfer.failure = transfer.failure.take().or(transfer.check(&exposed).err());
        }
        self.known.insert(exposed.id, exposed);
        Ok(())
    }

    pub fn handle_unknown(&mut self, id: &ExposureId) {
        let handle = u64::try_from(u128::from_le_bytes(*id)).ok();
        if let Some(transfer) = handle.and_then(|handle| self.transfers.get_mut(&handle)).filter(|it| it.barriers > 0) {
            transfer.barriers -= 1;
            return;
        }
        for transfer in
            self.transfers.values_mut().filter(|transfer| transfer.exposure == *id && transfer.keys.is_none())
        {
            transfer.failure.get_or_insert_with(|| denied("the token has been revoked, or is another connection's"));
        }
    }

    pub fn handle_revoke(&mut self, id: ExposureId) {
        self.revoking.extend(self.known.remove(&id).map(|_| id));
    }

    /// An operation that was posted with this token has succeeded.
    pub fn handle_finished(&mut self, session: &mut Session<Span>, serial: u64, now: Instant) {
        for (handle, transfer) in self.transfers.iter_mut().take(MOVING_TRANSFERS) {
            let Some(chunk) = transfer.chunks.iter_mut().find(|chunk| chunk.serial == serial) else { continue };
            let (is_read, len) = (transfer.direction == Direction::Read, chunk.span.len());
            if let State::Posted(rail, departure) = chunk.state {
                self.budgets.handle_finished(rail, len, departure, now);
                self.pieces_finished += 1;
                session.rails.count(rail, if is_read { 0 } else { len }, if is_read { len } else { 0 }, Some(now));
            }
            chunk.state = if is_read && transfer.local.is_staged() { State::Copying } else { State::Done };
            self.reports.insert(*handle, Report { done: transfer.done, outcome: None });
            self.changes += 1;
            if self.next_sign_of_progress.is_none_or(|due| due <= now) {
                self.next_sign_of_progress = Some(now + SIGN_OF_PROGRESS);
                session.send_control(barrier(0));
            }
            return;
        }
    }

    pub fn advance(&mut self, session: &mut Session<Span>, io: &mut Io, ports: &[Port]) {
        let mut next = 0;
        let mut moving = 0;
        while moving < MOVING_TRANSFERS
            && let Some((&handle, _)) = self.transfers.range(next..).next()
        {
            next = handle + 1;
            match self.advance_one(handle, session, io, ports) {
                Ok(true) => self.finish(handle),
                Ok(false) => moving += 1,
                Err(error) => {
                    self.cancel(handle, error);
                    moving += usize::from(self.transfers.contains_key(&handle));
                }
            }
        }
        self.revoking.retain(|id| {
            let is_used = self.transfers.values().any(|transfer| transfer.exposure == *id && transfer.keys.is_some());
            if !is_used {
                session.send_control(Frame::Revoked(*id));
            }
            is_used
        });
    }

    /// Returns whether the transfer is over.
    fn advance_one(&mut self, handle: u64, session: &mut Session<Span>, io: &mut Io, ports: &[Port]) -> Result<bool> {
        let Some(transfer) = self.transfers.get_mut(&handle) else { return Ok(false) };
        for chunk in &mut transfer.chunks {
            // Only when both ends have closed the rail can nothing of the first try land late.
            let is_gone = |rail| session.rails.is_settled(rail) && !ports.iter().any(|port| port.rail == rail);
            if matches!(chunk.state, State::Posted(rail, _) if is_gone(rail)) {
                chunk.state = State::Ready;
            }
        }
        let before = (transfer.done, transfer.cut);
        while let Some(chunk) = transfer.chunks.front().filter(|chunk| chunk.state == State::Done) {
            transfer.done += chunk.span.len();
            transfer.chunks.pop_front();
        }
        if transfer.failure.is_some() {
            return Ok(!transfer.is_posted());
        }
        if transfer.keys.is_some() && transfer.done == transfer.len {
            return Ok(transfer.confirm(handle, session));
        }
        let Some(keys) = transfer.keys.as_deref().copied() else {
            // A token can outrun the news of its exposure.
            if !std::mem::replace(&mut transfer.has_asked, true) {
                session.send_control(Frame::Ask(transfer.exposure));
            }
            return Ok(false);
        };

        let rails: ArrayVec<_, MAX_RAILS> =
            ports.iter().map(|port| port.rail).filter(|rail| session.rails.is_up(*rail)).collect();
        self.budgets.limit_to(session.larger_window(), &rails);
        let size =
            ports.iter().map(|port| port.route.capabilities.max_operation).fold(self.budgets.piece(&rails), usize::min);
        let is_pinned = ports.iter().any(|port| port.route.capabilities.pins_memory);
        let depth = match transfer.local {
            // Pieces are retired in order, so a fast rail needs room to run ahead of a slow one.
            Local::ReadInto(_) | Local::WriteFrom(_) => (2 * self.budgets.total(&rails) / size).max(PIECES_IN_A_BUDGET),
            _ if rails.len() > 1 => STAGED_PIECES_ON_RAILS,
            _ => PIECES_IN_A_BUDGET,
        };
        while transfer.cut < transfer.len && transfer.chunks.len() < depth {
            self.serial += 1;
            transfer.cut_chunk(size, is_pinned, self.serial, &io.staging)?;
        }
        if transfer.done != before.0 || (transfer.cut != before.1 && transfer.local.is_staged()) {
            self.reports.insert(handle, Report { done: transfer.done, outcome: None });
            self.changes += 1;
        }

        for chunk in transfer.chunks.iter_mut().filter(|chunk| chunk.state == State::Ready) {
            let chosen = self.budgets.choose(&rails);
            let Some(port) = ports.iter().find(|port| Some(port.rail) == chosen) else { break };
            let at = keys[port.rail].ok_or_else(|| denied("the memory is not exposed on every rail"))?;
            let at = at.plus(transfer.remote_offset + chunk.offset as u64);
            let posted = match &chunk.span {
                Buffer::Target(into) => io.transport.read(port.link, into, at, chunk.serial),
                Buffer::Source(from) => io.transport.write(port.link, from, at, true, chunk.serial),
                Buffer::Unfilled(_) => continue,
            };
            match posted {
                Ok(()) => {
                    let departure = self.budgets.handle_posted(port.rail, chunk.span.len(), io.now);
                    chunk.state = State::Posted(port.rail, departure);
                    let needs_barrier =
                        transfer.direction == Direction::Write && !port.route.capabilities.confirms_writes;
                    transfer.unconfirmed_rails |= u8::from(needs_barrier) << port.rail;
                }
                Err(PostError::Busy) => break,
                Err(PostError::Failed(error)) => return Err(error),
            }
        }
        Ok(false)
    }

    fn finish(&mut self, handle: u64) {
        self.reports.remove(&handle);
        if let Some(Transfer { done, failure, is_forgotten: false, .. }) = self.transfers.remove(&handle) {
            self.reports.insert(handle, Report { done, outcome: Some(failure.map_or(Ok(()), Err)) });
            self.changes += 1;
        }
    }

    /// Call this once every link has closed.
    pub fn fail_all(&mut self, error: &Error) {
        while let Some(mut entry) = self.transfers.first_entry() {
            entry.get_mut().failure.get_or_insert_with(|| error.clone());
            let handle = *entry.key();
            self.finish(handle);
        }
        self.known = HashMap::new();
    }
}
