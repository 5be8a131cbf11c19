//! The two owned halves of a connection.

use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Release};

use tokio::task::coop;

use super::handle_receiving::Reader;
use super::pace::Pace;
use super::unread::Unread;
use super::{Connection, Message};
use crate::Result;
use crate::memory::Target;

/// How a [`SendHalf`] writes the open page.
enum Writing {
    /// Another half has the sending.
    Refused,
    /// Other handles may still be finishing their sends.
    NotYet,
    /// Under the page's lock, as its pool is shared.
    Locked,
    /// With no lock, into this page.
    Sole(Option<Target>),
}

/// The sending of a connection, from [`Connection::split`]. Dropping it gives the sending back to the connection's other handles,
/// and does not [`end`](Connection::end) the connection.
pub struct SendHalf {
    writing: Writing,
    pace: Pace,
    connection: Connection,
}

impl SendHalf {
    pub(super) fn new(connection: Connection) -> Self {
        let is_taken = connection.0.has_send_half.swap(true, AcqRel);
        Self { writing: if is_taken { Writing::Refused } else { Writing::NotYet }, pace: Pace::default(), connection }
    }

    /// The whole connection, for flushing, ending, closing and everything else that is not a send or a receive.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// As [`Connection::send`]. If the future is dropped, the message is either sent whole or not at all.
    #[inline]
    pub fn send(&mut self, data: impl AsRef<[u8]>) -> impl Future<Output = Result<()>> {
        self.send_tagged(data, 0)
    }

    /// As [`Connection::send_tagged`]. If the future is dropped, the message is either sent whole or not at all.
    #[inline]
    pub async fn send_tagged(&mut self, data: impl AsRef<[u8]>, tag: u64) -> Result<()> {
        if self.pace.count_call() {
            coop::consume_budget().await;
        }
        let (shared, data) = (&self.connection.0.shared, data.as_ref());
        let is_taken = match &self.writing {
            Writing::Sole(page) => shared.send_quickly_as_sole_writer(page.as_ref(), data, tag).is_taken(),
            Writing::Locked => shared.send_quickly(data, tag, || true).is_taken(),
            Writing::Refused | Writing::NotYet => false,
        };
        if is_taken { Ok(()) } else { self.send_gathered(&[data], tag).await }
    }

    /// As [`Connection::send_gathered`]. If the future is dropped, the message is either sent whole or not at all.
    pub async fn send_gathered(&mut self, parts: &[&[u8]], tag: u64) -> Result<()> {
        let handle = &*self.connection.0;
        let _order = handle.send_order.enter().await;
        self.writing = match self.writing {
            Writing::Refused => return Err(handle.split_error("SendHalf")),
            Writing::NotYet if !handle.shared.update(|connection| connection.set_sole_writer(true)) => Writing::Locked,
            Writing::Locked => Writing::Locked,
            // The send may replace the page, which cannot go back to its pool while this half holds it.
            Writing::NotYet | Writing::Sole(_) => Writing::Sole(None),
        };
        handle.send_whole(parts, tag).await?;
        if let Writing::Sole(page) = &mut self.writing {
            *page = handle.shared.open_page();
        }
        Ok(())
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        let handle = &self.connection.0;
        match std::mem::replace(&mut self.writing, Writing::Refused) {
            Writing::Refused => return,
            Writing::Sole(page) => {
                drop(page);
                handle.shared.update(|connection| connection.set_sole_writer(false));
            }
            Writing::NotYet | Writing::Locked => {}
        }
        handle.has_send_half.store(false, Release);
    }
}

impl fmt::Debug for SendHalf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("SendHalf").field(&self.connection).finish()
    }
}

/// The receiving of a connection, from [`Connection::split`]. Dropping it gives the receiving back to the connection's other
/// handles, with every message that it has not returned.
pub struct ReceiveHalf {
    /// The last delivery, which this half reads with no lock.
    unread: Unread,
    /// The last message that was lent, unless that was a record of the delivery.
    lent: Option<Message>,
    /// Another half has the receiving.
    is_refused: bool,
    pace: Pace,
    connection: Connection,
}

impl ReceiveHalf {
    pub(super) fn new(connection: Connection) -> Self {
        let (mut unread, handle) = (Unread::default(), &connection.0);
        let is_refused = {
            let mut shared = handle.unread.lock();
            let is_refused = std::mem::replace(&mut shared.has_receive_half, true);
            if !is_refused {
                shared.swap_messages(&mut unread);
            }
            is_refused
        };
        // Receives that wait on other handles are to fail.
        handle.shared.signal.raise();
        Self { unread, lent: None, is_refused, pace: Pace::default(), connection }
    }

    /// The whole connection, for closing and everything else that is not a send or a receive.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// As [`Connection::recv`]. Dropping the future loses nothing.
    #[inline]
    pub async fn recv(&mut self) -> Result<Option<Message>> {
        if self.pace.count_call() {
            coop::consume_budget().await;
        }
        if let Some(message) = self.unread.next_cut() {
            return Ok(Some(message));
        }
        loop {
            if let Some(message) = self.read(Unread::next) {
                return Ok(Some(message));
            }
            if !self.take_delivery().await? {
                return Ok(None);
            }
        }
    }

    /// The next message's bytes and tag, or `None` as [`Connection::recv`] does. The bytes are lent until the next call, which spares
    /// each message its reference count. Dropping the future loses nothing.
    #[inline]
    pub async fn recv_borrowed(&mut self) -> Result<Option<(&[u8], u64)>> {
        if self.pace.count_call() {
            coop::consume_budget().await;
        }
        loop {
            if let Some((range, tag)) = self.read(Unread::lend_record) {
                return Ok(Some((&self.unread.records()[range], tag)));
            }
            if let Some(message) = self.read(Unread::next) {
                let Message { data, tag } = self.lent.insert(message);
                return Ok(Some((data, *tag)));
            }
            if !self.take_delivery().await? {
                return Ok(None);
            }
        }
    }

    #[inline]
    fn read<T>(&mut self, read: impl FnOnce(&mut Unread) -> Option<T>) -> Option<T> {
        let (found, handle) = (read(&mut self.unread)?, &self.connection.0);
        handle.give_window_back(self.unread.take_freed_window(handle.shared.description.window));
        Some(found)
    }

    /// For when the last delivery is used up. Returns false if no more can come.
    async fn take_delivery(&mut self) -> Result<bool> {
        let Self { unread: own, lent, is_refused, connection, .. } = self;
        *lent = None;
        own.drop_records();
        let handle = &connection.0;
        let take = |shared: &mut Unread| {
            shared.next_len()?;
            shared.messages_read += std::mem::take(&mut own.messages_read);
            shared.swap_messages(own);
            // Most of the window then goes back under the lock that is held now.
            shared.take_over_freed_window(own, handle.shared.description.window);
            Some(())
        };
        let reader = if *is_refused { return Err(handle.split_error("ReceiveHalf")) } else { Reader::ReceiveHalf };
        Ok(handle.receive_as(reader, take).await?.into_found().is_some())
    }
}

impl Drop for ReceiveHalf {
    fn drop(&mut self) {
        if !self.is_refused {
            let mut shared = self.connection.0.unread.lock();
            shared.swap_messages(&mut self.unread);
            shared.messages_read += self.unread.messages_read;
            shared.has_receive_half = false;
        }
    }
}

impl fmt::Debug for ReceiveHalf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("ReceiveHalf").field(&self.connection).finish()
    }
}
