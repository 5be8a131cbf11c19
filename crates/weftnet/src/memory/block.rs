//! The memory of messages that have arrived, and the spares that the process keeps of it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;

use super::mapping::prefer_huge_pages;
use super::spares::Spares;
use super::{CACHE_LINE, Memory, SpanMut, VolatileSlice, VolatileSliceMut};
use crate::thread_number::thread_number;
use crate::{Error, ErrorKind, Result};

/// The allocator serves smaller blocks well. Larger ones it maps afresh, and page faults then cost more than the copy.
const LEAST_RECYCLED: usize = 32 << 10;
/// A garbage collector frees in bursts. The spares hold one: so many bytes, and so many of the largest blocks in use.
const KEPT_BYTES: usize = 96 << 20;
const KEPT_OF_LARGEST: usize = 4;
/// The reader of a block up to this size finds it in its core's own cache, if the copy has gone through there.
const LARGEST_READ_FROM_CACHE: usize = 2 << 20;
/// About what a process can expect to keep in the cache that the cores share.
const CACHED_BYTES: usize = 16 << 20;

/// A block that fits a core's cache is left to the thread that has freed it, while there are fewer spares of its size than this.
const LEFT_TO_THEIR_THREADS: usize = 8;

struct SpareBlock {
    bytes: Vec<u8>,
    freed_by: u64,
}

/// A block that another thread has freed lies in another core's cache, and so is slower to fill.
fn choose_block(spares: &[SpareBlock], class: usize) -> Option<usize> {
    let newest = spares.len().checked_sub(1)?;
    if class > LARGEST_READ_FROM_CACHE {
        return Some(newest);
    }
    let mut recent = (0..=newest).rev().take(LEFT_TO_THEIR_THREADS);
    let own = recent.find(|index| spares[*index].freed_by == thread_number());
    own.or((spares.len() >= LEFT_TO_THEIR_THREADS).then_some(newest))
}

static BLOCKS: Mutex<Spares<SpareBlock>> = Mutex::new(Spares::new());
static MAPPINGS: Mutex<Spares<Arc<Memory>>> = Mutex::new(Spares::new());

/// With no room, the item is freed once the lock has been let go.
fn keep<T>(spares: &Mutex<Spares<T>>, size: usize, item: T) {
    let mut spares = spares.lock();
    if spares.bytes() + size <= KEPT_BYTES + KEPT_OF_LARGEST * spares.largest() && KEEPERS.load(Relaxed) > 0 {
        spares.put(size, item);
    }
}

static KEEPERS: AtomicUsize = AtomicUsize::new(0);

/// Held by each thread that calls [`Block::trim`] now and then. With no such thread, nothing would ever free a spare, so none is kept.
pub struct SpareKeeper(());

impl SpareKeeper {
    pub fn new() -> Self {
        KEEPERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for SpareKeeper {
    fn drop(&mut self) {
        if KEEPERS.fetch_sub(1, Relaxed) == 1 {
            let spares = (std::mem::take(&mut *BLOCKS.lock()), std::mem::take(&mut *MAPPINGS.lock()));
            drop(spares);
        }
    }
}

/// A mapping that nothing else reaches.
pub(super) fn take_spare_mapping(size: usize) -> Option<Arc<Memory>> {
    MAPPINGS.lock().take(size)
}

pub(super) fn keep_spare_mapping(memory: &Arc<Memory>) {
    keep(&MAPPINGS, memory.size(), memory.clone());
}

/// Rounds up by less than a quarter.
pub(super) fn class_of(len: usize) -> usize {
    len.next_multiple_of(len.next_power_of_two().div_ceil(8))
}

fn is_recycled(bytes: &Vec<u8>) -> bool {
    let class = bytes.capacity().saturating_sub(CACHE_LINE);
    class >= LEAST_RECYCLED && class == class_of(class)
}

/// Received bytes that belong to their reader.
pub enum Block {
    /// They begin at `start`. A block counts as cold if so many take turns that
    /// it has probably left the processor's cache.
    Copied { bytes: Vec<u8>, start: usize, is_cold: bool },
    /// The buffer that they arrived in.
    Received(SpanMut),
    /// A piece of a [`Slab`].
    Small(BytesMut),
}

/// Memory that small pages are copied into, one after another. It is reused once their readers have dropped them all, so
/// steady traffic allocates nothing.
#[derive(Debug, Default)]
pub struct Slab(BytesMut);

impl Slab {
    /// A reader that keeps one piece keeps this much alive.
    const SIZE: usize = 4 << 10;
    pub const LARGEST_PIECE: usize = Self::SIZE / 4;

    /// Pieces start at multiples of 8 bytes.
    #[inline]
    pub fn copy(&mut self, bytes: VolatileSlice<'_>) -> Block {
        let size = bytes.len().next_multiple_of(8);
        if self.0.len() < size {
            self.refill();
        }
        let mut piece = self.0.split_to(size);
        piece.truncate(bytes.len());
        VolatileSliceMut::from(&mut piece[..]).fill(bytes);
        Block::Small(piece)
    }

    #[cold]
    fn refill(&mut self) {
        self.0.clear();
        if !self.0.try_reclaim(Self::SIZE) {
            self.0 = BytesMut::with_capacity(Self::SIZE);
        }
        self.0.resize(Self::SIZE, 0);
    }
}

impl Block {
    pub fn with_capacity(mut capacity: usize) -> Result<Self> {
        if capacity >= LEAST_RECYCLED {
            let (class, mut spares) = (class_of(capacity), BLOCKS.lock());
            capacity = class + CACHE_LINE;
            if let Some(SpareBlock { bytes, .. }) = spares.take_chosen(capacity, |spares| choose_block(spares, class)) {
                let is_cold = class > LARGEST_READ_FROM_CACHE && spares.in_rotation(capacity) * class > CACHED_BYTES;
                return Ok(Self::Copied { bytes, start: 0, is_cold });
            }
        }
        let mut bytes = Vec::new();
        let refused = |_| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {capacity} bytes for a message"));
        bytes.try_reserve_exact(capacity).map_err(refused)?;
        prefer_huge_pages(bytes.as_ptr(), capacity);
        Ok(bytes.into())
    }

    #[inline]
    pub fn extend(&mut self, more: VolatileSlice<'_>) {
        match self {
            Self::Copied { bytes, is_cold: true, .. } => more.append_bypassing_cache(bytes),
            Self::Copied { bytes, start, .. } => {
                if bytes.is_empty() && is_recycled(bytes) {
                    bytes.resize(more.padding_to_line_up(bytes.as_ptr().addr()), 0);
                    *start = bytes.len();
                }
                more.append_to(bytes);
            }
            Self::Received(_) | Self::Small(_) => *self = [&self[..], &more.to_vec()].concat().into(),
        }
    }

    /// Drops its first `len` bytes, which it must have.
    pub fn skip(&mut self, len: usize) {
        match self {
            Self::Copied { start, .. } => *start += len,
            Self::Received(buffer) => _ = buffer.split_to(len),
            Self::Small(piece) => piece.advance(len),
        }
    }

    #[inline]
    pub fn into_bytes(mut self) -> Bytes {
        match &mut self {
            Self::Small(piece) => std::mem::take(piece).freeze(),
            _ => Bytes::from_owner(self),
        }
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match self {
            Self::Copied { bytes, start, .. } => bytes.as_mut_ptr().wrapping_add(*start),
            Self::Received(buffer) => buffer.as_mut_ptr(),
            Self::Small(piece) => piece.as_mut_ptr(),
        }
    }

    pub fn truncate(&mut self, len: usize) {
        match self {
            Self::Copied { bytes, start, .. } => bytes.truncate(*start + len),
            Self::Received(buffer) => buffer.truncate(len),
            Self::Small(piece) => piece.truncate(len),
        }
    }

    /// Frees the spare blocks that have not been needed since the last call.
    pub fn trim() {
        let unneeded = (BLOCKS.lock().trim(), MAPPINGS.lock().trim());
        drop(unneeded);
    }
}

impl From<Vec<u8>> for Block {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Copied { bytes, start: 0, is_cold: false }
    }
}

impl Default for Block {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Copied { bytes, start, .. } => &bytes[*start..],
            Self::Received(buffer) => buffer,
            Self::Small(piece) => piece,
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Block({} bytes)", self.len())
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Self::Copied { bytes, .. } = self
            && is_recycled(bytes)
        {
            bytes.clear();
            keep(&BLOCKS, bytes.capacity(), SpareBlock { bytes: std::mem::take(bytes), freed_by: thread_number() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_its_own_bytes_and_is_aligned_for_numbers_wherever_they_came_from() {
        let (_keeper, source) = (SpareKeeper::new(), Vec::from_iter((0..7 << 20).map(|at: usize| (at % 251) as u8)));
        for len in [LEAST_RECYCLED, 6 << 20] {
            let mut has_been_cold = false;
            for offsets in [[0, 1, 8, 63], [16, 17, 40, 56]] {
                let blocks = offsets.map(|offset| {
                    let (mut block, bytes) = (Block::with_capacity(len).unwrap(), &source[offset..][..len]);
                    bytes.chunks(20_001).for_each(|piece| block.extend(piece.into()));
                    block.truncate(len - 1);
                    assert!(*block == bytes[..len - 1] && block.as_mut_ptr().addr().is_multiple_of(8));
                    block
                });
                has_been_cold |= blocks.iter().any(|block| matches!(block, Block::Copied { is_cold: true, .. }));
            }
            assert_eq!(has_been_cold, len > LARGEST_READ_FROM_CACHE);
        }
    }
}
