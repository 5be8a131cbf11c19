#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Bound, Deref, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::span::Owner;
use super::{Memory, Span, Target};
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
    /// Held by every slice and send.
    readers: Arc<()>,
    /// Held while a device or the peer may write the bytes.
    writers: Arc<()>,
}

/// A read-only part of a [`Region`], to send. It keeps the memory alive.
#[derive(Clone)]
pub struct RegionSlice {
    memory: Arc<Memory>,
    readers: Arc<()>,
    offset: usize,
    len: usize,
}

impl Region {
    /// Allocates `len` bytes. Each device registers them when it first uses them.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { memory: Memory::zeroed(len)?, readers: Arc::default(), writers: Arc::default() })
    }

    /// The bytes to write, unless a slice or an unfinished send still has them.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: no slice, span or target of it exists, and none can be made while it is borrowed. With
        // `keep_regions_open`, the peer is trusted to write only what it has been granted.
        self.is_unshared().then(|| unsafe { std::slice::from_raw_parts_mut(self.memory.start(), self.memory.size()) })
    }

    /// A part to send. `None` if the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<RegionSlice> {
        let bounds: (Bound<usize>, Bound<usize>) = (range.start_bound().cloned(), range.end_bound().cloned());
        let part = self.get(bounds)?;
        Some(RegionSlice {
            memory: self.memory.clone(),
            readers: self.readers.clone(),
            offset: part.as_ptr().addr() - self.memory.start().addr(),
            len: part.len(),
        })
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_unshared() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InvalidInput, "the region cannot be written while a slice of it exists"))
    }

    fn is_unshared(&self) -> bool {
        is_last(&self.readers) && is_last(&self.writers)
    }

    /// All of it, for a device or the peer to write. The region reads as empty until the target is dropped.
    pub(crate) fn target(&mut self) -> Result<Target> {
        self.check_writable()?;
        let owner = Owner::Region { _count: self.writers.clone() };
        // SAFETY: nothing borrows the bytes now, and `deref` and `get_mut` lend none while `writers` is held.
        Ok(unsafe { Target::new(&self.memory, 0, self.memory.size(), owner) })
    }
}

fn is_last(count: &Arc<()>) -> bool {
    let is_last = Arc::strong_count(count) == 1;
    // Pairs with the release of the last other reference.
    fence(Ordering::Acquire);
    is_last
}

impl Default for Region {
    /// An empty region.
    fn default() -> Self {
        // SAFETY: there are no bytes.
        let memory = unsafe { Memory::foreign(std::ptr::null_mut(), 0) };
        Self { memory, readers: Arc::default(), writers: Arc::default() }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let len = if is_last(&self.writers) { self.memory.size() } else { 0 };
        // SAFETY: no target exists, and none can be made while it is borrowed. A peer is trusted to write only what
        // it has been granted.
        unsafe { std::slice::from_raw_parts(self.memory.start(), len) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Region({} bytes)", self.memory.size())
    }
}

impl RegionSlice {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// At most `len` bytes of it, from `start` on.
    pub(crate) fn part(&self, start: usize, len: usize) -> Self {
        let start = start.min(self.len);
        Self { offset: self.offset + start, len: len.min(self.len - start), ..self.clone() }
    }

    pub(crate) fn span(&self) -> Span {
        // SAFETY: `Region::slice` and `part` checked the range, and `get_mut` lends nothing while `readers` is held.
        unsafe { Span::new(&self.memory, self.offset, self.len, Owner::Region { _count: self.readers.clone() }) }
    }
}

impl fmt::Debug for RegionSlice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "RegionSlice({:?})", self.offset..self.offset + self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_lends_no_bytes_while_a_device_may_write_it() {
        let mut region = Region::new(100).unwrap();
        let part = region.target().unwrap().split_to(1);
        assert!(region.is_empty() && region.get_mut().is_none() && region.target().is_err());
        drop(part);
        let slice = region.slice(..100).unwrap();
        assert!(region.target().is_err());
        drop(slice);
        assert!(region.target().is_ok());
    }
}
