//! All of a manager's connectionless links, from their opening to their close.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::smallvec;

use super::link::{EndpointLink, must_join_parts};
use super::opening::{Opened, Opener};
use super::sleep::SleepSchedule;
use crate::fabric::{Domain, Operation};
use crate::link::gather::{gather, join};
use crate::link::{
    CloseCause, Devices, EndpointRequest, LinkId, LinkInfo, OpenEndpoint, PollScope, PostError, Queue, QueueEvent,
    Sleep,
};
use crate::memory::{Pool, SharedCache, Span, SpanMut, Staging, Target};
use crate::platform::{Platform, Reactor, Sleeper, Watchers, Worker};
use crate::rma::RemoteAddress;
use crate::table::Table;
use crate::{ErrorKind, Result};

/// cxi's manual advises against trusting its descriptor for long.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A provider that refuses this many sleeps in a row, and has nothing to show, is polled by the clock.
const MOST_REFUSED_SLEEPS: u32 = 16;
/// A poll that takes this long has been moving part of a message, or serving a peer's read or write.
const BUSY_POLL: Duration = Duration::from_micros(100);
/// How often a link whose peer has gone is read for what had arrived.
const LAST_READS: usize = 64;

struct Opening {
    worker: Worker<Result<Opened>>,
    met_on: LinkInfo,
    provider: String,
    /// It is to close as soon as it has opened.
    close_cause: Option<CloseCause>,
}

enum State {
    Opening(Box<Opening>),
    Open(Box<EndpointLink>),
    /// The worker gives the buffers back when the provider has let go of them.
    Closing(Worker<Box<EndpointLink>>, CloseCause),
    Closed(CloseCause),
}

pub struct EndpointQueue {
    all: Table<State>,
    /// The next poll gives out what had arrived on these links, and closes them.
    without_peers: Vec<LinkId>,
    cache: SharedCache,
    opener: Arc<Opener>,
    devices: Vec<Weak<Domain>>,
    staging: Arc<Staging>,
    watchers: Watchers,
    refused_sleeps: u32,
    schedule: SleepSchedule,
    reactor: Arc<Reactor>,
}

impl EndpointQueue {
    pub fn new(reactor: Arc<Reactor>, cache: SharedCache, allowed: Devices) -> Self {
        Self {
            all: Table::default(),
            without_peers: Vec::new(),
            cache,
            opener: Opener::new(allowed).into(),
            devices: Vec::new(),
            staging: Arc::default(),
            watchers: Watchers::default(),
            refused_sleeps: 0,
            schedule: SleepSchedule::new(Instant::now()),
            reactor,
        }
    }

    fn get_mut(&mut self, id: LinkId) -> Option<&mut EndpointLink> {
        if let Some(State::Open(link)) = self.all.get_mut(id) { Some(link) } else { None }
    }

    fn open_links(&self) -> impl Iterator<Item = &EndpointLink> {
        self.all.iter().filter_map(|(_, state)| if let State::Open(link) = state { Some(&**link) } else { None })
    }

    /// What memory for peers is registered with. Several links may have the same.
    pub fn domains(&self) -> impl Iterator<Item = &Arc<Domain>> {
        self.open_links().map(|link| &link.endpoint.domain)
    }

    pub fn registered_bytes(&self) -> usize {
        self.devices.iter().filter_map(Weak::upgrade).map(|device| device.registered_bytes()).sum()
    }

    pub fn open(&mut self, request: EndpointRequest, met_on: &LinkInfo) -> Result<LinkId> {
        let (opener, local) = (self.opener.clone(), met_on.local.socket()?);
        let provider = request.provider.clone();
        let worker = Worker::start("weftnet-open", &self.reactor, move || opener.open(&request, local))?;
        let opening = Opening { worker, met_on: met_on.clone(), provider, close_cause: None };
        self.all.insert_with(|_| Ok(State::Opening(opening.into())))
    }

    fn begin_closing(&mut self, id: LinkId, cause: CloseCause) {
        let Some(state) = self.all.get_mut(id) else { return };
        *state = match std::mem::replace(state, State::Closed(CloseCause::Local)) {
            State::Opening(mut opening) => {
                opening.close_cause.get_or_insert(cause);
                State::Opening(opening)
            }
            State::Open(mut link) => {
                if let Some(descriptor) = link.endpoint.descriptor() {
                    self.reactor.remove(descriptor);
                }
                let close = move || {
                    link.endpoint.close();
                    link
                };
                // Without a thread the link is dropped here, which closes it too.
                Worker::start("weftnet-close", &self.reactor, close)
                    .map_or(State::Closed(cause.clone()), |worker| State::Closing(worker, cause))
            }
            closing => closing,
        };
    }

    /// Gives out what had arrived, and closes the link.
    fn handle_peer_gone(&mut self, id: LinkId, events: &mut Vec<QueueEvent>) {
        for _ in 0..LAST_READS {
            let Some(Ok(true)) = self.get_mut(id).map(|link| link.poll(id, events)) else { break };
        }
        self.begin_closing(id, CloseCause::Peer);
    }

    fn post(
        &mut self,
        id: LinkId,
        context: u64,
        register: impl FnOnce(&Arc<Domain>, &SharedCache) -> Result<Operation<Span, Target>>,
    ) -> Result<(), PostError> {
        self.schedule.note_traffic();
        let Some(State::Open(link)) = self.all.get_mut(id) else { return Err(PostError::Busy) };
        if !link.has_room_to_send() {
            return Err(PostError::Busy);
        }
        match register(&link.endpoint.domain, &self.cache) {
            Ok(operation) => link.post(operation, context),
            // What is in flight will free locked memory.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && link.sends > 0 => return Err(PostError::Busy),
            Err(error) => return Err(PostError::Failed(error)),
        }
        Ok(())
    }

    fn handle_opened(&mut self, id: LinkId, result: Result<Opened>, events: &mut Vec<QueueEvent>) {
        let failed = |error| CloseCause::Failed { error, rejection: Vec::new() };
        let Some(state) = self.all.get_mut(id) else { return };
        let State::Opening(opening) = std::mem::replace(state, State::Closed(CloseCause::Local)) else {
            return;
        };
        let first_tag = (&*self.reactor as &dyn Platform).random().map(u32::from_ne_bytes);
        let (Opened { endpoint, slot, device, device_count }, first_tag) = match (result, first_tag) {
            (Ok(opened), Ok(first_tag)) => (opened, first_tag),
            (Err(error), _) | (_, Err(error)) => {
                *state = State::Closed(failed(error));
                return;
            }
        };
        let Opening { met_on, provider: transport, close_cause, .. } = *opening;
        let link = EndpointLink::new(endpoint, slot, first_tag);
        let described =
            LinkInfo { id, transport, device: link.endpoint.domain.id, capabilities: link.capabilities, ..met_on };
        let announcement = OpenEndpoint { link: described, name: link.name(), device_count };
        *state = State::Open(link.into());
        self.devices.retain(|known| known.upgrade().is_some_and(|known| known.id != device.id));
        self.devices.push(Arc::downgrade(&device));
        self.add_descriptor(id);
        match close_cause {
            Some(cause) => self.begin_closing(id, cause),
            None => events.push(QueueEvent::EndpointOpened(announcement.into())),
        }
    }

    /// rxm's is three epoll sets deep, and Linux allows five in all. A link whose descriptor cannot be added does without.
    fn add_descriptor(&mut self, id: LinkId) {
        // The next sleep then watches them all.
        self.watch(Sleeper::Host, false);
        let Some(State::Open(link)) = self.all.get_mut(id) else { return };
        let Some(descriptor) = link.endpoint.descriptor() else { return };
        if let Err(error) = self.reactor.add(descriptor) {
            tracing::debug!(%error, "a link is polled by the clock");
            self.reactor.remove(descriptor);
            link.endpoint.forget_descriptor();
        }
    }
}

impl Queue for EndpointQueue {
    fn link_count(&self) -> usize {
        self.all.len()
    }

    fn set_peer(&mut self, id: LinkId, peer_name: &[u8]) -> Result<()> {
        self.get_mut(id).map_or(Ok(()), |link| link.set_peer(peer_name))
    }

    fn close(&mut self, id: LinkId) {
        self.begin_closing(id, CloseCause::Local);
    }

    fn close_after_peer(&mut self, id: LinkId) {
        self.without_peers.push(id);
    }

    fn register_pool(&mut self, id: LinkId, pool: &Pool) -> Result<()> {
        let Some(State::Open(link)) = self.all.get(id) else { return Ok(()) };
        self.cache.lock().pin(&link.endpoint.domain, pool.memory())
    }

    fn post_receives(&mut self, id: LinkId, take: &dyn Fn() -> Option<SpanMut>) -> Result<()> {
        let Some(State::Open(link)) = self.all.get_mut(id) else { return Ok(()) };
        while link.has_room_to_receive() {
            let Some(buffer) = take() else { break };
            link.post(Operation::Receive(self.cache.register(&link.endpoint.domain, buffer.into_target())?), 0);
        }
        Ok(())
    }

    fn send(&mut self, id: LinkId, parts: &[&Span], _: Option<u64>, context: u64) -> Result<(), PostError> {
        let staging = self.staging.clone();
        self.post(id, context, |domain, cache| {
            let is_joined = parts.len() > 1 && must_join_parts(&domain.limits);
            let parts = if is_joined {
                smallvec![cache.register(domain, join(parts.iter().copied(), &staging)?)?]
            } else {
                gather(parts, domain, cache)?
            };
            Ok(Operation::Send { parts, remote_data: None })
        })
    }

    /// Its links' `max_inject` is 0.
    fn inject(&mut self, _: LinkId, _: &[u8], _: Option<u64>, _: u64) -> Result<(), PostError> {
        Err(PostError::Busy)
    }

    fn read(&mut self, id: LinkId, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError> {
        self.post(id, context, |domain, cache| {
            Ok(Operation::Read { into: cache.register(domain, into.clone())?, from })
        })
    }

    fn write(
        &mut self,
        id: LinkId,
        from: &Span,
        to: RemoteAddress,
        confirm: bool,
        context: u64,
    ) -> Result<(), PostError> {
        self.post(id, context, |domain, cache| {
            Ok(Operation::Write { from: cache.register(domain, from.clone())?, to, confirm })
        })
    }

    fn poll(&mut self, _: PollScope, events: &mut Vec<QueueEvent>) {
        let (mut opened, mut failed, mut closed) = (Vec::new(), Vec::new(), Vec::new());
        let before = events.len();
        for id in std::mem::take(&mut self.without_peers) {
            self.handle_peer_gone(id, events);
        }
        for (id, state) in self.all.iter_mut() {
            match state {
                State::Opening(opening) => opened.extend(opening.worker.take_result().map(|result| (id, result))),
                State::Open(link) => {
                    let started = Instant::now();
                    failed.extend(link.poll(id, events).err().map(|cause| (id, cause)));
                    if started.elapsed() >= BUSY_POLL {
                        events.push(QueueEvent::Transferring);
                    }
                }
                State::Closing(worker, cause) => closed.extend(worker.take_result().map(|_| (id, cause.clone()))),
                State::Closed(cause) => closed.push((id, cause.clone())),
            }
        }
        for (id, result) in opened {
            self.handle_opened(id, result, events);
        }
        for (id, cause) in failed {
            self.begin_closing(id, cause);
        }
        for (link, cause) in closed {
            self.all.remove(link);
            events.push(QueueEvent::Closed { link, cause });
        }
        if events.len() > before {
            self.refused_sleeps = 0;
            self.schedule.note_traffic();
        }
    }

    fn prepare_to_sleep(&mut self, _: PollScope) -> Sleep {
        if !self.without_peers.is_empty() || self.all.iter().any(|(_, state)| matches!(state, State::Closed(_))) {
            return Sleep::NotYet;
        }
        let (mut needs_clock, mut is_refused) = (false, false);
        for link in self.open_links() {
            let has_descriptor = link.endpoint.descriptor().is_some();
            needs_clock |= !has_descriptor || link.needs_polling();
            if has_descriptor {
                is_refused |= !link.endpoint.try_wait();
            }
        }
        self.refused_sleeps = if is_refused { self.refused_sleeps.saturating_add(1) } else { 0 };
        let by_the_clock = self.schedule.next_sleep(Instant::now());
        match self.refused_sleeps {
            0 if !needs_clock => Sleep::AtMost(LONGEST_SLEEP),
            1..MOST_REFUSED_SLEEPS => Sleep::NotYet,
            _ => Sleep::AtMost(by_the_clock),
        }
    }

    #[inline]
    fn watch(&mut self, sleeper: Sleeper, is_watched: bool) {
        let is_watched = is_watched && self.all.len() > 0 && self.refused_sleeps < MOST_REFUSED_SLEEPS;
        let must_tell_reactor = self.watchers.set(sleeper, is_watched);
        if must_tell_reactor {
            for descriptor in self.open_links().filter_map(|link| link.endpoint.descriptor()) {
                self.reactor.watch(sleeper, descriptor, is_watched);
            }
        }
    }

    fn trim(&mut self) {
        self.staging.trim();
    }
}
