//! The memory of messages that have arrived, and the spares that the process keeps of it.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::{Memory, SpanMut, VolatileSlice};
use crate::{Error, ErrorKind, Result};

/// The allocator serves smaller blocks well. Larger ones it maps afresh, and page faults then cost more than the copy.
const RECYCLED: std::ops::RangeInclusive<usize> = 32 << 10..=16 << 20;
/// A garbage collector frees in bursts, and this holds one.
const KEPT_BYTES: usize = 96 << 20;

#[derive(Default)]
struct Spare {
    by_capacity: BTreeMap<usize, Vec<Vec<u8>>>,
    mappings_by_size: BTreeMap<usize, Vec<Arc<Memory>>>,
    bytes: usize,
    used_lately: bool,
}

impl Spare {
    fn has_room_for(&self, bytes: usize) -> bool {
        self.bytes + bytes <= KEPT_BYTES && KEEPERS.load(Relaxed) > 0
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
            let spare = std::mem::take(&mut *SPARE.lock());
            drop(spare);
        }
    }
}

static SPARE: LazyLock<Mutex<Spare>> = LazyLock::new(Mutex::default);

/// A mapping that nothing else reaches.
pub(super) fn take_spare_mapping(size: usize) -> Result<Arc<Memory>> {
    let mut spare = SPARE.lock();
    spare.used_lately = true;
    let kept = spare.mappings_by_size.get_mut(&size).and_then(Vec::pop);
    spare.bytes -= kept.as_ref().map_or(0, |memory| memory.size());
    drop(spare);
    kept.map_or_else(|| Memory::zeroed(size), Ok)
}

pub(super) fn keep_spare_mapping(memory: &Arc<Memory>) {
    let mut spare = SPARE.lock();
    if spare.has_room_for(memory.size()) {
        spare.bytes += memory.size();
        spare.mappings_by_size.entry(memory.size()).or_default().push(memory.clone());
    }
}

/// Rounds up by less than a quarter.
fn class_of(len: usize) -> usize {
    len.next_multiple_of(len.next_power_of_two() / 8)
}

/// Received bytes that belong to their reader.
pub enum Block {
    Copied(Vec<u8>),
    /// The buffer that they arrived in.
    Received(SpanMut),
}

impl Block {
    pub fn with_capacity(mut capacity: usize) -> Result<Self> {
        if RECYCLED.contains(&capacity) {
            capacity = class_of(capacity);
            let mut spare = SPARE.lock();
            spare.used_lately = true;
            if let Some(bytes) = spare.by_capacity.get_mut(&capacity).and_then(Vec::pop) {
                spare.bytes -= capacity;
                return Ok(Self::Copied(bytes));
            }
        }
        let mut bytes = Vec::new();
        let refused = |_| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {capacity} bytes for a message"));
        bytes.try_reserve_exact(capacity).map_err(refused)?;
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

    /// Frees the spare blocks, if none has been asked for since the last call.
    pub fn trim() {
        let mut spare = SPARE.lock();
        if !std::mem::take(&mut spare.used_lately) {
            let _freed_after_unlocking = std::mem::take(&mut *spare);
            drop(spare);
        }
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
        if RECYCLED.contains(&capacity) && capacity == class_of(capacity) {
            let mut spare = SPARE.lock();
            if spare.has_room_for(capacity) {
                copy.clear();
                spare.bytes += capacity;
                spare.by_capacity.entry(capacity).or_default().push(std::mem::take(copy));
            }
        }
    }
}
