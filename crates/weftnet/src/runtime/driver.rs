//! The engine behind its lock, and the background thread that drives it when no other does.
//!
//! The engine is either *watched*, with the background thread asleep on its queues, or *attended* by a thread that
//! polls it. While it is attended the background thread sleeps on a watchdog, and takes over if the polling stops.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::runtime::{Builder, Handle};
use tokio::sync::Notify;

use super::spin::Spin;
use crate::ManagerOptions;
use crate::connection::Poller;
use crate::engine::Engine;
use crate::error::closed;
use crate::memory::Block;
use crate::platform::{Reactor, Readiness};
use crate::table::Id;
use crate::transport::{self, PollScope};
use crate::{Error, Result};

const TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// What the engine works for: Node's event loop, or Rust's tasks.
pub trait Host: Send + Sync + 'static {
    /// Whether it writes lanes without the lock.
    fn writes_lanes(&self) -> bool;
    /// The engine has notices. This is called on the background thread, with no lock held.
    fn wake(&self, driver: &Driver);
}

/// How a spell of polling ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spun {
    /// There are notices to take.
    Notices,
    /// There are notices to take, and the background thread still watches: traffic is too sparse to poll for.
    Sparse,
    /// Its time is up, but it is worth calling again soon.
    Busy,
    /// The background thread has taken over.
    Resting,
}

pub struct Driver {
    /// `None` once it has stopped.
    engine: Mutex<Option<Engine>>,
    reactor: Arc<Reactor>,
    spin: Mutex<Spin>,
    host: Arc<dyn Host>,
    stop: Notify,
    pub options: ManagerOptions,
}

impl Driver {
    /// For calls that do no I/O.
    #[inline]
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Engine>> {
        MutexGuard::try_map(self.engine.lock(), Option::as_mut).map_err(|_| closed("the manager is closed"))
    }

    /// For a thread that will call [`Self::spin`] soon. If it does not, the watchdog makes up for it.
    #[inline]
    pub fn attend(&self) -> Result<MappedMutexGuard<'_, Engine>> {
        let mut engine = self.lock()?;
        engine.start_busy_polling();
        Ok(engine)
    }

    /// For the background thread's own tasks.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let result = change(&mut *self.lock()?);
        self.reactor.wake();
        result
    }

    /// Polls for at most `slice`, and less if there are notices or polling does not pay. `is_fresh` says that the
    /// caller has done something since its last call.
    pub fn spin(&self, slice: Duration, is_fresh: bool) -> Result<Spun> {
        let start = Instant::now();
        let mut spin = self.spin.lock();
        if is_fresh {
            spin.restart();
        } else if self.lock().map(|engine| !engine.is_busy_polled() && engine.has_notices())? && spin.skips() {
            return Ok(Spun::Sparse);
        }
        loop {
            let mut engine = self.attend()?;
            let found = engine.poll(Poller::Writer, PollScope::Data);
            let now = engine.now();
            if engine.has_notices() {
                spin.goes_on(true, false, now);
                return Ok(Spun::Notices);
            }
            if !spin.goes_on(found, engine.is_transferring(), now) {
                return Ok(if self.rest(&mut engine, Poller::Writer) { Spun::Resting } else { Spun::Notices });
            }
            drop(engine);
            if now - start >= slice {
                return Ok(Spun::Busy);
            }
            if spin.should_yield(now) {
                let before = Instant::now();
                if spin.should_move() {
                    thread::sleep(Duration::from_micros(1))
                } else {
                    thread::yield_now()
                }
                spin.yielded(before.elapsed());
            }
        }
    }

    /// Sends what a lane holds, and returns whether the caller must [`spin`](Self::spin) soon. One that `has_slept` since
    /// its last send need not, if polling has not been paying.
    pub fn kick(&self, connection: Id, has_slept: bool) -> Result<bool> {
        let mut spin = has_slept.then(|| self.spin.lock());
        let mut engine = self.lock()?;
        if engine.is_busy_polled() || !spin.as_mut().is_some_and(|spin| spin.skips()) {
            engine.start_busy_polling();
            engine.send_packed(connection);
            return Ok(true);
        }
        engine.send_packed(connection);
        engine.poll(Poller::Writer, PollScope::Data);
        Ok(!self.rest(&mut engine, Poller::Writer))
    }

    /// Hands the engine to the background thread. Returns false if notices have turned up meanwhile.
    pub fn rest(&self, engine: &mut Engine, poller: Poller) -> bool {
        engine.stop_busy_polling();
        let mut is_asleep = engine.prepare_to_sleep();
        if !is_asleep {
            engine.poll(poller, PollScope::All);
            is_asleep = engine.prepare_to_sleep();
        }
        if !is_asleep {
            self.reactor.wake();
        }
        !engine.has_notices()
    }

    /// Returns whether it may sleep.
    fn poll_in_background(&self) -> Result<bool> {
        let mut engine = self.lock()?;
        engine.stop_busy_polling();
        let found = engine.poll(self.background_poller(), PollScope::All);
        // The host is woken first, as it waits for nothing that follows.
        if engine.has_notices() {
            drop(engine);
            self.host.wake(self);
            engine = self.lock()?;
        }
        if engine.is_busy_polled() {
            return Ok(true);
        }
        Ok(!(found && engine.is_transferring()) && engine.prepare_to_sleep())
    }

    async fn watch(&self, readiness: Readiness) -> Result<()> {
        loop {
            readiness.wait().await?;
            // A queue may have woken it just before another thread began to attend.
            if !self.reactor.clear() && self.lock()?.is_busy_polled() {
                continue;
            }
            while !self.poll_in_background()? {
                tokio::task::yield_now().await;
            }
        }
    }

    async fn trim_idle(&self) -> Result<()> {
        loop {
            tokio::time::sleep(TRIM_INTERVAL).await;
            Block::trim();
            let idle = self.lock()?.survey_idle();
            for id in idle {
                self.change(|engine| {
                    engine.trim(id, self.background_poller());
                    Ok(())
                })?;
                tokio::task::yield_now().await;
            }
        }
    }

    fn background_poller(&self) -> Poller {
        if self.host.writes_lanes() { Poller::Background } else { Poller::Writer }
    }

    async fn run(&self, readiness: Readiness) {
        tokio::select! {
            biased;
            () = self.stop.notified() => {}
            outcome = self.watch(readiness) => outcome.unwrap_or_else(|error| tracing::debug!(%error, "the background thread stopped")),
            _ = self.trim_idle() => {}
        }
    }
}

/// Owns the background thread. Dropping it closes everything at once.
pub struct Runtime {
    pub driver: Arc<Driver>,
    pub tasks: Handle,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Runtime {
    pub fn start(options: ManagerOptions, host: Arc<dyn Host>) -> Result<Self> {
        let options = options.checked()?;
        let reactor = Arc::new(Reactor::new()?);
        let transport = transport::open(&reactor, options.registration_cache_bytes);
        let engine = Engine::new(options.clone(), transport, reactor.clone())?;
        let driver = Arc::new(Driver {
            reactor,
            engine: Some(engine).into(),
            spin: Spin::new(options.spin).into(),
            host,
            stop: Notify::new(),
            options,
        });
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::system("start the background thread", error))?;
        let tasks = runtime.handle().clone();
        // A plain drop would panic if this call fails inside the caller's own tokio runtime.
        let runtime = scopeguard::guard(runtime, tokio::runtime::Runtime::shutdown_background);
        let readiness = {
            let _inside = tasks.enter();
            Readiness::of(&driver.reactor)?
        };
        let background = driver.clone();
        let run = move || runtime.block_on(background.run(readiness));
        let thread = thread::Builder::new().name("weftnet".into()).spawn(run).map_err(Error::no_thread)?;
        Ok(Self { driver, tasks, thread: Some(thread).into() })
    }

    /// Closes everything, and returns when no thread of this runtime can call its host any more.
    pub fn stop(&self) {
        self.driver.stop.notify_one();
        let thread = self.thread.lock().take();
        thread.filter(|thread| thread.thread().id() != thread::current().id()).map(JoinHandle::join);
        let engine = self.driver.engine.lock().take();
        drop(engine);
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stop();
    }
}
