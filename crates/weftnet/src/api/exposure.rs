//! Exposes memory to a connection's peer.

use std::fmt;
use std::time::Duration;

use super::Connection;
use super::deadline::Deadline;
use crate::connection::RemoteMemory;
use crate::memory::{Exposable, User};
use crate::{Result, Token};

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
        self.connection.0.shared.update(|connection| RemoteMemory(connection).revoke(&self.token));
    }
}

impl<T> Exposure<T> {
    pub(super) fn open(connection: &Connection, exposable: Exposable, memory: T) -> Result<Self> {
        let token = connection.0.shared.update(|connection| RemoteMemory(connection).expose(exposable))?;
        Ok(Self { open: Open { connection: connection.clone(), token, lent: None }, memory })
    }

    pub(super) fn keep_lent(&mut self, lent: User) {
        self.open.lent = Some(lent);
    }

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
        let (handle, token) = (&self.open.connection.0, &self.open.token);
        let shared = &handle.shared;
        let _deadline = handle.runtime.destroy_at(deadline, shared, "revoke");
        shared.update(|connection| RemoteMemory(connection).revoke(token));
        shared.until(&shared.signal, || (!RemoteMemory(&mut shared.lock()).is_exposed(token)).then_some(())).await;
        self.memory
    }
}
