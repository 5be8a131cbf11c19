//! Whole messages, packed one after another. `ts/send/page-writer.ts` writes the same layout, and
//! `ts/receive/delivery-reader.ts` reads it.

use crate::memory::VolatileSlice;

/// In the first word, says that the tag's upper half follows.
const WIDE_TAG: u32 = 1 << 31;
pub const MAX_HEADER: usize = 16;
/// What an empty message takes of the window.
pub const SMALLEST_CHARGE: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub len: usize,
    pub tag: u64,
}

impl Record {
    #[inline]
    pub fn header_size(self) -> usize {
        if self.tag >> 32 == 0 { 8 } else { 16 }
    }

    /// Header, data and padding. This is also what it takes of the window.
    #[inline]
    pub fn size(self) -> usize {
        self.header_size() + self.len.next_multiple_of(8)
    }

    #[inline]
    fn has_size_of(self, other: Self) -> bool {
        self.len == other.len && self.header_size() == other.header_size()
    }

    /// The first [`Self::header_size`] bytes count.
    #[inline]
    pub fn header(self) -> [u8; MAX_HEADER] {
        let first = self.len as u32 | if self.tag >> 32 == 0 { 0 } else { WIDE_TAG };
        (u128::from(first) | u128::from(self.tag) << 32).to_le_bytes()
    }

    /// Reads a header through `word`, which gives the 8 bytes at an offset.
    #[inline]
    pub fn read(word: impl Fn(usize) -> Option<[u8; 8]>) -> Option<Self> {
        let first = u64::from_le_bytes(word(0)?);
        let (len, low) = (first as u32, first >> 32);
        if len & WIDE_TAG == 0 {
            return Some(Self { len: len as usize, tag: low });
        }
        let high = u64::from_le_bytes(word(8)?);
        (1..=super::MAX_TAG >> 32)
            .contains(&high)
            .then_some(Self { len: (len & !WIDE_TAG) as usize, tag: high << 32 | low })
    }

    #[inline]
    pub fn at(bytes: &[u8], offset: usize) -> Option<Self> {
        Self::read(|at| bytes.get(offset + at..)?.first_chunk().copied())
    }
}

/// What a run of records holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordTotals {
    pub messages: u64,
    pub bytes: u64,
    pub shortest: usize,
    pub longest: usize,
}

impl RecordTotals {
    /// `None` unless the records fill the bytes exactly.
    #[inline]
    pub fn read(bytes: VolatileSlice<'_>) -> Option<Self> {
        Self::of(bytes.len(), |offset| Record::read(|at| bytes.read_at(offset + at)))
    }

    /// `None` unless the records fill exactly `len` bytes.
    #[inline]
    pub fn of(len: usize, record_at: impl Fn(usize) -> Option<Record>) -> Option<Self> {
        let (totals, whole_len) = Self::of_whole_records(len, record_at);
        (whole_len == len).then_some(totals)
    }

    /// For the records that end within the first `len` bytes. Returns where the last of them ends, too.
    #[inline]
    pub fn of_whole_records(len: usize, record_at: impl Fn(usize) -> Option<Record>) -> (Self, usize) {
        let (mut totals, mut offset) = (Self { shortest: usize::MAX, ..Self::default() }, 0);
        while let Some(record) = record_at(offset).filter(|record| offset + record.size() <= len) {
            let mut run = 0;
            // In a run of one length, the processor can fetch each header without waiting for the last.
            while run == 0
                || (offset + record.size() <= len && record_at(offset).is_some_and(|next| next.has_size_of(record)))
            {
                run += 1;
                offset += record.size();
            }
            totals.messages += run;
            totals.bytes += run * record.len as u64;
            totals.shortest = totals.shortest.min(record.len);
            totals.longest = totals.longest.max(record.len);
        }
        (totals, offset)
    }
}

/// What a message that is not a record takes of the window. The minimum bounds how many can wait.
pub fn fragmented_charge(len: usize) -> u64 {
    len.max(256) as u64
}

/// The rule of the window: a message must fit, unless nothing else is unread.
#[inline]
pub fn admits(window: u64, unread: u64, charge: u64) -> bool {
    unread == 0 || unread.saturating_add(charge) <= window
}
