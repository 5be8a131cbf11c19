#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::block::{keep_spare_mapping, take_spare_mapping};
use super::span::Owner;
use super::{CACHE_LINE, Memory, SpanMut};
use crate::error::check_range;
use crate::{Error, ErrorKind, Result};

/// How long a shared pool may have no buffer to give before its users are served from elsewhere.
pub const STUCK_TIME: Duration = Duration::from_millis(50);

/// How many buffers a pool has, and how many bytes of a message each holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolSize {
    /// The number of buffers: 1 to 65,536.
    pub count: usize,
    /// The bytes in each: 64 to 4 MiB. A pool holds at most 1 GiB.
    pub size: usize,
}

impl PoolSize {
    pub(crate) const LARGEST_BUFFER: usize = 4 << 20;

    pub(crate) fn check(self, name: &str) -> Result<()> {
        check_range(&format!("{name}.count"), self.count, 1, 1 << 16)?;
        check_range(&format!("{name}.size"), self.size, 64, Self::LARGEST_BUFFER)?;
        if self.count * self.size > 1 << 30 {
            let cause = format!("{name} must hold at most 1 GiB, not {} buffers of {} bytes", self.count, self.size);
            return Err(Error::new(ErrorKind::OutOfRange, cause));
        }
        Ok(())
    }

    /// The same pool, with room for a header in each buffer.
    pub(crate) fn plus(self, header: usize) -> Self {
        Self { size: self.size + header, ..self }
    }
}

/// Counts the buffers that one user of a pool holds.
#[derive(Clone, Default)]
pub struct Quota(Arc<()>);

impl Quota {
    pub fn held(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

struct Free {
    /// The last one returned is lent first, while it is still in the processor's cache.
    indices: Vec<u32>,
    fewest: usize,
    /// Since when it has been empty, if anyone has asked about that.
    empty_since: Option<Instant>,
}

/// Equal buffers in one mapping. Each buffer starts a cache line.
pub struct Pool {
    memory: Arc<Memory>,
    size: PoolSize,
    free: Mutex<Free>,
    /// Its mapping goes to the spares when it is dropped.
    is_recycled: bool,
}

impl Pool {
    pub fn new(size: PoolSize) -> Result<Arc<Self>> {
        let bytes = size.size.checked_next_multiple_of(CACHE_LINE).and_then(|stride| stride.checked_mul(size.count));
        Ok(Self::in_memory(Memory::zeroed(bytes.unwrap_or(usize::MAX))?, size, false))
    }

    /// For a link's own small pools, which no user is given. Mapping and unmapping those would cost more than zeroing a spare.
    pub fn recycled(size: PoolSize) -> Result<Arc<Self>> {
        let len = size.count * stride(size);
        // A provider may give the peer a key to the whole pool, so nothing of another connection's may be left there.
        let spare = take_spare_mapping(len).inspect(|spare| {
            // SAFETY: the memory has left the spares, and has no other span.
            unsafe { SpanMut::new(spare, 0, len, Owner::Nobody) }.fill(0);
        });
        Ok(Self::in_memory(spare.map_or_else(|| Memory::zeroed(len), Ok)?, size, true))
    }

    /// A pool that other processes can be let to read.
    pub(super) fn in_sealed_file(size: PoolSize) -> Result<Arc<Self>> {
        Ok(Self::in_memory(Memory::in_sealed_file(size.count * stride(size))?, size, false))
    }

    fn in_memory(memory: Arc<Memory>, size: PoolSize, is_recycled: bool) -> Arc<Self> {
        let free = Free { indices: (0..size.count as u32).rev().collect(), fewest: size.count, empty_since: None };
        Arc::new(Self { memory, size, free: free.into(), is_recycled })
    }

    pub fn size(&self) -> PoolSize {
        self.size
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// How many buffers one user may hold. A quarter of a shared pool leaves the rest to others, whatever its peer does.
    pub fn quota_limit(&self, is_shared: bool) -> usize {
        if is_shared { self.size.count.div_ceil(4) } else { self.size.count }
    }

    pub fn take(self: &Arc<Self>) -> Option<SpanMut> {
        self.lend(None)
    }

    pub fn take_for(self: &Arc<Self>, quota: &Quota) -> Option<SpanMut> {
        self.lend(Some(quota.clone()))
    }

    fn lend(self: &Arc<Self>, quota: Option<Quota>) -> Option<SpanMut> {
        let index = {
            let mut free = self.free.lock();
            let index = free.indices.pop()?;
            free.fewest = free.fewest.min(free.indices.len());
            index
        };
        let ((offset, len), owner) = (self.extent_of(index), Owner::Pool { pool: self.clone(), index, _quota: quota });
        // SAFETY: the index has left the free list, and returns only when `owner` is dropped.
        Some(unsafe { SpanMut::new(&self.memory, offset, len, owner) })
    }

    /// Where a buffer starts in the pool's memory, and its length.
    pub(super) fn extent_of(&self, index: u32) -> (usize, usize) {
        (index as usize * stride(self.size), self.size.size)
    }

    pub(super) fn put_back(&self, index: u32) {
        let mut free = self.free.lock();
        free.indices.push(index);
        free.empty_since = None;
    }

    /// Whether nothing has come back for a while, counting from the first call that found it empty. Its buffers are
    /// then with peers that have stopped, or with callers who keep them.
    pub fn is_stuck(&self, now: Instant) -> bool {
        let mut free = self.free.lock();
        if !free.indices.is_empty() {
            return false;
        }
        let empty_since = *free.empty_since.get_or_insert(now);
        now - empty_since >= STUCK_TIME
    }

    pub fn available(&self) -> usize {
        self.free.lock().indices.len()
    }

    /// The fewest buffers that were free since the last call.
    pub fn take_fewest_available(&self) -> usize {
        let mut free = self.free.lock();
        let now = free.indices.len();
        std::mem::replace(&mut free.fewest, now)
    }

    /// Gives the memory of its free buffers back to the system, until they are next used.
    pub fn trim(&self) {
        let free = self.free.lock();
        if free.indices.len() == self.size.count {
            // SAFETY: every buffer is free, and the lock keeps it so.
            return unsafe { self.memory.discard(0, self.memory.size()) };
        }
        for index in &free.indices {
            // SAFETY: the buffer is free, and the lock keeps it so.
            unsafe { self.memory.discard(*index as usize * stride(self.size), stride(self.size)) };
        }
    }

    /// Unlocks the memory now, though something may keep it mapped for longer.
    pub fn unregister(&self) {
        self.memory.unregister();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.is_recycled {
            // A spare must not keep a device open.
            self.unregister();
            keep_spare_mapping(&self.memory);
        } else if Arc::strong_count(&self.memory) > 1 {
            // JavaScript may keep the mapping until its next garbage collection, but need not keep it resident.
            self.trim();
        }
    }
}

fn stride(size: PoolSize) -> usize {
    size.size.next_multiple_of(CACHE_LINE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "bytes that JavaScript can write were borrowed"]
    fn a_pool_that_javascript_writes_lends_no_reference() {
        let mut buffer = Pool::new(PoolSize { count: 1, size: 100 }).unwrap().take().unwrap();
        // SAFETY: nothing borrows the bytes.
        unsafe { buffer.memory().share_with_javascript() };
        assert!(buffer.as_volatile_mut().write_at(0, b"copied"[..].into()));
        buffer[0] = 1;
    }

    #[test]
    fn a_recycled_pool_has_the_mapping_of_the_last_and_none_of_its_bytes() {
        let (_keeper, size) = (crate::memory::SpareKeeper::new(), PoolSize { count: 1, size: 7 * CACHE_LINE });
        let mut first = Pool::recycled(size).unwrap().take().unwrap();
        first.fill(1);
        let memory = Arc::downgrade(first.memory());
        drop(first);
        let second = Pool::recycled(size).unwrap().take().unwrap();
        assert_eq!(Arc::as_ptr(second.memory()), memory.as_ptr());
        assert!(second.iter().all(|byte| *byte == 0));
    }

    #[test]
    fn a_buffer_becomes_whole_again_only_if_no_other_part_is_alive() {
        let pool = Pool::new(PoolSize { count: 2, size: 100 }).unwrap();
        let (mut first, mut second) = (pool.take().unwrap(), pool.take().unwrap());
        let (_front, offset) = (first.split_to(10), second.offset());
        assert!(first.into_whole_buffer().is_none());
        second.split_to(10);
        second.truncate(5);
        assert_eq!(second.into_whole_buffer().map(|whole| (whole.offset(), whole.len())), Some((offset, 100)));
    }

    #[test]
    fn a_buffer_returns_when_its_last_part_is_dropped() {
        let pool = Pool::new(PoolSize { count: 2, size: 100 }).unwrap();
        let quota = Quota::default();
        let mut buffer = pool.take_for(&quota).unwrap().into_target();
        let watch = buffer.downgrade();
        let front = buffer.split_to(10);
        assert!(buffer.clone().into_mut().is_err());
        drop(buffer);
        assert_eq!((pool.available(), quota.held(), watch.is_released()), (1, 1, false));
        drop(front);
        assert_eq!((pool.available(), quota.held(), watch.is_released()), (2, 0, true));
        assert_eq!((pool.take_fewest_available(), pool.take_fewest_available()), (1, 2));
    }
}
