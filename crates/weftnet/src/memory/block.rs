use std::collections::BTreeMap;
use std::ops::Deref;

use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

/// The allocator serves smaller blocks well. Larger ones it maps afresh, and page faults then cost more than the copy.
const RECYCLED: std::ops::RangeInclusive<usize> = 32 << 10..=16 << 20;
/// A garbage collector frees in bursts, and this holds one.
const KEPT_BYTES: usize = 96 << 20;

struct Spare {
    by_capacity: BTreeMap<usize, Vec<Vec<u8>>>,
    bytes: usize,
    used_lately: bool,
}

static SPARE: Mutex<Spare> = Mutex::new(Spare { by_capacity: BTreeMap::new(), bytes: 0, used_lately: false });

/// Rounds up by less than a quarter.
fn class_of(len: usize) -> usize {
    len.next_multiple_of(len.next_power_of_two() / 8)
}

/// Received bytes that belong to their reader.
#[derive(Debug, Default)]
pub struct Block(Vec<u8>);

impl Block {
    pub fn with_capacity(mut capacity: usize) -> Result<Self> {
        if RECYCLED.contains(&capacity) {
            capacity = class_of(capacity);
            let mut spare = SPARE.lock();
            spare.used_lately = true;
            if let Some(bytes) = spare.by_capacity.get_mut(&capacity).and_then(Vec::pop) {
                spare.bytes -= capacity;
                return Ok(Self(bytes));
            }
        }
        let mut bytes = Vec::new();
        let refused = |_| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {capacity} bytes for a message"));
        bytes.try_reserve_exact(capacity).map_err(refused)?;
        Ok(Self(bytes))
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Frees the spare blocks, if none has been asked for since the last call.
    pub fn trim() {
        let mut spare = SPARE.lock();
        if !std::mem::take(&mut spare.used_lately) {
            spare.bytes = 0;
            let _freed_after_unlocking = std::mem::take(&mut spare.by_capacity);
            drop(spare);
        }
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let capacity = self.0.capacity();
        if RECYCLED.contains(&capacity) && capacity == class_of(capacity) {
            let mut spare = SPARE.lock();
            if spare.bytes + capacity <= KEPT_BYTES {
                self.0.clear();
                spare.bytes += capacity;
                spare.by_capacity.entry(capacity).or_default().push(std::mem::take(&mut self.0));
            }
        }
    }
}
