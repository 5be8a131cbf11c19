//! Waiting for room, apart from sending.

use std::fmt;

use super::call_order::FirstInOrder;
use super::handle::Handle;
use crate::connection::Overflow;
use crate::error::check_range;
use crate::{Error, ErrorKind, Result};

/// Room for one message, from [`Connection::reserve`](crate::Connection::reserve). The connection's other sends, and its close, wait until this has been
/// used or dropped.
#[must_use]
pub struct Permit<'a> {
    handle: &'a Handle,
    len: usize,
    _order: FirstInOrder<'a>,
}

impl<'a> Permit<'a> {
    pub(super) async fn reserve(handle: &'a Handle, len: usize) -> Result<Self> {
        let _order = handle.send_order.enter().await;
        handle.check_unsplit()?;
        handle.until_room(|| handle.find_room(len)).await?;
        Ok(Self { handle, len, _order })
    }

    /// Copies the message, without waiting. It fails if that is longer than was reserved, or the connection has closed.
    pub fn send(self, data: impl AsRef<[u8]>) -> Result<()> {
        self.send_tagged(data, 0)
    }

    /// The same, with a tag.
    pub fn send_tagged(self, data: impl AsRef<[u8]>, tag: u64) -> Result<()> {
        let data = data.as_ref();
        check_range("the length of a reserved message", data.len(), 0, self.len)?;
        let taken = self.handle.send_copy(&[data], tag, Overflow::StageWithoutBuffer, None)?;
        let refused = || Error::new(ErrorKind::NoResources, "the provider has no room, though its queue is not full");
        taken.map(drop).ok_or_else(|| self.handle.at_peer(refused()))
    }
}

impl fmt::Debug for Permit<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Permit({} bytes)", self.len)
    }
}
