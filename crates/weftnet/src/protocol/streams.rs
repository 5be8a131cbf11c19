//! The sending side of the streams other than stream 0: what waits on each, and which one gets the next page.
//!
//! A small message whose stream has nothing waiting needs none of this. It goes on stream 0, and so arrives before
//! whatever its stream sends later. Any other message waits here, and a stream sends one message at a time.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::fragments::{OutgoingFrame, OutgoingMessage, Payload};
use super::outbound::{MAX_OPEN_MESSAGES, Outbound};
use super::record::{Record, RecordTotals, fragmented_charge};
use super::stream_credit::StreamLimits;
use super::wire::{Frame, Keys, ON_STREAM, StreamId};
use super::{require, violation};
use crate::Result;
use crate::table::pop_front_if;

/// The sender's own name for a message that waits.
pub type Ticket = u64;

#[derive(Debug)]
pub enum Content<P> {
    /// One whole record, which fits a page.
    Record(Vec<u8>),
    Fragments(Box<OutgoingMessage<P>>),
}

/// What the next message of a stream waits for. Each line is served in its order, and holds up neither of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Line {
    /// The window.
    Records,
    /// The credit for medium messages.
    Medium,
    /// The credit for bulk.
    Bulk,
}

impl Line {
    fn of(charge: u64, limits: StreamLimits) -> Self {
        if charge > limits.window { Self::Bulk } else { Self::Medium }
    }
}

#[derive(Debug)]
struct Stream<P> {
    waiting: VecDeque<(Ticket, Content<P>)>,
    /// The charges of the fragmented messages that it has begun, less the credit that has come back.
    unread: u64,
    /// Its earlier records have left once stream 0 has dequeued this many entries.
    records_end: u64,
    is_sending: bool,
    place: Option<(Line, u64)>,
}

/// A message that has begun.
#[derive(Debug)]
struct Open<P> {
    line: Line,
    stream: StreamId,
    ticket: Ticket,
    message: Box<OutgoingMessage<P>>,
}

#[derive(Debug)]
pub struct Streams<P> {
    limits: StreamLimits,
    /// Only those that have something waiting, unfinished or unread.
    streams: FxHashMap<StreamId, Stream<P>>,
    /// By [`Line`], and in each by the order of joining.
    lines: [BTreeMap<u64, StreamId>; 3],
    joins: u64,
    /// Oldest first.
    open: Vec<Open<P>>,
    next_number: u32,
    is_turn_of_oldest: bool,
    /// By [`Line`].
    unread: [u64; 3],
    waiting_records: usize,
    is_stopped: bool,
    /// The messages that have left or been cancelled since this was last emptied.
    pub finished: Vec<Ticket>,
    /// Set when an open message runs out of bytes.
    pub has_starved: bool,
}

impl<P: Payload> Streams<P> {
    pub fn new(limits: StreamLimits) -> Self {
        Self {
            limits,
            streams: FxHashMap::default(),
            lines: Default::default(),
            joins: 0,
            open: Vec::new(),
            next_number: 0,
            is_turn_of_oldest: false,
            unread: [0; 3],
            waiting_records: 0,
            is_stopped: false,
            finished: Vec::new(),
            has_starved: false,
        }
    }

    /// Whether no stream has anything that it could send, even with all the room in the world.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.lines.iter().all(BTreeMap::is_empty)
    }

    /// While this holds, the window is kept for those records.
    #[inline]
    pub fn has_waiting_records(&self) -> bool {
        self.waiting_records > 0
    }

    /// The oldest message of a stream that has not wholly left.
    pub fn first_unsent(&self, id: StreamId) -> Option<Ticket> {
        let open = self.open.iter().find(|open| open.stream == id).map(|open| open.ticket);
        open.or_else(|| Some(self.streams.get(&id)?.waiting.front()?.0))
    }

    /// Every record that has been sent for the stream must be in `outbound` by now.
    pub fn push(&mut self, id: StreamId, ticket: Ticket, content: Content<P>, outbound: &Outbound<P>) {
        let new = || Stream { waiting: VecDeque::new(), unread: 0, records_end: 0, is_sending: false, place: None };
        let stream = self.streams.entry(id).or_insert_with(new);
        self.waiting_records += usize::from(matches!(content, Content::Record(_)));
        stream.waiting.push_back((ticket, content));
        if stream.waiting.len() == 1 {
            stream.records_end = outbound.enqueued();
            self.line_up(id);
        }
    }

    /// Puts a stream at the end of the line that its next message belongs in, or forgets it if it has nothing left.
    fn line_up(&mut self, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if let Some((line, turn)) = stream.place.take() {
            self.lines[line as usize].remove(&turn);
        }
        let line = match stream.waiting.front() {
            _ if stream.is_sending || self.is_stopped => return,
            None if stream.unread == 0 => return drop(self.streams.remove(&id)),
            None => return,
            Some((_, Content::Record(_))) => Line::Records,
            Some(_) if stream.unread >= self.limits.share => return,
            Some((_, Content::Fragments(message))) => Line::of(fragmented_charge(message.len), self.limits),
        };
        self.joins += 1;
        stream.place = Some((line, self.joins));
        self.lines[line as usize].insert(self.joins, id);
    }

    fn first_in(&mut self, line: Line) -> Option<(StreamId, &mut Stream<P>)> {
        let id = *self.lines[line as usize].first_key_value()?.1;
        Some((id, self.streams.get_mut(&id)?))
    }

    /// The charge of the record that is next to go.
    pub fn next_record_size(&mut self) -> Option<usize> {
        let (_, Content::Record(record)) = self.first_in(Line::Records)?.1.waiting.front()? else { return None };
        Some(record.len())
    }

    /// Takes waiting records, up to `most` bytes of them. The caller must push them to `outbound` next.
    pub fn take_records(&mut self, most: usize, outbound: &Outbound<P>) -> (Vec<u8>, RecordTotals) {
        let mut records = Vec::new();
        while let Some((id, stream)) = self.first_in(Line::Records) {
            let mut taken = Vec::new();
            let fits = |content: &Content<P>, len| matches!(content, Content::Record(next) if len + next.len() <= most);
            while let Some((ticket, Content::Record(record))) =
                pop_front_if(&mut stream.waiting, |(_, content)| fits(content, records.len()))
            {
                records.extend(record);
                taken.push(ticket);
            }
            if taken.is_empty() {
                break;
            }
            stream.records_end = outbound.enqueued() + 1;
            self.waiting_records -= taken.len();
            self.finished.extend(taken);
            self.line_up(id);
        }
        let totals = RecordTotals::of(records.len(), |offset| Record::at(&records, offset));
        (records, totals.unwrap_or_default())
    }

    /// The open messages that wait for [`Self::supply`].
    pub fn starved(&self) -> impl Iterator<Item = Ticket> {
        self.open.iter().filter(|open| open.message.is_starved()).map(|open| open.ticket)
    }

    pub fn supply(&mut self, ticket: Ticket, part: P) {
        if let Some(open) = self.open.iter_mut().find(|open| open.ticket == ticket) {
            open.message.supply(part);
        }
    }

    /// Withdraws what has not wholly left on a stream. Returns the ABANDON of its open message, if it has one.
    pub fn cancel(&mut self, id: StreamId) -> Option<Frame> {
        let stream = self.streams.get_mut(&id)?;
        let open = self.open.iter().position(|open| open.stream == id).map(|index| self.open.remove(index));
        self.finished.extend(open.as_ref().map(|open| open.ticket));
        for (ticket, content) in stream.waiting.drain(..) {
            self.waiting_records -= usize::from(matches!(content, Content::Record(_)));
            self.finished.push(ticket);
        }
        stream.is_sending = false;
        self.line_up(id);
        open.map(|open| Frame::Abandon { number: open.message.number })
    }

    /// Sends nothing more, and lets go of every payload. [`Self::first_unsent`] still tells what never left. Returns an
    /// ABANDON for each open message, or `None` if no message was left.
    pub fn stop(&mut self) -> Option<Vec<Frame>> {
        let mut abandons = Vec::new();
        for Open { stream, ticket, message, .. } in self.open.drain(..) {
            abandons.push(Frame::Abandon { number: message.number });
            self.streams.entry(stream).and_modify(|it| it.waiting.push_front((ticket, Content::Fragments(message))));
        }
        let mut has_unsent = false;
        for (_, content) in self.streams.values_mut().flat_map(|stream| &mut stream.waiting) {
            has_unsent = true;
            match content {
                Content::Record(record) => *record = Vec::new(),
                Content::Fragments(message) => message.drop_payload(),
            }
        }
        (self.lines, self.is_stopped) = (Default::default(), true);
        has_unsent.then_some(abandons)
    }

    /// A grant for a message that is not open has crossed its ABANDON.
    pub fn handle_grant(&mut self, number: u32, keys: Option<Box<Keys>>) -> Result<()> {
        let open = self.open.iter_mut().find(|open| open.message.number == number);
        require(open.is_none_or(|open| open.message.handle_grant(keys)), "it answered an offer that was not made")
    }

    pub fn handle_credit(&mut self, id: StreamId, charge: u64) -> Result<()> {
        let stream = self.streams.get_mut(&id).filter(|stream| charge <= stream.unread);
        let stream = stream.ok_or_else(|| violation("it gave a stream more credit than was taken"))?;
        stream.unread -= charge;
        let unread = &mut self.unread[Line::of(charge, self.limits) as usize];
        require(charge <= *unread, "it gave credit for a message that was never sent")?;
        *unread -= charge;
        if stream.place.is_none() {
            self.line_up(id);
        }
        Ok(())
    }

    /// The next page of a fragmented message. After its last page, a message counts in `outbound` as sent.
    ///
    /// Pages go by turns to the oldest message, so that a long one is never starved, and to the message that is nearest to its
    /// end, so that short ones overtake. Equal shares would make all of them late.
    #[inline(never)]
    pub fn next_frame(&mut self, outbound: &mut Outbound<P>) -> Option<OutgoingFrame<P>> {
        self.is_turn_of_oldest = !self.is_turn_of_oldest;
        let oldest = self.ready().next().filter(|_| self.is_turn_of_oldest).map(|(index, _)| index);
        let begun = [Line::Bulk, Line::Medium]
            .into_iter()
            .filter(|_| oldest.is_none())
            .find_map(|line| self.begin(line, outbound));
        let (index, frame) = begun.or_else(|| {
            let index = oldest.or_else(|| Some(self.ready().min_by_key(|(_, unsent)| *unsent)?.0))?;
            Some((index, self.open[index].message.cut(outbound.limits)))
        })?;
        self.has_starved |= self.open[index].message.is_starved();
        if self.open[index].message.unsent() == 0 {
            let Open { stream, ticket, message, .. } = self.open.remove(index);
            outbound.messages += 1;
            outbound.bytes += message.len as u64;
            self.finished.push(ticket);
            self.streams.entry(stream).and_modify(|stream| stream.is_sending = false);
            self.line_up(stream);
        }
        Some(frame)
    }

    /// Opens the next message of a line, if the peer has room for it. Returns its index among the open ones.
    fn begin(&mut self, line: Line, outbound: &Outbound<P>) -> Option<(usize, OutgoingFrame<P>)> {
        let limit = if line == Line::Bulk { self.limits.for_bulk } else { self.limits.for_medium };
        let of_line = self.open.iter().filter(|open| open.line == line).map(|open| &open.message);
        let (room, may_open) = (limit - self.unread[line as usize], of_line.clone().count() < MAX_OPEN_MESSAGES / 2);
        // A message that would not overtake is not opened early, so that the peer holds no memory for it.
        let shortest_open = of_line.filter(|it| !it.awaits_grant()).map(|it| it.unsent()).min().unwrap_or(usize::MAX);
        let (id, stream) = self.first_in(line).filter(|(_, it)| may_open && it.records_end <= outbound.dequeued)?;
        let may_begin = |message: &OutgoingMessage<P>| {
            (message.is_to_be_offered() || message.len < shortest_open) && fragmented_charge(message.len) <= room
        };
        let next =
            pop_front_if(&mut stream.waiting, |(_, next)| matches!(next, Content::Fragments(it) if may_begin(it)));
        let (ticket, Content::Fragments(mut message)) = next? else { return None };
        stream.is_sending = true;
        stream.unread += fragmented_charge(message.len);
        self.unread[line as usize] += fragmented_charge(message.len);
        self.line_up(id);
        message.number = ON_STREAM | self.next_number;
        self.next_number = (self.next_number + 1) % ON_STREAM;
        let frame = message.open(id, outbound.limits);
        self.open.push(Open { line, stream: id, ticket, message });
        Some((self.open.len() - 1, frame))
    }

    /// The index and the unsent bytes of each open message that has bytes at hand.
    fn ready(&self) -> impl Iterator<Item = (usize, usize)> {
        let ready = self.open.iter().enumerate().filter(|(_, open)| open.message.is_ready());
        ready.map(|(index, open)| (index, open.message.unsent()))
    }
}
