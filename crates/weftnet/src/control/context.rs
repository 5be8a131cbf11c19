//! What the control plane's parts share, and how links and connections get its attention.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use crate::ManagerOptions;
use crate::connection::Surroundings;
use crate::progress::{Causes, Poller, TaskSlot};
use crate::table::Id;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Sockets,
    Handshake(Id),
    Connection(Id),
}

/// What has news for the control plane, oldest first.
pub struct Inbox {
    subjects: Mutex<Vec<Subject>>,
    pub slot: Arc<TaskSlot>,
}

struct SubjectWaker(Arc<Inbox>, Subject);

impl Wake for SubjectWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut subjects = self.0.subjects.lock();
        if subjects.last() != Some(&self.1) {
            subjects.push(self.1);
        }
        self.0.slot.schedule(Causes::WOKEN);
    }
}

impl Inbox {
    pub fn new(slot: Arc<TaskSlot>) -> Arc<Self> {
        Arc::new(Self { subjects: Mutex::default(), slot })
    }

    pub fn waker(self: &Arc<Self>, subject: Subject) -> Waker {
        Arc::new(SubjectWaker(self.clone(), subject)).into()
    }

    pub fn take(&self, is_wanted: impl Fn(Subject) -> bool) -> Vec<Subject> {
        self.subjects.lock().extract_if(.., |subject| is_wanted(*subject)).collect()
    }
}

pub struct Context {
    /// When the control plane's lock was taken.
    pub now: Instant,
    pub options: Arc<ManagerOptions>,
    pub around: Arc<Surroundings>,
    pub inbox: Arc<Inbox>,
}

impl Context {
    /// The poller that runs the control plane.
    pub fn poller(&self) -> &Poller {
        &self.around.pollers.first
    }

    pub fn random<const N: usize>(&self) -> crate::Result<[u8; N]> {
        self.poller().platform.random()
    }
}
