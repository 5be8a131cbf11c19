//! Remote memory as frames, for rails that cannot reach the peer's memory: the requests and answers that wait to be sent.
//!
//! Neighbours in the queue that are of one kind share their pages, whichever transfers they belong to.

use std::collections::VecDeque;

use super::fragments::{OutgoingFrame, Parts, Payload};
use super::require;
use super::wire::{ExposureId, Frame, ListedRange, WRITE_EXTRA_OVERHEAD};
use crate::Result;
use crate::memory::Staging;
use crate::table::pop_front_if;

/// The most ranges that an end may have waiting for their answers.
pub const MAX_REQUESTED_RANGES: usize = 1 << 14;

#[derive(Debug)]
enum Queued<P> {
    Read {
        id: ExposureId,
        ranges: VecDeque<ListedRange>,
    },
    /// The bytes of `data`, taken as one run, fill the ranges in order.
    Write {
        id: ExposureId,
        ranges: VecDeque<ListedRange>,
        data: VecDeque<P>,
    },
    Data(VecDeque<P>),
    Written(u64),
}

/// Requests and answers leave in order, so an answer need not name its request.
#[derive(Debug)]
pub struct ServedQueue<P> {
    queue: VecDeque<Queued<P>>,
    /// How many of the peer's ranges wait in the queue to be read.
    unanswered_ranges: usize,
    has_cancelled_writes: bool,
}

impl<P> Default for ServedQueue<P> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), unanswered_ranges: 0, has_cancelled_writes: false }
    }
}

impl<P: Payload> ServedQueue<P> {
    pub fn request_read(&mut self, id: ExposureId, more: impl Iterator<Item = ListedRange>) {
        match self.queue.back_mut() {
            Some(Queued::Read { id: last, ranges }) if *last == id => ranges.extend(more),
            _ => self.queue.push_back(Queued::Read { id, ranges: more.collect() }),
        }
    }

    /// The parts have as many bytes in all as the ranges.
    pub fn request_write(
        &mut self,
        id: ExposureId,
        more: impl Iterator<Item = ListedRange>,
        parts: impl Iterator<Item = P>,
    ) {
        match self.queue.back_mut() {
            Some(Queued::Write { id: last, ranges, data }) if *last == id => {
                ranges.extend(more);
                data.extend(parts);
            }
            _ => self.queue.push_back(Queued::Write { id, ranges: more.collect(), data: parts.collect() }),
        }
    }

    /// `part` is the memory of one range.
    pub fn answer_read(&mut self, part: P) -> Result<()> {
        require(self.unanswered_ranges < MAX_REQUESTED_RANGES, "too many of its reads are unanswered")?;
        self.unanswered_ranges += 1;
        match self.queue.back_mut() {
            Some(Queued::Data(data)) => data.push_back(part),
            _ => self.queue.push_back(Queued::Data([part].into())),
        }
        Ok(())
    }

    /// Neighbouring answers are merged, so these need no bound beside those of reads and of this end's requests.
    pub fn answer_write(&mut self, len: usize) {
        match self.queue.back_mut() {
            Some(Queued::Written(bytes)) => *bytes += len as u64,
            _ => self.queue.push_back(Queued::Written(len as u64)),
        }
    }

    /// For when a queued write has been reported as cancelled. A later message may hand its memory to someone else.
    pub fn send_writes_first(&mut self) {
        self.has_cancelled_writes = true;
    }

    /// Whether messages must wait for this queue.
    #[inline]
    pub(super) fn must_go_first(&mut self) -> bool {
        if self.has_cancelled_writes {
            self.has_cancelled_writes = self.queue.iter().any(|queued| matches!(queued, Queued::Write { .. }));
        }
        self.has_cancelled_writes
    }

    /// The bytes of this end's writes.
    pub(super) fn write_parts(&mut self) -> impl Iterator<Item = &mut P> {
        let writes = self.queue.iter_mut().filter_map(|queued| match queued {
            Queued::Write { data, .. } => Some(data),
            _ => None,
        });
        writes.flatten()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn next_frame(&mut self, max_payload: usize, is_held_back: bool) -> Option<OutgoingFrame<P>> {
        // A link that cannot gather so many parts joins them in one staging buffer.
        let room = max_payload.min(Staging::LARGEST);
        let mut parts = Parts::new();
        let (frame, is_finished) = match self.queue.front_mut()? {
            Queued::Write { .. } | Queued::Data(_) if is_held_back => return None,
            Queued::Written(bytes) => (Frame::Written { bytes: *bytes }, true),
            Queued::Read { id, ranges } => {
                let count = ranges.len().min(room / ListedRange::SIZE);
                parts.push(P::of(ranges.drain(..count).flat_map(ListedRange::encode).collect()));
                (Frame::Read(*id), ranges.is_empty())
            }
            Queued::Write { id, ranges, data } => {
                let (list, len) = take_ranges(ranges, room - WRITE_EXTRA_OVERHEAD);
                let frame = Frame::Write { id: *id, range_count: (list.len() / ListedRange::SIZE) as u32 };
                parts.push(P::of(list));
                take_bytes(data, len, &mut parts);
                (frame, ranges.is_empty())
            }
            Queued::Data(data) => {
                let before = data.len();
                take_bytes(data, room, &mut parts);
                self.unanswered_ranges -= before - data.len();
                (Frame::Data, data.is_empty())
            }
        };
        if is_finished {
            self.queue.pop_front();
        }
        Some(OutgoingFrame { parts, ..frame.into() })
    }
}

/// Takes the first ranges, as far as their list and their bytes fit `room`. Returns the list, and the number of those bytes.
fn take_ranges(ranges: &mut VecDeque<ListedRange>, room: usize) -> (Vec<u8>, usize) {
    let (mut list, mut bytes) = (Vec::new(), 0);
    while let Some(left @ 1..) = room.checked_sub(list.len() + bytes + ListedRange::SIZE)
        && let Some(range) = ranges.front_mut()
    {
        let taken = range.take_front(left);
        pop_front_if(ranges, |rest| rest.len == 0);
        list.extend(taken.encode());
        bytes += taken.len as usize;
    }
    (list, bytes)
}

/// Moves the first `len` bytes, or all if there are fewer.
fn take_bytes<P: Payload>(from: &mut VecDeque<P>, mut len: usize, to: &mut Parts<P>) {
    while let Some(part) = pop_front_if(from, |part| part.size() <= len) {
        len -= part.size();
        to.push(part);
    }
    to.extend(from.front_mut().filter(|_| len > 0).map(|part| part.take_front(len)));
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::seeded::for_each_seed;

    fn drain(queue: &mut ServedQueue<Bytes>, max_payload: usize) -> Vec<(Frame, Vec<u8>)> {
        std::iter::from_fn(|| queue.next_frame(max_payload, false))
            .map(|page| (page.frame, page.parts.concat()))
            .collect()
    }

    #[test]
    fn a_peer_within_the_limit_is_never_cut_off_and_one_that_takes_no_answers_is() {
        let (mut queue, data) = (ServedQueue::default(), Bytes::from_static(b"x"));
        for _ in 0..2 {
            for _ in 0..MAX_REQUESTED_RANGES {
                queue.answer_write(1);
                queue.answer_read(data.clone()).unwrap();
            }
            assert!(queue.answer_read(data.clone()).unwrap_err().to_string().contains("unanswered"));
            drain(&mut queue, 64);
        }
    }

    #[test]
    fn neighbouring_requests_and_answers_share_a_page() {
        let (mut queue, range) = (ServedQueue::default(), ListedRange { offset: 5, len: 2 });
        (0..3).for_each(|_| queue.request_read([1; 16], [range].into_iter()));
        queue.request_read([2; 16], [range].into_iter());
        (0..3).for_each(|_| queue.answer_read(Bytes::from_static(b"ab")).unwrap());
        (0..3).for_each(|_| queue.answer_write(2));
        let expected = [
            (Frame::Read([1; 16]), range.encode().repeat(3)),
            (Frame::Read([2; 16]), range.encode().to_vec()),
            (Frame::Data, b"ababab".to_vec()),
            (Frame::Written { bytes: 6 }, Vec::new()),
        ];
        assert_eq!(drain(&mut queue, 1000), expected);
    }

    #[test]
    fn each_page_of_a_write_fits_and_says_where_its_own_bytes_go() {
        for_each_seed(0..200, |mut random| {
            let (mut queue, max_payload) = (ServedQueue::default(), random.pick(&[64, 72, 1000]));
            let (mut expected, mut written) = (Vec::new(), Vec::new());
            for _ in 0..20 {
                let range = ListedRange { offset: random.below(1 << 20) as u64, len: 1 + random.below(200) as u32 };
                let mut data = Bytes::from_iter((0..range.len).map(|_| random.below(256) as u8));
                expected.extend((range.offset..).zip(data.clone()));
                let parts = [data.split_to(random.below(data.len())), data];
                queue.request_write([0; 16], [range].into_iter(), parts.into_iter().filter(|part| !part.is_empty()));
            }
            for (frame, payload) in drain(&mut queue, max_payload) {
                let Frame::Write { range_count, .. } = frame else { panic!("{frame:?}") };
                assert!(payload.len() + WRITE_EXTRA_OVERHEAD <= max_payload);
                let (list, data) = payload.split_at(range_count as usize * ListedRange::SIZE);
                let ranges = ListedRange::all_in(list.into()).unwrap();
                let offsets =
                    Vec::from_iter(ranges.flat_map(|range| range.offset..range.offset + u64::from(range.len)));
                assert_eq!(offsets.len(), data.len());
                written.extend(offsets.into_iter().zip(data.iter().copied()));
            }
            assert_eq!(written, expected);
        });
    }
}
