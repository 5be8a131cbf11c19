//! The engine's transport: libfabric's connected endpoints, and the shared memory and connectionless endpoints that links
//! move onto. Each call goes to the one that owns its link.
//!
//! A poll of libfabric is a system call, so a transport that has no links is neither polled for data nor slept on.

use std::sync::Arc;

use super::connected::ConnectedTransport;
use super::connectionless::EndpointLinks;
use super::shm::{Channel, RingLinks};
use super::{
    CloseCause, Devices, EndpointRequest, InPlaceHandler, Link, LinkActivity, LinkId, LinkRequest, ListenPlan,
    PollScope, PostError, Receives, Sleep, SocketId, Transport, TransportEvent,
};
use crate::fabric::Operation;
use crate::memory::{DomainRegistration, KeyRequest, PendingKeys, Pool, RegistrationCache, Span, SpanMut, Target};
use crate::platform::{Reactor, Sleeper};
use crate::rma::{DeviceId, RemoteAddress};
use crate::table::IdMap;
use crate::{Address, Result};

pub struct CombinedTransport {
    endpoints: EndpointLinks,
    rings: RingLinks,
    connected: ConnectedTransport,
    /// A connectionless fabric says nothing of a peer that has gone, so each of its links closes with the one that its ends
    /// met on. This has the former by the latter.
    endpoints_by_met_on: IdMap<LinkId>,
    /// The reverse, for those that the engine has no more use for.
    retired: IdMap<LinkId>,
    reactor: Arc<Reactor>,
}

impl CombinedTransport {
    /// It opens no descriptor until it is used.
    pub fn new(reactor: &Arc<Reactor>, registration_cache_bytes: usize, devices: &Devices) -> Self {
        Self {
            endpoints: EndpointLinks::new(reactor.clone(), devices.clone()),
            rings: RingLinks::new(reactor.clone()),
            connected: ConnectedTransport::new(reactor.clone(), registration_cache_bytes, devices.clone()),
            endpoints_by_met_on: IdMap::default(),
            retired: IdMap::default(),
            reactor: reactor.clone(),
        }
    }

    fn close_retired(&mut self, endpoint: LinkId) {
        if let Some(met_on) = self.retired.remove(&endpoint) {
            self.connected.close(met_on);
        }
    }

    /// Closes the other link of each pair of which these events close one.
    fn close_pairs(&mut self, events: &mut Vec<TransportEvent>, from: usize) {
        for index in from..events.len() {
            let TransportEvent::Closed { link, .. } = events[index] else { continue };
            self.close_retired(link);
            if let Some(endpoint) = self.endpoints_by_met_on.remove(&link) {
                self.retired.remove(&endpoint);
                self.endpoints.handle_peer_gone(endpoint, events);
            }
        }
    }
}

/// A ring registers nothing, posts no receives and has no remote memory. To `connected`, another's id is a link that is
/// gone.
impl Transport for CombinedTransport {
    fn listen(&mut self, plan: ListenPlan, request_size: usize) -> Result<(Vec<SocketId>, Address)> {
        self.connected.listen(plan, request_size)
    }

    fn stop_listening(&mut self, socket: SocketId) {
        self.connected.stop_listening(socket);
    }

    fn open(&mut self, request: LinkRequest, receives: &Receives, data: &[u8]) -> Result<Link> {
        self.connected.open(request, receives, data)
    }

    fn open_shared(&mut self, channel: Channel, met_on: &Link) -> Result<Link> {
        self.rings.open(channel, met_on)
    }

    fn open_endpoint(&mut self, request: EndpointRequest, met_on: &Link) -> Result<LinkId> {
        let link = self.endpoints.open(request, met_on)?;
        self.endpoints_by_met_on.insert(met_on.id, link);
        Ok(link)
    }

    fn connect_endpoint(&mut self, link: LinkId, peer_name: &[u8]) -> Result<()> {
        self.endpoints.get_mut(link).map_or(Ok(()), |link| link.set_peer(peer_name))
    }

    fn retire(&mut self, met_on: LinkId, moved_to: LinkId) {
        if self.endpoints.get_mut(moved_to).is_some() {
            self.retired.insert(moved_to, met_on);
        } else {
            self.connected.close(met_on);
        }
    }

    fn reject(&mut self, request: LinkRequest, data: &[u8]) {
        self.connected.reject(request, data);
    }

    fn close(&mut self, link: LinkId) {
        if RingLinks::owns(link) {
            self.rings.close(link);
        } else if EndpointLinks::owns(link) {
            self.endpoints.close(link, CloseCause::Local);
            self.close_retired(link);
        } else {
            self.connected.close(link);
        }
    }

    fn register_pool(&mut self, link: LinkId, pool: &Pool) -> Result<()> {
        match self.endpoints.get_mut(link) {
            Some(link) => self.connected.registration_cache().pin(&link.endpoint.domain, pool.memory()),
            None => self.connected.register_pool(link, pool),
        }
    }

    fn post_receives(&mut self, link: LinkId, take: &dyn Fn() -> Option<SpanMut>) -> Result<()> {
        if EndpointLinks::owns(link) {
            self.endpoints.post_receives(link, take, self.connected.registration_cache())
        } else {
            self.connected.post_receives(link, take)
        }
    }

    fn post_shared_receives(&mut self) {
        self.connected.post_shared_receives();
    }

    fn receive_in_place(&mut self, link: LinkId, handle: &mut InPlaceHandler<'_>) {
        self.rings.receive(link, handle);
    }

    fn end_burst(&mut self, link: LinkId) {
        self.rings.end_burst(link);
    }

    fn send(&mut self, link: LinkId, parts: &[&Span], remote_data: Option<u64>, context: u64) -> Result<(), PostError> {
        if RingLinks::owns(link) {
            self.rings.send(link, parts)
        } else if EndpointLinks::owns(link) {
            self.endpoints.send(link, parts, context, self.connected.registration_cache())
        } else {
            self.connected.send(link, parts, remote_data, context)
        }
    }

    fn inject(&mut self, link: LinkId, bytes: &[u8], remote_data: Option<u64>, context: u64) -> Result<(), PostError> {
        if RingLinks::owns(link) {
            self.rings.inject(link, bytes)
        } else {
            self.connected.inject(link, bytes, remote_data, context)
        }
    }

    fn read(&mut self, link: LinkId, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError> {
        if !EndpointLinks::owns(link) {
            return self.connected.read(link, into, from, context);
        }
        let cache = self.connected.registration_cache();
        self.endpoints
            .post(link, context, |domain| Ok(Operation::Read { into: cache.register(domain, into.clone())?, from }))
    }

    fn write(
        &mut self,
        link: LinkId,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        context: u64,
    ) -> Result<(), PostError> {
        if !EndpointLinks::owns(link) {
            return self.connected.write(link, from, to, confirm, context);
        }
        let cache = self.connected.registration_cache();
        self.endpoints.post(link, context, |domain| {
            Ok(Operation::Write { from: cache.register(domain, from.clone())?, to, confirm })
        })
    }

    fn register_for_peers(&mut self, devices: &[DeviceId], request: KeyRequest) -> Box<dyn PendingKeys> {
        let domains = self.connected.domains().chain(self.endpoints.domains()).cloned().collect();
        Box::new(DomainRegistration::start(domains, devices, request, self.connected.registration_cache()))
    }

    fn registration_cache(&mut self) -> &mut RegistrationCache {
        self.connected.registration_cache()
    }

    fn registered_bytes(&self) -> usize {
        self.connected.registered_bytes() + self.endpoints.registered_bytes()
    }

    fn poll(&mut self, scope: PollScope, events: &mut Vec<TransportEvent>) {
        let before = events.len();
        if scope == PollScope::All || self.connected.link_count() > self.retired.len() {
            self.connected.poll(scope, events);
        }
        if !self.rings.is_empty() {
            self.rings.poll(scope, events);
        }
        if !self.endpoints.is_empty() {
            self.endpoints.poll(events);
        }
        if !self.endpoints_by_met_on.is_empty() {
            self.close_pairs(events, before);
        }
    }

    fn prepare_to_sleep(&mut self, scope: PollScope) -> Sleep {
        let may_sleep = self.rings.prepare_to_sleep();
        if !may_sleep {
            return Sleep::NotYet;
        }
        let sleep =
            if self.connected.link_count() > 0 { self.connected.prepare_to_sleep(scope) } else { Sleep::UntilWoken };
        if self.endpoints.is_empty() { sleep } else { sleep.and(self.endpoints.prepare_to_sleep()) }
    }

    fn watch(&mut self, sleeper: Sleeper, is_watched: bool) {
        self.connected.watch(sleeper, is_watched && self.connected.link_count() > 0);
        self.rings.watch(sleeper, is_watched && !self.rings.is_empty());
        self.endpoints.watch(sleeper, is_watched);
    }

    fn activity(&self, link: LinkId) -> Option<LinkActivity> {
        self.connected.activity(link)
    }

    fn trim_link(&mut self, link: LinkId) {
        if RingLinks::owns(link) { self.rings.trim(link) } else { self.connected.trim_link(link) }
    }

    fn trim(&mut self) {
        if self.reactor.is_closed() {
            let emptied = self.registration_cache().successor();
            *self = Self::new(&self.reactor, 0, &Devices::default());
            *self.registration_cache() = emptied;
        }
        self.connected.trim();
        self.endpoints.trim();
        self.rings.free_seats();
    }
}
