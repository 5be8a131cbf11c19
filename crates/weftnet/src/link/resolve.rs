//! From an address as the user gave it to what a queue can open. These calls block, on DNS and on verbs routing, so
//! they need no queue and no lock.

use std::any::Any;
use std::net::SocketAddr;

use super::connectionless::{find_automatic_providers, is_connectionless};
use super::{Devices, LinkRequest, MovePolicy, connected, ring};
use crate::{Address, Error, ErrorKind, Result};

pub const AUTO: &str = "auto";

/// RDMA devices have no loopback address.
pub(super) fn may_have_verbs(socket: SocketAddr) -> bool {
    !socket.ip().to_canonical().is_loopback()
}

/// The provider to meet over, and what is to follow, for the one that an address names.
fn plan_meeting(named: &str) -> Result<(&str, MovePolicy)> {
    let is_reached_by_moving = match named {
        AUTO => {
            find_automatic_providers();
            return Ok((AUTO, MovePolicy::IfPossible));
        }
        "tcp" | "verbs" => false,
        _ => named == ring::NAME || is_connectionless(named)?,
    };
    Ok(if is_reached_by_moving { ("tcp", MovePolicy::Required(named.into())) } else { (named, MovePolicy::Never) })
}

/// One way to dial: a provider, and an IP address of the host.
#[derive(Clone, Debug)]
pub struct Candidate {
    named: String,
    /// With `auto`, whether this way is that over verbs.
    tries_verbs: bool,
    to: SocketAddr,
    from: Option<SocketAddr>,
}

impl Candidate {
    pub fn find_route(&self, devices: &Devices) -> Result<LinkRequest> {
        devices.check()?;
        let (provider, move_policy) = match plan_meeting(&self.named)? {
            (AUTO, move_policy) => (if self.tries_verbs { "verbs" } else { "tcp" }, move_policy),
            plan => plan,
        };
        let request = connected::find_route(provider, self.to, self.from, devices)?;
        Ok(LinkRequest { move_policy: move_policy.at(&request.remote), ..request })
    }

    /// Whether [`Self::find_route`] may wait on the network, or on a device.
    pub fn may_block(&self, devices: &Devices) -> bool {
        self.tries_verbs || devices.is_limited() || ![AUTO, "tcp", ring::NAME].contains(&&*self.named)
    }
}

/// Every way to reach an address whose provider is set, best first.
pub fn candidates(address: &Address, local_host: Option<&str>) -> Result<Vec<Candidate>> {
    let sources = local_host.map(|host| Address::new(host, 0, None)?.resolve()).transpose()?;
    let named = address.provider().unwrap_or(AUTO);
    let mut candidates = Vec::new();
    for to in address.resolve()? {
        let from = sources.as_ref().map(|sources| sources.iter().copied().find(|from| from.is_ipv4() == to.is_ipv4()));
        if from == Some(None) {
            continue;
        }
        let candidate = |tries_verbs| Candidate { named: named.into(), tries_verbs, to, from: from.flatten() };
        candidates.extend((named == AUTO && may_have_verbs(to)).then(|| candidate(true)));
        candidates.push(candidate(false));
    }
    if candidates.is_empty() {
        return Err(Error::new(ErrorKind::AddressNotAvailable, "`local_host` has no address of the same IP version"));
    }
    Ok(candidates)
}

/// How to listen at one address.
pub struct ListenPlan {
    pub move_policy: MovePolicy,
    /// Only the queue that it is for can read this.
    pub(super) details: Box<dyn Any + Send>,
}

impl ListenPlan {
    /// The address's provider must be set.
    pub fn resolve(address: &Address, is_raw: bool, devices: &Devices) -> Result<Self> {
        devices.check().map_err(|error| error.at(address))?;
        let (provider, wanted) = plan_meeting(address.provider().unwrap_or(AUTO)).map_err(|error| error.at(address))?;
        let move_policy = if is_raw { wanted.for_raw_link().map_err(|error| error.at(address))? } else { wanted };
        let binding = connected::Binding::plan(address, provider, devices)?;
        Ok(Self { move_policy, details: Box::new(binding) })
    }
}
