//! From an address as the user gave it to what a transport can open. These calls block, on DNS and on verbs routing, so
//! they need no transport and no lock.

use std::any::Any;
use std::net::SocketAddr;

use super::{LinkRequest, MovePolicy, connected, shm};
use crate::{Address, Error, ErrorKind, Result};

pub(super) const AUTO: &str = "auto";

/// RDMA devices have no loopback address.
pub(super) fn may_have_verbs(socket: SocketAddr) -> bool {
    !socket.ip().to_canonical().is_loopback()
}

fn provider_to_meet_over(named: &str) -> &str {
    if named == shm::NAME { "tcp" } else { named }
}

/// One way to dial: a provider, and an IP address of the host.
#[derive(Clone, Debug)]
pub struct Candidate {
    provider: String,
    to: SocketAddr,
    from: Option<SocketAddr>,
    move_policy: MovePolicy,
}

impl Candidate {
    pub fn find_route(&self) -> Result<LinkRequest> {
        let request = connected::find_route(&self.provider, self.to, self.from)?;
        Ok(LinkRequest { move_policy: self.move_policy.at(&request.remote), ..request })
    }

    /// Whether [`Self::find_route`] may wait on the network.
    pub fn may_block(&self) -> bool {
        self.provider != "tcp"
    }
}

/// Every way to reach an address whose provider is set, best first.
pub fn candidates(address: &Address, local_host: Option<&str>) -> Result<Vec<Candidate>> {
    let sources = local_host.map(|host| Address::new(host, 0, None)?.resolve()).transpose()?;
    let named = address.provider().unwrap_or(AUTO);
    let (mut candidates, move_policy) = (Vec::new(), MovePolicy::of(named));
    for to in address.resolve()? {
        let from = sources.as_ref().map(|sources| sources.iter().copied().find(|from| from.is_ipv4() == to.is_ipv4()));
        if from == Some(None) {
            continue;
        }
        let candidate = |provider: &str| Candidate { provider: provider.into(), to, from: from.flatten(), move_policy };
        match provider_to_meet_over(named) {
            AUTO => {
                candidates.extend(may_have_verbs(to).then(|| candidate("verbs")).into_iter().chain([candidate("tcp")]))
            }
            provider => candidates.push(candidate(provider)),
        }
    }
    if candidates.is_empty() {
        return Err(Error::new(ErrorKind::AddressNotAvailable, "localHost has no address of the same IP version"));
    }
    Ok(candidates)
}

/// How to listen at one address.
pub struct ListenPlan {
    pub move_policy: MovePolicy,
    /// Only the transport that it is for can read this.
    pub(super) details: Box<dyn Any + Send>,
}

impl ListenPlan {
    /// The address's provider must be set.
    pub fn resolve(address: &Address, is_raw: bool) -> Result<Self> {
        let named = address.provider().unwrap_or(AUTO);
        let wanted = MovePolicy::of(named);
        let move_policy = if is_raw { wanted.for_raw_link().map_err(|error| error.at(address))? } else { wanted };
        let binding = connected::Binding::plan(address, provider_to_meet_over(named))?;
        Ok(Self { move_policy, details: Box::new(binding) })
    }
}
