//! The steps that all of a handle's receives are made of.

use std::time::Duration;

use super::handle::Handle;
use super::unread::Unread;
use crate::error::incapable;
use crate::{Error, ErrorKind, Result};

/// How long a window that is full of other tags may go unread.
const DEADLOCK_TIME: Duration = Duration::from_secs(5);

/// How a wait for a message has ended.
pub enum Received<T> {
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

/// Who is reading.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    AnyHandle,
    /// A call that has named a target for the message with this index.
    NamingTarget(u64),
    ReceiveHalf,
}

impl Handle {
    /// Waits until `read` finds something, or no more can come.
    #[inline]
    pub async fn receive<T>(&self, read: impl FnMut(&mut Unread) -> Option<T>) -> Result<Option<T>> {
        self.receive_as(Reader::AnyHandle, read).await.map(Received::into_found)
    }

    #[inline]
    pub fn receive_as<T>(
        &self,
        reader: Reader,
        mut read: impl FnMut(&mut Unread) -> Option<T>,
    ) -> impl Future<Output = Result<Received<T>>> {
        self.until(move || self.try_receive(reader, &mut read))
    }

    /// `None` if the caller must wait for a notice.
    #[inline]
    pub fn try_receive<T>(
        &self,
        reader: Reader,
        mut read: impl FnMut(&mut Unread) -> Option<T>,
    ) -> Result<Option<Received<T>>> {
        let description = &*self.shared.description;
        if !description.receives {
            return Err(self.at_peer(incapable("this end is send-only, or the peer is receive-only")));
        }
        let own_index = if let Reader::NamingTarget(index) = reader { Some(index) } else { None };
        let (outcome, _) = self.shared.read(|connection| {
            let mut unread = self.unread.lock();
            if unread.has_receive_half && reader != Reader::ReceiveHalf {
                return Err(self.split_error("ReceiveHalf"));
            }
            let outcome = loop {
                if let Some(found) = read(&mut unread) {
                    break Ok(Some(Received::Found(found)));
                }
                let Some(delivery) = connection.take_delivery() else {
                    break match connection.status() {
                        status if status.peer_ended => Ok(Some(Received::Ended)),
                        status if status.closed => Err(connection.closed_error()),
                        _ => Ok(None),
                    };
                };
                if let Some((len, tag)) = unread.keep(delivery, own_index) {
                    break Ok(Some(Received::Placed(len, tag)));
                }
            };
            connection.consume(unread.take_freed_window(description.window));
            outcome
        });
        outcome
    }

    /// Reads what has been taken from the connection already, and gives back whatever window that frees.
    #[inline]
    pub fn read_unread<T>(&self, read: impl FnOnce(&mut Unread) -> T) -> T {
        let mut unread = self.unread.lock();
        let (result, freed) = (read(&mut unread), unread.take_freed_window(self.shared.description.window));
        drop(unread);
        self.give_window_back(freed);
        result
    }

    #[inline]
    pub fn give_window_back(&self, freed: u64) {
        if freed > 0 {
            self.shared.read(|connection| connection.consume(freed));
        }
    }

    /// Fails once the peer has waited for window too long, while nothing was read.
    pub async fn detect_deadlock<T>(&self, tag: u64) -> Result<T> {
        // How far reading has got, if the peer waits for it.
        let stuck_at = || {
            let is_peer_blocked = self.shared.lock().status().peer_blocked;
            let unread = self.unread.lock();
            is_peer_blocked.then_some((unread.messages_read, unread.deliveries_taken))
        };
        loop {
            let before = self.shared.signal.until(stuck_at).await;
            self.runtime.sleep(DEADLOCK_TIME).await;
            if stuck_at() == Some(before) && self.unread.lock().has_skipped() {
                let cause = format!(
                    "no message with tag {tag} can come: others leave no room in the window, and nothing reads them; read them, or \
                     raise `receive_window_bytes`"
                );
                return Err(self.at_peer(Error::new(ErrorKind::WouldDeadlock, cause)));
            }
        }
    }
}
