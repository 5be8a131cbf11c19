//! Lets the owners of several links use one [`Queue`] from any thread. Whoever polls the queue sorts its events into the links'
//! mailboxes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;

use parking_lot::Mutex;

use super::{LinkId, PollScope, Queue, QueueEvent, Sleep};
use crate::platform::{Lock, Sleeper};
use crate::table::IdMap;

/// Events that wait for their owner. Each stands for a posted operation or a caller, and those are bounded.
#[derive(Default)]
pub struct Mailbox {
    contents: Mutex<(VecDeque<QueueEvent>, Option<Waker>)>,
    has_events: AtomicBool,
}

impl Mailbox {
    /// The waker is called under the queue's lock, so it must only schedule its owner.
    pub fn set_waker(&self, waker: &Waker) {
        self.contents.lock().1 = Some(waker.clone());
    }

    fn put(&self, event: QueueEvent) {
        let (events, waker) = &mut *self.contents.lock();
        events.push_back(event);
        self.has_events.store(true, Release);
        waker.iter().for_each(Waker::wake_by_ref);
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        self.has_events.load(Acquire)
    }

    #[inline]
    pub fn take_into(&self, taken: &mut VecDeque<QueueEvent>) {
        if self.has_events() {
            let (events, _) = &mut *self.contents.lock();
            self.has_events.store(false, Release);
            taken.append(events);
        }
    }
}

/// What a poll of a queue has found.
#[derive(Clone, Copy, Default)]
pub struct QueueFindings {
    pub has_events: bool,
    /// A provider is moving bytes of which nothing shows yet.
    pub is_transferring: bool,
}

struct State<Q: ?Sized> {
    mailboxes: IdMap<Arc<Mailbox>>,
    /// A shared receive does not say which link its message came by. The message's first 8 bytes do: they are the link's cookie.
    links_by_cookie: HashMap<u64, LinkId>,
    /// How many links carry nothing, and are kept only to show when their peers have gone.
    retired_links: usize,
    /// Kept between polls for its capacity.
    events: Vec<QueueEvent>,
    queue: Q,
}

pub struct SharedQueue<Q: ?Sized = dyn Queue> {
    /// For the events of listening sockets.
    pub sockets: Mailbox,
    /// A poll of libfabric is a system call, so a queue with no link is not slept on, and one with no link in use is not polled for data.
    links: AtomicUsize,
    links_in_use: AtomicUsize,
    has_shared_receives: AtomicBool,
    state: Lock<State<Q>>,
}

impl<Q: Queue> SharedQueue<Q> {
    pub fn new(queue: Q) -> Arc<Self> {
        let (links, links_in_use) = (queue.link_count().into(), queue.link_count().into());
        let (mailboxes, links_by_cookie, events) = Default::default();
        let state = Lock::new(State { mailboxes, links_by_cookie, retired_links: 0, events, queue });
        let (sockets, has_shared_receives) = Default::default();
        Arc::new(Self { sockets, links, links_in_use, has_shared_receives, state })
    }
}

impl<Q: Queue + ?Sized> SharedQueue<Q> {
    #[inline]
    pub fn with<T>(&self, call: impl FnOnce(&mut Q) -> T) -> T {
        call(&mut self.state.lock().queue)
    }

    /// Gives the link that `open` makes a mailbox, before any thread can poll for its events.
    pub(super) fn open<T>(
        &self,
        open: impl FnOnce(&mut Q) -> crate::Result<T>,
        id_of: impl Fn(&T) -> LinkId,
        cookie: Option<u64>,
    ) -> crate::Result<(T, Arc<Mailbox>)> {
        let mut state = self.state.lock();
        let opened = open(&mut state.queue)?;
        if let Some(cookie) = cookie {
            self.has_shared_receives.store(true, Relaxed);
            state.links_by_cookie.insert(cookie, id_of(&opened));
        }
        let mailbox = state.mailboxes.entry(id_of(&opened)).or_default().clone();
        self.count_links(&state);
        Ok((opened, mailbox))
    }

    pub(super) fn retire_link(&self) {
        let mut state = self.state.lock();
        state.retired_links += 1;
        self.count_links(&state);
    }

    /// Closes a link whose owner wants no more events.
    pub(super) fn forget(&self, link: LinkId, cookie: Option<u64>, is_retired: bool) {
        let mut state = self.state.lock();
        state.queue.close(link);
        state.mailboxes.remove(&link);
        cookie.map(|cookie| state.links_by_cookie.remove(&cookie));
        state.retired_links -= usize::from(is_retired);
        self.count_links(&state);
    }

    fn count_links(&self, state: &State<Q>) {
        let links = state.queue.link_count();
        self.links.store(links, Relaxed);
        self.links_in_use.store(links.saturating_sub(state.retired_links), Relaxed);
    }

    fn has_links(&self) -> bool {
        self.links.load(Relaxed) > 0
    }

    #[inline]
    pub fn poll(&self, scope: PollScope) -> QueueFindings {
        let is_worth_a_poll = scope == PollScope::All || self.links_in_use.load(Relaxed) > 0;
        if is_worth_a_poll { self.sort_events(scope) } else { QueueFindings::default() }
    }

    fn sort_events(&self, scope: PollScope) -> QueueFindings {
        let state = &mut *self.state.lock();
        state.queue.poll(scope, &mut state.events);
        let mut findings = QueueFindings { has_events: !state.events.is_empty(), is_transferring: false };
        for event in state.events.drain(..) {
            let link = match &event {
                QueueEvent::Request { .. } | QueueEvent::CannotAccept { .. } | QueueEvent::SocketClosed(_) => {
                    self.sockets.put(event);
                    continue;
                }
                QueueEvent::Transferring => {
                    findings.is_transferring = true;
                    None
                }
                // The connection misses a page, or loses its link.
                QueueEvent::SharedOverflow { .. } => None,
                // A page whose cookie names no link cannot even be blamed on anyone.
                QueueEvent::Received { link: None, buffer, .. } => buffer
                    .first_chunk()
                    .and_then(|cookie| state.links_by_cookie.get(&u64::from_le_bytes(*cookie)).copied()),
                QueueEvent::EndpointOpened(opened) => Some(opened.link.id),
                QueueEvent::Received { link, .. } => *link,
                QueueEvent::Connected { link, .. }
                | QueueEvent::Completed { link, .. }
                | QueueEvent::Closed { link, .. } => Some(*link),
            };
            if let Some(mailbox) = link.and_then(|link| state.mailboxes.get(&link)) {
                mailbox.put(event);
            }
        }
        if findings.has_events {
            self.count_links(state);
        }
        findings
    }

    /// Call this once received buffers have been dropped.
    #[inline]
    pub fn post_shared_receives(&self) {
        if self.has_shared_receives.load(Relaxed) {
            self.with(Q::post_shared_receives);
        }
    }

    pub fn prepare_to_sleep(&self, scope: PollScope) -> Sleep {
        if self.has_links() { self.with(|queue| queue.prepare_to_sleep(scope)) } else { Sleep::UntilWoken }
    }

    pub fn watch(&self, sleeper: Sleeper, is_watched: bool) {
        self.with(|queue| queue.watch(sleeper, is_watched && self.has_links()));
    }
}
