use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::Messages;
use super::writer::Writer;
use crate::Connection;

/// Longer writes are cut, so that the peer can read one piece while the next is copied.
const LONGEST_MESSAGE: usize = 1 << 20;

/// A connection as bytes, from [`Connection::stream`].
#[must_use]
pub struct ByteStream {
    messages: Messages,
    /// The rest of the last message.
    unread: Bytes,
    writer: Writer,
}

impl ByteStream {
    pub(in crate::api) fn new(connection: &Connection) -> Self {
        Self { messages: Messages::new(connection), unread: Bytes::new(), writer: Writer::new(connection) }
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { messages, unread, .. } = self.get_mut();
        while unread.is_empty() {
            let Some(message) = ready!(messages.poll_recv(context))? else { break };
            *unread = message.data;
        }
        Poll::Ready(Ok(unread))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        let len = len.min(self.unread.len());
        self.unread.advance(len);
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if into.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        let bytes = ready!(self.as_mut().poll_fill_buf(context))?;
        let len = bytes.len().min(into.remaining());
        into.put_slice(&bytes[..len]);
        self.consume(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let len = bytes.len().min(self.writer.connection.0.shared.description.max_message.clamp(1, LONGEST_MESSAGE));
        if len > 0 {
            ready!(self.writer.poll_send(context, &bytes[..len]))?;
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.poll_end(context).map_err(io::Error::from)
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("ByteStream").field(&self.writer.connection).finish()
    }
}
