use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::watch;
use tracing::Instrument;

use super::background::{Background, CLOSE_TIME, Signal, current_runtime};
use super::call_context::{CallContext, aborted};
use super::carrier::{Carrier, Opening, Session};
use super::items::CallEnd;
use super::layers::{IncomingCall, Next};
use super::listening::{renew_certificates, serve_callers};
use super::request::Incoming;
use super::service::{Handler, Handlers, Service};
use super::waiting::try_wait;
use crate::calls::{self, CallCounts, CallKey, Failure, MAX_CONCURRENT_CALLS, Server, ServerTerms, Started};
use crate::channels::{Body, Frame, Open, Outbox, Wait};
use crate::error::check_range;
use crate::protocol::{Pattern, Ticket};
use crate::{Address, Caller, Error, ListenOptions, Listener, Manager, RemoteError, Result, TlsOptions, ToAddresses};

/// Settings for an [`RpcServer`]. `max_message_size` limits each value that it accepts.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServeOptions {
    listening: ListenOptions,
    max_concurrent_calls: Option<usize>,
    starts_ready: bool,
}

impl<T: Into<ListenOptions>> From<T> for ServeOptions {
    fn from(listening: T) -> Self {
        Self { listening: listening.into(), max_concurrent_calls: None, starts_ready: true }
    }
}

impl Default for ServeOptions {
    fn default() -> Self {
        ListenOptions::default().into()
    }
}

impl ServeOptions {
    /// How many methods may run for one connection, from 1 to 65,536. Further calls wait at the caller. Without it, each
    /// method has a limit of its own, so that none shuts out another: 1,024 calls and 65,536 open streams.
    pub fn max_concurrent_calls(self, max_concurrent_calls: usize) -> Self {
        Self { max_concurrent_calls: Some(max_concurrent_calls), ..self }
    }

    /// Whether the server is ready from its first caller on, as it is by default. See [`RpcServer::set_ready`].
    pub fn ready(self, starts_ready: bool) -> Self {
        Self { starts_ready, ..self }
    }
}

/// How the close of an [`RpcServer`] went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloseReport {
    /// How many calls it gave up when its time ran out.
    pub aborted_calls: usize,
}

/// An [`RpcServer`]'s counters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStats {
    /// Its open connections.
    pub clients: usize,
    /// Each method's calls, by its name.
    pub methods: BTreeMap<String, CallCounts>,
}

struct Shared {
    handlers: Handlers,
    terms: Arc<ServerTerms>,
    /// It never marks a change as seen. So each connection's clone sees one if the readiness may differ from that in its OPEN.
    readiness: watch::Receiver<bool>,
    /// The server's end of each connection.
    servers: Mutex<Slab<Arc<Mutex<Server>>>>,
    aborted_calls: AtomicUsize,
}

impl Shared {
    async fn serve(self: Arc<Self>, carrier: Carrier, open: Open, closing: Signal) {
        let server =
            Arc::new(Mutex::new(Server::new(self.terms.clone(), Outbox::new(carrier.link.clone()), open.max_bytes)));
        let (key, connection) = (self.servers.lock().insert(server.clone()), &carrier.link.connection);
        scopeguard::defer!(self.servers.lock().remove(key););
        let caller = Caller {
            remote_address: connection.remote_address().clone(),
            metadata: connection.peer_metadata().into(),
            certificate: connection.peer_certificate().map(Vec::from),
        };
        let tell_readiness = async {
            let mut readiness = self.readiness.clone();
            while readiness.changed().await.is_ok() {
                let is_ready = *readiness.borrow_and_update();
                server.lock().send_ready(is_ready);
            }
        };
        let drain = async {
            closing.wait().await;
            server.lock().drain();
        };
        tokio::select! {
            biased;
            () = carrier.run(ServerSession { server: server.clone(), shared: self.clone(), caller: caller.into() }) => {}
            _ = async { tokio::join!(tell_readiness, drain, std::future::pending::<()>()) } => {}
        }
    }

    fn handle_give_up(&self, address: &Address) {
        let aborted_calls = self.servers.lock().iter().map(|(_, server)| server.lock().count_unanswered()).sum();
        let reported = self.aborted_calls.fetch_max(aborted_calls, Relaxed);
        if aborted_calls > reported {
            tracing::warn!(%address, aborted_calls, "a server's close ran out of time");
        }
    }
}

/// Serves a [`Service`] to any number of [`RpcClient`](crate::RpcClient)s, in Rust or in Node.js, from tasks on the
/// current tokio runtime. Dropping it closes it in the background.
///
/// ```
/// use weftnet::{ConnectOptions, Manager, RpcClient, RpcServer, ServeOptions, Service};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> weftnet::Result<()> {
/// let manager = Manager::new(Default::default())?;
/// let service = Service::new().method("add", async |(a, b): (f64, f64), _| Ok(a + b));
/// let server = RpcServer::listen(&manager, "127.0.0.1:0", service, ServeOptions::default()).await?;
///
/// let client = RpcClient::connect(&manager, server.address(), ConnectOptions::default()).await?;
/// let sum: f64 = client.call("add", &(1, 2)).await?;
/// assert_eq!(sum, 3.0);
/// server.close().await;
/// # Ok(())
/// # }
/// ```
pub struct RpcServer {
    addresses: Vec<Address>,
    shared: Arc<Shared>,
    is_ready: watch::Sender<bool>,
    listener: Weak<Listener>,
    background: Background,
}

impl RpcServer {
    /// Listens. Several addresses are the rails of one server. Dropping the future leaves nothing open.
    pub async fn listen(
        manager: &Manager,
        address: impl ToAddresses,
        service: Service<impl Clone + Send + Sync + 'static>,
        options: impl Into<ServeOptions>,
    ) -> Result<Self> {
        let (ServeOptions { mut listening, max_concurrent_calls: limit, starts_ready }, runtime) =
            (options.into(), current_runtime()?);
        check_range("`max_concurrent_calls`", limit.unwrap_or(1), 1, MAX_CONCURRENT_CALLS)?;
        let handlers = service.into_handlers()?;
        let opening = Opening::new(&mut listening.connection, Pattern::Calls, calls::frame_limit)?;
        let names: Vec<_> = handlers.methods.iter().map(|method| &*method.name).collect();
        let opening_with =
            |is_ready| calls::server_additions(limit, &names, is_ready).map(|it| opening.with_additions(it));
        let openings = [opening_with(false)?, opening_with(true)?];
        let terms =
            ServerTerms::new(handlers.methods.iter().map(|method| method.streams), limit, opening.open.max_bytes);
        let listener = Arc::new(manager.listen(address, listening).await?);
        let (addresses, weak_listener) = (listener.addresses().to_vec(), Arc::downgrade(&listener));
        let (is_ready, readiness) = watch::channel(starts_ready);
        let shared =
            Arc::new(Shared { handlers, terms, readiness, servers: Mutex::default(), aborted_calls: 0.into() });
        let (for_opening, for_callers, for_close, address) =
            (shared.clone(), shared.clone(), shared.clone(), addresses[0].clone());
        let mut background = Background::spawn(runtime, CLOSE_TIME, |closing| {
            let opening = move || openings[usize::from(*for_opening.readiness.borrow())].clone();
            serve_callers(listener, opening, closing.clone(), move |carrier, open| {
                for_callers.serve(carrier, open, closing)
            })
        });
        background.on_give_up = Arc::new(move || for_close.handle_give_up(&address));
        Ok(Self { addresses, shared, is_ready, listener: weak_listener, background })
    }

    /// While it is false, clients that have a ready server send this one no new call, and `weftnet probe` exits 1. It starts true,
    /// unless [`ServeOptions::ready`] says otherwise.
    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.send_if_modified(|current| std::mem::replace(current, is_ready) != is_ready);
    }

    /// Its open connections, and each method's calls since it began to listen.
    pub fn stats(&self) -> ServerStats {
        let (servers, mut counts) = (self.shared.servers.lock(), self.shared.terms.totals());
        servers.iter().for_each(|(_, server)| server.lock().add_calls_under_way(&mut counts));
        let names = self.shared.handlers.methods.iter().map(|method| method.name.to_string());
        ServerStats { clients: servers.len(), methods: names.zip(counts).collect() }
    }

    /// As [`Listener::set_secure_context`].
    pub fn set_secure_context(&self, tls: TlsOptions) -> Result<()> {
        renew_certificates(&self.listener, tls)
    }

    /// Where it listens, with the port that was picked.
    pub fn address(&self) -> &Address {
        &self.addresses[0]
    }

    /// The address of each rail.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Takes no new calls, and waits for those under way, for 10 s at most. Clients with another server see no call fail.
    /// If the future is dropped, the close goes on with no deadline.
    pub async fn close(&self) -> CloseReport {
        self.close_within(CLOSE_TIME).await
    }

    /// As [`close`](Self::close), with another limit. Then the rest are aborted, and their callers get
    /// [`Reset`](crate::ErrorKind::Reset). Dropping the future calls that off.
    pub async fn close_within(&self, limit: Duration) -> CloseReport {
        self.background.close(limit).await;
        CloseReport { aborted_calls: self.shared.aborted_calls.load(Relaxed) }
    }
}

struct ServerSession {
    server: Arc<Mutex<Server>>,
    shared: Arc<Shared>,
    caller: Arc<Caller>,
}

impl Session for ServerSession {
    const ANSWERS_FRAMES: bool = true;

    fn handle_frames(&self, frames: impl Iterator<Item = Frame>, arrived_at: Option<Instant>) -> Result<()> {
        let (arrived_at, Handlers { methods, layers }) =
            (arrived_at.unwrap_or_else(Instant::now), &self.shared.handlers);
        for frame in frames {
            let started = self.server.lock().handle_frame(frame, arrived_at)?;
            if let Some(started) = started {
                let call = ServedCall { server: self.server.clone(), key: started.key };
                let (method, caller) = (methods[started.method].clone(), self.caller.clone());
                let span = tracing::info_span!("call", method = &*method.name, client = %caller.remote_address);
                tokio::spawn(call.run(started, method, layers.clone(), caller).instrument(span));
            }
        }
        Ok(())
    }

    fn handle_sent(&self, tickets: &[Ticket]) {
        self.server.lock().handle_sent(tickets);
    }

    fn handle_close(&self, _: Option<&Error>) {
        self.server.lock().handle_close();
    }
}

#[derive(Clone)]
struct ServedCall {
    server: Arc<Mutex<Server>>,
    key: CallKey,
}

impl ServedCall {
    async fn run(
        self,
        started: Started,
        Handler { name, run, .. }: Handler,
        layers: Option<Next>,
        caller: Arc<Caller>,
    ) {
        let Started { head, request, deadline, abort, .. } = started;
        let request = Incoming { call: Arc::new(self.clone()), value: (!head.streams_request).then_some(request) };
        let mut outcome = scopeguard::guard(None, |outcome| {
            let outcome = outcome.unwrap_or_else(|| Err(Failure::Threw(RemoteError::new("the method panicked"))));
            self.server.lock().finish(self.key, outcome, Instant::now());
        });
        // An aborted call is reported as that, whatever its outcome.
        let run_until_aborted = async {
            let started = try_wait(|waker| self.server.lock().poll_start(self.key, Instant::now(), waker)).await;
            if started.is_err() {
                return Ok(None);
            }
            let (headers, extensions) = (head.decode_headers().map_err(Failure::BadRequest)?, Vec::new());
            let context =
                CallContext { state: (), method: name, extensions, caller, headers, deadline, abort: abort.clone() };
            let mut running = match layers {
                Some(layers) => layers.run(IncomingCall { context, request, run }),
                None => run(request, context).map_err(Failure::BadRequest)?,
            };
            tokio::select! {
                biased;
                outcome = &mut running => outcome,
                // A method that waits for `aborted` gets to see why.
                _ = aborted(&abort, deadline) => tokio::select! {
                    biased;
                    outcome = running => outcome,
                    () = std::future::ready(()) => Ok(None),
                },
            }
        };
        *outcome = Some(run_until_aborted.await);
    }
}

impl CallEnd for ServedCall {
    fn poll_item(&self, waker: &Waker) -> Result<Wait<Option<Bytes>>> {
        self.server.lock().poll_item(self.key, Instant::now(), waker)
    }

    fn poll_send(&self, item: &Body, waker: &Waker) -> Result<Wait<()>> {
        self.server.lock().poll_send(self.key, item, Instant::now(), waker)
    }

    fn hold_request(&self, footprint: usize) {
        self.server.lock().hold_request(self.key, footprint);
    }

    fn cancel_send(&self) {
        self.server.lock().cancel_send(self.key);
    }
}

impl fmt::Debug for RpcServer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "RpcServer({})", self.address())
    }
}
