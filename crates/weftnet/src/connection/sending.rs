//! The engine's calls that send.

use std::time::Instant;

use super::channel::{Channel, Kind, Need};
use super::messages::Messages;
use super::outbox::SendBuffers;
use super::{Caller, Engine, closed, incapable};
use crate::memory::{Span, SpanMut, VolatileSlice};
use crate::protocol::MAX_TAG;
use crate::protocol::record::{Record, transfer_charge};
use crate::table::Id;
use crate::{Error, ErrorKind, Result};

/// A `send` copies this much beyond its pool, so that the message leaves even if its thread then blocks.
const SPILL_BYTES: usize = 16 << 20;

/// What to do with the bytes of a message that the send pool has no room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spill {
    /// Stage them if they are few; else leave them to [`Engine::send_more`].
    Some,
    /// Stage them all.
    All,
    /// Stage them all, and begin even with no buffer free: the buffers are lent out to sends that wait behind this.
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// Nothing was taken. A `WRITABLE` notice will follow.
    NoRoom,
    /// This many bytes were taken. If that is not all, a `WRITABLE` notice will follow, and nothing else may be sent
    /// before the rest.
    Bytes(usize),
}

/// A part of a zero-copy message.
pub enum Part<'a> {
    Copied(VolatileSlice<'a>),
    /// It must start a family of its own, which is watched to tell when the send is over.
    Lent(Span),
}

impl Part<'_> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Lent(span) => span.len(),
        }
    }
}

impl Channel {
    /// Says why this message can never be sent, if so.
    fn check_send(&self, len: usize, tag: u64) -> Result<&SendBuffers> {
        let refuse = |error: Error| Err(error.at(&self.description.remote));
        let (is_ended, by_peer) = match &self.kind {
            Kind::Messages(messages) => (messages.end_wanted, messages.session.is_peer_stopped()),
            Kind::Raw(raw) => (raw.end_wanted, false),
        };
        match &self.buffers {
            _ if self.failure().is_some() => Err(self.closed_error()),
            _ if !self.description.sends => refuse(incapable("this end is receive-only, or the peer is send-only")),
            _ if is_ended && by_peer => refuse(refused_by_peer()),
            _ if is_ended || self.ending().is_some() => refuse(closed("the connection is closed for sending")),
            _ if tag > MAX_TAG => {
                Err(Error::new(ErrorKind::OutOfRange, format!("tag must be at most {MAX_TAG}, not {tag}")))
            }
            _ if tag != 0 && self.description.is_raw => refuse(incapable("a raw connection has no tags")),
            _ if len > self.description.max_message => {
                let limit =
                    if self.description.is_raw { "one send buffer holds" } else { "the peer's maxMessageSize is" };
                let cause = format!("a message of {len} bytes is too large: {limit} {}", self.description.max_message);
                refuse(Error::new(ErrorKind::MessageSize, cause))
            }
            Some(buffers) => Ok(buffers),
            None => Err(self.closed_error()),
        }
    }

    /// Whether the window admits a message. Everything packed is collected first.
    fn admit(&mut self, charge: u64) -> Result<bool> {
        let Kind::Messages(messages) = &mut self.kind else { return Ok(true) };
        messages.collect();
        if messages.session.outbound.admits(charge) {
            return Ok(true);
        }
        if messages.session.is_peer_stopped() {
            // No smaller message may follow, or the peer would have a gap.
            (messages.end_wanted, messages.has_refused) = (true, true);
            messages.outbox.shut();
            return Err(refused_by_peer().at(&self.description.remote));
        }
        messages.session.set_blocked(charge);
        Ok(false)
    }
}

pub(super) fn refused_by_peer() -> Error {
    closed("the peer has closed the connection, and takes no more messages")
}

impl Engine {
    fn messages(&mut self, id: Id) -> Result<&mut Messages> {
        self.channel(id)?.messages().ok_or_else(|| incapable("a raw connection cannot do this"))
    }

    /// Copies one message, gathered from its parts.
    pub fn send(&mut self, id: Id, parts: &[VolatileSlice<'_>], tag: u64, spill: Spill) -> Result<Sent> {
        self.io.now = Instant::now();
        let record = Record { len: parts.iter().map(|part| part.len()).sum(), tag };
        let channel = self.channel(id)?;
        let buffer_size = channel.check_send(record.len, tag)?.pool.size().size;
        let Kind::Messages(messages) = &mut channel.kind else {
            let parts = parts.iter().map(|part| Part::Copied(*part)).collect();
            return Ok(if self.send_raw(id, parts, spill)? { Sent::Bytes(record.len) } else { Sent::NoRoom });
        };
        let is_offered = messages.session.should_offer(record.len, false);
        let is_record = !is_offered && record.size() <= buffer_size.min(messages.session.outbound.page());
        if is_record && messages.outbox.write(record, parts) {
            return Ok(self.packed(id, record));
        }

        let charge = if is_record { record.size() as u64 } else { transfer_charge(record.len) };
        if !self.admit(id, charge)? {
            return Ok(self.stall(id, Need { charge, buffer: false }));
        }
        let has_page = self.open_page(id, record.size().min(buffer_size))?;
        // That may have polled, and found the peer's goodbye.
        self.channel(id)?.check_send(record.len, tag)?;
        if has_page && is_record {
            let outbox = &mut self.messages(id)?.outbox;
            // A record that the window lets in only because nothing else waits must travel alone.
            outbox.allow(record.size());
            outbox.write(record, parts);
            let messages = self.messages(id)?;
            if messages.session.outbound.room() < charge {
                messages.collect();
            }
            messages.publish_limit();
            return Ok(self.packed(id, record));
        }
        let charge = transfer_charge(record.len);
        if !has_page {
            let is_shut_out = self.channel(id)?.buffers.as_ref().is_some_and(SendBuffers::is_shut_out);
            if spill != Spill::Always && !is_shut_out {
                return Ok(self.stall(id, Need { charge: 0, buffer: true }));
            }
            if !self.admit(id, charge)? {
                return Ok(self.stall(id, Need { charge, buffer: false }));
            }
        }
        let session = &mut self.messages(id)?.session;
        session.outbound.begin(record.len, tag, session.should_offer(record.len, false));
        self.send_more(id, parts, 0, spill).map(Sent::Bytes)
    }

    /// Goes on with a message of which `taken` bytes have been taken. Returns how many have been now.
    pub fn send_more(&mut self, id: Id, parts: &[VolatileSlice<'_>], mut taken: usize, spill: Spill) -> Result<usize> {
        let mut skipped = taken;
        for part in parts {
            let mut rest = part.skip(skipped);
            skipped -= part.len() - rest.len();
            while !rest.is_empty() {
                let lacking = self.messages(id)?.session.outbound.lacking();
                let Some(len) = self.supply_copy(id, rest, spill != Spill::Some || lacking <= SPILL_BYTES)? else {
                    self.channel(id)?.need = Some(Need { charge: 0, buffer: true });
                    self.serve(id);
                    return Ok(taken);
                };
                (rest, taken) = (rest.skip(len), taken + len);
            }
        }
        self.serve(id);
        Ok(taken)
    }

    /// Copies the next bytes of the message that has begun, and returns how many. Each page leaves while the next fills.
    fn supply_copy(&mut self, id: Id, bytes: VolatileSlice<'_>, may_spill: bool) -> Result<Option<usize>> {
        let has_page = self.open_page(id, 1)?;
        let staging = self.io.staging.clone();
        let reserve = if has_page { None } else { self.take_reserve(id)? }.map(|reserve| reserve.into_copy_of(bytes));
        let messages = self.messages(id)?;
        let copied = match messages.outbox.copy_in(bytes).filter(|_| has_page).or(reserve) {
            Some(copied) => copied,
            None if may_spill => {
                // Half a message cannot be taken back.
                let staged = staging.take(bytes.len()).inspect_err(|error| messages.session.fail(error.clone()));
                let Ok(staged) = staged else { return Err(self.served_error(id)) };
                staged.into_copy_of(bytes)
            }
            None => return Ok(None),
        };
        let len = copied.len();
        messages.session.outbound.supply(copied);
        if !messages.outbox.is_open()
            && let Some(Channel { kind: Kind::Messages(messages), .. }) = self.channels.get_mut(id)
        {
            messages.pump(&mut self.io);
        }
        Ok(Some(len))
    }

    fn served_error(&mut self, id: Id) -> Error {
        self.serve(id);
        self.channel(id).map_or_else(|error| error, |channel| channel.closed_error())
    }

    /// Asks the window, and if it says no, looks for news from the peer and asks again.
    fn admit(&mut self, id: Id, charge: u64) -> Result<bool> {
        let messages = self.messages(id)?;
        messages.collect();
        if !messages.session.outbound.admits(charge) {
            self.serve(id);
            self.poll(Caller::Sender, false);
            self.channel(id)?.check_send(0, 0)?;
        }
        let admitted = self.channel(id)?.admit(charge);
        admitted.inspect_err(|_| self.serve(id))
    }

    fn packed(&mut self, id: Id, record: Record) -> Sent {
        if self.messages(id).is_ok_and(|messages| !messages.outbox.is_armed()) {
            self.kick(id);
        }
        Sent::Bytes(record.len)
    }

    pub(super) fn stall(&mut self, id: Id, need: Need) -> Sent {
        if let Some(channel) = self.channels.get_mut(id) {
            channel.stalls += u64::from(channel.need.replace(need).is_none());
        }
        self.serve(id);
        Sent::NoRoom
    }

    /// Makes sure that the open page has this much space, with everything before it collected.
    fn open_page(&mut self, id: Id, space: usize) -> Result<bool> {
        let messages = self.messages(id)?;
        messages.collect();
        if messages.outbox.space() < space {
            let was_open = messages.outbox.is_open() || messages.session.outbound.lacking() > 0;
            messages.close_page();
            let Some(page) = self.take_buffer(id, was_open)? else { return Ok(false) };
            self.messages(id)?.outbox.set_page(Some(page));
        }
        self.list_lane(id);
        Ok(true)
    }

    /// In a burst it polls first, which sends the last page and mostly gets it back while it is still in the cache.
    fn take_buffer(&mut self, id: Id, in_burst: bool) -> Result<Option<SpanMut>> {
        let take = |engine: &mut Self| {
            let channel = engine.channel(id)?;
            if channel.ending().is_some() {
                return Err(channel.closed_error());
            }
            Ok(channel.buffers.as_ref().and_then(SendBuffers::take))
        };
        if !in_burst && let Some(buffer) = take(self)? {
            return Ok(Some(buffer));
        }
        self.serve(id);
        self.poll(Caller::Sender, false);
        if self.channel(id)?.buffers.as_ref().is_some_and(|buffers| buffers.is_shared && buffers.pool.available() == 0)
        {
            self.poll(Caller::Owner, false);
        }
        take(self)
    }

    fn take_reserve(&mut self, id: Id) -> Result<Option<SpanMut>> {
        Ok(self.channel(id)?.buffers.as_mut().and_then(SendBuffers::take_reserve))
    }

    /// A buffer that is not to be the open page.
    pub(super) fn take_any_buffer(&mut self, id: Id) -> Result<Option<SpanMut>> {
        self.take_buffer(id, false)?.map_or_else(|| self.take_reserve(id), |buffer| Ok(Some(buffer)))
    }

    /// Sends a message without copying its lent parts. Returns what `loans_returned` will be when it is done with
    /// them, or `None` if there is no room: then a `WRITABLE` notice will follow.
    pub fn send_lent(&mut self, id: Id, parts: Vec<Part<'_>>, tag: u64) -> Result<Option<u64>> {
        self.io.now = Instant::now();
        let len = parts.iter().map(Part::len).sum();
        let watches = parts
            .iter()
            .filter_map(|part| if let Part::Lent(span) = part { Some(span.downgrade()) } else { None })
            .collect();
        let channel = self.channel(id)?;
        channel.check_send(len, tag)?;
        if channel.description.is_raw {
            if !self.send_raw(id, parts, Spill::Always)? {
                return Ok(None);
            }
        } else if self.admit(id, transfer_charge(len))? {
            let session = &mut self.messages(id)?.session;
            session.outbound.begin(len, tag, session.should_offer(len, true));
            for part in parts {
                match part {
                    Part::Lent(span) => self.messages(id)?.supply_lent(span),
                    Part::Copied(mut bytes) => {
                        while !bytes.is_empty() {
                            bytes = bytes.skip(self.supply_copy(id, bytes, true)?.unwrap_or(0));
                        }
                    }
                }
            }
        } else {
            self.stall(id, Need { charge: transfer_charge(len), buffer: false });
            return Ok(None);
        }
        let loan = self.channel(id)?.loans.push(watches);
        self.serve(id);
        Ok(Some(loan))
    }

    /// Lends a send buffer to fill, for [`Self::send_lent`]. With none free, a `WRITABLE` notice will follow.
    pub fn acquire(&mut self, id: Id) -> Result<Option<SpanMut>> {
        let channel = self.channel(id)?;
        channel.check_send(0, 0)?;
        if let Some(messages) = channel.messages() {
            messages.close_page();
        }
        let mut buffer = self.take_any_buffer(id)?;
        let channel = self.channel(id)?;
        if let Some(buffer) = buffer.as_mut() {
            buffer.truncate(channel.description.buffer_size)
        }
        channel.wants_buffer = buffer.is_none();
        self.serve(id);
        Ok(buffer)
    }

    /// The buffers that it could take now, and with `fewest`, the fewest that its pool has had since last asked.
    pub fn available_buffers(&mut self, id: Id, fewest: bool) -> usize {
        // A page that is only kept ready is as good as free.
        self.update(id, |channel| {
            let is_ready = !channel.books.has_lane_listed;
            channel.messages().filter(|_| is_ready).map(Messages::close_page)
        });
        let buffers = self.channels.get(id).and_then(|channel| channel.buffers.as_ref());
        buffers.map_or(0, |buffers| if fewest { buffers.pool.take_fewest_available() } else { buffers.available() })
    }

    /// For when memory that was lent to it has been let go of elsewhere.
    pub fn look_again(&mut self, id: Id) {
        self.update(id, |_| ());
    }

    /// No send waits for room any more.
    pub fn withdraw(&mut self, id: Id) {
        self.update(id, |channel| {
            channel.need = None;
            if let Some(messages) = channel.messages() {
                messages.session.set_blocked(0)
            }
        });
    }
}
