//! Remote memory as frames, for rails that cannot reach the peer's memory: the requests and answers that wait to be sent.

use std::collections::VecDeque;

use super::fragments::{OutgoingFrame, Payload};
use super::require;
use super::wire::{ExposureId, Frame, WRITE_EXTRA_OVERHEAD};
use crate::Result;

/// The most reads and writes that an end may have waiting for their answers.
pub const MAX_REQUESTS: usize = 256;
/// This end's requests, an answer to each of the peer's reads, and one WRITTEN between any two of those.
const MAX_QUEUED: usize = 4 * MAX_REQUESTS + 1;

#[derive(Debug)]
enum Queued<P> {
    Read { id: ExposureId, offset: u64, len: u32 },
    Write { id: ExposureId, offset: u64, data: P },
    Data(P),
    Written(u64),
}

/// They leave in order, so an answer need not name its request.
#[derive(Debug)]
pub struct ServedQueue<P>(VecDeque<Queued<P>>);

impl<P> Default for ServedQueue<P> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<P: Payload> ServedQueue<P> {
    pub fn request_read(&mut self, id: ExposureId, offset: u64, len: u32) {
        self.0.push_back(Queued::Read { id, offset, len });
    }

    pub fn request_write(&mut self, id: ExposureId, offset: u64, data: P) {
        self.0.push_back(Queued::Write { id, offset, data });
    }

    pub fn answer_read(&mut self, data: P) -> Result<()> {
        self.push_answer(Queued::Data(data))
    }

    pub fn answer_write(&mut self, len: usize) -> Result<()> {
        let Some(Queued::Written(bytes)) = self.0.back_mut() else {
            return self.push_answer(Queued::Written(len as u64));
        };
        *bytes += len as u64;
        Ok(())
    }

    fn push_answer(&mut self, answer: Queued<P>) -> Result<()> {
        require(self.0.len() < MAX_QUEUED, "too many of its reads and writes are unanswered")?;
        self.0.push_back(answer);
        Ok(())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn next_frame(&mut self, max_payload: usize) -> Option<OutgoingFrame<P>> {
        let (frame, part, left) = match self.0.front_mut()? {
            &mut Queued::Read { id, offset, len } => (Frame::Read { id, offset, len }, None, 0),
            &mut Queued::Written(bytes) => (Frame::Written { bytes }, None, 0),
            Queued::Data(data) => (Frame::Data, Some(data.take_front(max_payload)), data.size()),
            Queued::Write { id, offset, data } => {
                let frame = Frame::Write { id: *id, offset: *offset };
                let part = data.take_front(max_payload - WRITE_EXTRA_OVERHEAD);
                *offset += part.size() as u64;
                (frame, Some(part), data.size())
            }
        };
        if left == 0 {
            self.0.pop_front();
        }
        Some(OutgoingFrame { parts: part.into_iter().collect(), ..frame.into() })
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    #[test]
    fn a_peer_within_the_limit_is_never_cut_off_and_one_that_takes_no_answers_is() {
        let (mut queue, data) = (ServedQueue::default(), Bytes::from_static(b"x"));
        for _ in 0..MAX_REQUESTS {
            queue.answer_write(1).unwrap();
            queue.request_read([0; 16], 0, 1);
            queue.answer_write(1).unwrap();
            queue.answer_read(data.clone()).unwrap();
        }
        for _ in 0..10_000 {
            queue.answer_write(1).unwrap();
        }
        assert!(queue.answer_read(data).unwrap_err().to_string().contains("unanswered"));
    }
}
