#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::span::Owner;
use super::{Memory, SpanMut};
use crate::Result;

const CLASSES: [usize; 3] = [16 << 10, 128 << 10, 1 << 20];
const KEPT_PER_CLASS: usize = 32;

/// Size-classed buffers for bytes that have no other place to wait. They keep their registrations between uses, so
/// steady traffic registers nothing.
#[derive(Default)]
pub struct Staging {
    free: Mutex<[Vec<Arc<Memory>>; CLASSES.len()]>,
    used_lately: AtomicBool,
}

fn class_of(len: usize) -> usize {
    CLASSES.iter().position(|size| len <= *size).unwrap_or(CLASSES.len() - 1)
}

impl Staging {
    pub const LARGEST: usize = CLASSES[CLASSES.len() - 1];

    /// A span of `len` bytes, or of the largest class if that is less.
    pub fn take(self: &Arc<Self>, len: usize) -> Result<SpanMut> {
        let class = class_of(len);
        self.used_lately.store(true, Ordering::Relaxed);
        let kept = self.free.lock()[class].pop();
        let memory = kept.map_or_else(|| Memory::zeroed(CLASSES[class]), Ok)?;
        // SAFETY: the memory is new or has left the free list, and returns only when its owner is dropped.
        Ok(unsafe { SpanMut::new(&memory, 0, len.min(memory.size()), Owner::Staging(self.clone())) })
    }

    /// Frees the buffers that it keeps, if none has been asked for since the last call.
    pub fn trim(&self) {
        let was_used = self.used_lately.swap(false, Ordering::Relaxed);
        if !was_used {
            let kept = std::mem::take(&mut *self.free.lock());
            drop(kept);
        }
    }

    pub(super) fn put_back(&self, memory: &Arc<Memory>) {
        let free = &mut self.free.lock()[class_of(memory.size())];
        if free.len() < KEPT_PER_CLASS {
            free.push(memory.clone());
        }
    }
}
