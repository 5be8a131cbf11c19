//! How Rust's tasks wait for the engine. The newest to wait polls it; the rest are parked until they have a notice.

use std::cell::Cell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::iter;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};

use super::registry::Registry;
use super::watcher::Watcher;
use crate::connection::{ConnectionId, Outgoing, PagePolicy};
use crate::driver::{BackgroundThread, Driver, Host, PollOutcome};
use crate::engine::Engine;
use crate::error::closed;
use crate::table::Id;
use crate::{ManagerOptions, Result};

/// How long a task polls before it lets its executor run others.
const SLICE: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    Connection(Id),
    Listener(Id),
    /// One of a connection's transfers, by its handle. Thousands may wait at once, and a report concerns only one.
    Transfer(Id, u64),
}

struct Signals {
    by_subject: Mutex<HashMap<Subject, Arc<Notify>>>,
    watcher: Arc<Watcher>,
}

impl Host for Signals {
    fn is_single_threaded(&self) -> bool {
        false
    }

    fn is_watching(&self) -> bool {
        self.watcher.is_watching()
    }

    fn wake(&self, driver: &Driver) {
        self.watcher.handle_stand_in();
        self.dispatch(driver);
    }
}

impl Signals {
    /// Wakes the tasks that the engine has notices for.
    fn dispatch(&self, driver: &Driver) {
        let Ok(mut engine) = driver.lock() else { return };
        let mut subjects: Vec<_> =
            iter::from_fn(|| engine.take_listener_with_events()).map(Subject::Listener).collect();
        while let Some((id, notices)) = engine.take_notices() {
            // The program may keep a closed connection for long, and its send buffers need not stay resident.
            if notices.status && engine.status(id).closed {
                engine.trim(id, PagePolicy::Release);
            }
            subjects.push(Subject::Connection(id));
            if let Some(connection) = engine.connection_mut(id).ok().filter(|_| notices.remote_memory) {
                subjects.extend(connection.take_transfer_news().map(|handle| Subject::Transfer(id, handle)));
            }
        }
        drop(engine);
        for subject in subjects {
            let signal = self.by_subject.lock().get(&subject).cloned();
            if let Some(signal) = signal {
                signal.notify_waiters()
            }
        }
    }
}

/// What a manager and all that it has opened share.
pub struct Runtime {
    pub background: BackgroundThread,
    pub(super) registry: Registry,
    /// Set when the manager begins to close.
    pub closing: SetOnce<()>,
    /// Set before the manager's close looks for connections for the last time.
    pub takes_no_connections: AtomicBool,
    signals: Arc<Signals>,
    /// The number of the wait that polls, or 0. A later wait takes over, since an earlier one's future may be kept and
    /// never polled again.
    poller: AtomicU64,
    /// Parked tasks that would notice the watchdog's delay.
    parked: AtomicUsize,
}

impl Runtime {
    pub fn start(options: ManagerOptions) -> Result<Arc<Self>> {
        let signals =
            Arc::new(Signals { by_subject: Mutex::default(), watcher: Watcher::new(options.runtime_has_io).into() });
        Ok(Arc::new(Self {
            background: BackgroundThread::start(options, signals.clone())?,
            registry: Registry::default(),
            closing: SetOnce::new(),
            takes_no_connections: false.into(),
            signals,
            poller: 0.into(),
            parked: 0.into(),
        }))
    }

    /// For when every connection has closed. Gives back the thread and every descriptor.
    pub async fn finish(&self) {
        self.signals.watcher.stop();
        self.background.finish().await;
    }

    #[inline]
    pub fn driver(&self) -> &Arc<Driver> {
        &self.background.driver
    }

    pub fn subscribe(&self, subject: Subject) -> Arc<Notify> {
        self.signals.by_subject.lock().entry(subject).or_default().clone()
    }

    pub fn unsubscribe(&self, subject: Subject) {
        self.signals.by_subject.lock().remove(&subject);
    }

    /// Runs a future on the background thread, and cancels it if this one is dropped or the manager closes. What it makes
    /// must clean up after itself.
    pub async fn open_in_background<T: Send + 'static>(
        &self,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let opened = tokio::select! {
            biased;
            _ = self.closing.wait() => None,
            opened = self.run_in_background(future) => opened,
        };
        opened.unwrap_or_else(|| Err(closed("the manager is closed")))
    }

    /// Sleeps on the background thread's clock, as the caller's executor may have none.
    pub async fn sleep(&self, time: Duration) {
        self.run_in_background(async move { tokio::time::sleep(time).await }).await;
    }

    /// Dropping this future cancels that one. `None` if the background thread has stopped.
    async fn run_in_background<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let task = self.background.tasks.spawn(future);
        let _cancel = scopeguard::guard(task.abort_handle(), |task| task.abort());
        task.await.ok()
    }

    /// Makes a call that may do I/O, and sees that someone follows it up.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut engine = self.driver().lock()?;
        // Once the watchdog has taken over from a poller, that one is not counted on.
        let is_polled = self.poller.load(SeqCst) != 0 && engine.is_leased();
        let must_pause = self.parked.load(SeqCst) > 0 && !is_polled;
        if !must_pause {
            engine.take_lease();
        }
        let result = change(&mut engine);
        if must_pause {
            self.driver().pause(&mut engine, PagePolicy::KeepFilling);
        }
        let has_notices = engine.has_notices();
        drop(engine);
        if has_notices {
            self.signals.dispatch(self.driver());
        }
        Ok(result)
    }

    /// [`Engine::send`], with no lock held while it copies.
    pub fn send(&self, id: ConnectionId, mut message: Outgoing<'_>) -> Result<Option<usize>> {
        while let Some(room) = self.with_engine(|engine| engine.advance_send(id, &mut message))?? {
            message.copy_into(room);
        }
        Ok(message.taken)
    }

    /// Tries `attempt` after each notice, without polling: for what is rare, and can wait for the watchdog.
    pub async fn until_without_polling<T>(
        &self,
        signal: &Notify,
        mut attempt: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<T> {
        loop {
            let notified = signal.notified();
            let attempted = self.with_engine(&mut attempt)?;
            if let Some(result) = attempted {
                return Ok(result);
            }
            notified.await;
        }
    }

    /// Tries `attempt` after each notice, and polls meanwhile until another task does.
    pub async fn until<T>(&self, signal: &Notify, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        tokio::task::coop::consume_budget().await;
        loop {
            let mut notified = pin!(signal.notified());
            let attempted = attempt()?;
            if let Some(result) = attempted {
                return Ok(result);
            }
            let mut is_notified = || notified.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
            let signals = self.signals.clone();
            let _entered = self.signals.watcher.enter(self.driver(), move |driver| signals.dispatch(driver));
            // Counted first, so that a poller that leaves now sees that traffic wakes a thread.
            self.parked.fetch_add(1, SeqCst);
            scopeguard::defer!(self.parked.fetch_sub(1, SeqCst););
            let was_notified = self.poll_until(&mut is_notified).await?;
            if !was_notified {
                notified.await;
            }
        }
    }

    /// Returns false if polling stopped paying first, or another wait took it over.
    async fn poll_until(&self, is_notified: &mut impl FnMut() -> bool) -> Result<bool> {
        let wait = self.signals.watcher.waits.fetch_add(1, SeqCst) + 1;
        self.poller.store(wait, SeqCst);
        let mut has_paused = scopeguard::guard(false, |has_paused| self.stop_polling(wait, has_paused));
        let mut has_acted = true;
        loop {
            match self.driver().busy_poll(SLICE, has_acted)? {
                PollOutcome::Notices | PollOutcome::BackgroundNotices => self.signals.dispatch(self.driver()),
                PollOutcome::OutOfTime => {}
                PollOutcome::Paused => {
                    *has_paused = true;
                    return Ok(false);
                }
            }
            if is_notified() {
                return Ok(true);
            }
            has_acted = false;
            yield_now().await;
            if self.poller.load(SeqCst) != wait {
                return Ok(is_notified());
            }
        }
    }

    /// Sees that traffic wakes a thread, if tasks are parked and no wait is left to poll for them.
    fn stop_polling(&self, wait: u64, has_paused: bool) {
        let leaves_others_waiting = match self.poller.compare_exchange(wait, 0, SeqCst, SeqCst) {
            Ok(_) => self.parked.load(SeqCst) > 1,
            // The wait that took over has left, perhaps before this one's last poll.
            Err(poller) => poller == 0,
        };
        if has_paused || !leaves_others_waiting {
            return;
        }
        let Ok(mut engine) = self.driver().lock() else { return };
        self.driver().pause(&mut engine, PagePolicy::KeepFilling);
        let has_notices = engine.has_notices();
        drop(engine);
        if has_notices {
            self.signals.dispatch(self.driver());
        }
    }
}

thread_local! {
    /// This thread is parked between polls of one future, and so runs nothing else.
    pub static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
}

/// tokio would leave the wake-up to its scheduler, which a blocking call inside a task keeps from running.
pub(super) async fn yield_now() {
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

impl Drop for Runtime {
    fn drop(&mut self) {
        self.signals.watcher.stop();
    }
}
