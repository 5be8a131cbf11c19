//! Counts those that use a region's bytes, so that it knows when it may lend them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tokio::sync::Notify;

#[derive(Default)]
pub struct UserCount {
    count: AtomicUsize,
    reached_zero: Notify,
}

impl UserCount {
    pub fn add_user(self: &Arc<Self>) -> User {
        self.count.fetch_add(1, Relaxed);
        User(self.clone())
    }

    /// If so, all that the users did has happened before this call.
    pub fn is_zero(&self) -> bool {
        self.count.load(Acquire) == 0
    }

    pub async fn wait_for_zero(&self) {
        loop {
            let reached_zero = self.reached_zero.notified();
            if self.is_zero() {
                return;
            }
            reached_zero.await;
        }
    }
}

/// A user is counted until it is dropped. The last user wakes the task that waits, perhaps under a connection's lock.
pub struct User(Arc<UserCount>);

impl Clone for User {
    fn clone(&self) -> Self {
        self.0.add_user()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let before = self.0.count.fetch_sub(1, Release);
        if before == 1 {
            self.0.reached_zero.notify_waiters();
        }
    }
}
