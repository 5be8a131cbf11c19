//! A transport in memory, on a virtual clock, with which the whole engine runs from a seed.
//!
//! It does the worst that its [`Capabilities`](super::Capabilities) allow, and panics where the engine goes beyond them.
//! Each host has one address on each rail, and each rail is a device of its own.

mod end;
mod keys;
mod network;
mod polling;
mod profile;

use std::collections::VecDeque;
use std::sync::Arc;

use end::{Completion, End, Operation, Packet};
use keys::Registration;
pub use network::Network;
use network::{Request, failed};
use parking_lot::Mutex;
pub use profile::Profile;

use super::{
    Link, LinkId, LinkRequest, ListenPlan, MovePolicy, PollScope, PostError, Receives, Sleep, SocketId, Transport,
    TransportEvent,
};
use crate::memory::{KeyRequest, PendingKeys, Pool, RegistrationCache, Span, SpanMut, Target};
use crate::platform::Sleeper;
use crate::rma::{DeviceId, RemoteAddress};
use crate::seeded::cover;
use crate::{Address, Error, ErrorKind, Result};

pub type SharedNetwork = Arc<Mutex<Network>>;

pub fn address_of(host: usize, rail: usize) -> Address {
    Address::new(&format!("10.0.{rail}.{host}"), 1, Some("simulated")).unwrap()
}

pub fn plan_listening(rail: usize) -> ListenPlan {
    ListenPlan { move_policy: MovePolicy::Never, details: Box::new(rail) }
}

pub fn route_to(network: &SharedNetwork, host: usize, rail: usize) -> LinkRequest {
    let capabilities = network.lock().profile.capabilities;
    LinkRequest {
        remote: address_of(host, rail),
        capabilities,
        move_policy: MovePolicy::Never,
        details: Box::new(Details::Route { host, rail }),
    }
}

enum Details {
    Route { host: usize, rail: usize },
    Caller(Caller),
}

/// A caller that waits for its answer. Dropping it rejects it.
struct Caller {
    network: SharedNetwork,
    link: Option<LinkId>,
    rail: usize,
    rejection: Vec<u8>,
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some(link) = self.link {
            self.network.lock().deliver(link, Packet::Close(failed(ErrorKind::Refused, &self.rejection)));
        }
    }
}

/// One host's view of the network.
pub struct Simulated {
    network: SharedNetwork,
    host: usize,
    shared_pool: Option<Arc<Pool>>,
    cache: RegistrationCache,
}

impl Simulated {
    pub fn new(network: SharedNetwork, host: usize) -> Self {
        Self { network, host, shared_pool: None, cache: RegistrationCache::new(0) }
    }

    fn send_message(
        &self,
        link: LinkId,
        bytes: Vec<u8>,
        remote_data: Option<u64>,
        operation: Operation,
    ) -> Result<(), PostError> {
        let mut network = self.network.lock();
        assert!(bytes.len() <= network.profile.capabilities.max_message);
        let number = network.post(link, operation)?;
        let confirm = (!network.profile.completes_early).then_some(number);
        if confirm.is_none() {
            network.complete(Some(link), Completion { number, bytes: Vec::new() });
        }
        network.send_from(link, Packet::Message { bytes, remote_data, confirm });
        Ok(())
    }

    fn check_remote_access(&self, len: usize) {
        let capabilities = self.network.lock().profile.capabilities;
        assert!(capabilities.has_remote_memory && len <= capabilities.max_transfer);
    }
}

impl Transport for Simulated {
    fn listen(&mut self, plan: ListenPlan, _: usize) -> Result<(Vec<SocketId>, Address)> {
        let (rail, mut network) = (*plan.details.downcast().unwrap(), self.network.lock());
        let socket = network.new_id();
        network.adapters[self.host].sockets.insert(rail, socket);
        Ok((vec![socket], address_of(self.host, rail)))
    }

    fn stop_listening(&mut self, socket: SocketId) {
        let adapter = &mut self.network.lock().adapters[self.host];
        adapter.sockets.retain(|_, other| *other != socket);
        adapter.closed_sockets.push(socket);
    }

    fn open(&mut self, request: LinkRequest, receives: &Receives, data: &[u8]) -> Result<Link> {
        let mut details: Box<Details> = request.details.downcast().unwrap();
        let mut network = self.network.lock();
        let (Details::Route { rail, .. } | Details::Caller(Caller { rail, .. })) = *details;
        let (id, end) = (network.new_id(), End::new(self.host, rail, network.clock.now()));
        network.ends.insert(id, end);
        match &mut *details {
            Details::Route { host, .. } => {
                let (due, request) =
                    (network.arrival_on(rail), Request { caller: id, from_host: self.host, rail, data: data.into() });
                network.adapters[*host].requests.insert(due, request);
            }
            Details::Caller(caller) => network.accept(id, caller.link.take().unwrap(), data),
        }
        match receives {
            Receives::Own { first, depth } => {
                let end = network.ends.get_mut(&id).unwrap();
                (end.receives, end.receive_depth) =
                    (Some(VecDeque::new()), request.capabilities.receive_depth.min(*depth));
                drop(network);
                self.post_receives(id, &|| first.take())?;
            }
            Receives::Shared(size) => {
                drop(network);
                self.shared_pool.get_or_insert_with(|| Pool::new(*size).unwrap());
                self.post_shared_receives();
            }
        }
        let (local, device) = (address_of(self.host, rail), DeviceId(rail as u64));
        Ok(Link {
            id,
            transport: "simulated".into(),
            local,
            remote: request.remote,
            device,
            capabilities: request.capabilities,
        })
    }

    fn reject(&mut self, mut request: LinkRequest, data: &[u8]) {
        let Some(Details::Caller(caller)) = request.details.downcast_mut() else { panic!("only a caller is rejected") };
        caller.rejection = data.into();
    }

    fn close(&mut self, link: LinkId) {
        self.network.lock().close(link);
    }

    fn register_pool(&mut self, _: LinkId, _: &Pool) -> Result<()> {
        Ok(())
    }

    fn post_receives(&mut self, link: LinkId, take: &dyn Fn() -> Option<SpanMut>) -> Result<()> {
        if let Some(end) = self.network.lock().ends.get_mut(&link) {
            let receives = end.receives.as_mut().expect("the link has shared receives");
            receives.extend(std::iter::from_fn(take).take(end.receive_depth - receives.len()));
        }
        Ok(())
    }

    fn post_shared_receives(&mut self) {
        let free = std::iter::from_fn(|| self.shared_pool.as_ref()?.take());
        self.network.lock().adapters[self.host].shared_receives.extend(free);
    }

    fn receive_in_place(&mut self, link: LinkId, handle: &mut super::InPlaceHandler<'_>) {
        let take = || self.network.lock().adapters[self.host].unread.extract_if(.., |(on, _)| *on == link).next();
        _ = std::iter::from_fn(take).try_for_each(|(_, bytes)| handle(bytes[..].into(), [][..].into()));
    }

    fn send(&mut self, link: LinkId, parts: &[&Span], remote_data: Option<u64>, context: u64) -> Result<(), PostError> {
        let capabilities = self.network.lock().profile.capabilities;
        assert!(!parts.is_empty() && (capabilities.receives_in_place || parts.len() <= capabilities.max_gather));
        let bytes = parts.iter().map(|part| part.as_volatile().to_vec()).collect::<Vec<_>>().concat();
        let _sources = parts.iter().copied().cloned().collect();
        self.send_message(link, bytes, remote_data, Operation { context, _sources, target: None })
    }

    fn inject(&mut self, link: LinkId, bytes: &[u8], _remote_data: Option<u64>, context: u64) -> Result<(), PostError> {
        let capabilities = self.network.lock().profile.capabilities;
        assert!(bytes.len() <= capabilities.max_inject);
        if capabilities.completes_injects {
            return self.send_message(
                link,
                bytes.into(),
                None,
                Operation { context, _sources: Vec::new(), target: None },
            );
        }
        let mut network = self.network.lock();
        network.ends.get(&link).filter(|end| !end.is_closing).ok_or(PostError::Busy)?;
        network.send_from(link, Packet::Message { bytes: bytes.into(), remote_data: None, confirm: None });
        Ok(())
    }

    fn read(&mut self, link: LinkId, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError> {
        self.check_remote_access(into.len());
        let mut network = self.network.lock();
        let number = network.post(link, Operation { context, _sources: Vec::new(), target: Some(into.clone()) })?;
        network.send_from(link, Packet::Read { from, len: into.len(), number });
        Ok(())
    }

    fn write(
        &mut self,
        link: LinkId,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        context: u64,
    ) -> Result<(), PostError> {
        self.check_remote_access(from.len());
        let mut network = self.network.lock();
        let number = network.post(link, Operation { context, _sources: vec![from.clone()], target: None })?;
        if !confirm {
            network.complete(Some(link), Completion { number, bytes: Vec::new() });
        }
        let bytes = from.as_volatile().to_vec();
        network.send_from(link, Packet::Write { to, bytes, confirm: confirm.then_some(number) });
        Ok(())
    }

    fn register_for_peers(&mut self, devices: &[DeviceId], request: KeyRequest) -> Box<dyn PendingKeys> {
        let network = &mut *self.network.lock();
        network.key_requests += 1;
        let mut ready_at = network.clock.now();
        if network.profile.capabilities.pins_memory && network.random.one_in(2) {
            cover("a registration is slow");
            ready_at += network.random.micros(8000);
            network.wakers.insert(ready_at, request.waker);
        }
        let result = if network.profile.fails_registrations && network.random.one_in(3) {
            cover("a registration fails");
            Err(Error::new(ErrorKind::OutOfMemory, "no memory can be locked"))
        } else {
            Ok(network.keys.open(devices, request.memory))
        };
        Box::new(Registration { clock: network.clock.clone(), ready_at, result: Some(result) })
    }

    fn registration_cache(&mut self) -> &mut RegistrationCache {
        &mut self.cache
    }

    fn registered_bytes(&self) -> usize {
        0
    }

    fn poll(&mut self, scope: PollScope, events: &mut Vec<TransportEvent>) {
        let mut network = self.network.lock();
        let links: Vec<_> = network.ends.iter().filter(|(_, end)| end.host == self.host).map(|(id, _)| *id).collect();
        for link in links {
            network.poll_link(link, events);
        }
        if scope == PollScope::Data {
            return;
        }
        events.extend(network.adapters[self.host].closed_sockets.drain(..).map(TransportEvent::SocketClosed));
        let now = network.clock.now();
        while let Some(Request { caller, from_host, rail, data }) = network.adapters[self.host].requests.pop_due(now) {
            let Some(&socket) = network.adapters[self.host].sockets.get(&rail) else {
                network.deliver(caller, Packet::Close(failed(ErrorKind::Refused, &[])));
                continue;
            };
            let caller = Caller { network: self.network.clone(), link: Some(caller), rail, rejection: Vec::new() };
            let (remote, capabilities) = (address_of(from_host, rail), network.profile.capabilities);
            let request = LinkRequest {
                remote,
                capabilities,
                move_policy: MovePolicy::Never,
                details: Box::new(Details::Caller(caller)),
            };
            events.push(TransportEvent::Request { socket, request: request.into(), data });
        }
    }

    fn prepare_to_sleep(&mut self, _: PollScope) -> Sleep {
        let network = self.network.lock();
        let is_any_due = network.next_due(self.host).is_some_and(|due| due <= network.clock.now());
        if is_any_due { Sleep::NotYet } else { Sleep::UntilWoken }
    }

    fn watch(&mut self, sleeper: Sleeper, is_watched: bool) {
        let sleepers = &mut self.network.lock().adapters[self.host].sleepers;
        sleepers.retain(|other| *other != sleeper);
        sleepers.extend(is_watched.then_some(sleeper));
    }
}
