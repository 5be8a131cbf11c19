//! The engine's calls that flush and end a connection.

use super::channel::{Channel, Kind};
use super::sending::refused_by_peer;
use super::{Caller, Engine, closed};
use crate::Error;
use crate::table::Id;

impl Engine {
    /// Returns what `acknowledged` will be when everything sent so far has arrived. A `STATUS` notice will say so.
    pub fn flush(&mut self, id: Id) -> u64 {
        let flush = |channel: &mut Channel| {
            if let Some(messages) = channel.messages() {
                messages.collect();
                messages.session.request_flush();
            }
            let sent = channel.stats().messages_sent;
            channel.flush_targets.extend(Some(sent).filter(|sent| channel.flush_targets.back() != Some(sent)));
            sent
        };
        self.update(id, flush).unwrap_or(0)
    }

    /// Sends nothing more. A raw connection, which cannot say so, closes once its sends are complete.
    pub fn end(&mut self, id: Id) {
        self.update(id, |channel| match &mut channel.kind {
            Kind::Messages(messages) => messages.end_wanted = true,
            Kind::Raw(raw) => raw.end_wanted = true,
        });
    }

    /// Begins a graceful close, which [`Self::end`] completes.
    pub fn stop(&mut self, id: Id) {
        self.update(id, |channel| channel.messages().map(|messages| messages.session.stop()));
    }

    /// Closes at once. The connection is closed when this returns.
    pub fn destroy(&mut self, id: Id, error: Error) {
        self.update(id, |channel| channel.fail(error));
        self.poll(Caller::Sender, false);
    }

    /// For the lane's owner: an error if the peer's close has cost this end a message.
    pub fn refusal(&mut self, id: Id) -> Option<Error> {
        let channel = self.channels.get_mut(id)?;
        let messages = channel.messages().filter(|messages| messages.end_wanted)?;
        if messages.session.outbound.ended {
            messages.close_page();
        }
        messages.has_refused.then(|| refused_by_peer().at(&channel.description.remote))
    }

    /// Forgets a connection, destroying it if it is open.
    pub fn release(&mut self, id: Id) {
        if self.channels.get(id).is_some_and(|channel| channel.is_closed) {
            self.channels.remove(id);
        }
        self.update(id, |channel| {
            channel.is_released = true;
            channel.fail(closed("the connection was dropped"));
        });
    }
}
