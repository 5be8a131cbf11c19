use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{SetOnce, broadcast};

use super::background::{Background, CLOSE_TIME, Signal};
use super::call::Call;
use super::carrier::Session;
use super::dialling::{Dialler, DiallingEnd, PeerEvent, list_of};
use super::items::Items;
use super::method::MethodName;
use super::peer_table::{PeerOwner, Retirement};
use super::waiting::wait;
use crate::calls::{self, CallCounts, Client, Headers, SessionId, Totals};
use crate::channels::{Frame, FrameLimit, Open, Outbox};
use crate::control::timeout_while_running;
use crate::error::closed;
use crate::protocol::{Pattern, Ticket};
use crate::topics::LeavingCause;
use crate::{Address, ConnectOptions, Error, Manager, Result, TlsOptions, ToAddresses};

/// An [`RpcClient`]'s counters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientStats {
    /// The calls that no server has been given yet.
    pub waiting: usize,
    /// A server that was left out is here while it has calls.
    pub servers: Vec<ServerStatus>,
}

/// One server, as its client sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerStatus {
    /// Where it is, or is being dialled.
    pub address: Address,
    /// Whether it has a connection.
    pub is_connected: bool,
    /// It is connected, and has not said that it is not ready.
    pub is_ready: bool,
    /// Why it is not connected.
    pub last_error: Option<Error>,
    /// They go on across its connections.
    pub calls: CallCounts,
}

/// Calls [`RpcServer`](crate::RpcServer)s, in Rust or in Node.js. Clones are handles to the same client, and dropping
/// the last closes it in the background.
///
/// Calls run side by side, each on a ready server with few under way. A server that fails its calls quickly gets no more than
/// its equal share, and a slow one gets less. Lost servers are redialled. With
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
    dialler: Arc<Dialler<ClientEnd>>,
    background: Arc<Background>,
    headers: Option<Arc<dyn Fn() -> Headers + Send + Sync>>,
}

impl RpcClient {
    /// Connects to one server. Several addresses are its rails. Dropping the future gives the dial up.
    pub async fn connect(
        manager: &Manager,
        server: impl ToAddresses,
        options: impl Into<ConnectOptions>,
    ) -> Result<Self> {
        Self::open(manager, list_of([server])?, false, options.into()).await
    }

    /// Spreads calls over several servers. Returns once one is connected. Dropping the future gives the dials up.
    ///
    /// A host name stands for every address that it has. It is looked up again every 5 s, and after a failure. A failed lookup keeps
    /// the servers that are known. Two addresses of one server count once.
    pub async fn connect_to_all(
        manager: &Manager,
        servers: impl IntoIterator<Item = impl ToAddresses>,
        options: impl Into<ConnectOptions>,
    ) -> Result<Self> {
        Self::open(manager, list_of(servers)?, true, options.into()).await
    }

    async fn open(
        manager: &Manager,
        list: Vec<Vec<Address>>,
        expands_names: bool,
        options: ConnectOptions,
    ) -> Result<Self> {
        let (dialler, background) = Dialler::connect(Arc::default(), manager, list, expands_names, options).await?;
        Ok(Self { dialler, background: background.into(), headers: None })
    }

    fn client(&self) -> &Arc<Mutex<Client>> {
        &self.dialler.end.client
    }

    /// Has this handle, and its clones, send headers with every call, below the call's own. `headers` is asked for each call.
    #[must_use]
    pub fn with_headers<H, N, V>(self, headers: impl Fn() -> H + Send + Sync + 'static) -> Self
    where
        H: IntoIterator<Item = (N, V)>,
        N: Into<String>,
        V: Into<String>,
    {
        let owned = move || headers().into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self { headers: Some(Arc::new(owned)), ..self }
    }

    /// Calls a method that returns one value. Dropping the future cancels the call.
    pub async fn call<R: DeserializeOwned>(&self, method: &str, request: &(impl Serialize + ?Sized)) -> Result<R> {
        self.method(method).call(request).await
    }

    /// Calls a method that streams its reply.
    pub fn stream<I: DeserializeOwned>(&self, method: &str, request: &(impl Serialize + ?Sized)) -> Result<Items<I>> {
        self.method(method).stream(request)
    }

    /// Prepares a call of a declared [`Method`](crate::Method). With a bare name, it is for a call that has options, or that streams
    /// its request.
    pub fn method<'a, Declared>(&'a self, method: impl MethodName<'a, Declared>) -> Call<'a, Declared> {
        Call::new(
            self.client(),
            method.into_name(),
            self.headers.as_ref().map_or_else(Headers::new, |headers| headers()),
        )
    }

    /// The servers that are connected, and are not closing.
    pub fn servers(&self) -> Vec<Address> {
        self.client().lock().servers().cloned().collect()
    }

    /// Dials the servers that are new. One that is left out finishes its calls and is then closed, so no call fails. Host names are
    /// as in [`connect_to_all`](Self::connect_to_all). With an empty list, calls wait as they do while no server is connected.
    pub fn set_servers(&self, servers: impl IntoIterator<Item = impl ToAddresses>) -> Result<()> {
        let list = list_of(servers)?;
        self.client().lock().has_empty_list = list.is_empty();
        self.dialler.set_peers(list);
        Ok(())
    }

    /// What becomes of its servers from now on. A reader that is 1,024 behind is told that it has lagged.
    pub fn events(&self) -> broadcast::Receiver<PeerEvent> {
        self.dialler.events.subscribe()
    }

    /// Its counters, and the state of each server.
    pub fn stats(&self) -> ClientStats {
        let (mut servers, mut places) = (Vec::new(), HashMap::new());
        let peers = self.dialler.peers();
        for peer in &peers {
            places.extend(peer.state.as_ref().map(|totals| (Arc::as_ptr(totals), servers.len())));
            let (address, last_error) = (peer.address.clone(), peer.last_error.clone());
            let calls = peer.state.as_ref().map(|totals| totals.counts()).unwrap_or_default();
            servers.push(ServerStatus { address, is_connected: false, is_ready: false, last_error, calls });
        }
        let client = self.client().lock();
        for session in client.sessions().filter(|session| !session.is_draining() || session.calls().next().is_some()) {
            let place = *places.entry(Arc::as_ptr(&session.totals)).or_insert_with(|| {
                let (address, calls) = (session.address.clone(), session.totals.counts());
                servers.push(ServerStatus { address, is_connected: true, is_ready: false, last_error: None, calls });
                servers.len() - 1
            });
            let server = &mut servers[place];
            session.add_calls_under_way(&mut server.calls);
            server.is_connected |= !session.is_draining();
            server.is_ready |= !session.is_draining() && session.is_ready;
        }
        ClientStats { waiting: client.waiting_calls(), servers }
    }

    /// As [`Listener::set_secure_context`](crate::Listener::set_secure_context), for the connections that it dials from now on.
    pub fn set_secure_context(&self, tls: TlsOptions) -> Result<()> {
        self.dialler.set_secure_context(tls)
    }

    /// Takes no new calls, and waits for those under way, for 10 s at most. If the future is dropped, those calls go on,
    /// and the connections close with the last handle.
    pub async fn close(&self) {
        self.close_within(CLOSE_TIME).await;
    }

    /// The same, with another limit. Then the rest fail with [`Closed`](crate::ErrorKind::Closed). Dropping the future calls
    /// that off.
    pub async fn close_within(&self, limit: Duration) {
        let is_idle =
            timeout_while_running(limit, wait(|waker| self.client().lock().poll_close(waker))).await.is_some();
        self.client().lock().abort_all(&closed("the client was closed before the call had finished"));
        self.background.close(if is_idle { limit } else { Duration::ZERO }).await;
    }
}

#[derive(Default)]
struct ClientEnd {
    client: Arc<Mutex<Client>>,
}

impl PeerOwner for ClientEnd {
    type State = Arc<Totals>;

    fn add_peer(&self) -> Arc<Totals> {
        Arc::default()
    }

    fn leave_peer(&self, server: &Arc<Totals>, _: LeavingCause) {
        self.client.lock().leave(server, Instant::now());
    }
}

impl DiallingEnd for ClientEnd {
    type Session = ClientSession;
    const PATTERN: Pattern = Pattern::Calls;
    const FRAME_LIMIT: FrameLimit = calls::frame_limit;

    fn add_session(
        self: &Arc<Self>,
        server: &Arc<Totals>,
        address: &Address,
        outbox: Outbox,
        open: Open,
        retired: Arc<SetOnce<Retirement>>,
    ) -> Result<ClientSession> {
        let id = self.client.lock().add_session(address, server.clone(), outbox, open, Instant::now())?;
        Ok(ClientSession { id, client: self.client.clone(), retired })
    }

    fn handle_dial_error(&self, error: &Error) {
        self.client.lock().last_error = Some(error.clone());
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
    retired: Arc<SetOnce<Retirement>>,
}

impl Session for ClientSession {
    const ANSWERS_FRAMES: bool = true;

    fn handle_frames(&self, frames: impl Iterator<Item = Frame>, _: Option<Instant>) -> Result<()> {
        let (mut client, now) = (self.client.lock(), Instant::now());
        for frame in frames {
            client.handle_frame(self.id, frame, now)?;
        }
        if client.is_draining(self.id) {
            self.retired.set(closed("the server is closing").into()).ok();
        }
        Ok(())
    }

    fn handle_sent(&self, tickets: &[Ticket]) {
        self.client.lock().handle_sent(self.id, tickets);
    }

    fn handle_close(&self, error: Option<&Error>) {
        let error = error.cloned().unwrap_or_else(|| closed("the server has closed it"));
        self.client.lock().handle_close(self.id, &error, Instant::now());
        self.retired.set(error.into()).ok();
    }
}

impl fmt::Debug for RpcClient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("RpcClient").field(&self.servers()).finish()
    }
}
