use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use tokio::sync::{Mutex, MutexGuard};
use tokio::task::coop;

use crate::progress::Signal;

/// In the count of calls, says that the first call found no other and took no lock.
const UNLOCKED_FIRST: usize = 1 << (usize::BITS - 1);

/// Lets calls that must wait go on one at a time, in the order in which they were first polled.
#[derive(Default)]
pub struct CallOrder {
    /// How many calls are first in order, or wait to be.
    calls: AtomicUsize,
    /// The calls that have found another ahead of them queue for this.
    lock: Mutex<()>,
    left: Signal,
}

/// Later calls wait until this is dropped.
pub struct FirstInOrder<'a> {
    _lock: Option<MutexGuard<'a, ()>>,
    _counted: Counted<'a>,
}

struct Counted<'a>(&'a CallOrder, usize);

impl Drop for Counted<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.calls.fetch_sub(self.1, Release);
        self.0.left.raise();
    }
}

impl CallOrder {
    /// Waits for the earlier calls.
    #[inline]
    pub async fn enter(&self) -> FirstInOrder<'_> {
        match self.try_enter() {
            Some(entered) => entered,
            None => Box::pin(self.queue()).await,
        }
    }

    async fn queue(&self) -> FirstInOrder<'_> {
        self.calls.fetch_add(1, AcqRel);
        let _counted = Counted(self, 1);
        // Out of budget, tokio would yield before this call had its place, and a later call could pass it.
        let lock = coop::unconstrained(self.lock.lock()).await;
        self.left.until(|| (self.calls.load(Acquire) & UNLOCKED_FIRST == 0).then_some(())).await;
        FirstInOrder { _lock: Some(lock), _counted }
    }

    /// `None` if any call is ahead.
    #[inline]
    pub fn try_enter(&self) -> Option<FirstInOrder<'_>> {
        self.calls.compare_exchange(0, UNLOCKED_FIRST + 1, AcqRel, Relaxed).ok()?;
        Some(FirstInOrder { _lock: None, _counted: Counted(self, UNLOCKED_FIRST + 1) })
    }

    /// Waits until no call is ahead, without queueing. So a future that is kept and not polled holds up nobody.
    pub async fn enter_when_free(&self) -> FirstInOrder<'_> {
        self.left.until(|| self.try_enter()).await
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.calls.load(Acquire) & !UNLOCKED_FIRST
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.calls.load(Acquire) == 0
    }
}
