use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::admitting::Admitter;
use super::listen_options::OnRejection;
use super::runtime::Runtime;
use super::{Caller, Connection, ListenOptions};
use crate::control::{self, CallerLimits, Control, ListenerEvent, Listening};
use crate::error::closed;
use crate::{Address, Result, TlsOptions};

/// Takes callers. Dropping it stops listening, and leaves open the connections that have been accepted.
pub struct Listener(pub(super) Arc<ListenerInner>);

/// Shared only with a manager that is closing.
pub(super) struct ListenerInner {
    pub runtime: Arc<Runtime>,
    pub opened: Listening,
    admitter: Option<Admitter>,
    on_rejection: Option<OnRejection>,
    is_closed: Mutex<bool>,
}

impl Listener {
    pub(super) async fn open(
        runtime: &Arc<Runtime>,
        addresses: Vec<Address>,
        options: ListenOptions,
        is_mesh: bool,
    ) -> Result<Self> {
        let ListenOptions { connection, max_connections, admit, on_rejection } = options;
        let limits =
            CallerLimits { max_connections: max_connections.unwrap_or(usize::MAX), asks_host: admit.is_some() };
        let (owner, admitter) = (runtime.clone(), admit.map(Admitter::new));
        let open = async move {
            let opened = control::listen(owner.control(), addresses, connection, limits, is_mesh).await?;
            let inner = Arc::new(ListenerInner {
                runtime: owner.clone(),
                opened,
                admitter,
                on_rejection,
                is_closed: false.into(),
            });
            owner.registry.add_listener(inner.opened.id, Arc::<ListenerInner>::downgrade(&inner));
            Ok(Self(inner))
        };
        runtime.open_in_background(open).await
    }

    /// Where it listens, with the port that was picked. The provider is `auto` if it takes both verbs and tcp callers.
    pub fn address(&self) -> &Address {
        &self.addresses()[0]
    }

    /// The address of each rail.
    pub fn addresses(&self) -> &[Address] {
        &self.0.opened.addresses
    }

    /// The next connection. Dropping the future loses none. Callers that fail their handshake go to
    /// [`on_rejection`](ListenOptions::on_rejection) and to the log.
    pub async fn accept(&self) -> Result<Connection> {
        let ListenerInner { runtime, opened, admitter, on_rejection, is_closed } = &*self.0;
        loop {
            let next = |control: &mut Control| {
                let mut is_closed = is_closed.lock();
                let event = control.listeners.next_event(opened.id).or(is_closed.then_some(ListenerEvent::Closed))?;
                *is_closed |= matches!(event, ListenerEvent::Closed);
                Some(event)
            };
            match opened.signal.until(|| runtime.control().with(next).transpose()).await? {
                ListenerEvent::Connection(id) => return Connection::new(runtime, id),
                ListenerEvent::Caller { handshake, remote, metadata, certificate } => {
                    if let Some(admitter) = admitter {
                        admitter.decide(runtime, handshake, Caller { remote_address: remote, metadata, certificate });
                    }
                }
                ListenerEvent::Rejected(error) => {
                    if let Some(on_rejection) = on_rejection {
                        catch_unwind(AssertUnwindSafe(|| on_rejection(error))).ok();
                    }
                }
                ListenerEvent::Closed => return Err(closed("the listener is closed").at(self.address())),
            }
        }
    }

    /// Renews the certificates, for connections from now on. Open connections go on. The parts that `tls` leaves out stay as they are.
    /// If a part cannot be used, it fails and changes nothing.
    pub fn set_secure_context(&self, tls: TlsOptions) -> Result<()> {
        control::renew_certificates(self.0.runtime.control(), self.0.opened.id, tls)
    }

    /// Takes no more connections, and lets those that it has go on resuming. `accept` fails once they have closed.
    pub(crate) fn drain(&self) {
        self.0.runtime.control().update(|control| control.drain_listener(self.0.opened.id)).ok();
    }

    /// Stops listening, and returns when the port is free. If the future is dropped, it has stopped all the same.
    ///
    /// Connections that nobody has accepted are closed. The others can resume no more, so close those first.
    pub async fn close(&self) {
        self.stop_and_accept_rest().await;
    }

    pub(super) async fn stop_and_accept_rest(&self) -> Vec<Connection> {
        self.0.runtime.control().update(|control| control.stop_listening(self.0.opened.id)).ok();
        let mut rest = Vec::new();
        while let Ok(connection) = self.accept().await {
            rest.push(connection);
        }
        self.0.admitter.iter().for_each(Admitter::cancel_all);
        rest
    }
}

impl Drop for ListenerInner {
    fn drop(&mut self) {
        self.runtime.registry.remove_listener(self.opened.id);
        self.runtime.control().update(|control| control.release_listener(self.opened.id)).ok();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Listener({})", self.address())
    }
}
