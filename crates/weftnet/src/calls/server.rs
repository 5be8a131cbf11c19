//! A server's end of one connection.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

use super::counts::{CallCounts, Totals};
use super::places::{Lane, Places};
use super::reply_budget::{Claim, ReplyBudget, ReplySize};
use super::request_budget::RequestBudget;
use super::stream::{Credit, ItemQueue};
use super::wire::*;
use crate::channels::{Body, BodyRef, CONNECTION, Frame, Head, Outbox, Wait, Waiter};
use crate::error::closed;
use crate::protocol::{Ticket, require, violation};
use crate::{Error, ErrorKind, RemoteError, Result};

/// While the calls whose methods have yet to start hold this much, the connection is not read.
const MOST_UNREAD_CALL_BYTES: usize = 64 << 20;
/// The credit that the request streams of one connection share.
const MOST_UNREAD_ITEM_BYTES: i64 = 64 << 20;

/// What all of a server's connections share.
pub struct ServerTerms {
    /// For each method, whether it streams, how large its replies are, and how its calls have ended.
    methods: Box<[(bool, ReplySize, Totals)]>,
    limit: Option<usize>,
    max_bytes: usize,
}

impl ServerTerms {
    pub fn new(shapes: impl IntoIterator<Item = bool>, limit: Option<usize>, max_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            methods: shapes.into_iter().map(|streams| (streams, ReplySize::default(), Totals::default())).collect(),
            limit,
            max_bytes,
        })
    }

    /// By method, with no call under way. [`Server::add_calls_under_way`] adds those.
    pub fn totals(&self) -> Vec<CallCounts> {
        self.methods.iter().map(|(.., totals)| totals.counts()).collect()
    }
}

/// Names one call, even after its channel has been given to another.
#[derive(Clone, Copy, Debug)]
pub struct CallKey {
    channel: u32,
    serial: u64,
}

/// A call whose method is to be run after [`Server::poll_start`]. Its channel is in use until [`Server::finish`].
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
#[derive(Debug)]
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
    replies: Option<Credit>,
    claim: Claim,
    /// The size of its CALL.
    frame_bytes: usize,
    /// `frame_bytes`, until its method starts or it waits for the request budget.
    unread_bytes: usize,
    /// The memory that its request takes, from when its method starts.
    held_bytes: usize,
    has_started: bool,
    has_replied: bool,
    starter: Waiter,
}

impl Served {
    /// A method has one budget for its first replies, and one for the later items of its streams. Calls that wait behind a
    /// concurrency limit hold their claims, so in one budget they would starve the stream that they wait for.
    fn budget_key(&self) -> (u16, bool) {
        (self.lane.method, self.has_replied)
    }

    fn abort(&mut self, why: Error) {
        self.abort.set(why).ok();
        self.requests.iter_mut().for_each(ItemQueue::clear);
        self.replies.iter_mut().for_each(|credit| credit.sender.wake());
        self.starter.wake();
    }

    fn committed(&self) -> i64 {
        self.requests.as_ref().map_or(0, ItemQueue::committed)
    }

    fn check(&mut self, now: Instant) -> Result<()> {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.abort(expired());
        }
        self.abort.get().cloned().map_or(Ok(()), Err)
    }
}

const FINISHED: &str = "the method has finished";

/// Whether a call's `abort` says only that its method has returned.
pub fn is_ordinary_end(abort: &Error) -> bool {
    abort.cause() == FINISHED
}

pub fn expired() -> Error {
    Error::new(ErrorKind::TimedOut, "the caller's deadline has passed")
}

/// What a connection's calls share.
struct Shared {
    terms: Arc<ServerTerms>,
    outbox: Outbox,
    budgets: FxHashMap<(u16, bool), ReplyBudget>,
    requests: RequestBudget,
    unread_call_bytes: usize,
    spare_item_bytes: i64,
}

impl Shared {
    fn poll_claim(&mut self, call: &mut Served, now: Instant, waker: &Waker) -> Wait<()> {
        let (method, budget) = (call.lane.method, self.budgets.entry(call.budget_key()).or_default());
        let size = &self.terms.methods[usize::from(method)].1;
        match budget.poll_claim(&mut call.claim, (method, size), &self.outbox, now, waker) {
            Wait::Until(time) => call.starter.until(waker, time.into_iter().chain(call.deadline).min()),
            ready => ready,
        }
    }

    /// Sends a frame that the call has had its claim for.
    fn reply(&mut self, call: &mut Served, head: Head, body: &Body) {
        let method = call.lane.method;
        if matches!(head.kind, REPLY | ITEM) {
            self.terms.methods[usize::from(method)].1.note(body.len());
        }
        self.outbox.send_for(Some(method), head, body.into());
        self.release_claim(call);
        call.has_replied = true;
    }

    fn release_claim(&mut self, call: &mut Served) {
        self.budgets.entry(call.budget_key()).or_default().release(&mut call.claim);
    }

    fn set_unread(&mut self, call: &mut Served, bytes: usize) {
        let was_full = self.unread_call_bytes >= MOST_UNREAD_CALL_BYTES;
        self.unread_call_bytes = self.unread_call_bytes + bytes - std::mem::replace(&mut call.unread_bytes, bytes);
        if was_full != (self.unread_call_bytes >= MOST_UNREAD_CALL_BYTES) {
            self.outbox.link.set_paused(!was_full);
        }
    }

    /// Runs `change`, and then gives the call's request stream the credit that is due.
    fn update<T>(&mut self, channel: u32, call: &mut Served, change: impl FnOnce(&mut Served) -> T) -> T {
        self.spare_item_bytes += call.committed();
        let (result, spare) = (change(call), self.spare_item_bytes - call.committed());
        call.requests.iter_mut().for_each(|items| items.top_up(&mut self.outbox, channel, spare));
        self.spare_item_bytes -= call.committed();
        result
    }
}

pub struct Server {
    shared: Shared,
    places: Places,
    peer_max_bytes: usize,
    calls: FxHashMap<u32, Served>,
    next_serial: u64,
}

fn find(calls: &mut FxHashMap<u32, Served>, key: CallKey) -> Result<&mut Served> {
    calls.get_mut(&key.channel).filter(|call| call.serial == key.serial).ok_or_else(|| closed(FINISHED))
}

impl Server {
    pub fn new(terms: Arc<ServerTerms>, outbox: Outbox, peer_max_bytes: usize) -> Self {
        let (places, (budgets, calls)) = (Places::new(terms.limit), Default::default());
        let requests = RequestBudget::new(terms.methods.len(), terms.max_bytes);
        let shared =
            Shared { terms, outbox, budgets, requests, unread_call_bytes: 0, spare_item_bytes: MOST_UNREAD_ITEM_BYTES };
        Self { shared, places, peer_max_bytes, calls, next_serial: 0 }
    }

    /// The calls whose last frames have not left.
    pub fn count_unanswered(&self) -> usize {
        self.places.len() + self.shared.outbox.count(&[REPLY, FAILED, END])
    }

    /// `counts` is by method.
    pub fn add_calls_under_way(&self, counts: &mut [CallCounts]) {
        for call in self.calls.values() {
            let counts = &mut counts[usize::from(call.lane.method)];
            *if call.has_started { &mut counts.running } else { &mut counts.waiting } += 1;
        }
    }

    pub fn send_ready(&mut self, is_ready: bool) {
        self.shared.outbox.send(Head::new(READY, CONNECTION).with(is_ready.into()), BodyRef::EMPTY);
    }

    /// Asks the client to close the connection when its calls have settled.
    pub fn drain(&mut self) {
        self.shared.outbox.send(Head::new(DRAIN, CONNECTION), BodyRef::EMPTY);
    }

    /// A call's deadline counts from `arrived_at`.
    pub fn handle_frame(&mut self, Frame { head, body }: Frame, arrived_at: Instant) -> Result<Option<Started>> {
        let (Head { kind, argument, channel }, outbox) = (head, &mut self.shared.outbox);
        outbox.check_backlog()?;
        require((1..=self.places.capacity()).contains(&(channel as usize)), "a call is past the limit")?;
        if kind == CALL {
            return self.accept(head, body, arrived_at);
        }
        let has_withdrawn = kind == CANCEL && outbox.withdraw(channel).is_some();
        let Some(call) = self.calls.get_mut(&channel) else {
            // The method has finished, and its last frame was among those withdrawn.
            if has_withdrawn {
                outbox.send(Head::new(FAILED, channel).with(CANCELLED), BodyRef::EMPTY);
            }
            return Ok(None);
        };
        self.shared.update(channel, call, |call| {
            match (kind, &mut call.requests, &mut call.replies) {
                (CANCEL, ..) if argument == EXPIRED => call.abort(expired()),
                (CANCEL, ..) => call.abort(closed("the caller has cancelled the call")),
                (ITEM, Some(items), _) => items.push(body)?,
                (NEED, Some(items), _) => items.handle_need(body)?,
                (END, Some(items), _) => items.end(),
                (CREDIT, _, Some(credit)) => credit.handle_credit(body)?,
                _ => return Err(violation("a frame does not suit its call")),
            }
            Ok(None)
        })
    }

    fn accept(
        &mut self,
        Head { argument, channel, .. }: Head,
        mut request: Bytes,
        arrived_at: Instant,
    ) -> Result<Option<Started>> {
        let frame_bytes = request.len();
        let (method, head, terms) = (usize::from(argument), CallHead::decode(&mut request)?, &self.shared.terms);
        let &(streams, _, ref totals) =
            terms.methods.get(method).ok_or_else(|| violation("it has called a method that is not listed"))?;
        let lane = Lane { method: argument, is_stream: head.expects_stream || head.streams_request };
        require(!self.calls.contains_key(&channel), "it has called on a channel in use")?;
        require(request.len() <= largest_value(terms.max_bytes), "a request is too large")?;
        require(self.places.has_room_in(lane), "a call is past the limit")?;
        if streams != head.expects_stream {
            totals.add(false);
            self.shared.outbox.send(Head::new(FAILED, channel).with(WRONG_SHAPE), BodyRef::EMPTY);
            return Ok(None);
        }
        self.places.take(lane);
        self.next_serial += 1;
        let (serial, deadline, abort) =
            (self.next_serial, head.timeout.map(|timeout| arrived_at + timeout), Arc::default());
        let mut call = Served {
            serial,
            lane,
            deadline,
            abort: Arc::clone(&abort),
            requests: head.streams_request.then(ItemQueue::of_request),
            replies: streams.then(Credit::of_reply),
            claim: Claim::None,
            frame_bytes,
            unread_bytes: 0,
            held_bytes: 0,
            has_started: false,
            has_replied: false,
            starter: Waiter::default(),
        };
        self.shared.set_unread(&mut call, frame_bytes);
        self.shared.update(channel, &mut call, |_| ());
        self.calls.insert(channel, call);
        Ok(Some(Started { key: CallKey { channel, serial }, method, head, request, deadline, abort }))
    }

    /// Is ready when the method may run, and fails if the call has been given up.
    pub fn poll_start(&mut self, key: CallKey, now: Instant, waker: &Waker) -> Result<Wait<()>> {
        let call = find(&mut self.calls, key)?;
        self.shared.update(key.channel, call, |call| call.check(now))?;
        let method = call.lane.method;
        if !self.shared.requests.admits(method, key.serial) {
            // The running calls may need the claim, or the place in its line, in order to finish.
            self.shared.release_claim(call);
            if !self.shared.requests.join_line(method, key.serial, call.frame_bytes, waker) {
                call.abort.set(Error::new(ErrorKind::Overloaded, "too many requests are waiting")).ok();
            }
            self.shared.set_unread(call, 0);
            return call.check(now).map(|()| call.starter.until(waker, call.deadline));
        }
        let claimed = self.shared.poll_claim(call, now, waker);
        if matches!(claimed, Wait::Ready(())) {
            call.has_started = true;
            self.shared.requests.hold(method, &mut call.held_bytes, call.frame_bytes);
            self.shared.requests.leave_line(method, key.serial);
            self.shared.set_unread(call, 0);
        }
        Ok(claimed)
    }

    /// The call's request has been decoded, and takes so much memory until the call finishes.
    pub fn hold_request(&mut self, key: CallKey, footprint: usize) {
        if let Ok(call) = find(&mut self.calls, key) {
            self.shared.requests.hold(call.lane.method, &mut call.held_bytes, footprint);
        }
    }

    /// The next item of a streamed request.
    pub fn poll_item(&mut self, key: CallKey, now: Instant, waker: &Waker) -> Result<Wait<Option<Bytes>>> {
        self.shared.update(key.channel, find(&mut self.calls, key)?, |call| {
            call.check(now)?;
            let Some(items) = &mut call.requests else { return Ok(Wait::Ready(None)) };
            let item = items.pop();
            Ok(if item.is_some() || items.has_ended {
                Wait::Ready(item)
            } else {
                items.reader.until(waker, call.deadline)
            })
        })
    }

    /// Sends an item of the reply, once there is credit and the connection has room.
    pub fn poll_send(&mut self, key: CallKey, item: &Body, now: Instant, waker: &Waker) -> Result<Wait<()>> {
        let call = find(&mut self.calls, key)?;
        self.shared.update(key.channel, call, |call| call.check(now))?;
        check_size("item", item.len(), self.peer_max_bytes)?;
        let credit = call.replies.as_mut().ok_or_else(|| closed("the method does not stream"))?;
        if !credit.has_some() {
            return Ok(credit.sender.until(waker, call.deadline));
        }
        let claimed = self.shared.poll_claim(call, now, waker);
        if matches!(claimed, Wait::Ready(())) {
            call.replies.iter_mut().for_each(|credit| credit.spend(item.len()));
            self.shared.reply(call, Head::new(ITEM, key.channel), item);
        }
        Ok(claimed)
    }

    /// A send of an item has been given up while it waited. It must not keep its place in the line.
    pub fn cancel_send(&mut self, key: CallKey) {
        if let Some(call) = find(&mut self.calls, key).ok().filter(|call| call.claim != Claim::Held) {
            self.shared.release_claim(call);
        }
    }

    /// The method has returned its reply, or `None` at the end of its stream.
    pub fn finish(&mut self, key: CallKey, outcome: Result<Option<Body>, Failure>, now: Instant) {
        let Some(mut call) = find(&mut self.calls, key).is_ok().then(|| self.calls.remove(&key.channel)).flatten()
        else {
            return;
        };
        self.shared.spare_item_bytes += call.committed();
        self.shared.set_unread(&mut call, 0);
        self.shared.requests.leave_line(call.lane.method, key.serial);
        self.shared.requests.hold(call.lane.method, &mut call.held_bytes, 0);
        self.places.free(call.lane);
        let aborted = call.check(now).err();
        call.abort(closed(FINISHED));
        let outcome = outcome.and_then(|reply| {
            check_size("reply", reply.as_ref().map_or(0, Body::len), self.peer_max_bytes).map_err(Failure::BadReply)?;
            Ok(reply)
        });
        let (kind, reason, body) = match (aborted, outcome) {
            (Some(why), _) if why.kind() == ErrorKind::Overloaded => (FAILED, OVERLOADED, Body::EMPTY),
            (Some(why), _) => {
                (FAILED, if why.kind() == ErrorKind::TimedOut { EXPIRED } else { CANCELLED }, Body::EMPTY)
            }
            (None, Ok(Some(reply))) => (REPLY, 0, reply),
            (None, Ok(None)) => (END, 0, Body::EMPTY),
            (None, Err(Failure::Threw(thrown))) => (FAILED, THREW, encode_thrown(&thrown)),
            (None, Err(Failure::BadRequest(why))) => (FAILED, BAD_REQUEST, encode_thrown(&why.into())),
            (None, Err(Failure::BadReply(why))) => (FAILED, BAD_REPLY, encode_thrown(&why.into())),
        };
        self.shared.terms.methods[usize::from(call.lane.method)].2.add(kind != FAILED);
        self.shared.reply(&mut call, Head::new(kind, key.channel).with(reason), &body);
    }

    pub fn handle_sent(&mut self, tickets: &[Ticket]) {
        self.shared.outbox.handle_sent(tickets);
        self.shared.budgets.values().for_each(ReplyBudget::wake_first);
    }

    /// What was queued is let go of, and what the methods still return goes nowhere.
    pub fn handle_close(&mut self) {
        self.shared.outbox.handle_close();
        for call in self.calls.values_mut() {
            call.abort(Error::new(ErrorKind::Reset, "the caller's connection is lost"));
        }
    }
}
