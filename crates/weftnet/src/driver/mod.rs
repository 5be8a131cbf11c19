//! Decides which thread drives the engine, and runs what needs a task: listening and dialling. Node and the Rust API
//! share all of it.
//!
//! While traffic lasts, the [`Host`] has a lease on the engine: it spins, or its own event loop sleeps on the transport.
//! The background thread stands in when the lease runs out, and wakes the host when there are notices.
#![forbid(unsafe_code)]

mod background;
mod blocking;
mod connect_options;
mod dialling;
mod listening;
mod mesh;
mod pauses;
mod redialling;
mod retry;
mod spin;
mod tasks;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub use background::BackgroundThread;
pub use connect_options::{ConnectOptions, DIAL_TIMEOUT};
pub use listening::Listening;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
pub use pauses::timeout_while_running;
pub use retry::Backoff;
use spin::{SpinPolicy, Wait};

use crate::connection::{ConnectionId, PagePolicy};
use crate::engine::Engine;
use crate::error::closed;
use crate::platform::Reactor;
use crate::transport::PollScope;
use crate::{ManagerOptions, Result};

/// What the engine works for: Node's event loop, or Rust's tasks.
pub trait Host: Send + Sync + 'static {
    /// Whether only one thread uses the engine. It writes open pages with no lock at all, so no other may replace one.
    /// Otherwise the threads are kept from waiting for each other's copies.
    fn is_single_threaded(&self) -> bool;
    /// Whether it will call [`Driver::poll_when_woken`] when [`Driver::host_descriptor`] is readable, unless it is busy.
    fn is_watching(&self) -> bool;
    /// The engine has notices. This is called on the background thread, with no lock held.
    fn wake(&self, driver: &Driver);
}

/// How a call of [`Driver::busy_poll`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollOutcome {
    /// There are notices to take. Call again afterwards.
    Notices,
    /// There are notices to take, which the background thread found. It goes on, as traffic is too sparse to poll for.
    BackgroundNotices,
    /// Its time is up. Call again soon.
    OutOfTime,
    /// The caller may sleep. It is woken when there is more.
    Paused,
}

pub struct Driver {
    /// `None` once it has stopped.
    engine: Mutex<Option<Engine>>,
    /// How many threads wait for the engine's lock.
    waiting_threads: AtomicUsize,
    reactor: Arc<Reactor>,
    spin: Mutex<SpinPolicy>,
    host: Arc<dyn Host>,
    mesh_dials: mesh::SharedDials,
    options: ManagerOptions,
}

impl Driver {
    /// For calls that do no I/O.
    #[inline]
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Engine>> {
        let engine = self.engine.try_lock().unwrap_or_else(|| self.wait_for_lock());
        MutexGuard::try_map(engine, Option::as_mut).map_err(|_| closed("the manager is closed"))
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, Option<Engine>> {
        self.waiting_threads.fetch_add(1, Relaxed);
        scopeguard::defer!(self.waiting_threads.fetch_sub(1, Relaxed););
        self.engine.lock()
    }

    /// For the background thread, between two polls. A thread that waits for the lock yields its core several times before it
    /// queues. On this thread's core it would lose a time slice each time, and find the lock taken again.
    fn give_way(&self) {
        if self.waiting_threads.load(Relaxed) > 0 {
            std::thread::sleep(Duration::from_micros(20));
        }
    }

    /// For a thread that will call [`Self::busy_poll`] soon. If it does not, the watchdog makes up for it.
    #[inline]
    pub fn lock_for_polling(&self) -> Result<MappedMutexGuard<'_, Engine>> {
        let mut engine = self.lock()?;
        engine.take_lease();
        Ok(engine)
    }

    /// For the background thread's own tasks. That thread polls afterwards.
    pub fn with_engine_then_wake<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let result = change(&mut *self.lock()?);
        self.reactor.wake();
        Ok(result)
    }

    /// It is readable when there is traffic that no thread spins for.
    pub fn host_descriptor(&self) -> Option<Arc<OwnedFd>> {
        self.reactor.host_descriptor()
    }

    /// For a host whose descriptor is readable. It must then take the notices, and poll again.
    pub fn poll_when_woken(&self) -> Result<()> {
        let mut engine = self.lock_for_polling()?;
        engine.poll_when_woken();
        Ok(())
    }

    /// Polls for at most `slice`, and less if there are notices or polling does not pay. `has_acted` says that the
    /// caller has sent or read since its last call.
    pub fn busy_poll(&self, slice: Duration, has_acted: bool) -> Result<PollOutcome> {
        let end = Instant::now() + slice;
        let mut spin = self.spin.lock();
        if has_acted {
            spin.restart();
        } else if spin.is_backing_off() && self.has_background_notices()? {
            spin.skip();
            return Ok(PollOutcome::BackgroundNotices);
        }
        loop {
            let mut engine = self.lock_for_polling()?;
            let has_found = engine.poll(PagePolicy::Release, PollScope::Data);
            let now = engine.now();
            if engine.has_notices() {
                spin.handle_traffic();
                return Ok(PollOutcome::Notices);
            }
            let wait = if has_found {
                spin.handle_traffic();
                Wait::Poll
            } else {
                spin.handle_empty_poll(engine.is_transferring(), now)
            };
            if wait == Wait::Sleep {
                self.pause(&mut engine, PagePolicy::Release);
                return Ok(if engine.has_notices() { PollOutcome::Notices } else { PollOutcome::Paused });
            }
            if !has_found {
                engine.start_spinning();
            }
            let must_yield = wait == Wait::YieldToLocalPeer && engine.is_peer_local();
            drop(engine);
            if must_yield {
                MutexGuard::unlocked(&mut spin, std::thread::yield_now);
                spin.handle_yield(now.elapsed());
            }
            if now >= end {
                return Ok(PollOutcome::OutOfTime);
            }
        }
    }

    /// During a transfer the host takes the lease at once. Each call that it made without one would wait for a long poll.
    fn has_background_notices(&self) -> Result<bool> {
        let mut engine = self.lock()?;
        if engine.is_transferring() {
            engine.take_lease();
        }
        Ok(!engine.is_leased() && engine.has_notices())
    }

    /// Sends what an open page holds. Returns whether the caller must [`busy_poll`](Self::busy_poll) soon. One that
    /// `has_slept` since its last send need not, if polling has not been paying.
    pub fn send_packed(&self, connection: ConnectionId, has_slept: bool) -> Result<bool> {
        let spin = has_slept.then(|| self.spin.lock());
        let mut engine = self.lock()?;
        let Some(mut spin) = spin.filter(|spin| spin.is_backing_off()) else {
            engine.take_lease();
            engine.send_packed(connection);
            return Ok(true);
        };
        spin.skip();
        engine.send_packed(connection);
        engine.poll(PagePolicy::Release, PollScope::Data);
        self.pause(&mut engine, PagePolicy::Release);
        Ok(engine.has_notices())
    }

    /// For a host that has been woken, and has no reason to spin.
    pub fn poll_and_pause(&self) -> Result<()> {
        let mut engine = self.lock()?;
        engine.poll(PagePolicy::Release, PollScope::Data);
        self.pause(&mut engine, PagePolicy::Release);
        Ok(())
    }

    /// Ends the host's polling, and sees that traffic wakes a thread. Notices that turn up meanwhile are still the
    /// caller's to take.
    pub fn pause(&self, engine: &mut Engine, page_policy: PagePolicy) {
        let mid_burst_since = (page_policy == PagePolicy::KeepFilling).then(Instant::now);
        if page_policy == PagePolicy::Release {
            engine.end_round();
        }
        engine.pause(self.host.is_watching());
        let mut may_sleep = engine.prepare_to_sleep();
        if !may_sleep {
            engine.poll(page_policy, PollScope::All);
            may_sleep = engine.prepare_to_sleep();
        }
        if !may_sleep {
            self.reactor.wake();
        }
        if let Some(start) = mid_burst_since {
            engine.extend_burst(start);
        }
    }
}
