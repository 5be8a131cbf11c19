use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use slab::Slab;

use super::background::{Background, CLOSE_TIME, Signal, current_runtime};
use super::carrier::{Carrier, Opening, Session};
use super::items::CallEnd;
use super::listening::serve_callers;
use super::service::{CallContext, Incoming, Method, Service, aborted};
use super::waiting::try_wait;
use crate::calls::{self, CallKey, Failure, MAX_CONCURRENT_CALLS, Server, ServerTerms, Started};
use crate::channels::{Body, Frame, Outbox, Wait};
use crate::error::check_range;
use crate::protocol::{Pattern, Ticket};
use crate::{Address, Caller, Error, ListenOptions, Manager, RemoteError, Result, ToAddresses};

/// Settings for an [`RpcServer`]. `max_message_size` limits each value that it accepts.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServeOptions {
    listening: ListenOptions,
    max_concurrent_calls: Option<usize>,
}

impl<T: Into<ListenOptions>> From<T> for ServeOptions {
    fn from(listening: T) -> Self {
        Self { listening: listening.into(), max_concurrent_calls: None }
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
}

/// How the close of an [`RpcServer`] went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloseReport {
    /// How many calls it gave up when its time ran out.
    pub aborted_calls: usize,
}

/// The server's end of each connection.
#[derive(Default)]
struct Connections {
    servers: Mutex<Slab<Arc<Mutex<Server>>>>,
    aborted_calls: AtomicUsize,
}

impl Connections {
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
    connections: Arc<Connections>,
    background: Background,
}

impl RpcServer {
    /// Listens. Several addresses are the rails of one server. Dropping the future leaves nothing open.
    pub async fn listen(
        manager: &Manager,
        address: impl ToAddresses,
        service: Service,
        options: impl Into<ServeOptions>,
    ) -> Result<Self> {
        let (ServeOptions { mut listening, max_concurrent_calls: limit }, runtime) =
            (options.into(), current_runtime()?);
        check_range("`max_concurrent_calls`", limit.unwrap_or(1), 1, MAX_CONCURRENT_CALLS)?;
        let methods = service.into_methods()?;
        let mut opening = Opening::new(&mut listening.connection, Pattern::Calls, calls::frame_limit)?;
        let names: Vec<_> = methods.keys().map(String::as_str).collect();
        opening.open.additions = calls::server_additions(limit, &names)?.into();
        let methods: Arc<[Method]> = methods.into_values().collect();
        let terms = ServerTerms::new(methods.iter().map(|method| method.streams), limit, opening.open.max_bytes);
        let listener = manager.listen(address, listening).await?;
        let addresses = listener.addresses().to_vec();
        let connections = Arc::<Connections>::default();
        let (for_callers, for_close, address) = (connections.clone(), connections.clone(), addresses[0].clone());
        let mut background = Background::spawn(runtime, CLOSE_TIME, |closing| {
            serve_callers(listener, opening, closing.clone(), move |carrier, open| {
                let server = Server::new(terms, Outbox::new(carrier.link.clone()), open.max_bytes);
                serve(carrier, server, for_callers, methods, closing)
            })
        });
        background.on_give_up = Arc::new(move || for_close.handle_give_up(&address));
        Ok(Self { addresses, connections, background })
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
        CloseReport { aborted_calls: self.connections.aborted_calls.load(Relaxed) }
    }
}

async fn serve(
    carrier: Carrier,
    server: Server,
    connections: Arc<Connections>,
    methods: Arc<[Method]>,
    closing: Signal,
) {
    let (server, connection) = (Arc::new(Mutex::new(server)), &carrier.link.connection);
    let key = connections.servers.lock().insert(server.clone());
    scopeguard::defer!(connections.servers.lock().remove(key););
    let caller = Caller {
        remote_address: connection.remote_address().clone(),
        metadata: connection.peer_metadata().into(),
        certificate: connection.peer_certificate().map(Vec::from),
    };
    let mut running =
        std::pin::pin!(carrier.run(ServerSession { server: server.clone(), methods, caller: caller.into() }));
    tokio::select! {
        () = &mut running => return,
        () = closing.wait() => server.lock().drain(),
    }
    running.await;
}

struct ServerSession {
    server: Arc<Mutex<Server>>,
    methods: Arc<[Method]>,
    caller: Arc<Caller>,
}

impl Session for ServerSession {
    const ANSWERS_FRAMES: bool = true;

    fn handle_frames(&self, frames: impl Iterator<Item = Frame>) -> Result<()> {
        let now = Instant::now();
        for frame in frames {
            let started = self.server.lock().handle_frame(frame, now)?;
            if let Some(started) = started {
                let call = ServedCall { server: self.server.clone(), key: started.key };
                tokio::spawn(call.run(self.methods[started.method].clone(), started, self.caller.clone()));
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
    async fn run(self, method: Method, Started { head, request, deadline, abort, .. }: Started, caller: Arc<Caller>) {
        let incoming = Incoming { call: Arc::new(self.clone()), value: (!head.streams_request).then_some(request) };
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
            let headers = head.decode_headers().map_err(Failure::BadRequest)?;
            let context = CallContext { caller, headers, deadline, abort: abort.clone() };
            let mut running = (method.run)(incoming, context).map_err(Failure::BadRequest)?;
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
