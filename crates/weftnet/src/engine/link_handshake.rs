//! One link, dialled or accepted, on its way through its handshake.

use std::time::Instant;

use super::handshake_pages::{post_handshake_receives, send_page};
use super::link_move::{LinkMove, Meeting, MoveStep};
use super::link_settings::LinkSettings;
use crate::connection::{Io, Join, RailLink, Sealing, sealed_capabilities};
use crate::memory::{Buffers, Pool, PoolSize};
use crate::protocol::{Greeting, HANDSHAKE_PAGE, Handshake, Hello, MAX_RAILS, RailTerms, Refusal, Side, Step};
use crate::tls::Exchange;
use crate::transport::{Link, LinkId, LinkRequest, MovePolicy, RawLink, Receives};
use crate::{Address, Result};

enum State {
    /// A raw link, which has no handshake.
    Raw(RawLink),
    /// The dialler waits for the acceptor's greeting.
    AwaitingGreeting(Greeting, Option<Box<Exchange>>),
    Handshaking(Handshake),
    /// The peer's hello has come.
    Heard(Handshake, Hello),
    /// It has failed, and waits for its link to close.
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
    Raw(Box<RawLink>),
    Rail(Box<AgreedRail>),
}

pub struct AgreedRail {
    pub link: RailLink,
    pub terms: RailTerms,
    pub handshake: Handshake,
    pub theirs: Hello,
}

pub struct LinkHandshake {
    /// The one that it speaks on, which a move replaces.
    pub link: Link,
    pub link_move: LinkMove,
    pub side: Side,
    pub settings: LinkSettings,
    state: State,
    /// Made just before this end's hello is sent.
    rail_link: Option<RailLink>,
}

impl LinkHandshake {
    pub fn raw(io: &mut Io, request: LinkRequest, side: Side, settings: LinkSettings) -> Result<Self> {
        let own = request.capabilities.own_pool_size(settings.options.receive);
        let buffers =
            own.map_or(Buffers::None, |pool| Buffers::Own(PoolSize { count: settings.hello.credits.into(), ..pool }));
        let raw = RawLink::open(&mut *io.transport, request, buffers, None)?;
        Ok(Self::new(raw.link.clone(), MovePolicy::Never, side, settings, State::Raw(raw)))
    }

    pub fn dial(
        io: &mut Io,
        request: LinkRequest,
        settings: LinkSettings,
        greeting: Greeting,
        host: &str,
    ) -> Result<Self> {
        let tls = settings.tls.as_ref().map(|tls| tls.dial(host).map(Box::new)).transpose()?;
        let (move_policy, link) = (request.move_policy.clone(), open_link(io, request, &settings, &greeting)?);
        Ok(Self::new(link, move_policy, Side::Dialler, settings, State::AwaitingGreeting(greeting, tls)))
    }

    pub fn accept(io: &mut Io, request: LinkRequest, settings: LinkSettings, handshake: Handshake) -> Result<Self> {
        let (move_policy, link) = (request.move_policy.clone(), open_link(io, request, &settings, &handshake.ours)?);
        Ok(Self::new(link, move_policy, Side::Acceptor, settings, State::Handshaking(handshake)))
    }

    fn new(link: Link, move_policy: MovePolicy, side: Side, settings: LinkSettings, state: State) -> Self {
        Self { link, link_move: LinkMove::new(move_policy, side), side, settings, state, rail_link: None }
    }

    /// This end's greeting, unless the link is raw or has failed.
    pub fn greeting(&self) -> Option<&Greeting> {
        match &self.state {
            State::AwaitingGreeting(greeting, _) => Some(greeting),
            State::Handshaking(handshake) | State::Heard(handshake, _) => Some(&handshake.ours),
            State::Raw(_) | State::Failed => None,
        }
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
    pub fn link_as_rail(&self) -> Link {
        let mut link = self.link.clone();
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

    pub fn handle_connected(&mut self, io: &mut Io, local: Address, data: &[u8]) -> Result<HandshakeProgress> {
        self.link.local = local;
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
        self.take_step(io, step)
    }

    pub fn handle_page(&mut self, io: &mut Io, link: LinkId, page: &[u8]) -> Result<HandshakeProgress> {
        if self.link_move.offered() == Some(link) {
            self.step_move(io, |link_move, meeting| Ok(link_move.handle_offered_page(meeting, page)))?;
            // Only the page that moves an acceptor is also the handshake's.
            if self.side == Side::Dialler {
                return Ok(HandshakeProgress::Waiting);
            }
        }
        if self.has_failed() || link != self.link.id {
            return Ok(HandshakeProgress::Waiting);
        }
        let State::Handshaking(handshake) = &mut self.state else { return Err(Refusal::Malformed.error()) };
        let step = handshake.handle_page(page)?;
        self.take_step(io, step)
    }

    fn take_step(&mut self, io: &mut Io, step: Step) -> Result<HandshakeProgress> {
        match step {
            Step::Refuse(refusal) => return Ok(HandshakeProgress::Refuse(refusal)),
            Step::SendTls(page) => self.send_extra_page(io, &page)?,
            Step::SendProof(proof) => send_page(io, self.link.id, &proof)?,
            Step::Proved => self.step_move(io, LinkMove::start)?,
            Step::Move(request) => {
                self.step_move(io, |link_move, meeting| link_move.handle_request(meeting, request))?
            }
            Step::MoveAnswered(answer) => {
                self.step_move(io, |link_move, meeting| link_move.handle_answer(meeting, answer))?;
            }
            Step::Hello(theirs) => {
                self.link_move.withdraw_offer(io);
                return Ok(self.handle_hello(theirs));
            }
        }
        Ok(HandshakeProgress::Waiting)
    }

    /// Lets its move take a step, and does what that asks for.
    pub fn step_move(
        &mut self,
        io: &mut Io,
        step: impl FnOnce(&mut LinkMove, Meeting) -> Result<MoveStep>,
    ) -> Result<()> {
        let State::Handshaking(handshake) = &mut self.state else { return Ok(()) };
        let (is_first_rail, before) = (!handshake.is_of_further_rail(), self.link.id);
        let step = step(&mut self.link_move, Meeting { io, link: &mut self.link, handshake })?;
        if self.link.id != before && !self.link.capabilities.receives_in_place {
            self.settle_on_endpoint(is_first_rail)?;
        }
        match step {
            MoveStep::Wait => Ok(()),
            MoveStep::Send(page) => self.send_extra_page(io, &page),
            MoveStep::SendHello => self.send_hello(io),
        }
    }

    fn settle_on_endpoint(&mut self, is_first_rail: bool) -> Result<()> {
        self.settings.adapt_to_endpoint(&self.link.capabilities, is_first_rail);
        // A dial of one address gets a rail for each device.
        if self.side == Side::Dialler && self.settings.hello.rails == 1 {
            self.settings.hello.rails = self.link_move.device_count().clamp(1, MAX_RAILS) as u8;
        }
        RailLink::check_device(&self.link.capabilities)
    }

    /// It first posts a buffer for the one page more that each turn of TLS, or of a move, brings each end.
    fn send_extra_page(&self, io: &mut Io, page: &[u8]) -> Result<()> {
        if self.settings.shared_receives.is_none() {
            post_handshake_receives(io, self.link.id, 1)?;
        }
        send_page(io, self.link.id, page)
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
    pub fn send_hello(&mut self, io: &mut Io) -> Result<()> {
        let (State::Handshaking(handshake) | State::Heard(handshake, _)) = &mut self.state else { return Ok(()) };
        let (rail, cookie) = (handshake.ours.rail().into(), handshake.ours.cookie());
        let capabilities = &self.link.capabilities;
        let page = handshake
            .hello_page(&Hello { credits: self.settings.credits_on(capabilities), ..self.settings.hello.clone() });
        let has_own_receives = self.settings.shared_receives.is_none() && !capabilities.receives_in_place;
        let receives = has_own_receives.then(|| self.settings.own_receives(capabilities));
        self.rail_link =
            Some(RailLink::open(io, rail, self.link.clone(), cookie, self.settings.hello.max_page, receives)?);
        send_page(io, self.link.id, &page)
    }

    /// Returns whether the peer has something to read before the link closes.
    pub fn send_refusal(&mut self, io: &mut Io, refusal: Refusal) -> bool {
        let (State::Handshaking(handshake) | State::Heard(handshake, _)) = &mut self.state else { return false };
        // Once it has this end's hello, the peer may be using the link as a rail, where a refusal would be a violation.
        if self.rail_link.is_some() && self.side == Side::Dialler {
            return false;
        }
        send_page(io, self.link.id, &handshake.refusal_page(refusal)).is_ok()
    }

    /// `None` unless both hellos have been sent, or the link is raw.
    pub fn into_agreed(self, now: Instant) -> Option<Agreed> {
        let generation = self.join().map_or(0, |join| join.generation);
        let as_rail = self.link_as_rail();
        match self.state {
            State::Raw(raw) => Some(Agreed::Raw(raw.into())),
            State::Heard(mut handshake, theirs) => {
                let mut link = self.rail_link?;
                link.sealing =
                    handshake.take_cipher().map(|cipher| Sealing::new(cipher, &as_rail.capabilities, now).into());
                link.link = as_rail;
                let terms = RailTerms {
                    generation,
                    peer_cookie: handshake.theirs.cookie(),
                    peer_credits: theirs.credits,
                    own_credits: self.settings.credits_on(&self.link.capabilities),
                    has_stale_keys: generation > 0 && !self.link.capabilities.keeps_keys,
                };
                Some(Agreed::Rail(AgreedRail { link, terms, handshake, theirs }.into()))
            }
            _ => None,
        }
    }
}

/// Until the peer is proved, only a few small buffers are posted.
fn open_link(io: &mut Io, request: LinkRequest, settings: &LinkSettings, greeting: &Greeting) -> Result<Link> {
    RailLink::check_device(&request.capabilities)?;
    let receives = match settings.shared_receives {
        Some(shared) => Receives::Shared(PoolSize { size: settings.hello.max_page.max(HANDSHAKE_PAGE), ..shared }),
        None => {
            let pages = Handshake::pages(settings.secret.is_some());
            let first = Pool::new(PoolSize { count: pages, size: HANDSHAKE_PAGE })?;
            Receives::Own { first, depth: pages + settings.own_receives(&request.capabilities).count }
        }
    };
    io.transport.open(request, &receives, &greeting.encode())
}
