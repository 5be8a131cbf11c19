//! The handle to a connection. Its sending, receiving, remote memory and closing have a file each.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::call_order::CallOrder;
use super::runtime::{Runtime, Subject};
use super::send_buffer::Lending;
use super::unread::Unread;
use crate::connection::{self, ConnectionId, Description, Io, PageWriter, Status};
use crate::engine::Engine;
use crate::error::closed;
use crate::{Address, ConnectionStats, Error, RailChange, Result};

pub(super) struct Inner {
    pub runtime: Arc<Runtime>,
    pub id: ConnectionId,
    pub signal: Arc<Notify>,
    pub description: Description,
    /// Nothing is packed past the sends that are in it.
    pub send_order: CallOrder,
    /// How many transfers have yet to send their notices, which `end` waits for.
    pub unsent_notices: watch::Sender<usize>,
    pub writer: Option<PageWriter>,
    pub lending: Lending,
    pub receive_order: CallOrder,
    /// Taken after the engine's lock, where both are held.
    pub unread: Mutex<Unread>,
    _release: ReleaseIfStopped,
}

/// A task on the background thread has the engine forget a connection that was dropped. This does so once that thread has stopped.
struct ReleaseIfStopped(Arc<Runtime>, ConnectionId);

impl Drop for ReleaseIfStopped {
    fn drop(&mut self) {
        let Self(runtime, id) = self;
        if runtime.background.has_stopped() {
            runtime.with_engine(|engine| engine.release(*id)).ok();
            runtime.unsubscribe(Subject::Connection(*id));
            runtime.registry.remove_connection(*id, Ok(()));
        }
    }
}

/// Whole messages, in order, once each. Clones are handles to the same connection.
///
/// Dropping the last handle closes it gracefully in the background, for which the process must go on living. Call
/// [`close`](Self::close) or [`Manager::close`](crate::Manager::close) to wait for that. For a deadline on any call, drop its
/// future: each says what that does.
#[derive(Clone)]
pub struct Connection(pub(super) Arc<Inner>);

/// What one end of a connection can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// It has send buffers, and the peer has receive buffers.
    pub send: bool,
    /// The reverse.
    pub receive: bool,
    /// The largest message that it may send.
    pub max_message_size: usize,
}

impl Inner {
    pub async fn until<T>(&self, mut attempt: impl FnMut(&mut Engine) -> Option<T>) -> Result<T> {
        self.runtime.until(&self.signal, || self.runtime.with_engine(&mut attempt)).await
    }

    /// Changes the connection, and lets it act on that.
    pub fn update<T>(&self, change: impl FnOnce(&mut connection::Connection, &mut Io) -> T) -> Result<T> {
        self.runtime.with_engine(|engine| engine.update(self.id, change))?
    }

    /// Waits until `is_reached` holds, or fails with the reason that it never will.
    pub async fn reach(&self, is_reached: impl Fn(Status) -> bool) -> Result<()> {
        let attempt = |engine: &mut Engine| {
            let status = engine.status(self.id);
            if is_reached(status) { Some(Ok(())) } else { status.closed.then(|| Err(self.closed_error(engine))) }
        };
        self.until(attempt).await?
    }

    pub fn closed_error(&self, engine: &Engine) -> Error {
        engine.connection(self.id).map_or_else(|gone| gone.at(&self.description.remote), |it| it.closed_error())
    }
}

impl Connection {
    pub(super) fn new(runtime: &Arc<Runtime>, id: ConnectionId) -> Result<Self> {
        let signal = runtime.subscribe(Subject::Connection(id));
        let (description, writer) = {
            let engine = runtime.driver().lock()?;
            (engine.connection(id)?.description().clone(), engine.page_writer(id)?)
        };
        let inner = Arc::new(Inner {
            runtime: runtime.clone(),
            id,
            signal,
            description,
            send_order: CallOrder::default(),
            unsent_notices: watch::Sender::default(),
            writer,
            lending: Lending::default(),
            receive_order: CallOrder::default(),
            unread: Mutex::default(),
            _release: ReleaseIfStopped(runtime.clone(), id),
        });
        runtime.registry.add_connection(&inner);
        // The manager's close may have missed it, and will leave no thread to drive it.
        if runtime.takes_no_connections.load(SeqCst) {
            Self(inner).destroy();
            return Err(closed("the manager is closed"));
        }
        Ok(Self(inner))
    }

    /// The same at both ends, unless it is raw, and no secret: for logs.
    pub fn id(&self) -> &str {
        &self.0.description.id
    }

    /// This end's address.
    pub fn local_address(&self) -> &Address {
        &self.0.description.local
    }

    /// The peer's address, with the provider that the two ends met over.
    pub fn remote_address(&self) -> &Address {
        &self.0.description.remote
    }

    /// What carries its first rail: `tcp`, `verbs`, or `shm` for shared memory.
    pub fn transport(&self) -> &str {
        &self.0.description.transport
    }

    /// What both ends' options let this end do.
    pub fn capabilities(&self) -> Capabilities {
        let Description { sends, receives, max_message, .. } = self.0.description;
        Capabilities { send: sends, receive: receives, max_message_size: max_message }
    }

    /// The peer's [`metadata`](crate::ConnectionOptions::metadata).
    pub fn peer_metadata(&self) -> &[u8] {
        &self.0.description.peer_metadata
    }

    /// The certificate that the peer has proved, as DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.0.description.peer_certificate.as_deref()
    }

    /// Waits until a rail goes down or comes up, and gives `None` once the connection has closed. Each change goes to one
    /// caller, and dropping the future loses none.
    pub async fn rail_change(&self) -> Option<RailChange> {
        let Inner { runtime, signal, id, .. } = &*self.0;
        let attempt = |engine: &mut Engine| {
            let change = engine.connection_mut(*id).ok().and_then(|it| it.take_rail_change());
            (change.is_some() || engine.status(*id).closed).then_some(change)
        };
        runtime.until_without_polling(signal, attempt).await.ok()?
    }

    /// Its counters.
    pub fn stats(&self) -> ConnectionStats {
        let stats =
            self.0.runtime.with_engine(|engine| engine.connection_stats(self.0.id)).flatten().unwrap_or_default();
        ConnectionStats { unread_bytes: stats.unread_bytes + self.0.unread.lock().bytes(), ..stats }
    }
}

/// Handles are equal if they are to the same end of the same connection.
impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Connection {}

impl fmt::Debug for Connection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Connection({})", self.remote_address())
    }
}
