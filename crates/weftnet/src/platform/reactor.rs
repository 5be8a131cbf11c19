//! The descriptors that threads sleep on. Each stands for every queue, and the background thread's also for a timer and
//! for wake-ups from other threads.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use tokio::net::unix::pipe;

use crate::error::closed;
use crate::{Error, Result};

const QUEUE: u64 = 0;
const TIMER: u64 = 1;
const WAKE_UP: u64 = 2;
/// epoll always reports errors, and this way only once.
const UNWATCHED: EventFlags = EventFlags::ONESHOT;

fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(1 << 30) as _, tv_nsec: duration.subsec_nanos() as _ }
}

pub(super) fn open_epoll_set() -> Result<OwnedFd> {
    epoll::create(epoll::CreateFlags::CLOEXEC).map_err(no_epoll_set)
}

fn no_epoll_set(error: io::Errno) -> Error {
    Error::system("open an epoll set", error)
}

/// Whether any of the descriptors is readable within the time.
pub fn is_readable<const N: usize>(descriptors: [BorrowedFd<'_>; N], within: Option<Duration>) -> bool {
    let mut watched = descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
    poll(&mut watched, within.map(timespec).as_ref()).is_ok_and(|ready| ready > 0)
}

/// Wakes a sleeping thread.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        let opened = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        opened.map(Self).map_err(|error| Error::system("open an eventfd", error))
    }

    pub fn signal(&self) {
        io::write(&self.0, &1u64.to_ne_bytes()).ok();
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A thread that traffic can wake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleeper {
    /// It sleeps on the reactor itself, and is woken once for each [`Reactor::watch`].
    Background,
    /// The user's thread. Its event loop sleeps on [`Reactor::host_descriptor`], which is readable while any queue is.
    Host,
}

/// Whom some queues wake.
#[derive(Default)]
pub struct Watchers {
    background: bool,
    host: bool,
}

impl Watchers {
    /// Returns whether that takes a call of [`Reactor::watch`] for each queue.
    #[inline]
    pub fn set(&mut self, sleeper: Sleeper, is_watched: bool) -> bool {
        let watcher = if sleeper == Sleeper::Background { &mut self.background } else { &mut self.host };
        let was_watched = std::mem::replace(watcher, is_watched);
        // The background thread's watch ends by itself when it fires.
        is_watched != was_watched || (is_watched && sleeper == Sleeper::Background)
    }
}

struct Descriptors {
    set: Arc<OwnedFd>,
    /// It holds the queues a second time. Nesting the two sets would slow each wake-up, and Linux allows few levels.
    host_set: Option<Arc<OwnedFd>>,
    timer: OwnedFd,
    wake_up: EventFd,
}

impl Descriptors {
    fn open(host_set: Option<OwnedFd>) -> Result<Self> {
        let wake_up = EventFd::new()?;
        let open = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
            epoll::add(&set, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
            epoll::add(&set, &wake_up, EventData::new_u64(WAKE_UP), EventFlags::IN)?;
            io::Result::Ok((set, timer))
        };
        let (set, timer) = open().map_err(no_epoll_set)?;
        Ok(Self { set: set.into(), host_set: host_set.map(Arc::new), timer, wake_up })
    }

    fn sets(&self) -> impl Iterator<Item = &Arc<OwnedFd>> {
        self.host_set.iter().chain([&self.set])
    }
}

/// Wakers and handles can keep a reactor for long after its manager has closed, so it has a [`close`](Self::close) of its own.
pub struct Reactor(RwLock<Option<Descriptors>>);

impl Reactor {
    pub fn new() -> Result<Self> {
        Ok(Self(Some(Descriptors::open(None)?).into()))
    }

    /// One that a host can sleep on too.
    pub fn with_host() -> Result<Self> {
        Ok(Self(Some(Descriptors::open(Some(open_epoll_set()?))?).into()))
    }

    /// Gives its descriptors back. Every later call does nothing, or fails.
    pub fn close(&self) {
        *self.0.write() = None;
    }

    fn descriptors(&self) -> Option<MappedRwLockReadGuard<'_, Descriptors>> {
        RwLockReadGuard::try_map(self.0.read(), Option::as_ref).ok()
    }

    /// What the background thread sleeps on.
    pub fn descriptor(&self) -> Result<Arc<OwnedFd>> {
        Ok(self.descriptors().ok_or_else(manager_closed)?.set.clone())
    }

    pub fn host_descriptor(&self) -> Option<Arc<OwnedFd>> {
        self.descriptors()?.host_set.clone()
    }

    /// It wakes nobody until it is watched.
    pub fn add(&self, queue: impl AsFd) -> Result<()> {
        for set in self.descriptors().ok_or_else(manager_closed)?.sets() {
            let added = epoll::add(set, &queue, EventData::new_u64(QUEUE), UNWATCHED);
            added.map_err(|error| Error::system("watch a queue", error))?;
        }
        Ok(())
    }

    /// Closing it is not enough while a child process has it too.
    pub fn remove(&self, queue: impl AsFd) {
        let Some(descriptors) = self.descriptors() else { return };
        for set in descriptors.sets() {
            epoll::delete(set, &queue).ok();
        }
    }

    pub fn watch(&self, sleeper: Sleeper, queue: impl AsFd, is_watched: bool) {
        let Some(descriptors) = self.descriptors() else { return };
        let (set, interest) = match (sleeper, &descriptors.host_set) {
            (Sleeper::Background, _) => (&descriptors.set, EventFlags::IN | EventFlags::ONESHOT),
            (Sleeper::Host, Some(set)) => (set, EventFlags::IN),
            (Sleeper::Host, None) => return,
        };
        let interest = if is_watched { interest } else { UNWATCHED };
        epoll::modify(set, queue, EventData::new_u64(QUEUE), interest).ok();
    }

    /// Makes the descriptor readable.
    pub fn wake(&self) {
        if let Some(descriptors) = self.descriptors() {
            descriptors.wake_up.signal();
        }
    }

    /// Replaces the timer. `None` stops it.
    pub fn set_timer(&self, after: Option<Duration>) {
        let Some(descriptors) = self.descriptors() else { return };
        let it_value = timespec(after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1))));
        let it_interval = timespec(Duration::ZERO);
        timerfd_settime(&descriptors.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval, it_value }).ok();
    }

    /// Makes the descriptor unreadable until something new happens. Returns whether a wake-up or the timer had fired.
    pub fn clear(&self) -> bool {
        let Some(descriptors) = self.descriptors() else { return false };
        let Descriptors { set, timer, wake_up, .. } = &*descriptors;
        let mut has_fired = false;
        let mut room = [const { MaybeUninit::<epoll::Event>::uninit() }; 32];
        let Ok((events, _)) = epoll::wait(set, &mut room, Some(&timespec(Duration::ZERO))) else { return true };
        for event in events {
            let source = match { event.data }.u64() {
                TIMER => timer,
                WAKE_UP => &wake_up.0,
                _ => continue,
            };
            has_fired |= io::read(source, &mut [0u8; 8]).is_ok();
        }
        has_fired
    }
}

fn manager_closed() -> Error {
    closed("the manager is closed")
}

/// Waits for one of a reactor's descriptors on a tokio runtime.
pub struct Readiness(pipe::Receiver);

impl Readiness {
    pub fn of(descriptor: impl AsFd) -> Result<Self> {
        // This is tokio's safe way to watch any descriptor. Nothing is ever read from it.
        let copy = descriptor.as_fd().try_clone_to_owned();
        copy.and_then(pipe::Receiver::from_owned_fd_unchecked).map(Self).map_err(Self::failed)
    }

    /// Waits until something new has happened since the last call.
    pub async fn wait(&self) -> Result<()> {
        self.readable().await?;
        self.clear_unless(|| false);
        Ok(())
    }

    /// Returns at once, until [`Self::clear_unless_readable`] has found nothing left.
    pub async fn readable(&self) -> Result<()> {
        self.0.readable().await.map_err(Self::failed)
    }

    pub fn clear_unless_readable(&self) {
        self.clear_unless(|| is_readable([self.0.as_fd()], Some(Duration::ZERO)));
    }

    fn clear_unless(&self, is_ready: impl FnOnce() -> bool) {
        self.0.try_io(|| if is_ready() { Ok(()) } else { Err(std::io::ErrorKind::WouldBlock.into()) }).ok();
    }

    fn failed(error: std::io::Error) -> Error {
        Error::system("wait on the manager's descriptor", error)
    }
}
