//! A link that goes through a device: it posts to a [`Queue`], and finds its events in a mailbox.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::own_queue::OwnQueue;
use super::{
    Capabilities, Doorbells, Link, LinkActivity, LinkEvent, LinkId, LinkInfo, Look, MAX_GATHER, Mailbox, PostError,
    Queue, QueueEvent, Rest, SharedQueue, Sleep,
};
use crate::Result;
use crate::memory::{Pool, PoolSize, Span, SpanMut, Target, VolatileSlice, VolatileSliceMut};
use crate::rma::RemoteAddress;

/// The most bytes in the head of a message, and in a message that is injected.
pub const LONGEST_HEAD: usize = 256;
/// The heads of the messages that have been posted and have not completed.
const HEADS: PoolSize = PoolSize { count: 64, size: LONGEST_HEAD };
/// Where injects have no completion, one message in this many is posted instead. That bounds the provider's queue even if
/// the peer returns credits without reading.
const INJECTED_IN_A_ROW: u32 = 64;

pub struct DeviceLink {
    id: LinkId,
    queue: Arc<SharedQueue>,
    mailbox: Arc<Mailbox>,
    events: VecDeque<QueueEvent>,
    own_queue: Option<OwnQueue>,
    /// A connectionless fabric says nothing of a peer that has gone. The tcp link that the two ends met on does.
    met_on: Option<Box<dyn Link>>,
    heads: Option<Arc<Pool>>,
    max_inject: usize,
    injected_in_a_row: u32,
    cookie: Option<u64>,
    is_retired: bool,
}

impl DeviceLink {
    pub(super) fn new(info: &LinkInfo, queue: Arc<SharedQueue>, mailbox: Arc<Mailbox>, cookie: Option<u64>) -> Self {
        let (events, own_queue, met_on, heads) = Default::default();
        let (id, max_inject) = (info.id, info.capabilities.max_inject.min(LONGEST_HEAD));
        Self {
            id,
            queue,
            mailbox,
            events,
            own_queue,
            met_on,
            heads,
            max_inject,
            injected_in_a_row: 0,
            cookie,
            is_retired: false,
        }
    }

    /// For a link that is alone in its queue, and so polls the queue itself.
    pub(super) fn polling_own_queue(mut self) -> Self {
        self.own_queue = Some(OwnQueue::default());
        self
    }

    /// Makes a call on the queue that may post something.
    #[inline]
    pub fn with_queue<T>(&mut self, call: impl FnOnce(&mut dyn Queue, LinkId) -> T) -> T {
        if let Some(own) = &mut self.own_queue {
            own.note_post();
        }
        self.queue.with(|queue| call(queue, self.id))
    }

    /// Registers a pool with the device now, so that a failure comes before any message depends on the pool.
    pub fn register_pool(&mut self, pool: &Pool) -> Result<()> {
        self.with_queue(|queue, id| queue.register_pool(id, pool))
    }

    /// Must come before the first message that has a head.
    pub fn prepare_heads(&mut self) -> Result<()> {
        let heads = Pool::recycled(HEADS)?;
        self.register_pool(&heads)?;
        self.heads = Some(heads);
        Ok(())
    }

    /// Posts the buffers that `take` gives as receives, as far as the link has room.
    pub fn post_receives(&mut self, take: &dyn Fn() -> Option<SpanMut>) -> Result<()> {
        self.with_queue(|queue, id| queue.post_receives(id, take))
    }

    /// See [`Queue::read`].
    pub fn read(&mut self, into: &Target, from: RemoteAddress, context: u64) -> Result<(), PostError> {
        self.with_queue(|queue, id| queue.read(id, into, from, context))
    }

    /// See [`Queue::write`].
    pub fn write(&mut self, from: &Span, to: RemoteAddress, confirm: bool, context: u64) -> Result<(), PostError> {
        self.with_queue(|queue, id| queue.write(id, from, to, confirm, context))
    }

    pub fn activity(&self) -> Option<LinkActivity> {
        self.queue.with(|queue| queue.activity(self.id))
    }

    /// Gives a connectionless link the name of its peer's endpoint, and what it has turned out to be able to do.
    pub fn set_peer(&mut self, name: &[u8], capabilities: &Capabilities) -> Result<()> {
        self.max_inject = capabilities.max_inject.min(LONGEST_HEAD);
        self.with_queue(|queue, id| queue.set_peer(id, name))
    }

    /// From now on, either of the two links closes with the other.
    pub fn close_with(&mut self, mut met_on: Box<dyn Link>) {
        if let Some(met_on) = met_on.device() {
            met_on.is_retired = true;
            met_on.queue.retire_link();
        }
        self.met_on = Some(met_on);
    }

    fn poll_met_on(&mut self, look: Look) {
        let Some(met_on) = &mut self.met_on else { return };
        met_on.poll(look);
        while let Some(event) = met_on.next_event() {
            if matches!(event, LinkEvent::Closed(_)) {
                self.met_on = None;
                return self.with_queue(|queue, id| queue.close_after_peer(id));
            }
        }
    }
}

impl Link for DeviceLink {
    fn attach(&mut self, waker: &Waker, doorbells: &Arc<Doorbells>) -> Result<()> {
        self.met_on.iter_mut().try_for_each(|met_on| met_on.attach(waker, doorbells))?;
        let Some(own) = &mut self.own_queue else {
            self.mailbox.set_waker(waker);
            return Ok(());
        };
        own.attach(&self.queue, waker, doorbells)
    }

    fn send(&mut self, head: &[u8], parts: &[Span], context: u64) -> Result<(), PostError> {
        let len = head.len() + parts.iter().map(Span::len).sum::<usize>();
        if len <= self.max_inject && !head.is_empty() {
            let all: SmallVec<[_; MAX_GATHER]> =
                [head.into()].into_iter().chain(parts.iter().map(Span::as_volatile)).collect();
            if self.inject(&all) {
                return Ok(());
            }
        }
        let copy_head = || Some(self.heads.as_ref()?.take()?.into_copy_of(head.into()));
        let head = if head.is_empty() { None } else { Some(copy_head().ok_or(PostError::Busy)?) };
        let all: SmallVec<[_; MAX_GATHER]> = head.iter().chain(parts).collect();
        self.with_queue(|queue, id| queue.send(id, &all, None, context))?;
        self.injected_in_a_row = 0;
        Ok(())
    }

    fn inject(&mut self, parts: &[VolatileSlice<'_>]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        if len > self.max_inject || self.injected_in_a_row >= INJECTED_IN_A_ROW {
            return false;
        }
        let mut whole = [0; LONGEST_HEAD];
        VolatileSliceMut::from(&mut whole[..]).fill_from_all(parts.iter().copied());
        self.injected_in_a_row += 1;
        self.with_queue(|queue, id| queue.inject(id, &whole[..len], None, 0)).is_ok()
    }

    #[inline]
    fn poll(&mut self, look: Look) {
        self.poll_met_on(look);
        if let Some(own) = &mut self.own_queue {
            own.poll(&self.queue, look.scope);
        }
        self.mailbox.take_into(&mut self.events);
    }

    fn next_event(&mut self) -> Option<LinkEvent<'_>> {
        Some(match self.events.pop_front()? {
            QueueEvent::Connected { local, data, .. } => LinkEvent::Connected { local, data },
            QueueEvent::EndpointOpened(opened) => LinkEvent::EndpointOpened(opened),
            QueueEvent::Received { buffer, .. } => LinkEvent::Received(buffer),
            QueueEvent::Completed { context, .. } => LinkEvent::Completed(context),
            QueueEvent::Closed { cause, .. } => LinkEvent::Closed(cause),
            // A mailbox gets no other kind.
            _ => LinkEvent::Writable,
        })
    }

    fn wants_polling(&self) -> bool {
        self.own_queue.as_ref().is_some_and(OwnQueue::wants_polling)
    }

    fn arm(&mut self, rest: Rest) -> Sleep {
        if self.mailbox.has_events() || !self.events.is_empty() {
            return Sleep::NotYet;
        }
        let of_met_on = self.met_on.as_mut().map_or(Sleep::UntilWoken, |met_on| met_on.arm(rest));
        self.own_queue.as_mut().map_or(of_met_on, |own| own.arm(&self.queue, rest))
    }

    fn close(&mut self) {
        self.with_queue(|queue, id| queue.close(id));
        self.met_on = None;
    }

    fn trim(&mut self, is_idle: bool) {
        if is_idle {
            self.queue.with(|queue| queue.trim_link(self.id));
        }
    }

    fn shares_queue(&self) -> bool {
        self.own_queue.is_none()
    }

    fn device(&mut self) -> Option<&mut DeviceLink> {
        Some(self)
    }
}

impl Drop for DeviceLink {
    fn drop(&mut self) {
        if let Some(own) = &mut self.own_queue {
            own.remove_bell(&self.queue);
        }
        self.queue.forget(self.id, self.cookie, self.is_retired);
    }
}
