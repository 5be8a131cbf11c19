//! Turns messages into frames: puts large ones together, and refuses what breaks the rules.

use std::collections::HashMap;

use bytes::{Buf, Bytes};

use super::{ABANDON, BEGIN, Frame, Head, MAX_CONTROL_BYTES, MAX_UNFINISHED_FRAMES, OPEN, PART};
use crate::Result;
use crate::memory::prefer_huge_pages;
use crate::protocol::require;

/// The most bytes that a frame of a kind may have, given the largest value or message that this end accepts. `None`
/// if the kind carries neither.
pub type FrameLimit = fn(u8, usize) -> Option<usize>;

/// What a peer's first frame says.
pub struct Open {
    /// The largest value or message that it accepts.
    pub max_bytes: usize,
    /// What its pattern adds.
    pub additions: Bytes,
}

impl Open {
    pub fn of(Frame { mut body, .. }: Frame) -> Result<Self> {
        Ok(Self { max_bytes: body.try_get_u32_le()? as usize, additions: body })
    }
}

struct Unfinished {
    head: Head,
    len: usize,
    body: Vec<u8>,
}

pub struct FrameReader {
    limit: FrameLimit,
    max_bytes: usize,
    unfinished: HashMap<u32, Unfinished>,
    has_opened: bool,
}

impl FrameReader {
    pub fn new(limit: FrameLimit, max_bytes: usize) -> Self {
        Self { limit, max_bytes, unfinished: HashMap::new(), has_opened: false }
    }

    /// The first frame that it returns is OPEN, and no other is.
    pub fn handle_message(&mut self, mut data: &[u8], tag: u64) -> Result<Option<Frame>> {
        let head = Head::of_tag(tag);
        if let Some(frame) = self.unfinished.remove(&head.channel) {
            return self.continue_frame(frame, head.kind, data);
        }
        if head.kind != BEGIN {
            self.check(head.kind, data.len())?;
            // A copy, since a frame may wait for its reader, and would keep alive all that came with it.
            return self.finish(head, Bytes::copy_from_slice(data));
        }
        let (len, kind) = (data.try_get_u32_le()? as usize, data.try_get_u8()?);
        require(len > 0 && kind < 16, "BEGIN is malformed")?;
        require(self.unfinished.len() < MAX_UNFINISHED_FRAMES, "too many frames are unfinished")?;
        self.check(kind, len)?;
        let mut body = Vec::new();
        require(body.try_reserve_exact(len).is_ok(), "a frame is too large for this end's memory")?;
        prefer_huge_pages(body.as_ptr(), len);
        self.unfinished.insert(head.channel, Unfinished { head: Head { kind, ..head }, len, body });
        Ok(None)
    }

    fn check(&self, kind: u8, len: usize) -> Result<()> {
        require(kind == OPEN || kind > ABANDON, "it continues a frame that has not begun")?;
        require(len <= (self.limit)(kind, self.max_bytes).unwrap_or(MAX_CONTROL_BYTES), "a frame is too large")
    }

    fn continue_frame(&mut self, mut frame: Unfinished, kind: u8, data: &[u8]) -> Result<Option<Frame>> {
        if kind == ABANDON {
            return Ok(None);
        }
        require(kind == PART, "a frame interrupts another")?;
        require(frame.body.len() + data.len() <= frame.len, "a part overruns its frame")?;
        frame.body.extend_from_slice(data);
        if frame.body.len() == frame.len {
            return self.finish(frame.head, frame.body.into());
        }
        self.unfinished.insert(frame.head.channel, frame);
        Ok(None)
    }

    fn finish(&mut self, head: Head, body: Bytes) -> Result<Option<Frame>> {
        require((head.kind == OPEN) != self.has_opened, "OPEN is not its first frame, and only that")?;
        self.has_opened = true;
        Ok(Some(Frame { head, body }))
    }
}
