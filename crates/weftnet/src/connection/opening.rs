//! Takes a link, dialled or accepted, through its handshake, and makes it a connection or a further rail of one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::channel::{Channel, Description, Kind};
use super::engine::Timer;
use super::listening::seen_from_here;
use super::messages::{Messages, broken};
use super::outbox::SendBuffers;
use super::port::Port;
use super::raw::Raw;
use super::{ConnectionOptions, Engine, ListenerNews, Protocol, closed, random};
use crate::endpoint::{Cause, NotPosted, Origin, Receives};
use crate::fabric::{Info, Operation, Request};
use crate::memory::{Buffers, Pool, PoolSize};
use crate::protocol::record::MAX_HEADER;
use crate::protocol::{
    CONTROL_PAGE, Frame, Greeting, HANDSHAKE_PAGE, Handshake, Hello, PAGE_OVERHEAD, RailId, Refusal, Secret, Session,
    Side, Step,
};
use crate::table::Id;
use crate::{Address, Error, ErrorKind, Result};

/// How long a caller has for its handshake, and how many may be at it for each listener.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const HANDSHAKES: usize = 1024;
/// How long a refused peer has to read why.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
const MOST_CREDITS: usize = 128;
/// Receive buffers beyond the credits, for pages that need none.
const SPARE_BUFFERS: usize = 2;
const CREDITS_WITHOUT_A_POOL: usize = 8;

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

/// What a connection keeps until it is handed out.
pub struct Forming {
    pub deadline: Option<Instant>,
    /// Its dialler has yet to call [`Engine::seal`].
    pub is_dialling: bool,
    /// What further rails must prove and match, and the token by which they name it.
    rails: Option<(Secret, Terms, u64)>,
}

/// This end's side of a link.
#[derive(Clone)]
struct Terms {
    options: Arc<ConnectionOptions>,
    hello: Hello,
    /// Its own receive pool, if it has one.
    receives: Option<PoolSize>,
}

enum Stage {
    Connecting,
    Raw(Arc<Pool>),
    Handshaking(Box<Handshake>),
    Admitting(Box<Handshake>, Hello),
    /// It has failed, and waits for its link to close.
    Over,
}

pub struct Opening {
    stage: Stage,
    terms: Terms,
    greeting: Greeting,
    secret: Option<Secret>,
    joins: Option<Id>,
    listener: Option<Id>,
    remote: Address,
    /// A dialler's.
    reply: Option<oneshot::Sender<Result<Id>>>,
    port: Option<Port>,
    deadline: Option<Instant>,
}

impl Engine {
    fn terms(&self, options: &Arc<ConnectionOptions>, info: &Info, rails: usize, listener: Option<Id>) -> Terms {
        let own = options.receive.own_size(&info.limits());
        let shared = self.options.shared_receive.filter(|_| options.receive == Buffers::Shared);
        let page = own
            .or(shared)
            .map_or(0, |size| size.size.next_multiple_of(8) + MAX_HEADER + PAGE_OVERHEAD)
            .max(CONTROL_PAGE);
        let credits = own.map_or(CREDITS_WITHOUT_A_POOL, |size| size.count.min(MOST_CREDITS));
        let roster = listener.and_then(|listener| self.listeners.get(listener)?.roster.as_ref());
        let hello = Hello {
            sends: options.send != Buffers::None,
            receives: options.receive != Buffers::None,
            rails: rails as u8,
            credits: credits as u16,
            page,
            window: options.window as u64,
            max_message: options.max_message,
            timeout: options.patience(),
            member: roster.map(|roster| roster.me),
            metadata: options.metadata.clone(),
        };
        let receives = match options.protocol {
            Protocol::Raw => {
                Some(own.map_or(PoolSize { count: 1, size: 64 }, |size| PoolSize { count: credits, ..size }))
            }
            Protocol::Messages => shared.is_none().then_some(PoolSize { count: credits + SPARE_BUFFERS, size: page }),
        };
        Terms { options: options.clone(), hello, receives }
    }

    fn forming_rails(&self, id: Id) -> Option<&(Secret, Terms, u64)> {
        self.channels.get(id).filter(|channel| channel.ending().is_none())?.forming.as_ref()?.rails.as_ref()
    }

    /// Returns the link, and where its outcome will come. On success that is the connection, which needs
    /// [`Self::seal`] or [`Self::release`].
    pub fn dial(&mut self, info: Info, dial: &Dial) -> Result<(Id, oneshot::Receiver<Result<Id>>)> {
        let (secret, terms, joined_token) = match dial.joins {
            Some(id) => {
                self.forming_rails(id).cloned().map(|(secret, terms, token)| (Some(secret), terms, Some(token)))
            }
            None => Some((dial.options.secret.clone(), self.terms(&dial.options, &info, dial.rails, dial.mesh), None)),
        }
        .ok_or_else(|| closed("the connection is closed"))?;
        let greeting = Greeting::new(random()?, secret.is_some(), dial.rail as u8, joined_token);
        let link = self.begin_opening(Origin::Dial(info), terms, greeting, secret, dial.joins, dial.mesh)?;
        let (reply, outcome) = oneshot::channel();
        self.openings.get_mut(&link).map(|opening| opening.reply = Some(reply));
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
        let is_raw = terms.options.protocol == Protocol::Raw;
        let pages = Handshake::pages(secret.is_some());
        let first = terms
            .receives
            .map(|size| Pool::new(if is_raw { size } else { PoolSize { count: pages, size: HANDSHAKE_PAGE } }))
            .transpose()?;
        let receives = match (terms.receives, self.options.shared_receive) {
            (None, Some(shared)) => Receives::Shared(PoolSize { size: terms.hello.page.max(HANDSHAKE_PAGE), ..shared }),
            (size, _) => Receives::Own { first: first.clone(), depth: pages + size.map_or(0, |size| size.count) },
        };
        let link = self.io.transport.open(origin, &receives, &if is_raw { Vec::new() } else { greeting.encode() })?;
        let remote = self.io.transport.route(link)?.remote.clone();
        let stage = first.filter(|_| is_raw).map_or(Stage::Connecting, Stage::Raw);
        self.tokens.insert(greeting.token, link);
        self.openings.insert(
            link,
            Opening {
                stage,
                terms,
                greeting,
                secret,
                joins,
                listener,
                remote,
                reply: None,
                port: None,
                deadline: None,
            },
        );
        Ok(link)
    }

    pub(super) fn handle_request(&mut self, socket: Id, request: Request) {
        let Some(listener) = self.listener_of(socket) else { return };
        let remote = request.info.destination().map(|remote| Address::of_socket(remote, &request.info.provider()));
        if let Err(error) = self.answer_request(listener, request) {
            self.report(listener, ListenerNews::Rejected(remote.iter().fold(error, Error::at)));
        }
    }

    fn answer_request(&mut self, listener: Id, request: Request) -> Result<()> {
        let Some(listening) = self.listeners.get(listener).filter(|listening| !listening.is_stopped) else {
            return Ok(());
        };
        let is_raw = listening.options.protocol == Protocol::Raw;
        let (fresh, is_full) = (random()?, listening.is_full());
        let own = |engine: &Self| {
            (listening.options.secret.clone(), engine.terms(&listening.options, &request.info, 1, Some(listener)), None)
        };
        let judged = if is_raw {
            let has_room = !is_full && listening.handshakes.len() < listening.admission.max_connections;
            if has_room { Ok((own(self), Greeting::new(fresh, false, 0, None), None)) } else { Err(Refusal::Full) }
        } else {
            Greeting::decode(&request.data).and_then(|theirs| {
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
                request.reject(&refusal.encode());
                return Err(refusal.error());
            }
        };
        // The oldest makes way, so that callers who stall cannot keep the rest out.
        if let Some(&oldest) = listening.handshakes.front().filter(|_| listening.handshakes.len() >= HANDSHAKES) {
            self.fail_opening(oldest, Error::new(ErrorKind::Rejected, "too many handshakes are unfinished"));
        }
        let link = self.begin_opening(Origin::Accept(request), terms, greeting, secret, joins, Some(listener))?;
        self.listeners.get_mut(listener).map(|listening| listening.handshakes.push_back(link));
        self.openings
            .get_mut(&link)
            .zip(handshake)
            .map(|(opening, handshake)| opening.stage = Stage::Handshaking(handshake.into()));
        self.set_deadline(link, Some(HANDSHAKE_TIME));
        Ok(())
    }

    fn set_deadline(&mut self, link: Id, after: Option<Duration>) {
        let Some(opening) = self.openings.get_mut(&link) else { return };
        opening.deadline.take().map(|due| self.timers.remove(&(due, Timer::Opening(link))));
        opening.deadline = after.map(|after| self.io.now + after);
        self.timers.extend(opening.deadline.map(|due| (due, Timer::Opening(link))));
    }

    pub(super) fn handle_connected(&mut self, link: Id, data: &[u8]) {
        let Some(opening) = self.openings.get_mut(&link) else { return };
        let outcome = match &opening.stage {
            Stage::Raw(_) => self.establish(link, None),
            Stage::Connecting => {
                let start =
                    |theirs| Handshake::new(Side::Dialler, opening.secret.clone(), opening.greeting.clone(), theirs);
                Greeting::decode(data).and_then(start).map_err(Refusal::error).and_then(|handshake| {
                    let proof = handshake.start();
                    self.openings.get_mut(&link).map(|opening| opening.stage = Stage::Handshaking(handshake.into()));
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
    fn greet_if_proved(&mut self, link: Id) -> Result<()> {
        let Some(opening) = self.openings.get_mut(&link) else { return Ok(()) };
        let (Stage::Handshaking(handshake) | Stage::Admitting(handshake, _)) = &opening.stage else { return Ok(()) };
        if !handshake.is_proved() {
            return Ok(());
        }
        opening.port =
            Some(Port::open(&mut self.io.transport, opening.greeting.rail.into(), link, opening.terms.receives)?);
        let page = handshake.hello_page(&opening.terms.hello);
        self.send_page(link, &page)
    }

    fn send_page(&mut self, link: Id, page: &[u8]) -> Result<()> {
        let staged = self.io.staging.take(page.len())?;
        staged.fill(page);
        match self.io.transport.post(link, Operation::Send { remote_data: None }, [&staged], 0) {
            Ok(()) => Ok(()),
            Err(NotPosted::Busy) => Err(broken(&Cause::Peer)),
            Err(NotPosted::Failed(error)) => Err(error),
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
            && listening.is_some_and(|listening| listening.admission.is_asked && !listening.is_full());
        let news =
            ListenerNews::Caller { ticket: link, remote: opening.remote.clone(), metadata: theirs.metadata.clone() };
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
        let is_full = joins.is_none()
            && listener.and_then(|listener| self.listeners.get(listener)).is_none_or(|listening| listening.is_full());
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

    fn send_buffers(&mut self, link: Id, options: &ConnectionOptions) -> Result<Option<SendBuffers>> {
        let own = options.send.own_size(&self.io.transport.route(link)?.limits);
        let own = own
            .map(|size| Pool::new(PoolSize { size: size.size.next_multiple_of(8), ..size }.plus(MAX_HEADER)))
            .transpose()?;
        let is_shared = options.send == Buffers::Shared;
        let Some(pool) = own.or_else(|| self.shared_send.clone().filter(|_| is_shared)) else { return Ok(None) };
        self.io.transport.pin(link, &pool)?;
        Ok(Some(SendBuffers::new(pool, is_shared)))
    }

    /// Makes the link a connection, or a rail of one. An acceptor sends its hello last, when nothing more can fail.
    fn establish(&mut self, link: Id, theirs: Option<Hello>) -> Result<()> {
        let Some(opening) = self.openings.get(&link) else { return Ok(()) };
        let (terms, joins, listener, is_dialler) =
            (opening.terms.clone(), opening.joins, opening.listener, opening.reply.is_some());
        let rail = RailId::from(opening.greeting.rail);
        let route = self.io.transport.route(link)?.clone();
        let ours = &terms.hello;
        let (sends, receives) = theirs
            .as_ref()
            .map_or((ours.sends, ours.receives), |theirs| (ours.can_send_to(theirs), theirs.can_send_to(ours)));
        let mut buffers = None;
        if let Some(id) = joins {
            let is_free = self.forming_rails(id).is_some()
                && self.channel(id)?.messages().is_some_and(|messages| messages.session.rails.stats(rail).is_none());
            let pool = self.channel(id)?.buffers.as_ref().map(|buffers| buffers.pool.clone());
            pool.map_or(Ok(()), |pool| self.io.transport.pin(link, &pool))?;
            is_free.then_some(()).ok_or_else(|| closed("the rail came too late for its connection"))?;
        } else if sends {
            buffers = self.send_buffers(link, &terms.options)?;
        }
        if !is_dialler {
            self.greet_if_proved(link)?;
        }

        let Some(mut opening) = self.take_opening(link) else { return Ok(()) };
        let buffer_size =
            terms.options.send.own_size(&route.limits).or(self.options.shared_send).map_or(0, |size| size.size);
        let description = Description {
            local: route.local.clone(),
            remote: route.remote.clone(),
            peer_metadata: theirs.as_ref().map(|theirs| theirs.metadata.clone()).unwrap_or_default(),
            sends,
            receives,
            is_raw: theirs.is_none(),
            sends_from_shared_pool: terms.options.send == Buffers::Shared,
            max_message: theirs.as_ref().map_or(buffer_size, |theirs| theirs.max_message),
            buffer_size,
            member: theirs
                .as_ref()
                .and_then(|theirs| theirs.member)
                .map(|member| seen_from_here(member, &route.remote)),
        };
        let mut forming =
            Forming { deadline: Some(self.io.now + HANDSHAKE_TIME), is_dialling: is_dialler, rails: None };
        let (kind, joining) = match (&opening.stage, theirs) {
            (Stage::Handshaking(handshake) | Stage::Admitting(handshake, _), Some(theirs)) => {
                let has_rails = ours.rails.max(theirs.rails) > 1;
                let joined_terms = Terms { hello: Hello { metadata: Vec::new(), ..ours.clone() }, ..terms.clone() };
                forming.rails = handshake
                    .rail_secret()
                    .filter(|_| has_rails)
                    .map(|secret| (secret, joined_terms, handshake.theirs.token));
                let session = Session::new(ours, &theirs, route.limits.max_message);
                (
                    Kind::Messages(Messages::new(session, !has_rails).into()),
                    Some((handshake.theirs.token, theirs.credits)),
                )
            }
            (Stage::Raw(pool), _) => {
                let max_message = receives.then(|| pool.size().size.min(terms.options.max_message));
                (Kind::Raw(Raw::new(link, pool.clone(), terms.options.window, max_message).into()), None)
            }
            _ => return Err(Refusal::Malformed.error()),
        };
        let new =
            || Channel { is_released: !is_dialler, ..Channel::new(kind, description, buffers, listener, forming) };
        let id = joins.map_or_else(|| self.channels.insert_with(|_| Ok(new())), Ok)?;
        self.owners.insert(link, (id, opening.greeting.token));
        listener.filter(|_| joins.is_none()).map(|listener| self.enter_listener(listener, id));

        let now = self.io.now;
        let channel = self.channel(id)?;
        channel.rails.push((rail, route.remote));
        if let (Some(messages), Some((token, credits)), Some(port)) = (channel.messages(), joining, opening.port.take())
        {
            messages.session.rails.add(rail, token, credits, ours.credits, now);
            messages.ports.push(port);
        }
        if opening.reply.is_some_and(|reply| reply.send(Ok(id)).is_err()) && joins.is_none() {
            self.release(id);
        }
        self.serve(id);
        Ok(())
    }

    /// The dialler has opened all the rails that it will; `missing` are those that failed. A mesh connection belongs
    /// to its listener from here on.
    pub fn seal(&mut self, id: Id, missing: Vec<(RailId, Address)>) {
        self.update(id, |channel| {
            channel.rails.extend(missing);
            channel.is_released = channel.listener.is_some();
            channel.forming.as_mut().map(|forming| forming.is_dialling = false);
            if let Some(messages) = channel.messages().filter(|messages| !messages.is_joined) {
                messages.is_joined = true;
                messages.session.send_control(Frame::Joined);
            }
            // One that has closed already still has messages and an ending for its dialler.
            channel.forming.take_if(|_| channel.listener.is_none());
        });
        if self.channels.get(id).is_some_and(|channel| channel.is_released && channel.is_closed) {
            self.release(id);
        }
    }

    fn take_opening(&mut self, link: Id) -> Option<Opening> {
        self.set_deadline(link, None);
        self.leave_handshakes(link);
        self.openings.remove(&link)
    }

    fn leave_handshakes(&mut self, link: Id) {
        let listening = self.openings.get(&link).and_then(|opening| self.listeners.get_mut(opening.listener?));
        listening.map(|listening| listening.handshakes.retain(|other| *other != link));
    }

    fn report_failure(&mut self, link: Id, error: Error) {
        let Some(opening) = self.openings.get_mut(&link) else { return };
        if matches!(std::mem::replace(&mut opening.stage, Stage::Over), Stage::Over) {
            return;
        }
        let error = error.at(&opening.remote);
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

    pub(super) fn handle_opening_timeout(&mut self, link: Id) {
        self.fail_opening(link, Error::new(ErrorKind::TimedOut, "the caller did not finish its handshake in time"));
    }

    pub(super) fn handle_opening_closed(&mut self, link: Id, cause: &Cause) {
        self.report_failure(link, cause.before_connecting(|data| Refusal::decode(data).map(Refusal::error)));
        self.take_opening(link).map(|opening| self.tokens.remove(&opening.greeting.token));
    }
}
