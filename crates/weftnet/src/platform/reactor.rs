//! One descriptor that stands for every queue, a timer, and wake-ups from other threads.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use tokio::net::unix::pipe;

use crate::{Error, Result};

const QUEUE: u64 = 0;
const TIMER: u64 = 1;
const WAKE_UP: u64 = 2;

fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(1 << 30) as _, tv_nsec: duration.subsec_nanos() as _ }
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

/// Queues are watched one shot at a time. While a thread polls them itself they stay unwatched, so that their traffic
/// wakes no other.
pub struct Reactor {
    set: OwnedFd,
    timer: OwnedFd,
    wake_up: EventFd,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let wake_up = EventFd::new()?;
        let open = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
            epoll::add(&set, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
            epoll::add(&set, &wake_up, EventData::new_u64(WAKE_UP), EventFlags::IN)?;
            io::Result::Ok((set, timer))
        };
        let (set, timer) = open().map_err(|error| Error::system("open an epoll set", error))?;
        Ok(Self { set, timer, wake_up })
    }

    pub fn add(&self, queue: impl AsFd) -> Result<()> {
        let added = epoll::add(&self.set, queue, EventData::new_u64(QUEUE), EventFlags::ONESHOT);
        added.map_err(|error| Error::system("watch a queue", error))
    }

    pub fn watch(&self, queue: impl AsFd, watched: bool) {
        let interest = if watched { EventFlags::IN } else { EventFlags::empty() };
        epoll::modify(&self.set, queue, EventData::new_u64(QUEUE), interest | EventFlags::ONESHOT).ok();
    }

    /// Makes the descriptor readable.
    pub fn wake(&self) {
        self.wake_up.signal();
    }

    /// Replaces the timer. `None` stops it.
    pub fn set_timer(&self, after: Option<Duration>) {
        let it_value = timespec(after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1))));
        let it_interval = timespec(Duration::ZERO);
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval, it_value }).ok();
    }

    /// Makes the descriptor unreadable until something new happens. Returns whether a wake-up or the timer had fired.
    pub fn clear(&self) -> bool {
        let mut has_fired = false;
        let mut room = [const { MaybeUninit::<epoll::Event>::uninit() }; 32];
        let Ok((events, _)) = epoll::wait(&self.set, &mut room, Some(&timespec(Duration::ZERO))) else { return true };
        for event in events {
            let source = match { event.data }.u64() {
                TIMER => &self.timer,
                WAKE_UP => &self.wake_up.0,
                _ => continue,
            };
            has_fired |= io::read(source, &mut [0u8; 8]).is_ok();
        }
        has_fired
    }
}

/// Waits for a reactor on a tokio runtime.
pub struct Readiness(pipe::Receiver);

impl Readiness {
    pub fn of(reactor: &Reactor) -> Result<Self> {
        // This is tokio's safe way to watch any descriptor. Nothing is ever read from it.
        reactor.set.try_clone().and_then(pipe::Receiver::from_owned_fd_unchecked).map(Self).map_err(Self::failed)
    }

    pub async fn wait(&self) -> Result<()> {
        self.0.readable().await.map_err(Self::failed)?;
        self.0.try_io(|| Err::<(), _>(std::io::ErrorKind::WouldBlock.into())).ok();
        Ok(())
    }

    fn failed(error: std::io::Error) -> Error {
        Error::system("wait on the manager's descriptor", error)
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
