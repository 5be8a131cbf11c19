//! The task behind a pattern's end, and how it is told to close.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;

use crate::Result;
use crate::control::timeout_while_running;
use crate::error::incapable;

/// How long calls under way get, unless the caller of a close says otherwise.
pub const CLOSE_TIME: Duration = Duration::from_secs(10);

/// Something that happens once, and that any number of tasks can wait for.
#[derive(Clone, Default)]
pub struct Signal(Arc<SetOnce<()>>);

impl Signal {
    pub fn raise(&self) {
        self.0.set(()).ok();
    }

    pub fn is_raised(&self) -> bool {
        self.0.initialized()
    }

    pub async fn wait(&self) {
        self.0.wait().await;
    }
}

pub fn current_runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| incapable("calls and topics run as tasks, so they need a tokio runtime"))
}

/// Dropping it starts a close, which goes on while the runtime does.
pub struct Background {
    runtime: Handle,
    task: AbortHandle,
    closing: Signal,
    done: Signal,
    /// How long a close may take once this has been dropped.
    time_after_drop: Duration,
    /// Called when a close has run out of time, before the task is aborted.
    pub on_give_up: Arc<dyn Fn() + Send + Sync>,
}

impl Background {
    /// `run` gets the signal to close.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(
        runtime: Handle,
        time_after_drop: Duration,
        run: impl FnOnce(Signal) -> F,
    ) -> Self {
        let (closing, done) = (Signal::default(), Signal::default());
        let (running, report) = (run(closing.clone()), scopeguard::guard(done.clone(), |done| done.raise()));
        let task = runtime.spawn(async move {
            let _report = report;
            running.await;
        });
        Self { runtime, task: task.abort_handle(), closing, done, time_after_drop, on_give_up: Arc::new(|| {}) }
    }

    /// If the task takes longer than `limit`, it is aborted, which destroys its connections. The close begins at once.
    pub fn close(&self, limit: Duration) -> impl Future<Output = ()> + use<> {
        let (task, done, on_give_up) = (self.task.clone(), self.done.clone(), self.on_give_up.clone());
        self.closing.raise();
        async move {
            let outcome = timeout_while_running(limit, done.wait()).await;
            if outcome.is_none() {
                on_give_up();
                task.abort();
                done.wait().await;
            }
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.runtime.spawn(self.close(self.time_after_drop));
    }
}
