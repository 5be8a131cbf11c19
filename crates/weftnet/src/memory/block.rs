//! The memory of messages that have arrived, and the spares that the process keeps of it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::mapping::prefer_huge_pages;
use super::spares::Spares;
use super::{Memory, SpanMut, VolatileSlice};
use crate::{Error, ErrorKind, Result};

/// The allocator serves smaller blocks well. Larger ones it maps afresh, and page faults then cost more than the copy.
const LEAST_RECYCLED: usize = 32 << 10;
/// A garbage collector frees in bursts. The spares hold one: so many bytes, and so many of the largest blocks in use.
const KEPT_BYTES: usize = 96 << 20;
const KEPT_OF_LARGEST: usize = 4;

static BLOCKS: Mutex<Spares<Vec<u8>>> = Mutex::new(Spares::new());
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

/// Received bytes that belong to their reader.
pub enum Block {
    Copied(Vec<u8>),
    /// The buffer that they arrived in.
    Received(SpanMut),
}

impl Block {
    pub fn with_capacity(mut capacity: usize) -> Result<Self> {
        if capacity >= LEAST_RECYCLED {
            capacity = class_of(capacity);
            let spare = BLOCKS.lock().take(capacity);
            if let Some(bytes) = spare {
                return Ok(Self::Copied(bytes));
            }
        }
        let mut bytes = Vec::new();
        let refused = |_| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {capacity} bytes for a message"));
        bytes.try_reserve_exact(capacity).map_err(refused)?;
        prefer_huge_pages(bytes.as_ptr(), capacity);
        Ok(Self::Copied(bytes))
    }

    #[inline]
    pub fn extend(&mut self, bytes: VolatileSlice<'_>) {
        match self {
            Self::Copied(copy) => bytes.append_to(copy),
            Self::Received(buffer) => *self = Self::Copied([&buffer[..], &bytes.to_vec()].concat()),
        }
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        match self {
            Self::Copied(copy) => copy.as_mut_ptr(),
            Self::Received(buffer) => buffer.as_mut_ptr(),
        }
    }

    pub fn truncate(&mut self, len: usize) {
        match self {
            Self::Copied(copy) => copy.truncate(len),
            Self::Received(buffer) => buffer.truncate(len),
        }
    }

    /// Frees the spare blocks that have not been needed since the last call.
    pub fn trim() {
        let unneeded = (BLOCKS.lock().trim(), MAPPINGS.lock().trim());
        drop(unneeded);
    }
}

impl Default for Block {
    fn default() -> Self {
        Self::Copied(Vec::new())
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Copied(copy) => copy,
            Self::Received(buffer) => buffer,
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
        let Self::Copied(copy) = self else { return };
        let capacity = copy.capacity();
        if capacity >= LEAST_RECYCLED && capacity == class_of(capacity) {
            copy.clear();
            keep(&BLOCKS, capacity, std::mem::take(copy));
        }
    }
}
