//! The calls that flush and end a connection.

use super::send::refused_by_peer;
use super::{Connection, Kind};
use crate::Error;

impl Connection {
    /// Returns what `acknowledged` will be when everything sent so far has arrived. A `status` notice will say so.
    pub fn flush(&mut self) -> u64 {
        if let Some(framed) = self.as_framed_mut() {
            framed.queue_packed();
            framed.session.request_flush();
        }
        let (sent, _) = self.sent();
        if self.flush_targets.back() != Some(&sent) {
            self.flush_targets.push_back(sent);
        }
        sent
    }

    /// Sends nothing more. A raw connection, which cannot say so, closes once its sends are complete.
    pub fn end(&mut self) {
        match &mut self.kind {
            Kind::Framed(framed) => framed.is_send_closed = true,
            Kind::Raw(raw) => raw.is_send_closed = true,
        }
    }

    /// Tells the peer that this end reads no more. With [`Self::end`], that is a graceful close.
    pub fn stop_reading(&mut self) {
        if let Some(framed) = self.as_framed_mut() {
            framed.session.stop();
        }
    }

    /// Closes its links without a goodbye, unless it has ended already.
    pub fn fail(&mut self, error: Error) {
        match &mut self.kind {
            Kind::Framed(framed) => framed.session.fail(error),
            Kind::Raw(raw) => raw.fail(error),
        }
    }

    /// For the page's writer. Gives the page back once nothing more can be sent, and returns an error if the peer's close
    /// has cost this end a message.
    pub fn check_lost_send(&mut self) -> Option<Error> {
        let framed = self.as_framed_mut().filter(|framed| framed.is_send_closed)?;
        if framed.session.has_queued_end() {
            framed.release_page();
        }
        framed.has_lost_send.then(|| self.at_peer(refused_by_peer()))
    }
}
