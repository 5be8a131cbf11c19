//! Handles to a connected endpoint, one for each thing that it can do.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use super::dropped::ReportOnDrop;
use super::entry::Entry;
use super::manager::{ListenSocketId, Shared};
use super::state::State;
use crate::link::{ConnectedQueue, PostError, SendKey};
use crate::memory::{Buffers, RegionSlice, SpanMut};
use crate::table::Id;
use crate::{Address, Error, ErrorKind, Result};

/// Buffered sends have half the send queue, so that a buffer once lent can always be sent. The other kinds share the rest.
fn half_of_send_queue(entry: &Entry) -> usize {
    entry.link().capabilities.send_depth.div_ceil(2)
}

/// One connection, dialled or accepted. It is a handle: clones are equal, and none is ever mistaken for a later
/// connection. It stays open until it is closed, even if every handle is dropped.
#[derive(Clone)]
pub struct ActiveEndpoint {
    pub(super) shared: Arc<Shared>,
    pub(super) id: Id,
}

impl ActiveEndpoint {
    fn inspect<T>(&self, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        self.shared.inspect(|state| state.entries.get(self.id).map(read))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Entry, &mut ConnectedQueue) -> Result<T>) -> Result<T> {
        self.shared.change(|State { entries, queue, starved, dropped, .. }| {
            let entry = entries.get_mut(self.id).filter(|entry| entry.is_established && !entry.is_closing);
            let entry = entry.ok_or_else(|| {
                Error::new(
                    ErrorKind::Closed,
                    "the endpoint is not connected: it has closed, or `Event::Established` is yet to come",
                )
            })?;
            let outcome = change(entry, queue);
            if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoResources) && !entry.is_starved {
                entry.is_starved = true;
                starved.push(self.id);
                dropped.set_awaited(true);
            }
            outcome.map_err(|error| error.at(&entry.link().remote))
        })
    }

    /// This end's address, until its last event has been handled.
    pub fn local_address(&self) -> Option<Address> {
        self.inspect(|entry| entry.link().local.clone())
    }

    /// The peer's address, until its last event has been handled.
    pub fn remote_address(&self) -> Option<Address> {
        self.inspect(|entry| entry.link().remote.clone())
    }

    /// The listener that has accepted it, until its last event has been handled. `None` if it was dialled.
    pub fn accepted_by(&self) -> Option<ListenSocketId> {
        self.inspect(|entry| entry.listener)?.map(ListenSocketId)
    }

    /// Its buffered sending, if it has send buffers.
    pub fn buffered(&self) -> Option<SendEndpointBuffered> {
        self.inspect(|entry| entry.resources.send.is_some())?.then(|| SendEndpointBuffered(self.clone()))
    }

    /// Its zero-copy sending, if it has header buffers. Both ways of sending share one order.
    pub fn zero_copy(&self) -> Option<SendEndpointZeroCopy> {
        self.inspect(|entry| entry.resources.headers.is_some())?.then(|| SendEndpointZeroCopy(self.clone()))
    }

    /// Its receiving, if it has receive buffers.
    pub fn receiver(&self) -> Option<ReceiveEndpoint> {
        self.inspect(|entry| entry.parameters.receive != Buffers::None)?.then(|| ReceiveEndpoint(self.clone()))
    }

    /// Sends a copy of a few bytes, with no buffer and no completion. The limit is the provider's: 128 bytes on tcp.
    /// tcp queues these without bound, so the caller must pace them. On verbs they count among the 64 unfinished
    /// zero-copy sends, past which this fails with [`ErrorKind::NoResources`].
    pub fn inject(&self, data: &[u8]) -> Result<()> {
        self.inject_any(data, None)
    }

    /// The same, with remote completion data: 8 bytes on tcp, and 4 on verbs.
    pub fn inject_with_data(&self, data: &[u8], remote_data: u64) -> Result<()> {
        self.inject_any(data, Some(remote_data))
    }

    fn inject_any(&self, data: &[u8], remote_data: Option<u64>) -> Result<()> {
        self.change(|entry, queue| {
            let most = entry.link().capabilities.max_inject;
            if data.len() > most {
                let cause = format!("an inject holds at most {most} bytes on this provider, not {}", data.len());
                return Err(Error::new(ErrorKind::MessageSize, cause));
            }
            let is_full = entry.resources.raw.unfinished_unbuffered() >= half_of_send_queue(entry);
            if entry.link().capabilities.completes_injects && is_full {
                return Err(no_resources());
            }
            entry.resources.raw.inject(queue, data, remote_data).map_err(not_posted)
        })
    }

    /// Takes no more sends, and closes it once all that were posted have reached the peer's host. Messages go on arriving
    /// until then. Its last event follows, with an error if `limit` has passed first or the peer has cut a send short.
    ///
    /// The peer's program gets them all if it goes on receiving. On tcp that holds only while it sends nothing itself.
    pub fn close_after_sends(&self, limit: Duration) {
        self.shared.change(|state| state.close_after_sends(self.id, limit));
    }

    /// Closes it at once, dropping what has not been sent. Its last event follows, and counts that. A second close does
    /// nothing.
    pub fn close(&self) {
        self.shared.change(|state| state.close(self.id));
    }
}

impl PartialEq for ActiveEndpoint {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for ActiveEndpoint {}

impl Hash for ActiveEndpoint {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl fmt::Debug for ActiveEndpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "ActiveEndpoint({:#x})", self.id.0)
    }
}

fn no_resources() -> Error {
    Error::new(ErrorKind::NoResources, "no resources: try again at the next `Event::Writable`")
}

fn not_posted(why: PostError) -> Error {
    match why {
        PostError::Busy => no_resources(),
        PostError::Failed(error) => error,
    }
}

/// A registered buffer to fill in place. Dropping it gives it back.
pub struct SendBuffer {
    /// The fields drop in this order, so the buffer is in its pool before anyone is told.
    span: SpanMut,
    report: ReportOnDrop,
}

impl Deref for SendBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.span
    }
}

impl DerefMut for SendBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.span
    }
}

impl fmt::Debug for SendBuffer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "SendBuffer({} bytes)", self.len())
    }
}

/// Lends registered buffers, sends them, and takes them back when the sends complete.
#[derive(Clone, Debug)]
pub struct SendEndpointBuffered(ActiveEndpoint);

impl SendEndpointBuffered {
    /// Fails with [`ErrorKind::NoResources`] if none is free, or if this endpoint holds 64 or a quarter of a shared pool.
    pub fn buffer(&self) -> Result<SendBuffer> {
        let span = self.0.change(|entry, _| {
            let pool = entry.resources.send.as_ref().ok_or_else(no_resources)?;
            let most = pool.quota_limit(entry.parameters.send == Buffers::Shared).min(half_of_send_queue(entry));
            (entry.quota.held() < most).then(|| pool.take_for(&entry.quota)).flatten().ok_or_else(no_resources)
        })?;
        Ok(SendBuffer { span, report: ReportOnDrop::new(self.0.shared.dropped.clone()) })
    }

    /// Sends the buffer's first `len` bytes as one message.
    pub fn send(&self, buffer: SendBuffer, len: usize, remote_data: Option<u64>) -> Result<()> {
        self.post(buffer, len, SendKey::None, remote_data)
    }

    /// The same, and [`Event::SendCompleted`](super::Event::SendCompleted) follows with the key.
    pub fn send_with_key(&self, buffer: SendBuffer, len: usize, key: u64, remote_data: Option<u64>) -> Result<()> {
        self.post(buffer, len, SendKey::Buffered(key), remote_data)
    }

    fn post(&self, mut buffer: SendBuffer, len: usize, key: SendKey, remote_data: Option<u64>) -> Result<()> {
        crate::error::check_range("the length", len, 0, buffer.len())?;
        buffer.span.truncate(len);
        self.0.change(|entry, queue| {
            entry.resources.raw.send_buffer(queue, buffer.span.freeze(), remote_data, key).map_err(not_posted)?;
            buffer.report.mark_sent();
            Ok(())
        })
    }

    /// How many buffers its pool has free.
    pub fn available(&self) -> usize {
        self.0.inspect(|entry| entry.resources.send.as_ref().map(|pool| pool.available())).flatten().unwrap_or(0)
    }

    /// The fewest that were free since the last call: for sizing pools.
    pub fn take_min_available(&self) -> usize {
        self.0
            .inspect(|entry| entry.resources.send.as_ref().map(|pool| pool.take_fewest_available()))
            .flatten()
            .unwrap_or(0)
    }
}

/// Sends from the caller's regions, behind a small copied header.
#[derive(Clone, Debug)]
pub struct SendEndpointZeroCopy(ActiveEndpoint);

impl SendEndpointZeroCopy {
    /// Sends the header and up to three parts as one message. [`Event::SendCompleted`](super::Event::SendCompleted)
    /// follows with the key. Fails with [`ErrorKind::NoResources`] if no header buffer is free, or 64 sends are unfinished.
    pub fn send(&self, header: &[u8], parts: &[RegionSlice], key: u64, remote_data: Option<u64>) -> Result<()> {
        self.0.change(|entry, queue| {
            let (pool, limits) =
                (entry.resources.headers.as_ref().ok_or_else(no_resources)?, entry.link().capabilities);
            crate::error::check_range("the header's length", header.len(), 0, pool.size().size)?;
            crate::error::check_range("the number of parts", parts.len(), 0, limits.max_gather.saturating_sub(1))?;
            let most = pool.quota_limit(entry.parameters.headers() == Buffers::Shared).min(half_of_send_queue(entry));
            let head = (entry.resources.raw.unfinished_unbuffered() < most)
                .then(|| pool.take())
                .flatten()
                .ok_or_else(no_resources)?;
            let head = head.into_copy_of(header.into());
            let spans: Vec<_> = [head].into_iter().chain(parts.iter().map(RegionSlice::span)).collect();
            entry.resources.raw.send(queue, &spans, remote_data, SendKey::ZeroCopy(key)).map_err(not_posted)
        })
    }
}

/// Keeps receive buffers posted.
#[derive(Clone, Debug)]
pub struct ReceiveEndpoint(ActiveEndpoint);

impl ReceiveEndpoint {
    /// Stops posting buffers. Once those that are posted are used, the provider holds the sender back. Fails with
    /// [`ErrorKind::Capability`] on the shared pool, where that would hold back every sender.
    pub fn pause(&self) -> Result<()> {
        self.0.change(|entry, _| {
            entry.is_paused = entry.resources.raw.own_receive_size().is_some();
            entry
                .is_paused
                .then_some(())
                .ok_or_else(|| Error::new(ErrorKind::Capability, "an endpoint on the shared pool cannot pause"))
        })
    }

    /// Posts its buffers again.
    pub fn resume(&self) {
        self.0.shared.change(|state| {
            if let Some(entry) = state.entries.get_mut(self.0.id) {
                entry.is_paused = false;
            }
            state.post_receives(self.0.id);
        });
    }
}
