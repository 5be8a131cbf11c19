//! This host's libfabric devices. Each is opened when it is first used.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::connectionless::EndpointQueue;
use super::{
    ConnectedQueue, DeviceLink, Devices, EndpointRequest, LinkInfo, LinkRequest, ListenPlan, MovePolicy, Network,
    OpenLink, Receives, Routing, SharedQueue, SocketId, ring,
};
use crate::fabric::require_descriptors;
use crate::memory::{DomainRegistration, KeyRequest, PendingKeys, SharedCache};
use crate::platform::Reactor;
use crate::rma::DeviceId;
use crate::{Address, Result};

/// tcp copies a message in the call that posts or polls it, under its queue's lock. So links that threads are to use side by side
/// need a queue each. A queue takes several descriptors, and so only this many links have one of their own at a time.
const MOST_OWN_QUEUES: usize = 16;

pub struct HostNetwork {
    connected: Arc<SharedQueue<ConnectedQueue>>,
    endpoints: Arc<SharedQueue<EndpointQueue>>,
    own_queues: Mutex<Vec<Weak<SharedQueue<ConnectedQueue>>>>,
    cache: SharedCache,
    reactor: Arc<Reactor>,
}

impl HostNetwork {
    /// `reactor` is that of the poller which polls the shared queues.
    pub fn new(reactor: &Arc<Reactor>, registration_cache_bytes: usize, devices: &Devices) -> Self {
        let cache = SharedCache::new(registration_cache_bytes);
        Self {
            connected: SharedQueue::new(ConnectedQueue::new(Some(reactor.clone()), cache.clone(), devices.clone())),
            endpoints: SharedQueue::new(EndpointQueue::new(reactor.clone(), cache.clone(), devices.clone())),
            own_queues: Mutex::default(),
            cache,
            reactor: reactor.clone(),
        }
    }

    fn take_own_queue(&self) -> Option<Arc<SharedQueue<ConnectedQueue>>> {
        let mut own_queues = self.own_queues.lock();
        own_queues.retain(|queue| queue.strong_count() > 0);
        let open = || SharedQueue::new(ConnectedQueue::new(None, self.cache.clone(), Devices::default()));
        // Near the limit on descriptors, the shared queue can still take the link.
        let has_room = own_queues.len() < MOST_OWN_QUEUES && require_descriptors("open a queue").is_ok();
        has_room.then(open).inspect(|queue| own_queues.push(Arc::downgrade(queue)))
    }
}

/// Whether the link is tcp's, and is likely to carry its connection's traffic itself.
fn stays_on_tcp(request: &LinkRequest) -> bool {
    request.remote.provider() == Some("tcp")
        && match request.move_policy {
            MovePolicy::Never => true,
            MovePolicy::IfPossible => !request.remote.socket().is_ok_and(ring::may_be_local),
            MovePolicy::Required(_) => false,
        }
}

impl Network for HostNetwork {
    fn queues(&self) -> Vec<Arc<SharedQueue>> {
        vec![self.connected.clone(), self.endpoints.clone()]
    }

    fn listen(&self, plan: ListenPlan, request_size: usize) -> Result<(Vec<SocketId>, Address)> {
        self.connected.with(|queue| queue.listen(plan, request_size))
    }

    fn stop_listening(&self, socket: SocketId) {
        self.connected.with(|queue| queue.stop_listening(socket));
    }

    fn open(&self, request: LinkRequest, receives: &Receives, data: &[u8], routing: Routing) -> Result<OpenLink> {
        let wants_own_queue =
            routing.may_have_own_queue && matches!(receives, Receives::Own { .. }) && stays_on_tcp(&request);
        let own_queue = if wants_own_queue { self.take_own_queue() } else { None };
        let queue = own_queue.as_ref().unwrap_or(&self.connected);
        let (info, mailbox) =
            queue.open(|queue| queue.open(request, receives, data), |info| info.id, routing.cookie)?;
        let link = DeviceLink::new(&info, queue.clone(), mailbox, routing.cookie);
        Ok(OpenLink { info, link: Box::new(if own_queue.is_some() { link.polling_own_queue() } else { link }) })
    }

    fn reject(&self, request: LinkRequest, data: &[u8]) {
        ConnectedQueue::reject(request, data);
    }

    fn open_endpoint(&self, request: EndpointRequest, met_on: &LinkInfo) -> Result<OpenLink> {
        let (id, mailbox) = self.endpoints.open(|queue| queue.open(request, met_on), |id| *id, None)?;
        let info = LinkInfo { id, ..met_on.clone() };
        Ok(OpenLink { link: Box::new(DeviceLink::new(&info, self.endpoints.clone(), mailbox, None)), info })
    }

    /// A queue of one link is tcp's, which gives out no keys.
    fn register_for_peers(&self, devices: &[DeviceId], request: KeyRequest) -> Box<dyn PendingKeys> {
        let mut domains: Vec<_> = self.connected.with(|queue| queue.domains().cloned().collect());
        self.endpoints.with(|queue| domains.extend(queue.domains().cloned()));
        Box::new(DomainRegistration::start(domains, devices, request, &mut self.cache.lock()))
    }

    fn registration_cache(&self) -> &SharedCache {
        &self.cache
    }

    fn registered_bytes(&self) -> usize {
        let own_queues: Vec<_> = self.own_queues.lock().iter().filter_map(Weak::upgrade).collect();
        let connected = own_queues.iter().chain([&self.connected]).map(|queue| queue.with(|it| it.registered_bytes()));
        connected.sum::<usize>() + self.endpoints.with(|queue| queue.registered_bytes())
    }

    fn close(&self) {
        let emptied = self.cache.lock().successor();
        let (cache, devices) = (&self.cache, Devices::default);
        self.endpoints.with(|queue| *queue = EndpointQueue::new(self.reactor.clone(), cache.clone(), devices()));
        self.connected.with(|queue| *queue = ConnectedQueue::new(None, cache.clone(), devices()));
        *self.cache.lock() = emptied;
    }
}
