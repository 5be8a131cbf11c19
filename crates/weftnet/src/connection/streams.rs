//! Sending on streams, for calls and topics. Such a send never waits: what cannot leave at once waits in the session, and
//! a `streams` notice tells its sender when it is done.

use super::framed::Framed;
use super::rail_link::RailLink;
use super::send::write_record;
use super::state::Connection;
use crate::Result;
use crate::error::incapable;
use crate::memory::{Part, Span, VolatileSlice};
use crate::protocol::record::Record;
use crate::protocol::{Content, OutgoingMessage, StreamId, Ticket};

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

/// A connection's streams, other than stream 0.
pub struct Streams<'a>(pub &'a mut Connection);

impl Streams<'_> {
    fn framed_for(&mut self, len: usize, tag: u64) -> Result<&mut Framed> {
        self.0.check_send(len, tag)?;
        self.0.as_framed_mut().ok_or_else(|| incapable("a raw connection has no streams"))
    }

    /// Whether a small message for this stream may be sent on stream 0.
    pub(super) fn is_clear(&self, stream: StreamId) -> bool {
        let session = self.0.as_framed().map(|framed| &framed.session);
        session.is_some_and(|session| !session.has_waiting_records() && session.first_unsent(stream).is_none())
    }

    /// For the page's writer. Copies a message of less than `LARGE_MESSAGE` bytes.
    pub(super) fn queue_small(&mut self, message: StreamMessage, parts: &[VolatileSlice<'_>]) -> Result<()> {
        let record = Record { len: parts.iter().map(|part| part.len()).sum(), tag: message.tag };
        let framed = self.framed_for(record.len, record.tag)?;
        if record.size() > framed.session.max_payload() {
            let parts: Vec<_> = parts.iter().copied().map(Part::Copied).collect();
            return self.queue_large(message, record.len, self.0.io.poller.staging.stage(&parts)?);
        }
        let mut bytes = vec![0; record.size()];
        write_record((&mut bytes[..]).into(), record, parts);
        push_to_stream(framed, message, Content::Record(bytes));
        Ok(())
    }

    /// For the page's writer. `spans` are the first bytes of the message, and the rest follow through [`Self::supply`].
    pub fn queue_large(&mut self, message: StreamMessage, len: usize, spans: Vec<Span>) -> Result<()> {
        let framed = self.framed_for(len, message.tag)?;
        let is_offered = framed.rails.limits().places_in_block(len);
        let mut fragments = Box::new(OutgoingMessage::new(len, message.tag, is_offered));
        for span in spans {
            lend(framed, message.ticket, span).for_each(|piece| fragments.supply(piece));
        }
        push_to_stream(framed, message, Content::Fragments(fragments));
        Ok(())
    }

    /// Gives a starved message its next bytes.
    pub fn supply(&mut self, ticket: Ticket, spans: Vec<Span>) {
        let is_starved = |framed: &&mut Framed| framed.session.starved().any(|starved| starved == ticket);
        let Some(framed) = self.0.as_framed_mut().filter(is_starved) else { return };
        for span in spans {
            lend(framed, ticket, span).for_each(|piece| framed.session.supply_stream(ticket, piece));
        }
    }

    /// Withdraws what has not wholly left on a stream. Returns the oldest such message.
    pub fn cancel(&mut self, stream: StreamId) -> Option<Ticket> {
        self.0.as_framed_mut()?.session.cancel_stream(stream)
    }

    /// The oldest message of a stream that has not wholly left. It answers after the connection has closed, too.
    pub fn first_unsent(&self, stream: StreamId) -> Option<Ticket> {
        self.0.as_framed()?.session.first_unsent(stream)
    }

    /// Once the connection has closed, every message that has left is reported as done.
    pub fn take_news(&mut self) -> StreamNews {
        let is_closed = self.0.is_closed();
        let Some(Framed { session, stream_loans, .. }) = self.0.as_framed_mut() else { return StreamNews::default() };
        stream_loans.gather_news(session);
        StreamNews { done: stream_loans.take_done(is_closed), starved: session.starved().collect() }
    }

    /// Whether its peer can read pieces of a `Staging`'s files where they lie.
    pub fn can_lend_files(&self) -> bool {
        let can_lend = |rail: &RailLink| rail.link.info.capabilities.receives_in_place && rail.sealing.is_none();
        self.0.as_framed().is_some_and(|framed| framed.rails.links.iter().any(can_lend))
    }

    /// Whether sending from memory that is not staged would have to pin it first.
    pub fn pins_memory(&self) -> bool {
        self.0.as_framed().is_some_and(|framed| framed.rails.limits().pins_memory)
    }
}

/// Cuts a span of a message for the devices.
fn lend(framed: &mut Framed, ticket: Ticket, span: Span) -> impl Iterator<Item = Span> + use<> {
    framed.rails.cut_for_devices(framed.stream_loans.borrow_for(ticket, span))
}

fn push_to_stream(framed: &mut Framed, StreamMessage { stream, ticket, .. }: StreamMessage, content: Content<Span>) {
    framed.queue_packed();
    framed.session.push_to_stream(stream, ticket, content);
    framed.publish_limit();
}
