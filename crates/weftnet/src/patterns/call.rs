//! One call at its caller, from its options to its reply.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;

use super::background::current_runtime;
use super::call_context::CallContext;
use super::items::{CallEnd, ItemSender, Items, RequestSender};
use super::method::Method;
use crate::calls::{CallHead, CallId, Client, Headers, NewCall, is_ordinary_end};
use crate::channels::{Body, Wait};
use crate::error::closed;
use crate::value::encode_body;
use crate::{Error, Result};

/// A call that is being prepared. `Declared` is its [`Method`], or `()` if it has only a name.
#[must_use]
pub struct Call<'a, Declared = ()> {
    client: &'a Arc<Mutex<Client>>,
    method: &'a str,
    headers: Headers,
    timeout: Option<Duration>,
    is_idempotent: bool,
    /// The parent's deadline, and why the parent's caller no longer waits.
    parent: Option<(Option<Instant>, Arc<SetOnce<Error>>)>,
    declared: PhantomData<Declared>,
}

impl<'a, Declared> Call<'a, Declared> {
    pub(super) fn new(client: &'a Arc<Mutex<Client>>, method: &'a str, headers: Headers) -> Self {
        Self { client, method, headers, timeout: None, is_idempotent: false, parent: None, declared: PhantomData }
    }

    fn undeclared(self) -> Call<'a> {
        let Self { client, method, headers, timeout, is_idempotent, parent, .. } = self;
        Call { client, method, headers, timeout, is_idempotent, parent, declared: PhantomData }
    }

    /// The call that this one serves. This one ends when that is cancelled, and has no more time than that has left.
    pub fn parent<S>(self, parent: &CallContext<S>) -> Self {
        Self { parent: Some((parent.deadline, parent.abort.clone())), ..self }
    }

    /// How long it may take in all. The method is told.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Adds a header, for trace context and the like. They may have 8 KiB in all.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// If its connection is lost before any streamed item has moved, it is run again, up to 3 times. Otherwise a call
    /// runs at most once.
    pub fn idempotent(self) -> Self {
        Self { is_idempotent: true, ..self }
    }
}

impl<Q: Serialize, R: DeserializeOwned> Call<'_, Method<Q, R>> {
    /// Makes the call. The request may be borrowed, as a `str` is for a `String`. Dropping the future cancels the call.
    pub async fn call<B: Serialize + ?Sized>(self, request: &B) -> Result<R>
    where
        Q: Borrow<B>,
    {
        self.undeclared().call(request).await
    }
}

impl<Q: Serialize, I: DeserializeOwned> Call<'_, Method<Q, Items<I>>> {
    /// Starts a call whose reply is a stream.
    pub fn stream<B: Serialize + ?Sized>(self, request: &B) -> Result<Items<I>>
    where
        Q: Borrow<B>,
    {
        self.undeclared().stream(request)
    }
}

impl<Q: Serialize, R: DeserializeOwned> Call<'_, Method<Items<Q>, R>> {
    /// Starts a call whose request is a stream.
    pub fn call_with_items(self) -> Result<(RequestSender<Q>, Reply<R>)> {
        self.undeclared().call_with_items()
    }
}

impl<Q: Serialize, I: DeserializeOwned> Call<'_, Method<Items<Q>, Items<I>>> {
    /// Starts a call that streams both ways.
    pub fn stream_with_items(self) -> Result<(RequestSender<Q>, Items<I>)> {
        self.undeclared().stream_with_items()
    }
}

impl Call<'_> {
    /// As [`RpcClient::call`](crate::RpcClient::call). Dropping the future cancels the call.
    pub async fn call<R: DeserializeOwned>(self, request: &(impl Serialize + ?Sized)) -> Result<R> {
        Reply(self.start(false, Some(request))?.into_items()).value().await
    }

    /// As [`RpcClient::stream`](crate::RpcClient::stream).
    pub fn stream<I: DeserializeOwned>(self, request: &(impl Serialize + ?Sized)) -> Result<Items<I>> {
        Ok(self.start(true, Some(request))?.into_items())
    }

    /// Streams the request to a method that returns one value.
    pub fn call_with_items<Q: Serialize + ?Sized, R: DeserializeOwned>(self) -> Result<(RequestSender<Q>, Reply<R>)> {
        let call = self.start(false, None::<&()>)?;
        Ok((call.request_sender(), Reply(call.into_items())))
    }

    /// Streams the request to a method that streams its reply.
    pub fn stream_with_items<Q: Serialize + ?Sized, I: DeserializeOwned>(self) -> Result<(RequestSender<Q>, Items<I>)> {
        let call = self.start(true, None::<&()>)?;
        Ok((call.request_sender(), call.into_items()))
    }

    fn start(self, expects_stream: bool, request: Option<&(impl Serialize + ?Sized)>) -> Result<ClientCall> {
        let Self { client, method, headers, timeout, is_idempotent, parent, .. } = self;
        let (parent_deadline, parent) = parent.map_or((None, None), |(deadline, abort)| (deadline, Some(abort)));
        let time_left = parent_deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = timeout.into_iter().chain(time_left).min();
        if let Some(why) = parent.as_ref().and_then(|abort| abort.get()).filter(|why| !is_ordinary_end(why)) {
            return Err(why.clone());
        }
        let (headers, streams_request) = (CallHead::encode_headers(&headers)?, request.is_none());
        let head = CallHead { timeout, expects_stream, streams_request, headers }.encode();
        let head_bytes = head.len();
        let frame = match request {
            Some(request) => encode_body(request, head)?,
            None => head.into(),
        };
        let (method, request_bytes) = (method.into(), frame.len() - head_bytes);
        let call = NewCall { method, frame, request_bytes, expects_stream, streams_request, is_idempotent, timeout };
        let id = client.lock().start(call, Instant::now())?;
        let mut call = ClientCall { client: client.clone(), id, is_reader: true, parent_watch: None };
        if let Some(parent) = parent {
            call.parent_watch =
                Some(current_runtime()?.spawn(end_with_parent(client.clone(), id, parent)).abort_handle());
        }
        Ok(call)
    }
}

async fn end_with_parent(client: Arc<Mutex<Client>>, id: CallId, parent: Arc<SetOnce<Error>>) {
    let why = parent.wait().await;
    if !is_ordinary_end(why) {
        client.lock().abort(id, why.clone(), Instant::now());
    }
}

/// The reply to a streamed request. Dropping it cancels the call.
#[derive(Debug)]
pub struct Reply<R>(Items<R>);

impl<R: DeserializeOwned> Reply<R> {
    /// Waits for it. Dropping the future cancels the call.
    pub async fn value(mut self) -> Result<R> {
        self.0.next().await?.ok_or_else(|| closed("the call has no reply"))
    }
}

struct ClientCall {
    client: Arc<Mutex<Client>>,
    id: CallId,
    /// The call is forgotten with its reader.
    is_reader: bool,
    parent_watch: Option<AbortHandle>,
}

impl ClientCall {
    fn into_items<I: DeserializeOwned>(self) -> Items<I> {
        Items::new(Arc::new(self))
    }

    fn request_sender<Q: Serialize + ?Sized>(&self) -> RequestSender<Q> {
        let items = ItemSender::new(Arc::new(Self {
            client: self.client.clone(),
            id: self.id,
            is_reader: false,
            parent_watch: None,
        }));
        RequestSender { items, call: Some((self.client.clone(), self.id)) }
    }
}

impl CallEnd for ClientCall {
    fn poll_item(&self, waker: &Waker) -> Result<Wait<Option<Bytes>>> {
        self.client.lock().poll_item(self.id, Instant::now(), waker)
    }

    fn poll_send(&self, item: &Body, waker: &Waker) -> Result<Wait<()>> {
        self.client.lock().poll_send(self.id, item, Instant::now(), waker)
    }
}

impl Drop for ClientCall {
    fn drop(&mut self) {
        self.parent_watch.iter().for_each(AbortHandle::abort);
        if self.is_reader {
            self.client.lock().forget(self.id, Instant::now());
        }
    }
}

impl<Declared> fmt::Debug for Call<'_, Declared> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Call({:?})", self.method)
    }
}
