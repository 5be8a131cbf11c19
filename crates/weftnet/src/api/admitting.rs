//! Asks the user's `admit` about each caller, and gives the control plane the answer.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::listen_options::{Admit, Caller};
use super::runtime::Runtime;
use crate::control::HandshakeId;

/// As many as a listener has unfinished handshakes.
const MOST_TASKS: usize = 1024;

pub struct Admitter {
    admit: Admit,
    /// The runtime that the listener was opened on. Without one, the background thread runs `admit`.
    spawner: Option<Handle>,
    /// Oldest first.
    tasks: Mutex<VecDeque<AbortHandle>>,
}

/// It is given when it is dropped, so that a panic or an abort turns the caller down.
struct Answer {
    runtime: Arc<Runtime>,
    handshake: HandshakeId,
    is_admitted: bool,
}

impl Answer {
    fn give(mut self, is_admitted: bool) {
        self.is_admitted = is_admitted;
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.runtime.control().update(|control| control.decide(self.handshake, self.is_admitted)).ok();
    }
}

impl Admitter {
    pub fn new(admit: Admit) -> Self {
        Self { admit, spawner: Handle::try_current().ok(), tasks: Mutex::default() }
    }

    pub fn decide(&self, runtime: &Arc<Runtime>, handshake: HandshakeId, caller: Caller) {
        let answer = Answer { runtime: runtime.clone(), handshake, is_admitted: false };
        match self.admit.clone() {
            Admit::AtOnce(admit) => answer.give(catch_unwind(AssertUnwindSafe(|| admit(&caller))).unwrap_or(false)),
            Admit::Async(admit) => {
                let ask = async move { answer.give(admit(caller).await) };
                let task = match &self.spawner {
                    Some(spawner) => spawner.spawn(ask),
                    None => runtime.background.tasks.spawn(ask),
                };
                self.keep(task.abort_handle());
            }
        }
    }

    fn keep(&self, task: AbortHandle) {
        let mut tasks = self.tasks.lock();
        tasks.retain(|task| !task.is_finished());
        tasks.push_back(task);
        let oldest = if tasks.len() > MOST_TASKS { tasks.pop_front() } else { None };
        drop(tasks);
        if let Some(oldest) = oldest {
            oldest.abort();
        }
    }

    /// Ends the calls of `admit` that are still running, which turns their callers down.
    pub fn cancel_all(&self) {
        let tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.iter().for_each(AbortHandle::abort);
    }
}

impl Drop for Admitter {
    fn drop(&mut self) {
        self.cancel_all();
    }
}
