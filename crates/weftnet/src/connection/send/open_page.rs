//! The send buffer that small messages are being packed into.

use std::ops::Range;
use std::sync::Arc;

use super::PageCursor;
use super::page_writer::{PageWriter, SharedPage};
use crate::memory::{Span, Target};
use crate::protocol::record::{Record, RecordTotals};
use crate::{Error, ErrorKind, Result};

/// A page stays open between bursts until this much of it is used. Sparse traffic so touches little memory.
const KEPT_UNTIL_USED: usize = 4096;

/// The connection's side of the page. JavaScript writes it through the cursor alone, and Rust through a [`PageWriter`].
#[derive(Default)]
pub struct OpenPage {
    shared: Arc<SharedPage>,
    /// Only that writer's own sends may change the page.
    pub has_sole_writer: bool,
    /// Where the shared page's `rest` lies, which only this side changes.
    untaken: Option<Range<usize>>,
}

impl OpenPage {
    pub fn cursor(&self) -> &Arc<PageCursor> {
        &self.shared.cursor
    }

    pub fn shared(&self) -> &SharedPage {
        &self.shared
    }

    /// It packs messages of up to `longest` bytes.
    pub fn writer(&self, longest: usize) -> PageWriter {
        PageWriter::new(self.shared.clone(), longest)
    }

    pub fn is_open(&self) -> bool {
        self.untaken.is_some()
    }

    fn change_rest<T>(&mut self, change: impl FnOnce(&mut Option<Target>, &PageCursor) -> T) -> T {
        let rest = &mut *self.shared.rest.lock();
        let result = change(rest, &self.shared.cursor);
        self.untaken = rest.as_ref().map(|rest| rest.offset()..rest.offset() + rest.len());
        result
    }

    /// For the writer, with every record taken.
    pub fn replace(&mut self, page: Option<Target>) {
        self.change_rest(|rest, cursor| {
            cursor.restart_at(page.as_ref().map_or(0, |page| page.offset()));
            *rest = page;
        });
    }

    /// Lets no more be written. Any thread may do this.
    pub fn block_writes(&self) {
        self.shared.cursor.set_limit(0);
        self.uncork();
    }

    /// Returns whether it was corked. A [`PageWriter`] that has seen the cork has finished its record by then.
    pub fn uncork(&self) -> bool {
        let _no_writer = self.shared.rest.lock();
        self.shared.cursor.uncork()
    }

    fn start(&self) -> usize {
        self.untaken.as_ref().map_or(0, |untaken| untaken.start)
    }

    /// The bytes of the page that have not been taken, written or not.
    pub fn space(&self) -> usize {
        self.untaken.as_ref().map_or(0, Range::len)
    }

    /// Whether so little of it is used that it can wait for the next burst.
    pub fn is_worth_keeping(&self, page_size: usize) -> bool {
        self.space() + KEPT_UNTIL_USED >= page_size
    }

    /// Lets records be written up to this many bytes past the last that was taken.
    pub fn allow(&self, bytes: usize) {
        self.shared.cursor.set_limit(self.start() + bytes.min(self.space()));
    }

    pub fn is_corked(&self) -> bool {
        self.shared.cursor.is_corked()
    }

    /// For the writer. Lends the part of the page that follows its records, if the limit leaves room for this one.
    pub fn lend_tail(&mut self, record: Record) -> Option<Target> {
        self.change_rest(|rest, cursor| {
            let (position, limit) = cursor.room();
            let written =
                position.checked_sub(rest.as_ref()?.offset()).filter(|_| position + record.size() <= limit)?;
            let mut tail = rest.take()?;
            *rest = Some(tail.split_to(written));
            cursor.set_limit(position);
            Some(tail)
        })
    }

    /// Takes that part back, with the record at its start. It is refused if the page has been changed meanwhile.
    pub fn take_back_tail(&mut self, tail: Target, record: Record) -> Result<(), Target> {
        self.change_rest(|rest, cursor| {
            let (Some(front), position) = (rest, tail.offset()) else { return Err(tail) };
            front.unsplit(tail)?;
            cursor.publish(position + record.size());
            Ok(())
        })
    }

    pub fn has_records(&self) -> bool {
        self.is_open() && self.shared.cursor.published() != self.start()
    }

    /// Takes the records that have been written since the last call.
    pub fn take_records(&mut self) -> Result<Option<(Span, RecordTotals)>> {
        let overwritten = || Error::new(ErrorKind::InvalidInput, "a send buffer was overwritten while in use");
        let records = self.change_rest(|rest, cursor| {
            let published = cursor.published();
            let rest = rest.as_mut().filter(|rest| published != rest.offset())?;
            let len = published.checked_sub(rest.offset()).filter(|len| *len <= rest.len());
            Some(len.map(|len| rest.split_to(len).freeze()).ok_or_else(overwritten))
        });
        let Some(records) = records.transpose()? else { return Ok(None) };
        let totals = RecordTotals::read(records.as_volatile()).ok_or_else(overwritten)?;
        Ok(Some((records, totals)))
    }

    /// For the writer, with every record taken. Gives room for up to `len` bytes, outside any record.
    pub fn take_room(&mut self, len: usize) -> Option<Target> {
        let mut rest = self.change_rest(|rest, _| rest.take())?;
        let room = rest.split_to(len.next_multiple_of(8));
        self.replace(Some(rest).filter(|rest| !rest.is_empty()));
        Some(room)
    }
}

impl Drop for OpenPage {
    /// A writer may outlive it, and must neither keep the page nor pack what nothing will send.
    fn drop(&mut self) {
        self.block_writes();
        self.replace(None);
    }
}
