//! Gives the memory of idle connections back to the system. It returns by itself when they are busy again.

use super::channel::{Channel, Kind};
use super::{Caller, Engine, Notice};
use crate::table::Id;

/// A connection that moves less than this between two surveys is idle.
const IDLE_BYTES: u64 = 64 << 10;
/// One that has moved less than this since it was last trimmed has little to give back.
const WORTH_TRIMMING: u64 = 256 << 10;

/// The bytes that a connection had moved at the last survey, and when it was last trimmed.
#[derive(Default)]
pub struct Usage {
    at_survey: u64,
    at_trim: u64,
}

impl Channel {
    fn bytes_moved(&mut self) -> u64 {
        let sent = match &self.kind {
            Kind::Messages(messages) => messages.session.outbound.charged,
            Kind::Raw(raw) => raw.bytes_sent,
        };
        // Empty messages take room too.
        sent + self.inbox().bytes + 8 * self.inbox().messages
    }

    /// Returns whether it is to be trimmed now.
    fn survey(&mut self) -> bool {
        let moved = self.bytes_moved();
        let is_due = moved - self.usage.at_survey < IDLE_BYTES && moved - self.usage.at_trim >= WORTH_TRIMMING;
        self.usage.at_survey = moved;
        if is_due {
            self.usage.at_trim = moved;
        }
        is_due && !self.is_closed
    }
}

impl Engine {
    /// Call this every few seconds. Returns the connections to [`Self::trim`].
    pub fn survey_idle(&mut self) -> Vec<Id> {
        self.io.staging.trim();
        self.io.transport.trim();
        self.channels.iter_mut().filter_map(|(id, channel)| channel.survey().then_some(id)).collect()
    }

    /// Only the lane's owner can give up the open page, so any other caller leaves an `IDLE` notice for it to call too.
    pub fn trim(&mut self, id: Id, caller: Caller) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        let has_page = channel.messages().is_some_and(|messages| messages.outbox.is_open());
        if has_page && caller == Caller::Background {
            return self.notify(id, Notice::IDLE);
        }
        match &mut channel.kind {
            Kind::Messages(messages) => {
                messages.close_page();
                messages.ports.iter().for_each(|port| self.io.transport.trim_receives(port.link));
            }
            Kind::Raw(raw) => raw.link.into_iter().for_each(|link| self.io.transport.trim_receives(link)),
        }
        if let Some(buffers) = &mut channel.buffers {
            buffers.trim();
        }
        self.update(id, |_| ());
    }
}
