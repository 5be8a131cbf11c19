//! A server's end of one connection.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

use super::places::{Lane, Places};
use super::stream::{Credit, ItemQueue};
use super::wire::*;
use crate::error::closed;
use crate::frames::{Body, CONNECTION, Frame, FrameWriter, Head, Wait};
use crate::protocol::{require, violation};
use crate::{Error, ErrorKind, RemoteError, Result};

/// Names one call, even after its channel has been given to another.
#[derive(Clone, Copy, Debug)]
pub struct CallKey {
    channel: u32,
    serial: u64,
}

/// A call whose method is to be run. Its channel is in use until [`Server::finish`].
pub struct Started {
    pub key: CallKey,
    pub method: usize,
    pub head: CallHead,
    pub request: Bytes,
    pub deadline: Option<Instant>,
    /// Why the caller no longer waits.
    pub abort: Arc<SetOnce<Error>>,
}

/// Why a call has no reply.
pub enum Failure {
    Threw(RemoteError),
    /// The request could not be read, so the method has not run.
    BadRequest(Error),
    /// The method has run, and what it gave cannot be sent.
    BadReply(Error),
}

struct Served {
    serial: u64,
    lane: Lane,
    deadline: Option<Instant>,
    abort: Arc<SetOnce<Error>>,
    requests: Option<ItemQueue>,
    has_request_ended: bool,
    replies: Option<Credit>,
}

impl Served {
    fn abort(&mut self, why: Error) {
        self.abort.set(why).ok();
        self.requests.iter_mut().for_each(ItemQueue::clear);
        self.replies.iter_mut().for_each(|credit| credit.sender.wake());
    }

    fn check(&mut self, now: Instant) -> Result<()> {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.abort(expired());
        }
        self.abort.get().cloned().map_or(Ok(()), Err)
    }
}

pub fn expired() -> Error {
    Error::new(ErrorKind::TimedOut, "the caller's deadline has passed")
}

pub struct Server {
    pub writer: FrameWriter,
    /// For each method, whether it streams.
    shapes: Arc<[bool]>,
    places: Places,
    max_bytes: usize,
    peer_max_bytes: usize,
    calls: FxHashMap<u32, Served>,
    /// By channel, the calls that have finished. Each keeps its place until its frames are seen to have left.
    answering: FxHashMap<u32, Lane>,
    next_serial: u64,
}

fn find(calls: &mut FxHashMap<u32, Served>, key: CallKey) -> Result<&mut Served> {
    calls
        .get_mut(&key.channel)
        .filter(|call| call.serial == key.serial)
        .ok_or_else(|| closed("the method has finished"))
}

impl Server {
    pub fn new(shapes: Arc<[bool]>, limit: Option<usize>, max_bytes: usize, peer_max_bytes: usize) -> Self {
        let (writer, calls, answering) = Default::default();
        Self { writer, shapes, places: Places::new(limit), max_bytes, peer_max_bytes, calls, answering, next_serial: 0 }
    }

    /// The calls whose last frames have not left.
    pub fn count_unanswered(&mut self) -> usize {
        self.free_answered();
        self.places.len()
    }

    fn free_answered(&mut self) {
        let answered = self.answering.extract_if(|channel, _| self.writer.queued_bytes_on(*channel) == 0);
        answered.for_each(|(_, lane)| self.places.free(lane));
    }

    /// Asks the client to close the connection when its calls have settled.
    pub fn drain(&mut self) {
        self.writer.send(Head::new(DRAIN, CONNECTION), Body::EMPTY);
    }

    pub fn handle_frame(&mut self, Frame { head, body }: Frame, now: Instant) -> Result<Option<Started>> {
        let Head { kind, argument, channel } = head;
        self.writer.check_backlog()?;
        require((1..=self.places.capacity()).contains(&(channel as usize)), "a call is past the limit")?;
        if kind == CALL {
            return self.start(head, body, now);
        }
        let has_withdrawn = kind == CANCEL && !self.writer.discard(channel).is_empty();
        let Some(call) = self.calls.get_mut(&channel) else {
            // The method has finished, and its last frame was among those withdrawn.
            if has_withdrawn {
                self.writer.send(Head::new(FAILED, channel).with(CANCELLED), Body::EMPTY);
            }
            return Ok(None);
        };
        match (kind, &mut call.requests, &mut call.replies) {
            (CANCEL, ..) if argument == EXPIRED => call.abort(expired()),
            (CANCEL, ..) => call.abort(closed("the caller has cancelled the call")),
            (ITEM, Some(items), _) => items.push(body)?,
            (END, Some(items), _) => {
                call.has_request_ended = true;
                items.reader.wake();
            }
            (CREDIT, _, Some(credit)) => credit.handle_credit(body, self.writer.queued_bytes_on(channel))?,
            _ => return Err(violation("a frame does not suit its call")),
        }
        Ok(None)
    }

    fn start(
        &mut self,
        Head { argument, channel, .. }: Head,
        mut request: Bytes,
        now: Instant,
    ) -> Result<Option<Started>> {
        let (method, head) = (usize::from(argument), CallHead::decode(&mut request)?);
        let streams = *self.shapes.get(method).ok_or_else(|| violation("it has called a method that is not listed"))?;
        let is_free = !self.calls.contains_key(&channel) && self.writer.queued_bytes_on(channel) == 0;
        require(is_free, "it has called on a channel in use")?;
        require(request.len() <= largest_value(self.max_bytes), "a request is too large")?;
        let lane = Lane { method: argument, is_stream: head.expects_stream || head.streams_request };
        self.take_place(channel, lane)?;
        if streams != head.expects_stream {
            self.answering.insert(channel, lane);
            self.writer.send(Head::new(FAILED, channel).with(WRONG_SHAPE), Body::EMPTY);
            return Ok(None);
        }
        self.next_serial += 1;
        let (serial, deadline, abort) = (self.next_serial, head.timeout.map(|timeout| now + timeout), Arc::default());
        let (requests, replies) = (head.streams_request.then(ItemQueue::default), streams.then(Credit::default));
        let call =
            Served { serial, lane, deadline, abort: Arc::clone(&abort), requests, has_request_ended: false, replies };
        self.calls.insert(channel, call);
        Ok(Some(Started { key: CallKey { channel, serial }, method, head, request, deadline, abort }))
    }

    /// Without the limit, a client that reads nothing could have any number of replies held for it.
    fn take_place(&mut self, channel: u32, lane: Lane) -> Result<()> {
        if let Some(earlier) = self.answering.remove(&channel) {
            self.places.free(earlier);
        }
        if !self.places.has_room_in(lane) {
            self.free_answered();
        }
        require(self.places.has_room_in(lane), "a call is past the limit")?;
        self.places.take(lane);
        Ok(())
    }

    /// The next item of a streamed request.
    pub fn poll_item(&mut self, key: CallKey, now: Instant, waker: &Waker) -> Result<Wait<Option<Bytes>>> {
        let call = find(&mut self.calls, key)?;
        call.check(now)?;
        let Some(items) = &mut call.requests else { return Ok(Wait::Ready(None)) };
        let item = items.pop();
        if call.has_request_ended {
            return Ok(Wait::Ready(item));
        }
        items.grant_if_due(&mut self.writer, key.channel);
        Ok(if item.is_some() { Wait::Ready(item) } else { items.reader.until(waker, call.deadline) })
    }

    /// Sends an item of the reply, once there is credit.
    pub fn poll_send(&mut self, key: CallKey, item: &Body, now: Instant, waker: &Waker) -> Result<Wait<()>> {
        let call = find(&mut self.calls, key)?;
        call.check(now)?;
        let credit = call.replies.as_mut().ok_or_else(|| closed("the method does not stream"))?;
        if !credit.poll_room(&mut self.writer, key.channel, waker) {
            return Ok(credit.sender.until(waker, call.deadline));
        }
        credit.send(item.clone(), self.peer_max_bytes, &mut self.writer, key.channel).map(Wait::Ready)
    }

    /// The method has returned its reply, or `None` at the end of its stream.
    pub fn finish(&mut self, key: CallKey, outcome: Result<Option<Body>, Failure>, now: Instant) {
        let Ok(call) = find(&mut self.calls, key) else { return };
        let aborted = call.check(now).err();
        call.abort(closed("the method has finished"));
        self.answering.insert(key.channel, call.lane);
        self.calls.remove(&key.channel);
        let outcome = outcome.and_then(|reply| {
            check_size("reply", reply.as_ref().map_or(0, Body::len), self.peer_max_bytes).map_err(Failure::BadReply)?;
            Ok(reply)
        });
        let (kind, reason, body) = match (aborted, outcome) {
            (Some(why), _) => {
                (FAILED, if why.kind() == ErrorKind::TimedOut { EXPIRED } else { CANCELLED }, Body::EMPTY)
            }
            (None, Ok(Some(reply))) => (REPLY, 0, reply),
            (None, Ok(None)) => (END, 0, Body::EMPTY),
            (None, Err(Failure::Threw(thrown))) => (FAILED, THREW, encode_thrown(&thrown)),
            (None, Err(Failure::BadRequest(why))) => (FAILED, BAD_REQUEST, encode_thrown(&why.into())),
            (None, Err(Failure::BadReply(why))) => (FAILED, BAD_REPLY, encode_thrown(&why.into())),
        };
        self.writer.send(Head::new(kind, key.channel).with(reason), body);
    }

    pub fn handle_close(&mut self) {
        // What was queued is let go of, and what the methods still return goes nowhere.
        self.writer = FrameWriter::default();
        self.writer.finish();
        for call in self.calls.values_mut() {
            call.abort(Error::new(ErrorKind::Reset, "the caller's connection is lost"));
        }
    }
}
