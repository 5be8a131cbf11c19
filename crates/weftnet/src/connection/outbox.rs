//! Where a connection's messages are packed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::memory::{Pool, PoolSize, Quota, Span, SpanMut, VolatileSlice};
use crate::protocol::record::{Record, Tally};
use crate::{Error, ErrorKind, Result};

/// Lets JavaScript pack records into the open page without calling in. `ts/lane.ts` is the other half.
///
/// The lane's owner writes a record at `cursor` if it ends by `limit`, moves `cursor`, and calls in only if `armed` is
/// clear. Any thread may send what lies before `cursor`, raise `limit` or clear `armed`. Only the owner's calls may
/// change pages.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Lane {
    cursor: AtomicU32,
    limit: AtomicU32,
    armed: AtomicU32,
}

/// A connection's use of a send pool.
pub struct SendBuffers {
    pub pool: Arc<Pool>,
    pub is_shared: bool,
    share: Quota,
    /// One buffer of its own, for when other connections have the whole shared pool and do not give it back. It is not
    /// in the lane's memory, so it cannot be the open page.
    reserve: Option<Arc<Pool>>,
}

impl SendBuffers {
    pub fn new(pool: Arc<Pool>, is_shared: bool) -> Self {
        Self { pool, is_shared, share: Quota::default(), reserve: None }
    }

    /// How many more it may hold.
    pub fn allowance(&self) -> usize {
        self.pool.quota_limit(self.is_shared).saturating_sub(self.share.held())
    }

    pub fn available(&self) -> usize {
        self.allowance().min(self.pool.available())
    }

    pub fn take(&self) -> Option<SpanMut> {
        (self.allowance() > 0).then(|| self.pool.take_for(&self.share))?
    }

    /// Whether it has no buffer of the pool, and can expect none.
    pub fn is_shut_out(&self) -> bool {
        self.is_shared && self.share.held() == 0 && self.pool.is_stuck()
    }

    /// Whether [`Self::take`] or [`Self::take_reserve`] would give a buffer.
    pub fn has_buffer(&self) -> bool {
        self.available() > 0 || self.is_shut_out()
    }

    /// A shared pool is as large as its user chose, however many connections it has, so it is left alone.
    pub fn trim(&mut self) {
        self.reserve = None;
        if !self.is_shared {
            self.pool.trim();
        }
    }

    pub fn take_reserve(&mut self) -> Option<SpanMut> {
        if !self.is_shut_out() {
            return None;
        }
        if self.reserve.is_none() {
            self.reserve = Pool::new(PoolSize { count: 1, ..self.pool.size() }).ok();
        }
        self.reserve.as_ref()?.take_for(&self.share)
    }
}

/// The open page.
#[derive(Default)]
pub struct Outbox {
    pub lane: Arc<Lane>,
    /// From the first byte that has not been collected to the end of the page.
    rest: Option<SpanMut>,
}

/// A page stays open between bursts until this much of it is used. Sparse traffic so touches little memory.
const KEPT_UNTIL_USED: usize = 4096;

impl Outbox {
    pub fn is_open(&self) -> bool {
        self.rest.is_some()
    }

    /// Owner only, with everything collected.
    pub fn set_page(&mut self, page: Option<SpanMut>) {
        self.rest = page;
        self.lane.limit.store(0, Ordering::Relaxed);
        self.lane.cursor.store(self.start() as u32, Ordering::Relaxed);
    }

    /// From any thread, for good.
    pub fn shut(&self) {
        self.lane.limit.store(0, Ordering::SeqCst);
        self.disarm();
    }

    #[inline]
    fn start(&self) -> usize {
        self.rest.as_ref().map_or(0, SpanMut::offset)
    }

    /// The bytes of the page that have not been collected, written or not.
    pub fn space(&self) -> usize {
        self.rest.as_ref().map_or(0, SpanMut::len)
    }

    pub fn is_worn(&self, buffers: &SendBuffers) -> bool {
        self.space() + KEPT_UNTIL_USED < buffers.pool.size().size
    }

    /// Lets records be written up to this many bytes past the last that was collected.
    pub fn allow(&self, bytes: usize) {
        self.lane.limit.store((self.start() + bytes.min(self.space())) as u32, Ordering::Release);
    }

    #[inline]
    pub fn is_armed(&self) -> bool {
        self.lane.armed.load(Ordering::Relaxed) != 0
    }

    pub fn arm(&self) {
        self.lane.armed.store(1, Ordering::Relaxed);
    }

    /// Returns whether it was armed.
    pub fn disarm(&self) -> bool {
        self.lane.armed.swap(0, Ordering::SeqCst) != 0
    }

    /// Owner only. Returns false if the record would pass the limit.
    #[inline]
    pub fn write(&mut self, record: Record, parts: &[VolatileSlice<'_>]) -> bool {
        self.write_each([(record, parts)]) == 1
    }

    /// Owner only. Writes records until one would pass the limit, and returns how many.
    #[inline]
    pub fn write_each<'a, Parts: AsRef<[VolatileSlice<'a>]>>(
        &mut self,
        records: impl IntoIterator<Item = (Record, Parts)>,
    ) -> usize {
        let Some(rest) = self.rest.as_mut() else { return 0 };
        let (start, mut page) = (rest.offset(), rest.as_volatile_mut());
        let mut put = |at: usize, bytes: VolatileSlice<'_>| page.write_at(at.wrapping_sub(start), bytes);
        let [mut cursor, limit] =
            [&self.lane.cursor, &self.lane.limit].map(|word| word.load(Ordering::Relaxed) as usize);
        let mut count = 0;
        for (record, parts) in records {
            let (end, header) = (cursor + record.size(), record.header());
            if end > limit {
                break;
            }
            if !record.len.is_multiple_of(8) {
                // Padding must not carry what the page held before.
                put(end - 8, [0; 8][..].into());
            }
            put(cursor, header[..8].into());
            if record.header_size() > 8 {
                put(cursor + 8, header[8..].into());
            }
            parts.as_ref().iter().fold(cursor + record.header_size(), |at, part| {
                put(at, *part);
                at + part.len()
            });
            (cursor, count) = (end, count + 1);
        }
        self.lane.cursor.store(cursor as u32, Ordering::Release);
        count
    }

    pub fn has_packed(&self) -> bool {
        self.is_open() && self.lane.cursor.load(Ordering::Acquire) as usize != self.start()
    }

    /// Takes the records that have been written since the last call.
    pub fn collect(&mut self) -> Result<Option<(Span, Tally)>> {
        let cursor = self.lane.cursor.load(Ordering::Acquire) as usize;
        let Some(rest) = self.rest.as_mut().filter(|rest| cursor != rest.offset()) else { return Ok(None) };
        let (start, bytes) = (rest.offset(), rest.as_volatile());
        let word = |offset| bytes.read_at(offset);
        let len = cursor.checked_sub(start).filter(|len| *len <= rest.len());
        let tally = len.and_then(|len| Tally::of(len, |offset| Record::read(|at| word(offset + at))));
        let tally =
            tally.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "a send buffer was overwritten while in use"))?;
        Ok(Some((rest.split_to(cursor - start).freeze(), tally)))
    }

    /// Owner only, with everything collected. Copies in as much as fits, outside any record.
    pub fn copy_in(&mut self, bytes: VolatileSlice<'_>) -> Option<Span> {
        let mut rest = self.rest.take()?;
        let copied = rest.split_to(bytes.len().next_multiple_of(8)).into_copy_of(bytes);
        self.set_page(Some(rest).filter(|rest| !rest.is_empty()));
        Some(copied)
    }
}

impl Drop for Outbox {
    /// JavaScript may keep the lane for longer, and must not pack what nothing will send.
    fn drop(&mut self) {
        self.shut();
    }
}
