//! Has the caller's tokio runtime sleep on the transport, so that traffic wakes the thread that wants it.
//!
//! tokio cannot be asked whether a runtime has I/O, and panics if a runtime without it is given a descriptor. So this is done
//! only for a program that has set [`runtime_has_io`](crate::ManagerOptions::runtime_has_io).
//!
//! The first wait on a runtime spawns a task there. While a wait from anywhere else is parked, or that task does not get
//! to run, the background thread does the sleeping.

use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use crate::Result;
use crate::driver::Driver;
use crate::platform::Readiness;

#[derive(Default)]
pub struct Watcher {
    task: Mutex<Task>,
    /// The task has run since the background thread last had to stand in.
    is_responsive: AtomicBool,
    /// Asks the task to show that it runs.
    probe: Notify,
    waits_elsewhere: AtomicUsize,
    /// Counts the waits that have begun to poll.
    pub waits: AtomicU64,
}

#[derive(Default)]
struct Task {
    running: Option<(runtime::Id, AbortHandle)>,
    /// False without the option, after a runtime has failed to watch the descriptor, and once the manager has stopped.
    may_start: bool,
}

impl Watcher {
    pub fn new(runtime_has_io: bool) -> Self {
        Self { task: Task { running: None, may_start: runtime_has_io }.into(), ..Self::default() }
    }

    pub fn is_watching(&self) -> bool {
        self.is_responsive.load(SeqCst) && self.waits_elsewhere.load(SeqCst) == 0
    }

    /// The background thread has found something first.
    pub fn handle_stand_in(&self) {
        self.is_responsive.store(false, SeqCst);
        if self.waits_elsewhere.load(SeqCst) == 0 {
            self.probe.notify_one();
        }
    }

    /// For a task that is about to wait. It keeps the result until it has stopped. `dispatch` passes notices on.
    pub fn enter(self: &Arc<Self>, driver: &Arc<Driver>, dispatch: impl Fn(&Driver) + Send + 'static) -> impl Send {
        let is_here = match Handle::try_current() {
            Ok(runtime) => self.run_on(&runtime, driver, dispatch),
            Err(_) => false,
        };
        let count = (!is_here).then_some(&self.waits_elsewhere);
        count.map(|count| {
            count.fetch_add(1, SeqCst);
            scopeguard::guard(count, |count| _ = count.fetch_sub(1, SeqCst))
        })
    }

    /// Starts the task, unless it runs already. Returns whether it is on this runtime.
    fn run_on(
        self: &Arc<Self>,
        runtime: &Handle,
        driver: &Arc<Driver>,
        dispatch: impl Fn(&Driver) + Send + 'static,
    ) -> bool {
        let mut task = self.task.lock();
        if let Some((id, _)) = task.running.as_ref().filter(|(_, running)| !running.is_finished()) {
            return *id == runtime.id();
        }
        if !task.may_start {
            return false;
        }
        let Some(readiness) = register(driver) else {
            task.may_start = false;
            return false;
        };
        let spawned = runtime.spawn(self.clone().watch(driver.clone(), readiness, dispatch));
        task.running = Some((runtime.id(), spawned.abort_handle()));
        true
    }

    async fn watch(
        self: Arc<Self>,
        driver: Arc<Driver>,
        readiness: Readiness,
        dispatch: impl Fn(&Driver),
    ) -> Result<()> {
        scopeguard::defer!(self.is_responsive.store(false, SeqCst););
        loop {
            self.is_responsive.store(true, SeqCst);
            driver.poll_when_woken()?;
            let waits = self.waits.load(SeqCst);
            dispatch(&driver);
            tokio::task::yield_now().await;
            // Mostly a task that was woken has answered and waits again, which has done all this.
            if self.waits.load(SeqCst) == waits {
                driver.poll_and_pause()?;
                dispatch(&driver);
            }
            readiness.clear_unless_readable();
            tokio::select! {
                biased;
                readable = readiness.readable() => readable?,
                () = self.probe.notified() => {}
            }
        }
    }

    pub fn stop(&self) {
        let Task { running, .. } = std::mem::take(&mut *self.task.lock());
        if let Some((_, running)) = running {
            running.abort();
        }
    }
}

/// Registers the host's descriptor with the current runtime. tokio panics if that has no I/O after all, and the background
/// thread then does the sleeping.
fn register(driver: &Driver) -> Option<Readiness> {
    let descriptor = driver.host_descriptor()?;
    catch_unwind(|| Readiness::of(descriptor)).ok()?.ok()
}
