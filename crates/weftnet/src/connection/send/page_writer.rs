//! What `ts/send/page-writer.ts` does, for Rust: packs small messages into the open page without the connection's lock.
//!
//! Any thread may write, so the page has a lock of its own. The connection takes that lock after its own, to take records or
//! change pages. A *sole writer* does without the lock, as JavaScript does, and in return only its own calls change the page.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, compiler_fence};

use super::PageCursor;
use crate::memory::{Target, VolatileSlice, VolatileSliceMut};
use crate::platform::{BriefGuard, BriefLock};
use crate::progress::BurstNumber;
use crate::protocol::MAX_TAG;
use crate::protocol::record::Record;

/// Once this many have been packed in a row, the gaps between them are no longer timed.
const MESSAGES_THAT_MAKE_A_BURST: usize = 4;
/// The processor cannot follow a writer that goes round many pages, and unlocking a page waits for every line that it has
/// missed. So the writer fetches the lines that lie this far ahead.
const PREFETCH_DISTANCE: usize = 192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packed {
    /// It needs a full send.
    No,
    /// It waits for `send_packed`.
    Uncorked,
    /// It leaves at the next poll.
    Corked,
}

/// A race on its counts can only change whether a message leaves at once or at the next poll.
#[derive(Default)]
pub struct SharedPage {
    pub(super) cursor: Arc<PageCursor>,
    /// From the first byte that has not been taken for sending to the end of the page.
    pub(super) rest: BriefLock<Option<Target>>,
    /// The burst in which records were last sent, and how many have been packed since.
    burst: AtomicU64,
    packed_since: AtomicUsize,
}

impl SharedPage {
    /// Returns whether the messages packed since the page last sent are still too few to make a burst. After that, none are counted.
    #[inline]
    pub fn note_packed(&self, count: usize) -> bool {
        let packed = self.packed_since.load(Relaxed);
        let is_counted = packed < MESSAGES_THAT_MAKE_A_BURST;
        if is_counted {
            self.packed_since.store(packed + count, Relaxed);
        }
        is_counted
    }

    /// Returns whether the page had sent in this burst already, and a [`PageWriter`] has packed since.
    #[inline]
    pub fn note_sent(&self, burst: BurstNumber) -> bool {
        let has_come_back = self.burst.load(Relaxed) == burst && self.packed_since.load(Relaxed) > 0;
        self.burst.store(burst, Relaxed);
        self.packed_since.store(0, Relaxed);
        has_come_back
    }

    /// For a poll. Returns whether a [`PageWriter`] has packed anything since the page last sent.
    pub fn note_flushed(&self, burst: BurstNumber) -> bool {
        let has_packed = self.packed_since.load(Relaxed) > 0;
        if has_packed {
            self.note_sent(burst);
        }
        has_packed
    }
}

pub struct PageWriter {
    page: Arc<SharedPage>,
    cursor: Arc<PageCursor>,
    /// The peer may refuse a longer message, or want to place it.
    longest: usize,
}

impl PageWriter {
    pub(super) fn new(page: Arc<SharedPage>, longest: usize) -> Self {
        Self { cursor: page.cursor.clone(), page, longest }
    }

    #[inline]
    pub fn is_corked(&self) -> bool {
        self.cursor.is_corked()
    }

    #[inline]
    pub fn accepts(&self, len: usize, tag: u64) -> bool {
        len <= self.longest && tag <= MAX_TAG
    }

    /// The open page, if there is one. No other thread can pack or change pages while this is held.
    #[inline]
    pub fn lock(&self) -> BriefGuard<'_, Option<Target>> {
        self.page.rest.lock()
    }

    /// `page` is what [`Self::lock`] holds, or a sole writer's clone of that. `is_next` says that no full send is under way on the
    /// connection. `join_burst` gives the burst that a send belongs to now.
    #[inline]
    pub fn pack(
        &self,
        page: Option<&Target>,
        (data, tag): (&[u8], u64),
        is_next: bool,
        join_burst: impl FnOnce() -> BurstNumber,
    ) -> Packed {
        let (shared, cursor) = (&*self.page, &*self.cursor);
        let is_written = is_next && page.is_some_and(|page| self.write(page, data, tag));
        // The cork must be read after the record has been published. See `PageCursor`.
        compiler_fence(SeqCst);
        // A poll may have given the page back and left the cork. The message that opens the next page counts like any other.
        if !is_written && page.is_some() {
            return Packed::No;
        }
        let is_timed = shared.note_packed(1) && cursor.is_corked();
        if is_timed && join_burst() != shared.burst.load(Relaxed) {
            cursor.uncork();
        }
        match (is_written, cursor.is_corked()) {
            (false, _) => Packed::No,
            (true, true) => Packed::Corked,
            (true, false) => Packed::Uncorked,
        }
    }

    /// Packs as many as can leave with what is corked already, and returns how many. `is_next` is as for [`Self::pack`].
    pub fn pack_corked(&self, messages: &[&[u8]], tag: u64, is_next: impl Fn() -> bool) -> usize {
        let page = self.lock();
        let Some(page) = page.as_ref().filter(|_| is_next() && self.cursor.is_corked()) else { return 0 };
        let count = messages.iter().take_while(|data| self.write(page, data, tag)).count();
        self.page.note_packed(count);
        count
    }

    #[inline(always)]
    fn write(&self, page: &Target, data: &[u8], tag: u64) -> bool {
        let (record, cursor) = (Record { len: data.len(), tag }, &*self.cursor);
        let (position, limit) = cursor.room();
        if !self.accepts(data.len(), tag) || position + record.size() > limit {
            return false;
        }
        let room = page.as_volatile_mut().skip(position.wrapping_sub(page.offset()));
        room.prefetch(record.size() + PREFETCH_DISTANCE);
        write_record(room, record, &[data.into()]);
        cursor.publish(position + record.size());
        true
    }
}

#[inline(always)]
pub fn write_record(mut room: VolatileSliceMut<'_>, record: Record, parts: &[VolatileSlice<'_>]) {
    if !record.len.is_multiple_of(8) {
        // Padding must not carry what the page held before.
        room.write_at(record.size() - 8, [0; 8][..].into());
    }
    let header = record.header();
    room.write_at(0, header[..8].into());
    if record.header_size() > 8 {
        room.write_at(8, header[8..].into());
    }
    let mut at = record.header_size();
    for part in parts {
        room.write_at(at, *part);
        at += part.len();
    }
}
