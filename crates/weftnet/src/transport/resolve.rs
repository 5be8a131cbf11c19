//! From an address as the user gave it to what a transport can open. These calls block, on DNS and on verbs routing, so
//! they need no transport and no lock.

use std::any::Any;
use std::net::SocketAddr;

use super::{LinkRequest, connected};
use crate::{Address, Error, ErrorKind, Result};

pub(super) const AUTO: &str = "auto";

/// RDMA devices have no loopback address.
pub(super) fn may_have_verbs(socket: SocketAddr) -> bool {
    !socket.ip().to_canonical().is_loopback()
}

/// One way to dial: a provider, and an IP address of the host.
#[derive(Clone, Debug)]
pub struct Candidate {
    provider: String,
    to: SocketAddr,
    from: Option<SocketAddr>,
}

impl Candidate {
    pub fn find_route(&self) -> Result<LinkRequest> {
        connected::find_route(&self.provider, self.to, self.from)
    }

    /// Whether [`Self::find_route`] may wait on the network.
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
        let candidate = |provider: &str| Candidate { provider: provider.into(), to, from: from.flatten() };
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

/// How to listen at one address. Only the transport that it is for can read it.
pub struct ListenPlan(pub(super) Box<dyn Any + Send>);

impl ListenPlan {
    /// The address's provider must be set.
    pub fn resolve(address: &Address) -> Result<Self> {
        Ok(Self(Box::new(connected::Binding::plan(address)?)))
    }
}
