//! The send buffer that small messages are being packed into.

use std::sync::Arc;

use super::PageCursor;
use crate::memory::{Span, SpanMut, VolatileSlice};
use crate::protocol::record::{Record, RecordTotals};
use crate::{Error, ErrorKind, Result};

/// A page stays open between bursts until this much of it is used. Sparse traffic so touches little memory.
const KEPT_UNTIL_USED: usize = 4096;

#[derive(Default)]
pub struct OpenPage {
    cursor: Arc<PageCursor>,
    /// From the first byte that has not been taken for sending to the end of the page.
    rest: Option<SpanMut>,
}

impl OpenPage {
    pub fn cursor(&self) -> &Arc<PageCursor> {
        &self.cursor
    }

    pub fn is_open(&self) -> bool {
        self.rest.is_some()
    }

    /// For the writer, with every record taken.
    pub fn replace(&mut self, page: Option<SpanMut>) {
        self.rest = page;
        self.cursor.restart_at(self.start());
    }

    /// Lets no more be written. Any thread may do this.
    pub fn block_writes(&self) {
        self.cursor.set_limit(0);
        self.cursor.uncork();
    }

    #[inline]
    fn start(&self) -> usize {
        self.rest.as_ref().map_or(0, SpanMut::offset)
    }

    /// The bytes of the page that have not been taken, written or not.
    pub fn space(&self) -> usize {
        self.rest.as_ref().map_or(0, SpanMut::len)
    }

    /// Whether so little of it is used that it can wait for the next burst.
    pub fn is_worth_keeping(&self, buffer_size: usize) -> bool {
        self.space() + KEPT_UNTIL_USED >= buffer_size
    }

    /// Lets records be written up to this many bytes past the last that was taken.
    pub fn allow(&self, bytes: usize) {
        self.cursor.set_limit(self.start() + bytes.min(self.space()));
    }

    #[inline]
    pub fn is_corked(&self) -> bool {
        self.cursor.is_corked()
    }

    pub fn has_room_for(&self, record: Record) -> bool {
        let (position, limit) = self.cursor.room();
        self.is_open() && position + record.size() <= limit
    }

    /// For the writer, which has made sure of the room.
    pub fn write(&mut self, record: Record, parts: &[VolatileSlice<'_>]) {
        self.write_each([(record, parts)]);
    }

    /// For the writer. Writes records until one would pass the limit, and returns how many.
    #[inline]
    pub fn write_each<'a, Parts: AsRef<[VolatileSlice<'a>]>>(
        &mut self,
        records: impl IntoIterator<Item = (Record, Parts)>,
    ) -> usize {
        let Some(rest) = &mut self.rest else { return 0 };
        let (start, mut page) = (rest.offset(), rest.as_volatile_mut());
        let (mut position, limit) = self.cursor.room();
        let mut count = 0;
        for (record, parts) in records {
            if position + record.size() > limit {
                break;
            }
            let (mut at, header) = (position.wrapping_sub(start), record.header());
            if !record.len.is_multiple_of(8) {
                // Padding must not carry what the page held before.
                page.write_at(at.wrapping_add(record.size() - 8), [0; 8][..].into());
            }
            page.write_at(at, header[..8].into());
            if record.header_size() > 8 {
                page.write_at(at.wrapping_add(8), header[8..].into());
            }
            at = at.wrapping_add(record.header_size());
            for part in parts.as_ref() {
                page.write_at(at, *part);
                at = at.wrapping_add(part.len());
            }
            position += record.size();
            count += 1;
        }
        self.cursor.publish(position);
        count
    }

    pub fn has_records(&self) -> bool {
        self.is_open() && self.cursor.published() != self.start()
    }

    /// Takes the records that have been written since the last call.
    pub fn take_records(&mut self) -> Result<Option<(Span, RecordTotals)>> {
        let published = self.cursor.published();
        let Some(rest) = self.rest.as_mut().filter(|rest| published != rest.offset()) else { return Ok(None) };
        let overwritten = || Error::new(ErrorKind::InvalidInput, "a send buffer was overwritten while in use");
        let len = published.checked_sub(rest.offset()).filter(|len| *len <= rest.len()).ok_or_else(overwritten)?;
        let bytes = rest.as_volatile();
        let totals =
            RecordTotals::of(len, |offset| Record::read(|at| bytes.read_at(offset + at))).ok_or_else(overwritten)?;
        Ok(Some((rest.split_to(len).freeze(), totals)))
    }

    /// For the writer, with every record taken. Copies in as much as fits, outside any record.
    pub fn copy_in(&mut self, bytes: VolatileSlice<'_>) -> Option<Span> {
        let mut rest = self.rest.take()?;
        let copy = rest.split_to(bytes.len().next_multiple_of(8)).into_copy_of(bytes);
        self.replace(Some(rest).filter(|rest| !rest.is_empty()));
        Some(copy)
    }
}

impl Drop for OpenPage {
    /// JavaScript may keep the cursor for longer, and must not pack what nothing will send.
    fn drop(&mut self) {
        self.block_writes();
    }
}
