//! Chooses a rail's device, and opens an endpoint on it. All of this blocks, so it runs on a worker.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::link::{Endpoint, RECEIVE_DEPTH};
use super::providers::{device_names, is_connectionless};
use crate::fabric::{Domain, Info};
use crate::link::{Devices, EndpointRequest};
use crate::{Error, ErrorKind, Result};

/// The most endpoints that a process opens on one device for `auto`, and at most half of those that the device has.
const MOST_AUTOMATIC_ENDPOINTS: usize = 64;

/// How opening an endpoint fails past that.
pub const TOO_MANY_ENDPOINTS: ErrorKind = ErrorKind::OutOfRange;

/// It counts as one of its device's endpoints while it lives.
pub struct EndpointSlot(#[expect(dead_code, reason = "its clones are counted")] Arc<()>);

pub struct Opened {
    pub endpoint: Endpoint,
    pub slot: EndpointSlot,
    pub device: Arc<Domain>,
    /// How many devices further rails could be spread over.
    pub device_count: usize,
}

/// A manager's devices, each opened on first use.
pub struct Opener {
    allowed: Devices,
    domains: Mutex<BTreeMap<(String, bool), Arc<Domain>>>,
}

fn unusable(cause: String) -> Error {
    Error::new(ErrorKind::NoProvider, cause)
}

impl Opener {
    pub fn new(allowed: Devices) -> Self {
        Self { allowed, domains: Mutex::default() }
    }

    /// `local` is where this end has met its peer.
    pub fn open(&self, request: &EndpointRequest, local: SocketAddr) -> Result<Opened> {
        let (info, device_count) = self.choose(request, local)?;
        let name = format!("{}/{}", info.provider(), info.domain_name());
        let slot = take_slot(&name, &info, request.is_automatic)?;
        let device = self.domain(name, &info)?;
        let endpoint = Endpoint::open(&device, &info, device.limits.link_send_depth() + RECEIVE_DEPTH)?;
        Ok(Opened { endpoint, slot, device, device_count })
    }

    fn choose(
        &self,
        EndpointRequest { provider, rail, .. }: &EndpointRequest,
        local: SocketAddr,
    ) -> Result<(Info, usize)> {
        if !is_connectionless(provider)? {
            return Err(unusable("this host has no such provider".into()));
        }
        let mut offers = Info::connectionless(Some(provider), None)?;
        // Where devices have IP addresses, the user chooses each rail's by the address that its ends meet at.
        let has_ip_addresses = offers.iter().any(Info::has_ip_addresses);
        if has_ip_addresses {
            offers.retain(|info| info.source().is_some_and(|source| source.is_ipv4() == local.is_ipv4()));
            offers.splice(..0, Info::connectionless(Some(provider), Some(local)).unwrap_or_default());
        }
        offers.retain(|info| self.allowed.allow(info));
        let names = device_names(&offers);
        let count = if has_ip_addresses { 1 } else { names.len().max(1) };
        let chosen = offers.into_iter().find(|info| names.get(rail % count) == Some(&info.domain_name()));
        Ok((chosen.ok_or_else(|| unusable("it has no device that `devices` allows".into()))?, count))
    }

    fn domain(&self, name: String, info: &Info) -> Result<Arc<Domain>> {
        // A provider over sockets pins nothing, so its endpoints gain nothing by sharing. On libfabric 2 their queues would
        // all watch the domain's one epoll set, which Linux refuses past a handful.
        if info.has_ip_addresses() && !info.limits().pins_memory {
            return Domain::open(info);
        }
        // A domain has addresses of one form.
        let key = (name, info.source().is_some_and(|source| source.is_ipv6()));
        let mut domains = self.domains.lock();
        if let Some(domain) = domains.get(&key) {
            return Ok(domain.clone());
        }
        tracing::debug!(device = key.0, "opening a device");
        Ok(domains.entry(key).or_insert(Domain::open(info)?).clone())
    }
}

/// Past the limit, the error is [`TOO_MANY_ENDPOINTS`].
fn take_slot(device: &str, info: &Info, is_automatic: bool) -> Result<EndpointSlot> {
    static COUNTS: Mutex<BTreeMap<String, Arc<()>>> = Mutex::new(BTreeMap::new());
    let limit = info.most_endpoints().map_or(usize::MAX, |most| most.div_ceil(2)).min(MOST_AUTOMATIC_ENDPOINTS);
    let mut counts = COUNTS.lock();
    let count = counts.entry(device.into()).or_default();
    if is_automatic && Arc::strong_count(count) > limit {
        let cause = format!("{device} has {limit} endpoints open, the most that are opened unless it is named");
        return Err(Error::new(TOO_MANY_ENDPOINTS, cause));
    }
    Ok(EndpointSlot(count.clone()))
}
