//! One read or write of the peer's memory, cut into chunks.

use std::collections::VecDeque;
use std::sync::Arc;

use super::barriers::Barriers;
use crate::memory::{Span, SpanMut, Staging, Target, VolatileSlice, VolatileSliceMut};
use crate::protocol::{Exposed, ExposureId, InFlight, Keys, RailId, Reach};
use crate::rma::Access;
use crate::{Error, ErrorKind, Result};

/// This end's memory.
pub enum Local {
    ReadInto(Target),
    WriteFrom(Span),
    /// So many bytes, which the caller copies through staging buffers.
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
}

/// A staging buffer that waits for the caller.
pub enum Staged<'a> {
    ToFill(VolatileSliceMut<'a>),
    ToEmpty(VolatileSlice<'a>),
}

pub enum ChunkMemory {
    Unfilled(SpanMut),
    Source(Span),
    Target(Target),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChunkState {
    /// Its staging buffer has yet to be filled, or emptied.
    AwaitsCopy,
    Ready,
    Posted(RailId, InFlight),
    /// The peer's engine has been asked to serve it.
    Requested(InFlight),
    Done,
}

/// What one operation moves.
pub struct Chunk {
    /// That operation's context.
    pub context: u64,
    pub offset: usize,
    pub len: usize,
    pub memory: ChunkMemory,
    pub state: ChunkState,
}

pub struct Transfer {
    pub exposure: ExposureId,
    /// What has not been cut into chunks.
    local: Local,
    len: usize,
    pub remote_offset: u64,
    /// `Some` once it has been checked against the exposure.
    pub reach: Option<Reach>,
    /// Nobody waits for its last report.
    pub is_forgotten: bool,
    /// It has sent ASK for its exposure.
    pub has_asked: bool,
    bytes_cut: usize,
    pub bytes_done: usize,
    pub chunks: VecDeque<Chunk>,
    pub failure: Option<Error>,
    pub barriers: Barriers,
}

pub fn denied(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::RemoteAccess, why)
}

impl Transfer {
    pub fn new(exposure: ExposureId, local: Local, remote_offset: u64) -> Self {
        Self {
            exposure,
            len: local.size(),
            local,
            remote_offset,
            reach: None,
            is_forgotten: false,
            has_asked: false,
            bytes_cut: 0,
            bytes_done: 0,
            chunks: VecDeque::new(),
            failure: None,
            barriers: Barriers::default(),
        }
    }

    pub fn is_read(&self) -> bool {
        matches!(self.local, Local::ReadInto(_) | Local::StagedRead(_))
    }

    pub fn is_staged(&self) -> bool {
        matches!(self.local, Local::StagedRead(_) | Local::StagedWrite(_))
    }

    pub fn is_all_cut(&self) -> bool {
        self.bytes_cut == self.len
    }

    pub fn is_all_done(&self) -> bool {
        self.bytes_done == self.len
    }

    pub fn is_posted(&self) -> bool {
        self.chunks.iter().any(|chunk| matches!(chunk.state, ChunkState::Posted(..) | ChunkState::Requested(_)))
    }

    /// Learns how to reach the exposure, if it allows this transfer. The peer would drop the connection over one that it does not.
    pub fn authorize(&mut self, exposed: &Exposed) -> Result<()> {
        let (wanted, verb) = if self.is_read() { (Access::Read, "read") } else { (Access::Write, "written") };
        if !exposed.access.allows(wanted) {
            return Err(denied(format!("the memory was not exposed to be {verb}")));
        }
        if self.remote_offset.checked_add(self.len as u64).is_none_or(|end| end > exposed.len) {
            let (len, offset) = (self.len, self.remote_offset);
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

    pub fn cut_chunk(&mut self, most: usize, is_pinned: bool, context: u64, staging: &Arc<Staging>) -> Result<()> {
        let most = most.min(self.len - self.bytes_cut);
        let fitted = |rest: &Span| if is_pinned { most.min(rest.len_in_one_granule()) } else { most };
        let memory = match &mut self.local {
            Local::ReadInto(rest) => ChunkMemory::Target(rest.split_to(fitted(rest))),
            Local::WriteFrom(rest) => ChunkMemory::Source(rest.split_to(fitted(rest))),
            Local::StagedRead(_) => ChunkMemory::Target(staging.take(most)?.into_target()),
            Local::StagedWrite(_) => ChunkMemory::Unfilled(staging.take(most)?),
        };
        let (len, state) = match &memory {
            ChunkMemory::Unfilled(buffer) => (buffer.len(), ChunkState::AwaitsCopy),
            ChunkMemory::Source(span) => (span.len(), ChunkState::Ready),
            ChunkMemory::Target(target) => (target.len(), ChunkState::Ready),
        };
        self.chunks.push_back(Chunk { context, offset: self.bytes_cut, len, memory, state });
        self.bytes_cut += len;
        Ok(())
    }

    /// Has `copy` fill each staging buffer of a write, or empty each of a read, given its offset in the caller's bytes.
    pub fn copy_staged(&mut self, mut copy: impl FnMut(usize, Staged<'_>)) {
        for chunk in self.chunks.iter_mut().filter(|chunk| chunk.state == ChunkState::AwaitsCopy) {
            match &mut chunk.memory {
                ChunkMemory::Unfilled(buffer) => {
                    copy(chunk.offset, Staged::ToFill(buffer.as_volatile_mut()));
                    chunk.memory = ChunkMemory::Source(buffer.split_to(chunk.len).freeze());
                    chunk.state = ChunkState::Ready;
                }
                ChunkMemory::Target(buffer) => {
                    copy(chunk.offset, Staged::ToEmpty(buffer.as_volatile()));
                    chunk.state = ChunkState::Done;
                }
                ChunkMemory::Source(_) => {}
            }
        }
    }

    /// Lets go of the first chunks that are done. Returns whether there were any.
    pub fn retire_chunks(&mut self) -> bool {
        let before = self.bytes_done;
        while let Some(chunk) = self.chunks.front().filter(|chunk| chunk.state == ChunkState::Done) {
            self.bytes_done += chunk.len;
            self.chunks.pop_front();
        }
        self.bytes_done > before
    }
}
