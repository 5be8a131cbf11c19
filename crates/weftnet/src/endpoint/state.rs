//! What a [`ConnectionManager`](super::ConnectionManager) keeps behind its lock.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::dropped::DroppedBuffers;
use super::{Config, Parameters};
use crate::fabric::{Info, Request};
use crate::memory::{Buffers, Pool, PoolSize, Quota, SpanMut};
use crate::table::{Id, Table};
use crate::transport::{Candidate, Cause, Origin, Receives, Rest, Route, Transport, TransportEvent};
use crate::transport::{UNANSWERED_TIME, may_try_another, more_telling};
use crate::{Address, Error, ErrorKind, Result};

const REGISTRATION_CACHE_BYTES: usize = 1 << 30;

/// An event, before it is given its handles.
pub enum Happening {
    Established(Id),
    Refused(Id, Error),
    Closed(Id, Option<Error>, Vec<u64>),
    Failed(Option<Id>, Error),
    SendCompleted(Id, u64),
    Writable(Id),
    Data(Option<Id>, SpanMut, Option<u64>),
}

/// An endpoint's link and pools.
pub struct Open {
    pub link: Id,
    pub route: Route,
    pub send: Option<Arc<Pool>>,
    pub headers: Option<Arc<Pool>>,
    pub receive: Option<Arc<Pool>>,
}

pub struct Entry {
    pub parameters: Parameters,
    pub open: Open,
    pub is_established: bool,
    pub is_closing: bool,
    pub is_paused: bool,
    /// It has been told that there are no resources, and not yet that there are.
    pub is_starved: bool,
    pub lent: Quota,
    /// The token of each unfinished zero-copy or injected send, and the former's key.
    pub pending: VecDeque<(u64, Option<u64>)>,
    listener: Option<Id>,
    /// A dialler's other ways, and when it gives up this one and all.
    others: VecDeque<Info>,
    deadlines: Option<(Instant, Instant)>,
}

pub struct State {
    pub transport: Transport,
    pub config: Config,
    shared_send: Option<Arc<Pool>>,
    shared_headers: Option<Arc<Pool>>,
    pub entries: Table<Entry>,
    /// By socket: the first socket of its listener, and that one's parameters.
    pub sockets: HashMap<Id, (Id, Parameters)>,
    by_link: HashMap<Id, Id>,
    dialling: Vec<Id>,
    pub starved: Vec<Id>,
    pub dropped: Arc<DroppedBuffers>,
    /// Those that a handler's panic left unhandled.
    pub unhandled: VecDeque<Happening>,
    pub next_token: u64,
    /// The driving thread sleeps, and must be woken to see what another does.
    pub is_asleep: bool,
    events: Vec<TransportEvent>,
}

impl State {
    pub fn new(config: Config) -> Result<Self> {
        let (shared_send, shared_headers) =
            (config.shared_send.map(Pool::new).transpose()?, config.shared_headers.map(Pool::new).transpose()?);
        let transport = Transport::new(REGISTRATION_CACHE_BYTES)?;
        Ok(Self {
            dropped: Arc::new(DroppedBuffers::new(transport.reactor.clone())),
            unhandled: VecDeque::new(),
            transport,
            config,
            shared_send,
            shared_headers,
            entries: Table::default(),
            sockets: HashMap::new(),
            by_link: HashMap::new(),
            dialling: Vec::new(),
            starved: Vec::new(),
            next_token: 0,
            is_asleep: false,
            events: Vec::new(),
        })
    }

    fn open(&mut self, origin: Origin, parameters: &Parameters) -> Result<Open> {
        let (Origin::Dial(info) | Origin::Accept(Request { info, .. })) = &origin;
        let limits = info.limits();
        let pool = |buffers: Buffers, shared: &Option<Arc<Pool>>| match buffers.own_size(&limits) {
            Some(size) => Pool::new(size).map(Some),
            None => Ok(shared.clone().filter(|_| buffers == Buffers::Shared)),
        };
        let (send, headers) =
            (pool(parameters.send, &self.shared_send)?, pool(parameters.headers(), &self.shared_headers)?);
        // With no receive posted, one stray message would hide the peer's close for ever.
        let discard = Buffers::Default.own_size(&limits).map(|size| PoolSize { count: 1, ..size });
        let receive = match discard.filter(|_| parameters.receive == Buffers::None) {
            Some(size) => Some(Pool::new(size)?),
            None => pool(parameters.receive, &None)?,
        };
        let receives = match self.config.shared_receive.filter(|_| parameters.receive == Buffers::Shared) {
            Some(size) => Receives::Shared(size),
            None => {
                Receives::Own { first: receive.clone(), depth: receive.as_ref().map_or(0, |pool| pool.size().count) }
            }
        };
        let link = self.transport.open(origin, &receives, &[])?;
        let pinned = send.iter().chain(&headers).try_for_each(|pool| self.transport.pin(link, pool));
        pinned.inspect_err(|_| self.transport.close(link))?;
        Ok(Open { link, route: self.transport.route(link)?.clone(), send, headers, receive })
    }

    fn add(&mut self, open: Open, parameters: Parameters, listener: Option<Id>) -> Result<Id> {
        let link = open.link;
        let entry = Entry {
            parameters,
            open,
            is_established: false,
            is_closing: false,
            is_paused: false,
            is_starved: false,
            lent: Quota::default(),
            pending: VecDeque::new(),
            listener,
            others: VecDeque::new(),
            deadlines: None,
        };
        let id = self.entries.insert_with(|_| Ok(entry))?;
        self.by_link.insert(link, id);
        Ok(id)
    }

    /// Looks up each way to the address. This blocks, so it takes no lock.
    pub fn ways(candidates: &[Candidate]) -> Result<VecDeque<Info>> {
        let (found, failed): (Vec<_>, Vec<_>) = candidates.iter().map(Candidate::info).partition(Result::is_ok);
        if found.is_empty() { failed.into_iter().rev().collect() } else { found.into_iter().collect() }
    }

    fn dial_next(
        &mut self,
        ways: &mut VecDeque<Info>,
        parameters: &Parameters,
        mut failure: Option<Error>,
    ) -> Result<Open> {
        while let Some(info) = ways.pop_front().filter(|_| failure.as_ref().is_none_or(may_try_another)) {
            match self.open(Origin::Dial(info), parameters) {
                Ok(open) => return Ok(open),
                Err(error) => failure = Some(more_telling(failure, error)),
            }
        }
        Err(failure.unwrap_or_else(|| Error::new(ErrorKind::NoProvider, "there is no way to dial")))
    }

    pub fn connect(&mut self, mut ways: VecDeque<Info>, parameters: Parameters) -> Result<Id> {
        let open = self.dial_next(&mut ways, &parameters, None)?;
        let (now, timeout) = (Instant::now(), parameters.connect_timeout);
        let id = self.add(open, parameters, None)?;
        if let Some(entry) = self.entries.get_mut(id) {
            entry.deadlines = now.checked_add(timeout).map(|last| (now + UNANSWERED_TIME, last));
            entry.others = ways;
        }
        self.dialling.push(id);
        Ok(id)
    }

    pub fn close(&mut self, id: Id) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.is_closing = true;
            self.transport.close(entry.open.link);
        }
    }

    pub fn close_listener(&mut self, listener: Id) {
        self.sockets.retain(|socket, (owner, _)| {
            (*owner == listener).then(|| self.transport.stop_listening(*socket));
            *owner != listener
        });
        let accepted: Vec<_> =
            self.entries.iter().filter(|(_, entry)| entry.listener == Some(listener)).map(|(id, _)| id).collect();
        accepted.into_iter().for_each(|id| self.close(id));
    }

    pub fn repost(&mut self, id: Id) {
        if let Some(Entry { open: Open { link, receive: Some(pool), .. }, is_paused: false, .. }) = self.entries.get(id)
        {
            self.transport.supply(*link, pool).unwrap_or_else(|_| self.transport.close(*link));
        }
    }

    fn next_deadline(&self, id: Id) -> Option<Instant> {
        let entry = self.entries.get(id).filter(|entry| !entry.is_established)?;
        entry.deadlines.map(|(this, all)| if entry.others.is_empty() { all } else { this.min(all) })
    }

    pub fn poll(&mut self, thorough: bool, out: &mut VecDeque<Happening>) {
        self.is_asleep = false;
        out.append(&mut self.unhandled);
        for id in std::mem::take(&mut self.dialling) {
            let Some(deadline) = self.next_deadline(id) else { continue };
            self.dialling.push(id);
            if let Some(entry) = self.entries.get(id).filter(|_| deadline <= Instant::now()) {
                self.transport.close(entry.open.link)
            }
        }
        let mut events = std::mem::take(&mut self.events);
        self.transport.poll(thorough, &mut events);
        let has_finished =
            events.iter().any(|event| matches!(event, TransportEvent::Finished { .. } | TransportEvent::Closed { .. }));
        let has_dropped = self.dropped.take();
        if has_finished || has_dropped {
            self.dropped.set_awaited(false);
            // Any send may have held a shared buffer.
            let is_there =
                |id: &Id| self.entries.get_mut(*id).is_some_and(|entry| std::mem::take(&mut entry.is_starved));
            out.extend(self.starved.drain(..).filter(is_there).map(Happening::Writable));
        }
        out.extend(events.drain(..).filter_map(|event| self.handle(event)));
        self.events = events;
    }

    fn handle(&mut self, event: TransportEvent) -> Option<Happening> {
        match event {
            TransportEvent::Request { listener, request } => {
                let (listener, parameters) = self.sockets.get(&listener)?.clone();
                let added = self
                    .open(Origin::Accept(request), &parameters)
                    .and_then(|open| self.add(open, parameters, Some(listener)));
                added.err().map(|error| Happening::Failed(None, error))
            }
            TransportEvent::Shortage { error, .. } => Some(Happening::Failed(None, error)),
            TransportEvent::ListenerClosed(_) => None,
            TransportEvent::Connected { link, local, .. } => {
                let id = *self.by_link.get(&link)?;
                let entry = self.entries.get_mut(id)?;
                (entry.is_established, entry.others, entry.open.route.local) = (true, VecDeque::new(), local);
                Some(Happening::Established(id))
            }
            TransportEvent::Received { link, buffer, remote_data } => {
                let id = link.and_then(|link| self.by_link.get(&link).copied());
                let entry = id.and_then(|id| self.entries.get(id));
                let Some(entry) = entry.filter(|entry| entry.parameters.receive == Buffers::None) else {
                    return Some(Happening::Data(id, buffer, remote_data));
                };
                let error =
                    Error::new(ErrorKind::Capability, "a message was dropped: the endpoint has no receive buffers");
                let error = error.at(&entry.open.route.remote);
                drop(buffer);
                self.repost(id?);
                Some(Happening::Failed(id, error))
            }
            TransportEvent::SharedOverflow { buffer_size } => {
                let cause =
                    format!("a message was dropped: it was larger than the shared buffers' {buffer_size} bytes");
                Some(Happening::Failed(None, Error::new(ErrorKind::MessageSize, cause)))
            }
            TransportEvent::Finished { link, token } => {
                let id = *self.by_link.get(&link)?;
                let pending = &mut self.entries.get_mut(id)?.pending;
                let (_, key) = pending.remove(pending.iter().position(|(pending, _)| *pending == token)?)?;
                Some(Happening::SendCompleted(id, key?))
            }
            TransportEvent::Closed { link, cause } => {
                self.by_link.remove(&link).and_then(|id| self.handle_closed(id, cause))
            }
        }
    }

    fn handle_closed(&mut self, id: Id, cause: Cause) -> Option<Happening> {
        let entry = self.entries.get_mut(id)?;
        let remote: Address = entry.open.route.remote.clone();
        if entry.is_established {
            let error =
                if let Cause::Failed(errno, _) = cause { Some(errno.during("an operation").at(&remote)) } else { None };
            return Some(Happening::Closed(id, error, entry.pending.drain(..).filter_map(|(_, key)| key).collect()));
        }
        if entry.listener.is_some() {
            self.entries.remove(id);
            return None;
        }
        let error = match cause {
            _ if entry.is_closing => Error::new(ErrorKind::Closed, "it was closed before it had connected"),
            Cause::Local => Error::new(ErrorKind::TimedOut, "the peer did not answer in time"),
            other => other.before_connecting(|_| None),
        };
        let (mut ways, parameters) = (std::mem::take(&mut entry.others), entry.parameters.clone());
        let open = match self.dial_next(&mut ways, &parameters, Some(error)) {
            Ok(open) => open,
            Err(error) => return Some(Happening::Refused(id, error.at(&remote))),
        };
        self.by_link.insert(open.link, id);
        let entry = self.entries.get_mut(id)?;
        if let Some((this, _)) = entry.deadlines.as_mut() {
            *this = Instant::now() + UNANSWERED_TIME;
        }
        (entry.open, entry.others) = (open, ways);
        None
    }

    pub fn prepare_to_wait(&mut self) -> bool {
        if !self.unhandled.is_empty() || self.dropped.is_due() {
            return false;
        }
        let nap = match self.transport.prepare_to_sleep() {
            Rest::No => return false,
            Rest::Nap(nap) => Some(nap),
            Rest::Sleep => None,
        };
        let deadlines = self.dialling.iter().filter_map(|id| self.next_deadline(*id));
        let timer = deadlines.map(|deadline| deadline.saturating_duration_since(Instant::now())).chain(nap).min();
        self.transport.reactor.set_timer(timer);
        self.is_asleep = true;
        true
    }
}
