//! From an address as the user gave it to what libfabric can open. These calls block, on DNS and on verbs routing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use super::Transport;
use crate::fabric::{Info, Role};
use crate::table::Id;
use crate::{Address, Error, ErrorKind, Result};

const AUTO: &str = "auto";
/// How long a dial may go unanswered while there is another way to try.
pub const UNANSWERED_TIME: Duration = Duration::from_secs(1);

/// Whether a failure says only that this way does not lead to the peer. A rejection is the peer's own answer.
pub fn may_try_another(error: &Error) -> bool {
    use ErrorKind::{AddressNotAvailable, Fabric, NoProvider, Refused, TimedOut, Unreachable};
    matches!(error.kind(), Refused | Unreachable | TimedOut | NoProvider | AddressNotAvailable | Fabric)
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
    let found = Info::find(provider, role);
    let (local, remote) = match role {
        Role::Listen(address) => (Some(SocketAddr::new(address.ip(), 0)).filter(|_| found.is_err()), None),
        Role::Dial { to, from } => {
            let any = if to.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
            (from.or(found.is_err().then(|| SocketAddr::new(any, 0))), Some(to))
        }
    };
    // libfabric says "no data" whatever the reason. A datagram socket learns the real one, and sends nothing.
    if let Some(local) = local.filter(|_| found.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoProvider)) {
        let socket = UdpSocket::bind(local)
            .map_err(|error| Error::system(&format!("use the local address {}", local.ip()), error))?;
        remote
            .map_or(Ok(()), |remote| socket.connect(remote))
            .map_err(|error| Error::system("reach the host", error))?;
    }
    found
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
            AUTO => {
                let verbs = may_have_verbs(socket).then(|| Info::find("verbs", Role::Listen(socket)).ok());
                Ok((find("tcp", Role::Listen(socket))?, verbs.flatten()))
            }
            named => Ok((find(named, Role::Listen(socket))?, None)),
        };
        Ok(Self { address: address.clone(), choices: address.resolve()?.into_iter().map(choose).collect() })
    }

    /// Listens at the first IP address that this host has.
    pub fn open(self, transport: &mut Transport) -> Result<(Vec<Id>, Address)> {
        let mut outcome = Err(Error::new(ErrorKind::NotFound, "the host has no address"));
        for choice in self.choices {
            outcome = choice.and_then(|(first, verbs)| listen_on_both(transport, &first, verbs));
            if !outcome.as_ref().is_err_and(may_try_another) {
                break;
            }
        }
        outcome.map_err(|error| explain(error).at(&self.address))
    }
}

fn listen_on_both(transport: &mut Transport, first: &Info, verbs: Option<Info>) -> Result<(Vec<Id>, Address)> {
    let (socket, address) = transport.listen(first)?;
    let Some(mut verbs) = verbs else { return Ok((vec![socket], address)) };
    verbs.set_source_port(address.port());
    match transport.listen(&verbs) {
        Ok((second, _)) => Ok((vec![socket, second], address.with_provider(AUTO))),
        // Callers try verbs first, and would reach whoever has the port there.
        Err(error) if error.kind() == ErrorKind::AddressInUse => {
            transport.stop_listening(socket);
            Err(error)
        }
        Err(error) => {
            tracing::info!(%error, %address, "listening on tcp alone");
            Ok((vec![socket], address))
        }
    }
}

fn explain(error: Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::AddressInUse => {
            "the address is in use: stop what listens there, or choose another port (0 picks a free one)"
        }
        ErrorKind::AddressNotAvailable => {
            "the address is not one of this host's: choose a local one, or 0.0.0.0 for all"
        }
        ErrorKind::PermissionDenied => "listening here is not permitted: ports below 1024 need privileges",
        _ => return error,
    };
    Error::new(error.kind(), cause)
}
