//! How Rust's tasks wait. The newest to wait on a poller polls it. The others are *parked* until they are signalled.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::Notify;

use super::{PagePolicy, PollOutcome, Poller};

/// How long a task polls before it lets its executor run others.
const SLICE: Duration = Duration::from_micros(50);

/// Tells tasks that something which they may wait for has changed. With no task asleep on it, that takes no lock.
#[derive(Default)]
pub struct Signal {
    changes: AtomicU64,
    sleepers: AtomicUsize,
    notify: Notify,
}

impl Signal {
    /// Read this before looking at what the signal stands for.
    #[inline]
    pub fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    /// It calls wakers, so no lock may be held.
    #[inline]
    pub fn raise(&self) {
        self.changes.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            self.wake_sleepers();
        }
    }

    /// A waker that panics must not unwind through a poll, which has a connection in hand.
    #[cold]
    fn wake_sleepers(&self) {
        HAS_WOKEN_TASKS.set(true);
        catch_unwind(AssertUnwindSafe(|| self.notify.notify_waiters())).ok();
    }

    /// Returns once the signal has been raised since [`Self::changes`] gave `seen`.
    pub async fn raised_since(&self, seen: u64) {
        self.sleepers.fetch_add(1, SeqCst);
        scopeguard::defer!(self.sleepers.fetch_sub(1, SeqCst););
        let notified = self.notify.notified();
        if self.changes() == seen {
            notified.await;
        }
    }

    /// Tries `attempt` each time that the signal is raised. Nothing is polled meanwhile, so this is for what is rare.
    pub async fn until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            let seen = self.changes();
            match attempt() {
                Some(result) => return result,
                None => self.raised_since(seen).await,
            }
        }
    }
}

#[derive(Default)]
pub struct Waits {
    /// Counts the waits that have begun to poll.
    begun: AtomicU64,
    /// The number of the wait that polls, or 0. A later wait takes over, since an earlier wait's future may be kept and
    /// never polled again.
    polling: AtomicU64,
    parked: AtomicUsize,
}

impl Waits {
    #[inline]
    pub fn is_any_parked(&self) -> bool {
        self.parked.load(SeqCst) > 0
    }

    #[inline]
    pub fn is_any_polling(&self) -> bool {
        self.polling.load(SeqCst) != 0
    }

    pub fn begun(&self) -> u64 {
        self.begun.load(Relaxed)
    }
}

impl Poller {
    /// Returns once the signal has been raised since it gave `seen`, and polls meanwhile until another task does.
    pub async fn wait(self: &Arc<Self>, signal: &Signal, seen: u64) {
        let _entered = self.watcher.enter(self);
        // Counted first, so that a task that stops polling now sees that traffic must wake a thread.
        self.waits.parked.fetch_add(1, SeqCst);
        scopeguard::defer!(self.waits.parked.fetch_sub(1, SeqCst););
        let is_raised = self.poll_until(|| signal.changes() != seen).await;
        if !is_raised {
            signal.raised_since(seen).await;
        }
    }

    /// Returns false if polling stopped paying first, or another wait took it over.
    async fn poll_until(&self, is_raised: impl Fn() -> bool) -> bool {
        let wait = self.waits.begun.fetch_add(1, Relaxed) + 1;
        let has_taken_over = self.waits.polling.swap(wait, SeqCst) != 0;
        // Other tasks are likely to be ready then. With a task for each connection, each would otherwise spin before the next could run.
        let mut slice = if HAS_WOKEN_TASKS.take() || has_taken_over { Duration::ZERO } else { SLICE };
        let mut has_paused = scopeguard::guard(false, |has_paused| self.stop_polling(wait, has_paused));
        let mut has_acted = true;
        loop {
            *has_paused = self.busy_poll(slice, has_acted).0 == PollOutcome::Paused;
            if *has_paused || is_raised() {
                return !*has_paused;
            }
            (slice, has_acted) = (SLICE, false);
            yield_now().await;
            if self.waits.polling.load(SeqCst) != wait || is_raised() {
                return is_raised();
            }
        }
    }

    /// Sees that traffic wakes a thread, if tasks are parked and no wait is left to poll for them.
    fn stop_polling(&self, wait: u64, has_paused: bool) {
        let leaves_others_waiting = match self.waits.polling.compare_exchange(wait, 0, SeqCst, SeqCst) {
            Ok(_) => self.waits.parked.load(SeqCst) > 1,
            // The wait that took over has left, perhaps before this wait's last poll.
            Err(polling) => polling == 0,
        };
        if leaves_others_waiting && !has_paused {
            self.pause(PagePolicy::KeepFilling);
        }
    }
}

thread_local! {
    /// Since this thread last began a wait.
    static HAS_WOKEN_TASKS: Cell<bool> = const { Cell::new(false) };
    /// This thread is parked between polls of one future, and so runs nothing else.
    pub static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
}

/// tokio would leave the wake-up to its scheduler, which a blocking call inside a task keeps from running.
pub async fn yield_now() {
    if !IS_BLOCKING.get() {
        return tokio::task::yield_now().await;
    }
    let mut has_yielded = false;
    let once = |context: &mut Context<'_>| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        context.waker().wake_by_ref();
        Poll::Pending
    };
    poll_fn(once).await;
}
