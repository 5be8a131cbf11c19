//! A network in memory, on a virtual clock, with which the whole engine runs from a seed.
//!
//! It does the worst that its [`Capabilities`](super::Capabilities) allow, and panics where the engine goes beyond them.
//! Each host has one address on each rail, and each rail is a device of its own.

mod end;
mod keys;
mod network;
mod opening;
mod polling;
mod profile;

use std::collections::VecDeque;
use std::sync::Arc;

use end::{Completion, End, Operation, Packet};
pub use network::Network;
use network::{Request, failed};
pub use opening::SimulatedHost;
use parking_lot::Mutex;
pub use profile::Profile;

use super::{
    LinkId, LinkInfo, LinkRequest, ListenPlan, MovePolicy, PollScope, PostError, Queue, QueueEvent, Receives, Sleep,
};
use crate::memory::{Pool, Span, SpanMut, Target};
use crate::platform::Sleeper;
use crate::rma::{DeviceId, RemoteAddress};
use crate::{Address, ErrorKind, Result};

pub type SharedNetwork = Arc<Mutex<Network>>;

/// The context of a completion which says that a page waits to be read in place.
const READABLE: u64 = u64::MAX / 2;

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

/// One host's queue.
struct Simulated {
    network: SharedNetwork,
    host: usize,
    shared_pool: Option<Arc<Pool>>,
}

impl Simulated {
    fn open(&mut self, request: LinkRequest, receives: &Receives, data: &[u8]) -> Result<LinkInfo> {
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
        Ok(LinkInfo {
            id,
            transport: "simulated".into(),
            local,
            remote: request.remote,
            device,
            capabilities: request.capabilities,
        })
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

impl Queue for Simulated {
    /// Callers reach a host through its queue too, so the queue is polled and slept on even with no link.
    fn link_count(&self) -> usize {
        usize::MAX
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

    fn poll(&mut self, scope: PollScope, events: &mut Vec<QueueEvent>) {
        let mut network = self.network.lock();
        let links: Vec<_> = network.ends.iter().filter(|(_, end)| end.host == self.host).map(|(id, _)| *id).collect();
        for link in links {
            network.poll_link(link, events);
        }
        if scope == PollScope::Data {
            return;
        }
        events.extend(network.adapters[self.host].closed_sockets.drain(..).map(QueueEvent::SocketClosed));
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
            events.push(QueueEvent::Request { socket, request: request.into(), data });
        }
    }

    fn prepare_to_sleep(&mut self, _: PollScope) -> Sleep {
        self.post_shared_receives();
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
