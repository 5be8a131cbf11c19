//! One connection: joins a protocol session, or a raw link, to the transport and to memory.
//!
//! A [`Connection`] is handed its [`Io`] for each call, and never polls. The engine gives it the transport's events,
//! calls [`Connection::advance`] after every change, and passes its [`Notices`] on.
#![forbid(unsafe_code)]

mod closing;
mod framed;
mod frames;
mod io;
mod joining;
mod progress;
mod rail_history;
mod rail_link;
mod rail_set;
mod raw;
mod receive;
mod remote;
mod sealing;
mod send;
mod stall;
mod stats;
mod status;
mod trimming;
mod wakeups;

use std::collections::VecDeque;
use std::time::Instant;

use framed::Framed;
pub use io::Io;
pub use joining::Join;
pub use progress::Progress;
use progress::ProgressMeter;
pub use rail_history::RailChange;
use rail_history::RailHistory;
pub use rail_link::RailLink;
use raw::Raw;
pub use remote::{Local, Ranges, Staged, Token, TransferRange};
pub use sealing::{Sealing, sealed_capabilities};
use send::Sender;
pub use send::{
    Interrupted, Outgoing, Overflow, Packed, PageCursor, PagePolicy, PageWriter, Polled, Room, SendBuffers,
    SendOutcome, StreamMessage,
};
pub use stall::{StallSubject, StallWatch};
pub use stats::{ConnectionStats, RailStats, WaitingFor};
use status::Reported;
pub use status::{Description, Notices, Status};
use trimming::Usage;

use crate::error::closed;
use crate::memory::Span;
use crate::protocol::{Ending, Frame, Inbox, Session};
use crate::table::Id;
use crate::transport::{CloseCause, LinkId, RawLink};
use crate::{Error, ErrorKind};

pub type ConnectionId = Id;

/// A page of up to this size is a request or a reply, not part of a stream.
pub const SMALL_PAGE: usize = 8 << 10;

/// How soon a connection needs the next poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Only the peer or a timer can give it more to do.
    Idle,
    /// Something of its own waits for a poll.
    AwaitsPoll,
    /// Large amounts are in flight, which show nothing until they are through.
    Transferring,
}

enum Kind {
    /// It speaks the weftnet protocol.
    Framed(Box<Framed>),
    Raw(Box<Raw>),
}

pub struct Connection {
    id: ConnectionId,
    description: Description,
    kind: Kind,
    rail_history: RailHistory,
    sender: Sender,
    /// The numbers of acknowledged messages that flushes wait for.
    flush_targets: VecDeque<u64>,
    progress: ProgressMeter,
    usage: Usage,
    reported: Reported,
    is_handed_out: bool,
    /// Every link has closed.
    is_closed: bool,
}

impl Connection {
    /// It has no rail until [`Self::add_rail`].
    pub fn framed(
        id: ConnectionId,
        description: Description,
        buffers: Option<SendBuffers>,
        session: Session<Span>,
        keeps_regions_open: bool,
    ) -> Self {
        Self::new(id, description, buffers, Kind::Framed(Framed::new(id, session, keeps_regions_open).into()))
    }

    pub fn raw(
        id: ConnectionId,
        description: Description,
        buffers: Option<SendBuffers>,
        link: RawLink,
        max_message: usize,
        now: Instant,
    ) -> Self {
        let mut rail_history = RailHistory::default();
        rail_history.handle_joined(0, &link.link, false);
        let raw = Raw::new(link, description.window, description.receives.then_some(max_message), now);
        Self { rail_history, ..Self::new(id, description, buffers, Kind::Raw(raw.into())) }
    }

    fn new(id: ConnectionId, description: Description, buffers: Option<SendBuffers>, kind: Kind) -> Self {
        Self {
            id,
            description,
            kind,
            rail_history: RailHistory::default(),
            sender: Sender::new(buffers),
            flush_targets: VecDeque::new(),
            progress: ProgressMeter::default(),
            usage: Usage::default(),
            reported: Reported::default(),
            is_handed_out: false,
            is_closed: false,
        }
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    #[inline]
    fn as_framed(&self) -> Option<&Framed> {
        match &self.kind {
            Kind::Framed(framed) => Some(framed),
            Kind::Raw(_) => None,
        }
    }

    #[inline]
    fn as_framed_mut(&mut self) -> Option<&mut Framed> {
        match &mut self.kind {
            Kind::Framed(framed) => Some(framed),
            Kind::Raw(_) => None,
        }
    }

    fn inbox(&self) -> &Inbox {
        match &self.kind {
            Kind::Framed(framed) => framed.session.inbox(),
            Kind::Raw(raw) => &raw.inbox,
        }
    }

    fn link_ids(&self) -> Vec<LinkId> {
        match &self.kind {
            Kind::Framed(framed) => framed.rails.links.iter().map(|rail| rail.link.id).collect(),
            Kind::Raw(raw) => raw.link.iter().map(|raw| raw.link.id).collect(),
        }
    }

    fn ending(&self) -> Option<&Ending> {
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

    fn at_peer(&self, error: Error) -> Error {
        error.at(&self.description.remote)
    }

    /// Whether the other mesh member has picked this connection.
    pub fn is_picked_by_peer(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.is_picked_by_peer)
    }

    /// Tells the other mesh member that this is the connection to keep.
    pub fn pick(&mut self) {
        if let Some(framed) = self.as_framed_mut() {
            framed.session.send_control(Frame::Keep);
        }
    }

    /// It has a user from now on. Until then it answers no goodbye, which would tell the peer that its messages have a
    /// reader.
    pub fn hand_out(&mut self) {
        let Description { id, transport, remote, .. } = &self.description;
        tracing::debug!(id, transport, %remote, "a connection opened");
        self.is_handed_out = true;
        self.rail_history.skip_changes();
    }

    pub fn handle_completion(&mut self, link: LinkId, context: u64, now: Instant) {
        match &mut self.kind {
            Kind::Framed(framed) => framed.handle_completion(link, context, now),
            Kind::Raw(raw) => raw.handle_completion(context),
        }
    }

    pub fn handle_link_closed(&mut self, link: LinkId, cause: &CloseCause, now: Instant) {
        match &mut self.kind {
            Kind::Framed(framed) => {
                let rail = framed.handle_link_closed(link, cause, now);
                // The rails of a connection that ends are no news.
                if let Some(rail) = rail.filter(|_| framed.session.ending().is_none() && !framed.session.is_done()) {
                    let is_last = framed.session.is_in_outage();
                    tracing::info!(id = self.description.id, rail, is_last, "a rail is down");
                    self.rail_history.set_up(rail, false);
                }
            }
            Kind::Raw(raw) => raw.handle_link_closed(cause),
        }
    }

    /// When [`Self::handle_timeout`] is next due.
    pub fn next_timeout(&self) -> Option<Instant> {
        self.as_framed()?.next_timeout()
    }

    pub fn handle_timeout(&mut self, io: &Io) {
        if let Some(framed) = self.as_framed_mut() {
            framed.handle_timeout(io);
        }
    }

    /// Does everything that can be done now, and closes if no link is left and none can come back.
    pub fn advance(&mut self, io: &mut Io) -> Urgency {
        let (urgency, has_links) = match &mut self.kind {
            Kind::Framed(framed) => (framed.advance(io, self.is_handed_out), !framed.rails.links.is_empty()),
            Kind::Raw(raw) => {
                raw.advance(io);
                (Urgency::AwaitsPoll, raw.link.is_some())
            }
        };
        let awaits_peer = has_links && self.as_framed().is_some() && self.sender.awaits_peer();
        if !has_links && !self.is_in_outage() {
            self.tear_down(io);
        }
        self.count_zero_copy_completions();
        if awaits_peer { Urgency::Transferring } else { urgency }
    }

    fn tear_down(&mut self, io: &mut Io) {
        let error = self.closed_error();
        match self.failure().filter(|failure| failure.kind() != ErrorKind::Closed) {
            Some(error) => tracing::warn!(id = self.description.id, %error, "a connection failed"),
            None => tracing::debug!(id = self.description.id, "a connection closed"),
        }
        self.is_closed = true;
        if let Some(framed) = self.as_framed_mut() {
            framed.tear_down(io, &error);
        }
        self.sender.unregister_own_pool();
    }
}
