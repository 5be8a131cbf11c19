//! What polling the transport gives out.

use super::Cause;
use crate::fabric::Request;
use crate::memory::SpanMut;
use crate::table::Id;
use crate::{Address, Error};

pub enum TransportEvent {
    Request {
        listener: Id,
        request: Request,
    },
    /// The listener cannot accept its callers for now.
    Shortage {
        listener: Id,
        error: Error,
    },
    ListenerClosed(Id),
    Connected {
        link: Id,
        /// Until now a link may not have known its own address.
        local: Address,
        data: Vec<u8>,
    },
    /// A shared context does not say which link it came by. Dropping the buffer returns it to its pool.
    Received {
        link: Option<Id>,
        buffer: SpanMut,
        remote_data: Option<u64>,
    },
    /// A message was larger than the shared context's buffers, and is lost.
    SharedOverflow {
        buffer_size: usize,
    },
    Finished {
        link: Id,
        token: u64,
    },
    /// A link's last event. The provider has let go of all its buffers.
    Closed {
        link: Id,
        cause: Cause,
    },
}
