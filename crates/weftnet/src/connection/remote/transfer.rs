//! One read or write of the peer's memory, with any number of ranges, cut into chunks.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::barriers::Barriers;
use super::chunk::{Chunk, ChunkMemory, ChunkState};
use super::{Ranges, Report, Staged, TransferRange};
use crate::memory::{Span, Staging, Target};
use crate::protocol::{Exposed, ExposureId, Keys, Reach};
use crate::rma::Access;
use crate::{Error, ErrorKind, Result};

/// An operation's context is its transfer's handle, followed by so many bits of its chunk's number.
const CHUNK_NUMBER_BITS: u32 = 12;
/// A transfer has at most this many chunks at a time, so that their contexts differ.
const MOST_CHUNKS: usize = 1 << CHUNK_NUMBER_BITS;

/// This end's memory.
pub enum Local {
    ReadInto(Target),
    WriteFrom(Span),
    /// The caller copies the bytes through staging buffers.
    StagedRead,
    StagedWrite,
}

/// How large the next chunk may be.
#[derive(Clone, Copy)]
pub struct ChunkLimits {
    pub bytes: usize,
    pub ranges: usize,
    /// A chunk of the caller's own memory must need only one registration.
    pub is_pinned: bool,
}

pub struct Transfer {
    handle: u64,
    pub exposure: ExposureId,
    local: Local,
    pub ranges: Ranges,
    /// `Some` once it has been checked against the exposure.
    pub reach: Option<Reach>,
    /// Nobody waits for its last report.
    pub is_forgotten: bool,
    /// It waits in a queue for its turn to send.
    pub is_queued: bool,
    pub bytes_done: usize,
    /// The chunks that have been cut and not retired, and their bytes.
    chunks: VecDeque<Chunk>,
    bytes_in_chunks: usize,
    chunks_retired: usize,
    pub failure: Option<Error>,
    /// A bit for each rail that has writes of this transfer with no barrier behind them.
    pub unconfirmed_rails: u8,
    pub awaits_barrier: bool,
}

pub fn denied(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::RemoteAccess, why)
}

/// The transfer that an operation belongs to.
pub fn handle_in(context: u64) -> u64 {
    context >> CHUNK_NUMBER_BITS
}

impl Transfer {
    pub fn new(handle: u64, exposure: ExposureId, local: Local, ranges: Ranges) -> Self {
        Self {
            handle,
            exposure,
            local,
            ranges,
            reach: None,
            is_forgotten: false,
            is_queued: false,
            bytes_done: 0,
            chunks: VecDeque::new(),
            bytes_in_chunks: 0,
            chunks_retired: 0,
            failure: None,
            unconfirmed_rails: 0,
            awaits_barrier: false,
        }
    }

    pub fn is_read(&self) -> bool {
        matches!(self.local, Local::ReadInto(_) | Local::StagedRead)
    }

    pub fn is_staged(&self) -> bool {
        matches!(self.local, Local::StagedRead | Local::StagedWrite)
    }

    pub fn progress(&self) -> Report {
        Report { handle: self.handle, done: self.bytes_done, total: self.ranges.bytes(), outcome: None }
    }

    pub fn is_all_done(&self) -> bool {
        self.ranges.first().is_none() && self.chunks.is_empty()
    }

    pub fn is_in_flight(&self) -> bool {
        self.chunks.iter().any(|chunk| matches!(chunk.state, ChunkState::InFlight(..)))
    }

    pub fn awaits_copy(&self) -> bool {
        let is_wanted = self.is_staged() && self.failure.is_none();
        is_wanted && self.chunks.iter().any(|chunk| chunk.state == ChunkState::AwaitsCopy)
    }

    /// Call this once it will write no more. It then awaits a barrier, unless its writes are known to be in memory.
    pub fn await_barrier(&mut self, barriers: &mut Barriers) {
        if self.unconfirmed_rails != 0 {
            barriers.require(self.handle, std::mem::take(&mut self.unconfirmed_rails));
            self.awaits_barrier = true;
        }
    }

    /// Learns how to reach the exposure, if it allows this transfer. The peer would drop the connection over one that it does not.
    pub fn authorize(&mut self, exposed: &Exposed) -> Result<()> {
        let (wanted, verb) = if self.is_read() { (Access::Read, "read") } else { (Access::Write, "written") };
        if !exposed.access.allows(wanted) {
            return Err(denied(format!("the memory was not exposed to be {verb}")));
        }
        if let Some(TransferRange { remote_offset: offset, len, .. }) = self.ranges.furthest()
            && offset.checked_add(len as u64).is_none_or(|end| end > exposed.len)
        {
            return Err(denied(format!("{len} bytes at offset {offset} are outside the {} exposed", exposed.len)));
        }
        if matches!(&exposed.reach, Reach::Keys(keys) if **keys == Keys::default()) {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                "the peer could not lock the memory; raise `ulimit -l` there",
            ));
        }
        self.reach = Some(exposed.reach.clone());
        Ok(())
    }

    /// Whether it has more to cut, and its chunks have fewer bytes than `window`.
    pub fn can_cut(&self, window: usize) -> bool {
        self.ranges.first().is_some() && self.bytes_in_chunks < window && self.chunks.len() < MOST_CHUNKS
    }

    /// Returns the new chunk, with its context.
    pub fn cut_chunk(&mut self, limits: ChunkLimits, staging: &Arc<Staging>) -> Result<(u64, &mut Chunk)> {
        let own_memory = match &self.local {
            Local::ReadInto(target) => Some(&**target),
            Local::WriteFrom(source) => Some(source),
            Local::StagedRead | Local::StagedWrite => None,
        };
        let mut most = limits.bytes;
        if let (Some(memory), Some(first), true) = (own_memory, self.ranges.first(), limits.is_pinned) {
            most = most.min(memory.slice(first.local_offset, first.len).len_in_one_granule());
        }
        let (mut ranges, mut len) = (SmallVec::new(), 0);
        while ranges.len() < limits.ranges
            && let Some(range) = self.ranges.take_front(most - len)
        {
            len += range.len;
            ranges.push(range);
        }
        let (memory, state) = match &self.local {
            Local::ReadInto(target) => (ChunkMemory::Target(target.clone()), ChunkState::Ready),
            Local::WriteFrom(source) => (ChunkMemory::Source(source.clone()), ChunkState::Ready),
            Local::StagedRead => (ChunkMemory::Target(staging.take(len)?.into_target()), ChunkState::Ready),
            Local::StagedWrite => (ChunkMemory::Unfilled(staging.take(len)?), ChunkState::AwaitsCopy),
        };
        let index = self.chunks.len();
        self.bytes_in_chunks += len;
        self.chunks.push_back(Chunk { ranges, len, memory, is_staged: own_memory.is_none(), state });
        Ok((context_of(self.handle, self.chunks_retired + index), &mut self.chunks[index]))
    }

    /// Each with its context.
    pub fn chunks_mut(&mut self) -> impl Iterator<Item = (u64, &mut Chunk)> {
        let handle = self.handle;
        (self.chunks_retired..).map(move |number| context_of(handle, number)).zip(&mut self.chunks)
    }

    pub fn chunk_of(&mut self, context: u64) -> Option<&mut Chunk> {
        self.chunks.get_mut((context as usize).wrapping_sub(self.chunks_retired) % MOST_CHUNKS)
    }

    /// Has `copy` fill the staging buffers of a write, or empty those of a read.
    pub fn copy_staged(&mut self, mut copy: impl FnMut(usize, Staged<'_>)) {
        for chunk in self.chunks.iter_mut().filter(|chunk| chunk.state == ChunkState::AwaitsCopy) {
            chunk.copy_staged(&mut copy);
        }
    }

    pub fn staging_bytes(&self) -> usize {
        self.chunks.iter().map(Chunk::staging_bytes).sum()
    }

    /// Lets go of the first chunks that are done. Returns the bytes of the staging buffers that this frees.
    pub fn retire_chunks(&mut self) -> usize {
        let mut freed = 0;
        while let Some(chunk) = self.chunks.front().filter(|chunk| chunk.state == ChunkState::Done) {
            freed += chunk.staging_bytes();
            self.bytes_done += chunk.len;
            self.bytes_in_chunks -= chunk.len;
            self.chunks_retired += 1;
            self.chunks.pop_front();
        }
        freed
    }
}

fn context_of(handle: u64, chunk_number: usize) -> u64 {
    handle << CHUNK_NUMBER_BITS | (chunk_number % MOST_CHUNKS) as u64
}
