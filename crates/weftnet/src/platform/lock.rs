//! A mutex for state that a polling thread takes again and again.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
pub use parking_lot::MutexGuard as LockGuard;

/// How many threads wait for any [`Lock`].
static WAITING_THREADS: AtomicUsize = AtomicUsize::new(0);

pub struct Lock<T: ?Sized>(Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }
}

impl<T: ?Sized> Lock<T> {
    #[inline]
    pub fn lock(&self) -> LockGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> LockGuard<'_, T> {
        WAITING_THREADS.fetch_add(1, Relaxed);
        scopeguard::defer!(WAITING_THREADS.fetch_sub(1, Relaxed););
        self.0.lock()
    }
}

/// For the background thread, between two polls. A thread that waits for a lock yields its core several times before it
/// queues. On the background thread's core it would lose a time slice each time, and find the lock taken again.
pub fn give_way() {
    if WAITING_THREADS.load(Relaxed) > 0 {
        std::thread::sleep(Duration::from_micros(20));
    }
}
