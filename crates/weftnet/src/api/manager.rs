use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::deadline::Deadline;
use super::registry::Entry;
use super::runtime::Runtime;
use super::{Connection, ListenOptions, Listener};
use crate::control;
use crate::{ConnectOptions, ManagerOptions, ManagerStats, Result, ToAddresses};

/// Owns devices, shared pools and a background thread, which last until it is closed, or until it and everything that it opened
/// have been dropped. Clones are handles to the same manager.
#[derive(Clone)]
pub struct Manager(pub(super) Arc<Runtime>);

impl Manager {
    /// Loads libfabric, if this is the first use, and starts the background thread.
    pub fn new(options: ManagerOptions) -> Result<Self> {
        crate::link::load()?;
        Runtime::start(options).map(Self)
    }

    fn shared() -> Result<Self> {
        static SHARED: Mutex<Weak<Runtime>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        let manager =
            shared.upgrade().map_or_else(|| Self::new(ManagerOptions::default()), |runtime| Ok(Self(runtime)))?;
        *shared = Arc::downgrade(&manager.0);
        Ok(manager)
    }

    /// Listens. Several addresses are the rails of one listener, and port 0 picks a free port. Dropping the future leaves
    /// nothing open.
    pub async fn listen(&self, address: impl ToAddresses, options: impl Into<ListenOptions>) -> Result<Listener> {
        Listener::open(&self.0, address.to_addresses()?, options.into(), false).await
    }

    /// Opens a new connection. Several addresses are its rails: traffic is spread over them, and it lives while any does.
    /// Dropping the future gives the dial up.
    pub async fn connect(&self, address: impl ToAddresses, options: impl Into<ConnectOptions>) -> Result<Connection> {
        let (runtime, addresses, options) = (self.0.clone(), address.to_addresses()?, options.into());
        self.0
            .open_in_background(async move {
                Connection::new(&runtime, control::connect(runtime.control(), addresses, options).await?)
            })
            .await
    }

    /// Its open connections that something has a handle to, those of meshes, calls and topics included.
    pub fn connections(&self) -> Vec<Connection> {
        self.0
            .registry
            .connections()
            .iter()
            .filter_map(Entry::handle)
            .map(Connection)
            .filter(Connection::is_open)
            .collect()
    }

    /// Closes every listener and connection gracefully, and waits for the connections that were dropped and are still
    /// closing. It fails if any of those closes does. Dials under way fail, and nothing can be opened afterwards.
    /// It gives back the manager's thread and descriptors. What had arrived can still be read afterwards.
    ///
    /// Close servers, clients, publishers and subscribers first, as this ends them without waiting for their calls or queues. If the
    /// future is dropped, the connections go on closing, and the listeners take no more callers.
    pub async fn close(&self) -> Result<()> {
        self.close_by(Deadline::UntilStalled).await
    }

    /// The same, but it destroys the connections that have not closed after this long. Dropping the future
    /// does not call that off for those that have been accepted.
    pub async fn close_within(&self, limit: Duration) -> Result<()> {
        self.close_by(Deadline::total(limit)).await
    }

    /// Returns once [`Self::close`] has been called.
    pub(crate) async fn closing(&self) {
        self.0.closing.wait().await;
    }

    async fn close_by(&self, deadline: Deadline) -> Result<()> {
        self.0.closing.set(()).ok();
        // They keep their ports for now, so that an outage does not cut a close short.
        self.listeners().for_each(|listener| listener.drain());
        let outcome = self.close_connections(deadline).await;
        // This adds the connections that nobody had accepted.
        for listener in self.listeners() {
            listener.close().await;
        }
        self.0.takes_no_connections.store(true, SeqCst);
        let outcome = outcome.and(self.close_connections(deadline).await);
        self.0.background.finish().await;
        outcome
    }

    fn listeners(&self) -> impl Iterator<Item = Listener> + use<> {
        self.0.registry.listeners().into_iter().map(Listener)
    }

    async fn close_connections(&self, deadline: Deadline) -> Result<()> {
        let close = |entry: Entry| {
            let runtime = self.0.clone();
            async move {
                if let Some(connection) = entry.handle().map(Connection) {
                    return connection.close_by(deadline).await;
                }
                let _deadline = runtime.destroy_at(deadline, &entry.connection, "close");
                entry.outcome.wait().await.clone()
            }
        };
        let mut entries = self.0.registry.connections();
        entries.retain(|entry| !entry.connection.lock().is_closed());
        self.0.close_all(entries.into_iter().map(close)).await
    }

    /// Its counters.
    pub fn stats(&self) -> ManagerStats {
        self.0.background.engine.stats()
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Manager").field("is_closed", &self.0.closing.initialized()).finish_non_exhaustive()
    }
}

/// Listens with default options, on a manager that the process shares. Dropping the future leaves nothing open.
pub async fn listen(address: impl ToAddresses) -> Result<Listener> {
    Manager::shared()?.listen(address, ListenOptions::default()).await
}

/// Connects with default options, on a manager that the process shares. Dropping the future gives the dial up.
pub async fn connect(address: impl ToAddresses) -> Result<Connection> {
    Manager::shared()?.connect(address, ConnectOptions::default()).await
}
