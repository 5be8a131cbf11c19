//! The handle to a connection: what it is, and how it closes. Its sending, receiving and remote memory have a file each.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::deadline::Deadline;
use super::handle::{Handle, until_closed};
use super::runtime::Runtime;
use crate::connection::{ConnectionId, Description, SharedConnection};
use crate::error::closed;
use crate::{Address, ConnectionStats, Error, RailChange, Result};

/// Whole messages, in order, once each. Clones are handles to the same connection.
///
/// Dropping the last handle closes it gracefully in the background, for which the process must go on living. Call
/// [`close`](Self::close) or [`Manager::close`](crate::Manager::close) to wait for that. For a deadline on any call, drop its
/// future: each says what that does.
#[derive(Clone)]
pub struct Connection(pub(super) Arc<Handle>);

/// What one end of a connection can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// It has send buffers, and the peer has receive buffers.
    pub send: bool,
    /// It has receive buffers, and the peer has send buffers.
    pub receive: bool,
    /// The largest message that it may send.
    pub max_message_size: usize,
}

impl Connection {
    pub(super) fn new(runtime: &Arc<Runtime>, id: ConnectionId) -> Result<Self> {
        let handle = Arc::new(Handle::new(runtime, runtime.control().connection(id)?));
        runtime.registry.add_connection(handle.shared.clone(), Arc::<Handle>::downgrade(&handle));
        // The manager's close may have missed it, and will leave no thread to drive it.
        if runtime.takes_no_connections.load(SeqCst) {
            Self(handle).destroy();
            return Err(closed("the manager is closed"));
        }
        Ok(Self(handle))
    }

    /// For calls and topics, which send on streams.
    #[inline]
    pub(crate) fn shared(&self) -> &SharedConnection {
        &self.0.shared
    }

    pub(crate) fn engine(&self) -> &crate::engine::Engine {
        &self.0.runtime.background.engine
    }

    /// The same at both ends, unless it is raw, and no secret: for logs.
    pub fn id(&self) -> &str {
        &self.0.shared.description.id
    }

    /// This end's address.
    pub fn local_address(&self) -> &Address {
        &self.0.shared.description.local
    }

    /// The peer's address, with the provider that the two ends met over.
    pub fn remote_address(&self) -> &Address {
        &self.0.shared.description.remote
    }

    /// What carries its first rail: `tcp`, `verbs`, or `shm` for shared memory.
    pub fn transport(&self) -> &str {
        &self.0.shared.description.transport
    }

    /// What both ends' options let this end do.
    pub fn capabilities(&self) -> Capabilities {
        let Description { sends, receives, max_message, .. } = *self.0.shared.description;
        Capabilities { send: sends, receive: receives, max_message_size: max_message }
    }

    /// The peer's [`metadata`](crate::ConnectionOptions::metadata).
    pub fn peer_metadata(&self) -> &[u8] {
        &self.0.shared.description.peer_metadata
    }

    /// The certificate that the peer has proved, as DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.0.shared.description.peer_certificate.as_deref()
    }

    /// Waits until a rail goes down or comes up, and gives `None` once the connection has closed. Each change goes to one
    /// caller, and dropping the future loses none.
    pub async fn rail_change(&self) -> Option<RailChange> {
        let attempt = || {
            let mut connection = self.0.shared.lock();
            let change = connection.take_rail_change();
            (change.is_some() || connection.is_closed()).then_some(change)
        };
        self.0.shared.signal.until(attempt).await
    }

    /// Its counters.
    pub fn stats(&self) -> ConnectionStats {
        let stats = self.0.shared.stats();
        ConnectionStats { unread_bytes: stats.unread_bytes + self.0.unread.lock().bytes(), ..stats }
    }

    /// Sends nothing more, and flushes. The peer may go on sending; when both have ended, the connection closes.
    ///
    /// It first waits for the transfers that are to [`notify`](crate::TransferOptions::notify), so their futures must go on being
    /// polled, or be dropped.
    ///
    /// If the future is dropped, the connection has ended unless an earlier send, or a transfer's notice, was still waiting.
    pub async fn end(&self) -> Result<()> {
        self.0.end(|| self.0.send_order.enter()).await
    }

    /// Delivers everything sent, then closes both ways. What has arrived can still be read. If nothing moves for
    /// 10 s, it destroys the connection and fails.
    ///
    /// If the future is dropped, nothing is lost, and the close goes on as far as [`end`](Self::end) would, with no
    /// deadline. Call it again to finish it.
    pub async fn close(&self) -> Result<()> {
        self.close_by(Deadline::UntilStalled).await
    }

    /// The same, but it destroys the connection after this long in all, whether or not anything moves. Dropping the future
    /// calls that off.
    pub async fn close_within(&self, limit: Duration) -> Result<()> {
        self.close_by(Deadline::total(limit)).await
    }

    pub(super) async fn close_by(&self, deadline: Deadline) -> Result<()> {
        let _deadline = self.0.runtime.destroy_at(deadline, &self.0.shared, "close");
        self.0.shared.update(|connection| connection.stop_reading());
        // A permit that is never used would keep `end` waiting even after the deadline.
        tokio::select! {
            biased;
            _ = self.end() => self.closed().await,
            outcome = self.closed() => outcome,
        }
    }

    /// Closes at once. The peer sees a reset.
    pub fn destroy(&self) {
        self.fail(closed("the connection was destroyed"));
    }

    /// Closes at once, for a reason that its other calls then fail with. What has arrived can still be read.
    pub(crate) fn fail(&self, error: Error) {
        self.0.shared.destroy(error);
    }

    /// Waits until it has closed. An error unless that was graceful; then
    /// [`messages_acknowledged`](crate::ConnectionStats::messages_acknowledged) says where to resume. Dropping the future
    /// changes nothing.
    pub async fn closed(&self) -> Result<()> {
        until_closed(&self.0.shared).await
    }

    pub(super) fn is_open(&self) -> bool {
        !self.0.shared.lock().is_closed()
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
