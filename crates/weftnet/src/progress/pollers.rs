//! Gives threads that use their connections side by side a poller each.
//!
//! Every connection begins on the first poller. A poller's *owner* is a thread that keeps using it. When another thread has made
//! many calls in a row on a connection of that poller, the connection moves to a poller of that thread's own. So a program with one
//! busy thread has one poller, and a connection that several threads use in turn stays where it is.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Poller;
use crate::Result;
use crate::thread_number::thread_number;

/// Each poller takes seven descriptors.
const MOST_POLLERS: usize = 16;
const CALLS_IN_A_ROW: u32 = 32;
/// A thread that has not made so many calls in this long owns its poller no more.
const OWNED_FOR: Duration = Duration::from_millis(100);

/// The threads that use one poller. Other threads read this, so it has a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Users {
    last_caller: AtomicU64,
    owner: Mutex<Option<(u64, Instant)>>,
}

impl Users {
    #[inline]
    pub fn note_caller(&self) {
        let thread = thread_number();
        if self.last_caller.load(Relaxed) != thread {
            self.last_caller.store(thread, Relaxed);
        }
    }

    fn is_owned_by(&self, thread: u64) -> bool {
        self.owner.lock().is_some_and(|(owner, _)| owner == thread)
    }

    /// Returns whether the thread owns the poller now.
    fn claim(&self, thread: u64, now: Instant) -> bool {
        let mut owner = self.owner.lock();
        let is_free = owner.is_none_or(|(owner, since)| owner == thread || now > since + OWNED_FOR);
        if is_free {
            *owner = Some((thread, now));
        }
        is_free
    }
}

/// Which thread has been calling on one connection.
#[derive(Default)]
pub struct Affinity {
    thread: u64,
    calls: u32,
}

impl Affinity {
    /// Returns whether it is time to ask [`Pollers::choose`].
    #[inline]
    pub fn note_call(&mut self) -> bool {
        let thread = thread_number();
        self.calls = if self.thread == thread { self.calls % CALLS_IN_A_ROW + 1 } else { 1 };
        self.thread = thread;
        self.calls == CALLS_IN_A_ROW
    }

    /// A read counts as a call, but cannot move the connection. Returns whether a call that can is to follow.
    #[inline]
    pub fn note_read(&mut self) -> bool {
        let is_due = self.note_call();
        self.calls -= u32::from(is_due);
        is_due
    }
}

type OpenPoller = dyn Fn() -> Result<Arc<Poller>> + Send + Sync;

pub struct Pollers {
    /// It polls the shared queues, and runs the control plane.
    pub first: Arc<Poller>,
    further: Vec<OnceLock<Arc<Poller>>>,
    /// `None` if there are to be no more.
    open: Mutex<Option<Box<OpenPoller>>>,
}

impl Pollers {
    /// Without `open`, there is only ever the first. More pollers than cores would gain nothing.
    pub fn new(first: Arc<Poller>, open: Option<Box<OpenPoller>>) -> Arc<Self> {
        let cores = || std::thread::available_parallelism().map_or(2, usize::from).clamp(2, MOST_POLLERS);
        let further = (1..if open.is_some() { cores() } else { 1 }).map(|_| OnceLock::new()).collect();
        Arc::new(Self { first, further, open: open.into() })
    }

    /// Whether connections can move between pollers.
    pub fn may_be_several(&self) -> bool {
        !self.further.is_empty()
    }

    /// Number 0 is the first.
    #[inline]
    pub fn get(&self, number: usize) -> &Arc<Poller> {
        self.further.get(number.wrapping_sub(1)).and_then(OnceLock::get).unwrap_or(&self.first)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Poller>> {
        [&self.first].into_iter().chain(self.further.iter().map_while(OnceLock::get))
    }

    /// The number of the poller for a connection that this thread keeps using, and that is on poller `home` now.
    pub fn choose(&self, home: usize, may_move: bool, now: Instant) -> usize {
        let thread = thread_number();
        let is_settled = !may_move || self.get(home).users.is_owned_by(thread);
        let own = if is_settled { None } else { self.iter().position(|poller| poller.users.is_owned_by(thread)) };
        let preferred = own.unwrap_or(home);
        if self.get(preferred).users.claim(thread, now) || !may_move {
            return preferred;
        }
        let free = self.iter().position(|poller| poller.users.claim(thread, now));
        free.or_else(|| self.open_another(thread, now)).unwrap_or(home)
    }

    /// A thread can do without a poller of its own, so a failure is only logged.
    fn open_another(&self, thread: u64, now: Instant) -> Option<usize> {
        let open = self.open.lock();
        let index = self.further.iter().position(|slot| slot.get().is_none())?;
        let poller = open.as_ref()?().inspect_err(|error| tracing::debug!(%error, "threads share a poller")).ok()?;
        poller.users.claim(thread, now);
        self.further[index].set(poller).ok()?;
        Some(index + 1)
    }

    pub fn open_no_more(&self) {
        self.open.lock().take();
    }

    /// Gives back the pollers' own descriptors.
    pub fn close(&self) {
        for poller in self.iter() {
            poller.watcher.stop();
            poller.doorbells.close();
        }
    }

    /// For a thread that is about to wait on poller `home`. Its calls on another poller's connections have promised a poll there,
    /// which would otherwise be left to the watchdog.
    #[inline]
    pub fn pause_others(&self, home: usize) {
        if self.further.first().is_some_and(|second| second.get().is_some()) {
            let thread = thread_number();
            let others = self.iter().enumerate().filter(|(number, _)| *number != home);
            for (_, poller) in others.filter(|(_, poller)| poller.users.last_caller.load(Relaxed) == thread) {
                poller.users.last_caller.store(0, Relaxed);
                if !poller.waits.is_any_polling() {
                    poller.poll_and_pause();
                }
            }
        }
    }
}
