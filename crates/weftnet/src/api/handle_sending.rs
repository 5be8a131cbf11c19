//! The steps that all of a handle's sends are made of.

use std::sync::atomic::Ordering::{Acquire, SeqCst};

use scopeguard::ScopeGuard;

use super::handle::Handle;
use crate::Result;
use crate::connection::{Connection, Outgoing, Overflow};
use crate::memory::{Part, Span, VolatileSlice};

impl Handle {
    pub fn check_unsplit(&self) -> Result<()> {
        if self.has_send_half.load(Acquire) { Err(self.split_error("SendHalf")) } else { Ok(()) }
    }

    /// Whether a message may be sent without taking a place in the order.
    #[inline]
    pub fn is_next(&self) -> bool {
        self.send_order.is_empty() && !self.has_send_half.load(Acquire)
    }

    #[inline]
    pub fn try_send(&self, data: &[u8], tag: u64, overflow: Overflow) -> Result<bool> {
        if self.shared.send_quickly(data, tag, || self.is_next()).is_taken() {
            return Ok(true);
        }
        let order = self.send_order.try_enter();
        self.check_unsplit()?;
        Ok(order.is_some() && self.send_copy(&[data], tag, overflow, None)?.is_some())
    }

    /// Copies the parts as one message, waiting for room. For the call that is first in order.
    pub async fn send_whole(&self, parts: &[&[u8]], tag: u64) -> Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        // While it waits, this holds how much has been taken.
        let mut blocked = scopeguard::guard(None, |blocked: Option<Option<usize>>| match blocked {
            None => {}
            Some(None) => self.cancel_send(),
            Some(taken) => drop(self.send_copy(parts, tag, Overflow::StageAll, taken)),
        });
        let attempt = || {
            let mut taken = self.send_copy(parts, tag, Overflow::StageUpToLimit, blocked.take().flatten())?;
            // Asked afterwards, as another thread may borrow the last buffer at any moment before.
            if taken != Some(len) && self.lent_buffers.load(SeqCst) > 0 {
                taken = self.send_copy(parts, tag, Overflow::StageWithoutBuffer, taken)?;
            }
            let is_sent = taken == Some(len);
            *blocked = (!is_sent).then_some(taken);
            Ok(is_sent.then_some(()))
        };
        self.until(attempt).await
    }

    /// Copies as much of a message as there is room for. For the call that is first in order.
    pub fn send_copy(
        &self,
        parts: &[&[u8]],
        tag: u64,
        overflow: Overflow,
        taken: Option<usize>,
    ) -> Result<Option<usize>> {
        let send = |parts: &[VolatileSlice<'_>]| self.shared.send(Outgoing::new(parts, tag, overflow, taken));
        match *parts {
            [only] => send(&[only.into()]),
            _ => send(&parts.iter().map(|&part| part.into()).collect::<Vec<_>>()),
        }
    }

    /// Waits for room. Returns what `zero_copy_completed` will be when the send is done with the parts.
    pub async fn queue_spans(&self, header: &[u8], parts: &[Span], tag: u64) -> Result<u64> {
        let _order = self.send_order.enter().await;
        self.check_unsplit()?;
        let attempt = || {
            let uncopied = parts.iter().map(|part| Part::Uncopied(part.lend()));
            let parts = [Part::Copied(header.into())].into_iter().chain(uncopied);
            self.shared.send_zero_copy(parts.collect(), tag)
        };
        self.until_room(attempt).await
    }

    /// Tries `attempt` after each notice. If that fails or the future is dropped, the peer hears that nothing waits.
    pub async fn until_room<T>(&self, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let cancel = scopeguard::guard((), |()| self.cancel_send());
        let result = self.until(attempt).await?;
        ScopeGuard::into_inner(cancel);
        Ok(result)
    }

    /// An attempt for [`Self::until_room`], by the call that is first in order.
    pub fn find_room(&self, len: usize) -> Result<Option<()>> {
        Ok(self.shared.has_room_to_send(len)?.then_some(()))
    }

    /// The peer must not go on thinking that a message waits for its reader. Any other that waits will say so again.
    fn cancel_send(&self) {
        self.shared.update(Connection::cancel_send);
        self.shared.signal.raise();
    }
}
