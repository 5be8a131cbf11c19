//! What libfabric's rxm needs beyond its `fi_info`.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::net::sockopt;

use super::sockets::{Socket, descriptors, is_same_address};

pub(super) const OVER_TCP: &str = "tcp;ofi_rxm";

/// The longest message that it sends with no rendezvous. Its `fi_info` gives only the far smaller inject size.
pub(super) fn eager_limit() -> usize {
    std::env::var("FI_OFI_RXM_BUFFER_SIZE").ok().and_then(|size| size.parse().ok()).unwrap_or(16 << 10)
}

/// The tcp listener inside an endpoint. When the endpoint closes, the provider leaks the sockets that this listener has
/// accepted and not yet answered.
pub(super) struct InnerListener {
    address: SocketAddr,
    /// With `FI_TCP_PORT_LOW_RANGE`, the connections of an earlier listener may have this address too.
    earlier_inodes: Vec<u64>,
}

impl InnerListener {
    /// No peer may know the address yet.
    pub fn new(address: SocketAddr) -> Self {
        Self { address, earlier_inodes: connections_at(address).map(|(_, inode)| inode).collect() }
    }

    /// The endpoint must still be open, so that no later listener can have its address.
    pub fn unanswered_callers(&self) -> UnansweredCallers {
        let accepted = connections_at(self.address).filter(|(_, inode)| !self.earlier_inodes.contains(inode));
        // A socket with no activity has received no request to answer.
        let is_unanswered = |socket: Socket| socket.activity().is_none_or(|activity| activity.bytes_written == 0);
        UnansweredCallers(accepted.filter(|(socket, _)| is_unanswered(*socket)).collect())
    }
}

/// Each socket comes with its inode. The inode is read first, as another thread may give the number to another file.
fn connections_at(address: SocketAddr) -> impl Iterator<Item = (Socket, u64)> {
    descriptors().filter_map(|socket| Some((socket, socket.inode()?))).filter(move |(socket, _)| {
        socket.local().is_some_and(|local| is_same_address(local, address))
            && socket.is_stream()
            && sockopt::socket_acceptconn(socket) == Ok(false)
    })
}

pub(super) struct UnansweredCallers(Vec<(Socket, u64)>);

impl UnansweredCallers {
    /// Closes the sockets that the provider has left open.
    ///
    /// # Safety
    ///
    /// The endpoint has closed.
    pub unsafe fn close(self) {
        for (socket, _) in self.0.into_iter().filter(|(socket, inode)| socket.inode() == Some(*inode)) {
            // SAFETY: the socket appeared while the endpoint's listener had the address, so that listener accepted it. The
            // inode shows that it is still open. Only the listener and its event queue knew of it, and both have closed.
            drop(unsafe { OwnedFd::from_raw_fd(socket.as_raw_fd()) });
        }
    }
}
