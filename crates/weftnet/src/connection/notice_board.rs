//! Collects notices for a host that has one event loop for all its connections, as Node has.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::io::ConnectionId;
use super::status::Notices;
use crate::progress::Host;
use crate::table::IdMap;
use crate::worklist::Worklist;

#[derive(Default)]
struct Posted {
    order: Worklist,
    notices: IdMap<Notices>,
}

pub struct NoticeBoard {
    posted: Mutex<Posted>,
    has_posted: AtomicBool,
    has_listener_events: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl NoticeBoard {
    /// `wake` is called on the background thread when there are notices.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            posted: Mutex::default(),
            has_posted: false.into(),
            has_listener_events: false.into(),
            wake: Box::new(wake),
        }
    }

    pub(super) fn post(&self, connection: ConnectionId, notices: Notices) {
        let mut posted = self.posted.lock();
        *posted.notices.entry(connection).or_default() |= notices;
        posted.order.push(connection);
        self.has_posted.store(true, SeqCst);
    }

    /// Shows `handle` the notices of up to `most` connections. The connection that has waited longest comes first.
    #[inline]
    pub fn take(&self, most: usize, mut handle: impl FnMut(ConnectionId, Notices)) {
        if !self.has_posted.load(SeqCst) {
            return;
        }
        let Posted { order, notices } = &mut *self.posted.lock();
        std::iter::from_fn(|| order.pop())
            .take(most)
            .for_each(|id| handle(id, notices.remove(&id).unwrap_or_default()));
        if order.is_empty() {
            notices.clear();
            self.has_posted.store(false, SeqCst);
        }
    }

    pub fn set_listener_events(&self, has_events: bool) {
        self.has_listener_events.store(has_events, SeqCst);
    }

    #[inline]
    pub fn has_listener_events(&self) -> bool {
        self.has_listener_events.load(SeqCst)
    }
}

impl Host for NoticeBoard {
    #[inline]
    fn has_notices(&self) -> bool {
        self.has_posted.load(SeqCst) || self.has_listener_events()
    }

    fn wake(&self) {
        (self.wake)();
    }
}
