//! A connection with nothing of ours on the wire: one send is one of the transport's messages.

mod gather;

use std::time::Instant;

use super::Io;
use crate::error::incapable;
use crate::protocol::{Ending, Inbox};
use crate::transport::{CloseCause, RawLink};
use crate::{Error, ErrorKind};

pub struct Raw {
    /// `None` once it has closed.
    pub link: Option<RawLink>,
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
    pub fn new(link: RawLink, window: usize, max_message: Option<usize>, now: Instant) -> Self {
        Self {
            max_message: max_message.map(|most| most.min(link.own_receive_size().unwrap_or(most))),
            link: Some(link),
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

    pub fn handle_message(&mut self, message: &[u8], now: Instant) {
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

    pub fn handle_completion(&mut self, context: u64) {
        if let Some(link) = &mut self.link {
            link.handle_completion(context);
        }
        self.completed += 1;
        self.is_busy = false;
    }

    /// tcp cannot tell a close from a crash, so the peer's going is a failure only if it cuts a send short.
    pub fn handle_link_closed(&mut self, cause: &CloseCause) {
        let is_all_sent = self.link.take().is_some_and(|link| link.unfinished() == 0);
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

    pub fn advance(&mut self, io: &mut Io) {
        let Some(link) = &self.link else { return };
        let (id, is_all_sent) = (link.link.id, link.unfinished() == 0);
        // With no receive posted, the transport holds the sender back.
        if self.unread < self.window && self.ending.is_none() {
            link.post_receives(&mut *io.transport).unwrap_or_else(|error| self.fail(error));
        }
        if self.ending.is_some() || (self.is_send_closed && is_all_sent) {
            io.transport.close(id);
        }
    }
}
