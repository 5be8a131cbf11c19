//! What the handles of one connection share, and how the connection closes when the last handle is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::watch;

use super::call_order::{CallOrder, FirstInOrder};
use super::deadline::Deadline;
use super::pace::Pace;
use super::runtime::Runtime;
use super::unread::Unread;
use crate::connection::{Connection, ConnectionId, SharedConnection, Status};
use crate::platform::BriefLock;
use crate::{Error, ErrorKind, Result};

pub struct Handle {
    pub shared: Arc<SharedConnection>,
    pub runtime: Arc<Runtime>,
    /// Nothing is packed past the sends that are in it.
    pub send_order: CallOrder,
    pub send_pace: Pace,
    /// A `SendHalf` exists, so no other handle may send.
    pub has_send_half: AtomicBool,
    /// How many transfers have yet to send their notices, which `end` waits for.
    pub unsent_notices: watch::Sender<usize>,
    pub lending_order: CallOrder,
    /// How many send buffers are lent. While any is, a send must not wait for a buffer: the lent buffer's own send may be waiting behind it.
    pub lent_buffers: AtomicUsize,
    pub receive_order: CallOrder,
    pub receive_pace: Pace,
    /// Taken after the connection's lock, where both are held.
    pub unread: BriefLock<Unread>,
    _release: ReleaseIfStopped,
}

/// A task on the background thread has the control plane forget a connection that was dropped. This does so once that thread has stopped.
struct ReleaseIfStopped(Arc<Runtime>, ConnectionId);

impl Drop for ReleaseIfStopped {
    fn drop(&mut self) {
        if self.0.background.has_stopped() {
            release(&self.0, self.1, Ok(()));
        }
    }
}

fn release(runtime: &Runtime, id: ConnectionId, outcome: Result<()>) {
    runtime.control().with(|control| control.release(id)).ok();
    runtime.registry.remove_connection(id, outcome);
}

impl Handle {
    pub fn new(runtime: &Arc<Runtime>, shared: Arc<SharedConnection>) -> Self {
        Self {
            _release: ReleaseIfStopped(runtime.clone(), shared.id),
            shared,
            runtime: runtime.clone(),
            send_order: CallOrder::default(),
            send_pace: Pace::default(),
            has_send_half: false.into(),
            unsent_notices: watch::Sender::default(),
            lending_order: CallOrder::default(),
            lent_buffers: 0.into(),
            receive_order: CallOrder::default(),
            unread: BriefLock::default(),
            receive_pace: Pace::default(),
        }
    }

    pub fn at_peer(&self, error: Error) -> Error {
        error.at(&self.shared.description.remote)
    }

    /// The error of a call that belongs to a half. `half` is that half's type.
    pub fn split_error(&self, half: &str) -> Error {
        self.at_peer(Error::new(
            ErrorKind::InvalidInput,
            format!("the connection has been split: use its `{half}`, or drop that"),
        ))
    }

    /// Tries `attempt` after each notice, and polls meanwhile.
    #[inline]
    pub fn until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> impl Future<Output = Result<T>> {
        self.shared.until(&self.shared.signal, move || attempt().transpose())
    }

    /// Waits until `is_reached` holds, or fails with the reason that it never will.
    pub async fn reach(&self, is_reached: impl Fn(Status) -> bool) -> Result<()> {
        self.until(|| {
            let connection = self.shared.lock();
            let status = connection.status();
            if status.closed && !is_reached(status) {
                Err(connection.closed_error())
            } else {
                Ok(is_reached(status).then_some(()))
            }
        })
        .await
    }

    /// `enter` waits for the earlier sends. Notices are sent in that order too, so this gives its place up while any is unsent.
    pub async fn end<'a, Entered: Future<Output = FirstInOrder<'a>>>(&self, enter: impl Fn() -> Entered) -> Result<()> {
        let mut order = enter().await;
        while *self.unsent_notices.borrow() > 0 {
            drop(order);
            self.unsent_notices.subscribe().wait_for(|count| *count == 0).await.ok();
            order = enter().await;
        }
        self.shared.update(Connection::end);
        drop(order);
        self.reach(|status| status.end_acknowledged).await
    }
}

/// Waits until the connection has closed. An error unless that was graceful.
pub async fn until_closed(shared: &SharedConnection) -> Result<()> {
    let outcome = || {
        let mut connection = shared.lock();
        connection
            .is_closed()
            .then(|| connection.failure().or_else(|| connection.check_lost_send()).map_or(Ok(()), Err))
    };
    shared.signal.until(outcome).await
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (runtime, shared) = (self.runtime.clone(), self.shared.clone());
        let deadline = runtime.destroy_at(Deadline::UntilStalled, &shared, "close");
        self.runtime.background.tasks.spawn(async move {
            shared.update(|connection| {
                connection.stop_reading();
                connection.end();
            });
            release(&runtime, shared.id, until_closed(&shared).await);
            drop(deadline);
        });
    }
}
