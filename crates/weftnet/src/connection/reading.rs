//! The engine's calls that read messages, and a connection's state.

use super::Engine;
use super::channel::{Channel, Description, Kind, Status};
use crate::memory::Target;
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
    pub fn name_target(&mut self, id: Id, index: u64, target: Target) -> bool {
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
}
