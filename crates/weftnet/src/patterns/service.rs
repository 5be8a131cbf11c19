//! A server's methods, with their state and their layers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use tower::{BoxError, Layer};

use super::call_context::CallContext;
use super::items::{ItemSender, Items};
use super::layers::{Answer, IncomingCall, Next, Run, Running, Wrap};
use super::method::Method;
use super::request::{Incoming, Request};
use crate::calls::{Failure, MAX_METHODS};
use crate::error::check_range;
use crate::value::encode_body;
use crate::{Error, ErrorKind, MethodError, RemoteError, Result};

#[derive(Clone)]
pub(super) struct Handler {
    pub name: Arc<str>,
    pub streams: bool,
    pub run: Run,
}

/// A service that is ready to be served.
pub(super) struct Handlers {
    /// In the order of their names.
    pub methods: Box<[Handler]>,
    pub layers: Option<Next>,
}

/// The methods of an [`RpcServer`](crate::RpcServer). Each call runs as a task, in a `tracing` span named `call` that has its `method`
/// and its `client`. A request of the wrong type, or a panic, fails that call alone. When a caller gives its call up, the method's
/// future is dropped.
#[derive(Clone)]
#[must_use]
pub struct Service<S = ()> {
    state: S,
    methods: BTreeMap<Arc<str>, Handler>,
    layers: Vec<Wrap>,
    /// A name that has been given to two methods, which `listen` refuses.
    repeated_name: Option<Arc<str>>,
}

impl Default for Service {
    fn default() -> Self {
        Self::with_state(())
    }
}

impl Service {
    /// A service with no methods.
    pub fn new() -> Self {
        Self::default()
    }
}

impl<S: Clone + Send + Sync + 'static> Service<S> {
    /// A service whose methods find `state` in their [context](CallContext::state). Each call gets a clone, so this is usually an `Arc`.
    pub fn with_state(state: S) -> Self {
        Self { state, methods: BTreeMap::new(), layers: Vec::new(), repeated_name: None }
    }

    /// Adds a declared method that returns one value.
    pub fn handle<Q, R, F>(
        self,
        method: Method<Q, R>,
        handler: impl Fn(Q, CallContext<S>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Q: Request,
        R: Serialize,
        F: Future<Output = Result<R, MethodError>> + Send + 'static,
    {
        self.with_single(method.name(), handler)
    }

    /// Adds a declared method that streams its reply.
    pub fn handle_stream<Q, I, F>(
        self,
        method: Method<Q, Items<I>>,
        handler: impl Fn(Q, ItemSender<I>, CallContext<S>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Q: Request,
        I: Serialize,
        F: Future<Output = Result<(), MethodError>> + Send + 'static,
    {
        self.with_streaming(method.name(), handler)
    }

    /// Adds a method that returns one value, by its bare name.
    pub fn method<Q, R, F>(self, name: &str, method: impl Fn(Q, CallContext<S>) -> F + Send + Sync + 'static) -> Self
    where
        Q: Request,
        R: Serialize,
        F: Future<Output = Result<R, RemoteError>> + Send + 'static,
    {
        self.with_single(name, method)
    }

    /// Adds a method that streams its reply, by its bare name.
    pub fn stream<Q, I, F>(
        self,
        name: &str,
        method: impl Fn(Q, ItemSender<I>, CallContext<S>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        Q: Request,
        I: Serialize + ?Sized,
        F: Future<Output = Result<(), RemoteError>> + Send + 'static,
    {
        self.with_streaming(name, method)
    }

    /// Wraps every method in a tower layer, whether the method is added before or after. The layer that is added first is the
    /// outermost. A server makes one instance of each layer, so a limit holds for all of its methods and clients together.
    ///
    /// A layer refuses a call by failing. To give the caller a code, fail with a [`RemoteError`], which converts into the box.
    pub fn layer<L>(mut self, layer: L) -> Self
    where
        L: Layer<Next> + Send + Sync + 'static,
        L::Service: tower::Service<IncomingCall, Response = Answer, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + Sync
            + 'static,
    {
        self.layers.push(Next::wrap_in(layer));
        self
    }

    fn with_single<
        Q: Request,
        R: Serialize,
        E: Into<MethodError>,
        F: Future<Output = Result<R, E>> + Send + 'static,
    >(
        self,
        name: &str,
        handler: impl Fn(Q, CallContext<S>) -> F + Send + Sync + 'static,
    ) -> Self {
        self.with(name, false, move |incoming, context| {
            let running = handler(Q::of(incoming)?, context);
            Ok(Box::pin(async {
                encode_body(&running.await.map_err(threw)?, Vec::new()).map(Some).map_err(Failure::BadReply)
            }))
        })
    }

    fn with_streaming<
        Q: Request,
        I: Serialize + ?Sized,
        E: Into<MethodError>,
        F: Future<Output = Result<(), E>> + Send + 'static,
    >(
        self,
        name: &str,
        handler: impl Fn(Q, ItemSender<I>, CallContext<S>) -> F + Send + Sync + 'static,
    ) -> Self {
        self.with(name, true, move |incoming, context| {
            let items = ItemSender::new(incoming.call.clone());
            let running = handler(Q::of(incoming)?, items, context);
            Ok(Box::pin(async { running.await.map(|()| None).map_err(threw) }))
        })
    }

    fn with(
        mut self,
        name: &str,
        streams: bool,
        run: impl Fn(Incoming, CallContext<S>) -> Result<Running> + Send + Sync + 'static,
    ) -> Self {
        let (name, state) = (Arc::<str>::from(name), self.state.clone());
        let run = Arc::new(move |incoming, context: CallContext| run(incoming, context.with_state(state.clone())));
        let earlier = self.methods.insert(name.clone(), Handler { name, streams, run });
        self.repeated_name = self.repeated_name.or(earlier.map(|earlier| earlier.name));
        self
    }

    pub(super) fn into_handlers(self) -> Result<Handlers> {
        check_range("the number of methods", self.methods.len(), 0, MAX_METHODS)?;
        if let Some(name) = self.repeated_name {
            return Err(Error::new(ErrorKind::InvalidInput, format!("the service has two methods named {name:?}")));
        }
        let layers = (!self.layers.is_empty()).then(|| Next::of(&self.layers));
        Ok(Handlers { methods: self.methods.into_values().collect(), layers })
    }
}

fn threw(error: impl Into<MethodError>) -> Failure {
    Failure::Threw(error.into().0)
}

impl<S> fmt::Debug for Service<S> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Service").field(&self.methods.keys()).finish()
    }
}
