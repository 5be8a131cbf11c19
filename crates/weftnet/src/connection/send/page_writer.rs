//! What `ts/send/page-writer.ts` does, for Rust: packs small messages into the open page without the engine's lock.
//!
//! Any thread may write, so the page has a lock of its own. The engine takes that after its own, to take records
//! or change pages, and so waits only for the writer of a connection that it is serving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::PageCursor;
use crate::memory::{SpanMut, VolatileSlice, VolatileSliceMut};
use crate::protocol::MAX_TAG;
use crate::protocol::record::Record;

/// A message that follows another by this much is on its own, not part of a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// Once this many have been packed in a row, the gaps between them are no longer timed.
const MESSAGES_THAT_MAKE_A_BURST: usize = 4;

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
    /// When records were last sent at once, and how many have been packed since.
    sent_at: Option<Instant>,
    packed_since: usize,
}

impl SharedPage {
    pub fn note_sent(&mut self, now: Instant) {
        (self.sent_at, self.packed_since) = (Some(now), 0);
    }
}

pub struct PageWriter {
    cursor: Arc<PageCursor>,
    page: Arc<Mutex<SharedPage>>,
    /// The peer may refuse a longer message, or want to place it.
    longest: usize,
}

impl PageWriter {
    pub(super) fn new(cursor: Arc<PageCursor>, page: Arc<Mutex<SharedPage>>, longest: usize) -> Self {
        Self { cursor, page, longest }
    }

    /// `is_next` says that no full send is under way on the connection. It is asked under the page's lock, so a full send
    /// that has taken that lock once has the page to itself.
    #[inline]
    pub fn pack(&self, data: &[u8], tag: u64, is_next: impl Fn() -> bool, now: impl Fn() -> Instant) -> Packed {
        let mut page = self.page.lock();
        let is_written = if is_next() { self.write(&mut page, data, tag) } else { false };
        if !is_written {
            return Packed::No;
        }
        let is_timed = page.packed_since <= MESSAGES_THAT_MAKE_A_BURST && self.cursor.is_corked();
        if is_timed && page.sent_at.is_none_or(|sent_at| now() - sent_at > BURST_GAP) {
            self.cursor.uncork();
        }
        if self.cursor.is_corked() { Packed::Corked } else { Packed::Uncorked }
    }

    /// Packs as many as can leave with what is corked already, and returns how many.
    pub fn pack_corked(&self, messages: &[&[u8]], tag: u64, is_next: impl Fn() -> bool) -> usize {
        let mut page = self.page.lock();
        if !is_next() || !self.cursor.is_corked() {
            return 0;
        }
        for (count, data) in messages.iter().enumerate() {
            let is_written = self.write(&mut page, data, tag);
            if !is_written {
                return count;
            }
        }
        messages.len()
    }

    #[inline]
    fn write(&self, page: &mut SharedPage, data: &[u8], tag: u64) -> bool {
        let (record, (position, limit)) = (Record { len: data.len(), tag }, self.cursor.room());
        let is_allowed = data.len() <= self.longest && tag <= MAX_TAG && position + record.size() <= limit;
        let Some(rest) = page.rest.as_mut().filter(|_| is_allowed) else { return false };
        let at = position.wrapping_sub(rest.offset());
        write_record(rest.as_volatile_mut().skip(at), record, &[data.into()]);
        self.cursor.publish(position + record.size());
        page.packed_since = page.packed_since.saturating_add(1);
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
