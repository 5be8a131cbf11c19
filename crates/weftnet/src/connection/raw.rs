//! A connection with nothing of ours on the wire: one send is one libfabric message.

use std::sync::Arc;

use super::messages::broken;
use crate::fabric::Errno;
use crate::memory::{Pool, Span};
use crate::protocol::{Ending, Inbox};
use crate::table::Id;
use crate::transport::{Cause, NotPosted, Transport};
use crate::{Error, ErrorKind, Result};

pub struct Raw {
    /// `None` once it has closed.
    pub link: Option<Id>,
    receives: Option<Arc<Pool>>,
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
    pub fn new(link: Id, receives: Arc<Pool>, window: usize, max_message: Option<usize>) -> Self {
        Self {
            link: Some(link),
            receives: Some(receives),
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
    pub fn send(&mut self, transport: &mut Transport, parts: &[Span]) -> Result<bool> {
        let link = self.link.ok_or_else(|| super::closed("the connection is closed"))?;
        match transport.send(link, parts, None, 0) {
            Ok(()) => {
                self.sent += 1;
                self.bytes_sent += parts.iter().map(Span::len).sum::<usize>() as u64;
                Ok(true)
            }
            Err(NotPosted::Busy) => {
                self.is_busy = true;
                Ok(false)
            }
            Err(NotPosted::Failed(error)) => Err(error),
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

    pub fn handle_finished(&mut self) {
        self.completed += 1;
        self.is_busy = false;
    }

    /// tcp cannot tell a close from a crash, so the peer's going is a failure only if it cuts a send short.
    pub fn handle_link_closed(&mut self, cause: Cause) {
        (self.link, self.receives) = (None, None);
        let ending = match cause {
            Cause::Failed(Errno::TRUNCATED, _) => Ending::Failed(self.too_large()),
            Cause::Local | Cause::Peer if self.completed == self.sent => Ending::Graceful,
            other => Ending::Failed(broken(&other)),
        };
        self.ending.get_or_insert(ending);
    }

    /// Returns whether receives may be waiting to be posted.
    pub fn consume(&mut self, charge: u64) -> bool {
        let was_full = self.unread >= self.window;
        self.unread = self.unread.saturating_sub(charge);
        was_full
    }

    pub fn advance(&mut self, transport: &mut Transport) {
        let (Some(link), Some(pool)) = (self.link, &self.receives) else { return };
        // With no receive posted, the provider holds the sender back.
        if self.unread < self.window && self.ending.is_none() {
            transport.supply(link, pool).unwrap_or_else(|error| self.fail(error));
        }
        if self.ending.is_some() || (self.end_wanted && self.completed == self.sent) {
            transport.close(link);
        }
    }
}
