//! One direction of a connection, in memory, for the seeded tests of calls and topics.

use std::collections::VecDeque;
use std::task::Waker;

use super::{Frame, FrameLimit, FrameReader, FrameWriter, MAX_MESSAGE_BYTES, Open, Transmit, Wait};

pub const MAX_BYTES: usize = 1 << 20;

pub struct Wire {
    in_flight: VecDeque<Transmit>,
    reader: FrameReader,
    /// Its writer has finished, and everything has arrived.
    pub is_closed: bool,
}

impl Wire {
    /// Also returns what the far end has read of the OPEN.
    pub fn open(limit: FrameLimit, additions: &[u8]) -> (Self, Open) {
        let in_flight = FrameWriter::opening(MAX_BYTES, additions).into();
        let mut wire = Self { in_flight, reader: FrameReader::new(limit, MAX_BYTES), is_closed: false };
        let open = Open::of(wire.step(&mut FrameWriter::default()).unwrap()).unwrap();
        (wire, open)
    }

    /// Moves one message, and returns the frame that it completes.
    pub fn step(&mut self, writer: &mut FrameWriter) -> Option<Frame> {
        if self.in_flight.is_empty() {
            match writer.poll_transmits(Waker::noop()) {
                Wait::Ready(Some(transmits)) => self.in_flight.extend(transmits),
                Wait::Ready(None) => self.is_closed = true,
                Wait::Until(_) => {}
            }
        }
        let (Transmit { tag, data }, mut bytes) = (self.in_flight.pop_front()?, Vec::new());
        data.append_to(&mut bytes);
        assert!(bytes.len() <= MAX_MESSAGE_BYTES);
        self.reader.handle_message(&bytes, tag).unwrap()
    }
}
