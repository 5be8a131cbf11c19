//! Takes the events of a connection's links, and gives their pages to the session.

use std::time::Instant;

use super::Framed;
use super::frames::ConnectionFrames;
use crate::connection::io::Arrivals;
use crate::connection::rail_link::{FRAGMENT_CONTEXT, PAGE_CONTEXT, WRITE_CONTEXT};
use crate::connection::sealing::Sealing;
use crate::link::{CloseCause, LinkEvent, Look, OpenLink};
use crate::memory::{Source, Span, SpanMut, VolatileSlice};
use crate::protocol::{HEADER, Header, RailId, Session, violation};
use crate::{Address, Error, ErrorKind};

/// What a page from one rail goes through. It is apart from the rail's link, as the page may lie in that link's memory.
struct Intake<'a> {
    rail: RailId,
    remote: &'a Address,
    cookie: u64,
    max_page: usize,
    sealing: Option<&'a mut Sealing>,
    session: &'a mut Session<Span>,
    frames: ConnectionFrames<'a>,
    now: Instant,
}

impl Framed {
    #[inline]
    pub fn poll_links(&mut self, look: Look, now: Instant) -> Arrivals {
        let mut arrivals = Arrivals::default();
        for index in (0..self.rails.links.len()).rev() {
            self.rails.links[index].link.poll(look);
            while self.take_event(index, &mut arrivals, now) {}
        }
        arrivals
    }

    /// Returns whether the link may have another event.
    #[inline]
    fn take_event(&mut self, index: usize, arrivals: &mut Arrivals, now: Instant) -> bool {
        let Self { rails, session, exposures, transfers, has_all_rails, is_picked_by_peer, .. } = self;
        let rail = &mut rails.links[index];
        let OpenLink { info, link } = &mut rail.link;
        let Some(event) = link.next_event() else { return false };
        arrivals.events += 1;
        let frames = ConnectionFrames { exposures, transfers, has_all_rails, is_picked_by_peer };
        let (cookie, max_page, sealing) = (rail.cookie, rail.max_page, rail.sealing.as_deref_mut());
        let mut intake =
            Intake { rail: rail.rail, remote: &info.remote, cookie, max_page, sealing, session, frames, now };
        match event {
            LinkEvent::InPlace { page, payload } => {
                (arrivals.bytes, arrivals.is_local) = (arrivals.bytes + page.len() + payload.len(), true);
                intake.take_in_place(page, payload);
            }
            LinkEvent::Received(page) => {
                (arrivals.bytes, arrivals.is_local) = (arrivals.bytes + page.len(), false);
                let emptied = intake.take_buffer(page);
                rail.handle_received(emptied);
            }
            LinkEvent::Completed(PAGE_CONTEXT) => {}
            LinkEvent::Completed(context @ (WRITE_CONTEXT | FRAGMENT_CONTEXT)) => rail.handle_completion(context),
            LinkEvent::Completed(chunk) => self.transfers.handle_completion(&mut self.session, rails, chunk, now),
            LinkEvent::Closed(cause) => {
                arrivals.closed_rails |= 1 << self.remove_link(index, &cause, now);
                return false;
            }
            LinkEvent::Writable | LinkEvent::Connected { .. } | LinkEvent::EndpointOpened(_) => {}
        }
        self.placement.release_arrived(self.session.inbox_mut());
        true
    }

    /// Returns the link's rail.
    #[cold]
    fn remove_link(&mut self, index: usize, cause: &CloseCause, now: Instant) -> RailId {
        let rail = self.rails.links.remove(index);
        tracing::debug!(remote = %rail.link.info.remote, ?cause, "a rail closed");
        match cause {
            CloseCause::MessageTooLarge if rail.sealing.is_some() => self.session.lose_rail(rail.rail, tampered(), now),
            CloseCause::MessageTooLarge => self.session.fail(violation("a page is too large")),
            CloseCause::Violation(error) => self.session.fail(error.clone()),
            other => self.session.lose_rail(rail.rail, other.error_once_open(), now),
        }
        rail.rail
    }
}

impl Intake<'_> {
    /// Returns the buffer, if its page has been copied out.
    fn take_buffer(&mut self, mut page: SpanMut) -> Option<SpanMut> {
        let len = self.open(&mut page)?;
        page.truncate(len);
        let header = self.check_header(page.as_volatile(), len)?;
        match if header.may_fill_a_delivery() { page.into_block(HEADER) } else { Err(page) } {
            Ok(block) => self.take_body(&header, Source::Kept(block)),
            Err(page) => {
                self.take_body(&header, Source::Borrowed(page[HEADER..].into()));
                return Some(page);
            }
        }
        None
    }

    /// For a page that lies in the peer's reach. Its `payload`, if that is not empty, lies apart from the rest.
    #[inline]
    fn take_in_place(&mut self, page: VolatileSlice<'_>, payload: VolatileSlice<'_>) {
        if self.sealing.is_none() {
            return self.take_borrowed(page, payload);
        }
        let mut copy = page.to_vec();
        if let Some(len) = self.open(&mut copy) {
            self.take_borrowed(copy[..len].into(), payload.take(0));
        }
    }

    #[inline]
    fn take_borrowed(&mut self, page: VolatileSlice<'_>, payload: VolatileSlice<'_>) {
        if let Some(header) = self.check_header(page, page.len() + payload.len()) {
            let fields = page.skip(HEADER);
            let body = if payload.is_empty() { Source::Borrowed(fields) } else { Source::Split { fields, payload } };
            self.take_body(&header, body);
        }
    }

    /// Returns the page's length without any tag. A page that does not open is not the peer's, so it costs only its rail.
    fn open(&mut self, page: &mut [u8]) -> Option<usize> {
        let Some(sealing) = &mut self.sealing else { return Some(page.len()) };
        if !self.session.is_rail_up(self.rail) {
            return None;
        }
        let len = sealing.open(page, self.now);
        if len.is_none() {
            tracing::warn!(remote = %self.remote, rail = self.rail, "a page failed its authentication");
            self.session.lose_rail(self.rail, tampered(), self.now);
        }
        len
    }

    #[inline]
    fn check_header(&mut self, page: VolatileSlice<'_>, len: usize) -> Option<Header> {
        let fault = match Header::read(page) {
            _ if len > self.max_page => "a page is too large",
            Some(header) if header.cookie == self.cookie => return Some(header),
            _ => "a page has no valid header",
        };
        self.session.fail(violation(fault));
        None
    }

    #[inline]
    fn take_body(&mut self, header: &Header, body: Source<'_>) {
        self.session.handle_page(self.rail, header, body, self.now, &mut self.frames);
    }
}

fn tampered() -> Error {
    Error::new(ErrorKind::Reset, "the connection broke: a page was altered, lost or repeated on its way")
}
