//! A mutex for what is locked for each message, and only for the time of a copy.
//!
//! Unlocking is a plain store. An ordinary mutex needs an atomic instruction to learn whether anyone waits, and that instruction
//! stalls until the whole message has been written.

use std::time::Duration;

use spin::mutex::SpinMutex;
pub use spin::mutex::SpinMutexGuard as BriefGuard;

/// A holder that is running lets go within so many tries.
const TRIES_BEFORE_SLEEP: u32 = 200;
/// A waiter sleeps, as a yield would never give its core to a holder of lower priority.
const SLEEP: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct BriefLock<T>(SpinMutex<T>);

impl<T> BriefLock<T> {
    #[inline]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> BriefGuard<'_, T> {
        loop {
            for _ in 0..TRIES_BEFORE_SLEEP {
                match (!self.0.is_locked()).then(|| self.0.try_lock()).flatten() {
                    Some(guard) => return guard,
                    None => std::hint::spin_loop(),
                }
            }
            std::thread::sleep(SLEEP);
        }
    }
}
