//! Lets other threads have a connection served, when they have finished or freed something that it waits for.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::platform::Reactor;
use crate::table::Id;

#[derive(Clone)]
pub struct Wakeups {
    connections: Arc<Mutex<Vec<Id>>>,
    reactor: Arc<Reactor>,
}

/// Wakes one connection.
#[derive(Clone)]
pub struct Wakeup(Wakeups, Id);

impl Wakeups {
    pub fn new(reactor: Arc<Reactor>) -> Self {
        Self { connections: Arc::default(), reactor }
    }

    pub fn of(&self, connection: Id) -> Wakeup {
        Wakeup(self.clone(), connection)
    }

    pub fn is_empty(&self) -> bool {
        self.connections.lock().is_empty()
    }

    pub fn take(&self) -> Vec<Id> {
        std::mem::take(&mut self.connections.lock())
    }
}

impl Wakeup {
    pub fn wake(&self) {
        self.0.connections.lock().push(self.1);
        self.0.reactor.wake();
    }
}

impl std::task::Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        Wakeup::wake(&self);
    }
}
