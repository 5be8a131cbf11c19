use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::runtime::Runtime;
use super::{Connection, ListenOptions, Listener};
use crate::{ConnectOptions, ManagerOptions, ManagerStats, Result, ToAddresses};

/// Owns devices, shared pools and a background thread, which last while it or anything that it opened does. Clones
/// are handles to the same manager.
#[derive(Clone)]
pub struct Manager(pub(super) Arc<Runtime>);

impl Manager {
    /// Loads libfabric, if this is the first use, and starts the background thread.
    pub fn new(options: ManagerOptions) -> Result<Self> {
        crate::transport::load()?;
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

    /// Listens. Several addresses are the rails of one listener, and port 0 picks a free port.
    pub async fn listen(&self, address: impl ToAddresses, options: impl Into<ListenOptions>) -> Result<Listener> {
        Listener::open(&self.0, address.to_addresses()?, options.into(), false).await
    }

    /// Opens a new connection. Several addresses are its rails: traffic is spread over them, and it lives while any does.
    pub async fn connect(&self, address: impl ToAddresses, options: impl Into<ConnectOptions>) -> Result<Connection> {
        let (runtime, addresses, options) = (self.0.clone(), address.to_addresses()?, options.into());
        self.0
            .in_background(
                async move { Connection::new(&runtime, runtime.driver().connect(addresses, options).await?) },
            )
            .await
    }

    /// Its counters.
    pub fn stats(&self) -> ManagerStats {
        self.0.driver().lock().map(|mut engine| engine.stats()).unwrap_or_default()
    }
}

/// Listens with default options, on a manager that the process shares.
pub async fn listen(address: impl ToAddresses) -> Result<Listener> {
    Manager::shared()?.listen(address, ListenOptions::default()).await
}

/// Connects with default options, on a manager that the process shares.
pub async fn connect(address: impl ToAddresses) -> Result<Connection> {
    Manager::shared()?.connect(address, ConnectOptions::default()).await
}
