//! One direction of a connection, in memory, for the seeded tests of calls and topics.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Frame, FrameLimit, FrameReader, FrameWriter, MAX_MESSAGE_BYTES, Open, PART_BYTES, Transmit, Wait};

pub const MAX_BYTES: usize = 1 << 20;

pub struct Wire {
    in_flight: VecDeque<Transmit>,
    reader: FrameReader,
    /// Its writer has finished, and everything has arrived.
    pub is_closed: bool,
    /// How many messages have crossed it.
    pub moved: u64,
    /// How long a whole part of a frame takes to cross.
    pub time_per_part: Duration,
    /// Nothing crosses before this.
    pub ready_at: Option<Instant>,
}

impl Wire {
    /// Also returns what the far end has read of the OPEN.
    pub fn open(limit: FrameLimit, additions: &[u8]) -> (Self, Open) {
        let in_flight = FrameWriter::opening(MAX_BYTES, additions).into();
        let (reader, time_per_part) = (FrameReader::new(limit, MAX_BYTES), Duration::ZERO);
        let mut wire = Self { in_flight, reader, is_closed: false, moved: 0, time_per_part, ready_at: None };
        let open = Open::of(wire.step(&mut FrameWriter::default(), Instant::now()).unwrap()).unwrap();
        wire.ready_at = None;
        (wire, open)
    }

    /// Moves one message, and returns the frame that it completes.
    pub fn step(&mut self, writer: &mut FrameWriter, now: Instant) -> Option<Frame> {
        if Some(now) < self.ready_at {
            return None;
        }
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
        self.moved += 1;
        self.ready_at = Some(now + self.time_per_part.mul_f64(bytes.len() as f64 / PART_BYTES as f64));
        self.reader.handle_message(&bytes, tag).unwrap()
    }
}
