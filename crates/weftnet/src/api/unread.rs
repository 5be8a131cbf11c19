//! The messages that have been taken from the connection, and not yet read.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};

use super::skipped::Skipped;
use super::{Batch, Message};
use crate::memory::Target;
use crate::protocol::Delivery;
use crate::protocol::record::{Record, RecordTotals};

/// Records are made into messages this many at a time. The processor is slow to read back one that it has just built.
const CUT_AHEAD: usize = 64;
/// A reader that takes longer than this over one cut is slow, and could take minutes over a whole delivery.
const SLOW_CUT: Duration = Duration::from_millis(4);
/// Most of a delivery's window is given back at once. One byte in so many is held until its record is cut, so that a slow
/// reader has window to give back message by message. That is how its peer knows that it moves.
const HELD_ONE_IN: usize = 8;

/// What is left of the last delivery: records, or one whole message.
#[derive(Default)]
struct Rest {
    records: Bytes,
    offset: usize,
    /// The first records from `offset` on.
    cut: VecDeque<Message>,
    whole: Option<Message>,
    /// How many records the next cut takes, and when the last was made.
    cut_len: usize,
    /// How many more can be lent before the reader's pace is looked at again.
    lendable: usize,
    cut_at: Option<Instant>,
    /// How much of the window the records keep for now. It is never more than those that are yet to be cut take.
    held: usize,
}

impl Rest {
    fn next_len(&self) -> Option<usize> {
        Record::at(&self.records, self.offset)
            .map(|record| record.len)
            .or(self.whole.as_ref().map(|message| message.data.len()))
    }

    #[inline]
    fn next_record(&mut self) -> Option<Message> {
        if self.cut.is_empty() {
            let next = Record::at(&self.records, self.offset)?;
            if self.offset + next.size() == self.records.len() {
                return Some(self.take_last(next));
            }
            self.cut_more();
        }
        self.next_cut()
    }

    #[inline(always)]
    fn next_cut(&mut self) -> Option<Message> {
        let Message { data, tag } = self.cut.front()?;
        self.offset += Record { len: data.len(), tag: *tag }.size();
        self.cut.pop_front()
    }

    /// The last record takes over the delivery's reference, so that nothing here keeps its memory from being reused.
    #[inline]
    fn take_last(&mut self, record: Record) -> Message {
        let mut data = std::mem::take(&mut self.records);
        data.advance(std::mem::take(&mut self.offset) + record.header_size());
        data.truncate(record.len);
        self.held = 0;
        Message { data, tag: record.tag }
    }

    /// Passes over the next record, and returns where its bytes lie in `records`.
    #[inline]
    fn lend_record(&mut self) -> Option<(Range<usize>, u64)> {
        let record = Record::at(&self.records, self.offset)?;
        let start = self.offset + record.header_size();
        self.offset += record.size();
        if self.cut.pop_front().is_none() {
            self.lendable = self.lendable.saturating_sub(1);
            if self.lendable == 0 || self.held > self.records.len() - self.offset {
                self.follow_pace(self.offset);
                self.lendable = self.cut_len;
            }
        }
        Some((start..start + record.len, record.tag))
    }

    fn start(&mut self, records: Bytes) {
        self.held = records.len() / HELD_ONE_IN;
        (self.records, self.offset, self.cut_len, self.cut_at) = (records, 0, 1, None);
        self.lendable = 0;
    }

    fn cut_more(&mut self) {
        let mut offset = self.offset;
        for _ in 0..self.cut_len {
            let next = Record::at(&self.records, offset);
            let Some(record) = next.filter(|record| offset + record.size() < self.records.len()) else { break };
            let start = offset + record.header_size();
            self.cut.push_back(Message { data: self.records.slice(start..start + record.len), tag: record.tag });
            offset += record.size();
        }
        self.follow_pace(offset);
    }

    /// Call this when the records before `offset` have been cut or lent.
    fn follow_pace(&mut self, offset: usize) {
        let (uncut, mut is_slow) = (self.records.len() - offset, false);
        if uncut > 0 {
            let now = Instant::now();
            is_slow = self.cut_at.replace(now).is_some_and(|at| now - at > SLOW_CUT);
            self.cut_len = if is_slow { 1 } else { CUT_AHEAD.min(2 * self.cut_len) };
        }
        if is_slow || self.held > uncut {
            self.held = self.held.min(uncut / HELD_ONE_IN);
        }
    }

    /// With how many messages it has.
    fn take_all(&mut self) -> Option<(Batch, u64)> {
        self.cut.clear();
        self.held = 0;
        let records = std::mem::take(&mut self.records).slice(std::mem::take(&mut self.offset)..);
        let totals = RecordTotals::of(records.len(), |offset| Record::at(&records, offset))?;
        let count = totals.messages + u64::from(self.whole.is_some());
        (count > 0).then(|| (Batch { records, whole: self.whole.take() }, count))
    }
}

#[derive(Default)]
pub struct Unread {
    /// They are older than the rest.
    skipped: Skipped,
    rest: Rest,
    pub messages_read: u64,
    pub deliveries_taken: u64,
    /// A `ReceiveHalf` exists, so no other handle may read.
    pub has_receive_half: bool,
    /// What has been taken and is still charged to the window.
    withheld: u64,
    /// The memory of the pending `recv_into` calls, by the index of the message that each expects.
    pub targets: BTreeMap<u64, Target>,
}

impl Unread {
    pub fn bytes(&self) -> u64 {
        let Rest { records, offset, whole, .. } = &self.rest;
        let rest = Batch { records: records.slice(offset..), whole: whole.clone() };
        let skipped = self.skipped.iter().map(|message| message.data.len());
        rest.iter().map(|(data, _)| data.len()).chain(skipped).sum::<usize>() as u64
    }

    pub fn has_skipped(&self) -> bool {
        !self.skipped.is_empty()
    }

    pub fn next_len(&self) -> Option<usize> {
        self.skipped.iter().next().map(|message| message.data.len()).or_else(|| self.rest.next_len())
    }

    /// The next message, if it has been cut already. Reading such a message frees no window.
    #[inline(always)]
    pub fn next_cut(&mut self) -> Option<Message> {
        if self.rest.cut.is_empty() || !self.skipped.is_empty() {
            return None;
        }
        self.messages_read += 1;
        self.rest.next_cut()
    }

    /// The next message, if it is a small one that no tagged read has skipped.
    #[inline]
    pub fn next_record(&mut self) -> Option<Message> {
        if !self.skipped.is_empty() {
            return None;
        }
        let message = self.rest.next_record()?;
        self.messages_read += 1;
        Some(message)
    }

    #[inline]
    pub fn next(&mut self) -> Option<Message> {
        let message = self.skipped.pop().or_else(|| self.rest.next_record()).or_else(|| self.rest.whole.take())?;
        self.messages_read += 1;
        Some(message)
    }

    /// Passes over the next message, if it is a record, and returns where its bytes lie in [`Self::records`].
    #[inline]
    pub fn lend_record(&mut self) -> Option<(Range<usize>, u64)> {
        let lent = if self.skipped.is_empty() { self.rest.lend_record()? } else { return None };
        self.messages_read += 1;
        Some(lent)
    }

    #[inline]
    pub fn records(&self) -> &[u8] {
        &self.rest.records
    }

    /// For a reader that has borrowed every record. Their memory can then be reused.
    pub fn drop_records(&mut self) {
        self.rest.start(Bytes::new());
    }

    /// Exchanges the messages of the two, with the window that those messages keep.
    pub fn swap_messages(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.skipped, &mut other.skipped);
        std::mem::swap(&mut self.rest, &mut other.rest);
        std::mem::swap(&mut self.withheld, &mut other.withheld);
    }

    /// Has the next [`Self::take_freed_window`] give what `other` could give now.
    pub fn take_over_freed_window(&mut self, other: &mut Self, window: usize) {
        self.withheld += other.take_freed_window(window);
    }

    pub fn next_batch(&mut self) -> Option<Batch> {
        if self.has_skipped() {
            return Some(Batch { records: Bytes::new(), whole: self.next() });
        }
        let (batch, count) = self.rest.take_all()?;
        self.messages_read += count;
        Some(batch)
    }

    pub fn next_tagged(&mut self, tag: u64) -> Option<Message> {
        let message = self.skipped.pop_tagged(tag).or_else(|| self.skip_to(tag))?;
        self.messages_read += 1;
        Some(message)
    }

    fn skip_to(&mut self, tag: u64) -> Option<Message> {
        while let Some(record) = self.rest.next_record() {
            if record.tag == tag {
                return Some(record);
            }
            // Uncopied, it would keep its whole page alive.
            self.skipped.push(Message { data: Bytes::copy_from_slice(&record.data), ..record });
        }
        let whole = self.rest.whole.take()?;
        if whole.tag == tag {
            return Some(whole);
        }
        self.skipped.push(whole);
        None
    }

    /// For when the last delivery is used up. A message that was placed at `own_index` counts as read, and its length and
    /// tag are returned.
    #[inline]
    pub fn keep(&mut self, delivery: Delivery, own_index: Option<u64>) -> Option<(usize, u64)> {
        self.deliveries_taken += 1;
        self.withheld += delivery.charge();
        self.rest.start(Bytes::new());
        match delivery {
            Delivery::Records(block) => self.rest.start(block.into_bytes()),
            Delivery::Message { tag, data, .. } => self.rest.whole = Some(Message { data: data.into_bytes(), tag }),
            Delivery::Placed { index, tag, len } => {
                let target = self.targets.remove(&index)?;
                if own_index == Some(index) {
                    self.messages_read += 1;
                    return Some((len, tag));
                }
                // Another reader has come between, or a call ahead of the target's was cancelled.
                self.rest.whole = Some(Message { data: target.as_volatile().take(len).to_vec().into(), tag });
            }
        }
        None
    }

    /// How much window is to be given back now. A few skipped messages keep none, as a message that is larger than the
    /// window can come only when all of that is free.
    #[inline]
    pub fn take_freed_window(&mut self, window: usize) -> u64 {
        let kept = self.skipped.charge().saturating_sub(window as u64 / 2) + self.rest.held as u64;
        let freed = self.withheld.saturating_sub(kept);
        self.withheld -= freed;
        freed
    }
}
