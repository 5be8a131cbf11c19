//! The engine's transport: libfabric's connected endpoints, and the shared memory that links move onto. Each call goes to
//! the one that owns its link.
//!
//! A poll of libfabric is a system call, so a transport that has no links is neither polled for data nor slept on.

use std::ops::ControlFlow;

use super::connected::ConnectedTransport;
use super::shm::{Channel, RingLinks};
use super::{
    Link, LinkActivity, LinkId, LinkRequest, ListenPlan, PollScope, PostError, Receives, Sleep, SocketId, Transport,
    TransportEvent,
};
use crate::memory::{KeyRequest, PendingKeys, Pool, RegistrationCache, Span, SpanMut, Target, VolatileSlice};
use crate::platform::Sleeper;
use crate::rma::{DeviceId, RemoteAddress};
use crate::{Address, Result};

pub struct CombinedTransport {
    pub connected: ConnectedTransport,
    pub rings: RingLinks,
}

/// A ring registers nothing, posts no receives and has no remote memory. To `connected`, its id is a link that is gone.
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

    fn reject(&mut self, request: LinkRequest, data: &[u8]) {
        self.connected.reject(request, data);
    }

    fn close(&mut self, link: LinkId) {
        if RingLinks::owns(link) { self.rings.close(link) } else { self.connected.close(link) }
    }

    fn register_pool(&mut self, link: LinkId, pool: &Pool) -> Result<()> {
        self.connected.register_pool(link, pool)
    }

    fn post_receives(&mut self, link: LinkId, take: &dyn Fn() -> Option<SpanMut>) -> Result<()> {
        self.connected.post_receives(link, take)
    }

    fn post_shared_receives(&mut self) {
        self.connected.post_shared_receives();
    }

    fn receive_in_place(&mut self, link: LinkId, handle: &mut dyn FnMut(VolatileSlice<'_>) -> ControlFlow<()>) {
        self.rings.receive(link, handle);
    }

    fn send(&mut self, link: LinkId, parts: &[&Span], remote_data: Option<u64>, context: u64) -> Result<(), PostError> {
        if RingLinks::owns(link) {
            self.rings.send(link, parts.iter().map(|part| part.as_volatile()))
        } else {
            self.connected.send(link, parts, remote_data, context)
        }
    }

    fn inject(&mut self, link: LinkId, bytes: &[u8], context: u64) -> Result<(), PostError> {
        if RingLinks::owns(link) {
            self.rings.send(link, [bytes.into()].into_iter())
        } else {
            self.connected.inject(link, bytes, context)
        }
    }

    fn read(&mut self, link: LinkId, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError> {
        self.connected.read(link, into, from, context)
    }

    fn write(
        &mut self,
        link: LinkId,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        context: u64,
    ) -> Result<(), PostError> {
        self.connected.write(link, from, to, confirm, context)
    }

    fn register_for_peers(&mut self, devices: &[DeviceId], request: KeyRequest) -> Box<dyn PendingKeys> {
        self.connected.register_for_peers(devices, request)
    }

    fn registration_cache(&mut self) -> &mut RegistrationCache {
        self.connected.registration_cache()
    }

    fn registered_bytes(&self) -> usize {
        self.connected.registered_bytes()
    }

    fn poll(&mut self, scope: PollScope, events: &mut Vec<TransportEvent>) {
        if scope == PollScope::All || self.connected.has_links() {
            self.connected.poll(scope, events);
        }
        if !self.rings.is_empty() {
            self.rings.poll(scope, events);
        }
    }

    fn prepare_to_sleep(&mut self, scope: PollScope) -> Sleep {
        let may_sleep = self.rings.prepare_to_sleep();
        if !may_sleep {
            return Sleep::NotYet;
        }
        if self.connected.has_links() { self.connected.prepare_to_sleep(scope) } else { Sleep::UntilWoken }
    }

    fn watch(&mut self, sleeper: Sleeper, is_watched: bool) {
        self.connected.watch(sleeper, is_watched && self.connected.has_links());
        self.rings.watch(sleeper, is_watched && !self.rings.is_empty());
    }

    fn activity(&self, link: LinkId) -> Option<LinkActivity> {
        self.connected.activity(link)
    }

    fn trim_link(&mut self, link: LinkId) {
        if RingLinks::owns(link) { self.rings.trim(link) } else { self.connected.trim_link(link) }
    }

    fn trim(&mut self) {
        self.connected.trim();
    }
}
