//! The part of a transfer that one operation of a device, or one request to the peer's engine, moves.

use smallvec::SmallVec;

use super::TransferRange;
use crate::memory::{Span, SpanMut, Staging, Target, VolatileSlice, VolatileSliceMut};
use crate::protocol::{InFlight, ListedRange, RailId};

/// A range's place in a staging buffer that waits for the caller.
pub enum Staged<'a> {
    ToFill(VolatileSliceMut<'a>),
    ToEmpty(VolatileSlice<'a>),
}

/// A chunk's staging buffer, or else all the local memory of its transfer.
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
    /// It is posted on this rail, or with [`SERVED`](super::budget::SERVED), the peer's engine has been asked for it.
    InFlight(RailId, InFlight),
    Done,
}

pub struct Chunk {
    /// A chunk that a device may move has exactly one.
    pub ranges: SmallVec<[TransferRange; 1]>,
    pub len: usize,
    pub memory: ChunkMemory,
    /// Its memory is a staging buffer, in which its ranges lie one after another.
    pub is_staged: bool,
    pub state: ChunkState,
}

impl Chunk {
    /// The size of its staging buffer, or 0.
    pub fn staging_bytes(&self) -> usize {
        if self.is_staged { Staging::buffer_size(self.len) } else { 0 }
    }

    /// Where its bytes lie in the peer's memory.
    pub fn remote_runs(&self) -> impl Iterator<Item = ListedRange> {
        let runs = merged(self.ranges.iter().map(|range| (range.remote_offset, range.len)));
        runs.map(|(offset, len)| ListedRange { offset, len: len as u32 })
    }

    /// Where its bytes lie in its own memory: offsets and lengths.
    pub fn local_runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let direct = self.ranges.iter().take_while(|_| !self.is_staged);
        let runs = merged(direct.map(|range| (range.local_offset as u64, range.len)));
        runs.map(|(offset, len)| (offset as usize, len)).chain(self.is_staged.then_some((0, self.len)))
    }

    /// Has `copy` fill or empty the staging buffer, range by range. It gets each range's offset in the caller's memory.
    pub fn copy_staged(&mut self, mut copy: impl FnMut(usize, Staged<'_>)) {
        let mut start = 0;
        for &TransferRange { local_offset, len, .. } in &self.ranges {
            match &mut self.memory {
                ChunkMemory::Unfilled(buffer) => {
                    copy(local_offset, Staged::ToFill(buffer.as_volatile_mut().skip(start).take(len)));
                }
                ChunkMemory::Target(buffer) => {
                    copy(local_offset, Staged::ToEmpty(buffer.as_volatile().skip(start).take(len)));
                }
                ChunkMemory::Source(_) => {}
            }
            start += len;
        }
        self.state = ChunkState::Done;
        if let ChunkMemory::Unfilled(buffer) = &mut self.memory {
            self.memory = ChunkMemory::Source(buffer.split_to(self.len).freeze());
            self.state = ChunkState::Ready;
        }
    }
}

/// Joins each run of bytes, as an offset and a length, with those that continue it.
fn merged(runs: impl Iterator<Item = (u64, usize)>) -> impl Iterator<Item = (u64, usize)> {
    let mut runs = runs.peekable();
    std::iter::from_fn(move || {
        let (offset, mut len) = runs.next()?;
        while let Some((_, more)) = runs.next_if(|(next, _)| *next == offset + len as u64) {
            len += more;
        }
        Some((offset, len))
    })
}
