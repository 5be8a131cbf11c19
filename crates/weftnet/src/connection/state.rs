//! A connection from its opening to its close.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::framed::Framed;
use super::io::{Arrivals, Io};
use super::progress::ProgressMeter;
use super::rail_history::RailHistory;
use super::raw::{Raw, RawCarrier};
use super::send::{SendBuffers, Sender, refused_by_peer};
use super::status::{Description, Notices, Status};
use super::trimming::Usage;
use crate::error::closed;
use crate::link::{Look, OpenLink};
use crate::memory::Span;
use crate::progress::Urgency;
use crate::protocol::record::SMALLEST_CHARGE;
use crate::protocol::{Ending, Inbox, MAX_RAILS, Pattern, Session};
use crate::{Error, ErrorKind, Result};

/// What a new connection is to speak.
pub enum Carrier {
    /// The weftnet protocol. The connection has no rail until one is added.
    Session {
        session: Box<Session<Span>>,
        keeps_regions_open: bool,
    },
    Raw {
        carrier: Box<RawCarrier>,
        max_message: usize,
    },
}

pub(super) enum Kind {
    /// It speaks the weftnet protocol.
    Framed(Box<Framed>),
    Raw(Box<Raw>),
}

/// How things stood at the last notices.
#[derive(Default)]
pub(super) struct Reported {
    pub status: Status,
    pub remote_changes: u64,
    pub rail_changes: u64,
    pub is_readable: bool,
    /// The counts of acknowledged messages that flushes wait for.
    pub flush_targets: VecDeque<u64>,
    /// Notices that no change of state would show.
    pub extra: Notices,
}

pub struct Connection {
    pub(super) description: Arc<Description>,
    pub(super) io: Io,
    pub(super) kind: Kind,
    pub(super) sender: Sender,
    pub(super) rail_history: RailHistory,
    pub(super) progress: ProgressMeter,
    pub(super) reported: Reported,
    usage: Usage,
    /// The highest since it was last taken.
    pub(super) urgency: Urgency,
    /// Something has happened that the control plane acts on: a link has closed, or the connection is not handed out yet.
    pub(super) has_news_for_control: bool,
    /// Events have been taken, and [`Self::advance`] has not followed.
    pub(super) is_behind: bool,
    /// The reader has freed something, and there is something to send, post or time for that.
    pub(super) must_answer_reader: bool,
    /// Since it opened, a redial has found another listener at the address of one of its rails.
    pub has_foreign_rail: bool,
    pub(super) is_handed_out: bool,
    /// Every link has closed.
    is_closed: bool,
}

impl Connection {
    pub(super) fn new(description: Arc<Description>, io: Io, carrier: Carrier, buffers: Option<SendBuffers>) -> Self {
        let mut rail_history = RailHistory::default();
        let kind = match carrier {
            Carrier::Session { session, keeps_regions_open } => {
                Kind::Framed(Framed::new(*session, keeps_regions_open).into())
            }
            Carrier::Raw { carrier, max_message } => {
                rail_history.handle_joined(0, &carrier.link.info, false);
                Kind::Raw(
                    Raw::new(*carrier, description.window, description.receives.then_some(max_message), io.now).into(),
                )
            }
        };
        Self {
            description,
            io,
            kind,
            sender: Sender::new(buffers),
            rail_history,
            progress: ProgressMeter::default(),
            reported: Reported::default(),
            usage: Usage::default(),
            urgency: Urgency::Idle,
            has_news_for_control: false,
            is_behind: false,
            must_answer_reader: false,
            has_foreign_rail: false,
            is_handed_out: false,
            is_closed: false,
        }
    }

    #[inline]
    pub(super) fn as_framed(&self) -> Option<&Framed> {
        match &self.kind {
            Kind::Framed(framed) => Some(framed),
            Kind::Raw(_) => None,
        }
    }

    #[inline]
    pub(super) fn as_framed_mut(&mut self) -> Option<&mut Framed> {
        match &mut self.kind {
            Kind::Framed(framed) => Some(framed),
            Kind::Raw(_) => None,
        }
    }

    pub(super) fn inbox(&self) -> &Inbox {
        match &self.kind {
            Kind::Framed(framed) => framed.session.inbox(),
            Kind::Raw(raw) => &raw.inbox,
        }
    }

    pub(super) fn ending(&self) -> Option<&Ending> {
        match &self.kind {
            Kind::Framed(framed) => framed.session.ending(),
            Kind::Raw(raw) => raw.ending.as_ref(),
        }
    }

    /// Whether it has neither failed nor said its goodbye. Once it has, its links close.
    pub fn is_live(&self) -> bool {
        self.ending().is_none()
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Why it has ended, unless that was graceful.
    pub fn failure(&self) -> Option<Error> {
        match self.ending()? {
            Ending::Failed(error) => Some(self.at_peer(error.clone())),
            Ending::Graceful => None,
        }
    }

    /// The error for a call that needs it open.
    pub fn closed_error(&self) -> Error {
        self.failure().unwrap_or_else(|| self.at_peer(closed("the connection is closed")))
    }

    pub(super) fn at_peer(&self, error: Error) -> Error {
        error.at(&self.description.remote)
    }

    /// It can go on only when a rail comes back.
    pub fn is_in_outage(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.session.is_in_outage())
    }

    #[inline]
    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut OpenLink> {
        let (rails, raw) = match &mut self.kind {
            Kind::Framed(framed) => (&mut framed.rails.links[..], None),
            Kind::Raw(raw) => (&mut [][..], raw.carrier.as_mut()),
        };
        rails.iter_mut().map(|rail| &mut rail.link).chain(raw.map(|carrier| &mut carrier.link))
    }

    /// Has the connection's links wake it through its poller.
    pub(super) fn attach_links(&mut self) -> Result<()> {
        let (waker, doorbells) = (self.io.link_scheduler.clone(), self.io.poller.doorbells.clone());
        self.links().try_for_each(|link| link.attach(&waker, &doorbells))
    }

    /// It has a user from now on. Until then it answers no goodbye, which would tell the peer that its messages have a
    /// reader.
    pub fn hand_out(&mut self) {
        let Description { id, transport, remote, .. } = &*self.description;
        tracing::debug!(id, transport, %remote, "a connection opened");
        self.is_handed_out = true;
        self.rail_history.skip_changes();
        // What has happened before now has gone unreported.
        self.reported.extra |= Notices { readable: true, status: true, ..Notices::default() };
    }

    /// Takes what has happened on the links. [`Self::advance`] must follow if anything has.
    #[inline]
    pub(crate) fn poll_links(&mut self, look: Look) -> Arrivals {
        let arrivals = match &mut self.kind {
            Kind::Framed(framed) => framed.poll_links(look, self.io.now),
            Kind::Raw(raw) => raw.poll_link(look, self.io.now),
        };
        if arrivals.closed_rails != 0 {
            self.note_closed_rails(arrivals.closed_rails);
        }
        if arrivals.events > 0 {
            self.is_behind = true;
            self.date_calls();
        }
        arrivals
    }

    /// A call's deadline counts from its arrival, however long the server's thread is busy after that.
    #[inline]
    fn date_calls(&mut self) {
        if let (Pattern::Calls, Kind::Framed(framed)) = (self.description.pattern, &mut self.kind) {
            framed.session.inbox_mut().date_new_deliveries(self.io.now);
        }
    }

    #[cold]
    fn note_closed_rails(&mut self, rails: u8) {
        self.has_news_for_control = true;
        // The rails of a connection that ends are no news.
        if self.is_live() && self.as_framed().is_some_and(|framed| !framed.session.is_done()) {
            for rail in (0..MAX_RAILS).filter(|rail| rails >> rail & 1 == 1) {
                tracing::info!(id = self.description.id, rail, is_last = self.is_in_outage(), "a rail is down");
                self.rail_history.set_up(rail, false);
            }
        }
    }

    /// When [`Self::handle_timeout`] is next due.
    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.as_framed()?.next_timeout()
    }

    pub(super) fn handle_timeout(&mut self) {
        if let Kind::Framed(framed) = &mut self.kind {
            framed.handle_timeout(&self.io);
        }
    }

    /// Does everything that can be done now, and closes if no link is left and none can come back.
    pub(super) fn advance(&mut self) {
        (self.is_behind, self.must_answer_reader) = (false, false);
        if self.is_closed {
            return;
        }
        let (urgency, has_links) = match &mut self.kind {
            Kind::Framed(framed) => {
                let urgency = framed.advance(&self.io, self.is_handed_out);
                (urgency, !framed.rails.links.is_empty())
            }
            Kind::Raw(raw) => {
                raw.advance();
                (Urgency::AwaitsPoll, raw.carrier.is_some())
            }
        };
        self.date_calls();
        let awaits_peer = has_links && self.as_framed().is_some() && self.sender.awaits_peer();
        self.urgency = self.urgency.max(if awaits_peer { Urgency::Transferring } else { urgency });
        if !has_links && !self.is_in_outage() {
            self.tear_down();
        }
        self.has_news_for_control |= !self.is_handed_out;
        self.count_zero_copy_completions();
    }

    fn tear_down(&mut self) {
        let error = self.closed_error();
        match self.failure().filter(|failure| failure.kind() != ErrorKind::Closed) {
            Some(error) => tracing::warn!(id = self.description.id, %error, "a connection failed"),
            None => tracing::debug!(id = self.description.id, "a connection closed"),
        }
        (self.is_closed, self.has_news_for_control) = (true, true);
        if let Kind::Framed(framed) = &mut self.kind {
            framed.tear_down(&self.io, &error);
        }
        self.sender.unregister_own_pool();
    }

    /// Drops its links at once, for a manager that stops.
    pub fn abort(&mut self) {
        self.fail(closed("the manager is closed"));
        match &mut self.kind {
            Kind::Framed(framed) => framed.rails.links.clear(),
            Kind::Raw(raw) => raw.carrier = None,
        }
        self.advance();
    }

    /// Returns what `acknowledged` will be when everything sent so far has arrived. A `status` notice will say so.
    pub fn flush(&mut self) -> u64 {
        if let Some(framed) = self.as_framed_mut() {
            framed.queue_packed();
            framed.session.request_flush();
        }
        let (sent, _) = self.sent();
        if self.reported.flush_targets.back() != Some(&sent) {
            self.reported.flush_targets.push_back(sent);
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
            framed.release_page_unless_sole();
            framed.has_lost_send |= framed.page.has_records();
        }
        framed.has_lost_send.then(|| self.at_peer(refused_by_peer()))
    }

    /// Call this every few seconds. Returns whether the connection is idle, and is to be trimmed now.
    pub(super) fn survey_usage(&mut self) -> bool {
        self.links().for_each(|link| link.trim(false));
        let sent = match &self.kind {
            Kind::Framed(framed) => framed.session.sent().charged.max(framed.session.sent().bytes),
            Kind::Raw(raw) => raw.bytes_sent,
        };
        // Empty messages take room too.
        let moved = sent + self.inbox().bytes + SMALLEST_CHARGE * self.inbox().messages;
        self.usage.survey(moved) && !self.is_closed
    }

    /// Gives the memory of its buffers back to the system. For the page's writer, or for any thread if no page is open.
    pub fn trim(&mut self) {
        if let Some(framed) = self.as_framed_mut() {
            framed.release_page_unless_sole();
        }
        self.links().for_each(|link| link.trim(true));
        self.sender.trim();
    }
}
