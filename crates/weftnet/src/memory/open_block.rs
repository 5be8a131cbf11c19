//! Memory for one message that the peer writes by itself, and that then becomes its reader's.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};

use super::block::{class_of, take_spare_mapping};
use super::mapping::prefer_huge_pages;
use super::span::Owner;
use super::{Block, Memory, SpanMut, Target};
use crate::Result;

/// The bytes of all the open blocks in this process.
static OPEN_BYTES: AtomicU64 = AtomicU64::new(0);

/// A part of `ulimit -l`. Blocks cannot be unpinned while they are open, so together they take half of it at most, and sends
/// have the rest.
struct LockedShare(u64);

impl LockedShare {
    fn take(bytes: u64) -> Option<Self> {
        let (total, share) = (OPEN_BYTES.fetch_add(bytes, Relaxed) + bytes, Self(bytes));
        getrlimit(Resource::Memlock).current.is_none_or(|limit| total <= limit / 2).then_some(share)
    }
}

impl Drop for LockedShare {
    fn drop(&mut self) {
        OPEN_BYTES.fetch_sub(self.0, Relaxed);
    }
}

pub struct OpenBlock {
    /// The peer's keys. They go before the memory does.
    keys: Option<Box<dyn Send>>,
    pub target: Target,
    _share: LockedShare,
}

impl OpenBlock {
    /// `None` if memory is short.
    pub fn new(len: usize) -> Option<Self> {
        let _share = LockedShare::take(len as u64)?;
        let spare = take_spare_mapping(class_of(len));
        let is_spare = spare.is_some();
        let memory = spare.or_else(|| Memory::zeroed(class_of(len)).ok())?;
        // SAFETY: the memory is new or has left the spares, and returns only when its owner is dropped.
        let mut bytes = unsafe { SpanMut::new(&memory, 0, len, Owner::Block) };
        // A peer can say that it has written what it has not, and must not get an earlier message read in place of its own.
        if is_spare {
            bytes.fill(0)
        } else {
            prefer_huge_pages(memory.start(), len)
        }
        Some(Self { keys: None, target: bytes.into_target(), _share })
    }

    /// Dropping `keys` must stop the peer from writing, also in the middle of a write.
    pub fn with_keys(self, keys: impl Send + 'static) -> Self {
        Self { keys: Some(Box::new(keys)), ..self }
    }

    pub fn close(self) -> Result<Block> {
        drop(self.keys);
        match self.target.into_mut() {
            Ok(bytes) => Ok(Block::Received(bytes)),
            // A thread that registered it has yet to let go.
            Err(target) => {
                let mut copy = Block::with_capacity(target.len())?;
                copy.extend(target.as_volatile());
                Ok(copy)
            }
        }
    }
}

impl fmt::Debug for OpenBlock {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.fmt(out)
    }
}
