//! Lets other threads have a connection advanced, when they have finished or freed something that it waits for.

use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;

use super::ConnectionId;
use crate::platform::Platform;

#[derive(Clone)]
pub struct Wakeups {
    woken: Arc<Mutex<Vec<ConnectionId>>>,
    platform: Arc<dyn Platform>,
}

struct Wakeup {
    all: Wakeups,
    connection: ConnectionId,
}

impl Wakeups {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        Self { woken: Arc::default(), platform }
    }

    pub fn waker(&self, connection: ConnectionId) -> Waker {
        Arc::new(Wakeup { all: self.clone(), connection }).into()
    }

    pub fn is_empty(&self) -> bool {
        self.woken.lock().is_empty()
    }

    pub fn take(&self) -> Vec<ConnectionId> {
        std::mem::take(&mut self.woken.lock())
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.all.woken.lock().push(self.connection);
        self.all.platform.wake();
    }
}
