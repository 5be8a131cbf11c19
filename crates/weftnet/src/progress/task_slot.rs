//! A task's place with its poller. `slot_move_model.rs` checks a move between pollers with loom.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use super::run_list::RunList;
use super::slot_state::SlotState;
use super::{Causes, Poller, Task};

/// As a [`Waker`], it only schedules its task. That suits a link's events, as they turn up in a poll.
pub struct TaskSlot {
    pub(super) state: SlotState,
    pub(super) task: Weak<dyn Task>,
    home: Mutex<Weak<RunList>>,
    /// The number of that list, to compare with no lock.
    pub(super) home_number: AtomicU64,
    /// Orders timers that are due at one instant, so that a simulation repeats itself.
    number: u64,
}

impl TaskSlot {
    pub fn new(task: Weak<dyn Task>, poller: &Poller) -> Arc<Self> {
        static SLOTS: AtomicU64 = AtomicU64::new(0);
        let (home, home_number) = (Arc::downgrade(&poller.list).into(), poller.list.number.into());
        Arc::new(Self { state: SlotState::default(), task, home, home_number, number: SLOTS.fetch_add(1, Relaxed) })
    }

    /// Has the next poll run the task. The caller sees to it that a poll comes.
    #[inline]
    pub fn schedule(self: &Arc<Self>, cause: Causes) {
        if self.state.schedule(cause) {
            self.enlist();
        }
    }

    /// For a thread that will not poll.
    pub fn schedule_and_wake(self: &Arc<Self>) {
        self.schedule(Causes::WOKEN);
        self.home().iter().for_each(|home| home.wake_poller());
    }

    /// A waker that calls [`Self::schedule_and_wake`].
    pub fn waker_for_any_thread(self: &Arc<Self>) -> Waker {
        Arc::new(FromAnyThread(self.clone())).into()
    }

    /// Has another poller run the task from now on. The caller sees to it that a poll comes there.
    pub fn move_to(self: &Arc<Self>, poller: &Poller) {
        let old_home = {
            let mut home = self.home.lock();
            self.home_number.store(poller.list.number, Relaxed);
            std::mem::replace(&mut *home, Arc::downgrade(&poller.list)).upgrade()
        };
        // If the old poller is running the task now, that poller passes the slot on afterwards.
        let was_waiting = old_home.is_some_and(|old_home| old_home.remove(self));
        if self.state.schedule(Causes::WOKEN) || was_waiting {
            self.enlist();
        }
    }

    fn home(&self) -> Option<Arc<RunList>> {
        self.home.lock().upgrade()
    }

    /// For the one thread that holds a slot which is listed and on no list. The lock keeps the slot from moving meanwhile.
    pub(super) fn enlist(self: &Arc<Self>) {
        let home = self.home.lock();
        home.upgrade().iter().for_each(|home| home.push(self.clone()));
    }
}

impl Wake for TaskSlot {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    #[inline]
    fn wake_by_ref(self: &Arc<Self>) {
        self.schedule(Causes::WOKEN);
    }
}

struct FromAnyThread(Arc<TaskSlot>);

impl Wake for FromAnyThread {
    fn wake(self: Arc<Self>) {
        self.0.schedule_and_wake();
    }
}

impl PartialEq for TaskSlot {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for TaskSlot {}

impl PartialOrd for TaskSlot {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for TaskSlot {
    fn cmp(&self, other: &Self) -> Ordering {
        self.number.cmp(&other.number)
    }
}

impl Hash for TaskSlot {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.number.hash(hasher);
    }
}
