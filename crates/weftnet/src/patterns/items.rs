//! The two ends of a stream of values, in a request or a reply.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_core::Stream;
use parking_lot::Mutex;
use scopeguard::ScopeGuard;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pacer::LONGEST_RUN;
use super::waiting::{Asker, answered, try_wait};
use crate::Result;
use crate::calls::{CallId, Client};
use crate::channels::{Body, Wait};
use crate::error::closed;
use crate::value::{decode_frame, encode_body};

/// One call, at either end.
pub trait CallEnd: Send + Sync {
    fn poll_item(&self, waker: &Waker) -> Result<Wait<Option<Bytes>>>;
    fn poll_send(&self, item: &Body, waker: &Waker) -> Result<Wait<()>>;
    /// The method's request has been decoded, and takes so much memory.
    fn hold_request(&self, _footprint: usize) {}
    /// A send has been dropped while it waited.
    fn cancel_send(&self) {}
}

/// A stream of values that arrives only as fast as it is read. Dropping that of a reply cancels the call.
///
/// As a [`Stream`], it gives a `Result` for each item, and ends after an error.
pub struct Items<T> {
    /// Or why an item could not be read, which ends the stream.
    call: Result<Arc<dyn CallEnd>>,
    asker: Asker,
    has_given_error: bool,
    item: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Items<T> {
    pub(super) fn new(call: Arc<dyn CallEnd>) -> Self {
        Self { call: Ok(call), asker: Asker::default(), has_given_error: false, item: PhantomData }
    }

    /// The next item, or `None` at the end. This is what `TryStreamExt` calls `try_next`. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<T>> {
        poll_fn(|context| self.poll_item(context)).await
    }

    fn poll_item(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<T>>> {
        let call = self.call.as_ref().map_err(Clone::clone)?;
        let item =
            ready!(self.asker.poll(context, |waker| answered(call.poll_item(waker))))?.map(decode_frame).transpose();
        if let Err(error) = &item {
            self.call = Err(error.clone());
        }
        Poll::Ready(item)
    }
}

impl<T: DeserializeOwned> Stream for Items<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        if self.has_given_error {
            return Poll::Ready(None);
        }
        let item = ready!(self.poll_item(context));
        self.has_given_error = item.is_err();
        Poll::Ready(item.transpose())
    }
}

/// Sends the items of a method's reply. The stream ends when the method returns.
pub struct ItemSender<T: ?Sized> {
    call: Arc<dyn CallEnd>,
    yielded_at: Instant,
    item: PhantomData<fn(&T)>,
}

impl<T: Serialize + ?Sized> ItemSender<T> {
    pub(super) fn new(call: Arc<dyn CallEnd>) -> Self {
        Self { call, yielded_at: Instant::now(), item: PhantomData }
    }

    /// Waits until the reader has room, and fails if the call is over. If the future is dropped, the item is not sent.
    pub fn send(&mut self, item: &T) -> impl Future<Output = Result<()>> + Send + use<'_, T> {
        let (item, call, yielded_at) = (encode_body(item, Vec::new()), &self.call, &mut self.yielded_at);
        async move {
            let item = item?;
            // A source that is slow and never waits would keep every other call from this thread.
            if yielded_at.elapsed() > LONGEST_RUN {
                tokio::task::yield_now().await;
                *yielded_at = Instant::now();
            }
            let waiting = scopeguard::guard((), |()| call.cancel_send());
            let sent = try_wait(|waker| call.poll_send(&item, waker)).await;
            ScopeGuard::into_inner(waiting);
            sent
        }
    }
}

/// Sends the items of a request. Dropping it without [`finish`](Self::finish) cancels the call, so that the method never
/// takes part of a stream for the whole.
pub struct RequestSender<T: ?Sized> {
    pub(super) items: ItemSender<T>,
    /// Until it has finished.
    pub(super) call: Option<(Arc<Mutex<Client>>, CallId)>,
}

impl<T: Serialize + ?Sized> RequestSender<T> {
    /// As [`ItemSender::send`]. If the future is dropped, the item is not sent.
    pub fn send(&mut self, item: &T) -> impl Future<Output = Result<()>> + Send + use<'_, T> {
        self.items.send(item)
    }

    /// Ends the stream.
    pub fn finish(mut self) {
        if let Some((client, id)) = self.call.take() {
            client.lock().end_request(id);
        }
    }
}

impl<T: ?Sized> Drop for RequestSender<T> {
    fn drop(&mut self) {
        if let Some((client, id)) = self.call.take() {
            client.lock().abort(id, closed("the request's sender was dropped before it had finished"), Instant::now());
        }
    }
}

impl<T> fmt::Debug for Items<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Items")
    }
}

impl<T: ?Sized> fmt::Debug for ItemSender<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("ItemSender")
    }
}

impl<T: ?Sized> fmt::Debug for RequestSender<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("RequestSender")
    }
}
