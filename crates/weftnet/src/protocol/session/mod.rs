//! An open connection: both directions, their acknowledgements, heartbeats, and the goodbye.

mod healing;
mod sending;
mod streaming;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use streaming::next_in_turn;

use super::fragments::Payload;
use super::inbound::{Inbound, Offer, Place};
use super::outage::Outage;
use super::outbound::{LARGE_MESSAGE, Outbound};
use super::rails::{RailId, Rails, Transmit};
use super::served::ServedQueue;
use super::stream_credit::StreamLimits;
use super::streams::Streams;
use super::wire::{DONE, END_SEEN, Frame, Header, ON_STREAM, PLACING, kind, payload_in};
use super::{Hello, Inbox, require};
use crate::memory::{Source, VolatileSlice};
use crate::{Error, ErrorKind, Result};

/// How long an acknowledgement waits for a page to ride on.
const ACK_DELAY: Duration = Duration::from_millis(40);
/// How long an end that needs nothing more waits for the peer to learn that. On a congested link it takes seconds.
const LINGER: Duration = Duration::from_secs(5);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// A peer that asks for answers without taking them is cut off here.
const QUEUED_CONTROL: usize = 1 << 16;
/// Each write is followed by a page, which is how its receiver knows that a long message is alive.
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

/// Handles the frames about rails, the mesh and remote memory, with their payloads. An error ends the session.
pub trait UpperLayer<P> {
    fn handle_frame(&mut self, session: &mut Session<P>, frame: Frame, payload: VolatileSlice<'_>) -> Result<()>;
}

/// What the last header sent has said.
#[derive(Debug, Default)]
struct Reported {
    flags: u8,
    messages_received: u64,
    consumed: u64,
}

/// A sender that waits for window: what it had been charged, and what more it needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Blocked {
    charged: u64,
    needed: u64,
}

#[derive(Debug)]
pub struct Session<P> {
    /// The dialler has named more than one rail.
    has_several_rails: bool,
    /// Both ends have agreed to outlive the last rail.
    is_resumable: bool,
    outage: Outage,
    pub(super) outbound: Outbound<P>,
    pub(super) streams: Streams<P>,
    served: ServedQueue<P>,
    is_held_back: bool,
    /// For [`next_in_turn`].
    turn: usize,
    pub(super) rails: Rails<P>,
    inbound: Inbound,
    control: VecDeque<Frame>,
    sends: bool,
    window: u64,
    heartbeat: Option<Duration>,
    timeout: Option<Duration>,
    flags: u8,
    peer_flags: u8,
    reported: Reported,
    ack_at: Option<Instant>,
    /// Since when some message that has been sent has been unacknowledged, without a break.
    unacknowledged_since: Option<Instant>,
    flush_wanted: u64,
    flush_asked: u64,
    peer_flush: Option<u64>,
    /// As it is, as the peer was last told, and as the peer has said of itself.
    blocked: Blocked,
    blocked_said: Blocked,
    peer_blocked: Option<Blocked>,
    stopped: bool,
    peer_stopped: bool,
    linger_until: Option<Instant>,
    ending: Option<Ending>,
}

impl<P: Payload> Session<P> {
    /// The largest page and write are the provider's limits.
    pub fn new(ours: &Hello, theirs: &Hello, largest_page: usize, largest_write: usize) -> Self {
        let has_several_rails = ours.rails.max(theirs.rails) > 1;
        let resume_timeout = ours.resume_timeout_with(theirs);
        let page = if has_several_rails { theirs.max_page.min(PAGE_ON_RAILS) } else { theirs.max_page };
        let page = payload_in(page.min(largest_page));
        let write = if has_several_rails { WRITE_BYTES_ON_RAILS } else { WRITE_BYTES }.min(largest_write);
        Self {
            has_several_rails,
            is_resumable: resume_timeout.is_some(),
            outage: Outage::allowing(resume_timeout),
            outbound: Outbound::new(theirs.window, page, write),
            served: ServedQueue::default(),
            streams: Streams::new(StreamLimits::of(theirs)),
            is_held_back: false,
            turn: 0,
            rails: Rails::new(has_several_rails || resume_timeout.is_some(), theirs.window, page),
            inbound: Inbound::new(ours, theirs.can_send_to(ours)),
            control: VecDeque::new(),
            sends: ours.can_send_to(theirs),
            window: ours.window,
            heartbeat: theirs.timeout.map(|timeout| SHORTEST_HEARTBEAT.max(timeout / 4)),
            timeout: ours.timeout,
            flags: 0,
            peer_flags: 0,
            reported: Reported::default(),
            ack_at: None,
            unacknowledged_since: None,
            flush_wanted: 0,
            flush_asked: 0,
            peer_flush: None,
            blocked: Blocked::default(),
            blocked_said: Blocked::default(),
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

    /// Zero if a silent peer is never given up.
    pub fn peer_timeout(&self) -> Duration {
        self.timeout.unwrap_or_default()
    }

    /// Whether the next timeout would count against the peer on this rail.
    pub fn is_silence_check_due(&self, rail: RailId, now: Instant) -> bool {
        self.timeout.is_some_and(|timeout| self.rails.is_silence_check_due(rail, timeout, now))
    }

    /// Whether messages have been on their way for longer than an acknowledgement is put off. The peer's library
    /// acknowledges whatever its reader does, so then it is the path that is slow.
    pub fn is_path_behind(&self, now: Instant) -> bool {
        self.unacknowledged_since.is_some_and(|since| now > since + 3 * ACK_DELAY)
    }

    /// Whether a message of this size should be offered before it is sent.
    pub fn should_offer(&self, len: usize, is_zero_copy: bool) -> bool {
        len >= LARGE_MESSAGE && (is_zero_copy || self.peer_flags & PLACING != 0)
    }

    /// Gives window back. Returns whether the peer is to be told now, or at a timeout that is new.
    pub fn consume(&mut self, charge: u64, now: Instant) -> bool {
        self.inbound.consume(charge);
        // A peer that waits for more room than this must still hear that its reader moves, or its close would give up.
        let must_show_progress = charge > 0 && self.peer_blocked.is_some() && self.ack_at.is_none();
        if must_show_progress {
            self.ack_at = Some(now + ACK_DELAY);
        }
        self.report_if_awaited() || must_show_progress
    }

    /// Asks the peer to offer its large messages from now on.
    pub fn start_placing(&mut self) {
        self.set_flag(PLACING);
    }

    pub fn offer(&self) -> Option<Offer> {
        self.inbound.offer()
    }

    /// Answers the oldest offer.
    pub fn answer_offer(&mut self, place: Place) {
        match self.inbound.decide(place) {
            Ok(grant) => self.control.extend(grant),
            Err(error) => self.fail(error),
        }
    }

    /// Asks to be told as soon as everything sent so far has arrived.
    pub fn request_flush(&mut self) {
        self.flush_wanted = self.outbound.messages;
    }

    /// Tells the peer that a message with this charge waits for its reader, or with 0, that none does any more.
    pub fn set_blocked(&mut self, needed: u64) {
        if needed != 0 || (self.blocked.needed != 0 && !self.is_block_overtaken()) {
            self.blocked = Blocked { charged: self.outbound.charged, needed };
        }
    }

    /// Whether another message has been sent since the peer was told that one waits. The peer forgets that one then.
    pub fn is_block_overtaken(&self) -> bool {
        self.blocked.charged != self.outbound.charged
    }

    /// The peer has a message that it cannot send until more is read, and all before it are here.
    pub fn is_peer_blocked(&self) -> bool {
        self.peer_blocked.is_some_and(|blocked| blocked.charged == self.inbound.charged)
            && !self.inbound.is_assembling()
    }

    /// Tells the peer that this end is closing, and will read no more.
    pub fn stop(&mut self) {
        if !self.stopped {
            self.stopped = true;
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

    /// Once there is one, close every rail.
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// Ends the session. If every message has been delivered both ways, nothing has failed.
    pub fn fail(&mut self, error: Error) {
        let is_done = self.is_done();
        self.ending.get_or_insert(if is_done { Ending::Graceful } else { Ending::Failed(error) });
    }

    /// After the ending, lets go of all but the inbox and the counters.
    pub fn drop_payloads(&mut self) {
        self.outbound.drop_payloads();
        self.streams.stop();
        self.served = ServedQueue::default();
        self.rails.drop_payloads();
        self.inbound.drop_unfinished();
    }

    /// Whether every message has been delivered both ways, so that its rails are expected to close.
    pub fn is_done(&self) -> bool {
        self.flags & DONE != 0
    }

    /// The caller has checked the header's cookie.
    pub fn handle_page(
        &mut self,
        rail: RailId,
        header: &Header,
        body: Source<'_>,
        now: Instant,
        upper: &mut impl UpperLayer<P>,
    ) {
        if self.ending.is_none() && self.rails.is_up(rail) {
            self.try_handle_page(rail, header, body, now, upper).unwrap_or_else(|error| self.fail(error));
        }
    }

    fn try_handle_page(
        &mut self,
        rail: RailId,
        header: &Header,
        body: Source<'_>,
        now: Instant,
        upper: &mut impl UpperLayer<P>,
    ) -> Result<()> {
        self.outbound.handle_ack(header.messages_received, header.consumed)?;
        if self.outbound.acknowledged == self.outbound.messages {
            self.unacknowledged_since = None;
        }
        if header.flags & END_SEEN != 0 {
            let is_whole =
                self.outbound.ended && self.outbound.is_drained() && header.messages_received == self.outbound.messages;
            require(is_whole, "it acknowledged an end that has not been reached")?;
        }
        self.peer_flags |= header.flags;
        if header.kind == kind::PLACED
            && let (Frame::Placed { len, .. }, _) = Frame::read(header.kind, body.bytes())?
        {
            self.rails.record_traffic(rail, 0, len as usize, None);
        }
        let early = self.rails.handle_page(rail, header, body.len(), now)?;
        if let Some(number) = early {
            self.rails.keep_early(number, header.kind, body.into_block()?)?;
        } else {
            self.handle_frame(header.kind, body, now, upper)?;
            while let Some((kind, body)) = self.rails.next_in_order() {
                self.handle_frame(kind, Source::Kept(body), now, upper)?;
            }
        }
        require(self.control.len() <= QUEUED_CONTROL, "it does not take the answers that it asks for")?;
        require(self.rails.any_up(), "it lost the rail that it was speaking on")?;

        if self.inbox().messages > self.reported.messages_received {
            self.ack_at.get_or_insert(now + ACK_DELAY);
        }
        self.report_if_awaited();
        if self.is_peer_ended() {
            self.set_flag(END_SEEN);
            if self.is_end_acknowledged() {
                self.set_flag(DONE);
                self.linger_until.get_or_insert(now + LINGER);
                // A peer that can resume takes a closed rail for an outage, until it has heard that this end is done.
                let may_close = !self.is_resumable || self.reported.flags & DONE != 0;
                if self.peer_flags & DONE != 0 && may_close {
                    self.ending = Some(Ending::Graceful);
                }
            }
        }
        if header.kind == kind::RESET {
            return Err(Error::new(ErrorKind::Reset, "connection reset: the peer dropped it without a goodbye"));
        }
        Ok(())
    }

    fn handle_frame(&mut self, kind: u8, body: Source<'_>, now: Instant, upper: &mut impl UpperLayer<P>) -> Result<()> {
        let (frame, payload_len) = Frame::read(kind, body.bytes())?;
        let payload = body.into_tail(payload_len)?;
        match frame {
            Frame::State | Frame::Reset => {}
            Frame::Lost { rail, generation, pages_received } => {
                self.rails.handle_lost(rail.into(), generation, pages_received, now)?;
            }
            Frame::Records => self.inbound.handle_records(payload)?,
            Frame::First { len, stream, tag } => self.inbound.handle_start(len as usize, stream, tag, Some(payload))?,
            Frame::Offer { len, stream, tag } => self.inbound.handle_start(len as usize, stream, tag, None)?,
            Frame::More { number } => self.inbound.handle_fragment(number, payload.len(), Some(payload))?,
            Frame::Placed { number, len } => self.inbound.handle_fragment(number, len as usize, None)?,
            Frame::Grant { number, keys } if number >= ON_STREAM => self.streams.handle_grant(number, keys)?,
            Frame::Grant { number, keys } => self.outbound.handle_grant(number, keys)?,
            Frame::Abandon { number } => self.control.extend(self.inbound.handle_abandon(number)?),
            Frame::Credit(freed) => {
                freed.iter().try_for_each(|&(stream, charge)| self.streams.handle_credit(stream, charge.into()))?
            }
            Frame::Flush { messages } => self.peer_flush = Some(messages),
            Frame::Blocked { charged, needed } => {
                self.peer_blocked = (needed != 0).then_some(Blocked { charged, needed })
            }
            Frame::Stop => self.peer_stopped = true,
            Frame::End => self.inbound.handle_end()?,
            other => upper.handle_frame(self, other, payload.bytes())?,
        }
        Ok(())
    }

    fn set_flag(&mut self, flag: u8) {
        if self.flags & flag == 0 {
            self.flags |= flag;
            self.rails.request_state();
        }
    }

    fn report_if_awaited(&mut self) -> bool {
        let received = self.inbox().messages;
        let answered_flush = self.peer_flush.take_if(|messages| *messages <= received);
        let ended_block =
            self.peer_blocked.take_if(|blocked| self.inbound.would_admit(blocked.charged, blocked.needed));
        let unreported = self.inbound.consumed - self.reported.consumed;
        let is_due = answered_flush.is_some() || ended_block.is_some() || unreported > self.window / 4;
        if is_due {
            self.rails.request_state();
        }
        is_due
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.ack_at.is_some_and(|at| at <= now) {
            self.ack_at = None;
            self.rails.request_state();
        }
        self.rails.handle_timeout(self.heartbeat, self.timeout, now);
        let silence = self.peer_timeout().as_millis();
        let timed_out = || Error::new(ErrorKind::TimedOut, format!("the peer has been silent for {silence} ms"));
        if !self.rails.any_up() {
            self.begin_outage(timed_out(), now);
        }
        self.outage.handle_timeout(now).unwrap_or_else(|error| self.fail(error));
        if self.linger_until.is_some_and(|until| until <= now) {
            self.fail(timed_out());
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        [self.ack_at, self.linger_until, self.outage.deadline(), self.rails.next_timeout(self.heartbeat, self.timeout)]
            .into_iter()
            .flatten()
            .min()
    }

    /// The next page to send. `ready` has a bit for each rail that can take one.
    #[inline]
    pub fn poll_transmit(&mut self, ready: u8, now: Instant) -> Option<Transmit<P>> {
        // Most calls find nothing, and this says so without choosing a rail.
        let has_anything = self.has_new_frames() || self.rails.has_waiting_pages();
        if has_anything && self.ending.is_none() { self.next_page(ready, now) } else { None }
    }

    #[inline]
    fn has_new_frames(&self) -> bool {
        !self.control.is_empty()
            || !self.outbound.is_drained()
            || !self.streams.is_idle()
            || !self.served.is_empty()
            || self.blocked != self.blocked_said
            || self.flush_wanted > self.outbound.acknowledged
    }

    #[inline]
    fn header(&self) -> Header {
        let (messages_received, consumed) = (self.inbox().messages, self.inbound.consumed);
        Header { flags: self.flags, messages_received, consumed, ..Header::default() }
    }

    fn next_page(&mut self, ready: u8, now: Instant) -> Option<Transmit<P>> {
        let header = self.header();
        let fresh = || {
            let frame = self.control.pop_front().map(Into::into).or_else(|| {
                next_in_turn(&mut self.turn, &mut self.outbound, &mut self.streams, &mut self.served, self.is_held_back)
            });
            frame.or_else(|| {
                if self.blocked != self.blocked_said {
                    self.blocked_said = self.blocked;
                    return Some(Frame::Blocked { charged: self.blocked.charged, needed: self.blocked.needed }.into());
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
        let Some(transmit) = self.rails.poll_transmit(ready, header, fresh, now) else {
            if self.rails.is_oldest_unsent_stranded() {
                let cause = "the connection broke: no rail that is left reaches the place of a message";
                self.begin_outage(Error::new(ErrorKind::Reset, cause), now);
            }
            return None;
        };
        self.note_transmitted(header, now);
        Some(transmit)
    }

    #[inline]
    fn note_transmitted(&mut self, Header { flags, messages_received, consumed, .. }: Header, now: Instant) {
        self.reported = Reported { flags, messages_received, consumed };
        if self.outbound.acknowledged < self.outbound.messages {
            self.unacknowledged_since.get_or_insert(now);
        }
        self.ack_at = None;
    }
}
