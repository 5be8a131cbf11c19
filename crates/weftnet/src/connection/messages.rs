//! A connection that speaks the weftnet protocol: its session, and the links and memory that serve it.

use std::time::Instant;

use super::engine::Io;
use super::exposures::Exposures;
use super::landing::Landing;
use super::outbox::Outbox;
use super::port::Port;
use super::transfers::Transfers;
use crate::memory::Span;
use crate::protocol::{Frame, Header, Session};
use crate::table::Id;
use crate::transport::{CloseCause, Transport};
use crate::{Error, ErrorKind, Result};

pub struct Messages {
    pub session: Session<Span>,
    /// The rails whose links are open.
    pub ports: Vec<Port>,
    pub outbox: Outbox,
    pub landing: Landing,
    pub exposures: Exposures,
    pub transfers: Transfers,
    pub end_wanted: bool,
    /// The peer's close has cost a message: it found no window, or was packed just as another thread ended the connection.
    pub has_refused: bool,
    /// The dialler has opened all the rails that it will.
    pub is_joined: bool,
    pub told_to_keep: bool,
}

impl Messages {
    pub fn new(session: Session<Span>, is_joined: bool) -> Self {
        Self {
            session,
            ports: Vec::new(),
            outbox: Outbox::default(),
            landing: Landing::default(),
            exposures: Exposures::default(),
            transfers: Transfers::default(),
            end_wanted: false,
            has_refused: false,
            is_joined,
            told_to_keep: false,
        }
    }

    pub fn handle_page(&mut self, link: Id, header: &Header, body: &[u8], now: Instant) {
        let Some(port) = self.ports.iter_mut().find(|port| port.link == link) else { return };
        port.is_short = true;
        self.session.handle_page(port.rail, header, body, now);
        self.landing.release_before(self.session.inbox().messages);
        while let Some(frame) = self.session.poll_news() {
            match frame {
                Frame::Joined => self.is_joined = true,
                Frame::Keep => self.told_to_keep = true,
                Frame::Ask(id) => self.exposures.handle_ask(&mut self.session, id),
                Frame::Revoked(id) => self.exposures.handle_revoked(&id),
                Frame::Revoke(id) => self.transfers.handle_revoke(id),
                Frame::Unknown(id) => self.transfers.handle_unknown(&id),
                Frame::Expose(exposed) => {
                    self.transfers.handle_expose(*exposed).unwrap_or_else(|error| self.session.fail(error))
                }
                _ => {}
            }
        }
    }

    pub fn handle_link_closed(&mut self, link: Id, cause: CloseCause) {
        let Some(index) = self.ports.iter().position(|port| port.link == link) else { return };
        let port = self.ports.remove(index);
        tracing::debug!(remote = %port.route.remote, ?cause, "a rail closed");
        match cause {
            CloseCause::MessageTooLarge => {
                self.session.fail(Error::new(ErrorKind::Protocol, "the peer broke the protocol: a page is too large"));
            }
            other => self.session.lose_rail(port.rail, other.error_once_open()),
        }
    }

    /// Queues what has been packed.
    pub fn collect(&mut self) {
        if self.session.outbound.ended || self.session.ending().is_some() {
            return;
        }
        match self.outbox.collect() {
            Ok(Some((records, tally))) => self.session.outbound.push_records(records, tally),
            Ok(None) => {}
            Err(error) => self.session.fail(error),
        }
    }

    /// Adds the caller's own memory to the message that has begun.
    pub fn supply_lent(&mut self, mut span: Span) {
        let is_pinned = self.ports.iter().any(|port| port.route.capabilities.pins_memory);
        while !span.is_empty() {
            let len = if is_pinned { span.len_in_one_granule() } else { span.len() };
            self.session.outbound.supply(span.split_to(len));
        }
    }

    /// Owner only. Gives the open page back.
    pub fn close_page(&mut self) {
        self.collect();
        self.has_refused |= self.outbox.has_packed();
        self.outbox.set_page(None);
    }

    /// Does everything that can be done now.
    pub fn advance(&mut self, io: &mut Io, id: Id, is_handed_out: bool) {
        if self.session.ending().is_none() {
            self.ports.iter_mut().for_each(|port| port.repost(&mut *io.transport));
            self.landing.advance(&mut self.session, io, id, &self.ports);
            self.exposures.advance(&mut self.session, io.transport.registration_cache());
            if !self.transfers.is_idle() {
                self.transfers.advance(&mut self.session, io, &self.ports);
            }
            // A goodbye tells the peer that its messages have a reader.
            if is_handed_out && self.session.owes_end() {
                self.end_wanted = true;
            }
            if self.end_wanted && !self.session.outbound.ended {
                self.outbox.shut();
                self.collect();
                if self.transfers.is_idle() {
                    self.session.outbound.end();
                }
            }
            self.pump(io);
        }
        for port in &self.ports {
            if self.session.ending().is_some() || !self.session.rails.is_up(port.rail) {
                io.transport.close(port.link);
            }
        }
    }

    /// Sends what the links will take.
    pub fn pump(&mut self, io: &mut Io) {
        // While pages wait for credits, the open one goes on filling.
        if !self.session.outbound.has_queued() {
            self.collect();
        }
        let mut usable = 0;
        for index in 0..self.ports.len() {
            let resumed = self.ports[index].resume(&mut *io.transport);
            usable |= self.outcome(index, resumed, &mut *io.transport);
        }
        while let Some(page) = self.session.poll_transmit(usable, io.now) {
            let Some(index) = self.ports.iter().position(|port| port.rail == page.rail) else { break };
            usable &= !(1 << page.rail);
            let sent = self.ports[index].send(&mut *io.transport, page);
            usable |= self.outcome(index, sent, &mut *io.transport);
            if !self.session.outbound.has_queued() {
                self.collect();
            }
        }
        self.publish_limit();
    }

    /// The port's bit, if it can take another page.
    fn outcome(&mut self, index: usize, sent: Result<bool>, transport: &mut dyn Transport) -> u8 {
        let port = &self.ports[index];
        match sent {
            Ok(is_free) => return u8::from(is_free) << port.rail,
            Err(error) if error.kind() == ErrorKind::OutOfMemory => self.session.fail(error),
            Err(error) => self.session.lose_rail(port.rail, error),
        }
        transport.close(port.link);
        0
    }

    pub fn publish_limit(&self) {
        if self.end_wanted || self.session.ending().is_some() {
            self.outbox.shut();
        } else {
            let outbound = &self.session.outbound;
            self.outbox.allow(outbound.page().min(outbound.room() as usize));
        }
    }

    /// Whether anything of this end's, or the peer's use of its memory, may be waiting for a poll.
    pub fn needs_polling(&self) -> bool {
        self.outbox.is_armed() || !self.session.outbound.is_drained() || self.end_wanted || !self.exposures.is_empty()
    }

    /// On a slow link a page or a write can outlast the timeout, so a rail that seems silent is asked about its bytes.
    pub fn handle_timeout(&mut self, io: &Io) {
        for port in &self.ports {
            if self.session.is_suspect(port.rail, io.now)
                && let Some(activity) = io.transport.activity(port.link)
                && let Some(heard) = Instant::now().checked_sub(activity.silent_for)
            {
                self.session.rails.hear(port.rail, heard);
            }
        }
        self.session.handle_timeout(io.now);
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let timeouts = [self.session.next_timeout(), self.landing.look_again];
        timeouts.into_iter().flatten().min().filter(|_| self.session.ending().is_none())
    }

    /// Call this once every link has closed. The open page stays, as its owner may be writing to it.
    pub fn tear_down(&mut self, error: &Error) {
        self.outbox.shut();
        self.session.drop_payloads();
        self.transfers.fail_all(error);
        (self.landing, self.exposures) = Default::default();
    }
}
