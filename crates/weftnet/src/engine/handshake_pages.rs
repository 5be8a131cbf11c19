//! Sends a handshake's pages, and makes room for the peer's.

use crate::Result;
use crate::connection::Io;
use crate::memory::{Pool, PoolSize};
use crate::protocol::HANDSHAKE_PAGE;
use crate::transport::{CloseCause, LinkId, PostError};

pub fn send_page(io: &mut Io, link: LinkId, page: &[u8]) -> Result<()> {
    let staged = io.staging.take(page.len())?.into_copy_of(page.into());
    io.transport.send(link, &[&staged], None, 0).map_err(|error| match error {
        // The queue is empty, so the link is closing.
        PostError::Busy => CloseCause::Peer.error_once_open(),
        PostError::Failed(error) => error,
    })
}

pub fn post_handshake_receives(io: &mut Io, link: LinkId, count: usize) -> Result<()> {
    let pool = Pool::new(PoolSize { count, size: HANDSHAKE_PAGE })?;
    io.transport.post_receives(link, &|| pool.take())
}
