//! Has the caller's tokio runtime sleep on the transport, so that traffic wakes the thread that wants it.
//!
//! The first wait on a runtime spawns a task there. While a wait from anywhere else is parked, or that task does not get
//! to run, the background thread does the sleeping.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;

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
    /// A runtime could not watch the descriptor, so no other is tried.
    has_failed: bool,
}

impl Watcher {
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
        if task.has_failed {
            return false;
        }
        let Some(readiness) = register(driver) else {
            task.has_failed = true;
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
        let running = self.task.lock().running.take();
        if let Some((_, running)) = running {
            running.abort();
        }
    }
}

/// Registers the host's descriptor with the current runtime, if that has I/O. tokio cannot be asked, and panics if it has
/// none. So where panics abort, this is not tried.
fn register(driver: &Driver) -> Option<Readiness> {
    if cfg!(not(panic = "unwind")) || thread::panicking() {
        return None;
    }
    let descriptor = driver.host_descriptor()?;
    catch_quietly(|| Readiness::of(descriptor))?.ok()
}

/// Catches a panic, and keeps it from the program's hook, which might end the process. Other threads' panics reach that.
fn catch_quietly<T>(action: impl FnOnce() -> T) -> Option<T> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let (theirs, quiet_thread) = (Arc::new(panic::take_hook()), thread::current().id());
    let for_others = theirs.clone();
    let ours = Box::new(move |panic: &panic::PanicHookInfo<'_>| {
        if thread::current().id() != quiet_thread {
            for_others(panic);
        }
    });
    let address = std::ptr::from_ref(&*ours);
    panic::set_hook(ours);
    let outcome = panic::catch_unwind(AssertUnwindSafe(action));
    // Another thread may have set a hook meanwhile, which stays.
    let newer = Some(panic::take_hook()).filter(|hook| !std::ptr::addr_eq(&**hook, address));
    if let Some(hook) = newer.or_else(|| Arc::into_inner(theirs)) {
        panic::set_hook(hook);
    }
    outcome.ok()
}
