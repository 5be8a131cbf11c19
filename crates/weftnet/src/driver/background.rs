//! The background thread. It drives the engine when no other thread does, and runs the driver's tasks.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Notify, SetOnce};

use super::spin::SpinPolicy;
use super::tasks::Tasks;
use super::{Driver, Host};
use crate::connection::PagePolicy;
use crate::engine::Engine;
use crate::memory::{Block, SpareKeeper};
use crate::platform::{Reactor, Readiness};
use crate::transport::{self, PollScope};
use crate::{Error, ManagerOptions, Result};

const TRIM_INTERVAL: Duration = Duration::from_secs(2);
/// How long [`BackgroundThread::finish`] lets tasks run. Only a task whose owner has stopped polling it takes so long.
const LONGEST_FINISH: Duration = Duration::from_secs(1);

/// Dropping it closes everything at once.
pub struct BackgroundThread {
    pub driver: Arc<Driver>,
    pub tasks: Arc<Tasks>,
    ending: Arc<Ending>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Ending {
    stop_now: Notify,
    stop_after_tasks: Notify,
    has_stopped: SetOnce<()>,
}

impl BackgroundThread {
    pub fn start(options: ManagerOptions, host: Arc<dyn Host>) -> Result<Self> {
        let options = options.checked()?;
        let reactor = Arc::new(Reactor::with_host()?);
        let transport = transport::open(&reactor, options.registration_cache_bytes, &options.devices);
        let engine = Engine::new(options.clone(), transport, reactor.clone())?;
        let driver = Arc::new(Driver {
            reactor,
            engine: Some(engine).into(),
            spin: SpinPolicy::new(options.spin).into(),
            host,
            mesh_dials: Default::default(),
            waiting_threads: 0.into(),
            options,
        });
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::system("start the background thread", error))?;
        let tasks = Arc::new(Tasks::on(runtime.handle().clone()));
        // A plain drop would panic if this call fails inside the caller's own tokio runtime.
        let runtime = scopeguard::guard(runtime, Runtime::shutdown_background);
        let readiness = {
            let _inside = runtime.enter();
            Readiness::of(driver.reactor.descriptor()?)?
        };
        let ending = Arc::new(Ending::default());
        let work = {
            let (driver, tasks, ending) = (driver.clone(), tasks.clone(), ending.clone());
            move || {
                scopeguard::defer!(_ = ending.has_stopped.set(()););
                let _spares = SpareKeeper::new();
                runtime.block_on(run(&driver, readiness, &ending));
                drop(runtime);
                tasks.let_go_of_runtime();
                close_devices(&driver);
            }
        };
        let thread = thread::Builder::new().name("weftnet".into()).spawn(work);
        Ok(Self { driver, tasks, ending, thread: Some(thread.map_err(Error::no_thread)?).into() })
    }

    /// Closes everything, and returns when the thread can call its host no more.
    pub fn stop(&self) {
        self.ending.stop_now.notify_one();
        self.join();
        let engine = self.driver.engine.lock().take();
        drop(engine);
    }

    /// For when every connection has closed. Ends the thread after its tasks, and gives back every descriptor. The engine
    /// stays, as it holds the counters and the messages that have not been read. If the future is dropped, all that still happens.
    pub async fn finish(&self) {
        self.ending.stop_after_tasks.notify_one();
        self.ending.has_stopped.wait().await;
        self.join();
    }

    pub fn has_stopped(&self) -> bool {
        self.ending.has_stopped.initialized()
    }

    fn join(&self) {
        let thread = self.thread.lock().take();
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
            thread.join().ok();
        }
    }
}

impl Drop for BackgroundThread {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn run(driver: &Driver, readiness: Readiness, ending: &Ending) {
    let finish = async {
        ending.stop_after_tasks.notified().await;
        tokio::time::timeout(LONGEST_FINISH, until_no_task_is_left()).await
    };
    tokio::select! {
        biased;
        () = ending.stop_now.notified() => {}
        _ = finish => {}
        Err(error) = poll_when_woken(driver, readiness) => tracing::debug!(%error, "the background thread stopped"),
        _ = trim_idle(driver) => {}
    }
}

async fn until_no_task_is_left() {
    while Handle::current().metrics().num_alive_tasks() > 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// A transport whose reactor has closed gives up its devices when it is next trimmed. A survey trims it, and also frees the
/// staging buffers that nothing has used since the survey before.
fn close_devices(driver: &Driver) {
    driver.reactor.close();
    if let Ok(mut engine) = driver.lock() {
        engine.unregister_shared_pool();
        engine.survey_idle();
        engine.survey_idle();
    }
}

async fn poll_when_woken(driver: &Driver, readiness: Readiness) -> Result<()> {
    loop {
        readiness.wait().await?;
        let was_called = driver.reactor.clear();
        // Traffic may have woken it just before another thread began to poll.
        if !was_called && driver.lock()?.is_leased() {
            continue;
        }
        let mut next = poll(driver, Next::Poll)?;
        while next != Next::Sleep {
            driver.give_way();
            tokio::task::yield_now().await;
            next = poll(driver, next)?;
        }
    }
}

/// What the background thread does after a poll.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Poll,
    /// A transfer goes on, which the host may take over.
    PollUnlessLeased,
    Sleep,
}

fn poll(driver: &Driver, next: Next) -> Result<Next> {
    let mut engine = driver.lock()?;
    if next == Next::PollUnlessLeased && engine.is_leased() {
        return Ok(Next::Sleep);
    }
    engine.end_lease();
    let has_found = engine.poll(page_policy(driver), PollScope::All);
    // The host is woken first, as it waits for nothing that follows.
    if engine.has_notices() {
        drop(engine);
        driver.host.wake(driver);
        engine = driver.lock()?;
    }
    if engine.is_leased() {
        return Ok(Next::Sleep);
    }
    if has_found && engine.is_transferring() && !engine.is_leased() {
        return Ok(Next::PollUnlessLeased);
    }
    Ok(if engine.prepare_to_sleep() { Next::Sleep } else { Next::Poll })
}

async fn trim_idle(driver: &Driver) -> Result<()> {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        Block::trim();
        let idle = driver.lock()?.survey_idle();
        for id in idle {
            driver.with_engine_then_wake(|engine| engine.trim(id, page_policy(driver)))?;
            tokio::task::yield_now().await;
        }
    }
}

fn page_policy(driver: &Driver) -> PagePolicy {
    if driver.host.is_single_threaded() { PagePolicy::SendOnly } else { PagePolicy::Release }
}
