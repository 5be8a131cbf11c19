//! The ranges of one transfer: checked, merged, and taken off in order.

use std::collections::VecDeque;

use crate::{Error, ErrorKind, Result};

/// The most ranges in one batch.
pub const MAX_RANGES: usize = 1 << 20;

/// One range of a batched read or write: where its bytes lie at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferRange {
    /// Where it starts in the peer's exposed memory.
    pub remote_offset: u64,
    /// Where it starts in the local target or source.
    pub local_offset: usize,
    /// How many bytes it has.
    pub len: usize,
}

impl TransferRange {
    /// Whether `next` begins where this range ends, at both ends of the connection.
    fn is_continued_by(&self, next: &Self) -> bool {
        self.remote_offset + self.len as u64 == next.remote_offset && self.local_offset + self.len == next.local_offset
    }
}

/// The ranges that a transfer has yet to cut into chunks. None of them is empty.
#[derive(Debug, Default)]
pub struct Ranges {
    uncut: VecDeque<TransferRange>,
    /// The number and the bytes of all ranges, cut or not.
    count: usize,
    bytes: usize,
    /// The range that reaches furthest into the peer's memory.
    furthest: Option<TransferRange>,
}

impl Ranges {
    /// All of some local memory. The exposure's size is checked later, as the peer states it.
    pub fn whole(remote_offset: u64, len: usize) -> Self {
        let range = TransferRange { remote_offset, local_offset: 0, len };
        Self { uncut: (len > 0).then_some(range).into_iter().collect(), count: 1, bytes: len, furthest: Some(range) }
    }

    /// Checks every range against the sizes of the two memories, and merges each with the next where that continues it.
    pub fn batch(ranges: impl IntoIterator<Item = TransferRange>, remote_size: u64, local_size: usize) -> Result<Self> {
        let (ranges, mut all, mut remote_end) = (ranges.into_iter(), Self::default(), 0);
        all.uncut.reserve(ranges.size_hint().0.min(MAX_RANGES));
        for (index, range) in ranges.enumerate() {
            if index == MAX_RANGES {
                return Err(Error::new(ErrorKind::OutOfRange, format!("a batch has at most {MAX_RANGES} ranges")));
            }
            let len = range.len as u64;
            check_range(index, range.local_offset as u64, len, local_size as u64, "of local memory")?;
            check_range(index, range.remote_offset, len, remote_size, "that the peer has exposed")?;
            if range.remote_offset + len > remote_end {
                (remote_end, all.furthest) = (range.remote_offset + len, Some(range));
            }
            all.bytes = all.bytes.saturating_add(range.len);
            match all.uncut.back_mut() {
                Some(last) if last.is_continued_by(&range) => last.len += range.len,
                _ if range.len > 0 => all.uncut.push_back(range),
                _ => {}
            }
        }
        // The connection's limit counts the ranges that are left after merging.
        all.uncut.shrink_to_fit();
        Ok(Self { count: all.uncut.len(), ..all })
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn furthest(&self) -> Option<TransferRange> {
        self.furthest
    }

    pub(super) fn first(&self) -> Option<TransferRange> {
        self.uncut.front().copied()
    }

    /// Takes off up to `most` bytes of the first range.
    pub(super) fn take_front(&mut self, most: usize) -> Option<TransferRange> {
        let rest = self.uncut.front_mut().filter(|_| most > 0)?;
        if rest.len <= most {
            return self.uncut.pop_front();
        }
        let front = TransferRange { len: most, ..*rest };
        *rest = TransferRange {
            remote_offset: rest.remote_offset + most as u64,
            local_offset: rest.local_offset + most,
            len: rest.len - most,
        };
        Some(front)
    }
}

#[inline]
fn check_range(index: usize, offset: u64, len: u64, size: u64, memory: &str) -> Result<()> {
    if offset.checked_add(len).is_some_and(|end| end <= size) {
        return Ok(());
    }
    let cause = format!("range {index} has {len} bytes at offset {offset}, which is outside the {size} bytes {memory}");
    Err(Error::new(ErrorKind::OutOfRange, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(list: &[(u64, usize, usize)]) -> impl Iterator<Item = TransferRange> {
        list.iter().map(|&(remote_offset, local_offset, len)| TransferRange { remote_offset, local_offset, len })
    }

    #[test]
    fn ranges_are_merged_only_where_both_ends_continue() {
        let list = [(0, 8, 4), (50, 0, 0), (4, 12, 4), (8, 0, 4), (20, 4, 4)];
        let batch = Ranges::batch(ranges(&list), 50, 16).unwrap();
        assert!(batch.uncut.iter().copied().eq(ranges(&[(0, 8, 8), (8, 0, 4), (20, 4, 4)])));
        assert_eq!(batch.bytes(), 16);
    }

    #[test]
    fn a_range_outside_either_memory_is_named_by_its_index() {
        for bad in [(47, 0, 4), (0, 13, 4), (51, 0, 0), (u64::MAX, 0, 2), (0, usize::MAX, 2), (1, 1, usize::MAX)] {
            let error = Ranges::batch(ranges(&[(46, 12, 4), bad]), 50, 16).unwrap_err();
            assert!(error.kind() == ErrorKind::OutOfRange && error.to_string().contains("range 1 "), "{error}");
        }
    }

    #[test]
    fn an_endless_batch_is_refused() {
        let endless = std::iter::repeat(TransferRange { remote_offset: 0, local_offset: 0, len: 1 });
        assert_eq!(Ranges::batch(endless.clone().take(MAX_RANGES), 1, 1).unwrap().count(), MAX_RANGES);
        assert_eq!(Ranges::batch(endless, 1, 1).unwrap_err().kind(), ErrorKind::OutOfRange);
    }
}
