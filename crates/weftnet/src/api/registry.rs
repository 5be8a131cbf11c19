//! What a manager has opened, so that it can list and close it. The handles hold the registry, so it knows them only as `Any`.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::Result;
use crate::connection::{ConnectionId, SharedConnection};
use crate::control::ListenerId;

type AnyHandle = Weak<dyn Any + Send + Sync>;

fn upgrade<T: Any + Send + Sync>(handle: &AnyHandle) -> Option<Arc<T>> {
    handle.upgrade()?.downcast().ok()
}

/// A connection, until the control plane has forgotten it.
#[derive(Clone)]
pub struct Entry {
    pub connection: Arc<SharedConnection>,
    handle: AnyHandle,
    /// Of the close that dropping its last handle begins.
    pub outcome: Arc<SetOnce<Result<()>>>,
}

impl Entry {
    pub fn handle<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        upgrade(&self.handle)
    }
}

#[derive(Default)]
pub struct Registry {
    connections: Mutex<HashMap<ConnectionId, Entry>>,
    listeners: Mutex<HashMap<ListenerId, AnyHandle>>,
}

impl Registry {
    pub fn add_connection(&self, connection: Arc<SharedConnection>, handle: AnyHandle) {
        self.connections.lock().insert(connection.id, Entry { connection, handle, outcome: Arc::default() });
    }

    pub fn remove_connection(&self, id: ConnectionId, outcome: Result<()>) {
        let entry = self.connections.lock().remove(&id);
        if let Some(entry) = entry {
            entry.outcome.set(outcome).ok();
        }
    }

    pub fn connections(&self) -> Vec<Entry> {
        self.connections.lock().values().cloned().collect()
    }

    pub fn add_listener(&self, id: ListenerId, handle: AnyHandle) {
        self.listeners.lock().insert(id, handle);
    }

    pub fn remove_listener(&self, id: ListenerId) {
        self.listeners.lock().remove(&id);
    }

    pub fn listeners<T: Any + Send + Sync>(&self) -> Vec<Arc<T>> {
        self.listeners.lock().values().filter_map(upgrade).collect()
    }
}
