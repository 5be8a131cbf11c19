//! A domain, opened on first use, with the queues that its endpoints share.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::shared_receives::{SHARED_RECEIVE_DEPTH, SharedReceives};
use crate::fabric::{CompletionQueue, Domain, EventQueue, Info, SharedReceiveContext};
use crate::memory::{PoolSize, RegistrationCache, Target};
use crate::platform::Reactor;
use crate::transport::PollScope;
use crate::{Error, ErrorKind, Result};

/// Overrunning a verbs queue is fatal, so endpoints reserve their places, and a full queue gets a sibling.
const QUEUE_PLACES: usize = 16 << 10;
/// tcp queues grow as they must.
const TCP_QUEUE_SIZE: usize = 1024;

pub struct Queue {
    pub completions: Arc<CompletionQueue>,
    reserved: usize,
}

pub struct Device {
    pub name: String,
    /// Its place among the transport's devices.
    pub index: usize,
    pub domain: Arc<Domain>,
    pub events: Arc<EventQueue>,
    pub queues: Vec<Queue>,
    pub shared: Option<SharedReceives>,
    reactor: Arc<Reactor>,
}

impl Device {
    /// A tcp domain serves every interface, and one queue for all is one system call for each poll.
    pub fn name_for(info: &Info) -> String {
        if info.is_tcp() { info.provider() } else { format!("{}/{}", info.provider(), info.domain_name()) }
    }

    pub fn open(info: &Info, index: usize, reactor: &Arc<Reactor>) -> Result<Self> {
        info.check_supported()?;
        let domain = Domain::open(info)?;
        let events = Arc::new(EventQueue::open(&domain.fabric)?);
        reactor.add(&events)?;
        let name = Self::name_for(info);
        tracing::debug!(device = name, "opened a device");
        Ok(Self { name, index, reactor: reactor.clone(), domain, events, queues: Vec::new(), shared: None })
    }

    /// The index of a queue with room for this many unfinished operations.
    pub fn reserve(&mut self, places: usize) -> Result<usize> {
        let has_room = |queue: &Queue| self.domain.limits.is_tcp || queue.reserved + places <= QUEUE_PLACES;
        let index = self.queues.iter().position(has_room).unwrap_or(self.queues.len());
        if index == self.queues.len() {
            let size = if self.domain.limits.is_tcp { TCP_QUEUE_SIZE } else { QUEUE_PLACES + SHARED_RECEIVE_DEPTH };
            let completions = CompletionQueue::open(&self.domain, size)?;
            self.reactor.add(&completions)?;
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

    /// Whether it is safe to sleep on its descriptors.
    pub fn try_wait(&self, scope: PollScope) -> bool {
        // tcp's descriptors need no arming. `fi_trywait` would reset its signal, which the next message then waits for
        // it to set again.
        if scope == PollScope::Data && self.domain.limits.is_tcp {
            return self.queues.iter().all(|queue| !queue.completions.progress());
        }
        // Completion queues first: asking one makes progress, which can add a connection event.
        self.queues.iter().all(|queue| queue.completions.try_wait()) && self.events.try_wait()
    }

    pub fn shared_context(
        &mut self,
        size: PoolSize,
        cache: &mut RegistrationCache,
    ) -> Result<Arc<SharedReceiveContext<Target>>> {
        if let Some(shared) = &self.shared {
            return Ok(shared.context.clone());
        }
        if !self.domain.limits.has_shared_receives {
            let cause = format!("{} has no shared receive queue; give each connection its own buffers", self.name);
            return Err(Error::new(ErrorKind::Capability, cause));
        }
        Ok(self.shared.insert(SharedReceives::open(&self.domain, size, cache)?).context.clone())
    }
}
