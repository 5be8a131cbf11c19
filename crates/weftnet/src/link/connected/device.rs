//! A domain, opened on first use, with the queues that its endpoints share.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::completion_queues::CompletionQueues;
use super::shared_receives::SharedReceives;
use crate::fabric::{Domain, EventQueue, Info, SharedReceiveContext};
use crate::link::PollScope;
use crate::memory::{PoolSize, SharedCache, Target};
use crate::platform::Reactor;
use crate::{Error, ErrorKind, Result};

pub struct Device {
    pub name: String,
    /// Its place among the queue's devices.
    pub index: usize,
    pub domain: Arc<Domain>,
    pub events: Arc<EventQueue>,
    pub queues: CompletionQueues,
    pub shared: Option<SharedReceives>,
}

impl Device {
    /// A tcp domain serves every interface, and one queue for all is one system call for each poll.
    pub fn name_for(info: &Info) -> String {
        if info.is_tcp() { info.provider() } else { format!("{}/{}", info.provider(), info.domain_name()) }
    }

    pub fn open(info: &Info, index: usize, reactor: Option<&Arc<Reactor>>, can_sleep: bool) -> Result<Self> {
        info.check_supported()?;
        let domain = Domain::open(info)?;
        let events = Arc::new(EventQueue::open(&domain.fabric)?);
        reactor.map_or(Ok(()), |reactor| reactor.add(&events))?;
        let name = Self::name_for(info);
        tracing::debug!(device = name, "opened a device");
        let queues = CompletionQueues::new(domain.clone(), reactor.cloned(), can_sleep);
        Ok(Self { name, index, domain, events, queues, shared: None })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.descriptors().chain([self.events.as_fd()])
    }

    /// Whether it is safe to sleep on its descriptors.
    pub fn try_wait(&mut self, scope: PollScope) -> bool {
        // Completion queues first: asking one makes progress, which can add a connection event.
        let are_queues_empty = self.queues.try_wait(scope);
        if !are_queues_empty || (scope == PollScope::Data && self.domain.limits.is_tcp) {
            return are_queues_empty;
        }
        self.events.try_wait()
    }

    /// Changes its shared receives, if it has any.
    pub fn update_shared<T>(&mut self, change: impl FnOnce(&mut SharedReceives) -> T) -> Option<T> {
        let shared = self.shared.as_mut()?;
        let result = change(shared);
        let has_recovered = shared.take_recovery();
        // The provider may have read ahead on any link, and found no buffer for what it read.
        if has_recovered {
            self.queues.mark_all_due();
        }
        Some(result)
    }

    pub fn shared_context(&mut self, size: PoolSize, cache: &SharedCache) -> Result<Arc<SharedReceiveContext<Target>>> {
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
