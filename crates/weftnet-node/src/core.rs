//! One manager: starts and stops it, and gives out the objects that its calls are grouped in.

use std::os::fd::AsFd;
use std::sync::Arc;

use napi::bindgen_prelude::Function;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{BackgroundThread, NoticeBoard, PagePolicy, PollScope, load};

use crate::boundary::StopWithEnvironment;
use crate::connections::Connections;
use crate::event_loop::EventLoopWatch;
use crate::listeners::Control;
use crate::manager::Manager;
use crate::memory::Buffers;
use crate::remote::Remote;
use crate::settings::ManagerSettings;
use crate::streams::Streams;
use crate::tasks::{Outcome, Tasks};
use crate::values::OrThrow;
use crate::waker::JsWaker;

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
    background: Arc<BackgroundThread>,
    waker: Arc<JsWaker>,
    pub(crate) manager: Arc<Manager>,
}

#[napi]
impl Core {
    /// Loads libfabric, if this is the first use, and starts the background thread.
    #[napi(constructor, catch_unwind)]
    pub fn new(env: Env, settings: ManagerSettings, wake: Function<(), ()>) -> Result<Self> {
        load().or_throw(&env)?;
        let waker = Arc::new(JsWaker::new(wake)?);
        let for_board = waker.clone();
        let board = Arc::new(NoticeBoard::new(move || for_board.call()));
        let background = Arc::new(BackgroundThread::start(settings.into(), Some(board.clone())).or_throw(&env)?);
        let tasks = Arc::new(Tasks::new(waker.clone(), background.tasks.clone()));
        let manager = Arc::new(Manager::new(background.engine.clone(), board, tasks));
        Ok(Self { _hook: StopWithEnvironment::new(&env, &background)?, watch: None, background, waker, manager })
    }

    /// Has Node's event loop sleep on the manager's descriptor. When there is traffic the loop calls `on_readable`, then runs its
    /// microtasks, and then calls `after_readable`. It keeps neither function alive.
    #[napi(catch_unwind)]
    pub fn watch(&mut self, env: Env, on_readable: Function<(), ()>, after_readable: Function<(), ()>) -> Result<()> {
        self.manager.engine.poller().watcher.watch_by_host(|descriptor| {
            self.watch = Some(EventLoopWatch::start(&env, descriptor.as_fd(), [on_readable, after_readable])?);
            Ok(())
        })
    }

    #[napi(catch_unwind)]
    pub fn control(&self) -> Control {
        Control(self.manager.clone())
    }

    #[napi(catch_unwind)]
    pub fn connections(&self) -> Connections {
        Connections(self.manager.clone())
    }

    #[napi(catch_unwind)]
    pub fn buffers(&self) -> Buffers {
        Buffers(self.manager.clone())
    }

    #[napi(catch_unwind)]
    pub fn remote(&self) -> Remote {
        Remote(self.manager.clone())
    }

    #[napi(catch_unwind)]
    pub fn streams(&self) -> Streams {
        Streams(self.manager.clone())
    }

    /// Cuts the event loop's next sleep short, without keeping the process alive.
    #[napi(catch_unwind)]
    pub fn wake(&self) {
        self.waker.call();
    }

    #[napi(catch_unwind)]
    pub fn manager_stats(&self) -> ManagerStats {
        let stats = self.manager.engine.stats();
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
        self.manager.engine.poller().poll(PagePolicy::Release, PollScope::Data);
        self.background.stop();
        self.watch = None;
        self.manager.tasks.forget_running();
        self.manager.forget_all();
        self.manager.dead_references.delete(&env);
    }

    #[napi(catch_unwind)]
    pub fn cancel_task(&self, task: u32) {
        self.manager.tasks.cancel(task);
    }

    #[napi(catch_unwind)]
    pub fn take_outcomes(&self) -> Vec<Outcome> {
        self.manager.tasks.take_outcomes()
    }
}
