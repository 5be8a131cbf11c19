//! The background thread. It stands in for every poller that no other thread polls, and runs the tasks that dial and listen.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Notify, SetOnce};

use super::Engine;
use super::tasks::Tasks;
use crate::connection::NoticeBoard;
use crate::link::{HostNetwork, Network, SharedQueue};
use crate::memory::{Block, SpareKeeper};
use crate::platform::{Reactor, Readiness};
use crate::progress::{Host, Poller, PollerSetup, Pollers, stand_in};
use crate::{Error, ManagerOptions, Result};

const TRIM_INTERVAL: Duration = Duration::from_secs(2);
/// How long [`BackgroundThread::finish`] lets tasks run. Only a task whose owner has stopped polling it takes so long.
const LONGEST_FINISH: Duration = Duration::from_secs(1);

/// Dropping it closes everything at once.
pub struct BackgroundThread {
    pub engine: Arc<Engine>,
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
    /// With a board, one thread makes all calls and takes all notices, as in Node.
    pub fn start(options: ManagerOptions, board: Option<Arc<NoticeBoard>>) -> Result<Self> {
        let options = options.checked()?;
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Error::system("start the background thread", error))?;
        let tasks = Arc::new(Tasks::on(runtime.handle().clone()));
        // A plain drop would panic if this call fails inside the caller's own tokio runtime.
        let runtime = scopeguard::guard(runtime, Runtime::shutdown_background);

        let reactor = Arc::new(Reactor::with_host()?);
        let network = Arc::new(HostNetwork::new(&reactor, options.registration_cache_bytes, &options.devices));
        let host = board.clone().map(|board| board as Arc<dyn Host>);
        let first = start_poller(reactor, network.queues(), host, &options, runtime.handle())?;
        let open_another = {
            let (options, runtime) = (options.clone(), runtime.handle().clone());
            move || start_poller(Reactor::with_host()?.into(), Vec::new(), None, &options, &runtime)
        };
        let pollers = Pollers::new(first, if board.is_none() { Some(Box::new(open_another)) } else { None });
        let (engine, ending) = (Arc::new(Engine::new(options, network, pollers, board)?), Arc::new(Ending::default()));
        let work = {
            let (engine, tasks, ending) = (engine.clone(), tasks.clone(), ending.clone());
            move || {
                scopeguard::defer!(_ = ending.has_stopped.set(()););
                let _spares = SpareKeeper::new();
                runtime.block_on(run(&engine, &ending));
                engine.around.pollers.open_no_more();
                drop(runtime);
                tasks.let_go_of_runtime();
                engine.close_devices();
            }
        };
        let thread = thread::Builder::new().name("weftnet".into()).spawn(work);
        Ok(Self { engine, tasks, ending, thread: Some(thread.map_err(Error::no_thread)?).into() })
    }

    /// Closes everything, and returns when the thread can wake its host no more.
    pub fn stop(&self) {
        self.ending.stop_now.notify_one();
        self.join();
        self.engine.control.stop();
        self.engine.close_devices();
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

/// Opens a poller, and has the background thread stand in for it.
fn start_poller(
    reactor: Arc<Reactor>,
    queues: Vec<Arc<SharedQueue>>,
    host: Option<Arc<dyn Host>>,
    options: &ManagerOptions,
    runtime: &Handle,
) -> Result<Arc<Poller>> {
    let setup = PollerSetup { platform: reactor.clone(), host_descriptor: reactor.host_descriptor(), queues, host };
    let (poller, _inside) = (Poller::new(setup, options), runtime.enter());
    let (standing_in, readiness) = (poller.clone(), Readiness::of(reactor.descriptor()?)?);
    let reactor = scopeguard::guard(reactor, |reactor| reactor.close());
    runtime.spawn(async move {
        let Err(error) = stand_in(&standing_in, &reactor, readiness).await;
        tracing::debug!(%error, "the background thread has stopped polling");
    });
    Ok(poller)
}

async fn run(engine: &Engine, ending: &Ending) {
    let until_no_task_is_left = async {
        // The task that stands in for a poller never ends.
        while Handle::current().metrics().num_alive_tasks() > engine.around.pollers.iter().count() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let finish = async {
        ending.stop_after_tasks.notified().await;
        tokio::time::timeout(LONGEST_FINISH, until_no_task_is_left).await
    };
    tokio::select! {
        biased;
        () = ending.stop_now.notified() => {}
        _ = finish => {}
        () = trim_idle(engine) => {}
    }
}

async fn trim_idle(engine: &Engine) {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        Block::trim();
        engine.trim();
        for connection in engine.control.connections() {
            if connection.trim_if_idle(engine.poller().background_page_policy()) {
                tokio::task::yield_now().await;
            }
        }
    }
}
