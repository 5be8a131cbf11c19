//! The engine's calls that expose memory, and read or write the peer's.

use super::channel::Channel;
use super::keying::Keying;
use super::messages::Messages;
use super::transfers::{Local, Report, Staged};
use super::{Engine, Token, closed, incapable};
use crate::memory::Exposable;
use crate::table::Id;
use crate::{Error, Result};

impl Engine {
    fn remote_memory(&mut self, id: Id) -> Result<&mut Messages> {
        let channel = self.channel(id)?;
        if channel.ending().is_some() {
            return Err(channel.closed_error());
        }
        let remote = channel.description.remote.clone();
        channel.messages().ok_or_else(|| incapable("a raw connection has no remote memory").at(&remote))
    }

    pub fn expose(&mut self, id: Id, memory: Exposable) -> Result<Token> {
        self.remote_memory(id)?;
        let Some(messages) = self.channels.get_mut(id).and_then(Channel::messages) else {
            return Err(closed("it is closed"));
        };
        let (size, access) = (memory.span().len(), memory.access());
        let keying = Keying::start(&mut self.io, id, &messages.ports, memory, false);
        let token = messages.exposures.expose(
            &mut messages.session,
            self.io.transport.registration_cache(),
            keying,
            size,
            access,
        );
        self.update(id, |_| ());
        token
    }

    /// A `REMOTE` notice follows when [`Self::is_exposed`] turns false.
    pub fn revoke(&mut self, id: Id, token: &Token) {
        self.update(id, |channel| {
            channel.messages().map(|messages| messages.exposures.revoke(&mut messages.session, token.id))
        });
    }

    pub fn is_exposed(&mut self, id: Id, token: &Token) -> bool {
        self.channels
            .get_mut(id)
            .and_then(Channel::messages)
            .is_some_and(|messages| messages.exposures.is_open(&token.id))
    }

    pub fn revocations_ended(&mut self, id: Id) -> u64 {
        self.channels.get_mut(id).and_then(Channel::messages).map_or(0, |messages| messages.exposures.revoked)
    }

    /// Returns a handle. `REMOTE` notices follow, each with a [`Report`] to take.
    pub fn start_transfer(&mut self, id: Id, token: &Token, local: Local, remote_offset: u64) -> Result<u64> {
        let handle = self.remote_memory(id)?.transfers.start(token, local, remote_offset);
        self.update(id, |_| ());
        handle.map_err(|error| self.at_peer(id, error))
    }

    fn at_peer(&self, id: Id, error: Error) -> Error {
        self.channels.get(id).into_iter().fold(error, |error, channel| error.at(&channel.description.remote))
    }

    pub fn cancel_transfer(&mut self, id: Id, handle: u64) {
        self.update(id, |channel| {
            channel.messages().map(|messages| messages.transfers.cancel(handle, closed("the transfer was cancelled")))
        });
    }

    /// Cancels a transfer, with no report to follow.
    pub fn forget_transfer(&mut self, id: Id, handle: u64) {
        if let Some(messages) = self.channels.get_mut(id).and_then(Channel::messages) {
            messages.transfers.forget(handle)
        }
        self.cancel_transfer(id, handle);
    }

    /// Call this after each report of a staged transfer. `copy` gets each staging buffer with its offset in the transfer.
    pub fn copy_staged(&mut self, id: Id, handle: u64, copy: impl FnMut(usize, Staged<'_>)) {
        self.update(id, |channel| channel.messages().map(|messages| messages.transfers.copy_staged(handle, copy)));
    }

    /// The news of this transfer, or with no handle, of any.
    pub fn take_report(&mut self, id: Id, handle: Option<u64>) -> Option<(u64, Report)> {
        let reports = &mut self.channels.get_mut(id)?.messages()?.transfers.reports;
        let (handle, report) = match handle {
            Some(handle) => reports.remove_entry(&handle),
            None => reports.pop_first(),
        }?;
        let outcome = report.outcome.map(|outcome| outcome.map_err(|error| self.at_peer(id, error)));
        Some((handle, Report { outcome, ..report }))
    }
}
