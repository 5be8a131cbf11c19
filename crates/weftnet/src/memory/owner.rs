//! The caller's value that adopted memory belongs to. Its `Drop` is the caller's code, so it must not run under a lock.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A value on the heap. Moving a `Box` would claim that nothing points into it, and an array's bytes are inside it.
pub struct Pinned<T>(NonNull<T>);

// SAFETY: it owns its value, as a `Box` does.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T> Pinned<T> {
    pub fn new(value: T) -> Self {
        Self(Box::leak(Box::new(value)).into())
    }

    pub fn get(&mut self) -> &mut T {
        // SAFETY: it owns the value, and is borrowed.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer is a box's, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

type Value = Box<dyn Send>;

/// Unless [`Self::drop_here`] is called, the value is dropped on a thread that does nothing else.
pub struct AdoptedOwner(Option<Value>);

impl AdoptedOwner {
    pub fn new(value: impl Send + 'static) -> Self {
        Self(Some(Box::new(value)))
    }

    /// For a caller that holds none of this crate's locks.
    pub fn drop_here(mut self) {
        self.0 = None;
    }
}

impl Drop for AdoptedOwner {
    fn drop(&mut self) {
        let Some(value) = self.0.take() else { return };
        let mut queue = QUEUE.lock();
        queue.values.push(value);
        if !queue.has_thread {
            // If none can be started now, the next value tries again.
            queue.has_thread = thread::Builder::new().name("weftnet-release".into()).spawn(drop_queued).is_ok();
        }
        QUEUED.notify_one();
    }
}

/// It holds only what the caller has allocated, and what was waiting to be sent a moment ago.
struct Queue {
    values: Vec<Value>,
    has_thread: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { values: Vec::new(), has_thread: false });
static QUEUED: Condvar = Condvar::new();
/// The thread ends when it has had nothing to drop for this long.
const LONGEST_IDLE: Duration = Duration::from_secs(1);

fn drop_queued() {
    loop {
        let mut queue = QUEUE.lock();
        QUEUED.wait_while_for(&mut queue, |queue| queue.values.is_empty(), LONGEST_IDLE);
        if queue.values.is_empty() {
            queue.has_thread = false;
            return;
        }
        let values = std::mem::take(&mut queue.values);
        drop(queue);
        for value in values {
            catch_unwind(AssertUnwindSafe(|| drop(value))).ok();
        }
    }
}
