//! One connection as channels of frames, which calls and topics share. `docs/patterns-protocol.md` specifies it. No I/O.
#![forbid(unsafe_code)]

mod body;
mod reader;
#[cfg(test)]
pub mod simulation;
mod waiting;
mod writer;

pub use body::{Body, Loan, Part};
use bytes::Bytes;
pub use reader::{FrameLimit, FrameReader, Open};
pub use waiting::{Wait, Waiter, Waiters};
pub use writer::{FrameWriter, PART_BYTES, Transmit};

const OPEN: u8 = 0;
const BEGIN: u8 = 1;
const PART: u8 = 2;
const ABANDON: u8 = 3;

/// The channel of frames that concern the whole connection.
pub const CONNECTION: u32 = 0;
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
pub const MAX_CONTROL_BYTES: usize = 16 << 20;
const MAX_UNFINISHED_FRAMES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub kind: u8,
    pub argument: u16,
    pub channel: u32,
}

impl Head {
    pub fn new(kind: u8, channel: u32) -> Self {
        Self { kind, argument: 0, channel }
    }

    pub fn with(self, argument: u16) -> Self {
        Self { argument, ..self }
    }

    pub fn tag(self) -> u64 {
        u64::from(self.kind) | u64::from(self.argument) << 4 | u64::from(self.channel) << 20
    }

    /// A channel that does not fit is past every limit anyway.
    pub fn of_tag(tag: u64) -> Self {
        Self { kind: tag as u8 & 15, argument: (tag >> 4) as u16, channel: (tag >> 20).try_into().unwrap_or(u32::MAX) }
    }
}

/// One that has arrived whole.
#[derive(Debug)]
pub struct Frame {
    pub head: Head,
    pub body: Bytes,
}
