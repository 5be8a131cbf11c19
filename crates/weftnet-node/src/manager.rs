//! What all of one manager's native objects share. JavaScript names each connection by its id.

use std::sync::Arc;

use parking_lot::Mutex;
use weftnet::internals::{Connection, Engine, IdMap, NoticeBoard, SharedConnection};

use crate::boundary::DeadReferences;
use crate::tasks::Tasks;
use crate::values::id;

pub struct Manager {
    pub engine: Arc<Engine>,
    pub board: Arc<NoticeBoard>,
    pub tasks: Arc<Tasks>,
    pub dead_references: DeadReferences,
    /// The connections that JavaScript has opened, so that no message has to ask the control plane. Only JavaScript's thread takes
    /// this lock.
    in_use: Mutex<IdMap<Arc<SharedConnection>>>,
}

impl Manager {
    pub fn new(engine: Arc<Engine>, board: Arc<NoticeBoard>, tasks: Arc<Tasks>) -> Self {
        Self { engine, board, tasks, dead_references: DeadReferences::default(), in_use: Mutex::default() }
    }

    pub fn remember(&self, connection: f64) -> weftnet::Result<Arc<SharedConnection>> {
        let shared = self.engine.control.connection(id(connection))?;
        self.in_use.lock().insert(shared.id, shared.clone());
        Ok(shared)
    }

    pub fn forget(&self, connection: f64) {
        self.in_use.lock().remove(&id(connection));
    }

    pub fn forget_all(&self) {
        self.in_use.lock().clear();
    }

    /// `call` must run no JavaScript.
    #[inline]
    pub fn with<T>(&self, connection: f64, call: impl FnOnce(&Arc<SharedConnection>) -> T) -> weftnet::Result<T> {
        match self.in_use.lock().get(&id(connection)) {
            Some(shared) => Ok(call(shared)),
            None => self.engine.control.connection(id(connection)).map(|shared| call(&shared)),
        }
    }

    /// For calls that may do I/O. JavaScript makes them through `Driver.update`, which polls soon after.
    pub fn update<T>(&self, connection: f64, change: impl FnOnce(&mut Connection) -> T) -> weftnet::Result<T> {
        self.with(connection, |shared| shared.update(change))
    }

    /// For calls that need no poll afterwards.
    pub fn query<T>(&self, connection: f64, read: impl FnOnce(&mut Connection) -> T) -> weftnet::Result<T> {
        self.with(connection, |shared| read(&mut shared.lock()))
    }
}
