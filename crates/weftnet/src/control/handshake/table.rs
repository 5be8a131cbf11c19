//! The handshakes that are unfinished: whom each is for, its deadlines, and how it fails.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::{HandshakeProgress, LinkHandshake, LinkSettings, Opening};
use crate::connection::ConnectionId;
use crate::control::context::{Context, Subject};
use crate::control::listeners::{ListenerEvent, ListenerId, Listeners};
use crate::error::closed;
use crate::link::{LinkRequest, Sleep};
use crate::progress::Timers;
use crate::protocol::{Refusal, Side};
use crate::table::{Id, IdMap, Table};
use crate::{Error, ErrorKind, Result};

/// How long a caller has for its handshake, and how many may be at it for each listener.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const HANDSHAKES: usize = 1024;
/// How long a refused peer has to read why.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

/// A caller that keeps sending must not hold the control plane.
const EVENTS_PER_TURN: usize = 64;

pub type HandshakeId = Id;

/// A handshake, and whom it is for.
pub struct Pending {
    pub link_handshake: LinkHandshake,
    pub joins: Option<ConnectionId>,
    /// The listener that accepted it, or the mesh that dials it.
    pub listener: Option<ListenerId>,
    /// Where its dialler waits.
    pub reply: Option<oneshot::Sender<Result<ConnectionId>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Timer {
    Deadline,
    Probe,
    /// A link has to be looked at, though it has not woken anyone.
    Look,
}

#[derive(Default)]
pub struct Handshakes {
    pending: Table<Pending>,
    /// Each listener's callers, oldest first.
    callers: IdMap<VecDeque<HandshakeId>>,
    timers: Timers<(HandshakeId, Timer)>,
}

impl Handshakes {
    /// `listener` is the listener that accepts the link, or the mesh that dials it.
    pub fn begin(
        &mut self,
        context: &Context,
        (request, settings, opening): (LinkRequest, LinkSettings, Opening),
        joins: Option<ConnectionId>,
        listener: Option<ListenerId>,
        reply: Option<oneshot::Sender<Result<ConnectionId>>>,
    ) -> Result<HandshakeId> {
        let id = self.pending.insert_with(|id| {
            let waker = context.inbox.waker(Subject::Handshake(id));
            Ok(Pending {
                link_handshake: LinkHandshake::open(context, request, settings, opening, waker)?,
                joins,
                listener,
                reply,
            })
        })?;
        if let Some(listener) =
            listener.filter(|_| self.get(id).is_some_and(|it| it.link_handshake.side == Side::Acceptor))
        {
            self.callers.entry(listener).or_default().push_back(id);
            self.timers.set(&(id, Timer::Deadline), Some(context.now + HANDSHAKE_TIME));
        }
        Ok(id)
    }

    pub fn get(&self, id: HandshakeId) -> Option<&Pending> {
        self.pending.get(id)
    }

    pub fn get_mut(&mut self, id: HandshakeId) -> Option<&mut Pending> {
        self.pending.get_mut(id)
    }

    /// Dropping the result closes its links.
    pub fn take(&mut self, id: HandshakeId) -> Option<Pending> {
        let pending = self.pending.remove(id)?;
        [Timer::Deadline, Timer::Probe, Timer::Look].into_iter().for_each(|timer| self.timers.set(&(id, timer), None));
        if let Some((listener, callers)) =
            pending.listener.and_then(|listener| Some((listener, self.callers.get_mut(&listener)?)))
        {
            callers.retain(|other| *other != id);
            if callers.is_empty() {
                self.callers.remove(&listener);
            }
        }
        Some(pending)
    }

    pub fn callers_of(&self, listener: ListenerId) -> VecDeque<HandshakeId> {
        self.callers.get(&listener).cloned().unwrap_or_default()
    }

    pub fn caller_count(&self, listener: ListenerId) -> usize {
        self.callers.get(&listener).map_or(0, VecDeque::len)
    }

    /// The oldest caller makes way, so that callers who stall cannot keep the rest out.
    pub fn make_room(&mut self, listeners: &mut Listeners, listener: ListenerId) {
        let crowded = self.callers.get(&listener).filter(|callers| callers.len() >= HANDSHAKES);
        if let Some(&oldest) = crowded.and_then(VecDeque::front) {
            self.fail(listeners, oldest, Error::new(ErrorKind::Rejected, "too many handshakes are unfinished"));
        }
    }

    /// Handles the events of a handshake's links. Returns true as soon as the peer has been heard, and the link is to be judged.
    pub fn advance(&mut self, context: &Context, listeners: &mut Listeners, id: HandshakeId) -> bool {
        for _ in 0..EVENTS_PER_TURN {
            let next = self.get_mut(id).and_then(|pending| pending.link_handshake.next_progress(context));
            let Some(progress) = next else { break };
            match progress {
                Ok(HandshakeProgress::Waiting) => {}
                Ok(HandshakeProgress::Heard) => return true,
                Ok(HandshakeProgress::Refuse(refusal)) => self.refuse(context, listeners, id, refusal, refusal.error()),
                Err(error) => self.fail(listeners, id, error),
            }
        }
        let Some(Pending { link_handshake, .. }) = self.pending.get_mut(id) else { return false };
        match link_handshake.arm() {
            Sleep::NotYet => link_handshake.waker.wake_by_ref(),
            sleep => self.timers.set(&(id, Timer::Look), sleep.limit().map(|limit| context.now + limit)),
        }
        self.timers.set(&(id, Timer::Probe), link_handshake.probe_deadline());
        false
    }

    /// For a caller that waits for its listener's host, which has a deadline of its own.
    pub fn lift_deadline(&mut self, id: HandshakeId) {
        self.timers.set(&(id, Timer::Deadline), None);
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn handle_timeouts(&mut self, context: &Context, listeners: &mut Listeners) {
        while let Some((id, timer)) = self.timers.pop_due(context.now) {
            let Some(Pending { link_handshake, .. }) = self.pending.get_mut(id) else { continue };
            link_handshake.waker.wake_by_ref();
            let outcome = match timer {
                Timer::Deadline => {
                    Err(Error::new(ErrorKind::TimedOut, "the caller did not finish its handshake in time"))
                }
                Timer::Probe => link_handshake.handle_probe_timeout(context),
                Timer::Look => Ok(()),
            };
            outcome.unwrap_or_else(|error| self.fail(listeners, id, error));
        }
    }

    /// Tells the peer the refusal, and this end the error. The link stays open for a moment, or the peer might never read why.
    pub fn refuse(
        &mut self,
        context: &Context,
        listeners: &mut Listeners,
        id: HandshakeId,
        refusal: Refusal,
        error: Error,
    ) {
        if self.get_mut(id).is_some_and(|pending| pending.link_handshake.send_refusal(context, refusal)) {
            self.report_failure(listeners, id, error);
            self.timers.set(&(id, Timer::Deadline), Some(context.now + REFUSAL_TIME));
        } else {
            self.fail(listeners, id, error);
        }
    }

    /// Has the dialler try again. That is no failure, so the listener's host is not told.
    pub fn refuse_for_now(&mut self, context: &Context, id: HandshakeId) {
        let Some(Pending { link_handshake, .. }) = self.pending.get_mut(id) else { return };
        link_handshake.send_refusal(context, Refusal::RailBusy);
        link_handshake.mark_failed();
        self.timers.set(&(id, Timer::Deadline), Some(context.now + REFUSAL_TIME));
    }

    pub fn fail(&mut self, listeners: &mut Listeners, id: HandshakeId, error: Error) {
        self.report_failure(listeners, id, error);
        self.take(id);
    }

    pub fn abandon(&mut self, listeners: &mut Listeners, id: HandshakeId) {
        self.fail(listeners, id, closed("the handshake was abandoned"));
    }

    pub fn abandon_callers(&mut self, listeners: &mut Listeners, listener: ListenerId) {
        self.callers.remove(&listener).into_iter().flatten().for_each(|id| self.abandon(listeners, id));
    }

    /// Only a handshake's first failure is reported.
    fn report_failure(&mut self, listeners: &mut Listeners, id: HandshakeId, error: Error) {
        let Some(pending) = self.get_mut(id).filter(|pending| !pending.link_handshake.has_failed()) else { return };
        pending.link_handshake.mark_failed();
        let error = error.at(&pending.link_handshake.link.info.remote);
        match (pending.reply.take(), pending.listener) {
            (Some(reply), _) => drop(reply.send(Err(error))),
            (None, Some(listener)) => listeners.report(listener, ListenerEvent::Rejected(error)),
            (None, None) => {}
        }
    }
}
