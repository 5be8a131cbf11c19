//! Sending on streams, for calls and topics. Such a send never waits: what cannot leave at once waits in the session, and
//! a `streams` notice tells its sender when it is done.

use rustc_hash::FxHashMap;

use super::page_writer::write_record;
use crate::Result;
use crate::connection::framed::Framed;
use crate::connection::{Connection, Io, RailLink};
use crate::error::incapable;
use crate::memory::{Part, Span, VolatileSlice, WeakSpan};
use crate::protocol::record::Record;
use crate::protocol::{Content, LARGE_MESSAGE, OutgoingMessage, StreamId, Ticket};

#[derive(Clone, Copy)]
pub struct StreamMessage {
    /// Not 0.
    pub stream: StreamId,
    pub tag: u64,
    pub ticket: Ticket,
}

/// What has happened to a connection's waiting messages.
#[derive(Default)]
pub struct StreamNews {
    /// These have left or been cancelled, and any memory that was lent for them is no longer used.
    pub done: Vec<Ticket>,
    /// These wait for more of their bytes.
    pub starved: Vec<Ticket>,
}

/// Holds back the news of a message until its lent memory has been let go.
#[derive(Default)]
pub struct StreamLoans {
    waiting: FxHashMap<Ticket, Vec<WeakSpan>>,
    /// The messages that are over in the session, and whose pages a link or a rail may still hold.
    leaving: Vec<(Ticket, Vec<WeakSpan>)>,
    done: Vec<Ticket>,
}

impl Framed {
    /// Gives the session a page of the records that wait on streams.
    #[cold]
    pub(in crate::connection) fn queue_waiting_records(&mut self, io: &Io) {
        let Some((records, totals)) = self.session.take_waiting_records(LARGE_MESSAGE) else { return };
        match io.staging.take(records.len()) {
            Ok(page) => self.session.push_records(page.into_copy_of(records[..].into()), totals),
            Err(error) => self.session.fail(error),
        }
    }

    /// Returns whether there is more news than at the last call.
    #[inline]
    pub(in crate::connection) fn gather_stream_news(&mut self) -> bool {
        let has_done = self.session.has_finished_tickets() || !self.stream_loans.leaving.is_empty();
        self.session.take_starvation() | (has_done && self.gather_done())
    }

    /// Returns whether more messages are done than before.
    #[inline(never)]
    fn gather_done(&mut self) -> bool {
        let StreamLoans { waiting, leaving, done } = &mut self.stream_loans;
        let before = done.len();
        for ticket in self.session.take_finished_tickets() {
            match waiting.remove(&ticket) {
                Some(loans) => leaving.push((ticket, loans)),
                None => done.push(ticket),
            }
        }
        let released = leaving.extract_if(.., |(_, loans)| loans.iter().all(WeakSpan::is_released));
        done.extend(released.map(|(ticket, _)| ticket));
        done.len() > before
    }

    /// Cuts a span of a message for the devices. Unless the span is staged, the message is not done while any piece is in use.
    fn borrow_for(&mut self, ticket: Ticket, mut span: Span) -> impl Iterator<Item = Span> + use<> {
        if !span.is_library_owned() {
            span = span.lend();
            self.stream_loans.waiting.entry(ticket).or_default().push(span.downgrade());
        }
        self.rails.cut_for_devices(span)
    }

    fn push_to_stream(&mut self, StreamMessage { stream, ticket, .. }: StreamMessage, content: Content<Span>) {
        self.queue_packed();
        self.session.push_to_stream(stream, ticket, content);
        self.publish_limit();
    }
}

impl Connection {
    fn framed_for(&mut self, len: usize, tag: u64) -> Result<&mut Framed> {
        self.check_send(len, tag)?;
        self.as_framed_mut().ok_or_else(|| incapable("a raw connection has no streams"))
    }

    /// Whether a small message for this stream may be sent on stream 0.
    pub fn is_stream_clear(&self, stream: StreamId) -> bool {
        let streams = self.as_framed().map(|framed| &framed.session);
        streams.is_some_and(|session| !session.has_waiting_records() && session.first_unsent(stream).is_none())
    }

    /// For the page's writer. Copies a message of less than [`LARGE_MESSAGE`] bytes.
    pub fn queue_small(&mut self, io: &Io, message: StreamMessage, parts: &[VolatileSlice<'_>]) -> Result<()> {
        let record = Record { len: parts.iter().map(|part| part.len()).sum(), tag: message.tag };
        let framed = self.framed_for(record.len, record.tag)?;
        if record.size() > framed.session.max_payload() {
            let parts: Vec<_> = parts.iter().copied().map(Part::Copied).collect();
            return self.queue_large(message, record.len, io.staging.stage(&parts)?);
        }
        let mut bytes = vec![0; record.size()];
        write_record((&mut bytes[..]).into(), record, parts);
        framed.push_to_stream(message, Content::Record(bytes));
        Ok(())
    }

    /// For the page's writer. `spans` are the first bytes of the message, and the rest follow through [`Self::supply`].
    pub fn queue_large(&mut self, message: StreamMessage, len: usize, spans: Vec<Span>) -> Result<()> {
        let framed = self.framed_for(len, message.tag)?;
        let is_offered = framed.rails.limits().places_in_block(len);
        let mut fragments = Box::new(OutgoingMessage::new(len, message.tag, is_offered));
        for span in spans {
            framed.borrow_for(message.ticket, span).for_each(|piece| fragments.supply(piece));
        }
        framed.push_to_stream(message, Content::Fragments(fragments));
        Ok(())
    }

    /// Gives a starved message its next bytes.
    pub fn supply(&mut self, ticket: Ticket, spans: Vec<Span>) {
        let is_starved = |framed: &&mut Framed| framed.session.starved().any(|starved| starved == ticket);
        let Some(framed) = self.as_framed_mut().filter(is_starved) else { return };
        for span in spans {
            framed.borrow_for(ticket, span).for_each(|piece| framed.session.supply_stream(ticket, piece));
        }
    }

    /// Withdraws what has not wholly left on a stream. Returns the oldest such message.
    pub fn cancel_stream(&mut self, stream: StreamId) -> Option<Ticket> {
        self.as_framed_mut()?.session.cancel_stream(stream)
    }

    /// The oldest message of a stream that has not wholly left. It answers after the connection has closed, too.
    pub fn first_unsent(&self, stream: StreamId) -> Option<Ticket> {
        self.as_framed()?.session.first_unsent(stream)
    }

    /// Once the connection has closed, every message that has left is reported as done.
    pub fn take_stream_news(&mut self) -> StreamNews {
        let is_closed = self.is_closed;
        let Some(framed) = self.as_framed_mut() else { return StreamNews::default() };
        framed.gather_stream_news();
        let StreamLoans { leaving, done, .. } = &mut framed.stream_loans;
        done.extend(leaving.extract_if(.., |_| is_closed).map(|(ticket, _)| ticket));
        StreamNews { done: std::mem::take(done), starved: framed.session.starved().collect() }
    }

    /// Whether its peer can read pieces of a `Staging`'s files where they lie.
    pub fn can_lend_files(&self) -> bool {
        let can_lend = |rail: &RailLink| rail.link.capabilities.receives_in_place && rail.sealing.is_none();
        self.as_framed().is_some_and(|framed| framed.rails.links.iter().any(can_lend))
    }

    /// Whether sending from memory that is not staged would have to pin it first.
    pub fn pins_memory(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.rails.limits().pins_memory)
    }
}
