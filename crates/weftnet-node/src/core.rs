//! One manager's runtime, and the turn that the JavaScript thread takes at it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use napi::bindgen_prelude::Function;
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Env, Result, Status};
use napi_derive::napi;
use weftnet::internals::{Caller, Driver, Engine, Host, Runtime, Spun, load};

use crate::boundary::{Lent, StopWithEnvironment, Unpinned};
use crate::opening::Tasks;
use crate::values::{ManagerSettings, OrThrow};

/// The longest that polling keeps the event loop from its other work.
const SLICE: Duration = Duration::from_micros(100);

/// Numbers that JavaScript reads in place after a call, laid out as in `ts/mailbox.ts`.
pub struct Mailbox([AtomicU64; Mailbox::NOTICES + 2 * Mailbox::MOST_NOTICES]);

impl Mailbox {
    const HAS_NEWS: usize = 0;
    pub const DELIVERY: usize = 1;
    const NOTICES: usize = 8;
    const MOST_NOTICES: usize = 256;

    pub fn put<const N: usize>(&self, at: usize, numbers: [u64; N]) {
        for (slot, number) in self.0.iter().skip(at).zip(numbers) {
            slot.store((number as f64).to_bits(), Ordering::Relaxed);
        }
    }
}

/// An empty call into JavaScript. At most one is queued, and JavaScript then pulls whatever there is.
pub struct Waker {
    function: ThreadsafeFunction<(), (), (), Status, false, true>,
    is_queued: Arc<AtomicBool>,
}

impl Waker {
    pub fn call(&self) {
        if !self.is_queued.swap(true, Ordering::SeqCst) {
            self.function.call((), ThreadsafeFunctionCallMode::NonBlocking);
        }
    }
}

impl Host for Waker {
    fn writes_lanes(&self) -> bool {
        true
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
pub struct MemoryStats {
    pub registered_bytes: f64,
    pub registration_cache: CacheStats,
}

#[napi]
pub struct Core {
    _hook: StopWithEnvironment,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) unpinned: Unpinned,
}

#[napi]
impl Core {
    /// Loads libfabric on this thread, so that no signal handler can be installed while the others are saved.
    #[napi(constructor, catch_unwind)]
    pub fn new(env: Env, settings: ManagerSettings, wake: Function<(), ()>) -> Result<Self> {
        load().or_throw(&env)?;
        let is_queued = Arc::new(AtomicBool::new(false));
        let queued = is_queued.clone();
        let function = wake.build_threadsafe_function().weak::<true>().build_callback(move |_| {
            queued.store(false, Ordering::SeqCst);
            Ok(())
        })?;
        let waker = Arc::new(Waker { function, is_queued });
        let runtime = Arc::new(Runtime::start(settings.into(), waker.clone()).or_throw(&env)?);
        let mailbox = Arc::new(Mailbox([const { AtomicU64::new(0) }; _]));
        let (_hook, tasks) = (StopWithEnvironment::new(&env, &runtime)?, Arc::new(Tasks::new(waker)));
        Ok(Self { _hook, runtime, tasks, mailbox, unpinned: Unpinned::default() })
    }

    /// For calls that may do I/O. JavaScript takes a turn soon after.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> weftnet::Result<T> {
        Ok(change(&mut *self.runtime.driver.attend()?))
    }

    pub(crate) fn inspect<T>(&self, read: impl FnOnce(&mut Engine) -> T) -> weftnet::Result<T> {
        Ok(read(&mut *self.runtime.driver.lock()?))
    }

    #[napi(catch_unwind, ts_return_type = "ArrayBuffer")]
    pub fn mailbox(&self, env: Env) -> Result<Lent> {
        // SAFETY: the `Arc` keeps the numbers, which are atomics and so may be written through a shared reference.
        unsafe {
            Lent::new(&env, self.mailbox.0.as_ptr().cast_mut().cast(), size_of::<Mailbox>(), self.mailbox.clone())
        }
    }

    /// Polls for a moment. Returns how many notices it has put in the mailbox, or -1 if there is no need to call again.
    #[napi(catch_unwind)]
    pub fn spin(&self, env: Env, is_fresh: bool, is_hurried: bool) -> i32 {
        self.unpinned.delete(&env);
        let spun = self
            .runtime
            .driver
            .spin(if is_hurried || self.tasks.has_outcomes() { Duration::ZERO } else { SLICE }, is_fresh);
        let mut count = 0;
        let take = |engine: &mut Engine| {
            engine.take_notices(Mailbox::MOST_NOTICES, |id, bits| {
                self.mailbox.put(Mailbox::NOTICES + 2 * count, [id.0, bits.into()]);
                count += 1;
            });
            engine.has_noticed_listeners()
        };
        let has_listener_news = matches!(spun, Ok(Spun::Notices)) && self.inspect(take).unwrap_or(false);
        self.mailbox.put(Mailbox::HAS_NEWS, [(has_listener_news || self.tasks.has_outcomes()).into()]);
        if matches!(spun, Ok(Spun::Notices | Spun::Busy)) { count as i32 } else { -1 }
    }

    #[napi(catch_unwind)]
    pub fn memory_stats(&self) -> MemoryStats {
        let stats = self.inspect(Engine::stats).unwrap_or_default();
        let cache = stats.registration_cache;
        let [searches, hits, deletes, bytes] =
            [cache.searches, cache.hits, cache.deletes, cache.bytes as u64].map(|count| count as f64);
        MemoryStats {
            registered_bytes: stats.registered_bytes as f64,
            registration_cache: CacheStats { searches, hits, deletes, bytes },
        }
    }

    /// Sends what has been packed, then closes everything and joins the threads.
    #[napi(catch_unwind)]
    pub fn stop(&self, env: Env) {
        self.inspect(|engine| engine.poll(Caller::Owner, false)).ok();
        self.runtime.stop();
        self.unpinned.delete(&env);
    }
}
