//! The chunks that this end has asked the peer's engine to read or write, until that has answered.

use std::collections::VecDeque;

use super::chunk::{Chunk, ChunkMemory};
use crate::Result;
use crate::memory::{Span, Target, VolatileSlice, WeakSpan};
use crate::protocol::{ExposureId, MAX_REQUESTED_RANGES, Payload, Session, violation};
use crate::table::pop_front_if;

enum Kind {
    /// `None` once its transfer has ended, so that the answer is dropped.
    Read(Option<Target>),
    /// A rail may still hold the source of a write that has been answered: for a receipt, or for a completion.
    Write(WeakSpan),
}

struct Request {
    context: u64,
    kind: Kind,
    ranges: usize,
    bytes_unanswered: usize,
}

/// The peer answers in order.
#[derive(Default)]
pub struct Requests {
    all: VecDeque<Request>,
    /// How many of the first have their whole answers.
    fully_answered: usize,
    /// The number of ranges in all the requests.
    ranges: usize,
    /// Where the bytes that are still to come go, each in its own read's target: offsets and lengths.
    places: VecDeque<(usize, usize)>,
    /// The session holds parts of some write's source, and not only copies of them.
    has_lent_sources: bool,
}

impl Requests {
    pub fn has_room_for(&self, chunk: &Chunk) -> bool {
        self.ranges + chunk.ranges.len() <= MAX_REQUESTED_RANGES
    }

    /// For a chunk that is ready.
    pub fn send(&mut self, session: &mut Session<Span>, id: ExposureId, chunk: &Chunk, context: u64) {
        let kind = match &chunk.memory {
            ChunkMemory::Target(into) => {
                session.request_read(id, chunk.remote_runs());
                self.places.extend(chunk.local_runs());
                Kind::Read(Some(into.clone()))
            }
            ChunkMemory::Source(from) => {
                let lent = from.lend();
                let parts = chunk.local_runs().map(|(offset, len)| lent.slice(offset, len));
                session.request_write(id, chunk.remote_runs(), parts);
                self.has_lent_sources = true;
                Kind::Write(lent.downgrade())
            }
            ChunkMemory::Unfilled(_) => return,
        };
        self.ranges += chunk.ranges.len();
        self.all.push_back(Request { context, kind, ranges: chunk.ranges.len(), bytes_unanswered: chunk.len });
    }

    /// Lets go of the memory of a request, which the peer will still answer. For a write, no link may be open.
    pub fn abandon(&mut self, session: &mut Session<Span>, context: u64) {
        match self.all.iter_mut().find(|request| request.context == context).map(|request| &mut request.kind) {
            Some(Kind::Read(into)) => *into = None,
            // Writes share their pages, so the sources of them all are copied at once.
            Some(Kind::Write(_)) if std::mem::take(&mut self.has_lent_sources) => {
                session.detach_served_writes(|part| Span::of(part.as_volatile().to_vec()));
            }
            _ => {}
        }
    }

    /// One answer may cover several reads.
    pub fn handle_data(&mut self, mut data: VolatileSlice<'_>) -> Result<()> {
        while !data.is_empty() {
            let (Some(Request { kind: Kind::Read(into), .. }), Some((offset, len))) =
                (self.all.get(self.fully_answered), self.places.front_mut())
            else {
                return Err(violation("it sent data that no read has asked for"));
            };
            let part = data.take(*len);
            if let Some(into) = into {
                into.write_at(*offset, part);
            }
            (*offset, *len, data) = (*offset + part.len(), *len - part.len(), data.skip(part.len()));
            pop_front_if(&mut self.places, |(_, len)| *len == 0);
            self.count_answer(part.len());
        }
        Ok(())
    }

    /// One answer may cover several writes.
    pub fn handle_written(&mut self, mut bytes: u64) -> Result<()> {
        while bytes > 0 {
            let Some(Request { kind: Kind::Write(_), bytes_unanswered, .. }) = self.all.get(self.fully_answered) else {
                return Err(violation("it answered a write that was not made"));
            };
            let covered = bytes.min(*bytes_unanswered as u64);
            self.count_answer(covered as usize);
            bytes -= covered;
        }
        Ok(())
    }

    fn count_answer(&mut self, bytes: usize) {
        let request = &mut self.all[self.fully_answered];
        request.bytes_unanswered -= bytes;
        self.fully_answered += usize::from(request.bytes_unanswered == 0);
    }

    /// The context of the oldest request, if it has been answered and its memory is free.
    pub fn pop_completed(&mut self) -> Option<u64> {
        let oldest = self.all.front().filter(|_| self.fully_answered > 0)?;
        if matches!(&oldest.kind, Kind::Write(source) if !source.is_released()) {
            return None;
        }
        self.fully_answered -= 1;
        self.ranges -= oldest.ranges;
        self.all.pop_front().map(|request| request.context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connection::remote::TransferRange;
    use crate::connection::remote::chunk::ChunkState;
    use crate::memory::SpanMut;
    use crate::protocol::fuzzing::hello;

    /// Two reads and then two writes. Each has 4 bytes: the third and fourth of its memory, and then the first and second.
    fn requested(memory: &Target) -> Requests {
        let (mut requests, mut session) =
            (Requests::default(), Session::new(&hello(1), &hello(1), usize::MAX, usize::MAX));
        for context in 0..4 {
            let part = memory.slice(4 * (context % 2), 4);
            let memory = if context < 2 { ChunkMemory::Target(part) } else { ChunkMemory::Source(part.freeze()) };
            let ranges = [2, 0].map(|local_offset| TransferRange { remote_offset: 0, local_offset, len: 2 })[..].into();
            let chunk = Chunk { ranges, len: 4, memory, is_staged: false, state: ChunkState::Ready };
            requests.send(&mut session, [0; 16], &chunk, context as u64);
        }
        requests
    }

    #[test]
    fn answers_may_be_cut_or_joined_but_must_match_their_requests() {
        let memory = SpanMut::zeroed(8).unwrap().into_target();
        let mut requests = requested(&memory);
        assert!(requests.handle_written(1).is_err());
        requests.handle_data(b"123"[..].into()).unwrap();
        assert_eq!(requests.pop_completed(), None);
        requests.handle_data(b"45678"[..].into()).unwrap();
        assert!(requests.handle_data(b"9"[..].into()).is_err());
        assert_eq!(memory.as_volatile().to_vec(), b"34127856");
        requests.handle_written(7).unwrap();
        assert_eq!([(); 4].map(|()| requests.pop_completed()), [Some(0), Some(1), Some(2), None]);
        assert!(requests.handle_written(2).is_err());
    }
}
