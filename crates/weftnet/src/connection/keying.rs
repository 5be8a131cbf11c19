//! Opens a span to the peer on every rail of a connection.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;

use super::engine::Io;
use super::port::Port;
use super::wakeups::Wakeup;
use crate::fabric::{Domain, Registration};
use crate::memory::{RegistrationCache, Span};
use crate::protocol::{Keys, MAX_RAILS, RailId};
use crate::rma::{Access, DeviceId, RemoteAddress};
use crate::table::Id;
use crate::{ErrorKind, Result};

/// Pinning more than this would hold up the engine, so a thread of its own does it.
const PINNED_AT_ONCE: usize = 4 << 20;

/// The peer can reach the span until this is dropped.
pub struct Keyed {
    pub keys: Keys,
    _registrations: Vec<Arc<Registration>>,
    _span: Span,
}

/// What to register, once for each device.
#[derive(Clone)]
struct Job {
    /// These spans keep only the memory alive, so that giving up the job frees the caller's region at once.
    wanted: Vec<(Arc<Domain>, Span)>,
    access: Access,
}

enum JobState {
    Running(Receiver<Result<Vec<Arc<Registration>>>>),
    Done(Result<Vec<Arc<Registration>>>),
}

pub struct Keying {
    span: Span,
    rails: Vec<(RailId, DeviceId)>,
    job: Job,
    /// Those that the cache had.
    found: Vec<Arc<Registration>>,
    /// The connection for which the cache is to keep what is pinned.
    keeps_for: Option<Id>,
    wakeup: Wakeup,
    has_made_room: bool,
    state: Option<JobState>,
}

impl Job {
    fn run(&self) -> Result<Vec<Arc<Registration>>> {
        self.wanted.iter().map(|(domain, span)| domain.expose(span, self.access)).collect()
    }

    fn is_slow(&self) -> bool {
        self.wanted.iter().any(|(domain, span)| domain.limits.pins_memory && span.len() > PINNED_AT_ONCE)
    }

    fn start(&self, wakeup: &Wakeup) -> JobState {
        if self.is_slow() {
            let (job, wakeup, (report, result)) = (self.clone(), wakeup.clone(), sync_channel(1));
            let run = move || {
                report.send(job.run()).ok();
                wakeup.wake();
            };
            if thread::Builder::new().name("weftnet-register".into()).spawn(run).is_ok() {
                return JobState::Running(result);
            }
        }
        JobState::Done(self.run())
    }
}

impl Keying {
    /// With `keeps`, a device that pins gets all of the span's memory, and keeps it for the connection's later spans.
    pub fn start(io: &mut Io, connection: Id, ports: &[Port], span: Span, access: Access, keeps: bool) -> Self {
        let (mut rails, mut found, mut wanted) = (Vec::<(RailId, DeviceId)>::new(), Vec::new(), Vec::new());
        for port in ports {
            let Some(domain) = io.transport.domain(port.link) else { continue };
            let is_new = !rails.iter().any(|(_, other)| *other == domain.id);
            rails.push((port.rail, domain.id));
            if !is_new || span.is_empty() {
                continue;
            }
            if !keeps || !domain.limits.pins_memory {
                wanted.push((domain, span.detached()));
            } else if let Some(kept) = io.transport.cache.find_open(&domain, span.memory(), connection) {
                found.push(kept);
            } else {
                wanted.push((domain, span.detached_whole()));
            }
        }
        let (job, wakeup) = (Job { wanted, access }, io.wakeups.of(connection));
        let state = Some(job.start(&wakeup));
        Self { span, rails, job, found, keeps_for: keeps.then_some(connection), wakeup, has_made_room: false, state }
    }

    /// Gives the result once. Until then, the connection will be served again when there is one.
    pub fn poll(&mut self, cache: &mut RegistrationCache) -> Option<Result<Keyed>> {
        let result = match self.state.take()? {
            JobState::Done(result) => result,
            JobState::Running(receiver) => {
                let result = receiver.try_recv().ok();
                self.state = result.is_none().then_some(JobState::Running(receiver));
                result?
            }
        };
        match result {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && !self.has_made_room => {
                cache.evict_down_to(0);
                (self.has_made_room, self.state) = (true, Some(self.job.start(&self.wakeup)));
                self.poll(cache)
            }
            result => Some(result.map(|made| self.finish(made, cache))),
        }
    }

    fn finish(&mut self, mut registrations: Vec<Arc<Registration>>, cache: &mut RegistrationCache) -> Keyed {
        for (registration, (domain, _)) in registrations.iter().zip(&self.job.wanted) {
            if let Some(connection) = self.keeps_for.filter(|_| domain.limits.pins_memory) {
                cache.keep_open(self.span.memory(), registration.clone(), connection);
            }
        }
        registrations.append(&mut self.found);
        // The peer may not know yet that a rail is down, so every rail gets a key, if only one that opens nothing.
        let mut keys = [Some(RemoteAddress { address: 0, key: 0 }); MAX_RAILS];
        for (rail, domain) in &self.rails {
            if let Some(registration) = registrations.iter().find(|registration| registration.device() == *domain) {
                keys[*rail] = Some(registration.remote_address(&self.span));
            }
        }
        Keyed { keys, _registrations: registrations, _span: self.span.clone() }
    }
}
