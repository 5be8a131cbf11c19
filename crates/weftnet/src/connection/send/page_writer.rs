//! What `ts/send/page-writer.ts` does, for Rust: packs small messages into the open page without the engine's lock.
//!
//! Any thread may write, so the page has a lock of its own. The engine takes that after its own, to take records
//! or change pages, and so waits only for the writer of a connection that it is serving.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::PageCursor;
use super::bursts::{BurstNumber, Bursts};
use crate::memory::{SpanMut, VolatileSlice, VolatileSliceMut};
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

#[derive(Default)]
pub struct SharedPage {
    /// From the first byte that has not been taken for sending to the end of the page.
    pub(super) rest: Option<SpanMut>,
    /// The burst in which records were last sent, and how many have been packed since.
    burst: BurstNumber,
    packed_since: usize,
}

impl SharedPage {
    /// Whether the page has sent in this burst, and a [`PageWriter`] has packed since.
    pub fn has_packed_in(&self, burst: BurstNumber) -> bool {
        self.burst == burst && self.packed_since > 0
    }

    pub fn note_sent(&mut self, burst: BurstNumber) {
        (self.burst, self.packed_since) = (burst, 0);
    }

    /// For a poll. Returns whether a [`PageWriter`] has packed anything since the page last sent.
    pub fn note_flushed(&mut self, burst: BurstNumber) -> bool {
        let has_packed = self.packed_since > 0;
        if has_packed {
            self.note_sent(burst);
        }
        has_packed
    }
}

pub struct PageWriter {
    cursor: Arc<PageCursor>,
    page: Arc<Mutex<SharedPage>>,
    bursts: Arc<Bursts>,
    /// The peer may refuse a longer message, or want to place it.
    longest: usize,
}

impl PageWriter {
    pub(super) fn new(
        cursor: Arc<PageCursor>,
        page: Arc<Mutex<SharedPage>>,
        bursts: Arc<Bursts>,
        longest: usize,
    ) -> Self {
        Self { cursor, page, bursts, longest }
    }

    /// `is_next` says that no full send is under way on the connection. It is asked under the page's lock, so a full send
    /// that has taken that lock once has the page to itself.
    #[inline]
    pub fn pack(&self, data: &[u8], tag: u64, is_next: impl Fn() -> bool, now: impl Fn() -> Instant) -> Packed {
        let mut page = self.page.lock();
        let is_written = if is_next() { self.write(&mut page, data, tag) } else { false };
        // A poll may have given the page back and left the cork. The message that opens the next page counts like any other.
        if !is_written && page.rest.is_some() {
            return Packed::No;
        }
        page.packed_since = page.packed_since.saturating_add(1);
        let is_timed = page.packed_since <= MESSAGES_THAT_MAKE_A_BURST && self.cursor.is_corked();
        if is_timed && self.bursts.join(now()) != page.burst {
            self.cursor.uncork();
        }
        match (is_written, self.cursor.is_corked()) {
            (false, _) => Packed::No,
            (true, true) => Packed::Corked,
            (true, false) => Packed::Uncorked,
        }
    }

    /// Packs as many as can leave with what is corked already, and returns how many.
    pub fn pack_corked(&self, messages: &[&[u8]], tag: u64, is_next: impl Fn() -> bool) -> usize {
        let mut page = self.page.lock();
        if !is_next() || !self.cursor.is_corked() {
            return 0;
        }
        let count = messages.iter().take_while(|data| self.write(&mut page, data, tag)).count();
        page.packed_since = page.packed_since.saturating_add(count);
        count
    }

    #[inline]
    fn write(&self, page: &mut SharedPage, data: &[u8], tag: u64) -> bool {
        let (record, (position, limit)) = (Record { len: data.len(), tag }, self.cursor.room());
        let is_allowed = data.len() <= self.longest && tag <= MAX_TAG && position + record.size() <= limit;
        let Some(rest) = page.rest.as_mut().filter(|_| is_allowed) else { return false };
        let at = position.wrapping_sub(rest.offset());
        let room = rest.as_volatile_mut().skip(at);
        room.prefetch(record.size() + PREFETCH_DISTANCE);
        write_record(room, record, &[data.into()]);
        self.cursor.publish(position + record.size());
        true
    }
}

#[inline]
pub(super) fn write_record(mut room: VolatileSliceMut<'_>, record: Record, parts: &[VolatileSlice<'_>]) {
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
