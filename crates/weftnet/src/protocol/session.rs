//! An open connection: both directions, their acknowledgements, heartbeats, and the goodbye.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::inbound::{Inbound, Offer};
use super::outbound::{LARGE_MESSAGE, Outbound, Payload};
use super::rails::{RailId, Rails, Transmit};
use super::wire::{DONE, END_SEEN, Frame, Header, Keys, PAGE_OVERHEAD, PLACING, kind};
use super::{Hello, Inbox, require};
use crate::{Error, ErrorKind, Result};

/// How long an acknowledgement waits for a page to ride on.
const ACK_DELAY: Duration = Duration::from_millis(40);
/// How long an end that needs nothing more waits for the peer to learn that. On a congested link it takes seconds.
const LINGER: Duration = Duration::from_secs(5);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// A peer that asks for answers without taking them is cut off here.
const QUEUED_CONTROL: usize = 1 << 16;
/// Each write is followed by a page, which is how its receiver knows that a long transfer is alive.
const WRITE_BYTES: usize = 1 << 20;
const WRITE_BYTES_ON_RAILS: usize = 256 << 10;
/// With larger pages, a default window would hold too few to share out over uneven rails.
const PAGE_ON_RAILS: usize = 513 << 10;

/// How a session ended.
#[derive(Clone, Debug)]
pub enum Ending {
    /// Each end has every message that the other sent.
    Graceful,
    Failed(Error),
}

#[derive(Debug)]
pub struct Session<P> {
    pub outbound: Outbound<P>,
    pub rails: Rails<P>,
    inbound: Inbound,
    control: VecDeque<Frame>,
    /// Frames about rails, the mesh and remote memory, for the layer above.
    news: VecDeque<Frame>,
    sends: bool,
    window: u64,
    heartbeat: Option<Duration>,
    patience: Option<Duration>,
    flags: u8,
    peer_flags: u8,
    /// The counters in the last header sent.
    reported: (u64, u64),
    ack_at: Option<Instant>,
    flush_wanted: u64,
    flush_asked: u64,
    peer_flush: Option<u64>,
    /// What the sender had been charged, and what more it needs: as wanted, as last said, and as the peer said.
    blocked: (u64, u64),
    blocked_said: (u64, u64),
    peer_blocked: Option<(u64, u64)>,
    stopped: bool,
    peer_stopped: bool,
    linger_until: Option<Instant>,
    ending: Option<Ending>,
}

impl<P: Payload> Session<P> {
    /// `largest_operation` is the provider's limit.
    pub fn new(ours: &Hello, theirs: &Hello, largest_operation: usize) -> Self {
        let is_multiple = ours.rails.max(theirs.rails) > 1;
        let page = if is_multiple { theirs.page.min(PAGE_ON_RAILS) } else { theirs.page };
        let page = page.min(largest_operation).saturating_sub(PAGE_OVERHEAD) / 8 * 8;
        let write = if is_multiple { WRITE_BYTES_ON_RAILS } else { WRITE_BYTES }.min(largest_operation);
        Self {
            outbound: Outbound::new(theirs.window, page, write),
            rails: Rails::new(is_multiple, theirs.window, page),
            inbound: Inbound::new(ours.window, theirs.can_send_to(ours).then_some(ours.max_message)),
            control: VecDeque::new(),
            news: VecDeque::new(),
            sends: ours.can_send_to(theirs),
            window: ours.window,
            heartbeat: theirs.timeout.map(|timeout| SHORTEST_HEARTBEAT.max(timeout / 4)),
            patience: ours.timeout,
            flags: 0,
            peer_flags: 0,
            reported: (0, 0),
            ack_at: None,
            flush_wanted: 0,
            flush_asked: 0,
            peer_flush: None,
            blocked: (0, 0),
            blocked_said: (0, 0),
            peer_blocked: None,
            stopped: false,
            peer_stopped: false,
            linger_until: None,
            ending: None,
        }
    }

    pub fn inbox(&self) -> &Inbox {
        &self.inbound.inbox
    }

    pub fn inbox_mut(&mut self) -> &mut Inbox {
        &mut self.inbound.inbox
    }

    /// The larger of the two ends' windows.
    pub fn larger_window(&self) -> u64 {
        self.window.max(self.outbound.window())
    }

    /// Whether the next timeout would count against the peer on this rail.
    pub fn is_suspect(&self, rail: RailId, now: Instant) -> bool {
        self.patience.is_some_and(|patience| self.rails.is_suspect(rail, patience, now))
    }

    /// Whether a message of this size should be offered before it is sent.
    pub fn should_offer(&self, len: usize, is_zero_copy: bool) -> bool {
        len >= LARGE_MESSAGE && (is_zero_copy || self.peer_flags & PLACING != 0)
    }

    /// Gives window back. Returns whether the peer is to be told now.
    pub fn consume(&mut self, charge: u64) -> bool {
        self.inbound.consume(charge);
        self.report_if_awaited()
    }

    /// Asks the peer to offer its large messages from now on.
    pub fn start_placing(&mut self) {
        self.raise(PLACING);
    }

    pub fn offer(&self) -> Option<Offer> {
        self.inbound.offer()
    }

    /// Answers the oldest offer: with the place to write it to, or with none, to have it sent in pages.
    pub fn answer_offer(&mut self, keys: Option<Keys>) {
        match self.inbound.decide(keys.is_some()) {
            Ok(transfer) => {
                self.control.extend(transfer.map(|transfer| Frame::Grant { transfer, keys: keys.map(Box::new) }))
            }
            Err(error) => self.fail(error),
        }
    }

    /// Asks to be told as soon as everything sent so far has arrived.
    pub fn request_flush(&mut self) {
        self.flush_wanted = self.outbound.messages;
    }

    /// Tells the peer that a message with this charge waits for its reader, or with 0, that none does any more.
    pub fn set_blocked(&mut self, needed: u64) {
        let is_overtaken = self.blocked.0 != self.outbound.charged;
        if needed != 0 || (self.blocked.1 != 0 && !is_overtaken) {
            self.blocked = (self.outbound.charged, needed);
        }
    }

    /// The peer has a message that it cannot send until more is read, and all before it are here.
    pub fn is_peer_blocked(&self) -> bool {
        self.peer_blocked.is_some_and(|(charged, _)| charged == self.inbound.charged) && !self.inbound.is_assembling()
    }

    /// Tells the peer that this end is closing, and will read no more.
    pub fn stop(&mut self) {
        if !std::mem::replace(&mut self.stopped, true) {
            self.control.push_back(Frame::Stop);
        }
    }

    /// A message that the window does not admit now never will be.
    pub fn is_peer_stopped(&self) -> bool {
        self.peer_stopped
    }

    pub fn is_peer_ended(&self) -> bool {
        self.inbound.is_ended()
    }

    /// The peer waits only for this end's END.
    pub fn owes_end(&self) -> bool {
        !self.outbound.ended && self.is_peer_ended() && (self.peer_stopped || !self.sends)
    }

    pub fn is_end_acknowledged(&self) -> bool {
        self.peer_flags & END_SEEN != 0
    }

    pub fn send_control(&mut self, frame: Frame) {
        self.control.push_back(frame);
    }

    /// Empty this after each page.
    pub fn poll_news(&mut self) -> Option<Frame> {
        self.news.pop_front()
    }

    /// Once there is one, close every rail.
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// Ends the session. If every message has been delivered both ways, nothing has failed.
    pub fn fail(&mut self, error: Error) {
        let is_done = self.flags & DONE != 0;
        self.ending.get_or_insert(if is_done { Ending::Graceful } else { Ending::Failed(error) });
    }

    /// After the ending, lets go of all but the inbox and the counters.
    pub fn drop_payloads(&mut self) {
        self.outbound.drop_payloads();
        self.rails.drop_payloads();
        self.inbound.drop_unfinished();
    }

    pub fn lose_rail(&mut self, rail: RailId, error: Error) {
        self.rails.lose(rail);
        if !self.rails.any_up() {
            self.fail(error);
        }
    }

    /// The caller has checked the header's token.
    pub fn handle_page(&mut self, rail: RailId, header: &Header, body: &[u8], now: Instant) {
        if self.ending.is_none()
            && self.rails.is_up(rail)
            && let Err(error) = self.take_page(rail, header, body, now)
        {
            self.fail(error);
        }
    }

    fn take_page(&mut self, rail: RailId, header: &Header, body: &[u8], now: Instant) -> Result<()> {
        self.outbound.handle_progress(header.messages_received, header.consumed)?;
        if header.flags & END_SEEN != 0 {
            let is_whole =
                self.outbound.ended && self.outbound.is_drained() && header.messages_received == self.outbound.messages;
            require(is_whole, "it acknowledged an end that has not been reached")?;
        }
        self.peer_flags |= header.flags;
        if header.kind == kind::PLACED
            && let (Frame::Placed { len, .. }, _) = Frame::decode(header.kind, body)?
        {
            self.rails.count(rail, 0, len as usize, None);
        }
        if self.rails.handle_page(rail, header, body, now)? {
            self.take_frame(header.kind, body, now)?;
            while let Some((kind, body)) = self.rails.next_early() {
                self.take_frame(kind, &body, now)?;
            }
        }
        require(self.control.len() <= QUEUED_CONTROL, "it does not take the answers that it asks for")?;
        require(self.rails.any_up(), "it lost the rail that it was speaking on")?;

        if self.inbox().messages > self.reported.0 {
            self.ack_at.get_or_insert(now + ACK_DELAY);
        }
        self.report_if_awaited();
        if self.is_peer_ended() {
            self.raise(END_SEEN);
            if self.is_end_acknowledged() {
                self.raise(DONE);
                self.linger_until.get_or_insert(now + LINGER);
                if self.peer_flags & DONE != 0 {
                    self.ending = Some(Ending::Graceful);
                }
            }
        }
        Ok(())
    }

    fn take_frame(&mut self, kind: u8, body: &[u8], now: Instant) -> Result<()> {
        let (frame, payload) = Frame::decode(kind, body)?;
        match frame {
            Frame::State => {}
            Frame::Lost { rail, pages_received } => self.rails.handle_lost(rail.into(), pages_received, now)?,
            Frame::Records => self.inbound.handle_records(payload)?,
            Frame::First { len, tag } => self.inbound.handle_opening(len as usize, tag, Some(payload))?,
            Frame::Offer { len, tag } => self.inbound.handle_opening(len as usize, tag, None)?,
            Frame::More { transfer } => self.inbound.handle_progress(transfer, payload.len(), Some(payload))?,
            Frame::Placed { transfer, len } => self.inbound.handle_progress(transfer, len as usize, None)?,
            Frame::Grant { transfer, keys } => self.outbound.handle_grant(transfer, keys)?,
            Frame::Flush { messages } => self.peer_flush = Some(messages),
            Frame::Blocked { charged, needed } => self.peer_blocked = (needed != 0).then_some((charged, needed)),
            Frame::Stop => self.peer_stopped = true,
            Frame::End => self.inbound.handle_end()?,
            other => self.news.push_back(other),
        }
        Ok(())
    }

    fn raise(&mut self, flag: u8) {
        if self.flags & flag == 0 {
            self.flags |= flag;
            self.rails.report();
        }
    }

    fn report_if_awaited(&mut self) -> bool {
        let received = self.inbox().messages;
        let is_flushed = self.peer_flush.take_if(|messages| *messages <= received).is_some();
        let is_unblocked =
            self.peer_blocked.take_if(|(charged, needed)| self.inbound.would_admit(*charged, *needed)).is_some();
        let is_due = is_flushed || is_unblocked || self.inbound.consumed - self.reported.1 > self.window / 4;
        if is_due {
            self.rails.report();
        }
        is_due
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.ack_at.take_if(|at| *at <= now).is_some() {
            self.rails.report();
        }
        self.rails.handle_timeout(self.heartbeat, self.patience, now);
        if !self.rails.any_up() || self.linger_until.is_some_and(|until| until <= now) {
            let silence = self.patience.unwrap_or_default().as_millis();
            self.fail(Error::new(ErrorKind::TimedOut, format!("the peer has been silent for {silence} ms")));
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        [self.ack_at, self.linger_until, self.rails.next_timeout(self.heartbeat, self.patience)]
            .into_iter()
            .flatten()
            .min()
    }

    /// The next page to send. `usable` has a bit for each rail that can take one.
    pub fn poll_transmit(&mut self, usable: u8, now: Instant) -> Option<Transmit<P>> {
        if self.ending.is_some() {
            return None;
        }
        let (messages_received, consumed) = (self.inbox().messages, self.inbound.consumed);
        let header = Header { flags: self.flags, messages_received, consumed, ..Header::default() };
        let fresh = || {
            let piece = self.control.pop_front().map(Into::into).or_else(|| self.outbound.next_piece());
            piece.or_else(|| {
                if self.blocked != self.blocked_said {
                    self.blocked_said = self.blocked;
                    return Some(Frame::Blocked { charged: self.blocked.0, needed: self.blocked.1 }.into());
                }
                // A new count would replace one that the peer has yet to reach, and keep its waiter waiting.
                let is_due =
                    self.flush_wanted > self.outbound.acknowledged && self.flush_asked <= self.outbound.acknowledged;
                is_due.then(|| {
                    self.flush_asked = self.flush_wanted;
                    Frame::Flush { messages: self.flush_asked }.into()
                })
            })
        };
        let transmit = self.rails.poll_transmit(usable, header, fresh, now)?.map_err(|error| self.fail(error)).ok()?;
        (self.reported, self.ack_at) = ((messages_received, consumed), None);
        Some(transmit)
    }
}
