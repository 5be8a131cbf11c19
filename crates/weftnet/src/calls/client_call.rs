//! One call at its caller, from when it is made until it has been forgotten, on however many connections.

use std::convert::identity;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::client_session::SessionId;
use super::stream::{Credit, ItemQueue};
use super::wire::*;
use crate::channels::Body;
use crate::protocol::{Silence, violation};
use crate::{Address, Error, ErrorKind, Result};

const MOST_RETRIES: u8 = 3;
/// A call that never left is harmless to send again, but its request may be what makes each connection fail.
const MOST_RESENDS: u8 = 8;
/// The most time that a deadline which is noticed late gives to the reading of what came during the pause.
const LONGEST_LOOK: Duration = Duration::from_millis(100);

/// Never used twice, and in the order of the calls.
pub type CallId = u64;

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

impl NewCall {
    pub(super) fn is_stream(&self) -> bool {
        self.expects_stream || self.streams_request
    }
}

pub enum Stage {
    Waiting,
    Sent { session: SessionId, channel: u32 },
    Settled(Result<()>),
}

pub struct Call {
    /// Its frame is emptied when it will not be run again.
    pub terms: NewCall,
    pub stage: Stage,
    started: Instant,
    /// When it was last given to a server.
    pub sent_at: Instant,
    /// When it gives up, if it has a timeout.
    pub deadline: Option<Instant>,
    has_looked: bool,
    /// How long it has waited with no server connected, if it has no timeout.
    pub stranded: Option<Silence>,
    retries_left: u8,
    resends_left: u8,
    /// Set once a connection has been lost on which its method may have run.
    pub lost_with: Option<Error>,
    pub requests: Credit,
    pub has_request_ended: bool,
    /// A plain reply is its only item.
    pub replies: ItemQueue,
}

impl Call {
    pub fn new(terms: NewCall, now: Instant) -> Self {
        Self {
            stage: Stage::Waiting,
            started: now,
            sent_at: now,
            deadline: terms.timeout.and_then(|timeout| now.checked_add(timeout)),
            has_looked: false,
            stranded: None,
            retries_left: if terms.is_idempotent { MOST_RETRIES } else { 0 },
            resends_left: MOST_RESENDS,
            lost_with: None,
            requests: Credit::of_request(),
            has_request_ended: false,
            replies: ItemQueue::of_reply(),
            terms,
        }
    }

    pub fn is_settled(&self) -> bool {
        matches!(self.stage, Stage::Settled(_))
    }

    pub fn wake(&mut self) {
        self.replies.reader.wake();
        self.requests.sender.wake();
    }

    /// For a deadline that has passed. If this program has paused, the reply may have come in time and be unread, so the
    /// deadline is put off once. Returns the new one.
    pub fn put_off_deadline(&mut self, now: Instant) -> Option<Instant> {
        let late = now - self.deadline?;
        if self.has_looked || late.is_zero() || !matches!(self.stage, Stage::Sent { .. }) {
            return None;
        }
        (self.has_looked, self.deadline) = (true, Some(now + late.min(LONGEST_LOOK)));
        self.deadline
    }

    /// Its CALL, with the time that is left.
    pub fn take_frame(&mut self, now: Instant) -> Body {
        let frame = match self.deadline.filter(|_| now > self.started) {
            Some(deadline) => CallHead::with_timeout(&self.terms.frame, deadline.saturating_duration_since(now)),
            None => self.terms.frame.clone(),
        };
        if self.retries_left == 0 {
            self.terms.frame = Body::EMPTY;
        }
        frame
    }

    /// Its connection is lost, and `unsent` is its CALL if that had not wholly left. It fails unless it can wait for
    /// another connection.
    pub fn handle_loss(&mut self, unsent: Option<&Body>, server: &Address, cause: &Error) -> Result<()> {
        let (kind, what) = match unsent {
            Some(_) => (ErrorKind::Unavailable, "has not run, as its connection was lost before the call had left"),
            None => (ErrorKind::Reset, "may have run, as its connection was lost"),
        };
        let loss = self.error(kind, &format!("{what}: {}", cause.cause())).at(server);
        let tries_left = if unsent.is_some() { &mut self.resends_left } else { &mut self.retries_left };
        match unsent {
            Some(frame) => self.terms.frame = frame.clone(),
            None => self.lost_with = Some(loss.clone()),
        }
        if *tries_left == 0 || self.requests.has_sent || self.replies.has_received {
            return Err(self.lost_with.take().unwrap_or(loss));
        }
        *tries_left -= 1;
        self.requests.restart();
        self.stage = Stage::Waiting;
        self.wake();
        Ok(())
    }

    pub fn error(&self, kind: ErrorKind, what: &str) -> Error {
        Error::new(kind, format!("the method {:?} {what}", self.terms.method))
    }

    pub fn timed_out(&self, has_left: bool) -> Error {
        let millis = self.terms.timeout.unwrap_or_default().as_millis();
        let what = match self.stage {
            _ if has_left || self.lost_with.is_some() => format!("did not finish in {millis} ms"),
            Stage::Waiting if millis > 0 => format!(
                "has not run: the call was never sent in {millis} ms, as the server had as many calls under way as it takes"
            ),
            _ => format!("has not run: the call was never sent in {millis} ms"),
        };
        self.error(ErrorKind::TimedOut, &what)
    }

    /// What a FAILED frame means.
    pub fn failure(&self, reason: u16, body: Bytes) -> Result<Error> {
        let remote = |what| {
            decode_thrown(body).map_or_else(identity, |thrown| Error::of_method(&self.terms.method, what, thrown))
        };
        Ok(match reason {
            THREW => remote("threw"),
            BAD_REQUEST => remote("has not run, as the server cannot read the request:"),
            BAD_REPLY => remote("has run, but what it gave cannot be sent:"),
            WRONG_SHAPE if self.terms.expects_stream => self.error(ErrorKind::NoMethod, "returns no stream"),
            WRONG_SHAPE => self.error(ErrorKind::NoMethod, "returns a stream"),
            WRONG_RESULT if self.terms.expects_stream => {
                self.error(ErrorKind::NoMethod, "has run, but returns no stream")
            }
            WRONG_RESULT => self.error(ErrorKind::NoMethod, "has run, but returns a stream"),
            EXPIRED => self.timed_out(true),
            OVERLOADED => self.error(
                ErrorKind::Overloaded,
                "has not run: the server holds too many of its calls, such as those that were given up and still run",
            ),
            _ => return Err(violation("it has failed a call for no known reason")),
        })
    }
}
