//! What a tower layer sees of a call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt};

use super::call_context::CallContext;
use super::request::Incoming;
use crate::calls::Failure;
use crate::channels::Body;
use crate::{MethodError, Result};

/// It gives the reply, or `None` at the end of a stream.
pub(super) type Running = Pin<Box<dyn Future<Output = Result<Option<Body>, Failure>> + Send>>;
/// Fails if the request cannot be read.
pub(super) type Run = Arc<dyn Fn(Incoming, CallContext) -> Result<Running> + Send + Sync>;
pub(super) type Wrap = Arc<dyn Fn(Next) -> Next + Send + Sync>;

/// A call on its way through a [`Service`](crate::Service)'s layers. Its request has not been decoded yet.
pub struct IncomingCall {
    pub(super) context: CallContext,
    pub(super) request: Incoming,
    pub(super) run: Run,
}

impl IncomingCall {
    /// The call's method, headers, caller and deadline.
    pub fn context(&self) -> &CallContext {
        &self.context
    }

    /// Hands a value to the inner layers and to the method, which get it by its type with [`CallContext::extension`].
    pub fn insert_extension(&mut self, value: impl Send + Sync + 'static) {
        self.context.extensions.push(Arc::new(value));
    }

    pub(super) async fn run(self) -> Result<Option<Body>, Failure> {
        (self.run)(self.request, self.context).map_err(Failure::BadRequest)?.await
    }
}

/// The reply of a method that has succeeded, or the end of its stream. Only a method can make one.
#[derive(Debug)]
pub struct Answer(Option<Body>);

/// What is inside a layer: the inner layers, and then the method. Its future is ready when the call is over, which for a stream is
/// after the last item. A method's failure is an [`Error`](crate::Error) in the box, whose [`remote`](crate::Error::remote) is what the
/// caller will get.
#[derive(Clone, Debug)]
pub struct Next(BoxCloneSyncService<IncomingCall, Answer, BoxError>);

impl Next {
    /// The layers come outermost first.
    pub(super) fn of(layers: &[Wrap]) -> Self {
        let methods = tower::service_fn(async |call: IncomingCall| call.run().await.map(Answer).map_err(boxed));
        layers.iter().rev().fold(Self(BoxCloneSyncService::new(methods)), |inner, wrap| wrap(inner))
    }

    pub(super) fn wrap_in<L>(layer: L) -> Wrap
    where
        L: Layer<Self> + Send + Sync + 'static,
        L::Service: tower::Service<IncomingCall, Response = Answer, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + Sync
            + 'static,
    {
        Arc::new(move |inner| Self(BoxCloneSyncService::new(layer.layer(inner).map_err(Into::into))))
    }

    pub(super) fn run(self, call: IncomingCall) -> Running {
        Box::pin(async { self.0.oneshot(call).await.map(|Answer(reply)| reply).map_err(unboxed) })
    }
}

impl tower::Service<IncomingCall> for Next {
    type Response = Answer;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Answer, BoxError>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, call: IncomingCall) -> Self::Future {
        self.0.call(call)
    }
}

/// A request or a reply that did not suit, on its way out through the layers.
#[derive(Debug)]
struct Unsuited(Failure);

impl fmt::Display for Unsuited {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Failure::Threw(thrown) => thrown.fmt(out),
            Failure::BadRequest(why) => write!(out, "the request cannot be read: {why}"),
            Failure::BadReply(why) => write!(out, "the reply cannot be sent: {why}"),
        }
    }
}

impl std::error::Error for Unsuited {}

fn boxed(failure: Failure) -> BoxError {
    match failure {
        Failure::Threw(thrown) => thrown.into(),
        other => Box::new(Unsuited(other)),
    }
}

fn unboxed(error: BoxError) -> Failure {
    error.downcast::<Unsuited>().map_or_else(|error| Failure::Threw(MethodError::from(error).0), |unsuited| unsuited.0)
}

impl fmt::Debug for IncomingCall {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "IncomingCall({:?})", self.context.method())
    }
}
