//! One manager's background thread, and how it wakes the JavaScript thread.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use napi::bindgen_prelude::Function;
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Env, Result, Status};
use napi_derive::napi;
use weftnet::internals::{BackgroundThread, Connection, Driver, Engine, Host, Io, PagePolicy, PollScope, load};

use crate::boundary::{DeadReferences, StopWithEnvironment};
use crate::event_loop::EventLoopWatch;
use crate::settings::ManagerSettings;
use crate::tasks::Tasks;
use crate::values::{OrThrow, id};

/// An empty call into JavaScript. At most one is queued, and JavaScript then pulls whatever there is.
pub struct JsWaker {
    function: ThreadsafeFunction<(), (), (), Status, false, true>,
    is_queued: Arc<AtomicBool>,
    /// The event loop itself sleeps on the transport.
    is_watching: AtomicBool,
}

impl JsWaker {
    pub fn call(&self) {
        let was_queued = self.is_queued.swap(true, Ordering::SeqCst);
        if !was_queued {
            self.function.call((), ThreadsafeFunctionCallMode::NonBlocking);
        }
    }
}

impl Host for JsWaker {
    fn is_single_threaded(&self) -> bool {
        true
    }

    fn is_watching(&self) -> bool {
        self.is_watching.load(Ordering::Relaxed)
    }

    fn wake(&self, _: &Driver) {
        self.call();
    }
}

#[napi(object)]
pub struct CacheStats {
    pub searches: f64,
    pub hits: f64,
    pub deletes: f64,
    pub bytes: f64,
}

#[napi(object)]
pub struct ManagerStats {
    pub connections_opened: f64,
    pub connections_failed: f64,
    pub messages_sent: f64,
    pub messages_received: f64,
    pub bytes_sent: f64,
    pub bytes_received: f64,
    pub registered_bytes: f64,
    pub registration_cache: CacheStats,
}

#[napi]
pub struct Core {
    _hook: StopWithEnvironment,
    watch: Option<EventLoopWatch>,
    pub(crate) background: Arc<BackgroundThread>,
    waker: Arc<JsWaker>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) dead_references: DeadReferences,
}

#[napi]
impl Core {
    /// Loads libfabric, if this is the first use, and starts the background thread.
    #[napi(constructor, catch_unwind)]
    pub fn new(env: Env, settings: ManagerSettings, wake: Function<(), ()>) -> Result<Self> {
        load().or_throw(&env)?;
        let is_queued = Arc::new(AtomicBool::new(false));
        let queued = is_queued.clone();
        let function = wake.build_threadsafe_function().weak::<true>().build_callback(move |_| {
            queued.store(false, Ordering::SeqCst);
            Ok(())
        })?;
        let waker = Arc::new(JsWaker { function, is_queued, is_watching: false.into() });
        let background = Arc::new(BackgroundThread::start(settings.into(), waker.clone()).or_throw(&env)?);
        let (_hook, tasks) = (StopWithEnvironment::new(&env, &background)?, Arc::new(Tasks::new(waker.clone())));
        Ok(Self { _hook, watch: None, background, waker, tasks, dead_references: DeadReferences::default() })
    }

    /// Has Node's event loop sleep on the transport. When there is traffic it calls `on_readable`, then runs its
    /// microtasks, and then calls `after_readable`. It keeps neither function alive.
    #[napi(catch_unwind)]
    pub fn watch(&mut self, env: Env, on_readable: Function<(), ()>, after_readable: Function<(), ()>) -> Result<()> {
        let Some(descriptor) = self.background.driver.host_descriptor() else { return Ok(()) };
        self.watch = Some(EventLoopWatch::start(&env, descriptor.as_fd(), [on_readable, after_readable])?);
        self.waker.is_watching.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// For calls that may do I/O. JavaScript makes them through `Driver.update`, which polls soon after.
    pub(crate) fn update_engine<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> weftnet::Result<T> {
        Ok(change(&mut *self.background.driver.lock_for_polling()?))
    }

    /// For calls that need no poll afterwards.
    pub(crate) fn lock_engine<T>(&self, read: impl FnOnce(&mut Engine) -> T) -> weftnet::Result<T> {
        Ok(read(&mut *self.background.driver.lock()?))
    }

    pub(crate) fn update<T>(
        &self,
        connection: f64,
        change: impl FnOnce(&mut Connection, &mut Io) -> T,
    ) -> weftnet::Result<T> {
        self.update_engine(|engine| engine.update(id(connection), change))?
    }

    pub(crate) fn query<T>(&self, connection: f64, read: impl FnOnce(&mut Connection) -> T) -> weftnet::Result<T> {
        self.lock_engine(|engine| engine.connection_mut(id(connection)).map(read))?
    }

    /// Cuts the event loop's next sleep short, without keeping the process alive.
    #[napi(catch_unwind)]
    pub fn wake(&self) {
        self.waker.call();
    }

    #[napi(catch_unwind)]
    pub fn manager_stats(&self) -> ManagerStats {
        let stats = self.lock_engine(Engine::stats).unwrap_or_default();
        let cache = stats.registration_cache;
        let [searches, hits, deletes, bytes] =
            [cache.searches, cache.hits, cache.deletes, cache.bytes as u64].map(|count| count as f64);
        ManagerStats {
            connections_opened: stats.connections_opened as f64,
            connections_failed: stats.connections_failed as f64,
            messages_sent: stats.messages_sent as f64,
            messages_received: stats.messages_received as f64,
            bytes_sent: stats.bytes_sent as f64,
            bytes_received: stats.bytes_received as f64,
            registered_bytes: stats.registered_bytes as f64,
            registration_cache: CacheStats { searches, hits, deletes, bytes },
        }
    }

    /// Sends what has been packed, then closes everything, joins the threads and gives back every descriptor.
    #[napi(catch_unwind)]
    pub fn stop(&mut self, env: Env) {
        self.lock_engine(|engine| engine.poll(PagePolicy::Release, PollScope::Data)).ok();
        self.background.stop();
        self.watch = None;
        self.tasks.forget_running();
        self.dead_references.delete(&env);
    }
}
