//! Runs one call that may block on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use super::Reactor;
use crate::{Error, Result};

/// Dropping it waits for the call.
pub struct Worker<T> {
    thread: Option<JoinHandle<()>>,
    result: Receiver<T>,
}

impl<T: Send + 'static> Worker<T> {
    /// The reactor is woken when the call is over.
    pub fn start(name: &str, reactor: &Arc<Reactor>, call: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let (reactor, (report, result)) = (reactor.clone(), sync_channel(1));
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            report.send(call()).ok();
            reactor.wake();
        });
        Ok(Self { thread: Some(thread.map_err(Error::no_thread)?), result })
    }

    /// Gives the result once.
    pub fn take_result(&mut self) -> Option<T> {
        let result = self.result.try_recv().ok()?;
        // It has nothing left to wait for.
        self.thread = None;
        Some(result)
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            thread.join().ok();
        }
    }
}
