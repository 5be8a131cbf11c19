//! What calls and topics share: a frame is one message, and a channel is one stream of the session.
//! `docs/patterns-protocol.md` specifies the frames. No I/O.
#![forbid(unsafe_code)]

mod body;
mod outbox;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod simulation;
mod waiting;

pub use body::{Body, BodyRef, Part, loans_of};
use bytes::{Buf, Bytes};
pub use outbox::{Link, Outbox};
pub use waiting::{Wait, Waiter, Waiters};

use crate::Result;
use crate::protocol::{MAX_CONTROL_FRAME, require};

/// Each pattern numbers its own kinds from 1.
const OPEN: u8 = 0;
/// The channel of frames that concern the whole connection.
pub const CONNECTION: u32 = 0;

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

    #[inline]
    pub fn tag(self) -> u64 {
        u64::from(self.kind) | u64::from(self.argument) << 4 | u64::from(self.channel) << 20
    }

    /// A channel that does not fit is past every limit anyway.
    #[inline]
    pub fn of_tag(tag: u64) -> Self {
        Self { kind: tag as u8 & 15, argument: (tag >> 4) as u16, channel: (tag >> 20).try_into().unwrap_or(u32::MAX) }
    }
}

/// The most bytes that a frame of a kind may have, given the largest value or message that this end accepts. `None`
/// if the kind carries neither.
pub type FrameLimit = fn(u8, usize) -> Option<usize>;

/// A frame that has arrived.
#[derive(Debug)]
pub struct Frame {
    pub head: Head,
    pub body: Bytes,
}

/// Checks any frame but a peer's first.
#[inline]
pub fn check_frame(kind: u8, len: usize, limit: FrameLimit, max_bytes: usize) -> Result<()> {
    require(kind != OPEN, "OPEN is not its first frame, and only that")?;
    require(len <= limit(kind, max_bytes).unwrap_or(MAX_CONTROL_FRAME), "a frame is too large")
}

/// What an end's first frame says.
#[derive(Clone)]
pub struct Open {
    /// The largest value or message that the end accepts.
    pub max_bytes: usize,
    /// What its pattern adds.
    pub additions: Bytes,
}

impl Open {
    /// The frame's body. Its tag is 0.
    pub fn encode(&self) -> Vec<u8> {
        [&(self.max_bytes as u32).to_le_bytes(), &self.additions[..]].concat()
    }

    pub fn decode(tag: u64, mut body: Bytes) -> Result<Self> {
        require(Head::of_tag(tag).kind == OPEN, "OPEN is not its first frame, and only that")?;
        require(body.len() <= MAX_CONTROL_FRAME, "a frame is too large")?;
        Ok(Self { max_bytes: body.try_get_u32_le()? as usize, additions: body })
    }
}
