//! One host's side of the simulated network: listens, and opens links.

use std::sync::Arc;
use std::task::Waker;

use super::keys::Registration;
use super::{Details, READABLE, SharedNetwork, Simulated, address_of};
use crate::link::{
    DeviceLink, Doorbells, EndpointRequest, Link, LinkEvent, LinkId, LinkInfo, LinkRequest, ListenPlan, Look, Network,
    OpenLink, PostError, Receives, Rest, Routing, SharedQueue, Sleep, SocketId,
};
use crate::memory::{KeyRequest, PendingKeys, SharedCache, Span, VolatileSlice};
use crate::rma::DeviceId;
use crate::seeded::cover;
use crate::{Address, Error, ErrorKind, Result};

pub struct SimulatedHost {
    network: SharedNetwork,
    host: usize,
    queue: Arc<SharedQueue<Simulated>>,
    cache: SharedCache,
}

impl SimulatedHost {
    pub fn new(network: SharedNetwork, host: usize) -> Self {
        let queue = SharedQueue::new(Simulated { network: network.clone(), host, shared_pool: None });
        Self { network, host, queue, cache: SharedCache::new(0) }
    }
}

impl Network for SimulatedHost {
    fn queues(&self) -> Vec<Arc<SharedQueue>> {
        vec![self.queue.clone()]
    }

    fn listen(&self, plan: ListenPlan, _: usize) -> Result<(Vec<SocketId>, Address)> {
        let (rail, mut network) = (*plan.details.downcast().unwrap(), self.network.lock());
        let socket = network.new_id();
        network.adapters[self.host].sockets.insert(rail, socket);
        Ok((vec![socket], address_of(self.host, rail)))
    }

    fn stop_listening(&self, socket: SocketId) {
        let adapter = &mut self.network.lock().adapters[self.host];
        adapter.sockets.retain(|_, other| *other != socket);
        adapter.closed_sockets.push(socket);
    }

    fn reject(&self, mut request: LinkRequest, data: &[u8]) {
        let Some(Details::Caller(caller)) = request.details.downcast_mut() else { panic!("only a caller is rejected") };
        caller.rejection = data.into();
    }

    fn open(&self, request: LinkRequest, receives: &Receives, data: &[u8], routing: Routing) -> Result<OpenLink> {
        let (info, mailbox) =
            self.queue.open(|queue| queue.open(request, receives, data), |info| info.id, routing.cookie)?;
        let mut link = DeviceLink::new(&info, self.queue.clone(), mailbox, routing.cookie);
        if !info.capabilities.receives_in_place {
            return Ok(OpenLink { info, link: Box::new(link) });
        }
        link.prepare_heads()?;
        let (network, host, id) = (self.network.clone(), self.host, info.id);
        Ok(OpenLink { info, link: Box::new(InPlace { link, network, host, id, page: Vec::new() }) })
    }

    fn open_endpoint(&self, _: EndpointRequest, _: &LinkInfo) -> Result<OpenLink> {
        unreachable!("a simulated link never moves")
    }

    fn register_for_peers(&self, devices: &[DeviceId], request: KeyRequest) -> Box<dyn PendingKeys> {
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

    fn registration_cache(&self) -> &SharedCache {
        &self.cache
    }

    fn registered_bytes(&self) -> usize {
        0
    }

    fn close(&self) {}
}

/// A link that shows its pages where they lie and has no device, as a link in shared memory does.
struct InPlace {
    link: DeviceLink,
    network: SharedNetwork,
    host: usize,
    id: LinkId,
    page: Vec<u8>,
}

impl Link for InPlace {
    fn attach(&mut self, waker: &Waker, doorbells: &Arc<Doorbells>) -> Result<()> {
        self.link.attach(waker, doorbells)
    }

    fn send(&mut self, head: &[u8], parts: &[Span], context: u64) -> Result<(), PostError> {
        self.link.send(head, parts, context)
    }

    fn inject(&mut self, parts: &[VolatileSlice<'_>]) -> bool {
        self.link.inject(parts)
    }

    fn poll(&mut self, look: Look) {
        self.link.poll(look);
    }

    fn next_event(&mut self) -> Option<LinkEvent<'_>> {
        let event = self.link.next_event()?;
        if !matches!(event, LinkEvent::Completed(READABLE)) {
            return Some(event);
        }
        let unread = &mut self.network.lock().adapters[self.host].unread;
        (_, self.page) = unread.extract_if(.., |(on, _)| *on == self.id).next().unwrap();
        Some(LinkEvent::InPlace { page: self.page[..].into(), payload: [][..].into() })
    }

    fn wants_polling(&self) -> bool {
        false
    }

    fn arm(&mut self, rest: Rest) -> Sleep {
        self.link.arm(rest)
    }

    fn close(&mut self) {
        self.link.close();
    }

    fn trim(&mut self, _: bool) {}

    fn shares_queue(&self) -> bool {
        true
    }
}
