use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::background::{Background, CLOSE_TIME, Signal};
use super::carrier::Session;
use super::items::{CallEnd, ItemSender, Items, RequestSender};
use super::redialling::{self, Dialler};
use super::waiting::wait;
use crate::calls::{self, CallHead, CallId, Client, Headers, NewCall, SessionId};
use crate::channels::{Body, Frame, FrameLimit, Open, Outbox, Wait};
use crate::control::timeout_while_running;
use crate::error::closed;
use crate::protocol::{Pattern, Ticket};
use crate::value::encode_body;
use crate::{Address, ConnectOptions, Error, Manager, Result, ToAddresses};

/// Calls [`RpcServer`](crate::RpcServer)s, in Rust or in Node.js. Clones are handles to the same client, and dropping
/// the last closes it in the background.
///
/// Calls run side by side, each on the connected server with the fewest under way. Lost servers are redialled. With
/// none connected, a call waits for one until its timeout, or for 10 s if it has none. A call fails with
/// - [`Remote`](crate::ErrorKind::Remote) if the method did;
/// - [`NoMethod`](crate::ErrorKind::NoMethod) if there is none of that name and shape;
/// - [`Unavailable`](crate::ErrorKind::Unavailable) if it was never sent, as no server was connected in time;
/// - [`TimedOut`](crate::ErrorKind::TimedOut) if its own timeout passed otherwise;
/// - [`Overloaded`](crate::ErrorKind::Overloaded) if the server holds too many of its method's calls, so that it has not run;
/// - [`Protocol`](crate::ErrorKind::Protocol) if its reply is not of the type that was asked for;
/// - [`Reset`](crate::ErrorKind::Reset) if its connection was lost, and it may have run. A call that had not left goes
///   to another connection.
#[derive(Clone)]
pub struct RpcClient {
    client: Arc<Mutex<Client>>,
    background: Arc<Background>,
}

impl RpcClient {
    /// Connects to one server. Several addresses are its rails. Dropping the future gives the dial up.
    pub async fn connect(
        manager: &Manager,
        server: impl ToAddresses,
        options: impl Into<ConnectOptions>,
    ) -> Result<Self> {
        Self::connect_to_all(manager, [server], options).await
    }

    /// Spreads calls over several servers. Returns once one is connected. Dropping the future gives the dials up.
    pub async fn connect_to_all(
        manager: &Manager,
        servers: impl IntoIterator<Item = impl ToAddresses>,
        options: impl Into<ConnectOptions>,
    ) -> Result<Self> {
        let servers = servers.into_iter().map(|server| server.to_addresses()).collect::<Result<_>>()?;
        let dialler = Arc::new(ClientDialler::default());
        let background = redialling::connect(dialler.clone(), manager, servers, options.into()).await?;
        Ok(Self { client: dialler.client.clone(), background: background.into() })
    }

    /// Calls a method that returns one value. Dropping the future cancels the call.
    pub async fn call<R: DeserializeOwned>(&self, method: &str, request: &(impl Serialize + ?Sized)) -> Result<R> {
        self.method(method).call(request).await
    }

    /// Calls a method that streams its reply.
    pub fn stream<I: DeserializeOwned>(&self, method: &str, request: &(impl Serialize + ?Sized)) -> Result<Items<I>> {
        self.method(method).stream(request)
    }

    /// Prepares a call that has options, or that streams its request.
    pub fn method<'a>(&'a self, method: &'a str) -> Call<'a> {
        Call { client: &self.client, method, headers: Headers::new(), timeout: None, is_idempotent: false }
    }

    /// The servers that take its calls now.
    pub fn servers(&self) -> Vec<Address> {
        self.client.lock().servers().cloned().collect()
    }

    /// Takes no new calls, and waits for those under way, for 10 s at most. If the future is dropped, those calls go on,
    /// and the connections close with the last handle.
    pub async fn close(&self) {
        self.close_within(CLOSE_TIME).await;
    }

    /// The same, with another limit. Then the rest fail with [`Closed`](crate::ErrorKind::Closed). Dropping the future calls
    /// that off.
    pub async fn close_within(&self, limit: Duration) {
        let is_idle = timeout_while_running(limit, wait(|waker| self.client.lock().poll_close(waker))).await.is_some();
        self.client.lock().abort_all(&closed("the client was closed before the call had finished"));
        self.background.close(if is_idle { limit } else { Duration::ZERO }).await;
    }
}

/// A call that is being prepared.
#[must_use]
pub struct Call<'a> {
    client: &'a Arc<Mutex<Client>>,
    method: &'a str,
    headers: Headers,
    timeout: Option<Duration>,
    is_idempotent: bool,
}

impl Call<'_> {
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

    /// As [`RpcClient::call`]. Dropping the future cancels the call.
    pub async fn call<R: DeserializeOwned>(self, request: &(impl Serialize + ?Sized)) -> Result<R> {
        Reply(self.start(false, Some(request))?.into_items()).value().await
    }

    /// As [`RpcClient::stream`].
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
        let Self { client, method, headers, timeout, is_idempotent } = self;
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
        Ok(ClientCall { client: client.clone(), id, is_reader: true })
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
}

impl ClientCall {
    fn into_items<I: DeserializeOwned>(self) -> Items<I> {
        Items::new(Arc::new(self))
    }

    fn request_sender<Q: Serialize + ?Sized>(&self) -> RequestSender<Q> {
        let items = ItemSender::new(Arc::new(Self { client: self.client.clone(), id: self.id, is_reader: false }));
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
        if self.is_reader {
            self.client.lock().forget(self.id, Instant::now());
        }
    }
}

#[derive(Default)]
struct ClientDialler {
    client: Arc<Mutex<Client>>,
    stopped: Signal,
}

impl Dialler for ClientDialler {
    type Session = ClientSession;
    const PATTERN: Pattern = Pattern::Calls;
    const FRAME_LIMIT: FrameLimit = calls::frame_limit;

    fn add_session(
        self: &Arc<Self>,
        server: &Address,
        outbox: Outbox,
        open: Open,
        retired: Signal,
    ) -> Result<ClientSession> {
        let id = self.client.lock().add_session(server, outbox, open, Instant::now())?;
        Ok(ClientSession { id, client: self.client.clone(), retired })
    }

    fn handle_dial_error(&self, error: &Error) {
        self.client.lock().last_error = Some(error.clone());
    }

    fn stopped(&self) -> &Signal {
        &self.stopped
    }

    async fn run(&self, closing: Signal) {
        let winding_down = async {
            closing.wait().await;
            wait(|waker| self.client.lock().poll_close(waker)).await;
        };
        tokio::select! {
            () = winding_down => {}
            () = wait(|waker| self.client.lock().poll_timeouts(Instant::now(), waker)) => {}
        }
    }

    fn finish_sessions(&self) {
        self.client.lock().retire_all(Instant::now());
    }

    fn handle_tasks_ended(&self) {
        self.client.lock().abort_all(&closed("the client is closed"));
    }
}

struct ClientSession {
    client: Arc<Mutex<Client>>,
    id: SessionId,
    retired: Signal,
}

impl Session for ClientSession {
    const ANSWERS_FRAMES: bool = true;

    fn handle_frames(&self, frames: impl Iterator<Item = Frame>) -> Result<()> {
        let (mut client, now) = (self.client.lock(), Instant::now());
        for frame in frames {
            client.handle_frame(self.id, frame, now)?;
        }
        if client.is_draining(self.id) {
            self.retired.raise();
        }
        Ok(())
    }

    fn handle_sent(&self, tickets: &[Ticket]) {
        self.client.lock().handle_sent(self.id, tickets);
    }

    fn handle_close(&self, error: Option<&Error>) {
        self.client.lock().handle_close(self.id, error.unwrap_or(&closed("the server has closed it")), Instant::now());
        self.retired.raise();
    }
}

impl fmt::Debug for RpcClient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("RpcClient").field(&self.servers()).finish()
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Call({:?})", self.method)
    }
}
