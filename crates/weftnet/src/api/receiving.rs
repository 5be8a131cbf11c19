//! A connection's receiving.

use super::handle_receiving::{Reader, Received};
use super::receiving_into::receive_into;
use super::unread::Unread;
use super::{Batch, ByteStream, Connection, Message, Messages};
use crate::{Region, Result};

impl Connection {
    /// The next message, or `None` once the peer has ended or either end has closed. Dropping the future loses nothing.
    #[inline]
    pub async fn recv(&self) -> Result<Option<Message>> {
        if self.0.receive_pace.count_call() {
            tokio::task::coop::consume_budget().await;
        }
        if let Some(message) = self.0.unread.lock().next_cut() {
            return Ok(Some(message));
        }
        if let Some(message) = self.0.read_unread(Unread::next_record) {
            return Ok(Some(message));
        }
        self.recv_in_order(Unread::next).await
    }

    /// The next message and those that came with it, or `None` as [`recv`](Self::recv) does. Dropping the future loses
    /// nothing.
    pub async fn recv_many(&self) -> Result<Option<Batch>> {
        self.recv_in_order(Unread::next_batch).await
    }

    #[inline]
    async fn recv_in_order<T>(&self, read: impl Fn(&mut Unread) -> Option<T>) -> Result<Option<T>> {
        let _order = self.0.receive_order.enter().await;
        self.0.receive(read).await
    }

    /// The oldest unread message with this tag, or `None` as [`recv`](Self::recv) does. Dropping the future loses nothing.
    ///
    /// Messages with other tags wait for their own readers, and beyond half a window's worth they take up the window. If
    /// that holds the peer up and none is read for 5 s, this fails with [`ErrorKind::WouldDeadlock`](crate::ErrorKind::WouldDeadlock), and they stay unread.
    pub async fn recv_tagged(&self, tag: u64) -> Result<Option<Message>> {
        if tag != 0 {
            self.0.shared.lock().check_tag(tag)?;
        }
        tokio::select! {
            biased;
            received = self.0.receive(|unread| unread.next_tagged(tag)) => received,
            deadlock = self.0.detect_deadlock(tag) => deadlock,
        }
    }

    /// Puts the next message at the start of a region, and returns its length and tag, or `None` as [`recv`](Self::recv)
    /// does. A message that does not fit the region is an error, and stays unread. To receive into a part of a region,
    /// [split](Region::split_to) that part off.
    ///
    /// A message of 128 KiB or more that comes while this waits is not copied, so keep two or more calls pending. They get
    /// their messages in the order in which they were first polled. If a call ahead is cancelled, or another reader comes
    /// between, a message may pass through the region first, and leave bytes beyond the length that is returned.
    ///
    /// Dropping the future loses nothing: a message that has begun to arrive in the region goes to the next call. The region
    /// is [being written](Region::writable) until all of that has come, and a new `recv_into` waits for that by itself.
    /// If it is all of one [`Region::new`], it is replaced by a zeroed one instead, which can be used at once.
    pub async fn recv_into(&self, region: &mut Region) -> Result<Option<(usize, u64)>> {
        receive_into(&self.0, region).await
    }

    /// What [`recv`](Self::recv) gives, as a stream, which ends after an error. It reads nothing ahead, so dropping it or
    /// its `next` loses nothing.
    pub fn messages(&self) -> Messages {
        Messages::new(self)
    }

    /// Reads and writes bytes as a `TcpStream` does, so message boundaries mean nothing. Written bytes leave by themselves,
    /// and `shutdown` is [`end`](Self::end).
    ///
    /// A `read` or `write` that is dropped has moved no bytes. Dropping the stream loses the rest of a message that it has
    /// read a part of.
    pub fn stream(&self) -> ByteStream {
        ByteStream::new(self)
    }

    /// What [`recv_many`](Self::recv_many) would give, or `None` if that would wait.
    pub(crate) fn try_recv_many(&self) -> Result<Option<Option<Batch>>> {
        Ok(self.0.try_receive(Reader::AnyHandle, Unread::next_batch)?.map(Received::into_found))
    }
}
