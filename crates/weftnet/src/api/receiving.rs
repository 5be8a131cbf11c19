//! A connection's receiving.

use std::ops::ControlFlow;
use std::time::Duration;

use super::connection::Inner;
use super::unread::Unread;
use super::{Batch, Connection, Message};
use crate::engine::Engine;
use crate::error::incapable;
use crate::{Error, ErrorKind, Result};

/// How long a window that is full of other tags may go unread.
const DEADLOCK_TIME: Duration = Duration::from_secs(5);

/// How a wait for a message has ended.
pub(super) enum Received<T> {
    Found(T),
    /// It is in the caller's own target, with this length and tag.
    Placed(usize, u64),
    Ended,
}

impl<T> Received<T> {
    pub fn into_found(self) -> Option<T> {
        if let Self::Found(found) = self { Some(found) } else { None }
    }
}

impl Connection {
    /// The next message, or `None` once the peer has ended or either end has closed. Dropping the future loses nothing.
    #[inline]
    pub async fn recv(&self) -> Result<Option<Message>> {
        tokio::task::coop::consume_budget().await;
        let at_hand = self.0.read_unread(Unread::next_record);
        if at_hand.is_some() {
            return Ok(at_hand);
        }
        Box::pin(self.recv_in_order(Unread::next)).await
    }

    /// The next message and those that came with it, or `None` as [`recv`](Self::recv) does. Dropping the future loses
    /// nothing.
    pub async fn recv_many(&self) -> Result<Option<Batch>> {
        self.recv_in_order(Unread::next_batch).await
    }

    async fn recv_in_order<T>(&self, read: impl Fn(&mut Unread) -> Option<T>) -> Result<Option<T>> {
        let _order = self.0.receive_order.enter().await;
        self.0.receive(read).await
    }

    /// The oldest unread message with this tag, or `None` as [`recv`](Self::recv) does. Dropping the future loses nothing.
    ///
    /// Messages with other tags wait for their own readers, and beyond half a window's worth they take up the window. If
    /// that holds the peer up and none is read for 5 s, this fails with [`ErrorKind::WouldDeadlock`], and they stay unread.
    pub async fn recv_tagged(&self, tag: u64) -> Result<Option<Message>> {
        if tag != 0 {
            self.0.runtime.driver().lock()?.connection(self.0.id)?.check_tag(tag)?;
        }
        tokio::select! {
            biased;
            received = self.0.receive(|unread| unread.next_tagged(tag)) => received,
            deadlock = self.0.detect_deadlock(tag) => deadlock,
        }
    }
}

impl Inner {
    /// Waits until `read` finds something, or no more can come.
    pub async fn receive<T>(&self, read: impl Fn(&mut Unread) -> Option<T>) -> Result<Option<T>> {
        self.receive_or_place(read, None).await.map(Received::into_found)
    }

    /// The same, for a call that may have named a target for the message at `own_index`.
    pub async fn receive_or_place<T>(
        &self,
        read: impl Fn(&mut Unread) -> Option<T>,
        own_index: Option<u64>,
    ) -> Result<Received<T>> {
        if !self.description.receives {
            return Err(incapable("this end is send-only, or the peer is receive-only").at(&self.description.remote));
        }
        self.runtime.until(&self.signal, || self.try_receive(&read, own_index)).await
    }

    /// `None` if the caller must wait for a notice.
    pub fn try_receive<T>(
        &self,
        read: impl Fn(&mut Unread) -> Option<T>,
        own_index: Option<u64>,
    ) -> Result<Option<Received<T>>> {
        loop {
            let (found, deliveries_seen) = self.read_unread(|unread| (read(unread), unread.deliveries_taken));
            if let Some(found) = found {
                return Ok(Some(Received::Found(found)));
            }
            let step = self.runtime.with_engine(|engine| self.take_delivery(engine, deliveries_seen, own_index))?;
            if let ControlFlow::Break(outcome) = step {
                return outcome;
            }
        }
    }

    /// Gives back whatever window `read` frees.
    #[inline]
    pub fn read_unread<T>(&self, read: impl FnOnce(&mut Unread) -> T) -> T {
        let mut unread = self.unread.lock();
        let (result, freed) = (read(&mut unread), unread.take_freed_window(self.description.window));
        drop(unread);
        if freed > 0 {
            self.runtime.with_engine(|engine| engine.consume(self.id, freed)).ok();
        }
        result
    }

    /// Continues if there is more to read now. Otherwise it breaks with the outcome, or with `None` to wait.
    fn take_delivery<T>(
        &self,
        engine: &mut Engine,
        deliveries_seen: u64,
        own_index: Option<u64>,
    ) -> ControlFlow<Result<Option<Received<T>>>> {
        let mut unread = self.unread.lock();
        if unread.deliveries_taken != deliveries_seen {
            return ControlFlow::Continue(());
        }
        let Some(delivery) = engine.take_delivery(self.id) else {
            let status = engine.status(self.id);
            return ControlFlow::Break(match (status.peer_ended, status.closed) {
                (true, _) => Ok(Some(Received::Ended)),
                (false, true) => Err(self.closed_error(engine)),
                (false, false) => Ok(None),
            });
        };
        let (placed, freed) = (unread.keep(delivery, own_index), unread.take_freed_window(self.description.window));
        drop(unread);
        engine.consume(self.id, freed);
        placed.map_or(ControlFlow::Continue(()), |(len, tag)| ControlFlow::Break(Ok(Some(Received::Placed(len, tag)))))
    }

    /// Fails once the peer has waited for window too long, while nothing was read.
    async fn detect_deadlock<T>(&self, tag: u64) -> Result<T> {
        // How far reading has got, if the peer waits for it.
        let stuck_at = || -> Result<Option<(u64, u64)>> {
            let is_peer_blocked = self.runtime.driver().lock()?.status(self.id).peer_blocked;
            let unread = self.unread.lock();
            Ok(is_peer_blocked.then_some((unread.messages_read, unread.deliveries_taken)))
        };
        loop {
            let notified = self.signal.notified();
            let before = stuck_at()?;
            if before.is_none() {
                notified.await;
                continue;
            }
            self.runtime.sleep(DEADLOCK_TIME).await;
            if stuck_at()? == before && self.unread.lock().has_skipped() {
                let cause = format!(
                    "no message with tag {tag} can come: others leave no room in the window, and nothing reads them; read them, or \
                     raise `receive_window_bytes`"
                );
                return Err(Error::new(ErrorKind::WouldDeadlock, cause).at(&self.description.remote));
            }
        }
    }
}
