//! Links and listeners as a plain state machine: calls go in, and `poll` gives events out.

mod blank;
mod device;
mod gather;
mod link;
mod listen_thread;
mod shared_receives;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::TransportEvent;
use super::reactor::{Reactor, is_readable};
use crate::fabric::{
    Bindings, Completion, ConnectionEvent, Domain, Endpoint, Errno, Info, Limits, Operation, Request, SocketActivity,
};
use crate::memory::{Pool, RegistrationCache, STUCK_TIME, Span, Target};
use crate::rma::RemoteAddress;
use crate::table::{Id, Table};
use crate::{Address, Error, ErrorKind, Result};
use blank::trim_if_blank;
use device::Device;
use gather::gather;
pub use link::{Cause, Receives, Route};
use link::{Link, post_receives};
use listen_thread::{Arrival, ListenThread};
use shared_receives::{SHARED_CONTEXT, SharedReceives};

/// The most unfinished sends, reads and writes on one link. tcp would queue without limit.
pub const SEND_DEPTH: usize = 128;
const WAITING_REQUESTS: usize = 256;
/// With no receive posted, a tcp socket stays readable. After this many polls for nothing, sleep by the clock.
const FRUITLESS_POLLS: u32 = 4;
const LONGEST_NAP: Duration = Duration::from_millis(16);
/// How often the sockets that wait for an answer are looked at.
const ANSWER_CHECK: Duration = Duration::from_millis(100);

/// Why an operation was not posted.
pub enum NotPosted {
    /// Try again after the next completion.
    Busy,
    Failed(Error),
}

/// What a thread that has nothing to do may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Poll again.
    No,
    /// Sleep, but no longer than this: there is something that the descriptor would not show.
    Nap(Duration),
    /// Sleep on the descriptor.
    Sleep,
}

/// How a link comes to be.
pub enum Origin {
    Dial(Info),
    Accept(Request),
}

pub struct Transport {
    links: Table<Link>,
    /// Dropped before the listeners, whose threads may be waiting to add to it.
    arrivals: Receiver<Arrival>,
    report_arrival: SyncSender<Arrival>,
    listeners: Table<ListenThread>,
    devices: Vec<Device>,
    pub cache: RegistrationCache,
    pub reactor: Arc<Reactor>,
    completions: Vec<Completion>,
    closing: Vec<Id>,
    connecting: FxHashSet<Id>,
    next_answer_check: Instant,
    fruitless_polls: u32,
    watched: bool,
}

impl Transport {
    pub fn new(registration_cache_bytes: usize) -> Result<Self> {
        let (report_arrival, arrivals) = sync_channel(WAITING_REQUESTS);
        Ok(Self {
            links: Table::default(),
            arrivals,
            report_arrival,
            listeners: Table::default(),
            devices: Vec::new(),
            cache: RegistrationCache::new(registration_cache_bytes),
            reactor: Arc::new(Reactor::new()?),
            completions: Vec::new(),
            closing: Vec::new(),
            connecting: FxHashSet::default(),
            next_answer_check: Instant::now(),
            fruitless_polls: 0,
            watched: false,
        })
    }

    /// `expected_data` is how much private data its callers usually send.
    pub fn listen(&mut self, info: &Info, expected_data: usize) -> Result<(Id, Address)> {
        let open = |id| ListenThread::open(info, expected_data, id, self.report_arrival.clone(), self.reactor.clone());
        let id = self.listeners.insert_with(open)?;
        let socket = self.listeners.get(id).ok_or_else(gone)?.address;
        Ok((id, Address::of_socket(socket, &info.provider())))
    }

    /// [`TransportEvent::ListenerClosed`] follows.
    pub fn stop_listening(&mut self, listener: Id) {
        self.listeners.get(listener).map(ListenThread::stop);
    }

    /// Dials or accepts. [`TransportEvent::Connected`] or [`TransportEvent::Closed`] follows.
    pub fn open(&mut self, mut origin: Origin, receives: &Receives, data: &[u8]) -> Result<Id> {
        let (Origin::Dial(info) | Origin::Accept(Request { info, .. })) = &mut origin;
        let index = self.device_for(info)?;
        let device = &mut self.devices[index];
        let domain = device.domain.clone();
        let (first, depth, shared) = match receives {
            Receives::Own { first, depth } => {
                (first.as_ref(), Some((*depth).clamp(1, domain.limits.receive_depth)), None)
            }
            Receives::Shared(size) => (None, None, Some(device.shared_context(*size, &mut self.cache)?)),
        };
        let send_depth = SEND_DEPTH.min(domain.limits.send_depth);
        info.set_depths(send_depth, depth);
        let provider = info.provider();
        let remote = info.destination().ok_or_else(|| Errno(libc::EAFNOSUPPORT).during("fi_getinfo"))?;
        let source = info.source().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        let reserved = send_depth + depth.unwrap_or(0);
        let queue = device.reserve(reserved, &self.reactor)?;
        let bindings =
            Bindings { completions: device.queues[queue].completions.clone(), events: device.events.clone(), shared };

        let opened = self.links.insert_with(|id| {
            let mut posted = 0;
            let prepare = |endpoint: &mut Endpoint<Span, Target>| {
                if let (Some(pool), Some(depth)) = (first, depth) {
                    posted = post_receives(endpoint, pool, depth, &domain, &mut self.cache)?;
                }
                Ok(())
            };
            let endpoint = match origin {
                Origin::Dial(info) => Endpoint::connect(&info, id, bindings, data, prepare)?,
                Origin::Accept(request) => Endpoint::accept(request, id, bindings, data, prepare)?,
            };
            let local = endpoint.local_address().unwrap_or(source);
            let [local, remote] = [local, remote].map(|socket| Address::of_socket(socket, &provider));
            let route = Route { local, remote, limits: domain.limits };
            let receives = depth.map(|_| posted);
            Ok(Link {
                endpoint,
                domain,
                device: index,
                queue,
                reserved,
                route,
                connected: false,
                closing: None,
                sends: 0,
                receives,
            })
        });
        match opened {
            Ok(id) => _ = self.connecting.insert(id),
            Err(_) => device.release(queue, reserved),
        }
        opened
    }

    fn device_for(&mut self, info: &Info) -> Result<usize> {
        let name = Device::name_for(info);
        if let Some(index) = self.devices.iter().position(|device| device.name == name) {
            return Ok(index);
        }
        self.devices.push(Device::open(info, &self.reactor)?);
        Ok(self.devices.len() - 1)
    }

    pub fn route(&self, link: Id) -> Result<&Route> {
        Ok(&self.links.get(link).ok_or_else(gone)?.route)
    }

    /// Gives the memory of a link's posted receives back to the system, where the provider allows that.
    pub fn trim_receives(&self, link: Id) {
        if let Some(link) = self.links.get(link).filter(|link| link.route.limits.is_tcp) {
            link.endpoint.posted_receives().for_each(trim_if_blank);
        }
    }

    pub fn trim_shared(&mut self) {
        self.devices.iter_mut().filter_map(|device| device.shared.as_mut()).for_each(SharedReceives::drop_extras);
    }

    /// What the kernel has seen of a tcp link.
    pub fn activity(&self, link: Id) -> Option<SocketActivity> {
        self.links.get(link)?.endpoint.activity()
    }

    /// Registers a pool with a link's device.
    pub fn pin(&mut self, link: Id, pool: &Pool) -> Result<()> {
        self.links.get(link).map_or(Ok(()), |link| self.cache.pin(&link.domain, pool.memory()))
    }

    pub fn domain(&self, link: Id) -> Option<Arc<Domain>> {
        self.links.get(link).map(|link| link.domain.clone())
    }

    /// Posts the pool's free buffers as receives, as far as the link has room.
    pub fn supply(&mut self, link: Id, pool: &Arc<Pool>) -> Result<()> {
        let Some(link) = self.links.get_mut(link).filter(|link| link.closing.is_none()) else { return Ok(()) };
        let Some(posted) = &mut link.receives else { return Ok(()) };
        let room = link.reserved - SEND_DEPTH.min(link.route.limits.send_depth) - *posted;
        *posted += post_receives(&mut link.endpoint, pool, room, &link.domain, &mut self.cache)?;
        Ok(())
    }

    pub fn send<'a>(
        &mut self,
        link: Id,
        parts: impl IntoIterator<Item = &'a Span>,
        remote_data: Option<u64>,
        token: u64,
    ) -> Result<(), NotPosted> {
        self.post(link, token, |domain, cache| {
            let parts = gather(parts, &domain.limits).into_iter().map(|part| cache.register(domain, part));
            Ok(Operation::Send { parts: parts.collect::<Result<_>>()?, remote_data })
        })
    }

    pub fn read(&mut self, link: Id, into: &Target, from: RemoteAddress, token: u64) -> Result<(), NotPosted> {
        self.post(link, token, |domain, cache| {
            Ok(Operation::Read { into: cache.register(domain, into.clone())?, from })
        })
    }

    pub fn write(
        &mut self,
        link: Id,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        token: u64,
    ) -> Result<(), NotPosted> {
        self.post(link, token, |domain, cache| {
            Ok(Operation::Write { from: cache.register(domain, from.clone())?, to, confirm })
        })
    }

    /// Posts a send, read or write. [`TransportEvent::Finished`] follows, unless the link closes first.
    fn post(
        &mut self,
        id: Id,
        token: u64,
        register: impl FnOnce(&Arc<Domain>, &mut RegistrationCache) -> Result<Operation<Span, Target>>,
    ) -> Result<(), NotPosted> {
        let link = self.links.get_mut(id).filter(|link| link.takes_sends()).ok_or(NotPosted::Busy)?;
        let operation = match register(&link.domain, &mut self.cache) {
            Ok(operation) => operation,
            // What is in flight will free locked memory.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && link.sends > 0 => return Err(NotPosted::Busy),
            Err(error) => return Err(NotPosted::Failed(error)),
        };
        link.endpoint.post(operation, token).map_err(not_posted)?;
        link.sends += 1;
        Ok(())
    }

    /// Returns whether [`TransportEvent::Finished`] follows, which depends on the provider.
    pub fn inject(&mut self, link: Id, bytes: &[u8], token: u64) -> Result<bool, NotPosted> {
        let link = self.links.get_mut(link).filter(|link| link.takes_sends()).ok_or(NotPosted::Busy)?;
        let will_finish = link.endpoint.inject(bytes, token).map_err(not_posted)?;
        link.sends += usize::from(will_finish);
        Ok(will_finish)
    }

    /// [`TransportEvent::Closed`] follows, after whatever had arrived. A second close does nothing.
    pub fn close(&mut self, link: Id) {
        self.begin_closing(link, Cause::Local);
    }

    fn begin_closing(&mut self, id: Id, cause: Cause) {
        let Some(link) = self.links.get_mut(id) else { return };
        match &link.closing {
            None => {
                link.endpoint.shut_down();
                self.closing.push(id);
                link.closing = Some(cause);
            }
            // Cancelled operations come before the event that says why.
            Some(Cause::Peer) => {
                link.closing = Some(cause).filter(|cause| *cause != Cause::Local).or(Some(Cause::Peer))
            }
            Some(_) => {}
        }
    }

    /// Makes progress once. Connection events cost a system call, so they are read only when `thorough` or expected.
    pub fn poll(&mut self, thorough: bool, events: &mut Vec<TransportEvent>) {
        let before = events.len();
        let is_connecting = !self.connecting.is_empty();
        if is_connecting {
            self.check_answers();
        }
        if thorough || is_connecting {
            self.read_connection_events(events);
        }
        if thorough {
            self.ensure_shared_buffers();
        }
        self.read_completions(false, events);
        if !self.closing.is_empty() {
            self.read_connection_events(events);
            self.read_completions(true, events);
            self.finish_closing(events);
        }
        while let Ok(arrival) = self.arrivals.try_recv() {
            match arrival {
                Arrival::Request(listener, request) => events.push(TransportEvent::Request { listener, request }),
                Arrival::Shortage(listener, error) => events.push(TransportEvent::Shortage { listener, error }),
                Arrival::Closed(listener) => {
                    events.extend(self.listeners.remove(listener).map(|_| TransportEvent::ListenerClosed(listener)))
                }
            }
            if events.len() - before >= WAITING_REQUESTS {
                self.reactor.bell.ring();
                break;
            }
        }
        self.fruitless_polls = if events.len() > before { 0 } else { self.fruitless_polls.saturating_add(1) };
    }

    /// Call this once the received buffers have been dropped.
    pub fn refill_shared(&mut self) {
        for shared in self.devices.iter_mut().filter_map(|device| device.shared.as_mut()) {
            shared.refill(&mut self.cache);
        }
    }

    /// Returns whether a new message would find a buffer on every shared context.
    fn ensure_shared_buffers(&mut self) -> bool {
        let all = self.devices.iter_mut().filter_map(|device| device.shared.as_mut());
        all.fold(true, |has_buffers, shared| shared.ensure_blank(&mut self.cache) & has_buffers)
    }

    fn check_answers(&mut self) {
        let now = Instant::now();
        if now >= self.next_answer_check {
            self.next_answer_check = now + ANSWER_CHECK;
            self.connecting.iter().filter_map(|id| self.links.get(*id)).for_each(|link| link.endpoint.check_answer());
        }
    }

    fn read_connection_events(&mut self, events: &mut Vec<TransportEvent>) {
        for device in 0..self.devices.len() {
            while let Some(event) = self.devices[device].events.read() {
                match event {
                    ConnectionEvent::Connected(id, data) => self.mark_connected(id, data, events),
                    ConnectionEvent::Shutdown(id) => self.begin_closing(id, Cause::Peer),
                    ConnectionEvent::Failed(id, errno, data) => self.begin_closing(id, Cause::Failed(errno, data)),
                    ConnectionEvent::Request(..) => {}
                }
            }
        }
    }

    fn mark_connected(&mut self, id: Id, data: Vec<u8>, events: &mut Vec<TransportEvent>) {
        if let Some(link) = self.links.get_mut(id).filter(|link| !link.connected) {
            link.connected = true;
            link.endpoint.end_handshake();
            self.connecting.remove(&id);
            // Since libfabric 1.21, verbs resolves the address after `fi_connect` has returned.
            if let (Some(local), Some(provider)) = (link.endpoint.local_address(), link.route.remote.provider()) {
                link.route.local = Address::of_socket(local, provider);
            }
            events.push(TransportEvent::Connected { link: id, local: link.route.local.clone(), data });
        }
    }

    /// With `drain`, until the queues are empty. That ends, as nothing is posted meanwhile.
    fn read_completions(&mut self, drain: bool, events: &mut Vec<TransportEvent>) {
        let mut completions = std::mem::take(&mut self.completions);
        for device in 0..self.devices.len() {
            for queue in &self.devices[device].queues {
                while queue.completions.read(&mut completions) && drain {}
            }
            // A message can overtake the event that says its link is up.
            if !self.connecting.is_empty() && !completions.is_empty() {
                self.read_connection_events(events);
            }
            for completion in completions.drain(..) {
                self.complete(device, &completion, events);
            }
        }
        self.completions = completions;
    }

    fn complete(&mut self, device: usize, completion: &Completion, events: &mut Vec<TransportEvent>) {
        let received = |link, mut buffer: Target, len| {
            buffer.truncate(len);
            Some(TransportEvent::Received { link, buffer: buffer.into_mut()?, remote_data: completion.remote_data })
        };
        let id = completion.owner();
        if id == SHARED_CONTEXT {
            let Some(shared) = self.devices[device].shared.as_mut() else { return };
            match (shared.finish(completion), completion.outcome) {
                (Some(buffer), Ok(len)) => events.extend(received(None, buffer, len)),
                (Some(_), Err(errno)) if is_truncation(errno, &self.devices[device].domain.limits) => {
                    self.handle_shared_truncation(device, events)
                }
                _ => {}
            }
            return;
        }
        // Closing an endpoint leaves cancelled entries behind, and they name a link that is gone.
        let Some(link) = self.links.get_mut(id) else { return };
        let Some(posted) = link.endpoint.finish(completion) else { return };
        let is_receive = matches!(posted.operation, Operation::Receive(_));
        match &mut link.receives {
            Some(receives) if is_receive => *receives -= 1,
            _ => link.sends -= 1,
        }
        match completion.outcome {
            Err(errno) if errno.kind() == ErrorKind::Reset => self.begin_closing(id, Cause::Peer),
            Err(errno) if is_receive && is_truncation(errno, &link.domain.limits) => {
                self.begin_closing(id, Cause::Failed(Errno::TRUNCATED, Vec::new()))
            }
            Err(errno) => self.begin_closing(id, Cause::Failed(errno, Vec::new())),
            // Nothing is delivered from beyond a message that was lost.
            Ok(_) if matches!(link.closing, Some(Cause::Failed(Errno::TRUNCATED, _))) => {}
            Ok(len) if is_receive => {
                let Operation::Receive(into) = posted.operation else { return };
                // On verbs an acceptor's first message can come before its event. It proves the link all the same.
                self.mark_connected(id, Vec::new(), events);
                events.extend(received(Some(id), into.buffer, len));
            }
            Ok(_) => events.push(TransportEvent::Finished { link: id, token: posted.context }),
        }
    }

    /// The completion names no link. tcp on 1.17 and verbs end the one that it came by, and tcp on 2.x goes on.
    fn handle_shared_truncation(&mut self, device: usize, events: &mut Vec<TransportEvent>) {
        let buffer_size = self.devices[device].shared.as_ref().map_or(0, SharedReceives::buffer_size);
        events.push(TransportEvent::SharedOverflow { buffer_size });
        self.read_connection_events(events);
        let sharers: Vec<_> =
            self.links.iter().filter(|(_, link)| link.device == device && link.receives.is_none()).collect();
        let is_suspect = |link: &Link| sharers.len() == 1 || link.closing == Some(Cause::Peer);
        let suspects: Vec<_> = sharers.iter().filter(|(_, link)| is_suspect(link)).map(|(id, _)| *id).collect();
        for id in suspects {
            self.begin_closing(id, Cause::Failed(Errno::TRUNCATED, Vec::new()));
        }
    }

    fn finish_closing(&mut self, events: &mut Vec<TransportEvent>) {
        for id in self.closing.drain(..) {
            let Some(link) = self.links.remove(id) else { continue };
            self.connecting.remove(&id);
            self.devices[link.device].release(link.queue, link.reserved);
            events.push(TransportEvent::Closed { link: id, cause: link.closing.unwrap_or(Cause::Local) });
        }
    }

    /// Starts watching the queues, if it is safe to sleep.
    pub fn prepare_to_sleep(&mut self) -> Rest {
        self.refill_shared();
        let starved = !self.ensure_shared_buffers();
        if !self.closing.is_empty() {
            return Rest::No;
        }
        let may_sleep = self.devices.iter().all(Device::try_wait);
        if self.fruitless_polls >= FRUITLESS_POLLS
            && (starved || self.links.iter().any(|(_, link)| link.receives == Some(0)))
            && (!may_sleep || self.descriptors().any(|queue| is_readable([queue], Some(Duration::ZERO))))
        {
            return Rest::Nap(
                LONGEST_NAP.min(Duration::from_micros(250) * (self.fruitless_polls - FRUITLESS_POLLS + 1)),
            );
        }
        if !may_sleep {
            return Rest::No;
        }
        self.descriptors().for_each(|queue| self.reactor.watch(queue, true));
        self.watched = true;
        match (starved, self.connecting.is_empty()) {
            (true, _) => Rest::Nap(STUCK_TIME),
            (false, false) => Rest::Nap(ANSWER_CHECK),
            (false, true) => Rest::Sleep,
        }
    }

    pub fn stop_watching(&mut self) {
        if std::mem::take(&mut self.watched) {
            self.descriptors().for_each(|queue| self.reactor.watch(queue, false));
        }
    }

    fn descriptors(&self) -> impl Iterator<Item = std::os::fd::BorrowedFd<'_>> {
        self.devices.iter().flat_map(Device::descriptors)
    }

    pub fn registered_bytes(&self) -> usize {
        self.devices.iter().map(|device| device.domain.registered_bytes()).sum()
    }
}

/// verbs has no name of its own for a message that is larger than its buffer.
fn is_truncation(errno: Errno, limits: &Limits) -> bool {
    errno == Errno::TRUNCATED || (errno == Errno(libc::EIO) && !limits.is_tcp)
}

fn gone() -> Error {
    Cause::Peer.before_connecting(|_| None)
}

fn not_posted(errno: Errno) -> NotPosted {
    if errno == Errno::AGAIN { NotPosted::Busy } else { NotPosted::Failed(errno.during("sending")) }
}
