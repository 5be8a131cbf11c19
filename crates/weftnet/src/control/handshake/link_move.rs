//! Moves a link that has met its peer over tcp onto a faster transport, between the proofs and the hellos.
//!
//! The dialler asks for one transport after another, and the acceptor offers or declines each. A fabric must also carry a
//! probe each way. The move is made when the dialler sends its hello on the new link. Until the handshake is over both links
//! stay open, so a move that fails can be given up.

use std::collections::VecDeque;
use std::error::Error as _;
use std::io;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::pages::{post_handshake_receives, send_page};
use crate::control::context::Context;
use crate::link::ring::{self, Rendezvous};
use crate::link::{
    CloseCause, EndpointRequest, Look, MovePolicy, OpenEndpoint, OpenLink, PollScope, TOO_MANY_ENDPOINTS,
    automatic_providers,
};
use crate::protocol::{Declined, Handshake, MoveAnswer, MoveKeys, MoveRequest, Side};
use crate::{Error, ErrorKind, Result};

/// How long a probe may take if the link could stay on tcp, and if it could not.
const PROBE_TIME: Duration = Duration::from_secs(1);
const REQUIRED_PROBE_TIME: Duration = Duration::from_secs(5);
/// A fabric's handshake pages: the probe, and the hello.
const PAGES_ON_A_FABRIC: usize = 2;

enum Stage {
    /// No transport is being tried.
    Idle,
    /// The dialler has asked for shared memory.
    AwaitingMemory(Rendezvous),
    /// An endpoint is being opened. The acceptor has the name of the dialler's.
    Opening(Vec<u8>),
    /// The dialler has named its endpoint.
    AwaitingEndpoint,
    /// The dialler has sent its probe.
    Probing(Instant),
    /// The acceptor waits to see which link the dialler takes.
    Offered,
    Moved,
}

/// What a move works on.
pub struct Meeting<'a> {
    pub context: &'a Context,
    /// For the events of the link that they may move onto.
    pub waker: &'a Waker,
    /// The link that the handshake speaks on, which the move replaces.
    pub link: &'a mut OpenLink,
    pub handshake: &'a mut Handshake,
}

/// What the handshake is to do next.
#[derive(Debug, PartialEq, Eq)]
pub enum MoveStep {
    Wait,
    /// Send this MOVE or MOVED.
    Send(Vec<u8>),
    /// The dialler has moved, or stays.
    SendHello,
}

pub struct LinkMove {
    policy: MovePolicy,
    side: Side,
    stage: Stage,
    /// The link that the ends may move onto.
    pub offered: Option<OpenLink>,
    /// The link that they have left for shared memory. Closing it before the handshake is over would fail the peer's.
    met_on: Option<OpenLink>,
    /// The transport that is being tried.
    transport: String,
    /// The transports that the dialler may try next.
    untried: VecDeque<String>,
    /// The fewer of the two ends'.
    device_count: usize,
    /// The acceptor's: why it could not make its end of the transport that was last asked for.
    own_failure: Option<Error>,
}

impl LinkMove {
    pub fn new(policy: MovePolicy, side: Side) -> Self {
        let untried = match (&policy, side) {
            (MovePolicy::Never, _) | (_, Side::Acceptor) => VecDeque::new(),
            (MovePolicy::IfPossible, _) => {
                [ring::NAME].iter().chain(automatic_providers()).map(|name| (*name).into()).collect()
            }
            (MovePolicy::Required(transport), _) => [transport.to_string()].into(),
        };
        Self {
            policy,
            side,
            stage: Stage::Idle,
            offered: None,
            met_on: None,
            transport: String::new(),
            untried,
            device_count: 1,
            own_failure: None,
        }
    }

    pub fn is_required_but_not_made(&self) -> bool {
        self.policy.required().is_some() && !self.has_moved()
    }

    pub fn has_moved(&self) -> bool {
        matches!(self.stage, Stage::Moved)
    }

    /// How many rails the transport that it has moved onto has devices for.
    pub fn device_count(&self) -> usize {
        self.device_count
    }

    /// A dialler that needs a transport hangs up when the acceptor has failed to make its end, and this is the real cause.
    pub fn own_failure(&self) -> Option<&Error> {
        self.own_failure.as_ref()
    }

    pub fn probe_deadline(&self) -> Option<Instant> {
        if let Stage::Probing(deadline) = self.stage { Some(deadline) } else { None }
    }

    /// Closes the link that the ends might have moved onto.
    pub fn withdraw_offer(&mut self) {
        if self.offered.take().is_some() {
            self.stage = Stage::Idle;
        }
    }

    fn offer(&mut self, meeting: &Meeting, mut link: OpenLink) -> Result<()> {
        link.attach(meeting.waker, &meeting.context.poller().doorbells)?;
        self.offered = Some(link);
        Ok(())
    }

    fn connect_endpoint(&mut self, peer_name: &[u8]) -> Result<()> {
        let Some(link) = &mut self.offered else { return Ok(()) };
        let capabilities = link.info.capabilities;
        link.device().map_or(Ok(()), |device| device.set_peer(peer_name, &capabilities))?;
        post_handshake_receives(link, PAGES_ON_A_FABRIC)
    }

    fn send_probe(&mut self, meeting: &Meeting) -> Result<()> {
        self.offered.as_mut().map_or(Ok(()), |link| send_page(meeting.context, link, &meeting.handshake.probe_page()))
    }

    pub fn handle_endpoint_opened(&mut self, meeting: Meeting, opened: OpenEndpoint) -> Result<MoveStep> {
        let OpenEndpoint { link, name, device_count } = opened;
        let (Stage::Opening(peer_name), Some(offered)) = (&mut self.stage, &mut self.offered) else {
            return Ok(MoveStep::Wait);
        };
        let peer_name = std::mem::take(peer_name);
        (offered.info, self.device_count) = (link, device_count);
        if self.side == Side::Dialler {
            let (provider, path) = (self.transport.clone(), keys_of(&meeting, self.side)?.path);
            self.stage = Stage::AwaitingEndpoint;
            return Ok(MoveStep::Send(meeting.handshake.move_page(&MoveRequest::Fabric {
                provider,
                path,
                endpoint: name,
            })));
        }
        if let Err(error) = self.connect_endpoint(&peer_name) {
            return self.handle_failure(meeting, error);
        }
        self.stage = Stage::Offered;
        let answer = MoveAnswer::Offered { device_count: device_count.try_into().unwrap_or(u8::MAX), endpoint: name };
        Ok(MoveStep::Send(meeting.handshake.move_answer_page(&answer)))
    }

    pub fn handle_offered_closed(&mut self, meeting: Meeting, cause: &CloseCause) -> Result<MoveStep> {
        let error = match (cause, &self.stage) {
            // The other end has the next word, whatever has become of the link.
            (_, Stage::Offered | Stage::AwaitingEndpoint) => return Ok(MoveStep::Wait),
            (CloseCause::Failed { error, .. }, _) => error.clone(),
            _ => cause.error_while_connecting(),
        };
        self.handle_failure(meeting, error)
    }

    /// The dialler moves with the acceptor's probe. The acceptor answers a probe, and moves with any other page.
    pub fn handle_offered_page(&mut self, meeting: Meeting, page: &[u8]) -> MoveStep {
        match (&self.stage, meeting.handshake.is_probe(page)) {
            (Stage::Probing(..), true) => {
                self.switch(meeting.link);
                return MoveStep::SendHello;
            }
            // If the answer cannot be sent, the dialler's deadline passes.
            (Stage::Offered, true) => _ = self.send_probe(&meeting),
            (Stage::Offered, false) => self.switch(meeting.link),
            _ => {}
        }
        MoveStep::Wait
    }

    /// Pages that still come on the link that the two ends have left would each keep a buffer, perhaps of a shared pool.
    pub fn drain_left_link(&mut self) {
        if let Some(met_on) = &mut self.met_on {
            met_on.poll(Look { scope: PollScope::All, is_spinning: false });
            while met_on.next_event().is_some() {}
        }
    }

    fn switch(&mut self, link: &mut OpenLink) {
        let Some(offered) = self.offered.take() else { return };
        let met_on = std::mem::replace(link, offered);
        match link.device() {
            Some(endpoint) => endpoint.close_with(met_on.link),
            None => self.met_on = Some(met_on),
        }
        self.stage = Stage::Moved;
    }

    /// This transport cannot be used. The acceptor says so, and the dialler goes on to the next if it may.
    pub fn handle_failure(&mut self, meeting: Meeting, error: Error) -> Result<MoveStep> {
        tracing::debug!(%error, transport = self.transport, remote = %meeting.link.info.remote, "a link cannot move");
        self.withdraw_offer();
        (self.stage, self.device_count) = (Stage::Idle, 1);
        if self.side == Side::Acceptor {
            let reason = reason_to_decline(&error);
            self.own_failure = matches!(reason, Declined::Failed(_)).then(|| cannot_use(&self.transport, &error));
            return Ok(decline(meeting, reason));
        }
        let Some(required) = self.policy.required() else { return self.try_next(meeting) };
        Err(cannot_use(required, &error))
    }

    fn open_endpoint(&mut self, meeting: &mut Meeting, peer_name: Vec<u8>) -> Result<MoveStep> {
        let request = EndpointRequest {
            provider: self.transport.clone(),
            rail: meeting.handshake.greeting_of(Side::Dialler).rail().into(),
            is_automatic: self.policy == MovePolicy::IfPossible,
        };
        self.offer(meeting, meeting.context.around.network.open_endpoint(request, &meeting.link.info)?)?;
        self.stage = Stage::Opening(peer_name);
        Ok(MoveStep::Wait)
    }
}

/// What only the dialler does.
impl LinkMove {
    /// One that names no provider takes the one that the listener names.
    pub fn start(&mut self, meeting: Meeting) -> Result<MoveStep> {
        if self.policy == MovePolicy::IfPossible && meeting.handshake.theirs.demands_move() {
            return Ok(MoveStep::Send(meeting.handshake.move_page(&MoveRequest::Other)));
        }
        self.try_next(meeting)
    }

    fn try_next(&mut self, mut meeting: Meeting) -> Result<MoveStep> {
        let Some(transport) = self.untried.pop_front() else { return Ok(MoveStep::SendHello) };
        self.transport = transport;
        let step = if !meeting.handshake.can_move() {
            Err(unusable("too many transports have been asked for"))
        } else if self.transport == ring::NAME {
            self.ask_for_memory(&mut meeting)
        } else {
            self.open_endpoint(&mut meeting, Vec::new())
        };
        step.or_else(|error| self.handle_failure(meeting, error))
    }

    fn ask_for_memory(&mut self, meeting: &mut Meeting) -> Result<MoveStep> {
        if !ring::may_be_local(meeting.link.info.remote.socket()?) {
            return Err(unusable("the peer is on another host, or in another network namespace"));
        }
        self.stage = Stage::AwaitingMemory(Rendezvous::listen(&keys_of(meeting, self.side)?.name)?);
        Ok(MoveStep::Send(meeting.handshake.move_page(&MoveRequest::SharedMemory)))
    }

    pub fn handle_answer(&mut self, mut meeting: Meeting, answer: MoveAnswer) -> Result<MoveStep> {
        let step = match answer {
            MoveAnswer::Demanded(transport) if self.policy == MovePolicy::IfPossible => {
                self.withdraw_offer();
                (self.policy, self.untried) = (MovePolicy::Required(transport.as_str().into()), [transport].into());
                return self.try_next(meeting);
            }
            MoveAnswer::Demanded(transport) => Err(unusable(&format!("the listener's address names {transport}"))),
            MoveAnswer::Declined(declined) => Err(unusable(&declined.reason())),
            MoveAnswer::Offered { device_count, endpoint } => self.take_offer(&mut meeting, device_count, &endpoint),
        };
        match step {
            Err(error) if error.kind() != ErrorKind::Protocol => self.handle_failure(meeting, error),
            step => step,
        }
    }

    fn take_offer(&mut self, meeting: &mut Meeting, device_count: u8, peer_name: &[u8]) -> Result<MoveStep> {
        match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::AwaitingMemory(rendezvous) => {
                let keys = keys_of(meeting, self.side)?;
                let channel = rendezvous.accept(|proof| keys.is_proof(proof))?;
                self.offer(meeting, ring::open(channel, &meeting.link.info))?;
                self.switch(meeting.link);
                Ok(MoveStep::SendHello)
            }
            Stage::AwaitingEndpoint => {
                let time = if self.policy.required().is_some() { REQUIRED_PROBE_TIME } else { PROBE_TIME };
                self.stage = Stage::Probing(meeting.context.now + time);
                self.device_count = self.device_count.min(device_count.into());
                self.connect_endpoint(peer_name)?;
                self.send_probe(meeting)?;
                Ok(MoveStep::Wait)
            }
            _ => Err(unusable("it was not asked for")),
        }
    }

    pub fn handle_probe_timeout(&mut self, meeting: Meeting) -> Result<MoveStep> {
        let why = "a probe got no answer, so the fabric does not join the two ends, or a firewall is between them";
        self.handle_failure(meeting, unusable(why))
    }
}

/// What only the acceptor does.
impl LinkMove {
    pub fn handle_request(&mut self, mut meeting: Meeting, request: MoveRequest) -> Result<MoveStep> {
        self.withdraw_offer();
        self.own_failure = None;
        self.transport = match &request {
            MoveRequest::SharedMemory => ring::NAME.into(),
            MoveRequest::Fabric { provider, .. } => provider.clone(),
            MoveRequest::Other => String::new(),
        };
        if request == MoveRequest::Other || !self.policy.allows(&self.transport) || self.has_moved() {
            let demand = self.policy.required().map(|transport| MoveAnswer::Demanded(transport.into()));
            let answer = demand.unwrap_or(MoveAnswer::Declined(Declined::NotOffered));
            return Ok(MoveStep::Send(meeting.handshake.move_answer_page(&answer)));
        }
        let step = keys_of(&meeting, self.side).and_then(|keys| match request {
            MoveRequest::Fabric { path, endpoint, .. } if path == keys.path => {
                self.open_endpoint(&mut meeting, endpoint)
            }
            MoveRequest::Fabric { .. } => Err(Error::new(ErrorKind::Refused, Declined::OutOfReach.reason())),
            _ => self.offer_memory(&mut meeting, &keys),
        });
        step.or_else(|error| self.handle_failure(meeting, error))
    }

    fn offer_memory(&mut self, meeting: &mut Meeting, keys: &MoveKeys) -> Result<MoveStep> {
        let channel = ring::call(&keys.name, &keys.proof())?;
        self.offer(meeting, ring::open(channel, &meeting.link.info))?;
        self.stage = Stage::Offered;
        let answer = MoveAnswer::Offered { device_count: 1, endpoint: Vec::new() };
        Ok(MoveStep::Send(meeting.handshake.move_answer_page(&answer)))
    }
}

fn unusable(why: &str) -> Error {
    Error::new(ErrorKind::NoProvider, why)
}

fn cannot_use(transport: &str, error: &Error) -> Error {
    let name = if transport == ring::NAME { "shared memory" } else { transport };
    let is_shortage = matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::TooManyFiles);
    let kind = if is_shortage { error.kind() } else { ErrorKind::NoProvider };
    Error::refusal(kind, format!("{name} cannot be used: {}", error.cause()))
}

fn decline(meeting: Meeting, reason: Declined) -> MoveStep {
    MoveStep::Send(meeting.handshake.move_answer_page(&MoveAnswer::Declined(reason)))
}

fn reason_to_decline(error: &Error) -> Declined {
    match error.kind() {
        ErrorKind::Refused => Declined::OutOfReach,
        ErrorKind::NoProvider => Declined::NoDevice,
        TOO_MANY_ENDPOINTS => Declined::TooManyEndpoints,
        _ => {
            let errno = error.source().and_then(|source| source.downcast_ref::<io::Error>()?.raw_os_error());
            Declined::Failed(errno.and_then(|errno| errno.try_into().ok()).unwrap_or(0))
        }
    }
}

/// They follow from the two addresses as this end sees them. Through a proxy or NAT the peer sees others, and so has
/// other keys.
fn keys_of(Meeting { link, handshake, .. }: &Meeting, side: Side) -> Result<MoveKeys> {
    let (local, mut remote) = (link.info.local.socket()?, link.info.remote.socket()?);
    // Linux takes a wildcard that is dialled to mean this host.
    if remote.ip().is_unspecified() {
        remote.set_ip(local.ip());
    }
    let keys =
        if side == Side::Dialler { handshake.move_keys(local, remote) } else { handshake.move_keys(remote, local) };
    keys.ok_or_else(|| unusable("its keys cannot be derived"))
}
