//! One link, dialled or accepted, on its way through its handshake.

use std::task::Waker;
use std::time::Instant;

use super::link_move::{LinkMove, Meeting, MoveStep};
use super::pages::{Event, next_event, post_handshake_receives, send_page};
use super::settings::LinkSettings;
use crate::connection::{Join, RailBuffers, RailLink, RawCarrier, Sealing, sealed_capabilities};
use crate::control::context::Context;
use crate::link::{CloseCause, LinkInfo, LinkRequest, MovePolicy, OpenLink, RawLink, Receives, Rest, Routing, Sleep};
use crate::memory::{Buffers, Pool, PoolSize};
use crate::protocol::{Greeting, HANDSHAKE_PAGE, Handshake, Hello, MAX_RAILS, RailTerms, Refusal, Side, Step};
use crate::tls::Exchange;
use crate::{Address, Error, Result};

enum State {
    /// A raw link, which has no handshake.
    Raw(RawLink),
    /// The dialler waits for the acceptor's greeting.
    AwaitingGreeting(Greeting, Option<Box<Exchange>>),
    Handshaking(Handshake),
    /// The peer's hello has come.
    Heard(Handshake, Hello),
    /// It has failed. After a refusal, its link stays open for the peer to read why.
    Failed,
}

/// Where an event has left a handshake.
pub enum HandshakeProgress {
    Waiting,
    /// The peer has said all that it will, so the link can be judged.
    Heard,
    Refuse(Refusal),
}

/// A link whose two ends have agreed.
pub enum Agreed {
    Raw(Box<RawCarrier>),
    Rail(Box<AgreedRail>),
}

pub struct AgreedRail {
    pub link: RailLink,
    pub terms: RailTerms,
    pub handshake: Handshake,
    pub theirs: Hello,
}

/// How a link is to begin.
pub enum Opening {
    Raw(Side),
    /// With the host as the user has named it, for its certificate.
    Dial(Greeting, String),
    Accept(Box<Handshake>),
}

pub struct LinkHandshake {
    /// The one that it speaks on, which a move replaces.
    pub link: OpenLink,
    link_move: LinkMove,
    pub side: Side,
    pub settings: LinkSettings,
    state: State,
    /// Made just before this end's hello is sent.
    rail_buffers: Option<RailBuffers>,
    pub waker: Waker,
}

impl LinkHandshake {
    /// `waker` is woken when [`Self::next_progress`] may have something.
    pub fn open(
        context: &Context,
        request: LinkRequest,
        settings: LinkSettings,
        opening: Opening,
        waker: Waker,
    ) -> Result<Self> {
        let mut move_policy = request.move_policy.clone();
        let (mut link, side, state) = match opening {
            Opening::Raw(side) => {
                move_policy = MovePolicy::Never;
                let (link, raw) = open_raw_link(context, request, &settings)?;
                (link, side, State::Raw(raw))
            }
            Opening::Dial(greeting, host) => {
                let tls = settings.tls.as_ref().map(|tls| tls.dial(&host).map(Box::new)).transpose()?;
                (
                    open_link(context, request, &settings, &greeting)?,
                    Side::Dialler,
                    State::AwaitingGreeting(greeting, tls),
                )
            }
            Opening::Accept(handshake) => (
                open_link(context, request, &settings, &handshake.ours)?,
                Side::Acceptor,
                State::Handshaking(*handshake),
            ),
        };
        link.attach(&waker, &context.poller().doorbells)?;
        waker.wake_by_ref();
        Ok(Self { link, link_move: LinkMove::new(move_policy, side), side, settings, state, rail_buffers: None, waker })
    }

    /// Handles one event of its links. `None` if they have none.
    pub fn next_progress(&mut self, context: &Context) -> Option<Result<HandshakeProgress>> {
        self.link_move.drain_left_link();
        if let Some(event) = self.link_move.offered.as_mut().and_then(next_event) {
            return Some(self.handle_offered_event(context, event));
        }
        Some(match next_event(&mut self.link)? {
            Event::Connected { local, data } => self.handle_connected(context, local, &data),
            Event::Page(page) => self.handle_page(context, &page),
            Event::Closed(cause) => Err(self.error_of_close(&cause)),
            Event::EndpointOpened(_) => Ok(HandshakeProgress::Waiting),
        })
    }

    fn handle_offered_event(&mut self, context: &Context, event: Event) -> Result<HandshakeProgress> {
        match event {
            Event::EndpointOpened(opened) => {
                self.step_move(context, |link_move, meeting| link_move.handle_endpoint_opened(meeting, *opened))?;
            }
            Event::Closed(cause) => {
                self.step_move(context, |link_move, meeting| link_move.handle_offered_closed(meeting, &cause))?;
            }
            Event::Page(page) => {
                self.step_move(context, |link_move, meeting| Ok(link_move.handle_offered_page(meeting, &page)))?;
                // Only the page that moves an acceptor is also the handshake's.
                if self.side == Side::Acceptor && self.link_move.has_moved() {
                    return self.handle_page(context, &page);
                }
            }
            Event::Connected { .. } => {}
        }
        Ok(HandshakeProgress::Waiting)
    }

    fn error_of_close(&self, cause: &CloseCause) -> Error {
        let refusal = if let CloseCause::Failed { rejection, .. } = cause { Refusal::decode(rejection) } else { None };
        let own_failure = self.link_move.own_failure().filter(|_| self.peer_hello().is_none());
        refusal
            .map(Refusal::error_when_received)
            .or(own_failure.cloned())
            .unwrap_or_else(|| cause.error_while_connecting())
    }

    /// Sees that the next event wakes the control plane. Returns how long the handshake may be left alone.
    pub fn arm(&mut self) -> Sleep {
        let links = self.link_move.offered.iter_mut().chain([&mut self.link]);
        links.map(|link| link.arm(Rest::Dormant)).fold(Sleep::UntilWoken, Sleep::and)
    }

    pub fn probe_deadline(&self) -> Option<Instant> {
        self.link_move.probe_deadline().filter(|_| !self.has_failed())
    }

    pub fn handle_probe_timeout(&mut self, context: &Context) -> Result<()> {
        self.step_move(context, LinkMove::handle_probe_timeout)
    }

    pub fn peer_hello(&self) -> Option<&Hello> {
        if let State::Heard(_, theirs) = &self.state { Some(theirs) } else { None }
    }

    /// The rail that the dialler wants this link to be, once the peer has been heard.
    pub fn join(&self) -> Option<Join> {
        let State::Heard(handshake, theirs) = &self.state else { return None };
        let of_dialler = if self.side == Side::Dialler { &self.settings.hello } else { theirs };
        let rail = handshake.greeting_of(Side::Dialler).rail().into();
        Some(Join { rail, generation: of_dialler.generation, pages_received: theirs.pages_received })
    }

    /// Its handshake, once the peer has been heard.
    pub fn heard(&self) -> Option<&Handshake> {
        if let State::Heard(handshake, _) = &self.state { Some(handshake) } else { None }
    }

    /// Its link, with what that can do as a rail.
    pub fn link_as_rail(&self) -> LinkInfo {
        let mut link = self.link.info.clone();
        if let Some(theirs) = self.peer_hello().filter(|_| self.settings.tls.is_some()) {
            link.capabilities = sealed_capabilities(link.capabilities, theirs.max_page);
        }
        link
    }

    /// Whether the peer has yet to answer at all.
    pub fn is_unanswered(&self) -> bool {
        matches!(self.state, State::AwaitingGreeting(..) | State::Raw(_))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed)
    }

    pub fn mark_failed(&mut self) {
        self.state = State::Failed;
    }

    fn handle_connected(&mut self, context: &Context, local: Address, data: &[u8]) -> Result<HandshakeProgress> {
        self.link.info.local = local;
        let (ours, tls) = match &mut self.state {
            State::Raw(_) => return Ok(HandshakeProgress::Heard),
            State::AwaitingGreeting(ours, tls) => (ours.clone(), tls.take().map(|tls| *tls)),
            _ => return Ok(HandshakeProgress::Waiting),
        };
        let theirs = Greeting::decode(data).map_err(Refusal::error)?;
        let mut handshake =
            Handshake::new(Side::Dialler, self.settings.secret.clone(), tls, ours, theirs).map_err(Refusal::error)?;
        let step = handshake.start();
        self.state = State::Handshaking(handshake);
        self.take_step(context, step)
    }

    fn handle_page(&mut self, context: &Context, page: &[u8]) -> Result<HandshakeProgress> {
        if self.has_failed() {
            return Ok(HandshakeProgress::Waiting);
        }
        let State::Handshaking(handshake) = &mut self.state else { return Err(Refusal::Malformed.error()) };
        let step = handshake.handle_page(page)?;
        self.take_step(context, step)
    }

    fn take_step(&mut self, context: &Context, step: Step) -> Result<HandshakeProgress> {
        match step {
            Step::Refuse(refusal) => return Ok(HandshakeProgress::Refuse(refusal)),
            Step::SendTls(page) => self.send_extra_page(context, &page)?,
            Step::SendProof(proof) => send_page(context, &mut self.link, &proof)?,
            Step::Proved => self.step_move(context, LinkMove::start)?,
            Step::Move(request) => {
                self.step_move(context, |link_move, meeting| link_move.handle_request(meeting, request))?
            }
            Step::MoveAnswered(answer) => {
                self.step_move(context, |link_move, meeting| link_move.handle_answer(meeting, answer))?;
            }
            Step::Hello(theirs) => {
                self.link_move.withdraw_offer();
                return Ok(self.handle_hello(theirs));
            }
        }
        Ok(HandshakeProgress::Waiting)
    }

    /// Lets its move take a step, and does what that asks for.
    fn step_move(
        &mut self,
        context: &Context,
        step: impl FnOnce(&mut LinkMove, Meeting) -> Result<MoveStep>,
    ) -> Result<()> {
        let State::Handshaking(handshake) = &mut self.state else { return Ok(()) };
        let (is_first_rail, had_moved) = (!handshake.is_of_further_rail(), self.link_move.has_moved());
        let step = step(&mut self.link_move, Meeting { context, waker: &self.waker, link: &mut self.link, handshake })?;
        if !had_moved && self.link_move.has_moved() && !self.link.info.capabilities.receives_in_place {
            self.settle_on_endpoint(is_first_rail)?;
        }
        match step {
            MoveStep::Wait => Ok(()),
            MoveStep::Send(page) => self.send_extra_page(context, &page),
            MoveStep::SendHello => self.send_hello(context),
        }
    }

    fn settle_on_endpoint(&mut self, is_first_rail: bool) -> Result<()> {
        self.settings.adapt_to_endpoint(&self.link.info.capabilities, is_first_rail);
        // A dial of one address gets a rail for each device.
        if self.side == Side::Dialler && self.settings.hello.rails == 1 {
            self.settings.hello.rails = self.link_move.device_count().clamp(1, MAX_RAILS) as u8;
        }
        RailLink::check_device(&self.link.info.capabilities)
    }

    /// It first posts a buffer for the one page more that each turn of TLS, or of a move, brings each end.
    fn send_extra_page(&mut self, context: &Context, page: &[u8]) -> Result<()> {
        if self.settings.shared_receives.is_none() {
            post_handshake_receives(&mut self.link, 1)?;
        }
        send_page(context, &mut self.link, page)
    }

    fn handle_hello(&mut self, theirs: Hello) -> HandshakeProgress {
        if self.link_move.is_required_but_not_made() {
            return HandshakeProgress::Refuse(Refusal::MustMove);
        }
        let ours = &self.settings.hello;
        if ours.pattern != theirs.pattern {
            let (dialler, acceptor) = if self.side == Side::Dialler { (ours, &theirs) } else { (&theirs, ours) };
            return HandshakeProgress::Refuse(Refusal::Pattern {
                dialler: dialler.pattern,
                acceptor: acceptor.pattern,
            });
        }
        if !ours.can_send_to(&theirs) && !theirs.can_send_to(ours) {
            return HandshakeProgress::Refuse(Refusal::Capability);
        }
        let is_first_rail = !matches!(&self.state, State::Handshaking(handshake) if handshake.is_of_further_rail());
        if is_first_rail && theirs.generation != 0 {
            return HandshakeProgress::Refuse(Refusal::NoSuchConnection);
        }
        if ours.member.is_some() != theirs.member.is_some() {
            return HandshakeProgress::Refuse(Refusal::Mesh);
        }
        self.state = match std::mem::replace(&mut self.state, State::Failed) {
            State::Handshaking(handshake) => State::Heard(handshake, theirs),
            other => other,
        };
        HandshakeProgress::Heard
    }

    /// Posts the link's real receive buffers, and sends this end's hello. A raw link has nothing to say.
    pub fn send_hello(&mut self, context: &Context) -> Result<()> {
        let (State::Handshaking(handshake) | State::Heard(handshake, _)) = &mut self.state else { return Ok(()) };
        let capabilities = &self.link.info.capabilities;
        let page = handshake
            .hello_page(&Hello { credits: self.settings.credits_on(capabilities), ..self.settings.hello.clone() });
        let has_own_receives = self.settings.shared_receives.is_none() && !capabilities.receives_in_place;
        let receives = has_own_receives.then(|| self.settings.own_receives(capabilities));
        self.rail_buffers = Some(RailBuffers::open(&mut self.link, receives)?);
        send_page(context, &mut self.link, &page)
    }

    /// Returns whether the peer has something to read before the link closes.
    pub fn send_refusal(&mut self, context: &Context, refusal: Refusal) -> bool {
        let (State::Handshaking(handshake) | State::Heard(handshake, _)) = &mut self.state else { return false };
        // Once it has this end's hello, the peer may be using the link as a rail, where a refusal would be a violation.
        if self.rail_buffers.is_some() && self.side == Side::Dialler {
            return false;
        }
        send_page(context, &mut self.link, &handshake.refusal_page(refusal)).is_ok()
    }

    /// `None` unless both hellos have been sent, or the link is raw.
    pub fn into_agreed(self, now: Instant) -> Option<Agreed> {
        let generation = self.join().map_or(0, |join| join.generation);
        let as_rail = self.link_as_rail();
        match self.state {
            State::Raw(raw) => Some(Agreed::Raw(RawCarrier { link: self.link, raw }.into())),
            State::Heard(mut handshake, theirs) => {
                let (rail, cookie) = (handshake.ours.rail().into(), handshake.ours.cookie());
                let capabilities = self.link.info.capabilities;
                let mut link = RailLink::new(rail, self.link, self.rail_buffers?, cookie, self.settings.hello.max_page);
                link.sealing =
                    handshake.take_cipher().map(|cipher| Sealing::new(cipher, &as_rail.capabilities, now).into());
                link.link.info = as_rail;
                let terms = RailTerms {
                    generation,
                    peer_cookie: handshake.theirs.cookie(),
                    peer_credits: theirs.credits,
                    own_credits: self.settings.credits_on(&capabilities),
                    has_stale_keys: generation > 0 && !capabilities.keeps_keys,
                };
                Some(Agreed::Rail(AgreedRail { link, terms, handshake, theirs }.into()))
            }
            _ => None,
        }
    }
}

/// Until the peer is proved, only a few small buffers are posted.
fn open_link(
    context: &Context,
    request: LinkRequest,
    settings: &LinkSettings,
    greeting: &Greeting,
) -> Result<OpenLink> {
    RailLink::check_device(&request.capabilities)?;
    let receives = match settings.shared_receives {
        Some(shared) => Receives::Shared(PoolSize { size: settings.hello.max_page.max(HANDSHAKE_PAGE), ..shared }),
        None => {
            let pages = Handshake::pages(settings.secret.is_some());
            let first = Pool::recycled(PoolSize { count: pages, size: HANDSHAKE_PAGE })?;
            Receives::Own { first, depth: pages + settings.own_receives(&request.capabilities).count }
        }
    };
    let cookie = settings.shared_receives.map(|_| greeting.cookie());
    context.around.network.open(request, &receives, &greeting.encode(), routing(context, settings, cookie))
}

fn open_raw_link(context: &Context, request: LinkRequest, settings: &LinkSettings) -> Result<(OpenLink, RawLink)> {
    let own = request.capabilities.own_pool_size(settings.options.receive);
    let buffers =
        own.map_or(Buffers::None, |pool| Buffers::Own(PoolSize { count: settings.hello.credits.into(), ..pool }));
    let (receives, pool) = RawLink::plan_receives(&request, buffers, None)?;
    let link = context.around.network.open(request, &receives, &[], routing(context, settings, None))?;
    let raw = RawLink::new(link.info.clone(), pool);
    Ok((link, raw))
}

/// A connection that sends from the shared pool stays with the first poller, and so gains nothing from a queue of its own.
fn routing(context: &Context, settings: &LinkSettings, cookie: Option<u64>) -> Routing {
    Routing {
        cookie,
        may_have_own_queue: context.around.pollers.may_be_several() && settings.options.send != Buffers::Shared,
    }
}
