//! Takes a link, dialled or accepted, through its handshake.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::engine::Timer;
use super::establishing::Terms;
use super::port::Port;
use super::{ConnectionOptions, Engine, ListenerNews, Protocol, closed, random};
use crate::memory::{Buffers, Pool, PoolSize};
use crate::protocol::{Greeting, HANDSHAKE_PAGE, Handshake, Hello, RailId, Refusal, Secret, Side, Step};
use crate::table::Id;
use crate::transport::{CloseCause, Link, Origin, PostError, RawLink, Receives};
use crate::{Address, Error, ErrorKind, Result};

/// How long a caller has for its handshake, and how many may be at it for each listener.
pub const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const HANDSHAKES: usize = 1024;
/// How long a refused peer has to read why.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

/// What to dial.
#[derive(Clone)]
pub struct Dial {
    pub options: Arc<ConnectionOptions>,
    pub rail: RailId,
    pub rails: usize,
    /// The connection that this is a further rail of.
    pub joins: Option<Id>,
    /// The listener of the mesh member that dials.
    pub mesh: Option<Id>,
}

pub enum Stage {
    Connecting,
    Raw(Box<RawLink>),
    Handshaking(Box<Handshake>),
    Admitting(Box<Handshake>, Hello),
    /// It has failed, and waits for its link to close.
    Over,
}

pub struct Opening {
    pub stage: Stage,
    pub terms: Terms,
    pub greeting: Greeting,
    pub secret: Option<Secret>,
    pub joins: Option<Id>,
    pub listener: Option<Id>,
    /// Kept here, as a quick peer's link can be gone before its first events are handled.
    pub route: Link,
    /// A dialler's.
    pub reply: Option<oneshot::Sender<Result<Id>>>,
    pub port: Option<Port>,
    pub deadline: Option<Instant>,
}

impl Engine {
    /// Returns the link, and where its outcome will come. On success that is the connection, which needs
    /// [`Self::seal`] or [`Self::release`].
    pub fn dial(&mut self, origin: Origin, dial: &Dial) -> Result<(Id, oneshot::Receiver<Result<Id>>)> {
        let (secret, terms, joined_token) = match dial.joins {
            Some(id) => {
                self.forming_rails(id).cloned().map(|(secret, terms, token)| (Some(secret), terms, Some(token)))
            }
            None => Some((
                dial.options.secret.clone(),
                self.terms(&dial.options, &origin.capabilities, dial.rails, dial.mesh),
                None,
            )),
        }
        .ok_or_else(|| closed("the connection is closed"))?;
        let greeting = Greeting::new(random()?, secret.is_some(), dial.rail as u8, joined_token);
        let link = self.begin_opening(origin, terms, greeting, secret, dial.joins, dial.mesh)?;
        let (reply, outcome) = oneshot::channel();
        if let Some(opening) = self.openings.get_mut(&link) {
            opening.reply = Some(reply);
        }
        Ok((link, outcome))
    }

    /// Until the peer is proved, only a few small buffers are posted.
    fn begin_opening(
        &mut self,
        origin: Origin,
        terms: Terms,
        greeting: Greeting,
        secret: Option<Secret>,
        joins: Option<Id>,
        listener: Option<Id>,
    ) -> Result<Id> {
        let transport = &mut *self.io.transport;
        let (route, stage) = if terms.options.protocol == Protocol::Raw {
            let raw = RawLink::open(transport, origin, terms.receives.map_or(Buffers::None, Buffers::Own), None)?;
            (raw.link.clone(), Stage::Raw(raw.into()))
        } else {
            Port::check_device(&origin.capabilities)?;
            let pages = Handshake::pages(secret.is_some());
            let receives = match (terms.receives, self.options.shared_receive) {
                (None, Some(shared)) => {
                    Receives::Shared(PoolSize { size: terms.hello.page.max(HANDSHAKE_PAGE), ..shared })
                }
                (size, _) => Receives::Own {
                    first: Pool::new(PoolSize { count: pages, size: HANDSHAKE_PAGE })?,
                    depth: pages + size.map_or(0, |size| size.count),
                },
            };
            (transport.open(origin, &receives, &greeting.encode())?, Stage::Connecting)
        };
        let link = route.id;
        self.tokens.insert(greeting.token, link);
        self.openings.insert(
            link,
            Opening { stage, terms, greeting, secret, joins, listener, route, reply: None, port: None, deadline: None },
        );
        Ok(link)
    }

    pub(super) fn handle_request(&mut self, socket: Id, origin: Origin, data: &[u8]) {
        let Some(listener) = self.listener_of(socket) else { return };
        let remote = origin.remote.clone();
        if let Err(error) = self.answer_request(listener, origin, data) {
            self.report(listener, ListenerNews::Rejected(error.at(&remote)));
        }
    }

    fn answer_request(&mut self, listener: Id, origin: Origin, data: &[u8]) -> Result<()> {
        let Some(listening) = self.listeners.get(listener).filter(|listening| !listening.is_stopped) else {
            return Ok(());
        };
        let is_raw = listening.options.protocol == Protocol::Raw;
        let (fresh, is_full) = (random()?, listening.is_full());
        let own = |engine: &Self| {
            (
                listening.options.secret.clone(),
                engine.terms(&listening.options, &origin.capabilities, 1, Some(listener)),
                None,
            )
        };
        let judged = if is_raw {
            let has_room = !is_full && listening.handshakes.len() < listening.admission.max_connections;
            if has_room { Ok((own(self), Greeting::new(fresh, false, 0, None), None)) } else { Err(Refusal::Full) }
        } else {
            Greeting::decode(data).and_then(|theirs| {
                let joined = theirs.joins.map(|token| {
                    let (id, _) = *self.owners.get(self.tokens.get(&token)?)?;
                    self.forming_rails(id).cloned().map(|(secret, terms, _)| (Some(secret), terms, Some(id)))
                });
                let (secret, terms, joins) =
                    joined.unwrap_or_else(|| Some(own(self))).ok_or(Refusal::NoSuchConnection)?;
                let ours = Greeting::new(fresh, secret.is_some(), theirs.rail, None);
                let handshake = Handshake::new(Side::Acceptor, secret.clone(), ours.clone(), theirs)?;
                Ok(((secret, terms, joins), ours, Some(handshake)))
            })
        };
        let ((secret, terms, joins), greeting, handshake) = match judged {
            Ok(judged) => judged,
            Err(refusal) => {
                self.io.transport.reject(origin, &refusal.encode());
                return Err(refusal.error());
            }
        };
        // The oldest makes way, so that callers who stall cannot keep the rest out.
        if let Some(&oldest) = listening.handshakes.front().filter(|_| listening.handshakes.len() >= HANDSHAKES) {
            self.fail_opening(oldest, Error::new(ErrorKind::Rejected, "too many handshakes are unfinished"));
        }
        let link = self.begin_opening(origin, terms, greeting, secret, joins, Some(listener))?;
        if let Some(listening) = self.listeners.get_mut(listener) {
            listening.handshakes.push_back(link)
        }
        if let (Some(opening), Some(handshake)) = (self.openings.get_mut(&link), handshake) {
            opening.stage = Stage::Handshaking(handshake.into());
        }
        self.set_deadline(link, Some(HANDSHAKE_TIME));
        Ok(())
    }

    fn set_deadline(&mut self, link: Id, after: Option<Duration>) {
        let Some(opening) = self.openings.get_mut(&link) else { return };
        opening.deadline.take().map(|due| self.timers.remove(&(due, Timer::Opening(link))));
        opening.deadline = after.map(|after| self.io.now + after);
        self.timers.extend(opening.deadline.map(|due| (due, Timer::Opening(link))));
    }

    pub(super) fn handle_connected(&mut self, link: Id, local: Address, data: &[u8]) {
        let Some(opening) = self.openings.get_mut(&link) else { return };
        opening.route.local = local;
        let outcome = match &opening.stage {
            Stage::Raw(_) => self.establish(link, None),
            Stage::Connecting => {
                let start =
                    |theirs| Handshake::new(Side::Dialler, opening.secret.clone(), opening.greeting.clone(), theirs);
                Greeting::decode(data).and_then(start).map_err(Refusal::error).and_then(|handshake| {
                    let proof = handshake.start();
                    if let Some(opening) = self.openings.get_mut(&link) {
                        opening.stage = Stage::Handshaking(handshake.into());
                    }
                    proof.map_or(Ok(()), |proof| self.send_page(link, &proof))?;
                    self.greet_if_proved(link)
                })
            }
            _ => Ok(()),
        };
        outcome.unwrap_or_else(|error| self.fail_opening(link, error));
    }

    pub(super) fn handle_opening_page(&mut self, link: Id, page: &[u8]) {
        let Some(opening) = self.openings.get_mut(&link) else { return };
        let step = match &mut opening.stage {
            Stage::Handshaking(handshake) => handshake.handle_page(page),
            Stage::Over => return,
            _ => Err(Refusal::Malformed.error()),
        };
        let outcome = step.and_then(|step| match step {
            Step::Refuse(refusal) => self.refuse(link, refusal),
            Step::Proved(Some(proof)) => self.send_page(link, &proof),
            Step::Proved(None) => self.greet_if_proved(link),
            Step::Hello(theirs) => self.consider(link, theirs),
        });
        outcome.unwrap_or_else(|error| self.fail_opening(link, error));
    }

    /// Posts the link's real receive buffers, and sends this end's hello.
    pub(super) fn greet_if_proved(&mut self, link: Id) -> Result<()> {
        let Some(opening) = self.openings.get_mut(&link) else { return Ok(()) };
        let (Stage::Handshaking(handshake) | Stage::Admitting(handshake, _)) = &opening.stage else { return Ok(()) };
        if !handshake.is_proved() {
            return Ok(());
        }
        opening.port = Some(Port::open(
            &mut *self.io.transport,
            opening.greeting.rail.into(),
            opening.route.clone(),
            opening.terms.receives,
        )?);
        let page = handshake.hello_page(&opening.terms.hello);
        self.send_page(link, &page)
    }

    fn send_page(&mut self, link: Id, page: &[u8]) -> Result<()> {
        let staged = self.io.staging.take(page.len())?.into_copy_of(page.into());
        match self.io.transport.send(link, &[&staged], None, 0) {
            Ok(()) => Ok(()),
            Err(PostError::Busy) => Err(CloseCause::Peer.error_once_open()),
            Err(PostError::Failed(error)) => Err(error),
        }
    }

    fn consider(&mut self, link: Id, theirs: Hello) -> Result<()> {
        let Some(opening) = self.openings.get_mut(&link) else { return Ok(()) };
        let ours = &opening.terms.hello;
        if !ours.can_send_to(&theirs) && !theirs.can_send_to(ours) {
            return self.refuse(link, Refusal::Capability);
        }
        if ours.member.is_some() != theirs.member.is_some() {
            return self.refuse(link, Refusal::Mesh);
        }
        if opening.reply.is_some() {
            return self.establish(link, Some(theirs));
        }
        let listening = opening.listener.and_then(|listener| self.listeners.get(listener));
        let is_asked = opening.joins.is_none()
            && listening.is_some_and(|listening| {
                listening.admission.is_asked && (theirs.member.is_some() || !listening.is_full())
            });
        let news = ListenerNews::Caller {
            ticket: link,
            remote: opening.route.remote.clone(),
            metadata: theirs.metadata.clone(),
        };
        if let Stage::Handshaking(handshake) = std::mem::replace(&mut opening.stage, Stage::Over) {
            opening.stage = Stage::Admitting(handshake, theirs);
        }
        match opening.listener.filter(|_| is_asked) {
            Some(listener) => {
                self.set_deadline(link, None);
                self.report(listener, news);
            }
            None => self.decide(link, true),
        }
        Ok(())
    }

    /// Answers [`ListenerNews::Caller`].
    pub fn decide(&mut self, ticket: Id, is_admitted: bool) {
        let Some(Opening { stage: Stage::Admitting(_, theirs), listener, joins, .. }) = self.openings.get(&ticket)
        else {
            return;
        };
        let is_full = joins.is_none() && !self.has_place_for(*listener, theirs.member);
        self.io.now = Instant::now();
        let outcome = if is_full || !is_admitted {
            self.refuse(ticket, if is_full { Refusal::Full } else { Refusal::NotAdmitted })
        } else {
            self.establish(ticket, Some(theirs.clone()))
        };
        outcome.unwrap_or_else(|error| {
            let refusal =
                if error.kind() == ErrorKind::Closed { Refusal::NoSuchConnection } else { Refusal::NoResources };
            self.refuse_with(ticket, refusal, error.clone()).unwrap_or_else(|_| self.fail_opening(ticket, error));
        });
    }

    fn refuse(&mut self, link: Id, refusal: Refusal) -> Result<()> {
        self.refuse_with(link, refusal, refusal.error())
    }

    /// The link stays open for a moment, or the peer might never read why.
    fn refuse_with(&mut self, link: Id, refusal: Refusal, error: Error) -> Result<()> {
        if let Some(Stage::Handshaking(handshake) | Stage::Admitting(handshake, _)) =
            self.openings.get(&link).map(|opening| &opening.stage)
        {
            self.send_page(link, &handshake.refusal_page(refusal)).map_err(|_| error.clone())?;
        }
        self.report_failure(link, error);
        self.set_deadline(link, Some(REFUSAL_TIME));
        Ok(())
    }

    pub(super) fn take_opening(&mut self, link: Id) -> Option<Opening> {
        self.set_deadline(link, None);
        self.leave_handshakes(link);
        self.openings.remove(&link)
    }

    fn leave_handshakes(&mut self, link: Id) {
        let listening = self.openings.get(&link).and_then(|opening| self.listeners.get_mut(opening.listener?));
        if let Some(listening) = listening {
            listening.handshakes.retain(|other| *other != link)
        }
    }

    fn report_failure(&mut self, link: Id, error: Error) {
        let Some(opening) = self.openings.get_mut(&link) else { return };
        if matches!(std::mem::replace(&mut opening.stage, Stage::Over), Stage::Over) {
            return;
        }
        let error = error.at(&opening.route.remote);
        match (opening.reply.take(), opening.listener) {
            (Some(reply), _) => drop(reply.send(Err(error))),
            (None, Some(listener)) => self.report(listener, ListenerNews::Rejected(error)),
            (None, None) => {}
        }
    }

    fn fail_opening(&mut self, link: Id, error: Error) {
        self.report_failure(link, error);
        self.leave_handshakes(link);
        self.io.transport.close(link);
    }

    /// Whether the peer has yet to answer a dialled link at all.
    pub fn is_unanswered(&self, link: Id) -> bool {
        self.openings.get(&link).is_some_and(|opening| matches!(opening.stage, Stage::Connecting | Stage::Raw(_)))
    }

    /// Gives up a link whose handshake is unfinished. Any other is left alone.
    pub fn abandon(&mut self, link: Id) {
        if self.openings.contains_key(&link) {
            self.fail_opening(link, closed("the handshake was abandoned"));
        }
    }

    /// The same for a first rail, which may have become a connection that its dialler has not heard of.
    pub fn abandon_dial(&mut self, link: Id) {
        match self.owners.get(&link) {
            Some(&(id, _)) => self.release(id),
            None => self.abandon(link),
        }
    }

    pub(super) fn handle_opening_timeout(&mut self, link: Id) {
        self.fail_opening(link, Error::new(ErrorKind::TimedOut, "the caller did not finish its handshake in time"));
    }

    pub(super) fn handle_opening_closed(&mut self, link: Id, cause: &CloseCause) {
        let refusal = if let CloseCause::Failed { rejection, .. } = cause { Refusal::decode(rejection) } else { None };
        self.report_failure(link, refusal.map_or_else(|| cause.error_while_connecting(), Refusal::error));
        self.take_opening(link).map(|opening| self.tokens.remove(&opening.greeting.token));
    }
}
