//! The queue of libfabric's connected endpoints (`FI_EP_MSG`): the tcp and verbs providers.

mod binding;
mod blank;
mod completion_queues;
mod device;
mod link;
mod links;
mod listen_thread;
mod routes;
mod shared_receives;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

pub use binding::Binding;
use blank::trim_if_blank;
use device::Device;
use link::post_receives;
use links::{ANSWER_CHECK, Links};
use listen_thread::{Arrival, ListenThread};
use routes::Route;
pub use routes::find_route;
use shared_receives::SharedReceives;
use smallvec::smallvec;

use super::gather::gather;
use super::{
    Devices, LinkActivity, LinkId, LinkInfo, LinkRequest, ListenPlan, PollScope, PostError, Queue, QueueEvent,
    Receives, Sleep, SocketId,
};
use crate::fabric::{Domain, Errno, Info, Operation};
use crate::memory::{Pool, STUCK_TIME, SharedCache, Span, SpanMut, Target};
use crate::platform::{Reactor, Sleeper, Watchers, is_readable};
use crate::rma::RemoteAddress;
use crate::table::Table;
use crate::{Address, Error, ErrorKind, Result};

const WAITING_REQUESTS: usize = 256;
/// With no receive posted, a tcp socket stays readable. After this many polls for nothing, sleep by the clock.
const FRUITLESS_POLLS: u32 = 4;
const SLEEP_STEP: Duration = Duration::from_micros(250);
const LONGEST_SLEEP_BY_THE_CLOCK: Duration = Duration::from_millis(16);

pub struct ConnectedQueue {
    links: Links,
    /// Dropped before the sockets, whose threads may be waiting to add to it.
    arrivals: Receiver<Arrival>,
    report_arrival: SyncSender<Arrival>,
    sockets: Table<ListenThread>,
    devices: Vec<Device>,
    allowed: Devices,
    cache: SharedCache,
    /// Without one, the queue cannot listen, and its owner watches its descriptors.
    reactor: Option<Arc<Reactor>>,
    can_sleep: bool,
    fruitless_polls: u32,
    watchers: Watchers,
}

impl ConnectedQueue {
    pub fn new(reactor: Option<Arc<Reactor>>, cache: SharedCache, allowed: Devices) -> Self {
        let (report_arrival, arrivals) = sync_channel(WAITING_REQUESTS);
        Self {
            links: Links::default(),
            arrivals,
            report_arrival,
            sockets: Table::default(),
            devices: Vec::new(),
            allowed,
            cache,
            reactor,
            can_sleep: true,
            fruitless_polls: 0,
            watchers: Watchers::default(),
        }
    }

    /// With `can_sleep` false, it opens completion queues with no descriptors, which spares the kernel a wake-up for each packet.
    pub fn sleeping(mut self, can_sleep: bool) -> Self {
        self.can_sleep = can_sleep;
        self
    }

    pub fn registered_bytes(&self) -> usize {
        self.devices.iter().map(|device| device.domain.registered_bytes()).sum()
    }

    fn wake(&self) {
        self.reactor.iter().for_each(|reactor| reactor.wake());
    }

    pub fn domains(&self) -> impl Iterator<Item = &Arc<Domain>> {
        self.devices.iter().map(|device| &device.domain)
    }

    fn open_socket(&mut self, info: &Info, request_size: usize) -> Result<(SocketId, Address)> {
        let (mut address, reactor) = (None, self.reactor.clone().ok_or_else(foreign_address)?);
        let id = self.sockets.insert_with(|id| {
            let thread = ListenThread::open(info, request_size, id, self.report_arrival.clone(), reactor)?;
            address = Some(Address::of_socket(thread.address, &info.provider()));
            Ok(thread)
        })?;
        Ok((id, address.ok_or_else(|| Errno(libc::EIO).during("listen"))?))
    }

    fn device_for(&mut self, info: &Info) -> Result<usize> {
        let name = Device::name_for(info);
        if let Some(index) = self.devices.iter().position(|device| device.name == name) {
            return Ok(index);
        }
        self.devices.push(Device::open(info, self.devices.len(), self.reactor.as_ref(), self.can_sleep)?);
        Ok(self.devices.len() - 1)
    }

    fn post(
        &mut self,
        link: LinkId,
        context: u64,
        register: impl FnOnce(&Arc<Domain>, &SharedCache) -> Result<Operation<Span, Target>>,
    ) -> Result<(), PostError> {
        let link = self.links.get_mut(link).filter(|link| link.takes_sends()).ok_or(PostError::Busy)?;
        let operation = match register(&link.domain, &self.cache) {
            Ok(operation) => operation,
            // What is in flight will free locked memory.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && link.sends > 0 => return Err(PostError::Busy),
            Err(error) => return Err(PostError::Failed(error)),
        };
        link.endpoint.post(operation, context).map_err(post_error)?;
        link.sends += 1;
        self.devices[link.device].queues.mark_due(link.queue);
        Ok(())
    }

    /// Takes what the sockets' threads have reported.
    fn take_arrivals(&mut self, events: &mut Vec<QueueEvent>) {
        for _ in 0..WAITING_REQUESTS {
            let Ok(arrival) = self.arrivals.try_recv() else { return };
            events.push(match arrival {
                // Dropping it turns the caller down with no reason, so that it goes on to tcp.
                Arrival::Request(socket, request) if !self.allowed.allow(request.info()) => {
                    QueueEvent::CannotAccept { socket, error: self.allowed.refusal(request.info()) }
                }
                Arrival::Request(socket, mut request) => {
                    let data = std::mem::take(&mut request.data);
                    match Route::Accept(request).into_link_request() {
                        Ok(request) => QueueEvent::Request { socket, request: request.into(), data },
                        Err(error) => QueueEvent::CannotAccept { socket, error },
                    }
                }
                Arrival::Shortage(socket, error) => QueueEvent::CannotAccept { socket, error },
                Arrival::Closed(socket) => {
                    self.sockets.remove(socket);
                    QueueEvent::SocketClosed(socket)
                }
            });
        }
        // There may be more.
        self.wake();
    }

    /// Returns whether a new message would find a buffer on every shared context.
    fn ensure_shared_buffers(&mut self) -> bool {
        let mut has_buffers = true;
        for device in &mut self.devices {
            has_buffers &= device.update_shared(|shared| shared.ensure_blank(&self.cache)).unwrap_or(true);
        }
        has_buffers
    }

    fn is_any_queue_readable(&self) -> bool {
        self.devices.iter().flat_map(Device::descriptors).any(|queue| is_readable([queue], Some(Duration::ZERO)))
    }

    /// Returns the sockets and their address. `request_size` is how much private data callers usually send.
    pub fn listen(&mut self, plan: ListenPlan, request_size: usize) -> Result<(Vec<SocketId>, Address)> {
        plan.details.downcast::<Binding>().map_err(|_| foreign_address())?.open(self, request_size)
    }

    /// [`QueueEvent::SocketClosed`] follows.
    pub fn stop_listening(&mut self, socket: SocketId) {
        if let Some(thread) = self.sockets.get(socket) {
            thread.stop();
        }
    }

    /// Dials or accepts, with private data for the peer. [`QueueEvent::Connected`] or [`QueueEvent::Closed`] follows.
    pub fn open(&mut self, request: LinkRequest, receives: &Receives, data: &[u8]) -> Result<LinkInfo> {
        let route = *request.details.downcast::<Route>().map_err(|_| foreign_address())?;
        // The next sleep then watches all queues, with any that this opens.
        self.watch(Sleeper::Host, false);
        let index = self.device_for(route.info())?;
        let device = &mut self.devices[index];
        self.links.open(device, &self.cache, (route, request.remote), receives, data)
    }

    /// Turns a caller down, with private data that says why. Dropping a request does so with none.
    pub fn reject(request: LinkRequest, data: &[u8]) {
        if let Ok(Route::Accept(request)) = request.details.downcast().map(|route| *route) {
            request.reject(data);
        }
    }
}

impl Queue for ConnectedQueue {
    fn link_count(&self) -> usize {
        self.links.len()
    }

    fn close(&mut self, link: LinkId) {
        self.links.close(link);
    }

    fn register_pool(&mut self, link: LinkId, pool: &Pool) -> Result<()> {
        self.links.get(link).map_or(Ok(()), |link| self.cache.lock().pin(&link.domain, pool.memory()))
    }

    fn post_receives(&mut self, link: LinkId, take: &dyn Fn() -> Option<SpanMut>) -> Result<()> {
        let Some(link) = self.links.get_mut(link).filter(|link| link.closing.is_none()) else { return Ok(()) };
        let room = link.receive_depth - link.receives;
        link.receives += post_receives(&mut link.endpoint, take, room, &link.domain, &self.cache)?;
        self.devices[link.device].queues.mark_due(link.queue);
        Ok(())
    }

    fn post_shared_receives(&mut self) {
        for device in &mut self.devices {
            device.update_shared(|shared| shared.refill(&self.cache));
        }
    }

    fn send(&mut self, link: LinkId, parts: &[&Span], remote_data: Option<u64>, context: u64) -> Result<(), PostError> {
        self.post(link, context, |domain, cache| {
            Ok(Operation::Send { parts: gather(parts, domain, cache)?, remote_data })
        })
    }

    fn send_buffer(
        &mut self,
        link: LinkId,
        buffer: Span,
        remote_data: Option<u64>,
        context: u64,
    ) -> Result<(), PostError> {
        self.post(link, context, |domain, cache| {
            Ok(Operation::Send { parts: smallvec![cache.register(domain, buffer)?], remote_data })
        })
    }

    fn inject(&mut self, link: LinkId, bytes: &[u8], remote_data: Option<u64>, context: u64) -> Result<(), PostError> {
        let link = self.links.get_mut(link).filter(|link| link.takes_sends()).ok_or(PostError::Busy)?;
        let will_complete = link.endpoint.inject(bytes, remote_data, context).map_err(post_error)?;
        link.sends += usize::from(will_complete);
        self.devices[link.device].queues.mark_due(link.queue);
        Ok(())
    }

    fn read(&mut self, link: LinkId, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError> {
        self.post(link, context, |domain, cache| {
            Ok(Operation::Read { into: cache.register(domain, into.clone())?, from })
        })
    }

    fn write(
        &mut self,
        link: LinkId,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        context: u64,
    ) -> Result<(), PostError> {
        self.post(link, context, |domain, cache| {
            Ok(Operation::Write { from: cache.register(domain, from.clone())?, to, confirm })
        })
    }

    fn poll(&mut self, scope: PollScope, events: &mut Vec<QueueEvent>) {
        let before = events.len();
        if scope == PollScope::All {
            self.ensure_shared_buffers();
            for device in &mut self.devices {
                device.queues.arm();
            }
        }
        self.links.poll(&mut self.devices, scope, events);
        self.take_arrivals(events);
        self.fruitless_polls = if events.len() > before { 0 } else { self.fruitless_polls.saturating_add(1) };
    }

    fn prepare_to_sleep(&mut self, scope: PollScope) -> Sleep {
        self.post_shared_receives();
        let has_shared_buffers = self.ensure_shared_buffers();
        if self.links.is_any_closing() || !self.can_sleep {
            return Sleep::NotYet;
        }
        let mut may_sleep = true;
        for device in &mut self.devices {
            may_sleep &= device.try_wait(scope);
        }
        // A message that waits for a receive would wake the sleeper again and again.
        if self.fruitless_polls >= FRUITLESS_POLLS
            && (!may_sleep || self.is_any_queue_readable())
            && (!has_shared_buffers || self.links.is_any_without_receives())
        {
            let steps = self.fruitless_polls - FRUITLESS_POLLS + 1;
            return Sleep::ByTheClock(LONGEST_SLEEP_BY_THE_CLOCK.min(SLEEP_STEP * steps));
        }
        if !may_sleep {
            Sleep::NotYet
        } else if !has_shared_buffers {
            Sleep::AtMost(STUCK_TIME)
        } else if self.links.is_any_connecting() {
            Sleep::AtMost(ANSWER_CHECK)
        } else {
            Sleep::UntilWoken
        }
    }

    fn watch(&mut self, sleeper: Sleeper, is_watched: bool) {
        let must_tell_reactor = self.watchers.set(sleeper, is_watched);
        if let Some(reactor) = self.reactor.as_ref().filter(|_| must_tell_reactor) {
            for queue in self.devices.iter().flat_map(Device::descriptors) {
                reactor.watch(sleeper, queue, is_watched);
            }
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.devices.iter().flat_map(Device::descriptors).collect()
    }

    fn activity(&self, link: LinkId) -> Option<LinkActivity> {
        self.links.activity(link)
    }

    fn trim_link(&mut self, link: LinkId) {
        if let Some(link) = self.links.get(link).filter(|link| link.domain.limits.is_tcp) {
            link.endpoint.posted_receives().for_each(trim_if_blank);
        }
    }

    fn trim(&mut self) {
        let mut have_descriptors_changed = false;
        for device in &mut self.devices {
            device.update_shared(SharedReceives::drop_extras);
            have_descriptors_changed |= device.queues.trim();
        }
        if have_descriptors_changed {
            // The next sleep watches the new ones.
            self.watch(Sleeper::Host, false);
            self.wake();
        }
    }
}

impl Drop for ConnectedQueue {
    fn drop(&mut self) {
        self.devices.iter().for_each(|device| self.cache.lock().forget_device(device.domain.id));
    }
}

fn foreign_address() -> Error {
    Error::new(ErrorKind::NoProvider, "the address is another network's")
}

fn post_error(errno: Errno) -> PostError {
    if errno == Errno::AGAIN { PostError::Busy } else { PostError::Failed(errno.during("sending")) }
}
