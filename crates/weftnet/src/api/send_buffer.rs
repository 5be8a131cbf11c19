//! Send buffers that are lent to be filled in place.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::handle::Handle;
use crate::Result;
use crate::error::check_range;
use crate::memory::SpanMut;

/// One of a connection's send buffers, from [`Connection::acquire_buffer`](crate::Connection::acquire_buffer). It holds what was last written there.
/// Dropping it gives it back.
#[must_use]
pub struct SendBuffer {
    /// The fields drop in this order, so the buffer is in its pool before anyone is told.
    span: SpanMut,
    lender: Lender,
}

struct Lender(Arc<Handle>);

impl Drop for Lender {
    fn drop(&mut self) {
        self.0.lent_buffers.fetch_sub(1, SeqCst);
        // The connection then sees that a call can have the buffer.
        self.0.shared.update(|_| ());
    }
}

impl SendBuffer {
    pub(super) async fn acquire(handle: &Arc<Handle>) -> Result<Self> {
        let _order = handle.lending_order.enter().await;
        let attempt = || {
            handle.check_unsplit()?;
            // Counted first, so that a send which finds this buffer gone also finds that it is lent.
            handle.lent_buffers.fetch_add(1, SeqCst);
            let span = handle.shared.acquire_buffer();
            handle.lent_buffers.fetch_sub(usize::from(!matches!(span, Ok(Some(_)))), SeqCst);
            span
        };
        Ok(Self { span: handle.until(attempt).await?, lender: Lender(handle.clone()) })
    }

    /// Sends the first `len` bytes as one message, waiting for room. If the future is dropped, it is not sent.
    pub async fn send(self, len: usize, tag: u64) -> Result<()> {
        check_range("the length", len, 0, self.len())?;
        let Self { mut span, lender } = self;
        span.truncate(len);
        let parts = [span.freeze()];
        lender.0.queue_spans(&[], &parts, tag).await.map(drop)
    }
}

impl Deref for SendBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.span
    }
}

impl DerefMut for SendBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.span
    }
}

impl fmt::Debug for SendBuffer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "SendBuffer({} bytes)", self.len())
    }
}
