//! One link, dialled or accepted, on its way through its handshake.

use std::sync::Arc;

use super::link_move::LinkMove;
use crate::connection::{Io, RailLink};
use crate::memory::{Buffers, Pool, PoolSize};
use crate::protocol::record::MAX_HEADER;
use crate::protocol::{
    CONTROL_PAGE, Features, Greeting, HANDSHAKE_PAGE, Handshake, Hello, MAX_CREDITS, Member, PAGE_OVERHEAD, Pattern,
    RailId, RailTerms, Refusal, Secret, Side, Step,
};
use crate::transport::{Capabilities, CloseCause, Link, LinkId, LinkRequest, MovePolicy, PostError, RawLink, Receives};
use crate::{Address, ConnectionOptions, ManagerOptions, Result};

const MOST_CREDITS: usize = 128;
const CREDITS_WITHOUT_A_POOL: usize = 8;
/// Receive buffers beyond the credits, for pages that need none.
const SPARE_BUFFERS: usize = 2;
/// Where the link buffers messages, the other pages wait there. Fewer buffers stay in the processor's cache.
const POSTED_ON_A_BUFFERING_LINK: usize = 2;

/// This end's side of a link: what it says in its hello, and what it receives into.
#[derive(Clone)]
pub struct LinkSettings {
    pub options: Arc<ConnectionOptions>,
    pub secret: Option<Secret>,
    pub hello: Hello,
    /// The manager's receive pool, if the link uses that.
    shared_receives: Option<PoolSize>,
}

impl LinkSettings {
    /// For a connection's first rail.
    pub fn new(
        options: &Arc<ConnectionOptions>,
        manager: &ManagerOptions,
        capabilities: &Capabilities,
        rails: usize,
        member: Option<Member>,
    ) -> Self {
        let own = capabilities.own_pool_size(options.receive);
        let shared_receives = manager.shared_receive.filter(|_| options.receive == Buffers::Shared);
        let page = own.or(shared_receives).map_or(0, |pool| pool.size.next_multiple_of(8) + MAX_HEADER + PAGE_OVERHEAD);
        let hello = Hello {
            features: Features::ALL,
            sends: options.send != Buffers::None,
            receives: options.receive != Buffers::None,
            rails: rails as u8,
            credits: own.map_or(CREDITS_WITHOUT_A_POOL, |pool| pool.count.min(MOST_CREDITS)) as u16,
            max_page: page.max(CONTROL_PAGE),
            window: options.window as u64,
            max_message: options.max_message,
            timeout: options.effective_peer_timeout(),
            member,
            metadata: options.metadata.clone(),
            generation: 0,
            pattern: options.pattern,
        };
        Self { options: options.clone(), secret: options.secret.clone(), hello, shared_receives }
    }

    /// For its further rails, which prove a secret that the first has derived.
    pub fn for_further_rails(&self, secret: Secret) -> Self {
        Self { secret: Some(secret), hello: Hello { metadata: Vec::new(), ..self.hello.clone() }, ..self.clone() }
    }

    /// Credits protect receive buffers, so a link that has none gives as many as it can.
    fn credits_on(&self, capabilities: &Capabilities) -> u16 {
        if capabilities.receives_in_place { MAX_CREDITS } else { self.hello.credits }
    }

    fn own_receives(&self, capabilities: &Capabilities) -> PoolSize {
        let for_credits = usize::from(self.hello.credits) + SPARE_BUFFERS;
        let count = if capabilities.buffers_messages { POSTED_ON_A_BUFFERING_LINK } else { for_credits };
        PoolSize { count, size: self.hello.max_page }
    }
}

enum State {
    /// A raw link, which has no handshake.
    Raw(RawLink),
    /// The dialler waits for the acceptor's greeting.
    AwaitingGreeting(Greeting),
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

    pub fn dial(io: &mut Io, request: LinkRequest, settings: LinkSettings, greeting: Greeting) -> Result<Self> {
        let (move_policy, link) = (request.move_policy, open_link(io, request, &settings, &greeting)?);
        Ok(Self::new(link, move_policy, Side::Dialler, settings, State::AwaitingGreeting(greeting)))
    }

    pub fn accept(io: &mut Io, request: LinkRequest, settings: LinkSettings, handshake: Handshake) -> Result<Self> {
        let (move_policy, link) = (request.move_policy, open_link(io, request, &settings, &handshake.ours)?);
        Ok(Self::new(link, move_policy, Side::Acceptor, settings, State::Handshaking(handshake)))
    }

    fn new(link: Link, move_policy: MovePolicy, side: Side, settings: LinkSettings, state: State) -> Self {
        Self { link, link_move: LinkMove::new(move_policy), side, settings, state, rail_link: None }
    }

    /// This end's greeting, unless the link is raw or has failed.
    pub fn greeting(&self) -> Option<&Greeting> {
        match &self.state {
            State::AwaitingGreeting(greeting) => Some(greeting),
            State::Handshaking(handshake) | State::Heard(handshake, _) => Some(&handshake.ours),
            State::Raw(_) | State::Failed => None,
        }
    }

    pub fn peer_hello(&self) -> Option<&Hello> {
        if let State::Heard(_, theirs) = &self.state { Some(theirs) } else { None }
    }

    /// The rail that the dialler wants this link to be, and its generation, once the peer has been heard.
    pub fn rail(&self) -> Option<(RailId, u32)> {
        let State::Heard(handshake, theirs) = &self.state else { return None };
        let of_dialler = if self.side == Side::Dialler { &self.settings.hello } else { theirs };
        Some((handshake.greeting_of(Side::Dialler).rail().into(), of_dialler.generation))
    }

    /// Whether the peer has yet to answer at all.
    pub fn is_unanswered(&self) -> bool {
        matches!(self.state, State::AwaitingGreeting(_) | State::Raw(_))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed)
    }

    pub fn mark_failed(&mut self) {
        self.state = State::Failed;
    }

    pub fn handle_connected(&mut self, io: &mut Io, local: Address, data: &[u8]) -> Result<HandshakeProgress> {
        self.link.local = local;
        let ours = match &self.state {
            State::Raw(_) => return Ok(HandshakeProgress::Heard),
            State::AwaitingGreeting(ours) => ours.clone(),
            _ => return Ok(HandshakeProgress::Waiting),
        };
        let theirs = Greeting::decode(data).map_err(Refusal::error)?;
        // A hello of version 1 names no pattern, so the listener would hand the connection out.
        let dialler = self.settings.hello.pattern;
        if theirs.version() == 1 && dialler != Pattern::Plain {
            return Err(Refusal::Pattern { dialler, acceptor: Pattern::Plain }.error());
        }
        let handshake =
            Handshake::new(Side::Dialler, self.settings.secret.clone(), ours, theirs).map_err(Refusal::error)?;
        let proof = handshake.start();
        self.state = State::Handshaking(handshake);
        match proof {
            Some(proof) => self.send_page(io, &proof)?,
            None => self.ask_to_move_or_send_hello(io)?,
        }
        Ok(HandshakeProgress::Waiting)
    }

    pub fn handle_page(&mut self, io: &mut Io, link: LinkId, page: &[u8]) -> Result<HandshakeProgress> {
        if self.has_failed() {
            return Ok(HandshakeProgress::Waiting);
        }
        if link != self.link.id {
            // The dialler has taken the link that it was offered.
            self.link_move.switch(&mut self.link);
        }
        let handshake = match &mut self.state {
            State::Handshaking(handshake) if link == self.link.id => handshake,
            _ => return Err(Refusal::Malformed.error()),
        };
        match handshake.handle_page(page)? {
            Step::Refuse(refusal) => return Ok(HandshakeProgress::Refuse(refusal)),
            Step::Proved(Some(proof)) => self.send_page(io, &proof)?,
            Step::Proved(None) => self.ask_to_move_or_send_hello(io)?,
            Step::Move { wants_shared_memory } => {
                let answer = self.link_move.answer(io, &self.link, handshake, wants_shared_memory);
                self.send_move_page(io, &answer)?;
            }
            Step::MoveAnswered(answer) => {
                self.link_move.handle_answer(io, &mut self.link, handshake, answer)?;
                self.send_hello(io)?;
            }
            Step::Hello(theirs) => return Ok(self.handle_hello(theirs)),
        }
        Ok(HandshakeProgress::Waiting)
    }

    fn ask_to_move_or_send_hello(&mut self, io: &mut Io) -> Result<()> {
        let State::Handshaking(handshake) = &mut self.state else { return Ok(()) };
        match self.link_move.ask(&self.link, handshake)? {
            Some(request) => self.send_move_page(io, &request),
            None => self.send_hello(io),
        }
    }

    /// It first posts a buffer for the one page more that a move brings each end.
    fn send_move_page(&self, io: &mut Io, page: &[u8]) -> Result<()> {
        if self.settings.shared_receives.is_none() {
            let pool = Pool::new(PoolSize { count: 1, size: HANDSHAKE_PAGE })?;
            io.transport.post_receives(self.link.id, &|| pool.take())?;
        }
        self.send_page(io, page)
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
        self.send_page(io, &page)
    }

    /// Returns whether the peer has something to read before the link closes.
    pub fn send_refusal(&self, io: &mut Io, refusal: Refusal) -> bool {
        let (State::Handshaking(handshake) | State::Heard(handshake, _)) = &self.state else { return false };
        // Once it has this end's hello, the peer may be using the link as a rail, where a refusal would be a violation.
        if self.rail_link.is_some() && self.side == Side::Dialler {
            return false;
        }
        self.send_page(io, &handshake.refusal_page(refusal)).is_ok()
    }

    fn send_page(&self, io: &mut Io, page: &[u8]) -> Result<()> {
        let staged = io.staging.take(page.len())?.into_copy_of(page.into());
        io.transport.send(self.link.id, &[&staged], None, 0).map_err(|error| match error {
            // The queue is empty, so the link is closing.
            PostError::Busy => CloseCause::Peer.error_once_open(),
            PostError::Failed(error) => error,
        })
    }

    /// `None` unless both hellos have been sent, or the link is raw.
    pub fn into_agreed(self) -> Option<Agreed> {
        let generation = self.rail().map_or(0, |(_, generation)| generation);
        match self.state {
            State::Raw(raw) => Some(Agreed::Raw(raw.into())),
            State::Heard(handshake, theirs) => {
                let terms = RailTerms {
                    generation,
                    peer_cookie: handshake.theirs.cookie(),
                    peer_credits: theirs.credits,
                    own_credits: self.settings.credits_on(&self.link.capabilities),
                };
                Some(Agreed::Rail(AgreedRail { link: self.rail_link?, terms, handshake, theirs }.into()))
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
