//! Futures that run on the background thread for JavaScript, which knows each by a number of its own choosing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use napi_derive::napi;
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use crate::values::{Address, Failure};
use crate::waker::JsWaker;

/// How a task ended. Every task has one, unless it is cancelled in time.
#[napi(object)]
#[derive(Default)]
pub struct Outcome {
    pub task: u32,
    pub failure: Option<Failure>,
    /// The connection or the listener that it has opened.
    pub id: Option<f64>,
    /// Only a listener has any.
    pub addresses: Vec<Address>,
    pub member: Option<String>,
    pub hosts: Option<Vec<String>>,
}

pub struct Tasks {
    running: Mutex<HashMap<u32, AbortHandle>>,
    outcomes: Mutex<Vec<Outcome>>,
    has_outcomes: AtomicBool,
    waker: Arc<JsWaker>,
    background: Arc<weftnet::internals::Tasks>,
}

impl Tasks {
    pub fn new(waker: Arc<JsWaker>, background: Arc<weftnet::internals::Tasks>) -> Self {
        Self { running: Mutex::default(), outcomes: Mutex::default(), has_outcomes: false.into(), waker, background }
    }

    /// For when the background thread has stopped. A task's handle would keep that thread's descriptors open.
    pub fn forget_running(&self) {
        self.running.lock().clear();
    }

    pub fn has_outcomes(&self) -> bool {
        self.has_outcomes.load(Ordering::SeqCst)
    }

    pub fn spawn(self: &Arc<Self>, task: u32, future: impl Future<Output = weftnet::Result<Outcome>> + Send + 'static) {
        let tasks = self.clone();
        let report = async move {
            let outcome =
                future.await.unwrap_or_else(|error| Outcome { failure: Some(error.into()), ..Outcome::default() });
            tasks.outcomes.lock().push(Outcome { task, ..outcome });
            tasks.has_outcomes.store(true, Ordering::SeqCst);
            tasks.waker.call();
        };
        self.running.lock().insert(task, self.background.spawn(report).abort_handle());
    }

    pub fn cancel(&self, task: u32) {
        let running = self.running.lock().remove(&task);
        if let Some(running) = running {
            running.abort();
        }
    }

    pub fn take_outcomes(&self) -> Vec<Outcome> {
        self.has_outcomes.store(false, Ordering::SeqCst);
        let outcomes = std::mem::take(&mut *self.outcomes.lock());
        outcomes.iter().for_each(|outcome| self.cancel(outcome.task));
        outcomes
    }
}
