//! A connection's sending.

use std::time::Instant;

use scopeguard::ScopeGuard;
use tokio::task::coop;

use super::Connection;
use super::connection::Inner;
use crate::connection::{Outgoing, Overflow, Packed};
use crate::engine::Engine;
use crate::memory::{Part, Span, VolatileSlice};
use crate::{RegionSlice, Result};

impl Connection {
    /// Copies a message, waiting for room. That is not delivery, but it leaves promptly whatever this thread does next.
    ///
    /// If the future is dropped, the message is either sent whole or not at all. To know which, [`reserve`](Self::reserve)
    /// room first.
    #[inline]
    pub async fn send(&self, data: impl AsRef<[u8]>) -> Result<()> {
        self.send_tagged(data, 0).await
    }

    /// The same, with a tag of up to 2^53 - 1, and the same if it is dropped.
    #[inline]
    pub async fn send_tagged(&self, data: impl AsRef<[u8]>, tag: u64) -> Result<()> {
        let data = data.as_ref();
        // A task that has used up its budget takes the long way, which yields before it sends.
        let is_packed = if coop::has_budget_remaining() { self.0.pack(data, tag)? } else { false };
        if is_packed {
            coop::consume_budget().await;
            return Ok(());
        }
        Box::pin(self.send_gathered(&[data], tag)).await
    }

    /// Copies the parts as one message. If the future is dropped, that is either sent whole or not at all.
    pub async fn send_gathered(&self, parts: &[&[u8]], tag: u64) -> Result<()> {
        let (inner, _order) = (&*self.0, self.0.send_order.enter().await);
        let len: usize = parts.iter().map(|part| part.len()).sum();
        // While it waits, this holds how much has been taken.
        let mut blocked = scopeguard::guard(None, |blocked: Option<Option<usize>>| match blocked {
            None => {}
            Some(None) => inner.cancel_send(),
            Some(taken) => drop(inner.send_copy(parts, tag, Overflow::StageAll, taken)),
        });
        let attempt = || {
            let mut taken = inner.send_copy(parts, tag, Overflow::StageUpToLimit, blocked.take().flatten())?;
            // Asked afterwards, as another thread may borrow the last buffer at any moment before.
            if taken != Some(len) && inner.lending.has_lent() {
                taken = inner.send_copy(parts, tag, Overflow::StageWithoutBuffer, taken)?;
            }
            let is_sent = taken == Some(len);
            *blocked = (!is_sent).then_some(taken);
            Ok(is_sent.then_some(()))
        };
        inner.runtime.until(&inner.signal, attempt).await
    }

    /// Sends each as a message with this tag, in order. For small ones that is much quicker than a call for each.
    ///
    /// If it fails or the future is dropped, some of the first have been sent, and none after those. Other tasks'
    /// messages may come between.
    pub async fn send_many(&self, mut messages: &[&[u8]], tag: u64) -> Result<()> {
        let Inner { writer, send_order, .. } = &*self.0;
        while let Some((first, rest)) = messages.split_first() {
            self.send_tagged(first, tag).await?;
            let packed = writer.as_ref().map_or(0, |writer| writer.pack_corked(rest, tag, || send_order.is_empty()));
            messages = &rest[packed..];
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
        let sent = self.0.update(|connection, _| connection.flush())?;
        self.0.reach(|status| status.acknowledged >= sent).await
    }
}

impl Inner {
    #[inline]
    fn pack(&self, data: &[u8], tag: u64) -> Result<bool> {
        let Some(writer) = &self.writer else { return Ok(false) };
        let packed = writer.pack(data, tag, || self.send_order.is_empty(), Instant::now);
        if packed == Packed::Uncorked {
            self.runtime.with_engine(|engine| engine.send_packed(self.id))?;
        }
        Ok(packed != Packed::No)
    }

    #[inline]
    pub fn try_send(&self, data: &[u8], tag: u64, overflow: Overflow) -> Result<bool> {
        let is_packed = self.pack(data, tag)?;
        if is_packed {
            return Ok(true);
        }
        let Some(_order) = self.send_order.try_enter() else { return Ok(false) };
        Ok(self.send_copy(&[data], tag, overflow, None)?.is_some())
    }

    /// [`Engine::send`], for the call that is first in order.
    pub fn send_copy(
        &self,
        parts: &[&[u8]],
        tag: u64,
        overflow: Overflow,
        taken: Option<usize>,
    ) -> Result<Option<usize>> {
        let send = |parts: &[VolatileSlice<'_>]| self.runtime.send(self.id, Outgoing::new(parts, tag, overflow, taken));
        match *parts {
            [only] => send(&[only.into()]),
            _ => send(&parts.iter().map(|&part| part.into()).collect::<Vec<_>>()),
        }
    }

    /// Waits for room. Returns what `zero_copy_completed` will be when the send is done with the parts.
    pub async fn queue_spans(&self, header: &[u8], parts: &[Span], tag: u64) -> Result<u64> {
        let _order = self.send_order.enter().await;
        let attempt = |engine: &mut Engine| {
            let uncopied = parts.iter().map(|part| Part::Uncopied(part.lend()));
            let parts = [Part::Copied(header.into())].into_iter().chain(uncopied);
            engine.send_zero_copy(self.id, parts.collect(), tag)
        };
        self.until_room(|| self.runtime.with_engine(attempt)?).await
    }

    /// Tries `attempt` after each notice. If that fails or the future is dropped, the peer hears that nothing waits.
    pub async fn until_room<T>(&self, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let cancel = scopeguard::guard((), |()| self.cancel_send());
        let result = self.runtime.until(&self.signal, attempt).await?;
        ScopeGuard::into_inner(cancel);
        Ok(result)
    }

    /// [`Engine::has_room_to_send`] as an attempt, for the call that is first in order.
    pub fn find_room(&self, len: usize) -> Result<Option<()>> {
        Ok(self.runtime.with_engine(|engine| engine.has_room_to_send(self.id, len))??.then_some(()))
    }

    /// The peer must not go on thinking that a message waits for its reader. Any other that waits will say so again.
    fn cancel_send(&self) {
        self.update(|connection, _| connection.cancel_send()).ok();
        self.signal.notify_waiters();
    }
}
