//! Registers memory for a peer to read or write, on each device that a connection uses.
#![allow(unsafe_code)]

use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Once};
use std::task::Waker;
use std::thread;

use super::extent::Extent;
use super::{RegistrationCache, Span, Target};
use crate::fabric::{Domain, Registration};
use crate::rma::{Access, DeviceId, RemoteAddress};
use crate::table::Id;
use crate::{ErrorKind, Result};

/// Pinning more than this would hold up a connection, so a thread of its own does it.
const PINNED_AT_ONCE: usize = 4 << 20;

/// Memory, with what a peer may do to it. Only a [`Target`] can be opened for writing.
#[derive(Clone)]
pub enum Exposable {
    ReadOnly(Span),
    Writable(Target, Access),
}

impl Exposable {
    pub fn span(&self) -> &Span {
        match self {
            Self::ReadOnly(span) => span,
            Self::Writable(target, _) => target,
        }
    }

    pub fn access(&self) -> Access {
        match self {
            Self::ReadOnly(_) => Access::Read,
            Self::Writable(_, access) => *access,
        }
    }
}

/// What to register.
pub struct KeyRequest {
    pub memory: Exposable,
    /// With a connection, a device that pins registers the whole region, and the cache keeps that for the connection's
    /// later requests. That is done only for memory that Rust never borrows, or whose user has vouched for the peer.
    pub keep_for: Option<Id>,
    /// Woken when a slow registration is over.
    pub waker: Waker,
}

/// How a peer reaches some memory. The keys hold until this is dropped.
pub struct RemoteKeys {
    by_device: Vec<(DeviceId, RemoteAddress)>,
    /// The registrations, and then the memory, which drop in that order.
    _guard: Box<dyn Send>,
}

impl RemoteKeys {
    pub fn new(by_device: Vec<(DeviceId, RemoteAddress)>, guard: impl Send + 'static) -> Self {
        Self { by_device, _guard: Box::new(guard) }
    }

    pub fn on(&self, device: DeviceId) -> Option<RemoteAddress> {
        self.by_device.iter().find(|(other, _)| *other == device).map(|(_, address)| *address)
    }
}

/// A registration that may still be running. Dropping it frees the memory at once, as no peer has a key yet.
pub trait PendingKeys: Send {
    /// Gives the result once. Until then it gives `None`, and the request's waker will be woken.
    fn poll(&mut self, cache: &mut RegistrationCache) -> Option<Result<RemoteKeys>>;
}

type Registrations = Vec<Arc<Registration>>;

/// The registrations that the cache did not have.
#[derive(Clone)]
struct Job {
    extents: Vec<(Arc<Domain>, Extent)>,
    access: Access,
}

enum JobState {
    Running(Receiver<Result<Registrations>>),
    Done(Result<Registrations>),
}

impl Job {
    fn run(&self) -> Result<Registrations> {
        // SAFETY: keys leave only in `RemoteKeys`, which holds the `Exposable` that allows this access. Where one is kept
        // open for longer, `may_stay_open` has allowed that.
        self.extents.iter().map(|(domain, extent)| unsafe { domain.register_for_peers(extent, self.access) }).collect()
    }

    fn is_slow(&self) -> bool {
        self.extents.iter().any(|(domain, extent)| domain.limits.pins_memory && extent.len() > PINNED_AT_ONCE)
    }

    fn start(&self, waker: &Waker) -> JobState {
        if !self.is_slow() {
            return JobState::Done(self.run());
        }
        let (job, waker, (report, result)) = (self.clone(), waker.clone(), sync_channel(1));
        let spawned = thread::Builder::new().name("weftnet-register".into()).spawn(move || {
            report.send(job.run()).ok();
            waker.wake();
        });
        match spawned {
            Ok(_) => JobState::Running(result),
            Err(_) => JobState::Done(self.run()),
        }
    }
}

/// [`PendingKeys`] for libfabric's devices.
pub struct DomainRegistration {
    /// `None` once the result has been given.
    request: Option<KeyRequest>,
    devices: Vec<DeviceId>,
    cached: Registrations,
    job: Job,
    state: JobState,
    has_evicted: bool,
}

impl DomainRegistration {
    /// Registers with those of the domains that are wanted, once each.
    pub fn start(
        mut domains: Vec<Arc<Domain>>,
        wanted: &[DeviceId],
        mut request: KeyRequest,
        cache: &mut RegistrationCache,
    ) -> Self {
        if request.keep_for.take_if(|_| !request.memory.span().memory().may_stay_open()).is_some() {
            static WARNING: Once = Once::new();
            WARNING
                .call_once(|| tracing::warn!("`keep_regions_open` does not apply to a region without `trust_peers`"));
        }
        domains.retain(|domain| wanted.contains(&domain.id));
        domains.sort_by_key(|domain| domain.id);
        domains.dedup_by_key(|domain| domain.id);
        let span = request.memory.span();
        let devices = domains.iter().map(|domain| domain.id).collect();
        let (mut cached, mut extents) = (Vec::new(), Vec::new());
        for domain in domains.into_iter().filter(|_| !span.is_empty()) {
            let Some(connection) = request.keep_for.filter(|_| domain.limits.pins_memory) else {
                extents.push((domain, Extent::beside(span, span.offset()..span.offset() + span.len())));
                continue;
            };
            match cache.find_open(&domain, span.memory(), connection) {
                Some(registration) => cached.push(registration),
                None => extents.push((domain, Extent::beside(span, 0..span.memory().size()))),
            }
        }
        let job = Job { extents, access: request.memory.access() };
        Self { state: job.start(&request.waker), request: Some(request), devices, cached, job, has_evicted: false }
    }

    fn finish(&mut self, request: KeyRequest, mut made: Registrations, cache: &mut RegistrationCache) -> RemoteKeys {
        let span = request.memory.span();
        if let Some(connection) = request.keep_for {
            for registration in made.iter().filter(|registration| registration.pins_memory()) {
                cache.keep_open(span.memory(), registration.clone(), connection);
            }
        }
        made.append(&mut self.cached);
        // Empty memory has no registration, and any key will do for it.
        let address_on = |device| {
            let registration = made.iter().find(|registration| registration.device() == device);
            registration.map_or_else(RemoteAddress::default, |registration| registration.remote_address(span))
        };
        let by_device = self.devices.iter().map(|&device| (device, address_on(device))).collect();
        RemoteKeys::new(by_device, (made, request.memory))
    }
}

impl PendingKeys for DomainRegistration {
    fn poll(&mut self, cache: &mut RegistrationCache) -> Option<Result<RemoteKeys>> {
        let result = match &mut self.state {
            JobState::Done(result) => std::mem::replace(result, Ok(Vec::new())),
            JobState::Running(receiver) => receiver.try_recv().ok()?,
        };
        let is_out_of_memory = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory);
        if is_out_of_memory && !self.has_evicted {
            self.has_evicted = true;
            cache.evict_down_to(0);
            self.state = self.job.start(&self.request.as_ref()?.waker);
            return self.poll(cache);
        }
        let request = self.request.take()?;
        Some(result.map(|made| self.finish(request, made, cache)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Region;
    use crate::fabric::{Info, Role};

    /// How many bytes a peer still has a key for, after one message of 10 bytes into the region.
    fn bytes_left_open(region: &mut Region) -> usize {
        let info = Info::find("tcp", Role::Listen(([127, 0, 0, 1], 0).into())).unwrap();
        let mut domain = Domain::open(&info).unwrap();
        Arc::get_mut(&mut domain).unwrap().limits.pins_memory = true;
        let memory = Exposable::Writable(region.target().unwrap().split_to(10), Access::Write);
        let request = KeyRequest { memory, keep_for: Some(Id(1)), waker: Waker::noop().clone() };
        let mut cache = RegistrationCache::new(1 << 20);
        let mut pending = DomainRegistration::start(vec![domain.clone()], &[domain.id], request, &mut cache);
        drop(pending.poll(&mut cache).unwrap().unwrap());
        domain.registered_bytes()
    }

    #[test]
    fn a_peer_keeps_a_key_only_to_a_region_whose_user_has_vouched_for_it() {
        let mut region = Region::new(4096).unwrap();
        assert_eq!(bytes_left_open(&mut region), 0);
        // SAFETY: no peer is given the key.
        unsafe { region.trust_peers() };
        assert_eq!(bytes_left_open(&mut region), 4096);
    }
}
