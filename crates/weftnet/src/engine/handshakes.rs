//! Starts handshakes, for dials and for callers, and ends those that fail.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::link_handshake::{HandshakeProgress, LinkHandshake};
use super::link_move::{LinkMove, Meeting, MoveStep};
use super::link_settings::LinkSettings;
use super::timers::Timer;
use super::{Engine, ListenerEvent, ListenerId, gone};
use crate::connection::ConnectionId;
use crate::error::closed;
use crate::protocol::{Greeting, Handshake, RailId, Refusal, Side};
use crate::table::IdMap;
use crate::tls::Tls;
use crate::transport::{CloseCause, LinkId, LinkRequest, MovePolicy, OpenEndpoint, SocketId};
use crate::{Address, ConnectionOptions, Error, ErrorKind, Protocol, Result};

/// How long a caller has for its handshake, and how many may be at it for each listener.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const HANDSHAKES: usize = 1024;
/// How long a refused peer has to read why.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

/// What to dial.
#[derive(Clone)]
pub struct Dial {
    pub options: Arc<ConnectionOptions>,
    /// As the user has named it, for its certificate.
    pub host: String,
    pub rail: RailId,
    /// How many rails the connection is to have.
    pub rails: usize,
    /// The connection that this is a further rail of. It may be in use, and the rail one that was lost.
    pub joins: Option<ConnectionId>,
    /// The listener of the mesh member that dials.
    pub mesh: Option<ListenerId>,
}

/// A handshake, and whom it is for.
pub struct Pending {
    pub link_handshake: LinkHandshake,
    pub joins: Option<ConnectionId>,
    /// The listener that accepted it, or the mesh that dials it.
    pub listener: Option<ListenerId>,
    /// Where its dialler waits.
    pub reply: Option<oneshot::Sender<Result<ConnectionId>>>,
}

/// A handshake is known by the link that its ends met on, also after it has moved.
#[derive(Default)]
pub struct Handshakes {
    pending: IdMap<Pending>,
    /// For each link that has been opened to move onto, the one that its ends met on.
    met_on_by_offered: IdMap<LinkId>,
    /// On shared receives, only its cookie says which link a page came by. So these last as long as the links do.
    links_by_cookie: HashMap<u64, LinkId>,
    cookies: IdMap<u64>,
}

impl Handshakes {
    fn insert(&mut self, pending: Pending) -> LinkId {
        let link = pending.link_handshake.link.id;
        if let Some(greeting) = pending.link_handshake.greeting() {
            self.links_by_cookie.insert(greeting.cookie(), link);
            self.cookies.insert(link, greeting.cookie());
        }
        self.pending.insert(link, pending);
        link
    }

    pub fn get(&self, link: LinkId) -> Option<&Pending> {
        self.pending.get(&link)
    }

    pub fn get_mut(&mut self, link: LinkId) -> Option<&mut Pending> {
        self.pending.get_mut(&link)
    }

    pub fn link_with_cookie(&self, cookie: u64) -> Option<LinkId> {
        self.links_by_cookie.get(&cookie).copied()
    }

    /// The handshake that a link's events are for.
    fn handshake_of(&self, link: LinkId) -> LinkId {
        self.met_on_by_offered.get(&link).copied().unwrap_or(link)
    }

    pub fn forget_link(&mut self, link: LinkId) {
        self.met_on_by_offered.remove(&link);
        if let Some(cookie) = self.cookies.remove(&link) {
            self.links_by_cookie.remove(&cookie);
        }
    }
}

/// How a caller is to be answered.
struct AcceptPlan {
    settings: LinkSettings,
    /// `None` on a raw listener.
    handshake: Option<Handshake>,
    joins: Option<ConnectionId>,
}

impl Engine {
    /// Returns the link, and where its outcome will come. On success that is the connection, which needs
    /// [`Self::finish_dialling`] or [`Self::release`].
    pub fn dial(
        &mut self,
        mut request: LinkRequest,
        dial: &Dial,
    ) -> Result<(LinkId, oneshot::Receiver<Result<ConnectionId>>)> {
        // Otherwise a pair of members would get one transport or another, by which of them dialled.
        if request.move_policy == MovePolicy::IfPossible
            && let Some(of_member) = dial.mesh.and_then(|mesh| self.listeners.get(mesh)?.move_policy())
        {
            request.move_policy = of_member.clone();
        }
        let (settings, join_target) = match dial.joins {
            Some(id) => {
                let terms = self.connections.join_terms(id).ok_or_else(gone)?;
                let (mut settings, target) = (terms.settings.clone(), terms.target);
                let connection = self.connection_mut(id)?;
                settings.hello.generation = connection.begin_join(dial.rail)?;
                settings.hello.pages_received = connection.pages_received_on(dial.rail);
                (settings, Some(target))
            }
            None => {
                let member = dial.mesh.and_then(|mesh| self.listeners.get(mesh)?.member());
                (LinkSettings::new(&dial.options, &self.options, &request.capabilities, dial.rails, member), None)
            }
        };
        let link_handshake = if settings.options.protocol == Protocol::Raw {
            LinkHandshake::raw(&mut self.io, request, Side::Dialler, settings)?
        } else {
            let greeting =
                Greeting::new(self.io.platform.random()?, settings.secret.is_some(), dial.rail as u8, join_target)
                    .with_tls(settings.tls_mode());
            LinkHandshake::dial(&mut self.io, request, settings, greeting, &dial.host)?
        };
        let (reply, outcome) = oneshot::channel();
        let link = self.handshakes.insert(Pending {
            link_handshake,
            joins: dial.joins,
            listener: dial.mesh,
            reply: Some(reply),
        });
        Ok((link, outcome))
    }

    pub(super) fn handle_request(&mut self, socket: SocketId, mut request: LinkRequest, data: &[u8]) {
        let answers = |id: &ListenerId| self.listeners.get(*id).is_some_and(|listener| listener.answers(data));
        let Some(listener) = self.listeners.owner_of(socket).filter(answers) else { return };
        let remote = request.remote.clone();
        if let Some(move_policy) = self.listeners.get(listener).and_then(|listener| listener.move_policy_of(socket)) {
            request.move_policy = move_policy.at(&remote);
        }
        let accepted = match self.plan_accept(listener, &request, data) {
            Ok(plan) => self.accept(listener, request, plan),
            Err(refusal) => {
                self.io.transport.reject(request, &refusal.encode());
                Err(refusal.error())
            }
        };
        if let Err(error) = accepted {
            self.listeners.report(listener, ListenerEvent::Rejected(error.at(&remote)));
        }
    }

    fn plan_accept(&self, listener: ListenerId, request: &LinkRequest, data: &[u8]) -> Result<AcceptPlan, Refusal> {
        let listener = self.listeners.get(listener).ok_or(Refusal::NoResources)?;
        let first_rail =
            || LinkSettings::new(&listener.options, &self.options, &request.capabilities, 1, listener.member());
        if listener.options.protocol == Protocol::Raw {
            let has_room = !listener.is_full() && listener.handshakes.len() < listener.admission.max_connections;
            return if has_room {
                Ok(AcceptPlan { settings: first_rail(), handshake: None, joins: None })
            } else {
                Err(Refusal::Full)
            };
        }
        let theirs = Greeting::decode(data)?;
        let (settings, joins) = match theirs.joins() {
            Some(target) if target.listener != listener.name => return Err(Refusal::OtherListener),
            Some(target) => {
                let id = self.connections.find_joinable(target.cookie).ok_or(Refusal::NoSuchConnection)?;
                let terms = self.connections.join_terms(id).filter(|terms| terms.target == target);
                let terms = terms.ok_or(Refusal::NoSuchConnection)?;
                (terms.settings.clone(), Some(id))
            }
            None => (first_rail(), None),
        };
        let random = self.io.platform.random().map_err(|_| Refusal::NoResources)?;
        let mut ours = theirs.answer(random, settings.secret.is_some(), listener.name).with_tls(settings.tls_mode());
        if request.move_policy.required().is_some() {
            ours.demand_move();
        }
        let tls = settings.tls.as_ref().map(Tls::accept).transpose().map_err(|_| Refusal::NoResources)?;
        let handshake = Handshake::new(Side::Acceptor, settings.secret.clone(), tls, ours, theirs)?;
        Ok(AcceptPlan { settings, handshake: Some(handshake), joins })
    }

    fn accept(
        &mut self,
        id: ListenerId,
        request: LinkRequest,
        AcceptPlan { settings, handshake, joins }: AcceptPlan,
    ) -> Result<()> {
        // The oldest makes way, so that callers who stall cannot keep the rest out.
        let crowded = self.listeners.get(id).filter(|listener| listener.handshakes.len() >= HANDSHAKES);
        if let Some(&oldest) = crowded.and_then(|listener| listener.handshakes.front()) {
            self.fail_handshake(oldest, Error::new(ErrorKind::Rejected, "too many handshakes are unfinished"));
        }
        let link_handshake = match handshake {
            Some(handshake) => LinkHandshake::accept(&mut self.io, request, settings, handshake)?,
            None => LinkHandshake::raw(&mut self.io, request, Side::Acceptor, settings)?,
        };
        let link = self.handshakes.insert(Pending { link_handshake, joins, listener: Some(id), reply: None });
        if let Some(listener) = self.listeners.get_mut(id) {
            listener.handshakes.push_back(link);
        }
        self.timers.set(Timer::Handshake(link), self.io.now + HANDSHAKE_TIME);
        Ok(())
    }

    pub(super) fn handle_connected(&mut self, link: LinkId, local: Address, data: &[u8]) {
        let Some(pending) = self.handshakes.get_mut(link) else { return };
        let progress = pending.link_handshake.handle_connected(&mut self.io, local, data);
        self.handle_progress(link, progress);
    }

    pub(super) fn handle_handshake_page(&mut self, link: LinkId, page: &[u8]) {
        let met_on = self.handshakes.handshake_of(link);
        let Some(Pending { link_handshake, .. }) = self.handshakes.get_mut(met_on) else { return };
        let progress = link_handshake.handle_page(&mut self.io, link, page);
        self.handle_progress(met_on, progress);
    }

    pub(super) fn handle_endpoint_opened(&mut self, opened: OpenEndpoint) {
        let met_on = self.handshakes.handshake_of(opened.link.id);
        self.step_move(met_on, |link_move, meeting| link_move.handle_endpoint_opened(meeting, opened));
    }

    pub(super) fn step_move(&mut self, met_on: LinkId, step: impl FnOnce(&mut LinkMove, Meeting) -> Result<MoveStep>) {
        let Some(pending) = self.handshakes.get_mut(met_on) else { return };
        let stepped = pending.link_handshake.step_move(&mut self.io, step);
        self.handle_progress(met_on, stepped.map(|()| HandshakeProgress::Waiting));
    }

    /// Notes the link that a handshake may move onto, and the deadline of its probe.
    fn track_move(&mut self, met_on: LinkId) {
        let Some(Pending { link_handshake, .. }) = self.handshakes.pending.get(&met_on) else { return };
        let links = [Some(link_handshake.link.id), link_handshake.link_move.offered()];
        for offered in links.into_iter().flatten().filter(|link| *link != met_on) {
            self.handshakes.met_on_by_offered.insert(offered, met_on);
        }
        match link_handshake.link_move.probe_deadline().filter(|_| !link_handshake.has_failed()) {
            Some(deadline) => self.timers.set(Timer::Probe(met_on), deadline),
            None => self.timers.cancel(Timer::Probe(met_on)),
        }
    }

    fn handle_progress(&mut self, link: LinkId, progress: Result<HandshakeProgress>) {
        self.track_move(link);
        match progress {
            Ok(HandshakeProgress::Waiting) => {}
            Ok(HandshakeProgress::Heard) => self.admit_or_ask_host(link),
            Ok(HandshakeProgress::Refuse(refusal)) => self.refuse(link, refusal, refusal.error()),
            Err(error) => self.fail_handshake(link, error),
        }
    }

    pub(super) fn handle_handshake_timeout(&mut self, link: LinkId) {
        self.fail_handshake(link, Error::new(ErrorKind::TimedOut, "the caller did not finish its handshake in time"));
    }

    pub(super) fn handle_handshake_closed(&mut self, closed: LinkId, cause: &CloseCause) {
        let link = self.handshakes.handshake_of(closed);
        let Some(Pending { link_handshake, .. }) = self.handshakes.get(link) else { return };
        if link_handshake.link_move.offered() == Some(closed) {
            return self.step_move(link, |link_move, meeting| link_move.handle_offered_closed(meeting, cause));
        }
        // The peer closes the link that they have left as soon as it has finished, which may be before this end has.
        if link_handshake.link.id != closed {
            return;
        }
        let refusal = if let CloseCause::Failed { rejection, .. } = cause { Refusal::decode(rejection) } else { None };
        let own_failure = link_handshake.link_move.own_failure().filter(|_| link_handshake.peer_hello().is_none());
        let error = refusal.map(Refusal::error_when_received).or(own_failure.cloned());
        self.report_failure(link, error.unwrap_or_else(|| cause.error_while_connecting()));
        self.take_handshake(link);
    }

    /// Tells the peer the refusal, and this end the error. The link stays open for a moment, or the peer might never read it.
    pub(super) fn refuse(&mut self, link: LinkId, refusal: Refusal, error: Error) {
        let Some(pending) = self.handshakes.get_mut(link) else { return };
        let is_sent = pending.link_handshake.send_refusal(&mut self.io, refusal);
        if is_sent {
            self.report_failure(link, error);
            self.timers.set(Timer::Handshake(link), self.io.now + REFUSAL_TIME);
        } else {
            self.fail_handshake(link, error);
        }
    }

    /// Has the dialler try again. That is no failure, so the listener's host is not told.
    pub(super) fn refuse_for_now(&mut self, link: LinkId) {
        let Some(Pending { link_handshake, .. }) = self.handshakes.get_mut(link) else { return };
        link_handshake.send_refusal(&mut self.io, Refusal::RailBusy);
        link_handshake.mark_failed();
        self.timers.set(Timer::Handshake(link), self.io.now + REFUSAL_TIME);
    }

    pub(super) fn fail_handshake(&mut self, link: LinkId, error: Error) {
        self.report_failure(link, error);
        self.unlist_handshake(link);
        if let Some(pending) = self.handshakes.get(link) {
            self.io.transport.close(pending.link_handshake.link.id);
        }
    }

    /// Only a handshake's first failure is reported.
    fn report_failure(&mut self, link: LinkId, error: Error) {
        let Some(pending) = self.handshakes.get_mut(link).filter(|pending| !pending.link_handshake.has_failed()) else {
            return;
        };
        pending.link_handshake.mark_failed();
        let error = error.at(&pending.link_handshake.link.remote);
        match (pending.reply.take(), pending.listener) {
            (Some(reply), _) => drop(reply.send(Err(error))),
            (None, Some(listener)) => self.listeners.report(listener, ListenerEvent::Rejected(error)),
            (None, None) => {}
        }
    }

    pub(super) fn take_handshake(&mut self, link: LinkId) -> Option<Pending> {
        self.timers.cancel(Timer::Handshake(link));
        self.timers.cancel(Timer::Probe(link));
        self.unlist_handshake(link);
        let mut pending = self.handshakes.pending.remove(&link)?;
        let LinkHandshake { link, link_move, .. } = &mut pending.link_handshake;
        self.handshakes.met_on_by_offered.remove(&link.id);
        link_move.withdraw_offer(&mut self.io);
        if let Some(met_on) = link_move.met_on() {
            self.io.transport.retire(met_on, link.id);
        }
        Some(pending)
    }

    fn unlist_handshake(&mut self, link: LinkId) {
        if let Some(listener) = self.handshakes.get(link).and_then(|pending| self.listeners.get_mut(pending.listener?))
        {
            listener.handshakes.retain(|other| *other != link);
        }
    }

    /// Whether the peer has yet to answer a dialled link at all.
    pub fn is_unanswered(&self, link: LinkId) -> bool {
        self.handshakes.get(link).is_some_and(|pending| pending.link_handshake.is_unanswered())
    }

    /// Gives up a link whose handshake is unfinished. Any other is left alone.
    pub fn abandon_handshake(&mut self, link: LinkId) {
        if self.handshakes.get(link).is_some() {
            self.fail_handshake(link, closed("the handshake was abandoned"));
        }
    }
}
