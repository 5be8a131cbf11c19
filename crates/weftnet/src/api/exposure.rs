//! Exposes memory to a connection's peer.

use std::fmt;
use std::time::Duration;

use super::Connection;
use super::closing::Deadline;
use crate::engine::Engine;
use crate::memory::{Exposable, User};
use crate::{Access, Region, RegionSlice, Result, Token};

/// Memory that the peer may use. Dropping it revokes it without waiting.
#[must_use]
pub struct Exposure<T> {
    open: Open,
    memory: T,
}

impl<T> fmt::Debug for Exposure<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Exposure").field("connection", &self.open.connection).finish_non_exhaustive()
    }
}

struct Open {
    connection: Connection,
    token: Token,
    /// For a region that its owner still holds.
    lent: Option<User>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.connection.0.update(|connection, _| connection.revoke(&self.token)).ok();
    }
}

impl<T> Exposure<T> {
    /// Send this to the peer.
    pub fn token(&self) -> Token {
        self.open.token
    }

    /// Waits out the transfers under way, and gives the memory back. If nothing moves for 10 s, it destroys the
    /// connection instead.
    ///
    /// If the future is dropped, so is the memory, and the revocation goes on with no deadline.
    pub async fn revoke(self) -> T {
        self.revoke_by(Deadline::UntilStalled).await
    }

    /// The same, but it destroys the connection after this long in all, whether or not anything moves. Dropping the future
    /// calls that off.
    pub async fn revoke_within(self, limit: Duration) -> T {
        self.revoke_by(Deadline::total(limit)).await
    }

    async fn revoke_by(self, deadline: Deadline) -> T {
        let (inner, token) = (&self.open.connection.0, &self.open.token);
        let _deadline = inner.runtime.destroy_at(deadline, inner.id, "revoke");
        inner.update(|connection, _| connection.revoke(token)).ok();
        let is_exposed =
            |engine: &Engine| engine.connection(inner.id).is_ok_and(|connection| connection.is_exposed(token));
        inner.until(|engine| (!is_exposed(engine)).then_some(())).await.ok();
        self.memory
    }
}

impl Connection {
    fn open<T>(&self, exposable: Exposable, memory: T) -> Result<Exposure<T>> {
        let token = self.0.update(|connection, io| connection.expose(io, exposable))??;
        Ok(Exposure { open: Open { connection: self.clone(), token, lent: None }, memory })
    }

    /// Lets the peer read a slice, with none of this program's code running. Many connections may expose the same one.
    pub fn expose(&self, slice: RegionSlice) -> Result<Exposure<()>> {
        self.open(Exposable::ReadOnly(slice.span()), ())
    }

    /// Lets the peer use a whole region, which must have no slices. [`Exposure::revoke`] gives it back.
    pub fn expose_region(&self, mut region: Region, access: Access) -> Result<Exposure<Region>> {
        self.open(Exposable::Writable(region.target()?, access), region)
    }

    /// The same, for a region that stays the caller's even if this fails or the exposure is dropped. It is
    /// [being written](Region::writable) until the exposure has ended.
    pub fn expose_mut(&self, region: &mut Region, access: Access) -> Result<Exposure<()>> {
        let mut exposure = self.open(Exposable::Writable(region.target()?, access), ())?;
        exposure.open.lent = Some(region.mark_lent());
        Ok(exposure)
    }
}
