//! From an address as the user gave it to what libfabric can open. These calls block, on DNS and on verbs routing.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use super::Transport;
use crate::fabric::{Info, Role, environment_hint};
use crate::table::Id;
use crate::{Address, Error, ErrorKind, Result};

const AUTO: &str = "auto";
/// How long a dial may go unanswered while there is another way to try.
pub const UNANSWERED_TIME: Duration = Duration::from_secs(1);

/// How many ports that tcp picks may turn out to be taken on verbs.
const PORTS_TO_TRY: usize = 16;

/// Whether a dial's failure leaves another way worth trying. A refusal is the peer's own answer.
pub fn may_try_another(error: &Error) -> bool {
    !error.is_refusal() && error.kind() != ErrorKind::Closed
}

/// Of two ways' failures, the one to report: the later, unless it says only that its provider is missing.
pub fn more_telling(earlier: Option<Error>, later: Error) -> Error {
    earlier.filter(|_| later.kind() == ErrorKind::NoProvider).unwrap_or(later)
}

/// RDMA devices have no loopback address.
fn may_have_verbs(socket: SocketAddr) -> bool {
    !socket.ip().to_canonical().is_loopback()
}

/// One way to dial.
#[derive(Clone, Debug)]
pub struct Candidate {
    provider: String,
    role: Role,
}

impl Candidate {
    pub fn info(&self) -> Result<Info> {
        find(&self.provider, self.role)
    }

    /// Whether [`Self::info`] may wait on the network.
    pub fn may_block(&self) -> bool {
        self.provider != "tcp"
    }
}

/// Every way to reach an address whose provider is set, best first.
pub fn candidates(address: &Address, local_host: Option<&str>) -> Result<Vec<Candidate>> {
    let sources = local_host.map(|host| Address::new(host, 0, None)?.resolve()).transpose()?;
    let mut candidates = Vec::new();
    for to in address.resolve()? {
        let from = sources.as_ref().map(|sources| sources.iter().copied().find(|from| from.is_ipv4() == to.is_ipv4()));
        if from == Some(None) {
            continue;
        }
        let candidate =
            |provider: &str| Candidate { provider: provider.into(), role: Role::Dial { to, from: from.flatten() } };
        match address.provider().unwrap_or(AUTO) {
            AUTO => {
                candidates.extend(may_have_verbs(to).then(|| candidate("verbs")).into_iter().chain([candidate("tcp")]))
            }
            named => candidates.push(candidate(named)),
        }
    }
    if candidates.is_empty() {
        return Err(Error::new(ErrorKind::AddressNotAvailable, "localHost has no address of the same IP version"));
    }
    Ok(candidates)
}

fn find(provider: &str, role: Role) -> Result<Info> {
    match Info::find(provider, role) {
        Err(error) if error.kind() == ErrorKind::NoProvider => check_route(provider, role).and(Err(error)),
        found => found,
    }
}

/// libfabric says "no data" whatever the reason. A datagram socket learns the real one, and sends nothing.
fn check_route(provider: &str, role: Role) -> Result<()> {
    let local = match role {
        Role::Listen(address) => SocketAddr::new(address.ip(), 0),
        Role::Dial { from: Some(from), .. } => from,
        Role::Dial { to, .. } if to.is_ipv4() => (Ipv4Addr::UNSPECIFIED, 0).into(),
        Role::Dial { .. } => (Ipv6Addr::UNSPECIFIED, 0).into(),
    };
    let socket = UdpSocket::bind(local)
        .map_err(|error| Error::system(&format!("use the local address {}", local.ip()), error))?;
    let Role::Dial { to, .. } = role else { return Ok(()) };
    let source = socket.connect(to).and_then(|()| socket.local_addr());
    let source = source.map_err(|error| Error::system("reach the host", error))?;
    // verbs asks the network for the peer's hardware address, so this is how a host that is down shows.
    if may_have_verbs(source) && Info::find(provider, Role::Listen(source)).is_ok() {
        return Err(Error::new(ErrorKind::Unreachable, format!("cannot reach the host over {provider}")));
    }
    Ok(())
}

/// This process is short of something, which says nothing about the provider or the address.
fn is_shortage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TooManyFiles | ErrorKind::OutOfMemory)
}

/// The ways to listen at one address: for each IP address of its host, a provider and perhaps verbs beside it.
pub struct Binding {
    address: Address,
    choices: Vec<Result<(Info, Option<Info>)>>,
}

impl Binding {
    /// The address's provider must be set.
    pub fn plan(address: &Address) -> Result<Self> {
        let choose = |socket| match address.provider().unwrap_or(AUTO) {
            AUTO if may_have_verbs(socket) => find_both(Role::Listen(socket)),
            AUTO => Ok((find("tcp", Role::Listen(socket))?, None)),
            named => Ok((find(named, Role::Listen(socket))?, None)),
        };
        Ok(Self { address: address.clone(), choices: address.resolve()?.into_iter().map(choose).collect() })
    }

    /// Listens at the first IP address that this host has.
    /// `expected_data` is how much private data its callers usually send.
    pub fn open(self, transport: &mut Transport, expected_data: usize) -> Result<(Vec<Id>, Address)> {
        use ErrorKind::{AddressInUse, PermissionDenied};
        let mut outcome = Err(Error::new(ErrorKind::NotFound, "the host has no address"));
        for choice in self.choices {
            outcome = choice.and_then(|(first, verbs)| listen_on_both(transport, &first, verbs, expected_data));
            match &outcome {
                Err(error) if !is_shortage(error) && !matches!(error.kind(), AddressInUse | PermissionDenied) => {}
                _ => break,
            }
        }
        outcome.map_err(|error| explain(error).at(&self.address))
    }
}

/// tcp and verbs, or whichever of them there is.
fn find_both(role: Role) -> Result<(Info, Option<Info>)> {
    match (find("tcp", role), Info::find("verbs", role)) {
        (_, Err(error)) if is_shortage(&error) => Err(error),
        (Err(error), Ok(verbs)) if error.kind() == ErrorKind::NoProvider => Ok((verbs, None)),
        (tcp, verbs) => Ok((tcp?, verbs.ok())),
    }
}

fn listen_on_both(
    transport: &mut Transport,
    first: &Info,
    verbs: Option<Info>,
    expected_data: usize,
) -> Result<(Vec<Id>, Address)> {
    let Some(mut verbs) = verbs else {
        return transport.listen(first, expected_data).map(|(socket, address)| (vec![socket], address));
    };
    let mut tries_left = if first.source().is_some_and(|source| source.port() == 0) { PORTS_TO_TRY } else { 1 };
    loop {
        let (socket, address) = transport.listen(first, expected_data)?;
        verbs.set_source_port(address.port());
        let error = match transport.listen(&verbs, expected_data) {
            Ok((second, _)) => return Ok((vec![socket, second], address.with_provider(AUTO))),
            Err(error) => error,
        };
        // Callers try verbs first, and would reach whoever has the port there.
        let is_taken = error.kind() == ErrorKind::AddressInUse;
        if !is_taken && !is_shortage(&error) {
            tracing::warn!(%error, %address, "listening on tcp alone");
            return Ok((vec![socket], address));
        }
        transport.stop_listening(socket);
        tries_left -= 1;
        if !is_taken || tries_left == 0 {
            return Err(error);
        }
    }
}

fn explain(error: Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::AddressInUse => {
            "the address is in use: stop what listens there, or choose another port (0 picks a free one)"
        }
        ErrorKind::AddressNotAvailable => {
            let cause = "the address is not one of this host's: choose a local one, or 0.0.0.0 for all";
            return Error::new(error.kind(), format!("{cause}{}", environment_hint()));
        }
        ErrorKind::PermissionDenied => "listening here is not permitted: ports below 1024 need privileges",
        _ => return error,
    };
    Error::new(error.kind(), cause)
}
