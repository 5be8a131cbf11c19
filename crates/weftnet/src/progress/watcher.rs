//! Has the caller's tokio runtime sleep on a poller's descriptor, so that traffic wakes the thread that wants it.
//!
//! tokio cannot be asked whether a runtime has I/O, and panics if a runtime without it is given a descriptor. So this is done
//! only for a program that has set [`runtime_has_io`](crate::ManagerOptions::runtime_has_io).
//!
//! The first wait on a runtime spawns a task there. While a wait from anywhere else is parked, or that task does not get
//! to run, the background thread does the sleeping.

use std::os::fd::OwnedFd;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::Poller;
use crate::Result;
use crate::platform::Readiness;

#[derive(Default)]
pub struct Watcher {
    task: Mutex<Task>,
    is_enabled: bool,
    /// The task has run since the background thread last had to stand in.
    is_responsive: AtomicBool,
    /// Asks the task to show that it runs.
    probe: Notify,
    waits_elsewhere: AtomicUsize,
}

#[derive(Default)]
struct Task {
    running: Option<(runtime::Id, AbortHandle)>,
    descriptor: Option<Arc<OwnedFd>>,
    /// False without the option, after a runtime has failed to watch the descriptor, and once the manager has stopped.
    may_start: bool,
}

impl Watcher {
    pub fn new(descriptor: Option<Arc<OwnedFd>>, runtime_has_io: bool) -> Self {
        let task = Task { running: None, descriptor, may_start: runtime_has_io }.into();
        Self { task, is_enabled: runtime_has_io, ..Self::default() }
    }

    /// For a host that has an event loop of its own. From now on that loop must call [`Poller::poll_when_woken`] when the descriptor is
    /// readable, unless it is busy.
    pub fn watch_by_host<E>(&self, start: impl FnOnce(&OwnedFd) -> Result<(), E>) -> Result<(), E> {
        let Some(descriptor) = self.task.lock().descriptor.clone() else { return Ok(()) };
        start(&descriptor).inspect(|()| self.is_responsive.store(true, SeqCst))
    }

    #[cfg(test)]
    pub fn set_watching(&self, is_watching: bool) {
        self.is_responsive.store(is_watching, SeqCst);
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

    /// For a task that is about to wait. It keeps the result until it has stopped.
    pub fn enter(self: &Arc<Self>, poller: &Arc<Poller>) -> impl Send {
        if !self.is_enabled {
            return None;
        }
        let is_here = match Handle::try_current() {
            Ok(runtime) => self.run_on(&runtime, poller),
            Err(_) => false,
        };
        let count = (!is_here).then_some(&self.waits_elsewhere);
        count.map(|count| {
            count.fetch_add(1, SeqCst);
            scopeguard::guard(count, |count| _ = count.fetch_sub(1, SeqCst))
        })
    }

    /// Starts the task, unless it runs already. Returns whether it is on this runtime.
    fn run_on(self: &Arc<Self>, runtime: &Handle, poller: &Arc<Poller>) -> bool {
        let mut task = self.task.lock();
        if let Some((id, _)) = task.running.as_ref().filter(|(_, running)| !running.is_finished()) {
            return *id == runtime.id();
        }
        if !task.may_start {
            return false;
        }
        let Some(readiness) = task.descriptor.as_ref().and_then(register) else {
            task.may_start = false;
            return false;
        };
        let spawned = runtime.spawn(self.clone().watch(poller.clone(), readiness));
        task.running = Some((runtime.id(), spawned.abort_handle()));
        true
    }

    async fn watch(self: Arc<Self>, poller: Arc<Poller>, readiness: Readiness) -> Result<()> {
        scopeguard::defer!(self.is_responsive.store(false, SeqCst););
        loop {
            self.is_responsive.store(true, SeqCst);
            poller.poll_when_woken();
            let waits = poller.waits.begun();
            tokio::task::yield_now().await;
            // Mostly a task that was woken has answered and waits again, which has done all this.
            if poller.waits.begun() == waits {
                poller.poll_and_pause();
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
fn register(descriptor: &Arc<OwnedFd>) -> Option<Readiness> {
    catch_unwind(|| Readiness::of(descriptor)).ok()?.ok()
}
