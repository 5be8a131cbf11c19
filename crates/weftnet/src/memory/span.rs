#![allow(unsafe_code)]

use std::any::Any;
use std::sync::{Arc, Weak};

use super::{Memory, Pool, Share, Staging};
use crate::fabric::Buffer;

/// Where memory goes when its last span is dropped.
pub(super) enum Home {
    Nowhere,
    Pool {
        pool: Arc<Pool>,
        index: u32,
        _share: Option<Share>,
    },
    Staging(Arc<Staging>),
    /// A `Region`, which cannot be written meanwhile.
    Region {
        _users: Arc<()>,
    },
    /// Foreign memory, which this keeps alive.
    Pinned {
        _pin: Box<dyn Any + Send + Sync>,
    },
}

struct Hold {
    memory: Arc<Memory>,
    home: Home,
}

impl Drop for Hold {
    fn drop(&mut self) {
        match &self.home {
            Home::Nowhere | Home::Region { .. } | Home::Pinned { .. } => {}
            Home::Pool { pool, index, .. } => pool.put_back(*index),
            Home::Staging(staging) => staging.put_back(&self.memory),
        }
    }
}

/// A range of memory that is kept alive, and out of its pool, while any clone or part of it is.
#[derive(Clone)]
pub struct Span {
    hold: Arc<Hold>,
    offset: usize,
    len: usize,
}

/// Tells when every span of a family has been dropped, which is when no operation uses the bytes.
pub struct Watch(Weak<Hold>);

impl Watch {
    pub fn is_released(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl Span {
    /// Starts a new family. `None` if the range is out of bounds.
    pub fn of(memory: &Arc<Memory>, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= memory.size()).then(|| Self::lend(memory, offset, len, Home::Nowhere))
    }

    /// Starts a new family with all of it.
    pub fn whole(memory: &Arc<Memory>) -> Self {
        Self::lend(memory, 0, memory.size(), Home::Nowhere)
    }

    /// Like [`Self::of`], keeping `pin` until the whole family has been dropped.
    pub fn pinned(memory: &Arc<Memory>, offset: usize, len: usize, _pin: Box<dyn Any + Send + Sync>) -> Option<Self> {
        Self::of(memory, offset, len).map(|_| Self::lend(memory, offset, len, Home::Pinned { _pin }))
    }

    pub(super) fn lend(memory: &Arc<Memory>, offset: usize, len: usize, home: Home) -> Self {
        Self { hold: Arc::new(Hold { memory: memory.clone(), home }), offset, len }
    }

    /// The same bytes, as a new family that keeps only the memory alive.
    pub fn detached(&self) -> Self {
        self.detached_range(self.offset, self.len)
    }

    /// The same, for all of its memory.
    pub fn detached_whole(&self) -> Self {
        self.detached_range(0, self.memory().size())
    }

    fn detached_range(&self, offset: usize, len: usize) -> Self {
        let home = match self.hold.home {
            // Foreign memory lives only as long as its pin.
            Home::Pinned { .. } => Home::Pinned { _pin: Box::new(self.clone()) },
            _ => Home::Nowhere,
        };
        Self::lend(self.memory(), offset, len, home)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it starts in its memory.
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.hold.memory
    }

    pub(super) fn is_pooled(&self) -> bool {
        matches!(self.hold.home, Home::Pool { .. })
    }

    pub fn watch(&self) -> Watch {
        Watch(Arc::downgrade(&self.hold))
    }

    /// Takes off the first `len` bytes, or all if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = Self { hold: self.hold.clone(), offset: self.offset, len: len.min(self.len) };
        self.offset += front.len;
        self.len -= front.len;
        front
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Copies in as much as fits, and returns how much that was.
    pub fn fill(&self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len);
        self.hold.memory.write(self.offset, &bytes[..len]);
        len
    }

    /// Gives its memory back to the system, but for the first bytes. The caller must know that it holds nothing.
    pub fn discard_after(&self, kept: usize) {
        self.hold.memory.discard(self.offset + kept, self.len.saturating_sub(kept));
    }

    /// Copies in as much of another span as fits.
    pub fn fill_from(&self, source: &Self) {
        // SAFETY: both ranges are in bounds, and any bytes are valid.
        unsafe { std::ptr::copy(source.raw().0, self.raw().0, self.len.min(source.len)) };
    }

    /// Copies out as much as fits, and returns how much that was.
    pub fn copy_to(&self, bytes: &mut [u8]) -> usize {
        let len = bytes.len().min(self.len);
        self.hold.memory.read(self.offset, &mut bytes[..len]);
        len
    }

    /// Whether its bytes were lent by a pool or by staging, and no other span has them.
    fn is_alone(&self) -> bool {
        let is_alone =
            matches!(self.hold.home, Home::Pool { .. } | Home::Staging(_)) && Arc::strong_count(&self.hold) == 1;
        // Pairs with the release of the last other span.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        is_alone
    }

    /// The bytes in place, if it is alone with them.
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: a buffer is lent to one family at a time, and an operation in flight would hold a span of it.
        self.is_alone().then(|| unsafe { std::slice::from_raw_parts(self.raw().0, self.len) })
    }

    pub(crate) fn exclusive(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as for `bytes`.
        self.is_alone().then(|| unsafe { std::slice::from_raw_parts_mut(self.raw().0, self.len) })
    }
}

// SAFETY: the hold keeps the memory mapped, and `exclusive` lends nothing while an operation holds a span.
unsafe impl Buffer for Span {
    fn raw(&self) -> (*mut u8, usize) {
        (self.hold.memory.start().wrapping_add(self.offset), self.len)
    }
}
