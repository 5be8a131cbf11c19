//! Owned ranges of memory. The type says who may write the bytes:
//!
//! - [`SpanMut`]: its holder, and no other Rust code. It lends references to them, unless it is of a send pool that is shared
//!   with JavaScript. JavaScript packs messages straight into such a pool, so those bytes can only be copied.
//! - [`Target`]: a device, the peer or the writer of an open page, at any moment. Nobody can borrow them meanwhile.
//! - [`Span`]: nobody through this handle. It is what a send reads from.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::block::keep_spare_mapping;
use super::users::User;
use super::{BlockPool, Memory, Pool, Quota, Staging, VolatileSlice, VolatileSliceMut};
use crate::fabric::{Buffer, WritableBuffer};

/// Keeps foreign memory alive until it is dropped.
pub type ForeignGuard = Box<dyn Any + Send + Sync>;

/// Who gets the memory back when its last span is dropped.
pub(super) enum Owner {
    Nobody,
    Pool {
        pool: Arc<Pool>,
        index: u32,
        _quota: Option<Quota>,
    },
    BlockPool(Arc<BlockPool>),
    /// A received message has it, and then it is kept as a spare.
    Block,
    Staging(Arc<Staging>),
    /// One of a `Region`'s counts of its users.
    Region {
        _user: User,
    },
    Foreign {
        _guard: ForeignGuard,
    },
    /// Another span, which has lent it. The guard is dropped after that span.
    Lender {
        span: Span,
        _guard: Option<ForeignGuard>,
    },
}

/// What a span shares with its clones and parts.
struct Holding {
    memory: Arc<Memory>,
    owner: Owner,
}

impl Drop for Holding {
    fn drop(&mut self) {
        match &self.owner {
            Owner::Nobody | Owner::Region { .. } | Owner::Foreign { .. } | Owner::Lender { .. } => {}
            Owner::Pool { pool, index, .. } => pool.put_back(*index),
            Owner::BlockPool(pool) => pool.put_back(self.memory.clone()),
            Owner::Block => keep_spare_mapping(&self.memory),
            Owner::Staging(staging) => staging.put_back(&self.memory),
        }
    }
}

/// Bytes to send. They stay mapped, and out of their pool, while any clone or part of the span exists.
#[derive(Clone)]
pub struct Span {
    holding: Arc<Holding>,
    offset: usize,
    len: usize,
}

/// Bytes that no other Rust handle, and no device, can reach.
pub struct SpanMut(Span);

/// Bytes for a device or the peer to write.
#[derive(Clone)]
pub struct Target(Span);

/// Tells when a span and all its clones and parts have been dropped, which is when no operation uses the bytes.
pub struct WeakSpan(Weak<Holding>);

impl WeakSpan {
    pub fn is_released(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl Span {
    /// # Safety
    ///
    /// The range is within the memory. No `&mut` reference to it exists until `owner` is dropped.
    pub(super) unsafe fn new(memory: &Arc<Memory>, offset: usize, len: usize, owner: Owner) -> Self {
        Self { holding: Arc::new(Holding { memory: memory.clone(), owner }), offset, len }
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
        &self.holding.memory
    }

    /// Whether its memory is registered whole and for good. A staging file is too large for that.
    pub(super) fn is_pooled(&self) -> bool {
        matches!(self.first_owner(), Owner::Pool { .. } | Owner::BlockPool(_)) && self.memory().file().is_none()
    }

    /// Whether its memory is the library's own, so that nobody waits to have it back.
    pub fn is_library_owned(&self) -> bool {
        matches!(self.first_owner(), Owner::Pool { .. } | Owner::Staging(_))
    }

    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.first_owner(), Owner::Foreign { .. })
    }

    fn first_owner(&self) -> &Owner {
        match &self.holding.owner {
            Owner::Lender { span, .. } => span.first_owner(),
            owner => owner,
        }
    }

    /// The same bytes, as a span whose [`WeakSpan`] takes no account of this one.
    pub fn lend(&self) -> Self {
        self.clone().lend_with(None)
    }

    /// As [`Self::lend`]. The guard is dropped when the bytes are no longer used.
    pub fn lend_with(self, guard: Option<ForeignGuard>) -> Self {
        let (memory, offset, len) = (self.memory().clone(), self.offset, self.len);
        // SAFETY: the range is this span's, which is the new one's owner.
        unsafe { Self::new(&memory, offset, len, Owner::Lender { span: self, _guard: guard }) }
    }

    /// The span keeps a clone of `bytes`, which it may drop under any lock. It must never be registered for writing.
    pub fn of_bytes(bytes: &Bytes) -> Self {
        // SAFETY: a `Bytes` stays in place and unchanged while a clone of it lives, and nothing writes through a `Span`.
        unsafe {
            let memory = Memory::foreign(bytes.as_ptr().cast_mut(), bytes.len());
            Self::new(&memory, 0, bytes.len(), Owner::Foreign { _guard: Box::new(bytes.clone()) })
        }
    }

    pub fn downgrade(&self) -> WeakSpan {
        WeakSpan(Arc::downgrade(&self.holding))
    }

    /// Takes off the first `len` bytes, or all if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = Self { holding: self.holding.clone(), offset: self.offset, len: len.min(self.len) };
        self.offset += front.len;
        self.len -= front.len;
        front
    }

    /// The `len` bytes at an offset, or as many of them as it has.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { holding: self.holding.clone(), offset: self.offset + offset, len: len.min(self.len - offset) }
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[inline]
    pub fn as_volatile(&self) -> VolatileSlice<'_> {
        // SAFETY: the holding keeps the bytes mapped, and nothing that overlaps a span can be borrowed mutably.
        unsafe { VolatileSlice::from_raw_parts(self.start(), self.len) }
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.holding.memory.start().wrapping_add(self.offset)
    }
}

impl SpanMut {
    /// # Safety
    ///
    /// The range is within the memory, and no other Rust code or device reaches it until `owner` is dropped.
    pub(super) unsafe fn new(memory: &Arc<Memory>, offset: usize, len: usize, owner: Owner) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Span::new(memory, offset, len, owner) })
    }

    /// Memory of its own, for bytes that no pool can hold.
    pub fn zeroed(len: usize) -> crate::Result<Self> {
        let memory = Memory::zeroed(len.max(1))?;
        // SAFETY: the memory is new.
        Ok(unsafe { Self::new(&memory, 0, len, Owner::Nobody) })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where it starts in its memory.
    #[inline]
    pub fn offset(&self) -> usize {
        self.0.offset
    }

    pub fn memory(&self) -> &Arc<Memory> {
        self.0.memory()
    }

    /// Takes off the first `len` bytes, or all if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        Self(self.0.split_to(len))
    }

    pub fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    #[inline]
    pub fn as_volatile(&self) -> VolatileSlice<'_> {
        self.0.as_volatile()
    }

    #[inline]
    pub fn as_volatile_mut(&mut self) -> VolatileSliceMut<'_> {
        // SAFETY: only this handle can lend a reference to the bytes, and it is borrowed.
        unsafe { VolatileSliceMut::from_raw_parts(self.0.start(), self.0.len) }
    }

    /// Copies in as much as fits, and gives that much as bytes to send.
    pub fn into_copy_of(self, source: VolatileSlice<'_>) -> Span {
        self.into_target().into_copy_of(source)
    }

    /// Where a reference to the bytes starts. Only a fault in this crate could borrow from a pool that JavaScript writes.
    #[inline]
    fn start_of_borrow(&self) -> *mut u8 {
        assert!(!self.memory().is_shared_with_javascript(), "bytes that JavaScript can write were borrowed");
        self.0.start()
    }

    /// Its owner, unless it has been split and another part is alive.
    pub(super) fn sole_owner(&mut self) -> Option<&mut Owner> {
        Arc::get_mut(&mut self.0.holding).map(|holding| &mut holding.owner)
    }

    /// The whole of the pool's buffer that this is the only part of. Using a buffer again that way allocates nothing.
    pub fn into_whole_buffer(mut self) -> Option<Self> {
        (self.0.offset, self.0.len) = match self.sole_owner()? {
            Owner::Pool { pool, index, .. } => pool.extent_of(*index),
            Owner::BlockPool(pool) => (0, pool.buffer_size()),
            _ => return None,
        };
        Some(self)
    }

    pub fn freeze(self) -> Span {
        self.0
    }

    pub fn into_target(self) -> Target {
        Target(self.0)
    }
}

impl Deref for SpanMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: JavaScript has no view of the bytes, so only this handle reaches them.
        unsafe { std::slice::from_raw_parts(self.start_of_borrow(), self.0.len) }
    }
}

impl DerefMut for SpanMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: JavaScript has no view of the bytes, so only this handle reaches them, and it is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.start_of_borrow(), self.0.len) }
    }
}

impl Target {
    /// # Safety
    ///
    /// The range is within the memory. No Rust reference to it exists until `owner` is dropped.
    pub(super) unsafe fn new(memory: &Arc<Memory>, offset: usize, len: usize, owner: Owner) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Span::new(memory, offset, len, owner) })
    }

    /// Takes off the first `len` bytes, or all if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        Self(self.0.split_to(len))
    }

    pub fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    pub fn freeze(self) -> Span {
        self.0
    }

    /// The `len` bytes at an offset, or as many of them as it has.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self(self.0.slice(offset, len))
    }

    /// Takes a pool's buffer or a block back, if no operation holds it any more.
    pub fn into_mut(self) -> Result<SpanMut, Self> {
        let is_own = self.0.is_pooled() || matches!(self.0.holding.owner, Owner::Block);
        if !is_own || Arc::strong_count(&self.0.holding) > 1 {
            return Err(self);
        }
        // Pairs with the release of the last other handle.
        fence(Ordering::Acquire);
        Ok(SpanMut(self.0))
    }

    /// Gives its memory back to the system, but for the first bytes. The rest reads as zeroes afterwards.
    pub fn discard_after(&self, kept: usize) {
        // SAFETY: the range is a target's, so no reference to it exists.
        unsafe { self.memory().discard(self.offset + kept, self.len.saturating_sub(kept)) };
    }

    /// Writes it, as a device would. Returns false, having done nothing, if the bytes do not fit.
    pub fn write_at(&self, offset: usize, source: VolatileSlice<'_>) -> bool {
        self.as_volatile_mut().write_at(offset, source)
    }

    #[inline]
    pub fn as_volatile_mut(&self) -> VolatileSliceMut<'_> {
        // SAFETY: the holding keeps the bytes mapped, and no reference to a target's bytes exists.
        unsafe { VolatileSliceMut::from_raw_parts(self.0.start(), self.len) }
    }

    /// Copies in as much as fits, and gives that much as bytes to send.
    pub fn into_copy_of(mut self, source: VolatileSlice<'_>) -> Span {
        let len = self.as_volatile_mut().fill(source);
        self.truncate(len);
        self.freeze()
    }

    /// Takes back the bytes that follow it in its buffer. Any others are refused.
    pub fn unsplit(&mut self, next: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.0.holding, &next.0.holding) || self.offset() + self.len() != next.offset() {
            return Err(next);
        }
        self.0.len += next.len();
        Ok(())
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Span({} bytes)", self.len)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Target({} bytes)", self.len)
    }
}

impl Deref for Target {
    type Target = Span;

    fn deref(&self) -> &Span {
        &self.0
    }
}

impl AsRef<Span> for Span {
    fn as_ref(&self) -> &Span {
        self
    }
}

impl AsRef<Span> for Target {
    fn as_ref(&self) -> &Span {
        &self.0
    }
}

// SAFETY: the holding keeps the bytes mapped, and nothing that overlaps a span can be borrowed mutably.
unsafe impl Buffer for Span {
    fn raw(&self) -> (*mut u8, usize) {
        (self.start(), self.len)
    }
}

// SAFETY: as for a span.
unsafe impl Buffer for Target {
    fn raw(&self) -> (*mut u8, usize) {
        self.0.raw()
    }
}

// SAFETY: no reference to a target's bytes exists.
unsafe impl WritableBuffer for Target {}
