//! The chunks that this end has asked the peer's engine to read or write, until that has answered.

use std::collections::VecDeque;

use crate::Result;
use crate::memory::{Span, Target, VolatileSlice, WeakSpan};
use crate::protocol::{ExposureId, MAX_REQUESTS, Session, violation};

enum Kind {
    Read(Target),
    /// A rail may still hold the source of a write that has been answered: for a receipt, or for a completion.
    Write(WeakSpan),
}

struct Request {
    context: u64,
    kind: Kind,
    len: usize,
    bytes_answered: usize,
}

/// The peer answers in order.
#[derive(Default)]
pub struct Requests {
    all: VecDeque<Request>,
    /// How many of the first have their whole answers.
    fully_answered: usize,
}

impl Requests {
    pub fn has_room(&self) -> bool {
        self.all.len() < MAX_REQUESTS
    }

    pub fn read(&mut self, session: &mut Session<Span>, id: ExposureId, offset: u64, into: &Target, context: u64) {
        session.served.request_read(id, offset, into.len() as u32);
        self.all.push_back(Request { context, len: into.len(), kind: Kind::Read(into.clone()), bytes_answered: 0 });
    }

    pub fn write(&mut self, session: &mut Session<Span>, id: ExposureId, offset: u64, from: &Span, context: u64) {
        let lent = from.lend();
        self.all.push_back(Request {
            context,
            len: from.len(),
            kind: Kind::Write(lent.downgrade()),
            bytes_answered: 0,
        });
        session.served.request_write(id, offset, lent);
    }

    pub fn handle_data(&mut self, data: VolatileSlice<'_>) -> Result<()> {
        let has_fitted = match self.all.get(self.fully_answered) {
            Some(Request { kind: Kind::Read(into), bytes_answered, .. }) => into.write_at(*bytes_answered, data),
            _ => false,
        };
        if !has_fitted {
            return Err(violation("it sent data that no read has asked for"));
        }
        self.count_answer(data.len());
        Ok(())
    }

    /// One answer may cover several writes.
    pub fn handle_written(&mut self, mut bytes: u64) -> Result<()> {
        while bytes > 0 {
            let Some(Request { kind: Kind::Write(_), len, bytes_answered, .. }) = self.all.get(self.fully_answered)
            else {
                return Err(violation("it answered a write that was not made"));
            };
            let covered = bytes.min((len - bytes_answered) as u64);
            self.count_answer(covered as usize);
            bytes -= covered;
        }
        Ok(())
    }

    fn count_answer(&mut self, bytes: usize) {
        let request = &mut self.all[self.fully_answered];
        request.bytes_answered += bytes;
        self.fully_answered += usize::from(request.bytes_answered == request.len);
    }

    /// The context of the oldest request, if it has been answered and its memory is free.
    pub fn pop_completed(&mut self) -> Option<u64> {
        let oldest = self.all.front().filter(|_| self.fully_answered > 0)?;
        if matches!(&oldest.kind, Kind::Write(source) if !source.is_released()) {
            return None;
        }
        self.fully_answered -= 1;
        self.all.pop_front().map(|request| request.context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::SpanMut;
    use crate::protocol::fuzzing::hello;

    /// A read of 4 bytes, and then two writes of 4.
    fn requested() -> Requests {
        let (mut requests, mut session) =
            (Requests::default(), Session::new(&hello(1), &hello(1), usize::MAX, usize::MAX));
        let memory = SpanMut::zeroed(4).unwrap().into_target();
        requests.read(&mut session, [0; 16], 0, &memory, 1);
        requests.write(&mut session, [0; 16], 0, &memory, 2);
        requests.write(&mut session, [0; 16], 0, &memory, 3);
        requests
    }

    #[test]
    fn answers_may_be_cut_or_joined_but_must_match_their_requests() {
        let mut requests = requested();
        assert!(requests.handle_written(1).is_err() && requests.handle_data(b"12345"[..].into()).is_err());
        requests.handle_data(b"123"[..].into()).unwrap();
        assert_eq!(requests.pop_completed(), None);
        requests.handle_data(b"4"[..].into()).unwrap();
        assert!(requests.handle_data(b"5"[..].into()).is_err());
        requests.handle_written(7).unwrap();
        assert_eq!([(); 3].map(|()| requests.pop_completed()), [Some(1), Some(2), None]);
        assert!(requests.handle_written(2).is_err());
    }
}
