//! Runs calls that can block on threads of their own, so that one that is stuck holds up no other.

use std::thread;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

use crate::error::closed;
use crate::{Error, Result};

/// How long to wait for one of these threads to end, when the system has no more to give.
const THREAD_WAIT: Duration = Duration::from_millis(5);

/// Limits the threads that one kind of blocking call may have. A call cannot be interrupted, so it keeps its thread after its caller has left.
pub struct Threads {
    most: usize,
    free: Semaphore,
}

/// Name lookups, which wait for name servers.
pub static LOOKUPS: Threads = Threads::new(512);
/// `fi_getinfo`, which on verbs waits for the peer's hardware address.
pub static ROUTING: Threads = Threads::new(64);

impl Threads {
    const fn new(most: usize) -> Self {
        Self { most, free: Semaphore::const_new(most) }
    }

    pub async fn run<T: Send + 'static>(
        &'static self,
        call: impl FnOnce() -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let gone = || closed("the manager is closed");
        loop {
            let permit = self.free.acquire().await.map_err(|_| gone())?;
            let has_others = self.free.available_permits() + 1 < self.most;
            let (call, (report, outcome)) = (call.clone(), oneshot::channel());
            let started = thread::Builder::new().name("weftnet-lookup".into()).spawn(move || {
                report.send(call()).ok();
                drop(permit);
            });
            match started {
                Ok(_) => return outcome.await.map_err(|_| gone())?,
                Err(_) if has_others => tokio::time::sleep(THREAD_WAIT).await,
                Err(error) => return Err(Error::no_thread(error)),
            }
        }
    }
}
