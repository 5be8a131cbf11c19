//! A connection's closing.

use super::Connection;
use super::connection::Inner;
use super::runtime::Subject;
use crate::Result;
use crate::connection::{ConnectionId, StallSubject, StallWatch};
use crate::driver::Driver;
use crate::engine::Engine;
use crate::error::closed;

impl Connection {
    /// Sends nothing more, and flushes. The peer may go on sending; when both have ended, the connection closes.
    pub async fn end(&self) -> Result<()> {
        let order = self.0.send_order.enter().await;
        self.0.update(|connection, _| connection.end())?;
        drop(order);
        self.0.reach(|status| status.end_acknowledged).await
    }

    /// Delivers everything sent, then closes both ways. What has arrived can still be read. If nothing moves for
    /// 10 s, it destroys the connection and fails.
    pub async fn close(&self) -> Result<()> {
        let _deadline = self.0.destroy_if_stalled("close");
        self.0.update(|connection, _| connection.stop_reading())?;
        self.end().await.ok();
        self.closed().await
    }

    /// Closes at once. The peer sees a reset.
    pub fn destroy(&self) {
        self.0.runtime.with_engine(|engine| engine.destroy(self.0.id, closed("the connection was destroyed"))).ok();
    }

    /// For a close that has yet to be called, as its owner is still sending. Dropping the result calls it off.
    pub(crate) fn destroy_if_stalled(&self) -> impl Send + use<> {
        self.0.destroy_if_stalled("close")
    }

    /// Waits until it has closed. An error unless that was graceful; then
    /// [`messages_acknowledged`](crate::ConnectionStats::messages_acknowledged) says where to resume.
    pub async fn closed(&self) -> Result<()> {
        let attempt = |engine: &mut Engine| {
            let Ok(connection) = engine.connection_mut(self.0.id) else { return Some(None) };
            connection.is_closed().then(|| connection.failure().or_else(|| connection.check_lost_send()))
        };
        self.0.runtime.until_without_polling(&self.0.signal, attempt).await?.map_or(Ok(()), Err)
    }
}

impl Inner {
    /// Destroys the connection once it has made no progress for a while. Dropping the result calls that off.
    pub fn destroy_if_stalled(&self, verb: &'static str) -> impl Send + use<> {
        let (driver, id) = (self.runtime.driver().clone(), self.id);
        let task = self.runtime.background.tasks.spawn(async move { watch_for_stall(&driver, id, verb).await });
        scopeguard::guard(task, |task| task.abort())
    }
}

async fn watch_for_stall(driver: &Driver, id: ConnectionId, verb: &str) -> Result<()> {
    let mut watch = StallWatch::new(StallSubject::Call(verb.into()), driver.lock()?.progress(id));
    loop {
        tokio::time::sleep(StallWatch::CHECK_INTERVAL).await;
        let checked = watch.check(driver.lock()?.progress(id));
        if let Err(error) = checked {
            return driver.with_engine_then_wake(|engine| engine.destroy(id, error));
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let (runtime, signal, id) = (self.runtime.clone(), self.signal.clone(), self.id);
        let deadline = self.destroy_if_stalled("close");
        self.runtime.background.tasks.spawn(async move {
            let close = |engine: &mut Engine| {
                engine
                    .update(id, |connection, _| {
                        connection.stop_reading();
                        connection.end();
                    })
                    .ok();
                engine.status(id).closed.then(|| engine.release(id))
            };
            runtime.until_without_polling(&signal, close).await.ok();
            runtime.unsubscribe(Subject::Connection(id));
            drop(deadline);
        });
    }
}
