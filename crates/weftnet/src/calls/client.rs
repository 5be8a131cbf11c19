//! A client: gives each call to the server that the rotation chooses, and holds calls while none has room.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::client_call::{Call, CallId, NewCall, Stage};
use super::client_session::{Session, SessionId};
use super::counts::Totals;
use super::rotation::Rotation;
use super::wire::*;
use crate::channels::{Body, BodyRef, CONNECTION, Frame, Head, Open, Outbox, Wait, Waiter, Waiters};
use crate::error::closed;
use crate::protocol::{Silence, Ticket, violation};
use crate::{Address, Error, ErrorKind, Result};

/// How long a call with no deadline waits while no server is connected.
const UNAVAILABLE_TIME: Duration = Duration::from_secs(10);
const MOST_WAITING: usize = 1 << 20;

#[derive(Default)]
pub struct Client {
    calls: FxHashMap<CallId, Call>,
    next_id: CallId,
    /// The calls that wait while no server has room for any call.
    waiting: BTreeSet<CallId>,
    /// By method and by whether they stream, the calls that wait only because their own method has no room. They hold
    /// up no other method's.
    set_aside: HashMap<(String, bool), BTreeSet<CallId>>,
    sessions: Slab<Session>,
    rotation: Rotation,
    /// When the calls that wait are to have another chance, as a server's rest ends.
    retry_at: Option<Instant>,
    /// The calls that servers have been given, and that have not settled.
    sent_calls: usize,
    /// Since when no server has taken calls.
    unavailable_since: Option<Instant>,
    /// Why the last dial failed.
    pub last_error: Option<Error>,
    /// The user has left every server out, so nothing is being dialled.
    pub has_empty_list: bool,
    unsettled_calls: usize,
    /// Of the unsettled calls that have a timeout. It passes whether or not their callers are asking.
    deadlines: BTreeSet<(Instant, CallId)>,
    timer: Waiter,
    closers: Waiters,
    is_closing: bool,
}

/// What the caller does.
impl Client {
    pub fn start(&mut self, terms: NewCall, now: Instant) -> Result<CallId> {
        if self.is_closing {
            return Err(closed("the client is closed"));
        }
        if self.waiting_calls() >= MOST_WAITING {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("{MOST_WAITING} calls are waiting for a server")));
        }
        let (id, call) = (self.next_id, Call::new(terms, now));
        self.next_id += 1;
        self.unsettled_calls += 1;
        if let Some(deadline) = call.deadline {
            self.deadlines.insert((deadline, id));
            if self.deadlines.first() == Some(&(deadline, id)) {
                self.timer.wake();
            }
        }
        self.calls.insert(id, call);
        self.waiting.insert(id);
        self.check_deadline(id, now);
        // Behind other calls that wait, it would find no room either.
        if self.waiting.len() == 1 {
            self.assign_waiting(now);
        }
        Ok(id)
    }

    /// The reply, or the next item of it. Items that came before a failure are read before it.
    pub fn poll_item(&mut self, id: CallId, now: Instant, waker: &Waker) -> Result<Wait<Option<Bytes>>> {
        let deadline = self.check_deadline(id, now);
        let Some(call) = self.calls.get_mut(&id) else { return Ok(Wait::Ready(None)) };
        let item = call.replies.pop();
        if let Stage::Sent { session, channel } = call.stage {
            call.replies.top_up(&mut self.sessions[session].outbox, channel, i64::MAX);
        }
        match (item, &call.stage) {
            (Some(item), _) => Ok(Wait::Ready(Some(item))),
            (None, Stage::Settled(outcome)) => outcome.clone().map(|()| Wait::Ready(None)),
            (None, _) => Ok(call.replies.reader.until(waker, deadline)),
        }
    }

    /// Sends an item of the request, once there is credit.
    pub fn poll_send(&mut self, id: CallId, item: &Body, now: Instant, waker: &Waker) -> Result<Wait<()>> {
        let deadline = self.check_deadline(id, now);
        let call = self.calls.get_mut(&id).ok_or_else(|| closed("the call has been cancelled"))?;
        match call.stage {
            Stage::Settled(ref outcome) => Err(outcome.clone().err().unwrap_or(closed("the method has finished"))),
            Stage::Sent { session, channel } => {
                let Session { outbox, peer_max_bytes, .. } = &mut self.sessions[session];
                check_size("item", item.len(), *peer_max_bytes)?;
                let is_sent = call.requests.try_send_request(item, outbox, channel);
                Ok(if is_sent { Wait::Ready(()) } else { call.requests.sender.until(waker, deadline) })
            }
            Stage::Waiting => Ok(call.requests.sender.until(waker, deadline)),
        }
    }

    pub fn end_request(&mut self, id: CallId) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.has_request_ended = true;
        if let Stage::Sent { session, channel } = call.stage {
            self.sessions[session].outbox.send(Head::new(END, channel), BodyRef::EMPTY);
        }
    }

    /// Fails a call for the caller's own reasons, unless it has settled. What is unread is dropped.
    pub fn abort(&mut self, id: CallId, why: Error, now: Instant) {
        let expired_on = self.calls.get(&id).filter(|_| why.kind() == ErrorKind::TimedOut).map(|call| &call.stage);
        if let Some(&Stage::Sent { session, .. }) = expired_on {
            self.rotation.note_failure(session, now);
        }
        self.give_up(id, why);
        self.assign_waiting(now);
    }

    fn give_up(&mut self, id: CallId, why: Error) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        match call.stage {
            Stage::Settled(_) => return,
            Stage::Waiting => {
                let is_set_aside = !self.waiting.remove(&id);
                if is_set_aside && let Some(lane) = self.set_aside.get_mut(&lane_of(call)) {
                    lane.remove(&id);
                }
            }
            Stage::Sent { session, channel } => {
                let reason = if why.kind() == ErrorKind::TimedOut { EXPIRED } else { CANCELLED };
                self.sessions[session].cancel(channel, reason);
                self.sessions[session].totals.add(false);
            }
        }
        call.replies.clear();
        self.settle(id, Err(why));
    }

    /// Nobody will read its reply.
    pub fn forget(&mut self, id: CallId, now: Instant) {
        if self.calls.get(&id).is_some_and(|call| !call.is_settled()) {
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
        if self.retry_at.take_if(|at| *at <= now).is_some() {
            self.assign_waiting(now);
        }
        self.timer.until(waker, self.deadlines.first().map(|(at, _)| *at).into_iter().chain(self.retry_at).min())
    }

    /// Takes no more calls, and is ready when those under way have settled.
    pub fn poll_close(&mut self, waker: &Waker) -> Wait<()> {
        self.is_closing = true;
        if self.unsettled_calls == 0 { Wait::Ready(()) } else { self.closers.wait(waker) }
    }

    pub fn abort_all(&mut self, why: &Error) {
        self.is_closing = true;
        for id in self.calls.keys().copied().collect::<Vec<_>>() {
            self.give_up(id, why.clone());
        }
    }

    /// The servers that take calls.
    pub fn servers(&self) -> impl Iterator<Item = &Address> {
        self.sessions.iter().filter(|(_, session)| !session.is_draining()).map(|(_, session)| &session.address)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.iter().map(|(_, session)| session)
    }

    /// The calls that no server has been given yet.
    pub fn waiting_calls(&self) -> usize {
        self.unsettled_calls - self.sent_calls
    }

    /// Fails the call if its time is up. Otherwise returns when that will be, as things stand.
    fn check_deadline(&mut self, id: CallId, now: Instant) -> Option<Instant> {
        let call = self.calls.get_mut(&id).filter(|call| !call.is_settled())?;
        if call.terms.timeout.is_none() {
            return self.check_stranded(id, now);
        }
        let deadline = call.deadline?;
        if now < deadline {
            return Some(deadline);
        }
        if let Some(later) = call.put_off_deadline(now) {
            self.deadlines.remove(&(deadline, id));
            self.deadlines.insert((later, id));
            return Some(later);
        }
        self.abort(id, self.expiry_of(&self.calls[&id]), now);
        None
    }

    fn expiry_of(&self, call: &Call) -> Error {
        match call.stage {
            Stage::Sent { session, channel } => call.timed_out(self.sessions[session].unsent_call(channel).is_none()),
            _ if self.unavailable_since.is_some() && call.lost_with.is_none() => {
                self.unavailable(call.terms.timeout.unwrap_or_default())
            }
            _ => call.timed_out(false),
        }
    }

    /// As `check_deadline`, for a call with no timeout. It gives up only if no server is connected.
    fn check_stranded(&mut self, id: CallId, now: Instant) -> Option<Instant> {
        let call = self.calls.get_mut(&id).filter(|call| matches!(call.stage, Stage::Waiting))?;
        let since = self.unavailable_since?;
        call.stranded.take_if(|stranded| stranded.last_heard() < since);
        let stranded = call.stranded.get_or_insert(Silence::since(now));
        let is_over = stranded.handle_timeout(UNAVAILABLE_TIME, now);
        if !is_over {
            return Some(stranded.next_timeout(UNAVAILABLE_TIME));
        }
        let why = call.lost_with.clone().unwrap_or_else(|| self.unavailable(UNAVAILABLE_TIME));
        self.give_up(id, why);
        None
    }

    fn unavailable(&self, waited: Duration) -> Error {
        let cause = match &self.last_error {
            _ if self.has_empty_list => ": the list of servers is empty".into(),
            Some(error) => format!(": {error}"),
            None => String::new(),
        };
        let millis = waited.as_millis();
        Error::new(
            ErrorKind::Unavailable,
            format!("no server was connected in {millis} ms, so the call was never sent{cause}"),
        )
    }

    fn settle(&mut self, id: CallId, outcome: Result<()>) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        if let Some(deadline) = call.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        self.sent_calls -= usize::from(matches!(call.stage, Stage::Sent { .. }));
        call.stage = Stage::Settled(outcome);
        call.terms.frame = Body::EMPTY;
        call.wake();
        self.unsettled_calls -= 1;
        if self.unsettled_calls == 0 {
            self.closers.wake();
        }
    }

    fn assign_waiting(&mut self, now: Instant) {
        if !self.set_aside.is_empty() {
            let mut set_aside = std::mem::take(&mut self.set_aside);
            set_aside.retain(|_, lane| self.send_from(lane, now).is_some());
            self.set_aside = set_aside;
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        while let Some(id) = self.send_from(&mut waiting, now)
            && self.rotation.has_room(&self.sessions, now)
        {
            waiting.remove(&id);
            self.set_aside.entry(lane_of(&self.calls[&id])).or_default().insert(id);
        }
        self.waiting = waiting;
    }

    /// Sends a line's calls in order. Returns the first that finds no room.
    fn send_from(&mut self, line: &mut BTreeSet<CallId>, now: Instant) -> Option<CallId> {
        while let Some(&id) = line.first() {
            let Some(session) = self.rotation.choose(&self.sessions, &self.calls[&id].terms, self.sent_calls, now)
            else {
                self.time_rest(now);
                return Some(id);
            };
            line.remove(&id);
            self.rotation.note_start();
            if let Err(error) = self.send(id, session, now) {
                self.sessions[session].totals.add(false);
                if error.kind() == ErrorKind::NoMethod {
                    self.rotation.note_failure(session, now);
                }
                self.settle(id, Err(error.at(&self.sessions[session].address)));
            }
        }
        None
    }

    fn time_rest(&mut self, now: Instant) {
        let rest_end = self.rotation.next_rest_end(now);
        if rest_end.is_some_and(|end| self.retry_at.is_none_or(|at| end < at)) {
            self.retry_at = rest_end;
            self.timer.wake();
        }
    }

    fn send(&mut self, id: CallId, session: SessionId, now: Instant) -> Result<()> {
        let Some(call) = self.calls.get_mut(&id) else { return Ok(()) };
        // After a pause, a call can find room before its timer has fired.
        if call.deadline.is_some_and(|deadline| deadline <= now) {
            return Err(call.timed_out(false));
        }
        let channel = self.sessions[session].start(id, call, now)?;
        (call.stage, call.sent_at) = (Stage::Sent { session, channel }, now);
        self.sent_calls += 1;
        call.requests.sender.wake();
        Ok(())
    }
}

fn lane_of(call: &Call) -> (String, bool) {
    (call.terms.method.clone(), call.terms.is_stream())
}

/// What the connections do.
impl Client {
    /// `totals` are those of the server, and stand for the server across its connections.
    pub fn add_session(
        &mut self,
        address: &Address,
        totals: Arc<Totals>,
        outbox: Outbox,
        open: Open,
        now: Instant,
    ) -> Result<SessionId> {
        let session = self.sessions.insert(Session::new(address, totals, outbox, open, now)?);
        self.rotation.add(session, self.sessions[session].is_ready);
        self.unavailable_since = None;
        self.assign_waiting(now);
        Ok(session)
    }

    pub fn handle_sent(&mut self, session: SessionId, tickets: &[Ticket]) {
        self.sessions[session].outbox.handle_sent(tickets);
    }

    pub fn is_draining(&self, session: SessionId) -> bool {
        self.sessions[session].is_draining()
    }

    pub fn handle_frame(&mut self, session_id: SessionId, Frame { head, body }: Frame, now: Instant) -> Result<()> {
        let Head { kind, argument, channel } = head;
        if (kind, channel) == (DRAIN, CONNECTION) {
            self.retire(session_id, now);
            self.assign_waiting(now);
            return Ok(());
        }
        let session = &mut self.sessions[session_id];
        if (kind, channel) == (READY, CONNECTION) {
            session.is_ready = argument != 0;
            self.rotation.set_ready(session_id, session.is_ready);
            self.assign_waiting(now);
            return Ok(());
        }
        let id = session.call_on(channel)?;
        let mut outcome = Ok(());
        if let Some(call) = id.and_then(|id| self.calls.get_mut(&id)) {
            let NewCall { expects_stream, streams_request, .. } = call.terms;
            match (kind, expects_stream) {
                (REPLY, false) | (ITEM, true) => call.replies.push(body)?,
                (END, true) => {}
                (FAILED, _) => outcome = Err(call.failure(argument, body)?.at(&session.address)),
                (CREDIT, _) if streams_request => call.requests.handle_credit(body)?,
                _ => return Err(violation("a frame does not suit its call")),
            }
        }
        if matches!(kind, REPLY | FAILED | END) {
            session.handle_last_frame(channel);
            if let Some((id, call)) = id.and_then(|id| Some((id, self.calls.get(&id)?))) {
                session.totals.add(outcome.is_ok());
                match outcome {
                    Ok(()) => self.rotation.note_success(session_id, &call.terms, now - call.sent_at),
                    Err(_) => self.rotation.note_failure(session_id, now),
                }
                self.settle(id, outcome);
            }
            self.assign_waiting(now);
        }
        Ok(())
    }

    /// The server with these totals finishes its calls, and is then closed.
    pub fn leave(&mut self, server: &Arc<Totals>, now: Instant) {
        let of_server = self.sessions.iter().filter(|(_, session)| Arc::ptr_eq(&session.totals, server));
        for session in of_server.map(|(id, _)| id).collect::<Vec<_>>() {
            self.retire(session, now);
        }
        // Servers that are resting or not ready may be all that is left. The user may be leaving those out next.
        self.retry_at = Some(now);
        self.timer.wake();
    }

    pub fn retire_all(&mut self, now: Instant) {
        for session in self.sessions.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.retire(session, now);
        }
    }

    /// The session takes no more calls, and closes when those that it has have settled.
    fn retire(&mut self, session: SessionId, now: Instant) {
        self.sessions[session].drain();
        self.rotation.remove(session);
        if self.rotation.len() > 0 || self.unavailable_since.is_some() {
            return;
        }
        self.unavailable_since = Some(now);
        for id in self.set_aside.values().flatten().chain(&self.waiting) {
            self.calls.get_mut(id).into_iter().for_each(Call::wake);
        }
    }

    pub fn handle_close(&mut self, session: SessionId, cause: &Error, now: Instant) {
        self.retire(session, now);
        let session = self.sessions.remove(session);
        for (id, channel) in session.calls() {
            let Some(call) = self.calls.get_mut(&id) else { continue };
            match call.handle_loss(session.unsent_call(channel), &session.address, cause) {
                Ok(()) => {
                    self.sent_calls -= 1;
                    self.waiting.insert(id);
                }
                Err(loss) => {
                    session.totals.add(false);
                    self.settle(id, Err(loss));
                }
            }
        }
        self.assign_waiting(now);
    }
}
