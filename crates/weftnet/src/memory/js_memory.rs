#![allow(unsafe_code)]

use std::sync::Arc;

use super::span::{ForeignGuard, Owner};
use super::{Block, Memory, Target, VolatileSlice};
use crate::Result;

/// The memory of a JavaScript `Region`. JavaScript may write it at any moment, so Rust never borrows it.
pub struct JsMemory(Arc<Memory>);

impl JsMemory {
    pub fn zeroed(len: usize) -> Result<Self> {
        // SAFETY: the memory is new.
        Memory::zeroed(len).map(|memory| unsafe { Self::share(memory) })
    }

    /// # Safety
    ///
    /// Rust holds no reference to the bytes.
    unsafe fn share(memory: Arc<Memory>) -> Self {
        // SAFETY: the caller's promise. This type makes no `Region`.
        unsafe { memory.share_with_javascript() };
        Self(memory)
    }

    /// Memory that something else has mapped, such as a `SharedArrayBuffer`'s.
    ///
    /// # Safety
    ///
    /// Rust holds no reference to the bytes. The guard that is given to [`Self::target`] keeps them all mapped.
    pub unsafe fn foreign(start: *mut u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::share(Memory::foreign(start, len)) }
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.0
    }

    /// A range of it, or `None` if that is out of bounds, or foreign and unguarded. The guard is kept while the target or a part of it is.
    pub fn target(&self, offset: usize, len: usize, guard: Option<ForeignGuard>) -> Option<Target> {
        if offset.checked_add(len)? > self.0.size() || (!self.0.is_own_mapping() && guard.is_none()) {
            return None;
        }
        let owner = guard.map_or(Owner::Nobody, |_guard| Owner::Foreign { _guard });
        // SAFETY: the range is in bounds, and this type lends no references.
        Some(unsafe { Target::new(&self.0, offset, len, owner) })
    }
}

/// A received block that JavaScript may write at any moment, so Rust only copies from it.
pub struct SharedBlock {
    start: *mut u8,
    len: usize,
    _block: Block,
}

// SAFETY: the pointer is into the block, which is plain bytes that belong to no thread.
unsafe impl Send for SharedBlock {}
// SAFETY: this type lends no reference to the bytes.
unsafe impl Sync for SharedBlock {}

impl SharedBlock {
    pub fn new(mut block: Block) -> Self {
        Self { len: block.len(), start: block.as_mut_ptr(), _block: block }
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn as_volatile(&self) -> VolatileSlice<'_> {
        // SAFETY: the block keeps the bytes in place, and nothing can borrow from it any more.
        unsafe { VolatileSlice::from_raw_parts(self.start, self.len) }
    }
}
