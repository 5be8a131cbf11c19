use std::time::Instant;

use crate::connection::io::Arrivals;
use crate::error::incapable;
use crate::link::{CloseCause, LinkEvent, Look, OpenLink, RawLink};
use crate::protocol::{Ending, Inbox};
use crate::{Error, ErrorKind};

/// A raw connection's link, with its receive buffers and its count of sends.
pub struct RawCarrier {
    pub link: OpenLink,
    pub raw: RawLink,
}

pub struct Raw {
    /// `None` once it has closed.
    pub carrier: Option<RawCarrier>,
    window: u64,
    /// `None` if this end does not receive.
    max_message: Option<usize>,
    pub inbox: Inbox,
    unread: u64,
    pub sent: u64,
    pub bytes_sent: u64,
    pub completed: u64,
    /// The link refused a send, and no completion has come since.
    pub is_busy: bool,
    pub is_send_closed: bool,
    pub ending: Option<Ending>,
    pub last_heard: Instant,
}

impl Raw {
    pub fn new(carrier: RawCarrier, window: usize, max_message: Option<usize>, now: Instant) -> Self {
        Self {
            max_message: max_message.map(|most| most.min(carrier.raw.own_receive_size().unwrap_or(most))),
            carrier: Some(carrier),
            window: window as u64,
            inbox: Inbox::default(),
            unread: 0,
            sent: 0,
            bytes_sent: 0,
            completed: 0,
            is_busy: false,
            is_send_closed: false,
            ending: None,
            last_heard: now,
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.ending.get_or_insert(Ending::Failed(error));
    }

    pub fn poll_link(&mut self, look: Look, now: Instant) -> Arrivals {
        let mut arrivals = Arrivals::default();
        self.carrier.iter_mut().for_each(|carrier| carrier.link.poll(look));
        while let Some(event) = self.carrier.as_mut().and_then(|carrier| carrier.link.next_event()) {
            arrivals.events += 1;
            match event {
                LinkEvent::Received(message) => {
                    arrivals.bytes += message.len();
                    self.handle_message(&message, now);
                }
                LinkEvent::Completed(context) => self.handle_completion(context),
                LinkEvent::Closed(cause) => self.handle_link_closed(&cause),
                _ => {}
            }
        }
        arrivals
    }

    fn handle_message(&mut self, message: &[u8], now: Instant) {
        self.last_heard = now;
        if self.max_message.is_none_or(|most| message.len() > most) {
            self.fail(self.too_large());
        } else if self.ending.is_none() {
            match self.inbox.push_untagged(message.into()) {
                Ok(charge) => self.unread += charge,
                Err(error) => self.fail(error),
            }
        }
    }

    fn too_large(&self) -> Error {
        let Some(most) = self.max_message else {
            return incapable("the peer sent a message to a send-only connection");
        };
        let cause = format!(
            "the peer sent a message of more than {most} bytes; raise `receive_buffers`.size or `max_message_size`"
        );
        Error::new(ErrorKind::MessageSize, cause)
    }

    fn handle_completion(&mut self, context: u64) {
        if let Some(carrier) = &mut self.carrier {
            carrier.raw.handle_completion(context);
        }
        self.completed += 1;
        self.is_busy = false;
    }

    /// tcp cannot tell a close from a crash, so the peer's going is a failure only if it cuts a send short.
    fn handle_link_closed(&mut self, cause: &CloseCause) {
        let is_all_sent = self.carrier.take().is_some_and(|carrier| carrier.raw.unfinished() == 0);
        let ending = match cause {
            CloseCause::MessageTooLarge => Ending::Failed(self.too_large()),
            CloseCause::Local | CloseCause::Peer if is_all_sent => Ending::Graceful,
            other => Ending::Failed(other.error_once_open()),
        };
        self.ending.get_or_insert(ending);
    }

    /// Returns whether receives may be waiting to be posted.
    pub fn consume(&mut self, charge: u64) -> bool {
        let was_full = self.unread >= self.window;
        self.unread = self.unread.saturating_sub(charge);
        was_full
    }

    pub fn advance(&mut self) {
        let Some(RawCarrier { link, raw }) = &mut self.carrier else { return };
        // With no receive posted, the provider holds the sender back.
        if let Some(device) = link.device().filter(|_| self.unread < self.window && self.ending.is_none()) {
            self.ending = device.with_queue(|queue, _| raw.post_receives(queue)).err().map(Ending::Failed);
        }
        if self.ending.is_some() || (self.is_send_closed && raw.unfinished() == 0) {
            link.close();
        }
    }
}
