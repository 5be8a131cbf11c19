//! Starts futures on the background thread.

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinHandle;

pub struct Tasks(Mutex<Handle>);

impl Tasks {
    pub(super) fn on(runtime: Handle) -> Self {
        Self(runtime.into())
    }

    /// Once the thread has stopped, the future is dropped and its task counts as cancelled. A task's handles keep two of the
    /// thread's descriptors open, so nothing that outlives a close may hold one.
    pub fn spawn<T: Send + 'static>(&self, future: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        let runtime = self.0.lock().clone();
        runtime.spawn(future)
    }

    /// A runtime's descriptors last as long as any handle to it. So this swaps the handle for that of a stopped runtime
    /// that never had any.
    pub(super) fn let_go_of_runtime(&self) {
        if let Ok(stand_in) = Builder::new_current_thread().build() {
            *self.0.lock() = stand_in.handle().clone();
            stand_in.shutdown_background();
        }
    }
}
