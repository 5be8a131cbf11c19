//! The three words through which the open page's writer hands records to its connection, with no lock and no call.
//!
//! The writer is JavaScript (`ts/send/page-writer.ts`), or Rust's `PageWriter`. It writes a record at `position`
//! if that ends by `limit`, moves `position`, and calls the connection unless `corked` is set. Any thread that holds the connection's lock
//! may send what lies before `position`, change `limit` or clear `corked`.
//! A writer that does without the page's lock, as JavaScript does, has its page replaced only by its own calls.
//!
//! Such a writer uses no fence between moving `position` and reading `corked`. So it may see the cork just as another
//! thread removes it and misses the record. That thread therefore looks once more, a moment later.
//! `cursor_model.rs` checks all of this with loom.

use std::mem::offset_of;

use super::atomic::{AtomicU32, Ordering};

/// Positions count from the start of the send pool.
#[derive(Debug, Default)]
#[repr(C)]
pub struct PageCursor {
    position: AtomicU32,
    limit: AtomicU32,
    corked: AtomicU32,
}

impl PageCursor {
    /// Where JavaScript finds each word.
    pub const POSITION_OFFSET: usize = offset_of!(Self, position);
    pub const LIMIT_OFFSET: usize = offset_of!(Self, limit);
    pub const CORKED_OFFSET: usize = offset_of!(Self, corked);

    /// For the writer: where the next record goes, and where it must end by.
    #[inline]
    pub fn room(&self) -> (usize, usize) {
        (self.position.load(Ordering::Relaxed) as usize, self.limit.load(Ordering::Relaxed) as usize)
    }

    /// For the writer, once everything before `position` is written.
    #[inline]
    pub fn publish(&self, position: usize) {
        self.position.store(position as u32, Ordering::Release);
    }

    /// For the writer, as it changes pages. Nothing can be written until a limit is set.
    pub fn restart_at(&self, position: usize) {
        self.limit.store(0, Ordering::Relaxed);
        self.position.store(position as u32, Ordering::Relaxed);
    }

    /// Everything before this has been written.
    #[inline]
    pub fn published(&self) -> usize {
        self.position.load(Ordering::Acquire) as usize
    }

    /// A writer that has read the old limit may still finish one record within that.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit as u32, Ordering::Release);
    }

    #[inline]
    pub fn is_corked(&self) -> bool {
        self.corked.load(Ordering::Relaxed) != 0
    }

    /// Promises that a poll will send what is written from now on, so the writer need not call.
    pub fn cork(&self) {
        self.corked.store(1, Ordering::Relaxed);
    }

    /// Returns whether it was corked. If so, any thread but the writer's owes a second look.
    pub fn uncork(&self) -> bool {
        self.corked.swap(0, Ordering::SeqCst) != 0
    }
}
