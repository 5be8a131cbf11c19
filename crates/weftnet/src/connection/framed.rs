//! A connection that speaks the weftnet protocol: its session, and the links and memory that serve it.

use std::time::Instant;

use super::frames::ConnectionFrames;
use super::rail_link::{FRAGMENT_CONTEXT, PAGE_CONTEXT, RailLink, WRITE_CONTEXT};
use super::rail_set::RailSet;
use super::receive::Placement;
use super::remote::{Exposures, Transfers};
use super::sealing::Sealing;
use super::send::{Batching, OpenPage, StreamLoans};
use super::{ConnectionId, Io, SMALL_PAGE, Urgency};
use crate::memory::{Source, Span, SpanMut, VolatileSlice};
use crate::protocol::{HEADER, Header, MAX_RAILS, RailId, RailTerms, Session, Transmit, violation};
use crate::transport::{CloseCause, LinkId};
use crate::{Error, ErrorKind, Result};

pub struct Framed {
    pub id: ConnectionId,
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
    is_encrypted: bool,
    bytes_sent_at_advance: u64,
}

impl Framed {
    pub fn new(id: ConnectionId, session: Session<Span>, keeps_regions_open: bool) -> Self {
        Self {
            id,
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
            is_encrypted: false,
            bytes_sent_at_advance: 0,
        }
    }

    pub fn add_rail(&mut self, link: RailLink, terms: RailTerms, now: Instant) {
        // Afterwards nothing would show that these were posted on an earlier link.
        self.transfers.recover_lost_chunks(&self.session, &self.rails);
        self.is_encrypted |= link.sealing.is_some();
        self.session.add_rail(link.rail, terms, now);
        self.session.limit_pages(link.link.capabilities.max_message, link.link.capabilities.max_gather);
        self.rails.add(link, terms.has_stale_keys);
    }

    pub fn handle_page(&mut self, io: &Io, link: LinkId, mut page: SpanMut) {
        if self.is_encrypted {
            let Some(len) = self.open(link, &mut page, io.now) else { return };
            page.truncate(len);
        }
        let Some((rail, header)) = self.check_header(link, page.as_volatile(), page.len()) else { return };
        let kept = if header.may_fill_a_delivery() { page.into_block(HEADER) } else { Err(page) };
        match kept {
            Ok(records) => self.handle_body(rail, &header, Source::Kept(records), io.now),
            Err(page) => self.handle_body(rail, &header, Source::Borrowed(page[HEADER..].into()), io.now),
        }
    }

    /// For a page that lies in the peer's reach, and is gone after the call. Its `payload`, if that is not empty, lies apart from the
    /// rest.
    #[inline]
    pub fn handle_page_in_place(
        &mut self,
        link: LinkId,
        page: VolatileSlice<'_>,
        payload: VolatileSlice<'_>,
        now: Instant,
    ) {
        if !self.is_encrypted {
            return self.handle_borrowed_page(link, page, payload, now);
        }
        let mut copy = page.to_vec();
        if let Some(len) = self.open(link, &mut copy, now) {
            self.handle_borrowed_page(link, copy[..len].into(), payload.take(0), now);
        }
    }

    /// Returns the page's length without its tag. One that does not open is not the peer's, so it costs only its rail.
    fn open(&mut self, link: LinkId, page: &mut [u8], now: Instant) -> Option<usize> {
        let rail = self.rails.find_mut(link).filter(|rail| self.session.is_rail_up(rail.rail))?;
        let len = rail.sealing.as_mut()?.open(page, now);
        if len.is_none() {
            tracing::warn!(remote = %rail.link.remote, rail = rail.rail, "a page failed its authentication");
            self.session.lose_rail(rail.rail, tampered(), now);
        }
        len
    }

    #[inline]
    fn handle_borrowed_page(
        &mut self,
        link: LinkId,
        page: VolatileSlice<'_>,
        payload: VolatileSlice<'_>,
        now: Instant,
    ) {
        if let Some((rail, header)) = self.check_header(link, page, page.len() + payload.len()) {
            let fields = page.skip(HEADER);
            let body = if payload.is_empty() { Source::Borrowed(fields) } else { Source::Split { fields, payload } };
            self.handle_body(rail, &header, body, now);
        }
    }

    #[inline]
    fn check_header(&mut self, link: LinkId, page: VolatileSlice<'_>, len: usize) -> Option<(RailId, Header)> {
        let rail = self.rails.find_mut(link)?;
        rail.note_unposted_receives();
        let fault = match Header::read(page) {
            _ if len > rail.max_page => "a page is too large",
            Some(header) if header.cookie == rail.cookie => return Some((rail.rail, header)),
            _ => "a page has no valid header",
        };
        self.session.fail(violation(fault));
        None
    }

    fn handle_body(&mut self, rail: RailId, header: &Header, body: Source<'_>, now: Instant) {
        let Self { session, exposures, transfers, has_all_rails, is_picked_by_peer, .. } = self;
        let mut frames = ConnectionFrames { exposures, transfers, has_all_rails, is_picked_by_peer };
        session.handle_page(rail, header, body, now, &mut frames);
        self.placement.release_arrived(self.session.inbox_mut());
    }

    pub fn handle_completion(&mut self, link: LinkId, context: u64, now: Instant) {
        match context {
            PAGE_CONTEXT => {}
            WRITE_CONTEXT | FRAGMENT_CONTEXT => {
                self.rails.find_mut(link).into_iter().for_each(|rail| rail.handle_completion(context))
            }
            chunk => self.transfers.handle_completion(&mut self.session, &self.rails, chunk, now),
        }
    }

    /// Returns the link's rail.
    pub fn handle_link_closed(&mut self, link: LinkId, cause: &CloseCause, now: Instant) -> Option<RailId> {
        let rail = self.rails.remove(link)?;
        tracing::debug!(remote = %rail.link.remote, ?cause, "a rail closed");
        match cause {
            CloseCause::MessageTooLarge if self.is_encrypted => self.session.lose_rail(rail.rail, tampered(), now),
            CloseCause::MessageTooLarge => self.session.fail(violation("a page is too large")),
            CloseCause::Violation(error) => self.session.fail(error.clone()),
            other => self.session.lose_rail(rail.rail, other.error_once_open(), now),
        }
        Some(rail.rail)
    }

    pub fn advance(&mut self, io: &mut Io, is_handed_out: bool) -> Urgency {
        if self.session.ending().is_none() {
            for rail in &mut self.rails.links {
                rail.post_receives(io);
            }
            self.placement.advance(io, self.id, &mut self.session, &self.rails);
            self.exposures.advance(io, &mut self.session);
            self.transfers.advance(io, &mut self.session, &self.rails);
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
        for rail in &self.rails.links {
            if self.session.ending().is_some() || !self.session.is_rail_up(rail.rail) {
                io.transport.close(rail.link.id);
            }
        }
        self.urgency()
    }

    /// Nothing waits for it to leave: a peer that misses it finds out when it redials, or when its time is up.
    fn send_reset(&mut self, io: &mut Io) {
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
    pub fn transmit(&mut self, io: &mut Io) {
        self.queue_packed_if_next(io);
        let mut ready_rails = 0;
        for index in 0..self.rails.links.len() {
            let outcome = self.rails.links[index].resume(io);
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
        self.rails.links.iter_mut().for_each(|rail| rail.end_burst(io));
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
            self.queue_packed();
            if self.session.has_waiting_records() && self.session.ending().is_none() {
                self.queue_waiting_records(io);
            }
        }
    }

    /// Returns the rail's bit, if it can take another page.
    fn handle_send_outcome(&mut self, io: &mut Io, index: usize, outcome: Result<()>) -> u8 {
        let rail = &self.rails.links[index];
        match outcome {
            Ok(()) => return u8::from(rail.is_ready()) << rail.rail,
            Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Capability) => {
                self.session.fail(error)
            }
            Err(error) => self.session.lose_rail(rail.rail, error, io.now),
        }
        io.transport.close(rail.link.id);
        0
    }

    /// On a slow link a page or a write can outlast the timeout, so a rail that seems silent is asked about its bytes.
    pub fn handle_timeout(&mut self, io: &Io) {
        for rail in &self.rails.links {
            let is_believed = |sealing: &Sealing| sealing.believes_activity(self.session.peer_timeout(), io.now);
            if self.session.is_silence_check_due(rail.rail, io.now)
                && rail.sealing.as_deref().is_none_or(is_believed)
                && let Some(activity) = io.transport.activity(rail.link.id)
                && let Some(heard) = io.platform.now().checked_sub(activity.silent_for)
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
    pub fn tear_down(&mut self, io: &mut Io, error: &Error) {
        self.page.block_writes();
        self.session.drop_payloads();
        self.transfers.fail_all(error);
        self.placement.tear_down(io, self.id);
        self.exposures = Exposures::default();
    }
}

fn tampered() -> Error {
    Error::new(ErrorKind::Reset, "the connection broke: a page was altered, lost or repeated on its way")
}
