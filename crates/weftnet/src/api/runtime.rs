//! What a manager and all that it has opened share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::SetOnce;

use super::deadline::Deadline;
use super::registry::Registry;
use crate::connection::SharedConnection;
use crate::control::SharedControl;
use crate::engine::BackgroundThread;
use crate::error::closed;
use crate::{ManagerOptions, Result};

pub struct Runtime {
    pub background: BackgroundThread,
    pub registry: Registry,
    /// Set when the manager begins to close.
    pub closing: SetOnce<()>,
    /// Set before the manager's close looks for connections for the last time.
    pub takes_no_connections: AtomicBool,
}

impl Runtime {
    pub fn start(options: ManagerOptions) -> Result<Arc<Self>> {
        let (registry, closing, takes_no_connections) = Default::default();
        Ok(Arc::new(Self {
            background: BackgroundThread::start(options, None)?,
            registry,
            closing,
            takes_no_connections,
        }))
    }

    pub fn control(&self) -> &Arc<SharedControl> {
        &self.background.engine.control
    }

    /// Runs a future on the background thread, and cancels it if this one is dropped or the manager closes. What it makes
    /// must clean up after itself.
    pub async fn open_in_background<T: Send + 'static>(
        &self,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let opened = tokio::select! {
            biased;
            _ = self.closing.wait() => None,
            opened = self.run_in_background(future) => opened,
        };
        opened.unwrap_or_else(|| Err(closed("the manager is closed")))
    }

    /// Sleeps on the background thread's clock, as the caller's executor may have none.
    pub async fn sleep(&self, time: Duration) {
        self.run_in_background(async move { tokio::time::sleep(time).await }).await;
    }

    /// Dropping this future cancels that one. `None` if the background thread has stopped.
    async fn run_in_background<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let task = self.background.tasks.spawn(future);
        let _cancel = scopeguard::guard(task.abort_handle(), |task| task.abort());
        task.await.ok()
    }

    /// Dropping the result calls it off.
    pub fn destroy_at(
        &self,
        deadline: Deadline,
        connection: &Arc<SharedConnection>,
        verb: &'static str,
    ) -> impl Send + use<> {
        let connection = connection.clone();
        let task = self.background.tasks.spawn(async move {
            connection.destroy(deadline.passed(&connection, verb).await);
            // This thread will not poll, and the connection may have links that have yet to close.
            connection.waker().wake();
        });
        scopeguard::guard(task, |task| task.abort())
    }

    /// Runs the closes side by side, and gives the first failure. They go on if the future is dropped.
    pub async fn close_all(
        &self,
        closes: impl IntoIterator<Item = impl Future<Output = Result<()>> + Send + 'static>,
    ) -> Result<()> {
        let tasks: Vec<_> = closes.into_iter().map(|close| self.background.tasks.spawn(close)).collect();
        let mut outcome = Ok(());
        for task in tasks {
            outcome = outcome.and(task.await.unwrap_or(Ok(())));
        }
        outcome
    }
}
