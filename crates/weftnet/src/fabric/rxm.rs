//! What libfabric's rxm needs beyond its `fi_info`.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::net::sockopt;

use super::sockets::{Socket, descriptors, is_same_address};

pub(super) const OVER_TCP: &str = "tcp;ofi_rxm";

/// The longest message that it sends with no rendezvous. Its `fi_info` gives only the far smaller inject size.
pub(super) fn eager_limit() -> usize {
    std::env::var("FI_OFI_RXM_BUFFER_SIZE").ok().and_then(|size| size.parse().ok()).unwrap_or(16 << 10)
}

/// The sockets that an endpoint's inner tcp listener has accepted and not yet answered, each with its inode. The provider
/// leaks these sockets when the endpoint closes.
pub(super) struct UnansweredCallers(Vec<(Socket, u64)>);

impl UnansweredCallers {
    /// The endpoint must still be open, so that no other listener can have its address.
    pub fn at(address: SocketAddr) -> Self {
        let is_unanswered = |socket: &Socket| {
            socket.local().is_some_and(|local| is_same_address(local, address))
                && socket.is_stream()
                && sockopt::socket_acceptconn(socket) == Ok(false)
                && socket.activity().is_none_or(|activity| activity.bytes_written == 0)
        };
        Self(descriptors().filter(is_unanswered).filter_map(|socket| Some((socket, socket.inode()?))).collect())
    }

    /// Closes the sockets that the provider has left open.
    ///
    /// # Safety
    ///
    /// The endpoint has closed.
    pub unsafe fn close(self) {
        for (socket, _) in self.0.into_iter().filter(|(socket, inode)| socket.inode() == Some(*inode)) {
            // SAFETY: the inode shows that the descriptor is still the accepted socket. Only the endpoint's listener and
            // event queue knew of it, and they have closed with the endpoint.
            drop(unsafe { OwnedFd::from_raw_fd(socket.as_fd().as_raw_fd()) });
        }
    }
}
