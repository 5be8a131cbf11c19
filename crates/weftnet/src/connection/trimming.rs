//! Gives the memory of idle connections back to the system. It returns by itself when they are busy again.

use super::{Connection, Io, Kind};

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

impl Connection {
    fn bytes_moved(&self) -> u64 {
        let sent = match &self.kind {
            Kind::Framed(framed) => framed.session.sent().charged.max(framed.session.sent().bytes),
            Kind::Raw(raw) => raw.bytes_sent,
        };
        // Empty messages take room too.
        sent + self.inbox().bytes + 8 * self.inbox().messages
    }

    /// Call this every few seconds. Returns whether it is to be trimmed now.
    pub fn survey_usage(&mut self) -> bool {
        let moved = self.bytes_moved();
        let is_due = moved - self.usage.at_survey < IDLE_BYTES && moved - self.usage.at_trim >= WORTH_TRIMMING;
        self.usage.at_survey = moved;
        if is_due {
            self.usage.at_trim = moved;
        }
        is_due && !self.is_closed
    }

    pub fn has_open_page(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.page.is_open())
    }

    /// For the page's writer, or for any thread if no page is open.
    pub fn trim(&mut self, io: &mut Io) {
        if let Some(framed) = self.as_framed_mut() {
            framed.release_page();
        }
        for link in self.link_ids() {
            io.transport.trim_link(link);
        }
        self.sender.trim();
    }
}
