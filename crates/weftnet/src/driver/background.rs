//! The background thread. It drives the engine when no other thread does, and runs the driver's tasks.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Notify;

use super::spin::SpinPolicy;
use super::{Driver, Host, copy_unlocked};
use crate::connection::PagePolicy;
use crate::engine::Engine;
use crate::memory::Block;
use crate::platform::{Reactor, Readiness};
use crate::transport::{self, PollScope};
use crate::{Error, ManagerOptions, Result};

const TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// Dropping it closes everything at once.
pub struct BackgroundThread {
    pub driver: Arc<Driver>,
    pub tasks: Handle,
    stop: Arc<Notify>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl BackgroundThread {
    pub fn start(options: ManagerOptions, host: Arc<dyn Host>) -> Result<Self> {
        let options = options.checked()?;
        let reactor = Arc::new(Reactor::with_host()?);
        let transport = transport::open(&reactor, options.registration_cache_bytes, &options.devices)?;
        let mut engine = Engine::new(options.clone(), transport, reactor.clone())?;
        if !host.is_single_threaded() {
            engine.defer_copies();
        }
        let driver = Arc::new(Driver {
            reactor,
            engine: Some(engine).into(),
            spin: SpinPolicy::new(options.spin).into(),
            host,
            mesh_dials: Default::default(),
            options,
        });
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::system("start the background thread", error))?;
        let tasks = runtime.handle().clone();
        // A plain drop would panic if this call fails inside the caller's own tokio runtime.
        let runtime = scopeguard::guard(runtime, Runtime::shutdown_background);
        let readiness = {
            let _inside = tasks.enter();
            Readiness::of(&driver.reactor)?
        };
        let stop = Arc::new(Notify::new());
        let work = run(driver.clone(), readiness, stop.clone());
        let thread = thread::Builder::new().name("weftnet".into()).spawn(move || runtime.block_on(work));
        Ok(Self { driver, tasks, stop, thread: Some(thread.map_err(Error::no_thread)?).into() })
    }

    /// Closes everything, and returns when the thread can call its host no more.
    pub fn stop(&self) {
        self.stop.notify_one();
        let thread = self.thread.lock().take();
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
            thread.join().ok();
        }
        let engine = self.driver.engine.lock().take();
        drop(engine);
    }
}

impl Drop for BackgroundThread {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn run(driver: Arc<Driver>, readiness: Readiness, stop: Arc<Notify>) {
    tokio::select! {
        biased;
        () = stop.notified() => {}
        Err(error) = poll_when_woken(&driver, readiness) => tracing::debug!(%error, "the background thread stopped"),
        _ = trim_idle(&driver) => {}
    }
}

async fn poll_when_woken(driver: &Driver, readiness: Readiness) -> Result<()> {
    loop {
        readiness.wait().await?;
        let was_called = driver.reactor.clear();
        // Traffic may have woken it just before another thread began to poll.
        if !was_called && driver.lock()?.is_leased() {
            continue;
        }
        loop {
            let may_sleep = poll(driver)?;
            if may_sleep {
                break;
            }
            tokio::task::yield_now().await;
        }
    }
}

/// Returns whether the thread may sleep.
fn poll(driver: &Driver) -> Result<bool> {
    let mut engine = driver.lock()?;
    engine.end_lease();
    let has_found = engine.poll(page_policy(driver), PollScope::All);
    let has_copied = engine.has_copies();
    engine = copy_unlocked(engine, || driver.lock())?;
    // The host is woken first, as it waits for nothing that follows.
    if engine.has_notices() {
        drop(engine);
        driver.host.wake(driver);
        engine = driver.lock()?;
    }
    // A host that took the lease during the copy may have found no receive posted, and stopped watching.
    if engine.is_leased() && !has_copied {
        return Ok(true);
    }
    if has_found && engine.is_transferring() && !engine.is_leased() {
        return Ok(false);
    }
    Ok(engine.prepare_to_sleep())
}

async fn trim_idle(driver: &Driver) -> Result<()> {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        Block::trim();
        let idle = driver.lock()?.survey_idle();
        for id in idle {
            driver.with_engine_then_wake(|engine| engine.trim(id, page_policy(driver)))?;
            tokio::task::yield_now().await;
        }
    }
}

fn page_policy(driver: &Driver) -> PagePolicy {
    if driver.host.is_single_threaded() { PagePolicy::SendOnly } else { PagePolicy::Release }
}
