//! What polling a queue gives out.

use super::{LinkId, LinkRequest, OpenEndpoint};
use crate::memory::SpanMut;
use crate::table::Id;
use crate::{Address, Error, ErrorKind};

/// Names one listening port of one provider.
pub type SocketId = Id;

pub enum QueueEvent {
    /// A caller, with its private data.
    Request { socket: SocketId, request: Box<LinkRequest>, data: Vec<u8> },
    /// The socket cannot take its callers for now.
    CannotAccept { socket: SocketId, error: Error },
    /// Its port is free again.
    SocketClosed(SocketId),
    /// Until now a link may not have known its own address. A dialler gets the acceptor's private data.
    Connected { link: LinkId, local: Address, data: Vec<u8> },
    /// A connectionless link waits for its peer's name.
    EndpointOpened(Box<OpenEndpoint>),
    /// Shared receives do not say which link a message came by. Dropping the buffer returns it to its pool.
    Received { link: Option<LinkId>, buffer: SpanMut, remote_data: Option<u64> },
    /// A provider is moving bytes of which nothing shows yet, or is about to. It does that only while it is polled.
    Transferring,
    /// A message was larger than the shared receive buffers, and is lost.
    SharedOverflow { buffer_size: usize },
    /// A send, read or write has succeeded. One that fails closes its link.
    Completed { link: LinkId, context: u64 },
    /// A link's last event. The queue has let go of all its buffers.
    Closed { link: LinkId, cause: CloseCause },
}

/// Why a link closed.
#[derive(Clone, Debug)]
pub enum CloseCause {
    /// This end closed it.
    Local,
    /// The peer closed it, or died. tcp cannot tell which.
    Peer,
    /// A message was larger than its receive buffer.
    MessageTooLarge,
    /// The peer broke the link's own rules.
    Violation(Error),
    /// An operation failed, or it never connected. A listener that rejects it may give private data.
    Failed { error: Error, rejection: Vec<u8> },
}

impl CloseCause {
    /// The error of a link that never became a connection.
    pub fn error_while_connecting(&self) -> Error {
        let broke_off = |why: &str| {
            let cause = format!("the handshake broke off ({why}): the peer hung up, or does not speak libfabric");
            Error::new(ErrorKind::Reset, cause)
        };
        match self {
            Self::Local | Self::Peer => {
                Error::new(ErrorKind::Reset, "connection reset: the peer hung up during the handshake")
            }
            Self::Violation(error) => error.clone(),
            Self::MessageTooLarge => broke_off("a message was too large"),
            Self::Failed { error, .. } => match error.kind() {
                ErrorKind::Refused => error.reworded(
                    ErrorKind::Refused,
                    "connection refused: check that a listener is running there, with the same provider",
                ),
                ErrorKind::Fabric | ErrorKind::MessageSize => broke_off(error.cause()),
                kind => error.reworded(kind, format!("connecting failed: {}", error.cause())),
            },
        }
    }

    /// The error of a connection that has lost this link, and needed it.
    pub fn error_once_open(&self) -> Error {
        match self {
            Self::Failed { error, .. } => {
                error.reworded(ErrorKind::Reset, format!("the connection broke: {}", error.cause()))
            }
            _ => Error::new(ErrorKind::Reset, "connection reset: the peer died, or dropped it without a goodbye"),
        }
    }
}
