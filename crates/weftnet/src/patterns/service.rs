//! A server's methods, and what they are given.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::SetOnce;

use super::items::{CallEnd, ItemSender, Items};
use crate::calls::{Failure, Headers, MAX_METHODS, expired};
use crate::channels::Body;
use crate::error::check_range;
use crate::value::{decode_with_footprint, encode_body};
use crate::{Address, Caller, Error, ErrorKind, RemoteError, Result};

/// What a method is told of its call.
#[derive(Clone, Debug)]
pub struct CallContext {
    pub(super) caller: Arc<Caller>,
    pub(super) headers: Headers,
    pub(super) deadline: Option<Instant>,
    pub(super) abort: Arc<SetOnce<Error>>,
}

impl CallContext {
    /// The caller's headers.
    pub fn headers(&self) -> &BTreeMap<String, String> {
        &self.headers
    }

    /// The client's address.
    pub fn remote_address(&self) -> &Address {
        &self.caller.remote_address
    }

    /// The client's [`metadata`](crate::ConnectionOptions::metadata).
    pub fn peer_metadata(&self) -> &[u8] {
        &self.caller.metadata
    }

    /// The certificate that the client has proved, as DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.caller.certificate.as_deref()
    }

    /// When the caller stops waiting.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Waits until the caller cancels, its deadline passes, its connection is lost or the method has returned, and
    /// says which. The method's future is then polled once more, and dropped. So hand the context to a task of its own for
    /// cleaning up that has to wait. Dropping this future changes nothing.
    pub async fn aborted(&self) -> Error {
        aborted(&self.abort, self.deadline).await
    }
}

pub(super) async fn aborted(abort: &SetOnce<Error>, deadline: Option<Instant>) -> Error {
    if let Some(deadline) = deadline {
        let outcome = tokio::time::timeout_at(deadline.into(), abort.wait()).await;
        if outcome.is_err() {
            abort.set(expired()).ok();
        }
    }
    abort.wait().await.clone()
}

/// A request that has not been given its type yet.
pub struct Incoming {
    pub(super) call: Arc<dyn CallEnd>,
    /// `None` if it is streamed.
    pub(super) value: Option<Bytes>,
}

impl fmt::Debug for Incoming {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Incoming")
    }
}

/// What a method can take: any `Deserialize` type, or [`Items`] of one if its callers stream.
pub trait Request: Sized {
    #[doc(hidden)]
    fn of(incoming: Incoming) -> Result<Self>;
}

impl<T: DeserializeOwned> Request for T {
    fn of(incoming: Incoming) -> Result<Self> {
        let frame = incoming.value.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the method takes no stream"))?;
        let (request, footprint) = decode_with_footprint(&frame)?;
        incoming.call.hold_request(footprint);
        Ok(request)
    }
}

impl<T: DeserializeOwned> Request for Items<T> {
    fn of(incoming: Incoming) -> Result<Self> {
        match incoming.value {
            None => Ok(Self::new(incoming.call)),
            Some(_) => Err(Error::new(ErrorKind::InvalidInput, "the method takes a stream")),
        }
    }
}

/// It gives the reply, or `None` at the end of a stream.
type Running = Pin<Box<dyn Future<Output = Result<Option<Body>, Failure>> + Send>>;

#[derive(Clone)]
pub(super) struct Method {
    pub streams: bool,
    pub run: Arc<dyn Fn(Incoming, CallContext) -> Result<Running> + Send + Sync>,
}

/// The methods of an [`RpcServer`](crate::RpcServer). Each call runs as a task. A request of the wrong type, or a panic,
/// fails that call alone. When a caller gives its call up, the method's future is dropped.
#[derive(Clone, Default)]
#[must_use]
pub struct Service {
    methods: BTreeMap<String, Method>,
    /// A name that has been given to two methods, which `listen` refuses.
    repeated_name: Option<String>,
}

impl Service {
    /// A service with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a method that returns one value.
    pub fn method<Q, R, F>(self, name: &str, method: impl Fn(Q, CallContext) -> F + Send + Sync + 'static) -> Self
    where
        Q: Request,
        R: Serialize,
        F: Future<Output = Result<R, RemoteError>> + Send + 'static,
    {
        let run = move |incoming, context| -> Result<Running> {
            let running = method(Q::of(incoming)?, context);
            Ok(Box::pin(async {
                encode_body(&running.await.map_err(Failure::Threw)?, Vec::new()).map(Some).map_err(Failure::BadReply)
            }))
        };
        self.with(name, Method { streams: false, run: Arc::new(run) })
    }

    /// Adds a method that streams its reply.
    pub fn stream<Q, I, F>(
        self,
        name: &str,
        method: impl Fn(Q, ItemSender<I>, CallContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Q: Request,
        I: Serialize + ?Sized,
        F: Future<Output = Result<(), RemoteError>> + Send + 'static,
    {
        let run = move |incoming: Incoming, context| -> Result<Running> {
            let items = ItemSender::new(incoming.call.clone());
            let running = method(Q::of(incoming)?, items, context);
            Ok(Box::pin(async { running.await.map(|()| None).map_err(Failure::Threw) }))
        };
        self.with(name, Method { streams: true, run: Arc::new(run) })
    }

    fn with(mut self, name: &str, method: Method) -> Self {
        let earlier = self.methods.insert(name.into(), method);
        if earlier.is_some() {
            self.repeated_name = Some(name.into());
        }
        self
    }

    pub(super) fn into_methods(self) -> Result<BTreeMap<String, Method>> {
        check_range("the number of methods", self.methods.len(), 0, MAX_METHODS)?;
        match self.repeated_name {
            Some(name) => {
                Err(Error::new(ErrorKind::InvalidInput, format!("the service has two methods named {name:?}")))
            }
            None => Ok(self.methods),
        }
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Service").field(&self.methods.keys()).finish()
    }
}
