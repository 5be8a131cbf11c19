//! The engine's side of streams.

use std::sync::Arc;

use super::{Engine, gone};
use crate::Result;
use crate::connection::{ConnectionId, Outgoing, Overflow, PagePolicy, StreamMessage, Urgency};
use crate::memory::{Staging, VolatileSlice};
use crate::protocol::Delivery;
use crate::transport::PollScope;

/// A burst of small messages that have to wait is sent by a poll after so many of them, unless another poll comes first.
const QUEUED_BETWEEN_POLLS: u64 = 256;

impl Engine {
    /// Where to stage large messages. With `in_files`, it is a new one, whose files are for one group of peers on this host.
    pub fn open_staging(&mut self, in_files: bool) -> Arc<Staging> {
        if !in_files {
            return self.io.staging.clone();
        }
        let staging = Arc::new(Staging::in_files());
        self.io.file_stagings.push(Arc::downgrade(&staging));
        staging
    }

    /// For the page's writer. Copies a small message, and returns whether it has left. If not, it waits on its stream, and a poll
    /// must follow.
    pub fn send_small(
        &mut self,
        id: ConnectionId,
        message: StreamMessage,
        parts: &[VolatileSlice<'_>],
    ) -> Result<bool> {
        if self.connection(id)?.is_stream_clear(message.stream) {
            let taken = self.send(id, Outgoing::new(parts, message.tag, Overflow::StageAll, None))?;
            if taken.is_some() {
                return Ok(true);
            }
        }
        self.connections.get_mut(id).ok_or_else(gone)?.connection.queue_small(&self.io, message, parts)?;
        self.connections.dirty.push(id);
        self.apply_urgency(Urgency::AwaitsPoll);
        if message.ticket.is_multiple_of(QUEUED_BETWEEN_POLLS) {
            self.poll(PagePolicy::KeepFilling, PollScope::Data);
        }
        Ok(false)
    }

    /// A connection's next delivery. If that is a stream's message, the stream gets its credit back.
    pub fn take_delivery(&mut self, id: ConnectionId) -> Option<Delivery> {
        let connection = self.connection_mut(id).ok()?;
        let delivery = connection.take_delivery()?;
        if let Delivery::Message { stream: stream @ 1.., data, .. } = &delivery {
            let is_due = connection.free_stream_credit(*stream, data.len());
            if is_due {
                self.io.read_clock();
                self.advance(id);
            }
        }
        Some(delivery)
    }
}
