//! A connection with nothing of ours on the wire: one send is one libfabric message.

use crate::memory::Span;
use crate::protocol::{Ending, Inbox};
use crate::table::Id;
use crate::transport::{CloseCause, PostError, RawLink, Transport};
use crate::{Error, ErrorKind, Result};

pub struct Raw {
    /// `None` once it has closed.
    pub link: Option<Id>,
    pub open: Option<RawLink>,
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
    pub end_wanted: bool,
    pub ending: Option<Ending>,
}

impl Raw {
    pub fn new(open: RawLink, window: usize, max_message: Option<usize>) -> Self {
        Self {
            link: Some(open.link.id),
            open: Some(open),
            window: window as u64,
            max_message,
            inbox: Inbox::default(),
            unread: 0,
            sent: 0,
            bytes_sent: 0,
            completed: 0,
            is_busy: false,
            end_wanted: false,
            ending: None,
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.ending.get_or_insert(Ending::Failed(error));
    }

    /// Returns false if there is no room.
    pub fn send(&mut self, transport: &mut dyn Transport, parts: &[Span]) -> Result<bool> {
        let open = self.open.as_mut().ok_or_else(|| super::closed("the connection is closed"))?;
        match open.send(transport, parts, None, None) {
            Ok(()) => {
                self.sent += 1;
                self.bytes_sent += parts.iter().map(Span::len).sum::<usize>() as u64;
                Ok(true)
            }
            Err(PostError::Busy) => {
                self.is_busy = true;
                Ok(false)
            }
            Err(PostError::Failed(error)) => Err(error),
        }
    }

    pub fn handle_message(&mut self, message: &[u8]) {
        match self.max_message {
            _ if self.ending.is_some() => {}
            Some(most) if message.len() <= most => match self.inbox.push_copy(message) {
                Ok(charge) => self.unread += charge,
                Err(error) => self.fail(error),
            },
            _ => self.fail(self.too_large()),
        }
    }

    fn too_large(&self) -> Error {
        match self.max_message {
            Some(most) => {
                let cause = format!(
                    "the peer sent a message of more than {most} bytes; raise receiveBuffers.size or maxMessageSize"
                );
                Error::new(ErrorKind::MessageSize, cause)
            }
            None => super::incapable("the peer sent a message to a send-only connection"),
        }
    }

    pub fn handle_finished(&mut self, context: u64) {
        self.open.as_mut().map(|open| open.handle_completion(context));
        self.completed += 1;
        self.is_busy = false;
    }

    /// tcp cannot tell a close from a crash, so the peer's going is a failure only if it cuts a send short.
    pub fn handle_link_closed(&mut self, cause: CloseCause) {
        (self.link, self.open) = (None, None);
        let ending = match cause {
            CloseCause::MessageTooLarge => Ending::Failed(self.too_large()),
            CloseCause::Local | CloseCause::Peer if self.completed == self.sent => Ending::Graceful,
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

    pub fn advance(&mut self, transport: &mut dyn Transport) {
        let (Some(link), Some(open)) = (self.link, &self.open) else { return };
        // With no receive posted, the provider holds the sender back.
        if self.unread < self.window && self.ending.is_none() {
            open.post_receives(transport).unwrap_or_else(|error| self.fail(error));
        }
        if self.ending.is_some() || (self.end_wanted && self.open.as_ref().is_some_and(|open| open.unfinished() == 0)) {
            transport.close(link);
        }
    }
}
