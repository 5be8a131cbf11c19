//! Queues frames: in order on each channel, and with the channels taking turns.

use std::collections::VecDeque;
use std::task::Waker;

use rustc_hash::FxHashMap;

use super::{
    ABANDON, BEGIN, Body, CONNECTION, Head, MAX_MESSAGE_BYTES, MAX_UNFINISHED_FRAMES, OPEN, PART, Part, Wait, Waiter,
};
use crate::{Error, ErrorKind, Result};

/// A longer frame goes in parts of this size. Uncopied parts are larger, as each costs a completion.
pub const PART_BYTES: usize = 256 << 10;
/// What is taken at once can no longer be overtaken.
const BURST_BYTES: usize = 256 << 10;
const MOST_QUEUED_FRAMES: usize = 1 << 21;
/// What a frame counts for at least, so that a bound on bytes is one on frames too.
const LEAST_BYTES: usize = 64;

/// A message to send.
pub struct Transmit {
    pub tag: u64,
    pub data: Part,
}

/// The part of a frame that goes next, and the offset in it.
#[derive(Clone, Copy, Default)]
struct Cursor(usize, usize);

#[derive(Default)]
struct Channel {
    frames: VecDeque<(Head, Body)>,
    bytes: usize,
    /// Set from the first frame's BEGIN to its last PART or its ABANDON.
    cursor: Option<Cursor>,
    until_sent: Waiter,
}

#[derive(Default)]
pub struct FrameWriter {
    /// Each is in one of the two lines, even if its frames have been discarded.
    channels: FxHashMap<u32, Channel>,
    ready: VecDeque<u32>,
    /// Their next frames are large, and too many others are unfinished.
    waiting_to_begin: VecDeque<u32>,
    queued_bytes: usize,
    queued_frames: usize,
    unfinished_frames: usize,
    is_finishing: bool,
    /// Whether the messages that were last taken, which are being sent, have lent memory.
    is_sending_lent: bool,
    sender: Waiter,
}

impl FrameWriter {
    /// The messages of an end's first frame.
    pub fn opening(max_bytes: usize, additions: &[u8]) -> Vec<Transmit> {
        let (mut writer, mut transmits) = (Self::default(), Vec::new());
        writer.send(Head::new(OPEN, CONNECTION), [&(max_bytes as u32).to_le_bytes(), additions].concat().into());
        while let Some(channel) = writer.ready.pop_front() {
            transmits.extend(writer.take_turn(channel));
        }
        transmits
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// 0 if nothing waits on the channel.
    pub fn queued_bytes_on(&self, channel: u32) -> usize {
        self.channels.get(&channel).map_or(0, |channel| channel.bytes)
    }

    /// Returns whether nothing waits on the channel. Otherwise `waker` is woken when that is so.
    pub fn poll_sent(&mut self, channel: u32, waker: &Waker) -> bool {
        self.channels.get_mut(&channel).map(|channel| channel.until_sent.until::<()>(waker, None)).is_none()
    }

    /// Whether somebody's memory is waiting to be sent. It looks at every frame.
    pub fn holds_lent(&self) -> bool {
        let mut frames = self.channels.values().flat_map(|channel| &channel.frames);
        self.is_sending_lent || frames.any(|(_, body)| body.has_lent())
    }

    /// The body of a frame of this kind that has not wholly left.
    pub fn unsent(&self, kind: u8, channel: u32) -> Option<&Body> {
        self.channels.get(&channel)?.frames.iter().find(|(head, _)| head.kind == kind).map(|(_, body)| body)
    }

    /// Fails if the peer goes on asking for frames, and does not read them.
    pub fn check_backlog(&self) -> Result<()> {
        if self.queued_frames <= MOST_QUEUED_FRAMES {
            return Ok(());
        }
        Err(Error::new(ErrorKind::OutOfMemory, format!("{MOST_QUEUED_FRAMES} frames are waiting for the peer")))
    }

    pub fn send(&mut self, head: Head, body: Body) {
        if !self.is_finishing {
            self.enqueue(head, body);
        }
    }

    fn enqueue(&mut self, head: Head, body: Body) {
        let bytes = body.len().max(LEAST_BYTES);
        let channel = self.channels.entry(head.channel).or_insert_with(|| {
            self.ready.push_back(head.channel);
            Channel::default()
        });
        channel.frames.push_back((head, body));
        channel.bytes += bytes;
        self.queued_bytes += bytes;
        self.queued_frames += 1;
        self.sender.wake();
    }

    /// Withdraws what waits on a channel. Returns the kinds of the frames that will never arrive.
    pub fn discard(&mut self, id: u32) -> Vec<u8> {
        let Some(channel) = self.channels.get_mut(&id) else { return Vec::new() };
        let kinds: Vec<_> = channel.frames.drain(..).map(|(head, _)| head.kind).collect();
        self.queued_bytes -= std::mem::take(&mut channel.bytes);
        self.queued_frames -= kinds.len();
        if channel.cursor.is_some() {
            self.enqueue(Head::new(ABANDON, id), Body::EMPTY);
        }
        if let Some(place) = self.waiting_to_begin.iter().position(|waiting| *waiting == id) {
            self.ready.extend(self.waiting_to_begin.remove(place));
        }
        kinds
    }

    /// Takes no more frames. The connection is to close after those that wait.
    pub fn finish(&mut self) {
        self.is_finishing = true;
        self.sender.wake();
    }

    /// The next messages to send, or `None` when it has finished.
    pub fn poll_transmits(&mut self, waker: &Waker) -> Wait<Option<Vec<Transmit>>> {
        let (mut transmits, mut bytes) = (Vec::new(), 0);
        while bytes < BURST_BYTES {
            let may_begin = self.unfinished_frames < MAX_UNFINISHED_FRAMES;
            let line = if may_begin && !self.waiting_to_begin.is_empty() {
                &mut self.waiting_to_begin
            } else {
                &mut self.ready
            };
            let Some(channel) = line.pop_front() else { break };
            let transmit = self.take_turn(channel);
            bytes += transmit.as_ref().map_or(0, |transmit| transmit.data.len().max(LEAST_BYTES));
            transmits.extend(transmit);
        }
        self.is_sending_lent = transmits.iter().any(|transmit| matches!(transmit.data, Part::Lent(_)));
        match (transmits.is_empty(), self.is_finishing) {
            (false, _) => Wait::Ready(Some(transmits)),
            (true, true) => Wait::Ready(None),
            (true, false) => self.sender.until(waker, None),
        }
    }

    /// Takes the next message of a channel that has left its line, and puts the channel where it then belongs.
    fn take_turn(&mut self, id: u32) -> Option<Transmit> {
        let channel = self.channels.get_mut(&id)?;
        let Some((head, body)) = channel.frames.front() else {
            self.forget(id);
            return None;
        };
        let (head, data, is_last) = match (body, channel.cursor) {
            (Body::Whole(bytes), _) if bytes.len() <= PART_BYTES => (*head, Part::Bytes(bytes.clone()), true),
            (_, None) if self.unfinished_frames == MAX_UNFINISHED_FRAMES => {
                self.waiting_to_begin.push_back(id);
                return None;
            }
            (_, None) => {
                self.unfinished_frames += 1;
                channel.cursor = Some(Cursor::default());
                let begin = [&(body.len() as u32).to_le_bytes()[..], &[head.kind]].concat();
                (Head { kind: BEGIN, ..*head }, Part::Bytes(begin.into()), false)
            }
            (_, Some(cursor)) => {
                let (data, next) = cut(body, cursor);
                channel.cursor = next.or(channel.cursor);
                (Head::new(PART, id), data, next.is_none())
            }
        };
        if is_last {
            let bytes = channel.frames.pop_front().map_or(0, |(_, body)| body.len().max(LEAST_BYTES));
            channel.bytes -= bytes;
            self.queued_bytes -= bytes;
            self.queued_frames -= 1;
            self.unfinished_frames -= usize::from(channel.cursor.take().is_some());
        }
        if channel.frames.is_empty() {
            self.forget(id);
        } else {
            self.ready.push_back(id);
        }
        Some(Transmit { tag: head.tag(), data })
    }

    fn forget(&mut self, id: u32) {
        if let Some(mut channel) = self.channels.remove(&id) {
            channel.until_sent.wake();
        }
    }
}

/// The piece at the cursor, and where the next starts if there is one.
fn cut(body: &Body, Cursor(index, offset): Cursor) -> (Part, Option<Cursor>) {
    let (part, count) = match body {
        Body::Whole(bytes) => (&Part::Bytes(bytes.clone()), 1),
        Body::Parts(parts) => (&parts[index], parts.len()),
    };
    let piece = part.part(offset, if matches!(part, Part::Lent(_)) { MAX_MESSAGE_BYTES } else { PART_BYTES });
    let end = offset + piece.len();
    let next = if end < part.len() { Cursor(index, end) } else { Cursor(index + 1, 0) };
    (piece, (next.0 < count).then_some(next))
}
