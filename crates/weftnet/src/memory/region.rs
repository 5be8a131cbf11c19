#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Bound, Deref, RangeBounds};
use std::sync::Arc;

use super::span::Home;
use super::{Memory, Span};
use crate::{Error, ErrorKind, Result};

/// Zeroed, page-aligned memory that connections send from and receive into without copying.
///
/// It can be written only while no [`RegionSlice`] of it exists, so nothing changes under a send.
///
/// ```
/// let mut region = weftnet::Region::new(4096)?;
/// region.get_mut().unwrap()[..5].copy_from_slice(b"hello");
/// let slice = region.slice(..5).unwrap();
/// assert!(region.get_mut().is_none());
/// drop(slice);
/// assert!(region.get_mut().is_some());
/// # Ok::<(), weftnet::Error>(())
/// ```
pub struct Region {
    memory: Arc<Memory>,
    /// Held by every slice and operation that may touch the bytes.
    users: Arc<()>,
}

/// A read-only part of a [`Region`], to send. It keeps the memory alive.
#[derive(Clone)]
pub struct RegionSlice {
    memory: Arc<Memory>,
    users: Arc<()>,
    offset: usize,
    len: usize,
}

impl Region {
    /// Allocates `len` bytes. Each device registers them when it first uses them.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { memory: Memory::zeroed(len)?, users: Arc::default() })
    }

    /// The bytes to write, unless a slice or an unfinished send still has them.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: every slice and operation holds `users`. A peer is trusted to write only what it has been granted.
        self.is_alone().then(|| unsafe { std::slice::from_raw_parts_mut(self.memory.start(), self.memory.size()) })
    }

    /// A part to send. `None` if the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<RegionSlice> {
        let bounds: (Bound<usize>, Bound<usize>) = (range.start_bound().cloned(), range.end_bound().cloned());
        let part = self.get(bounds)?;
        Some(RegionSlice {
            memory: self.memory.clone(),
            users: self.users.clone(),
            offset: part.as_ptr().addr() - self.memory.start().addr(),
            len: part.len(),
        })
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        let refusal = || Error::new(ErrorKind::InvalidInput, "the region cannot be written while a slice of it exists");
        self.is_alone().then_some(()).ok_or_else(refusal)
    }

    fn is_alone(&self) -> bool {
        let is_alone = Arc::strong_count(&self.users) == 1;
        // Pairs with the release of the last other reference.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        is_alone
    }

    /// For a provider to write. The caller must keep the region from its user until the span is dropped.
    pub(crate) fn span(&self) -> Span {
        Span::lend(&self.memory, 0, self.len(), Home::Region { _users: self.users.clone() })
    }
}

impl Default for Region {
    /// An empty region.
    fn default() -> Self {
        // SAFETY: there are no bytes.
        Self { memory: unsafe { Memory::foreign(std::ptr::null_mut(), 0) }, users: Arc::default() }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are written only through `get_mut`, or while the library has the region by value. A
        // peer is trusted to write only what it has been granted.
        unsafe { std::slice::from_raw_parts(self.memory.start(), self.memory.size()) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Region({} bytes)", self.memory.size())
    }
}

impl RegionSlice {
    pub(crate) fn span(&self) -> Span {
        Span::lend(&self.memory, self.offset, self.len, Home::Region { _users: self.users.clone() })
    }
}

impl fmt::Debug for RegionSlice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "RegionSlice({:?})", self.offset..self.offset + self.len)
    }
}
