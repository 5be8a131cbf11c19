//! Receive buffers that can become their readers' memory, so that a large page is never copied.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::block::take_spare_mapping;
use super::span::Owner;
use super::{Block, Memory, PoolSize, SpanMut};
use crate::Result;

/// A smaller page is not worth registering another buffer for.
const LEAST_GIVEN_AWAY: usize = 32 << 10;

/// Unlike a [`Pool`](super::Pool)'s, each buffer is a mapping of its own. It is for devices that pin no memory.
pub struct BlockPool {
    size: usize,
    free: Mutex<Vec<Arc<Memory>>>,
}

impl BlockPool {
    /// Its first buffers are untouched, so a link that gets no large page costs no memory.
    pub fn new(PoolSize { count, size }: PoolSize) -> Result<Arc<Self>> {
        let free = (0..count).map(|_| Memory::zeroed(size)).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(Self { size, free: free.into() }))
    }

    pub fn take(self: &Arc<Self>) -> Option<SpanMut> {
        let memory = self.free.lock().pop()?;
        // SAFETY: the memory has left the free list, and returns only when its owner is dropped.
        Some(unsafe { SpanMut::new(&memory, 0, self.size, Owner::BlockPool(self.clone())) })
    }

    pub(super) fn buffer_size(&self) -> usize {
        self.size
    }

    pub(super) fn put_back(&self, memory: Arc<Memory>) {
        self.free.lock().push(memory);
    }
}

impl SpanMut {
    /// Takes a received buffer out of its [`BlockPool`], which gets another, and gives its bytes from `start` on.
    ///
    /// They must fill half of it, so that unread messages take no more than twice their window. Otherwise, or if it is
    /// from elsewhere, the buffer comes back.
    pub fn into_block(mut self, start: usize) -> Result<Block, Self> {
        let (len, size) = (self.len().saturating_sub(start), self.memory().size());
        if len < LEAST_GIVEN_AWAY.max(size / 2) {
            return Err(self);
        }
        let Some(owner) = self.sole_owner() else { return Err(self) };
        let Owner::BlockPool(pool) = owner else { return Err(self) };
        let Ok(replacement) = take_spare_mapping(size).map_or_else(|| Memory::zeroed(size), Ok) else {
            return Err(self);
        };
        pool.put_back(replacement);
        *owner = Owner::Block;
        // The message may outlive its manager, and must not keep the device open.
        self.memory().unregister();
        self.split_to(start);
        Ok(Block::Received(self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 100_008;

    fn received(pool: &Arc<BlockPool>, len: usize, fill: u8) -> SpanMut {
        let mut buffer = pool.take().unwrap();
        buffer.truncate(len);
        buffer.fill(fill);
        buffer
    }

    #[test]
    fn a_full_buffer_is_its_readers_for_good_and_one_that_is_mostly_empty_stays() {
        let pool = BlockPool::new(PoolSize { count: 1, size: SIZE }).unwrap();
        assert!(received(&pool, SIZE / 2, 1).into_block(32).is_err());

        let buffer = received(&pool, SIZE, 2);
        let payload = buffer[32..].as_ptr();
        let block = buffer.into_block(32).ok().unwrap();
        assert_eq!(block.as_ptr(), payload);

        let replacement = received(&pool, SIZE, 3);
        assert!(block.len() == SIZE - 32 && block.iter().all(|byte| *byte == 2));
        drop(block);
        assert!(pool.take().is_none());
        drop(replacement);
        assert!(pool.take().is_some());
    }
}
