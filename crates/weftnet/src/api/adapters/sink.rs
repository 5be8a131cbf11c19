use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_sink::Sink;

use super::writer::Writer;
use crate::{Connection, Error, ErrorKind, Result};

/// A connection's sending as a [`Sink`], from [`Connection::sink`].
#[must_use = "sinks do nothing unless they are polled"]
pub struct MessageSink {
    writer: Writer,
    unsent: Option<Bytes>,
}

impl MessageSink {
    pub(in crate::api) fn new(connection: &Connection) -> Self {
        Self { writer: Writer::new(connection), unsent: None }
    }
}

impl Sink<Bytes> for MessageSink {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(context)
    }

    fn start_send(mut self: Pin<&mut Self>, item: Bytes) -> Result<()> {
        if self.unsent.is_some() {
            return Err(Error::new(ErrorKind::InvalidInput, "the sink is not ready: call `poll_ready` first"));
        }
        self.unsent = Some(item);
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { writer, unsent } = self.get_mut();
        let Some(item) = unsent else { return Poll::Ready(Ok(())) };
        let outcome = ready!(writer.poll_send(context, item));
        *unsent = None;
        Poll::Ready(outcome)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        self.writer.poll_end(context)
    }
}

impl fmt::Debug for MessageSink {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("MessageSink").field(&self.writer.connection).finish()
    }
}
