//! One connected endpoint and its posted receives.

use std::sync::Arc;

use super::SEND_DEPTH;
use super::blank::mark_blank;
use crate::fabric::{Domain, Endpoint, Errno, Limits, Operation};
use crate::memory::{Pool, PoolSize, RegistrationCache, Span, Target};
use crate::{Address, Error, ErrorKind, Result};

/// Where a link's receives come from.
pub enum Receives {
    /// Its own buffers. `first` is posted before the link connects, and there is room for `depth` in all.
    Own { first: Option<Arc<Pool>>, depth: usize },
    /// The device's shared context, which the first such link opens with this size.
    Shared(PoolSize),
}

/// Why a link closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// This end closed it.
    Local,
    /// The peer closed it, or died. tcp cannot tell which.
    Peer,
    /// An operation failed, or it never connected. The data is that of a rejection.
    Failed(Errno, Vec<u8>),
}

impl Cause {
    /// The error of a link that never became a connection. `explain` reads a rejection's data.
    pub fn before_connecting(&self, explain: impl FnOnce(&[u8]) -> Option<Error>) -> Error {
        let Self::Failed(errno, data) = self else {
            return Error::new(ErrorKind::Reset, "connection reset: the peer hung up during the handshake");
        };
        explain(data).unwrap_or_else(|| match errno.kind() {
            ErrorKind::Refused => Error::new(
                ErrorKind::Refused,
                "connection refused: check that a listener is running there, with the same provider",
            ),
            ErrorKind::Fabric | ErrorKind::MessageSize => Error::new(
                ErrorKind::Reset,
                format!("the handshake broke off ({errno}): the peer hung up, or does not speak libfabric"),
            ),
            _ => errno.during("connecting"),
        })
    }
}

/// What is fixed once a link exists.
#[derive(Clone, Debug)]
pub struct Route {
    pub local: Address,
    pub remote: Address,
    pub limits: Limits,
}

pub struct Link {
    pub endpoint: Endpoint<Span, Target>,
    pub domain: Arc<Domain>,
    pub device: usize,
    pub queue: usize,
    pub reserved: usize,
    pub route: Route,
    pub connected: bool,
    pub closing: Option<Cause>,
    pub sends: usize,
    /// The receives that are posted, or `None` on a shared context.
    pub receives: Option<usize>,
}

impl Link {
    pub fn takes_sends(&self) -> bool {
        self.closing.is_none() && self.sends < SEND_DEPTH.min(self.route.limits.send_depth)
    }
}

/// Posts a pool's free buffers, and returns how many.
pub fn post_receives(
    endpoint: &mut Endpoint<Span, Target>,
    pool: &Arc<Pool>,
    room: usize,
    domain: &Arc<Domain>,
    cache: &mut RegistrationCache,
) -> Result<usize> {
    let mut posted = 0;
    while posted < room
        && let Some(buffer) = pool.take()
    {
        let buffer = cache.register(domain, mark_blank(buffer))?;
        match endpoint.post(Operation::Receive(buffer), 0) {
            Ok(()) => posted += 1,
            // There is room, so the peer has gone. The provider says so after what had arrived.
            Err(Errno::AGAIN) => break,
            Err(errno) => return Err(errno.during("fi_recv")),
        }
    }
    Ok(posted)
}
