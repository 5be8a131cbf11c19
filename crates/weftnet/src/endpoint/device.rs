//! A domain, opened on first use, with the queues that its endpoints share.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::reactor::Reactor;
use crate::fabric::{Completion, CompletionQueue, Domain, EventQueue, Info, SharedReceiveContext};
use crate::memory::{Pool, PoolSize, RegistrationCache, Span};
use crate::table::Id;
use crate::{Error, ErrorKind, Result};

/// Overrunning a verbs queue is fatal, so endpoints reserve their places, and a full queue gets a sibling.
const QUEUE_PLACES: usize = 16 << 10;
/// tcp queues grow as they must.
const TCP_QUEUE_SIZE: usize = 1024;
const SHARED_RECEIVE_DEPTH: usize = 1024;

/// The id of the shared receive context in completions. No table makes it.
pub const SHARED_CONTEXT: Id = Id(1);

pub struct Queue {
    pub completions: Arc<CompletionQueue>,
    reserved: usize,
}

struct SharedReceives {
    context: Arc<SharedReceiveContext<Span>>,
    pool: Arc<Pool>,
    depth: usize,
    posted: usize,
}

pub struct Device {
    pub name: String,
    pub domain: Arc<Domain>,
    pub events: Arc<EventQueue>,
    pub queues: Vec<Queue>,
    shared: Option<SharedReceives>,
}

impl Device {
    /// A tcp domain serves every interface, and one queue for all is one system call for each poll.
    pub fn name_for(info: &Info) -> String {
        if info.is_tcp() { info.provider() } else { format!("{}/{}", info.provider(), info.domain_name()) }
    }

    pub fn open(info: &Info, reactor: &Reactor) -> Result<Self> {
        info.check_supported()?;
        let domain = Domain::open(info)?;
        let events = Arc::new(EventQueue::open(&domain.fabric)?);
        reactor.add(&events)?;
        let name = Self::name_for(info);
        tracing::debug!(device = name, "opened a device");
        Ok(Self { name, domain, events, queues: Vec::new(), shared: None })
    }

    /// The index of a queue with room for this many unfinished operations.
    pub fn reserve(&mut self, places: usize, reactor: &Reactor) -> Result<usize> {
        let has_room = |queue: &Queue| self.domain.limits.is_tcp || queue.reserved + places <= QUEUE_PLACES;
        let index = self.queues.iter().position(has_room).unwrap_or(self.queues.len());
        if index == self.queues.len() {
            let size = if self.domain.limits.is_tcp { TCP_QUEUE_SIZE } else { QUEUE_PLACES + SHARED_RECEIVE_DEPTH };
            let completions = CompletionQueue::open(&self.domain, size)?;
            reactor.add(&completions)?;
            self.queues.push(Queue { completions, reserved: 0 });
        }
        self.queues[index].reserved += places;
        Ok(index)
    }

    pub fn release(&mut self, queue: usize, places: usize) {
        self.queues[queue].reserved -= places;
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.iter().map(|queue| queue.completions.as_fd()).chain([self.events.as_fd()])
    }

    /// Completion queues first: asking one makes progress, which can add a connection event.
    pub fn try_wait(&self) -> bool {
        self.queues.iter().all(|queue| queue.completions.try_wait()) && self.events.try_wait()
    }

    pub fn shared_context(
        &mut self,
        size: PoolSize,
        cache: &mut RegistrationCache,
    ) -> Result<Arc<SharedReceiveContext<Span>>> {
        if let Some(shared) = &self.shared {
            return Ok(shared.context.clone());
        }
        if !self.domain.limits.has_shared_receives {
            let cause = format!("{} has no shared receive queue; give each connection its own buffers", self.name);
            return Err(Error::new(ErrorKind::Capability, cause));
        }
        let depth = size.count.min(self.domain.limits.receive_depth).min(SHARED_RECEIVE_DEPTH);
        let pool = Pool::new(size)?;
        cache.pin(&self.domain, pool.memory())?;
        let context = SharedReceiveContext::open(&self.domain, depth, SHARED_CONTEXT)?;
        self.shared = Some(SharedReceives { context: context.clone(), pool, depth, posted: 0 });
        self.refill(cache);
        Ok(context)
    }

    pub fn finish_shared(&mut self, completion: &Completion) -> Option<Span> {
        let shared = self.shared.as_mut()?;
        let buffer = shared.context.finish(completion)?.parts.pop()?.buffer;
        shared.posted -= 1;
        Some(buffer)
    }

    /// Tops the shared context up once a quarter of its buffers are gone. Returns whether it is left with none.
    pub fn refill(&mut self, cache: &mut RegistrationCache) -> bool {
        let Some(shared) = &mut self.shared else { return false };
        if shared.posted * 4 <= shared.depth * 3 {
            while shared.posted < shared.depth
                && let Some(buffer) = shared.pool.take()
                && let Ok(buffer) = cache.register(&self.domain, buffer)
                && shared.context.receive(buffer).is_ok()
            {
                shared.posted += 1;
            }
        }
        shared.posted == 0
    }
}
