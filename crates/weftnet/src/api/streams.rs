//! A connection as calls and topics use it. They send on streams, which never waits, and one task of theirs follows the connection.

use std::time::Instant;

use super::unread::Unread;
use super::{Batch, Connection};
use crate::Result;
use crate::connection::{ConnectionId, Packed};
use crate::engine::Engine;

impl Connection {
    /// Returns whether the message has been packed into the open page. With `sends_now`, the page is sent even if it is corked.
    #[inline]
    pub(crate) fn try_pack(&self, data: &[u8], tag: u64, sends_now: bool) -> bool {
        let packed = self.0.writer.as_ref().map_or(Packed::No, |writer| writer.pack(data, tag, || true, Instant::now));
        if packed == Packed::Uncorked || (packed == Packed::Corked && sends_now) {
            self.send_with(|engine, id| engine.send_packed(id)).ok();
        }
        packed != Packed::No
    }

    /// Makes a call that sends. The following task then polls, which takes the answer and sends the tail of a burst.
    pub(crate) fn send_with<T>(&self, send: impl FnOnce(&mut Engine, ConnectionId) -> T) -> Result<T> {
        let result = self.with_engine(send);
        self.wake_follower();
        result
    }

    pub(crate) fn with_engine<T>(&self, change: impl FnOnce(&mut Engine, ConnectionId) -> T) -> Result<T> {
        self.0.runtime.with_engine(|engine| change(engine, self.0.id))
    }

    /// Tries `attempt` after each notice, and after each [`Self::wake_follower`].
    pub(crate) async fn follow<T>(&self, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.0.runtime.until(&self.0.signal, attempt).await
    }

    pub(crate) fn wake_follower(&self) {
        self.0.signal.notify_waiters();
    }

    /// What [`recv_many`](Self::recv_many) would give, or `None` if that would wait.
    pub(crate) fn try_recv_many(&self) -> Result<Option<Option<Batch>>> {
        Ok(self.0.try_receive(Unread::next_batch, None)?.map(|received| received.into_found()))
    }
}
