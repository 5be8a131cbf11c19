//! What the engine keeps for each connection, whichever protocol it speaks, and what it shows of it.

use std::collections::VecDeque;
use std::time::Instant;

use super::closed;
use super::establishing::Forming;
use super::loans::Loans;
use super::messages::Messages;
use super::outbox::SendBuffers;
use super::progress::ProgressMeter;
use super::raw::Raw;
use super::trimming::Usage;
use crate::protocol::{Ending, Inbox, Member, RailId};
use crate::table::Id;
use crate::{Address, Error};

/// What is fixed when a connection opens.
#[derive(Clone, Debug)]
pub struct Description {
    pub local: Address,
    pub remote: Address,
    pub peer_metadata: Vec<u8>,
    /// What both ends' options allow.
    pub sends: bool,
    pub receives: bool,
    pub is_raw: bool,
    pub sends_from_shared_pool: bool,
    /// The largest message that the peer accepts.
    pub max_message: usize,
    /// This end's.
    pub window: usize,
    /// The bytes in a send buffer.
    pub buffer_size: usize,
    pub member: Option<Member>,
}

/// What has changed on a connection, as bits.
pub struct Notice;

impl Notice {
    /// The inbox is no longer empty.
    pub const READABLE: u8 = 1;
    /// A send or an acquire that found no room is worth another try.
    pub const WRITABLE: u8 = 2;
    /// Its [`Status`] has changed in a way that someone may wait for.
    pub const STATUS: u8 = 4;
    /// A transfer has moved, or an exposure has ended.
    pub const REMOTE: u8 = 8;
    /// The lane's owner is to call [`Engine::trim`](super::Engine::trim).
    pub const IDLE: u8 = 16;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub acknowledged: u64,
    /// How many of the sends that lent memory have got it back.
    pub loans_returned: u64,
    /// No message will come beyond those in the inbox.
    pub peer_ended: bool,
    pub peer_blocked: bool,
    pub end_acknowledged: bool,
    /// Every link has closed.
    pub closed: bool,
}

pub enum Kind {
    Messages(Box<Messages>),
    Raw(Box<Raw>),
}

/// What a send that found no room waits for.
#[derive(Clone, Copy)]
pub struct Need {
    /// 0 if the window has let it in already.
    pub charge: u64,
    pub buffer: bool,
}

pub struct Channel {
    pub kind: Kind,
    pub description: Description,
    pub rails: Vec<(RailId, Address)>,
    pub listener: Option<Id>,
    /// `Some` until it is handed out.
    pub forming: Option<Forming>,
    pub buffers: Option<SendBuffers>,
    pub loans: Loans,
    pub need: Option<Need>,
    pub wants_buffer: bool,
    pub flush_targets: VecDeque<u64>,
    pub stalls: u64,
    pub progress: ProgressMeter,
    pub usage: Usage,
    pub is_closed: bool,
    /// Nobody holds it any more, so it goes as soon as it has closed.
    pub is_released: bool,
    pub books: Books,
}

/// The engine's own notes, which keep a connection from being listed or reported twice.
#[derive(Default)]
pub struct Books {
    pub notices: u8,
    pub seen: Status,
    pub seen_remote: u64,
    pub seen_readable: bool,
    pub seen_sent: u64,
    pub timer: Option<Instant>,
    pub is_touched: bool,
    pub has_lane_listed: bool,
    pub is_in_line: bool,
    /// When the lane last sent at once, and how many messages Rust has packed since.
    pub lane_sent_at: Option<Instant>,
    pub packed: usize,
    /// The messages sent when the lane's owner last polled, and whether several were since the time before.
    pub sent_at_poll: u64,
    pub is_bursty: bool,
}

impl Channel {
    pub fn new(
        kind: Kind,
        description: Description,
        buffers: Option<SendBuffers>,
        listener: Option<Id>,
        forming: Forming,
    ) -> Self {
        Self {
            kind,
            description,
            rails: Vec::new(),
            listener,
            forming: Some(forming),
            buffers,
            loans: Loans::default(),
            need: None,
            wants_buffer: false,
            flush_targets: VecDeque::new(),
            stalls: 0,
            progress: ProgressMeter::default(),
            usage: Usage::default(),
            is_closed: false,
            is_released: false,
            books: Books::default(),
        }
    }

    pub fn messages(&mut self) -> Option<&mut Messages> {
        match &mut self.kind {
            Kind::Messages(messages) => Some(messages),
            Kind::Raw(_) => None,
        }
    }

    pub fn inbox(&mut self) -> &mut Inbox {
        match &mut self.kind {
            Kind::Messages(messages) => messages.session.inbox_mut(),
            Kind::Raw(raw) => &mut raw.inbox,
        }
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.kind {
            Kind::Messages(messages) => messages.session.ending(),
            Kind::Raw(raw) => raw.ending.as_ref(),
        }
    }

    pub fn failure(&self) -> Option<Error> {
        match self.ending()? {
            Ending::Failed(error) => Some(error.clone().at(&self.description.remote)),
            Ending::Graceful => None,
        }
    }

    /// The error for a call that needs it open.
    pub fn closed_error(&self) -> Error {
        self.failure().unwrap_or_else(|| closed("the connection is closed").at(&self.description.remote))
    }

    pub fn fail(&mut self, error: Error) {
        match &mut self.kind {
            Kind::Messages(messages) => messages.session.fail(error),
            Kind::Raw(raw) => raw.fail(error),
        }
    }

    /// Returns whether any lent memory has come back. A failure drops spans too, and those sends did not complete.
    pub fn settle_loans(&mut self) -> bool {
        let before = self.loans.returned;
        if !matches!(self.ending(), Some(Ending::Failed(_))) {
            self.loans.settle();
        }
        self.loans.returned > before
    }

    pub fn has_links(&self) -> bool {
        match &self.kind {
            Kind::Messages(messages) => !messages.ports.is_empty(),
            Kind::Raw(raw) => raw.link.is_some(),
        }
    }

    pub fn status(&self) -> Status {
        let common = Status { loans_returned: self.loans.returned, closed: self.is_closed, ..Status::default() };
        match &self.kind {
            Kind::Messages(messages) => Status {
                acknowledged: messages.session.outbound.acknowledged,
                peer_ended: messages.session.is_peer_ended(),
                peer_blocked: messages.session.is_peer_blocked(),
                end_acknowledged: messages.session.is_end_acknowledged(),
                ..common
            },
            Kind::Raw(raw) => {
                let is_over = self.is_closed && self.failure().is_none();
                Status { acknowledged: raw.completed, peer_ended: is_over, end_acknowledged: is_over, ..common }
            }
        }
    }

    fn has_room_for(&self, need: Need) -> bool {
        let has_buffer = !need.buffer || self.buffers.as_ref().is_some_and(SendBuffers::has_buffer);
        match &self.kind {
            Kind::Messages(messages) => {
                let is_admitted = need.charge == 0 || messages.session.outbound.admits(need.charge);
                if is_admitted { has_buffer } else { messages.end_wanted || messages.session.is_peer_stopped() }
            }
            Kind::Raw(raw) => has_buffer && !raw.is_busy,
        }
    }

    /// Whether it waits for a buffer that other connections hold.
    pub fn waits_for_shared_pool(&self) -> bool {
        (self.wants_buffer || self.need.is_some_and(|need| need.buffer))
            && self
                .buffers
                .as_ref()
                .is_some_and(|buffers| buffers.is_shared && buffers.allowance() > 0 && buffers.available() == 0)
    }

    /// The [`Notice`] bits for what has changed since the last call.
    pub fn changes(&mut self) -> u8 {
        let (status, is_readable) = (self.status(), self.inbox().peek().is_some());
        let has_room = self.need.is_some_and(|need| self.has_room_for(need))
            || (self.wants_buffer && self.buffers.as_ref().is_some_and(SendBuffers::has_buffer));
        if has_room {
            (self.need, self.wants_buffer) = (None, false);
        }
        let flushes = self.flush_targets.len();
        while self.flush_targets.front().is_some_and(|target| *target <= status.acknowledged) {
            self.flush_targets.pop_front();
        }
        let remote = self.messages().map_or(0, |messages| messages.transfers.changes + messages.exposures.revoked);
        let books = &mut self.books;
        // An acknowledgement that nobody waits for wakes nobody.
        let is_news =
            Status { acknowledged: status.acknowledged, ..books.seen } != status || self.flush_targets.len() < flushes;
        let changes = [
            (is_readable && !books.seen_readable, Notice::READABLE),
            (has_room, Notice::WRITABLE),
            (is_news, Notice::STATUS),
            (remote != books.seen_remote, Notice::REMOTE),
        ];
        (books.seen, books.seen_readable, books.seen_remote) = (status, is_readable, remote);
        changes.iter().filter(|(has_changed, _)| *has_changed).fold(0, |bits, (_, bit)| bits | bit)
    }
}
