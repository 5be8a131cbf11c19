//! What a [`ConnectionManager`](super::ConnectionManager) keeps behind its lock.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dropped::DroppedBuffers;
use super::entry::{Dialling, Entry, Resources, SharedPools};
use super::linger::Linger;
use super::poll_schedule::PollSchedule;
use super::{Config, Parameters};
use crate::link::{
    CloseCause, ConnectedQueue, Devices, Fallback, LinkRequest, PollScope, Queue, QueueEvent, Sleep, SocketId,
};
use crate::memory::{Buffers, SharedCache, SpanMut};
use crate::platform::{Reactor, Sleeper};
use crate::table::{Id, IdMap, Table};
use crate::{Error, ErrorKind, Result};

const REGISTRATION_CACHE_BYTES: usize = 1 << 30;

/// An [`Event`](super::Event), with ids in place of its handles.
pub enum QueuedEvent {
    Established(Id),
    Refused(Id, Error),
    Closed { id: Id, error: Option<Error>, pending_keys: Vec<u64>, unfinished_sends: usize },
    Failed(Option<Id>, Error),
    SendCompleted(Id, u64),
    Writable(Id),
    Data(Option<Id>, SpanMut, Option<u64>),
}

pub struct State {
    pub queue: ConnectedQueue,
    reactor: Arc<Reactor>,
    shared_pools: SharedPools,
    pub entries: Table<Entry>,
    /// By socket: the first socket of its listener, and that one's parameters.
    pub sockets: HashMap<SocketId, (SocketId, Parameters)>,
    by_link: IdMap<Id>,
    dialling: Vec<Id>,
    /// The endpoints that close once their sends have left.
    lingering: Vec<Id>,
    /// The endpoints that wait to be told that they are writable.
    pub starved: Vec<Id>,
    pub dropped: Arc<DroppedBuffers>,
    /// Those that a handler's panic left unhandled.
    pub unhandled: VecDeque<QueuedEvent>,
    /// The driving thread sleeps, and must be woken to see what another does.
    pub is_asleep: bool,
    pub schedule: PollSchedule,
    events: Vec<QueueEvent>,
}

impl State {
    pub fn new(config: &Config, reactor: Arc<Reactor>) -> Result<Self> {
        Ok(Self {
            shared_pools: SharedPools::new(config)?,
            queue: ConnectedQueue::new(
                Some(reactor.clone()),
                SharedCache::new(REGISTRATION_CACHE_BYTES),
                Devices::default(),
            )
            .sleeping(!config.is_busy_polling),
            dropped: Arc::new(DroppedBuffers::new(reactor.clone())),
            reactor,
            unhandled: VecDeque::new(),
            entries: Table::default(),
            sockets: HashMap::new(),
            by_link: IdMap::default(),
            dialling: Vec::new(),
            lingering: Vec::new(),
            starved: Vec::new(),
            is_asleep: false,
            schedule: PollSchedule::default(),
            events: Vec::new(),
        })
    }

    fn add(&mut self, entry: Entry) -> Result<Id> {
        let link = entry.link().id;
        let id = self.entries.insert_with(|_| Ok(entry))?;
        self.by_link.insert(link, id);
        Ok(id)
    }

    pub fn connect(&mut self, routes: Vec<LinkRequest>, parameters: Parameters) -> Result<Id> {
        let mut dialling = Dialling::new(Fallback::new(routes), parameters.connect_timeout);
        let resources = dialling.dial_next(&mut self.queue, &parameters, &self.shared_pools)?;
        let id = self.add(Entry::dialled(resources, parameters, dialling))?;
        self.dialling.push(id);
        Ok(id)
    }

    fn accept(&mut self, request: LinkRequest, listener: SocketId, parameters: Parameters) -> Result<Id> {
        let resources = Resources::open(&mut self.queue, request, &parameters, &self.shared_pools)?;
        self.add(Entry::accepted(resources, parameters, listener))
    }

    pub fn close(&mut self, id: Id) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.is_closing = true;
            self.queue.close(entry.link().id);
        }
    }

    pub fn close_after_sends(&mut self, id: Id, limit: Duration) {
        let Some(entry) = self.entries.get_mut(id).filter(|entry| !entry.is_closing) else { return };
        if !entry.is_established {
            return self.close(id);
        }
        entry.is_closing = true;
        entry.linger = Some(Linger::new(limit));
        self.lingering.push(id);
    }

    fn close_lingering(&mut self) {
        for id in std::mem::take(&mut self.lingering) {
            let Some(Entry { linger: Some(linger), resources, .. }) = self.entries.get_mut(id) else { continue };
            let is_over = linger.check(&resources.raw, &self.queue);
            if is_over {
                self.queue.close(resources.raw.link.id);
            } else {
                self.lingering.push(id);
            }
        }
    }

    pub fn close_listener(&mut self, listener: SocketId) {
        for (socket, _) in self.sockets.extract_if(|_, (owner, _)| *owner == listener) {
            self.queue.stop_listening(socket);
        }
        let is_accepted = |entry: &Entry| entry.listener == Some(listener);
        let accepted: Vec<_> = self.entries.iter().filter(|(_, entry)| is_accepted(entry)).map(|(id, _)| id).collect();
        for id in accepted {
            self.close(id);
        }
    }

    pub fn post_receives(&mut self, id: Id) {
        let Some(entry) = self.entries.get(id).filter(|entry| !entry.is_paused) else { return };
        let posted = entry.resources.raw.post_receives(&mut self.queue);
        if posted.is_err() {
            self.queue.close(entry.link().id);
        }
    }

    pub fn poll(&mut self, out: &mut VecDeque<QueuedEvent>) {
        self.is_asleep = false;
        if !self.unhandled.is_empty() {
            out.append(&mut self.unhandled);
        }
        self.close_late_dials();
        let mut events = std::mem::take(&mut self.events);
        let scope = if self.lingering.is_empty() { self.schedule.next_scope() } else { PollScope::All };
        self.queue.poll(scope, &mut events);
        let frees_buffers = |event| matches!(event, &QueueEvent::Completed { .. } | &QueueEvent::Closed { .. });
        let has_dropped = self.dropped.take();
        if has_dropped || events.iter().any(frees_buffers) {
            self.report_writable(out);
        }
        for event in events.drain(..) {
            out.extend(self.handle(event));
        }
        self.events = events;
        self.close_lingering();
    }

    fn close_late_dials(&mut self) {
        self.dialling.retain(|id| self.entries.get(*id).is_some_and(|entry| entry.dialling.is_some()));
        for entry in self.dialling.iter().filter_map(|id| self.entries.get(*id)) {
            if entry.dial_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                self.queue.close(entry.link().id);
            }
        }
    }

    /// Any send may have held a shared buffer, so every endpoint that waits is told.
    fn report_writable(&mut self, out: &mut VecDeque<QueuedEvent>) {
        self.dropped.set_awaited(false);
        for id in self.starved.drain(..) {
            if let Some(entry) = self.entries.get_mut(id) {
                entry.is_starved = false;
                out.push_back(QueuedEvent::Writable(id));
            }
        }
    }

    fn handle(&mut self, event: QueueEvent) -> Option<QueuedEvent> {
        match event {
            QueueEvent::Request { socket, request, .. } => {
                let (listener, parameters) = self.sockets.get(&socket)?.clone();
                let accepted = self.accept(*request, listener, parameters);
                accepted.err().map(|error| QueuedEvent::Failed(None, error))
            }
            QueueEvent::CannotAccept { error, .. } => Some(QueuedEvent::Failed(None, error)),
            QueueEvent::SocketClosed(_) | QueueEvent::EndpointOpened(_) | QueueEvent::Transferring => None,
            QueueEvent::Connected { link, local, .. } => {
                let id = *self.by_link.get(&link)?;
                self.entries.get_mut(id)?.handle_connected(local);
                Some(QueuedEvent::Established(id))
            }
            QueueEvent::Received { link, buffer, remote_data } => {
                let id = link.and_then(|link| self.by_link.get(&link).copied());
                let entry = id.and_then(|id| self.entries.get(id));
                let Some(entry) = entry.filter(|entry| entry.parameters.receive == Buffers::None) else {
                    return Some(QueuedEvent::Data(id, buffer, remote_data));
                };
                let error =
                    Error::new(ErrorKind::Capability, "a message was dropped: the endpoint has no receive buffers");
                let error = error.at(&entry.link().remote);
                drop(buffer);
                self.post_receives(id?);
                Some(QueuedEvent::Failed(id, error))
            }
            QueueEvent::SharedOverflow { buffer_size } => {
                let cause =
                    format!("a message was dropped: it was larger than the shared buffers' {buffer_size} bytes");
                Some(QueuedEvent::Failed(None, Error::new(ErrorKind::MessageSize, cause)))
            }
            QueueEvent::Completed { link, context } => {
                let id = *self.by_link.get(&link)?;
                let key = self.entries.get_mut(id)?.resources.raw.handle_completion(context)?;
                Some(QueuedEvent::SendCompleted(id, key))
            }
            QueueEvent::Closed { link, cause } => {
                let id = self.by_link.remove(&link)?;
                self.handle_closed(id, &cause)
            }
        }
    }

    fn handle_closed(&mut self, id: Id, cause: &CloseCause) -> Option<QueuedEvent> {
        let entry = self.entries.get_mut(id)?;
        let remote = entry.link().remote.clone();
        if entry.is_established {
            let raw = &entry.resources.raw;
            let error = failure_of(cause)
                .or_else(|| entry.linger.as_ref()?.failure(raw, &self.queue))
                .map(|error| error.at(&remote));
            let (pending_keys, unfinished_sends) = (raw.unfinished_keys(), raw.unfinished());
            return Some(QueuedEvent::Closed { id, error, pending_keys, unfinished_sends });
        }
        let Some(dialling) = entry.dialling.as_mut() else {
            self.entries.remove(id);
            return None;
        };
        dialling.routes.handle_failure(match cause {
            _ if entry.is_closing => Error::new(ErrorKind::Closed, "it was closed before it had connected"),
            CloseCause::Local => Error::new(ErrorKind::TimedOut, "the peer did not answer in time"),
            other => other.error_while_connecting(),
        });
        match dialling.dial_next(&mut self.queue, &entry.parameters, &self.shared_pools) {
            Ok(resources) => entry.resources = resources,
            Err(error) => return Some(QueuedEvent::Refused(id, error.at(&remote))),
        }
        self.by_link.insert(entry.link().id, id);
        None
    }

    pub fn prepare_to_wait(&mut self) -> bool {
        if !self.unhandled.is_empty() || self.dropped.is_due() {
            return false;
        }
        let sleep = self.queue.prepare_to_sleep(PollScope::All);
        if sleep == Sleep::NotYet {
            return false;
        }
        self.queue.watch(Sleeper::Background, sleep.uses_descriptors());
        let deadlines = self.dialling.iter().filter_map(|id| self.entries.get(*id)?.dial_deadline());
        let waits = deadlines.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let lingering = self.lingering.iter().filter_map(|id| self.entries.get(*id));
        let checks =
            lingering.filter_map(|entry| Some(entry.linger.as_ref()?.time_to_next_check(&entry.resources.raw)));
        self.reactor.set_timer(waits.chain(checks).chain(sleep.limit()).min());
        self.is_asleep = true;
        true
    }
}

/// What failed, unless one of the ends closed the link.
fn failure_of(cause: &CloseCause) -> Option<Error> {
    match cause {
        CloseCause::Local | CloseCause::Peer => None,
        CloseCause::MessageTooLarge => {
            Some(Error::new(ErrorKind::MessageSize, "a message was larger than the receive buffers"))
        }
        CloseCause::Failed { error, .. } | CloseCause::Violation(error) => {
            Some(error.reworded(error.kind(), format!("an operation failed: {}", error.cause())))
        }
    }
}
