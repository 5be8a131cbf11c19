//! A connection's sending.

use tokio::task::coop;

use super::{Connection, MessageSink, Permit, ReceiveHalf, SendBuffer, SendHalf};
use crate::connection::Overflow;
use crate::{RegionSlice, Result};

impl Connection {
    /// Copies a message, waiting for room. That is not delivery, but it leaves promptly whatever this thread does next.
    ///
    /// If the future is dropped, the message is either sent whole or not at all. To know which, [`reserve`](Self::reserve)
    /// room first.
    #[inline]
    pub fn send(&self, data: impl AsRef<[u8]>) -> impl Future<Output = Result<()>> {
        self.send_tagged(data, 0)
    }

    /// As [`send`](Self::send), with a tag of up to 2^53 - 1. If the future is dropped, the message is either sent whole or not at all.
    #[inline]
    pub async fn send_tagged(&self, data: impl AsRef<[u8]>, tag: u64) -> Result<()> {
        let (handle, data) = (&*self.0, data.as_ref());
        let uses_budget = handle.send_pace.count_call();
        let must_yield = uses_budget && !coop::has_budget_remaining();
        if must_yield || !handle.shared.send_quickly(data, tag, || handle.is_next()).is_taken() {
            return self.send_in_order(data, tag).await;
        }
        if uses_budget {
            coop::consume_budget().await;
        }
        Ok(())
    }

    /// A task that has used up its budget takes its place in the order, and yields before it sends.
    async fn send_in_order(&self, data: &[u8], tag: u64) -> Result<()> {
        let _order = self.0.send_order.enter().await;
        self.0.check_unsplit()?;
        if !coop::has_budget_remaining() {
            coop::consume_budget().await;
            if self.0.shared.send_quickly(data, tag, || true).is_taken() {
                return Ok(());
            }
        }
        // Unboxed, this future would be moved about with every small message.
        Box::pin(self.0.send_whole(&[data], tag)).await
    }

    /// Copies the parts as one message. If the future is dropped, that is either sent whole or not at all.
    pub async fn send_gathered(&self, parts: &[&[u8]], tag: u64) -> Result<()> {
        let _order = self.0.send_order.enter().await;
        self.0.check_unsplit()?;
        self.0.send_whole(parts, tag).await
    }

    /// Sends each as a message with this tag, in order. For small ones that is much quicker than a call for each.
    ///
    /// If it fails or the future is dropped, some of the first have been sent, and none after those. Other tasks'
    /// messages may come between.
    pub async fn send_many(&self, mut messages: &[&[u8]], tag: u64) -> Result<()> {
        while let Some((first, rest)) = messages.split_first() {
            self.send_tagged(first, tag).await?;
            messages = &rest[self.0.shared.pack_corked(rest, tag, || self.0.is_next())..];
        }
        Ok(())
    }

    /// Sends a message if there is room and no other send waits. Returns whether it did.
    #[inline]
    pub fn try_send(&self, data: impl AsRef<[u8]>, tag: u64) -> Result<bool> {
        self.0.try_send(data.as_ref(), tag, Overflow::StageAll)
    }

    /// Sends a copied header and uncopied parts as one message, and returns when the parts are no longer used.
    ///
    /// If the future is dropped, the message is either sent whole or not at all. Its regions cannot be written until
    /// then, which [`Region::writable`](crate::Region::writable) waits for.
    pub async fn send_zero_copy(&self, header: &[u8], parts: &[RegionSlice], tag: u64) -> Result<()> {
        let parts: Vec<_> = parts.iter().map(RegionSlice::span).collect();
        let number = self.0.queue_spans(header, &parts, tag).await?;
        self.0.reach(|status| status.zero_copy_completed >= number).await
    }

    /// Waits until everything sent so far has reached the peer's library. Never needed to get a message moving,
    /// and dropping the future changes nothing.
    pub async fn flush(&self) -> Result<()> {
        drop(self.0.send_order.enter().await);
        let sent = self.0.shared.update(|connection| connection.flush());
        self.0.reach(|status| status.acknowledged >= sent).await
    }

    /// Waits for room for a message of up to `len` bytes. Dropping the future sends nothing, so this is the way to send
    /// in a `select!`.
    ///
    /// ```
    /// # async fn example(connection: weftnet::Connection, mut queue: Vec<Vec<u8>>) -> weftnet::Result<()> {
    /// tokio::select! {
    ///     permit = connection.reserve(1024) => permit?.send(queue.remove(0))?,
    ///     () = tokio::time::sleep(std::time::Duration::from_secs(1)) => println!("the queue is whole"),
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn reserve(&self, len: usize) -> Result<Permit<'_>> {
        Permit::reserve(&self.0, len).await
    }

    /// Waits for a send buffer to write a message in, which saves its copy. Dropping the future takes none.
    pub async fn acquire_buffer(&self) -> Result<SendBuffer> {
        SendBuffer::acquire(&self.0).await
    }

    /// How many send buffers it could take now.
    pub fn available_buffers(&self) -> usize {
        self.0.shared.update(|connection| connection.available_buffers())
    }

    /// The fewest that its pool has had free since the last call: for sizing pools.
    pub fn take_min_available_buffers(&self) -> usize {
        self.0.shared.update(|connection| connection.take_fewest_available_buffers())
    }

    /// Sends each item as a message. Flushing the sink waits for room for the last one, and not for the peer. Closing it is
    /// [`end`](Self::end).
    ///
    /// The sink holds one item that waits for room, until its next call or until it is dropped. A `send` that is dropped
    /// leaves its item there, unless an earlier one was still there: then it takes its own along, unsent.
    ///
    /// Its items, like the writes of a [`stream`](Self::stream), give way to the connection's other sends.
    pub fn sink(&self) -> MessageSink {
        MessageSink::new(self)
    }

    /// Splits it into a half that sends and a half that receives, for one task each. The halves take `&mut self`, and so need no
    /// lock for each message of a burst, unless the send pool is shared.
    ///
    /// While a half exists, that direction belongs to it: other handles fail to send or receive with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), and so do the halves of a second split. Everything else still works through
    /// any handle, such as [`SendHalf::connection`].
    ///
    /// ```
    /// # async fn example(connection: weftnet::Connection) -> weftnet::Result<()> {
    /// let (mut sender, mut receiver) = connection.split();
    /// while let Some((data, tag)) = receiver.recv_borrowed().await? {
    ///     sender.send_tagged(data, tag).await?;
    /// }
    /// sender.connection().close().await
    /// # }
    /// ```
    pub fn split(self) -> (SendHalf, ReceiveHalf) {
        (SendHalf::new(self.clone()), ReceiveHalf::new(self))
    }
}
