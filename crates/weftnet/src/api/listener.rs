use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Connection;
use super::runtime::{Runtime, Subject};
use crate::driver::Listening;
use crate::engine::{Admission, Engine, ListenerEvent};
use crate::error::closed;
use crate::{Address, ConnectionOptions, Result};

type Admit = Arc<dyn Fn(&Caller) -> bool + Send + Sync>;

/// Who asks to be admitted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Caller {
    /// Where it dials from.
    pub remote_address: Address,
    /// Its [`metadata`](ConnectionOptions::metadata).
    pub metadata: Vec<u8>,
    /// The certificate that it has proved, as DER, if the listener has a [`ca`](crate::TlsOptions::ca).
    pub certificate: Option<Vec<u8>>,
}

/// Settings for listening.
#[derive(Clone, Default)]
pub struct ListenOptions {
    pub(crate) connection: ConnectionOptions,
    max_connections: Option<usize>,
    admit: Option<Admit>,
}

impl From<ConnectionOptions> for ListenOptions {
    fn from(connection: ConnectionOptions) -> Self {
        Self { connection, ..Self::default() }
    }
}

impl ListenOptions {
    /// Callers past this many open connections are rejected.
    pub fn max_connections(self, most: usize) -> Self {
        Self { max_connections: Some(most), ..self }
    }

    /// Decides on each caller by its address and metadata, once it has proved the secret. This runs inside
    /// [`Listener::accept`], so callers wait until that is called. If it panics, the caller is turned down.
    pub fn admit(self, admit: impl Fn(&Address, &[u8]) -> bool + Send + Sync + 'static) -> Self {
        self.admit_caller(move |caller| admit(&caller.remote_address, &caller.metadata))
    }

    /// As [`admit`](Self::admit), and in its place, with the caller's certificate too.
    pub fn admit_caller(self, admit: impl Fn(&Caller) -> bool + Send + Sync + 'static) -> Self {
        Self { admit: Some(Arc::new(admit)), ..self }
    }
}

/// Takes callers. Dropping it stops listening, and leaves open the connections that have been accepted.
pub struct Listener {
    pub(super) runtime: Arc<Runtime>,
    pub(super) opened: Listening,
    signal: Arc<Notify>,
    admit: Option<Admit>,
    is_closed: Mutex<bool>,
}

impl Listener {
    pub(super) async fn open(
        runtime: &Arc<Runtime>,
        addresses: Vec<Address>,
        options: ListenOptions,
        is_mesh: bool,
    ) -> Result<Self> {
        let ListenOptions { connection, max_connections, admit } = options;
        let admission =
            Admission { max_connections: max_connections.unwrap_or(usize::MAX), asks_host: admit.is_some() };
        let owner = runtime.clone();
        let open = async move {
            let opened = owner.driver().listen(addresses, connection, admission, is_mesh).await?;
            Ok(Self {
                signal: owner.subscribe(Subject::Listener(opened.id)),
                runtime: owner,
                opened,
                admit,
                is_closed: false.into(),
            })
        };
        runtime.in_background(open).await
    }

    /// Where it listens, with the port that was picked. The provider is `auto` if it takes both verbs and tcp callers.
    pub fn address(&self) -> &Address {
        &self.opened.addresses[0]
    }

    /// The address of each rail.
    pub fn addresses(&self) -> &[Address] {
        &self.opened.addresses
    }

    /// The next connection. Callers that fail their handshake are logged through `tracing`.
    pub async fn accept(&self) -> Result<Connection> {
        loop {
            let next = |engine: &mut Engine| {
                let mut is_closed = self.is_closed.lock();
                let event = engine.next_listener_event(self.opened.id).or(is_closed.then_some(ListenerEvent::Closed))?;
                *is_closed |= matches!(event, ListenerEvent::Closed);
                Some(event)
            };
            match self.runtime.until_without_polling(&self.signal, next).await? {
                ListenerEvent::Connection(id) => return Connection::new(&self.runtime, id),
                ListenerEvent::Caller { link, remote, metadata, certificate } => {
                    let caller = Caller { remote_address: remote, metadata, certificate };
                    let admits = || self.admit.as_ref().is_none_or(|admit| admit(&caller));
                    let is_admitted = catch_unwind(AssertUnwindSafe(admits)).unwrap_or(false);
                    self.runtime.with_engine(|engine| engine.decide(link, is_admitted))?;
                }
                ListenerEvent::Rejected(_) => {}
                ListenerEvent::Closed => return Err(closed("the listener is closed").at(self.address())),
            }
        }
    }

    /// Takes no more connections, and lets those that it has go on resuming. `accept` fails once they have closed.
    pub(crate) fn drain(&self) {
        self.runtime.with_engine(|engine| engine.drain_listener(self.opened.id)).ok();
    }

    /// Stops listening, and returns when the port is free. Connections that nobody has accepted are closed. The others can resume no
    /// more, so close those first.
    pub async fn close(&self) {
        self.runtime.with_engine(|engine| engine.stop_listening(self.opened.id)).ok();
        while self.accept().await.is_ok() {}
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.runtime.unsubscribe(Subject::Listener(self.opened.id));
        self.runtime.with_engine(|engine| engine.release_listener(self.opened.id)).ok();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Listener({})", self.address())
    }
}
