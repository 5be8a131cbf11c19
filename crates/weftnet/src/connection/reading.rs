//! The engine's calls that read: messages, remote memory, and a connection's state.

use super::channel::{Channel, ConnectionStats, Description, Kind, Status};
use super::keying::Keying;
use super::messages::Messages;
use super::transfers::{Direction, Local, Report};
use super::{Engine, Token, closed, incapable};
use crate::fabric::Access;
use crate::memory::Span;
use crate::protocol::{Delivery, LARGE_MESSAGE};
use crate::table::Id;
use crate::{Error, Result};

impl Engine {
    pub fn describe(&mut self, id: Id) -> Result<Description> {
        Ok(self.channel(id)?.description.clone())
    }

    pub fn status(&self, id: Id) -> Status {
        self.channels.get(id).map_or(Status { closed: true, ..Status::default() }, Channel::status)
    }

    /// Why it closed, unless that was graceful.
    pub fn failure(&self, id: Id) -> Option<Error> {
        self.channels.get(id)?.failure()
    }

    pub fn connection_stats(&mut self, id: Id) -> Result<ConnectionStats> {
        let channel = self.channel(id)?;
        channel.messages().map(Messages::collect);
        Ok(channel.stats())
    }

    /// The next delivery, and whether another waits. It stays charged to the window until it is consumed. Once the
    /// inbox is empty, a `READABLE` notice will follow.
    pub fn take(&mut self, id: Id) -> Option<(Delivery, bool)> {
        let channel = self.channels.get_mut(id)?;
        let delivery = channel.inbox().pop();
        channel.books.seen_readable = channel.inbox().peek().is_some();
        Some((delivery?, channel.books.seen_readable))
    }

    /// Gives window back. Returns whether that had anything sent.
    pub fn consume(&mut self, id: Id, charge: u64) -> bool {
        let is_due = match self.channels.get_mut(id).map(|channel| &mut channel.kind) {
            Some(Kind::Messages(messages)) => messages.session.consume(charge),
            Some(Kind::Raw(raw)) => raw.consume(charge),
            None => false,
        };
        is_due && self.update(id, |_| ()).is_some()
    }

    /// Names the place for the message that has `index` before it, should that one be large. Returns whether the
    /// place may be used.
    pub fn name_target(&mut self, id: Id, index: u64, target: Span) -> bool {
        let name = |channel: &mut Channel| {
            let messages = channel.messages().filter(|messages| messages.session.ending().is_none())?;
            messages.session.start_placing();
            messages.landing.name_target(index, target.clone());
            Some(())
        };
        target.len() >= LARGE_MESSAGE && self.update(id, name).flatten().is_some()
    }

    /// Takes a place back. Returns false if its message is on its way there, or has been put there and not yet taken.
    pub fn withdraw_target(&mut self, id: Id, index: u64) -> bool {
        let withdraw = |channel: &mut Channel| {
            let messages = channel.messages()?;
            Some(
                messages.landing.withdraw(index)
                    || !(messages.landing.is_granted(index) || messages.session.inbox().holds_placed(index)),
            )
        };
        self.update(id, withdraw).flatten().unwrap_or(true)
    }

    fn remote_memory(&mut self, id: Id) -> Result<&mut Messages> {
        let channel = self.channel(id)?;
        if channel.ending().is_some() {
            return Err(channel.closed_error());
        }
        let remote = channel.description.remote.clone();
        channel.messages().ok_or_else(|| incapable("a raw connection has no remote memory").at(&remote))
    }

    pub fn expose(&mut self, id: Id, span: Span, access: Access) -> Result<Token> {
        self.remote_memory(id)?;
        let Some(messages) = self.channels.get_mut(id).and_then(Channel::messages) else {
            return Err(closed("it is closed"));
        };
        let size = span.len();
        let keying = Keying::start(&mut self.io.transport, &messages.ports, span, access);
        let token = messages.exposures.expose(&mut messages.session, keying, size, access);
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

    /// Returns a handle. `REMOTE` notices follow, each with a [`Report`] to take.
    pub fn start_transfer(
        &mut self,
        id: Id,
        token: &Token,
        direction: Direction,
        local: Local,
        remote_offset: u64,
    ) -> Result<u64> {
        let handle = self.remote_memory(id)?.transfers.start(token, direction, local, remote_offset);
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
    pub fn copy_staged(&mut self, id: Id, handle: u64, copy: impl FnMut(usize, &Span)) {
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
