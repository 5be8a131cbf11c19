//! A client: gives each call to the connected server with the fewest under way, and holds calls while none has room.

use std::collections::{BTreeSet, HashMap};
use std::convert::identity;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::stream::{Credit, ItemQueue};
use super::wire::*;
use crate::error::closed;
use crate::frames::{Body, CONNECTION, Frame, FrameWriter, Head, Open, Wait, Waiter, Waiters};
use crate::protocol::violation;
use crate::{Address, Error, ErrorKind, Result};

/// How long a call with no deadline waits while no server is connected.
const UNAVAILABLE_TIME: Duration = Duration::from_secs(10);
const MOST_RETRIES: u8 = 3;
const MOST_WAITING: usize = 1 << 20;

/// Never used twice, and in the order of the calls.
pub type CallId = u64;
pub type SessionId = usize;

pub struct NewCall {
    pub method: String,
    /// The whole body of its CALL.
    pub frame: Body,
    pub request_bytes: usize,
    pub expects_stream: bool,
    pub streams_request: bool,
    pub is_idempotent: bool,
    pub timeout: Option<Duration>,
}

enum Place {
    Waiting,
    Sent { session: SessionId, channel: u32 },
    Settled(Result<()>),
}

struct Call {
    /// Its frame is emptied when it will not be sent again.
    terms: NewCall,
    place: Place,
    started: Instant,
    retries_left: u8,
    /// Why its last connection was lost, if it has had one.
    lost_with: Option<Error>,
    requests: Credit,
    has_request_ended: bool,
    /// A plain reply is its only item.
    replies: ItemQueue,
}

/// The connection to one server.
struct Session {
    writer: FrameWriter,
    address: Address,
    methods: HashMap<String, u16>,
    limit: usize,
    peer_max_bytes: usize,
    /// By channel, less 1. `None` is a cancelled call, until the server's last frame.
    channels: Slab<Option<CallId>>,
    unsettled_calls: usize,
    is_draining: bool,
}

#[derive(Default)]
pub struct Client {
    calls: FxHashMap<CallId, Call>,
    next_id: CallId,
    waiting: BTreeSet<CallId>,
    sessions: Slab<Session>,
    /// Of the server that was last given a call, so that equally loaded ones take turns.
    turn: SessionId,
    /// Since when no server has taken calls.
    unavailable_since: Option<Instant>,
    /// Why the last dial failed.
    pub last_error: Option<Error>,
    unsettled_calls: usize,
    /// Of the unsettled calls that have a timeout. It passes whether or not their callers are asking.
    deadlines: BTreeSet<(Instant, CallId)>,
    timer: Waiter,
    closers: Waiters,
    is_closing: bool,
}

impl Session {
    fn close_if_drained(&mut self) {
        if self.is_draining && self.unsettled_calls == 0 {
            self.writer.finish();
        }
    }
}

impl Call {
    fn wake(&mut self) {
        self.replies.reader.wake();
        self.requests.sender.wake();
    }

    fn deadline(&self) -> Option<Instant> {
        self.started.checked_add(self.terms.timeout?)
    }

    /// Its CALL, with the time that is left.
    fn frame_at(&self, now: Instant) -> Body {
        match self.deadline().filter(|_| now > self.started) {
            Some(deadline) => CallHead::with_timeout(&self.terms.frame, deadline.saturating_duration_since(now)),
            None => self.terms.frame.clone(),
        }
    }

    fn error(&self, kind: ErrorKind, what: &str) -> Error {
        Error::new(kind, format!("the method {:?} {what}", self.terms.method))
    }

    fn timed_out(&self) -> Error {
        let millis = self.terms.timeout.unwrap_or_default().as_millis();
        self.error(ErrorKind::TimedOut, &format!("did not finish in {millis} ms"))
    }

    fn failure(&self, reason: u16, body: Bytes) -> Result<Error> {
        Ok(match reason {
            THREW => decode_thrown(body).map_or_else(identity, |thrown| Error::thrown_by(&self.terms.method, thrown)),
            WRONG_SHAPE if self.terms.expects_stream => self.error(ErrorKind::NoMethod, "returns no stream"),
            WRONG_SHAPE => self.error(ErrorKind::NoMethod, "returns a stream"),
            EXPIRED => self.timed_out(),
            _ => return Err(violation("it has failed a call for no known reason")),
        })
    }
}

/// What the caller does.
impl Client {
    pub fn start(&mut self, terms: NewCall, now: Instant) -> Result<CallId> {
        if self.is_closing {
            return Err(closed("the client is closed"));
        }
        if self.waiting.len() >= MOST_WAITING {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("{MOST_WAITING} calls are waiting for a server")));
        }
        let (id, retries_left) = (self.next_id, if terms.is_idempotent { MOST_RETRIES } else { 0 });
        let (requests, replies) = Default::default();
        let place = Place::Waiting;
        let call = Call {
            terms,
            place,
            started: now,
            retries_left,
            lost_with: None,
            requests,
            has_request_ended: false,
            replies,
        };
        self.next_id += 1;
        self.unsettled_calls += 1;
        if let Some(deadline) = call.deadline() {
            self.deadlines.insert((deadline, id));
            if self.deadlines.first() == Some(&(deadline, id)) {
                self.timer.wake();
            }
        }
        self.calls.insert(id, call);
        self.waiting.insert(id);
        self.check_deadline(id, now);
        self.assign_waiting(now);
        Ok(id)
    }

    /// The reply, or the next item of it. Items that came before a failure are read before it.
    pub fn poll_item(&mut self, id: CallId, now: Instant, waker: &Waker) -> Result<Wait<Option<Bytes>>> {
        let deadline = self.check_deadline(id, now);
        let Some(call) = self.calls.get_mut(&id) else { return Ok(Wait::Ready(None)) };
        let item = call.replies.pop();
        if let Place::Sent { session, channel } = call.place {
            call.replies.grant_if_due(&mut self.sessions[session].writer, channel);
        }
        match (item, &call.place) {
            (Some(item), _) => Ok(Wait::Ready(Some(item))),
            (None, Place::Settled(outcome)) => outcome.clone().map(|()| Wait::Ready(None)),
            (None, _) => Ok(call.replies.reader.until(waker, deadline)),
        }
    }

    /// Sends an item of the request, once there is credit.
    pub fn poll_send(&mut self, id: CallId, item: &Body, now: Instant, waker: &Waker) -> Result<Wait<()>> {
        let deadline = self.check_deadline(id, now);
        let call = self.calls.get_mut(&id).ok_or_else(|| closed("the call has been cancelled"))?;
        match call.place {
            Place::Settled(ref outcome) => Err(outcome.clone().err().unwrap_or(closed("the method has finished"))),
            Place::Sent { session, channel } if call.requests.is_left() => {
                let Session { writer, peer_max_bytes, .. } = &mut self.sessions[session];
                call.requests.send(item.clone(), *peer_max_bytes, writer, channel).map(Wait::Ready)
            }
            _ => Ok(call.requests.sender.until(waker, deadline)),
        }
    }

    pub fn end_request(&mut self, id: CallId) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.has_request_ended = true;
        if let Place::Sent { session, channel } = call.place {
            self.sessions[session].writer.send(Head::new(END, channel), Body::EMPTY);
        }
    }

    /// Fails a call for the caller's own reasons, unless it has settled. What is unread is dropped.
    pub fn abort(&mut self, id: CallId, why: Error, now: Instant) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        match call.place {
            Place::Settled(_) => return,
            Place::Waiting => _ = self.waiting.remove(&id),
            Place::Sent { session, channel } => {
                let reason = if why.kind() == ErrorKind::TimedOut { EXPIRED } else { CANCELLED };
                cancel(&mut self.sessions[session], channel, reason);
            }
        }
        call.replies.clear();
        self.settle(id, Err(why));
        self.assign_waiting(now);
    }

    /// Nobody will read its reply.
    pub fn forget(&mut self, id: CallId, now: Instant) {
        if self.calls.get(&id).is_some_and(|call| !matches!(call.place, Place::Settled(_))) {
            self.abort(id, closed("the call has been cancelled"), now);
        }
        self.calls.remove(&id);
    }

    /// Fails the calls whose time is up. It is never ready.
    pub fn poll_timeouts(&mut self, now: Instant, waker: &Waker) -> Wait<()> {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.deadlines.pop_first();
            self.check_deadline(id, now);
        }
        self.timer.until(waker, self.deadlines.first().map(|(at, _)| *at))
    }

    /// Takes no more calls, and is ready when those under way have settled.
    pub fn poll_close(&mut self, waker: &Waker) -> Wait<()> {
        self.is_closing = true;
        if self.unsettled_calls == 0 { Wait::Ready(()) } else { self.closers.wait(waker) }
    }

    pub fn abort_all(&mut self, why: &Error, now: Instant) {
        self.is_closing = true;
        self.waiting.clear();
        for id in self.calls.keys().copied().collect::<Vec<_>>() {
            self.abort(id, why.clone(), now);
        }
    }

    /// The servers that take calls.
    pub fn servers(&self) -> impl Iterator<Item = &Address> {
        self.sessions.iter().filter(|(_, session)| !session.is_draining).map(|(_, session)| &session.address)
    }

    /// Fails the call if its time is up. Otherwise returns when that will be, as things stand.
    fn check_deadline(&mut self, id: CallId, now: Instant) -> Option<Instant> {
        let call = self.calls.get(&id).filter(|call| !matches!(call.place, Place::Settled(_)))?;
        let stranded_since = self.unavailable_since.filter(|_| matches!(call.place, Place::Waiting));
        let deadline = match call.terms.timeout {
            Some(_) => call.deadline()?,
            None => stranded_since?.max(call.started) + UNAVAILABLE_TIME,
        };
        if now < deadline {
            return Some(deadline);
        }
        let why = match (&call.lost_with, call.terms.timeout) {
            (None, timeout) if stranded_since.is_some() => self.unavailable(timeout.unwrap_or(UNAVAILABLE_TIME)),
            (Some(loss), None) => loss.clone(),
            _ => call.timed_out(),
        };
        self.abort(id, why, now);
        None
    }

    fn unavailable(&self, waited: Duration) -> Error {
        let cause = self.last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        let millis = waited.as_millis();
        Error::new(
            ErrorKind::Unavailable,
            format!("no server was connected in {millis} ms, so the call was never sent{cause}"),
        )
    }

    fn settle(&mut self, id: CallId, outcome: Result<()>) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        if let Some(deadline) = call.deadline() {
            self.deadlines.remove(&(deadline, id));
        }
        call.place = Place::Settled(outcome);
        call.terms.frame = Body::EMPTY;
        call.wake();
        self.unsettled_calls -= 1;
        if self.unsettled_calls == 0 {
            self.closers.wake();
        }
    }

    fn assign_waiting(&mut self, now: Instant) {
        while let Some(&id) = self.waiting.first() {
            let with_room = self.sessions.iter().filter(|(_, it)| !it.is_draining && it.channels.len() < it.limit);
            let best = with_room.min_by_key(|(session, it)| (it.channels.len(), *session <= self.turn));
            let Some((session, _)) = best else { return };
            self.turn = session;
            self.waiting.remove(&id);
            if let Err(error) = self.send(id, session, now) {
                self.settle(id, Err(error.at(&self.sessions[session].address)));
            }
        }
    }

    fn send(&mut self, id: CallId, session_id: SessionId, now: Instant) -> Result<()> {
        let (session, Some(call)) = (&mut self.sessions[session_id], self.calls.get_mut(&id)) else { return Ok(()) };
        let method = session.methods.get(&call.terms.method);
        let method = *method.ok_or_else(|| call.error(ErrorKind::NoMethod, "does not exist"))?;
        check_size("request", call.terms.request_bytes, session.peer_max_bytes)?;
        let channel = session.channels.insert(Some(id)) as u32 + 1;
        session.unsettled_calls += 1;
        session.writer.send(Head::new(CALL, channel).with(method), call.frame_at(now));
        if call.has_request_ended {
            session.writer.send(Head::new(END, channel), Body::EMPTY);
        }
        if call.retries_left == 0 {
            call.terms.frame = Body::EMPTY;
        }
        call.place = Place::Sent { session: session_id, channel };
        call.requests.sender.wake();
        Ok(())
    }
}

fn cancel(session: &mut Session, channel: u32, reason: u16) {
    let was_unsent = session.writer.discard(channel).contains(&CALL);
    if was_unsent {
        session.channels.remove(channel as usize - 1);
    } else {
        session.channels[channel as usize - 1] = None;
        session.writer.send(Head::new(CANCEL, channel).with(reason), Body::EMPTY);
    }
    session.unsettled_calls -= 1;
    session.close_if_drained();
}

/// What the connections do. A session's id holds from `add_session` until `handle_close`.
impl Client {
    pub fn add_session(&mut self, address: &Address, open: Open, now: Instant) -> Result<SessionId> {
        let (limit, names) = read_server_additions(open.additions)?;
        let session = self.sessions.insert(Session {
            writer: FrameWriter::default(),
            address: address.clone(),
            methods: names.into_iter().zip(0..=u16::MAX).collect(),
            limit,
            peer_max_bytes: open.max_bytes,
            channels: Slab::new(),
            unsettled_calls: 0,
            is_draining: false,
        });
        self.unavailable_since = None;
        self.assign_waiting(now);
        Ok(session)
    }

    pub fn writer(&mut self, session: SessionId) -> &mut FrameWriter {
        &mut self.sessions[session].writer
    }

    pub fn is_draining(&self, session: SessionId) -> bool {
        self.sessions[session].is_draining
    }

    pub fn handle_frame(&mut self, session_id: SessionId, Frame { head, body }: Frame, now: Instant) -> Result<()> {
        let Head { kind, argument, channel } = head;
        if (kind, channel) == (DRAIN, CONNECTION) {
            self.retire(session_id, now);
            return Ok(());
        }
        let session = &mut self.sessions[session_id];
        let id = session.channels.get((channel as usize).wrapping_sub(1));
        let id = *id.ok_or_else(|| violation("a frame belongs to no call"))?;
        let mut outcome = Ok(());
        if let Some(call) = id.and_then(|id| self.calls.get_mut(&id)) {
            let NewCall { expects_stream, streams_request, .. } = call.terms;
            match (kind, expects_stream) {
                (REPLY, false) | (ITEM, true) => call.replies.push(body)?,
                (END, true) => {}
                (FAILED, _) => outcome = Err(call.failure(argument, body)?.at(&session.address)),
                (CREDIT, _) if streams_request => {
                    call.requests.handle_credit(body, session.writer.queued_bytes_on(channel))?
                }
                _ => return Err(violation("a frame does not suit its call")),
            }
        }
        if matches!(kind, REPLY | FAILED | END) {
            session.writer.discard(channel);
            session.channels.remove(channel as usize - 1);
            session.unsettled_calls -= usize::from(id.is_some());
            session.close_if_drained();
            if let Some(id) = id {
                self.settle(id, outcome);
            }
            self.assign_waiting(now);
        }
        Ok(())
    }

    pub fn retire_all(&mut self, now: Instant) {
        for session in self.sessions.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.retire(session, now);
        }
    }

    /// The session takes no more calls, and closes when those that it has have settled.
    fn retire(&mut self, session: SessionId, now: Instant) {
        self.sessions[session].is_draining = true;
        self.sessions[session].close_if_drained();
        if self.servers().next().is_some() || self.unavailable_since.is_some() {
            return;
        }
        self.unavailable_since = Some(now);
        for id in &self.waiting {
            self.calls.get_mut(id).into_iter().for_each(Call::wake);
        }
    }

    pub fn handle_close(&mut self, session: SessionId, cause: &Error, now: Instant) {
        self.retire(session, now);
        let Session { channels, address, .. } = self.sessions.remove(session);
        for id in channels.into_iter().filter_map(|(_, id)| id) {
            let Some(call) = self.calls.get_mut(&id) else { continue };
            let why = format!("may have run, as its connection was lost: {}", cause.cause());
            let loss = call.error(ErrorKind::Reset, &why).at(&address);
            if call.retries_left == 0 || call.requests.has_sent || call.replies.has_received {
                self.settle(id, Err(loss));
                continue;
            }
            call.retries_left -= 1;
            (call.place, call.started) =
                (Place::Waiting, if call.terms.timeout.is_some() { call.started } else { now });
            call.lost_with = Some(loss);
            call.wake();
            self.waiting.insert(id);
        }
        self.assign_waiting(now);
    }
}
