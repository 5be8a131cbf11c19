//! Who is woken by traffic: the caller's runtime, or the background thread where that cannot be.
#![allow(clippy::unwrap_used)]

mod common;

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use common::free_port;
use tokio::runtime::{Builder, Runtime};
use weftnet::{ConnectOptions, Connection, ListenOptions, Manager, ManagerOptions};

const ROUND_TRIPS: usize = 1000;

/// An executor with no tokio behind it.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (std::pin::pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

fn with_io() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// How often the process's first background thread has gone to sleep.
fn background_sleeps() -> usize {
    let threads = std::fs::read_dir("/proc/self/task").unwrap();
    let mut statuses = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("status")).ok());
    let status = statuses.find(|status| status.starts_with("Name:\tweftnet\n")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap().trim().parse().unwrap()
}

async fn echo(connection: &Connection) {
    for _ in 0..ROUND_TRIPS {
        connection.send(connection.recv().await.unwrap().unwrap().data).await.unwrap();
    }
}

/// Calls from a thread of its own while `serve` echoes. Returns how often the server's background thread slept.
fn sleeps_while(client: &Connection, serve: impl FnOnce()) -> usize {
    let call = async {
        for count in 0..ROUND_TRIPS {
            // The server gets time to fall asleep.
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(300) {}
            client.send(count.to_le_bytes()).await.unwrap();
            assert_eq!(client.recv().await.unwrap().unwrap().data[..], count.to_le_bytes());
        }
    };
    let before = background_sleeps();
    thread::scope(|scope| {
        scope.spawn(|| block_on(call));
        serve();
    });
    background_sleeps() - before
}

/// It is one test, as it looks at the process's threads.
#[test]
fn traffic_wakes_the_callers_runtime_and_any_other_executor_is_served_too() {
    let serving = Manager::new(ManagerOptions::default().spin(Duration::ZERO).runtime_has_io(true)).unwrap();
    let listener = block_on(serving.listen(free_port(0), ListenOptions::default())).unwrap();
    let client = block_on(common::manager().connect(listener.address(), ConnectOptions::default())).unwrap();
    let server = block_on(listener.accept()).unwrap();

    // The second one takes over from the first, which has gone.
    for _ in 0..2 {
        let sleeps = sleeps_while(&client, || with_io().block_on(echo(&server)));
        assert!(sleeps < ROUND_TRIPS / 2, "{sleeps} sleeps on a runtime with I/O");
    }

    // This runtime has the watch, and nothing drives it any more.
    let abandoned = with_io();
    sleeps_while(&client, || abandoned.block_on(echo(&server)));
    sleeps_while(&client, || abandoned.handle().block_on(echo(&server)));
    sleeps_while(&client, || with_io().block_on(echo(&server)));
    block_on(client.send("unread")).unwrap();
    block_on(client.flush()).unwrap();
    drop(abandoned);

    // This runtime has no I/O after all. tokio panics, and the background thread takes over.
    block_on(server.recv()).unwrap();
    let sleeps = sleeps_while(&client, || Builder::new_current_thread().build().unwrap().block_on(echo(&server)));
    assert!(sleeps > ROUND_TRIPS / 10, "{sleeps} sleeps on a runtime without I/O");
}
