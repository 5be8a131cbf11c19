//! A connection's closing.

use std::time::{Duration, Instant};

use super::Connection;
use super::call_order::FirstInOrder;
use super::connection::Inner;
use super::runtime::{Runtime, Subject};
use crate::connection::{ConnectionId, Progress, StallSubject, StallWatch};
use crate::driver::Driver;
use crate::engine::Engine;
use crate::error::closed;
use crate::{Error, ErrorKind, Result};

/// How long a call may wait for the peer before it destroys the connection.
#[derive(Clone, Copy)]
pub(super) enum Deadline {
    UntilStalled,
    Total { since: Instant, limit: Duration },
}

impl Deadline {
    pub fn total(limit: Duration) -> Self {
        Self::Total { since: Instant::now(), limit }
    }
}

impl Connection {
    /// Sends nothing more, and flushes. The peer may go on sending; when both have ended, the connection closes.
    ///
    /// It first waits for the transfers that are to [`notify`](crate::TransferOptions::notify), so their futures must go on being
    /// polled, or be dropped.
    ///
    /// If the future is dropped, the connection has ended unless an earlier send, or a transfer's notice, was still waiting.
    pub async fn end(&self) -> Result<()> {
        self.0.end(|| self.0.send_order.enter()).await
    }

    /// Delivers everything sent, then closes both ways. What has arrived can still be read. If nothing moves for
    /// 10 s, it destroys the connection and fails.
    ///
    /// If the future is dropped, nothing is lost, and the close goes on as far as [`end`](Self::end) would, with no
    /// deadline. Call it again to finish it.
    pub async fn close(&self) -> Result<()> {
        self.close_by(Deadline::UntilStalled).await
    }

    /// The same, but it destroys the connection after this long in all, whether or not anything moves. Dropping the future
    /// calls that off.
    pub async fn close_within(&self, limit: Duration) -> Result<()> {
        self.close_by(Deadline::total(limit)).await
    }

    pub(super) async fn close_by(&self, deadline: Deadline) -> Result<()> {
        let _deadline = self.0.runtime.destroy_at(deadline, self.0.id, "close");
        self.0.update(|connection, _| connection.stop_reading())?;
        // A permit that is never used would keep `end` waiting even after the deadline.
        tokio::select! {
            biased;
            _ = self.end() => self.closed().await,
            outcome = self.closed() => outcome,
        }
    }

    /// Closes at once. The peer sees a reset.
    pub fn destroy(&self) {
        self.fail(closed("the connection was destroyed"));
    }

    /// Closes at once, for a reason that its other calls then fail with. What has arrived can still be read.
    pub(crate) fn fail(&self, error: Error) {
        self.0.runtime.with_engine(|engine| engine.destroy(self.0.id, error)).ok();
    }

    pub(crate) fn measure_progress(&self) -> Progress {
        self.0.runtime.driver().lock().map(|mut engine| engine.progress(self.0.id)).unwrap_or_default()
    }

    /// Waits until it has closed. An error unless that was graceful; then
    /// [`messages_acknowledged`](crate::ConnectionStats::messages_acknowledged) says where to resume. Dropping the future
    /// changes nothing.
    pub async fn closed(&self) -> Result<()> {
        self.0.runtime.until_without_polling(&self.0.signal, |engine| outcome_of(engine, self.0.id)).await?
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.runtime.is_open(self.0.id)
    }
}

/// `None` while it is open.
fn outcome_of(engine: &mut Engine, id: ConnectionId) -> Option<Result<()>> {
    let Ok(connection) = engine.connection_mut(id) else { return Some(Ok(())) };
    connection.is_closed().then(|| connection.failure().or_else(|| connection.check_lost_send()).map_or(Ok(()), Err))
}

impl Runtime {
    pub(super) fn is_open(&self, id: ConnectionId) -> bool {
        self.driver().lock().is_ok_and(|engine| !engine.status(id).closed)
    }

    /// Dropping the result calls it off.
    pub(super) fn destroy_at(&self, deadline: Deadline, id: ConnectionId, verb: &'static str) -> impl Send + use<> {
        let driver = self.driver().clone();
        let task = self.background.tasks.spawn(async move {
            let error = match deadline {
                Deadline::UntilStalled => wait_for_stall(&driver, id, verb).await?,
                Deadline::Total { since, limit } => {
                    tokio::time::sleep(limit.saturating_sub(since.elapsed())).await;
                    Error::new(ErrorKind::TimedOut, format!("could not {verb} within {} ms", limit.as_millis()))
                }
            };
            driver.with_engine_then_wake(|engine| engine.destroy(id, error))
        });
        scopeguard::guard(task, |task| task.abort())
    }

    /// Runs the closes side by side, and gives the first failure. They go on if the future is dropped.
    pub(super) async fn close_all(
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

async fn wait_for_stall(driver: &Driver, id: ConnectionId, verb: &str) -> Result<Error> {
    let mut watch = StallWatch::new(StallSubject::Call(verb.into()), driver.lock()?.progress(id));
    loop {
        tokio::time::sleep(StallWatch::CHECK_INTERVAL).await;
        let checked = watch.check(driver.lock()?.progress(id));
        if let Err(error) = checked {
            return Ok(error);
        }
    }
}

impl Inner {
    /// `enter` waits for the earlier sends. Notices are sent in that order too, so this gives its place up while any is unsent.
    pub async fn end<'a, Entered: Future<Output = FirstInOrder<'a>>>(&self, enter: impl Fn() -> Entered) -> Result<()> {
        let mut order = enter().await;
        while *self.unsent_notices.borrow() > 0 {
            drop(order);
            self.unsent_notices.subscribe().wait_for(|count| *count == 0).await.ok();
            order = enter().await;
        }
        self.update(|connection, _| connection.end())?;
        drop(order);
        self.reach(|status| status.end_acknowledged).await
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let (runtime, signal, id) = (self.runtime.clone(), self.signal.clone(), self.id);
        let deadline = runtime.destroy_at(Deadline::UntilStalled, id, "close");
        self.runtime.background.tasks.spawn(async move {
            let close = |engine: &mut Engine| {
                engine
                    .update(id, |connection, _| {
                        connection.stop_reading();
                        connection.end();
                    })
                    .ok();
                let outcome = outcome_of(engine, id)?;
                engine.release(id);
                Some(outcome)
            };
            let outcome = runtime.until_without_polling(&signal, close).await;
            runtime.unsubscribe(Subject::Connection(id));
            runtime.registry.remove_connection(id, outcome.flatten());
            drop(deadline);
        });
    }
}
