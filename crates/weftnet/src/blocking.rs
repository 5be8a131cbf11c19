//! Plain connections for programs with no executor. It needs the `blocking` feature.
//!
//! ```
//! use weftnet::blocking;
//!
//! let listener = blocking::listen("127.0.0.1:0")?;
//! let client = blocking::connect(listener.address())?;
//! let server = listener.accept()?;
//!
//! client.send("hello")?;
//! client.close()?;
//! assert_eq!(server.recv()?.unwrap().data, "hello");
//! # Ok::<(), weftnet::Error>(())
//! ```
//!
//! [`wait`] makes any other call of a [`Manager`](crate::Manager), a connection or a mesh a blocking one. For options, open
//! with those, and convert the result with `From`.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::task::coop;

use crate::progress::IS_BLOCKING;
use crate::{Address, Error, ErrorKind, Message, Result, ToAddresses};

struct Unpark {
    thread: Thread,
    /// The thread's own token would not do: anything that the future calls may park, and use it up.
    is_woken: AtomicBool,
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Release);
        self.thread.unpark();
    }
}

/// Polls the future on this thread. `None` if it is still pending after `limit`.
fn run<T>(mut future: Pin<&mut impl Future<Output = T>>, limit: Duration) -> Option<T> {
    let began = Instant::now();
    let _restore = scopeguard::guard(IS_BLOCKING.replace(true), |before| IS_BLOCKING.set(before));
    let unpark = Arc::new(Unpark { thread: thread::current(), is_woken: false.into() });
    let waker = Waker::from(unpark.clone());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        let left = limit.checked_sub(began.elapsed())?;
        let is_woken = unpark.is_woken.swap(false, Acquire);
        if !is_woken {
            thread::park_timeout(left);
        }
    }
}

/// Blocks this thread until the future is ready.
pub fn wait<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(coop::unconstrained(future));
    loop {
        let finished = run(future.as_mut(), Duration::MAX);
        if let Some(output) = finished {
            return output;
        }
    }
}

/// The same, but after `limit` it drops the future and fails with [`ErrorKind::TimedOut`].
pub fn wait_timeout<T>(limit: Duration, future: impl Future<Output = Result<T>>) -> Result<T> {
    let timed_out =
        || Error::new(ErrorKind::TimedOut, format!("the call did not finish within {} ms", limit.as_millis()));
    run(pin!(coop::unconstrained(future)), limit).ok_or_else(timed_out)?
}

/// See [`crate::listen`].
pub fn listen(address: impl ToAddresses) -> Result<Listener> {
    wait(crate::listen(address)).map(Listener)
}

/// See [`crate::connect`].
pub fn connect(address: impl ToAddresses) -> Result<Connection> {
    wait(crate::connect(address)).map(Connection)
}

/// A [`crate::Listener`] whose calls block.
#[derive(Debug)]
pub struct Listener(crate::Listener);

impl Listener {
    /// Where it listens, with the port that was picked.
    pub fn address(&self) -> &Address {
        self.0.address()
    }

    /// See [`crate::Listener::accept`].
    pub fn accept(&self) -> Result<Connection> {
        wait(self.0.accept()).map(Connection)
    }

    /// For its other calls.
    pub fn as_async(&self) -> &crate::Listener {
        &self.0
    }
}

impl From<crate::Listener> for Listener {
    fn from(listener: crate::Listener) -> Self {
        Self(listener)
    }
}

/// A [`crate::Connection`] whose calls block. Clones are handles to the same connection, for other threads.
#[derive(Clone, Debug)]
pub struct Connection(crate::Connection);

impl Connection {
    /// See [`crate::Connection::send`].
    pub fn send(&self, data: impl AsRef<[u8]>) -> Result<()> {
        wait(self.0.send(data))
    }

    /// See [`crate::Connection::send_tagged`].
    pub fn send_tagged(&self, data: impl AsRef<[u8]>, tag: u64) -> Result<()> {
        wait(self.0.send_tagged(data, tag))
    }

    /// See [`crate::Connection::recv`].
    pub fn recv(&self) -> Result<Option<Message>> {
        wait(self.0.recv())
    }

    /// The same, but after `limit` it fails with [`ErrorKind::TimedOut`], which loses nothing.
    pub fn recv_timeout(&self, limit: Duration) -> Result<Option<Message>> {
        wait_timeout(limit, self.0.recv())
    }

    /// See [`crate::Connection::flush`].
    pub fn flush(&self) -> Result<()> {
        wait(self.0.flush())
    }

    /// See [`crate::Connection::end`].
    pub fn end(&self) -> Result<()> {
        wait(self.0.end())
    }

    /// See [`crate::Connection::close`].
    pub fn close(&self) -> Result<()> {
        wait(self.0.close())
    }

    /// For its other calls.
    pub fn as_async(&self) -> &crate::Connection {
        &self.0
    }
}

impl From<crate::Connection> for Connection {
    fn from(connection: crate::Connection) -> Self {
        Self(connection)
    }
}
