//! Does the work that follows each change: answers offers, moves transfers, and gives the session's pages to the links.

use std::time::Instant;

use crate::connection::io::{Io, SMALL_PAGE};
use crate::connection::placement::Placement;
use crate::connection::rail_link::RailLink;
use crate::connection::rail_set::RailSet;
use crate::connection::remote::{Exposures, Transfers};
use crate::connection::sealing::Sealing;
use crate::connection::send::{OpenPage, StreamLoans};
use crate::memory::Span;
use crate::progress::Urgency;
use crate::protocol::{LARGE_MESSAGE, MAX_RAILS, RailTerms, Session, Transmit};
use crate::{Error, ErrorKind, Result};

pub struct Framed {
    pub session: Session<Span>,
    pub rails: RailSet,
    pub page: OpenPage,
    pub batching: Batching,
    pub stream_loans: StreamLoans,
    pub placement: Placement,
    pub exposures: Exposures,
    pub transfers: Transfers,
    /// This end sends no more, and says END once its transfers are over.
    pub is_send_closed: bool,
    /// The peer's close has cost a message: it found no window, or was packed just as another thread ended the connection.
    pub has_lost_send: bool,
    pub has_all_rails: bool,
    pub is_picked_by_peer: bool,
    /// At the dialler, the generation of the latest try to open each rail.
    pub latest_tries: [Option<u32>; MAX_RAILS],
    has_sent_reset: bool,
    bytes_sent_at_advance: u64,
}

#[derive(Default)]
pub struct Batching {
    /// The page has been used since a poll last finished with it.
    pub is_active: bool,
    /// The page is corked, or its writer may have relied on the cork just as that was removed. See `PageCursor`.
    pub needs_second_look: bool,
    /// A look before this may still miss a record that was written as the cork was removed.
    pub(super) settles_at: Option<Instant>,
    pub(super) messages_at_poll: u64,
    /// Several messages were sent between the writer's last two polls.
    pub(super) is_bursty: bool,
    /// The page was corked in a round.
    pub(super) is_in_round: bool,
}

impl Framed {
    pub fn new(session: Session<Span>, keeps_regions_open: bool) -> Self {
        Self {
            // Until JOINED comes, the dialler may never have had the acceptor's hello, and would never resume.
            has_all_rails: !session.has_several_rails() && !session.is_resumable(),
            rails: RailSet::new(&session),
            session,
            page: OpenPage::default(),
            batching: Batching::default(),
            stream_loans: StreamLoans::default(),
            placement: Placement::new(keeps_regions_open),
            exposures: Exposures::default(),
            transfers: Transfers::default(),
            is_send_closed: false,
            has_lost_send: false,
            is_picked_by_peer: false,
            latest_tries: [None; MAX_RAILS],
            has_sent_reset: false,
            bytes_sent_at_advance: 0,
        }
    }

    pub fn add_rail(&mut self, link: RailLink, terms: RailTerms, now: Instant) {
        // Afterwards nothing would show that these were posted on an earlier link.
        self.transfers.recover_lost_chunks(&self.session, &self.rails);
        self.session.add_rail(link.rail, terms, now);
        self.session.limit_pages(link.link.info.capabilities.max_message, link.link.info.capabilities.max_gather);
        self.rails.add(link, terms.has_stale_keys);
    }

    pub fn advance(&mut self, io: &Io, is_handed_out: bool) -> Urgency {
        if self.session.ending().is_none() {
            for rail in &mut self.rails.links {
                rail.post_receives();
            }
            self.placement.advance(io, &mut self.session, &self.rails);
            self.exposures.advance(io, &mut self.session);
            self.transfers.advance(io, &mut self.session, &mut self.rails);
            self.is_send_closed |= is_handed_out && self.session.owes_end();
            if self.is_send_closed && !self.session.has_queued_end() {
                self.try_end();
            }
            self.transmit(io);
        } else {
            self.page.block_writes();
        }
        if self.session.is_resumable() && self.session.ending().is_some() && !self.has_sent_reset {
            self.send_reset(io);
        }
        for rail in &mut self.rails.links {
            if self.session.ending().is_some() || !self.session.is_rail_up(rail.rail) {
                rail.link.close();
            }
        }
        self.urgency()
    }

    /// Nothing waits for it to leave: a peer that misses it finds out when it redials, or when its time is up.
    fn send_reset(&mut self, io: &Io) {
        self.has_sent_reset = true;
        for rail in self.rails.links.iter_mut().filter(|rail| rail.is_ready()) {
            if let Some(page) = self.session.transmit_reset(rail.rail, io.now) {
                rail.send(io, page).ok();
            }
        }
    }

    fn try_end(&mut self) {
        self.page.block_writes();
        self.queue_packed();
        if self.transfers.is_idle() {
            self.has_lost_send |= self.session.end();
        }
    }

    fn urgency(&mut self) -> Urgency {
        if self.rails.links.is_empty() {
            return Urgency::Idle;
        }
        let newly_sent = self.session.sent().bytes - self.bytes_sent_at_advance;
        self.bytes_sent_at_advance = self.session.sent().bytes;
        if self.placement.is_placing() || !self.transfers.is_idle() || self.session.is_serving() {
            return Urgency::Transferring;
        }
        // The provider may not have taken all of a large page.
        let has_unsent = newly_sent > SMALL_PAGE as u64 || self.page.is_corked() || self.session.has_unsent_messages();
        // The peer's reads and writes are served by polling too.
        if has_unsent || self.is_send_closed || !self.exposures.is_empty() {
            Urgency::AwaitsPoll
        } else {
            Urgency::Idle
        }
    }

    /// Sends what the links will take.
    pub fn transmit(&mut self, io: &Io) {
        self.send_packed_now(io);
        self.queue_packed_if_next(io);
        let mut ready_rails = 0;
        for index in 0..self.rails.links.len() {
            let outcome = self.rails.links[index].resume();
            ready_rails |= self.handle_send_outcome(io, index, outcome);
        }
        // Once the peer hears that a rail is lost, it writes the same memory by another. Until the lost one's link has
        // closed, an earlier write may still be landing there.
        if self.rails.links.iter().any(|rail| !self.session.is_rail_up(rail.rail)) {
            ready_rails = 0;
        }
        while let Some(page) = self.next_page(ready_rails, io.now) {
            let Some(index) = self.rails.links.iter().position(|rail| rail.rail == page.rail) else { break };
            ready_rails &= !(1 << page.rail);
            let outcome = self.rails.links[index].send(io, page);
            ready_rails |= self.handle_send_outcome(io, index, outcome);
            self.queue_packed_if_next(io);
        }
        self.rails.links.iter_mut().for_each(RailLink::flush);
        self.publish_limit();
    }

    #[inline]
    fn next_page(&mut self, ready_rails: u8, now: Instant) -> Option<Transmit<Span>> {
        let is_held_back = self.rails.links.iter().all(RailLink::has_queued_fragment);
        self.session.hold_back_large_pages(is_held_back);
        self.session.poll_transmit(ready_rails, now)
    }

    /// While earlier pages wait for credits, the open one goes on filling.
    fn queue_packed_if_next(&mut self, io: &Io) {
        if !self.session.has_queued() {
            // Records on streams may use the window only after those that are being packed.
            if self.page.has_records() || self.session.has_waiting_records() {
                self.queue_packed();
            }
            if self.session.has_waiting_records() && self.session.ending().is_none() {
                self.queue_waiting_records(io);
            }
        }
    }

    /// Returns the rail's bit, if it can take another page.
    pub(super) fn handle_send_outcome(&mut self, io: &Io, index: usize, outcome: Result<()>) -> u8 {
        let rail = &mut self.rails.links[index];
        match outcome {
            Ok(()) => return u8::from(rail.is_ready()) << rail.rail,
            Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Capability) => {
                self.session.fail(error)
            }
            Err(error) => self.session.lose_rail(rail.rail, error, io.now),
        }
        rail.link.close();
        0
    }

    /// On a slow link a page or a write can outlast the timeout, so a rail that seems silent is asked about its bytes.
    pub fn handle_timeout(&mut self, io: &Io) {
        for rail in &mut self.rails.links {
            let is_believed = |sealing: &Sealing| sealing.believes_activity(self.session.peer_timeout(), io.now);
            if self.session.is_silence_check_due(rail.rail, io.now)
                && rail.sealing.as_deref().is_none_or(is_believed)
                && let Some(activity) = rail.link.device().and_then(|device| device.activity())
                && let Some(heard) = io.poller.platform.now().checked_sub(activity.silent_for)
            {
                self.session.hear(rail.rail, heard);
            }
        }
        self.session.handle_timeout(io.now);
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let timeouts = [self.session.next_timeout(), self.placement.next_timeout()];
        timeouts.into_iter().flatten().min().filter(|_| self.session.ending().is_none())
    }

    /// It grows whenever a transfer moves or an exposure ends.
    pub fn remote_changes(&self) -> u64 {
        self.transfers.reports.changes() + self.exposures.revoked()
    }

    /// Call this once every link has closed. The open page stays, as its writer may be using it.
    pub fn tear_down(&mut self, io: &Io, error: &Error) {
        self.page.block_writes();
        self.session.drop_payloads();
        self.transfers.fail_all(error);
        self.placement.tear_down(io);
        self.exposures = Exposures::default();
    }

    /// Gives the session a page of the records that wait on streams.
    #[cold]
    fn queue_waiting_records(&mut self, io: &Io) {
        let Some((records, totals)) = self.session.take_waiting_records(LARGE_MESSAGE) else { return };
        match io.poller.staging.take(records.len()) {
            Ok(page) => self.session.push_records(page.into_copy_of(records[..].into()), totals),
            Err(error) => self.session.fail(error),
        }
    }
}
