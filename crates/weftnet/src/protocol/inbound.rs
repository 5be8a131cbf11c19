//! Turns the peer's frames into whole messages, in order, and holds the peer to the window.

use std::collections::VecDeque;

use super::outbound::MAX_OPEN_MESSAGES;
use super::record::{Record, RecordTotals, admits, fragmented_charge};
use super::stream_credit::StreamCredit;
use super::wire::ON_STREAM;
use super::{Delivery, Frame, Hello, Inbox, Keys, Pattern, StreamId, require, violation};
use crate::memory::{Block, OpenBlock, Slab, Source, Target, VolatileSlice};
use crate::{Error, Result};

/// A reader that keeps one message keeps its whole delivery alive. So for calls and topics, a delivery of more than
/// `MOST_PINNED` bytes has no message that is shorter than `SMALL_MESSAGE`. That takes a copy, which would slow a plain
/// connection's stream of small messages by up to a sixth.
const MOST_PINNED: usize = 64 << 10;
const SMALL_MESSAGE: usize = 4 << 10;

/// A large message whose sender waits to be told where to put it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub stream: StreamId,
    /// On stream 0, how many messages came before it. On any other, its number.
    pub index: u64,
    pub len: usize,
}

/// The answer to an offer.
pub enum Place {
    /// It is to come in pages, and wait in the inbox.
    Library,
    /// The sender is to write it where these keys lead.
    Written(Box<Keys>),
    /// It is to come in pages, which are copied here. This must have the message's length.
    Copied(Target),
    /// The sender is to write it where these keys lead, which is into this block. Then it waits in the inbox.
    Block(Box<Keys>, OpenBlock),
}

#[derive(Debug)]
enum Destination {
    Undecided,
    Library(Block),
    /// The peer writes it into the reader's target.
    Written,
    /// Its pages are copied into the reader's target.
    Copied(Target),
    Block(OpenBlock),
}

/// A fragmented message that is not whole yet.
#[derive(Debug)]
struct IncomingMessage {
    number: u32,
    stream: StreamId,
    index: u64,
    tag: u64,
    len: usize,
    filled: usize,
    destination: Destination,
    /// Whole messages between this one and the next that is unfinished.
    later_messages: Inbox,
}

impl IncomingMessage {
    fn is_undecided(&self) -> bool {
        matches!(self.destination, Destination::Undecided)
    }
}

fn malformed() -> Error {
    violation("its records are malformed")
}

#[derive(Debug)]
pub struct Inbound {
    pub inbox: Inbox,
    slab: Slab,
    window: u64,
    splits_pages: bool,
    /// `None` if the peer may send nothing.
    max_message: Option<usize>,
    pub charged: u64,
    pub consumed: u64,
    begun: u64,
    /// The unfinished messages of stream 0, and those of the other streams. Each has a count for their numbers.
    fragmented: [VecDeque<IncomingMessage>; 2],
    next_numbers: [u32; 2],
    pub stream_credit: StreamCredit,
    end_arrived: bool,
}

impl Inbound {
    pub fn new(ours: &Hello, may_peer_send: bool) -> Self {
        Self {
            inbox: Inbox::default(),
            slab: Slab::default(),
            window: ours.window,
            splits_pages: ours.pattern != Pattern::Plain,
            max_message: may_peer_send.then_some(ours.max_message),
            charged: 0,
            consumed: 0,
            begun: 0,
            fragmented: Default::default(),
            next_numbers: [0; 2],
            stream_credit: StreamCredit::new(ours),
            end_arrived: false,
        }
    }

    fn check_message(&self, len: usize) -> Result<()> {
        require(!self.end_arrived, "a message came after its end")?;
        require(len <= self.max_message.ok_or_else(|| violation("it may not send"))?, "a message is too large")
    }

    fn admit(&mut self, messages: u64, charge: u64) -> Result<()> {
        let unread = self.charged - self.consumed;
        require(unread + charge <= self.window || (unread == 0 && messages == 1), "it overran the window")?;
        self.charged += charge;
        self.begun += messages;
        Ok(())
    }

    pub fn handle_records(&mut self, records: Source<'_>) -> Result<()> {
        let first_len = || Record::read(|at| records.bytes().read_at(at)).map_or(0, |first| first.len);
        let stays_whole = !self.splits_pages || records.bytes().len() <= MOST_PINNED;
        if !stays_whole && first_len() < SMALL_MESSAGE {
            return self.split_records(records.bytes());
        }
        let block = match records {
            Source::Borrowed(bytes) if bytes.len() <= Slab::LARGEST_PIECE => self.slab.copy(bytes),
            other => other.into_block()?,
        };
        let totals = RecordTotals::read(block[..].into()).filter(|totals| totals.messages > 0).ok_or_else(malformed)?;
        if stays_whole || totals.shortest >= SMALL_MESSAGE {
            self.push_records(block, totals)
        } else {
            self.split_records(block[..].into())
        }
    }

    /// Copies a page of records into several deliveries. Only the copies are believed.
    #[inline(never)]
    fn split_records(&mut self, mut rest: VolatileSlice<'_>) -> Result<()> {
        while !rest.is_empty() {
            let first = Record::read(|at| rest.read_at(at)).ok_or_else(malformed)?;
            let piece = rest.take(first.size().max(MOST_PINNED));
            let mut block = Block::with_capacity(piece.len())?;
            block.extend(piece);
            let (totals, len) = RecordTotals::of_whole_records(block.len(), |offset| Record::at(&block, offset));
            if len == 0 {
                return Err(malformed());
            }
            block.truncate(len);
            rest = rest.skip(len);
            self.push_records(block, totals)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn push_records(&mut self, records: Block, totals: RecordTotals) -> Result<()> {
        self.check_message(totals.longest)?;
        self.admit(totals.messages, records.len() as u64)?;
        let inbox = self.fragmented[0].back_mut().map_or(&mut self.inbox, |message| &mut message.later_messages);
        inbox.push_records(records, totals);
        Ok(())
    }

    /// Opens a fragmented message: with its first bytes, or without them as an offer.
    pub fn handle_start(&mut self, len: usize, stream: StreamId, tag: u64, first: Option<Source<'_>>) -> Result<()> {
        let list = usize::from(stream != 0);
        require(self.fragmented[list].len() < MAX_OPEN_MESSAGES, "too many of its messages are unfinished")?;
        require(first.is_some() || len > 0, "it offered an empty message")?;
        self.check_message(len)?;
        let number = self.next_numbers[list] | (ON_STREAM * list as u32);
        self.next_numbers[list] = (self.next_numbers[list] + 1) % ON_STREAM;
        let index = if stream == 0 { self.begun } else { number.into() };
        let charge = fragmented_charge(len);
        if stream == 0 { self.admit(1, charge) } else { self.stream_credit.charge(charge) }?;
        let (destination, first) = match first {
            None => (Destination::Undecided, None),
            Some(Source::Kept(whole)) if whole.len() == len => (Destination::Library(whole), None),
            first => (Destination::Library(Block::with_capacity(len)?), first),
        };
        let is_whole = first.is_none() && matches!(destination, Destination::Library(_));
        let later_messages = Inbox::default();
        let message = IncomingMessage { number, stream, index, tag, len, filled: 0, destination, later_messages };
        self.fragmented[list].push_back(message);
        if is_whole {
            return self.finish(list, self.fragmented[list].len() - 1);
        }
        first.map_or(Ok(()), |bytes| self.handle_fragment(number, bytes.bytes().len(), Some(bytes)))
    }

    /// Returns the list that an unfinished message is in, and its position there.
    fn find(&self, number: u32) -> Result<(usize, usize)> {
        let list = usize::from(number >= ON_STREAM);
        let position = self.fragmented[list].iter().position(|message| message.number == number);
        Ok((list, position.ok_or_else(|| violation("it continued a message that is not open"))?))
    }

    /// Takes the next bytes of a message, or, without them, word that so many have been placed.
    pub fn handle_fragment(&mut self, number: u32, len: usize, bytes: Option<Source<'_>>) -> Result<()> {
        let (list, position) = self.find(number)?;
        let message = &mut self.fragmented[list][position];
        require(len <= message.len - message.filled, "a message is longer than it said")?;
        match (&mut message.destination, bytes) {
            (Destination::Library(data), Some(bytes)) => bytes.append_to(data),
            (Destination::Copied(target), Some(bytes)) => _ = target.write_at(message.filled, bytes.bytes()),
            (Destination::Written | Destination::Block(_), None) => {}
            _ => return Err(violation("it sent a message in a way that was not granted")),
        }
        message.filled += len;
        if message.filled == message.len { self.finish(list, position) } else { Ok(()) }
    }

    /// On stream 0, a whole message waits behind any earlier one that is not. Other streams have one open at a time.
    fn finish(&mut self, list: usize, position: usize) -> Result<()> {
        let Some(IncomingMessage { stream, index, tag, len, destination, later_messages, .. }) =
            self.fragmented[list].remove(position)
        else {
            return Ok(());
        };
        let before = position.checked_sub(1).and_then(|before| self.fragmented[0].get_mut(before));
        let inbox = before.filter(|_| stream == 0).map_or(&mut self.inbox, |message| &mut message.later_messages);
        let delivery = match destination {
            Destination::Library(data) => Delivery::Message { stream, tag, data },
            Destination::Block(block) => Delivery::Message { stream, tag, data: block.close()? },
            _ => Delivery::Placed { index, tag, len },
        };
        inbox.push_message(delivery, len);
        inbox.append(later_messages);
        Ok(())
    }

    /// Drops a stream's unfinished message. Returns a CREDIT, if that is due.
    pub fn handle_abandon(&mut self, number: u32) -> Result<Option<Frame>> {
        let (list, position) = self.find(number)?;
        require(list == 1, "it abandoned a message of stream 0")?;
        let message = self.fragmented[list].remove(position);
        Ok(message.and_then(|message| self.stream_credit.free(message.stream, fragmented_charge(message.len))))
    }

    pub fn handle_end(&mut self) -> Result<()> {
        require(!self.end_arrived, "it ended twice")?;
        self.end_arrived = true;
        Ok(())
    }

    /// The oldest offer that has no answer.
    pub fn offer(&self) -> Option<Offer> {
        let undecided = self.fragmented.iter().flatten().find(|message| message.is_undecided());
        undecided.map(|&IncomingMessage { stream, index, len, .. }| Offer { stream, index, len })
    }

    /// Answers that offer, and returns the GRANT that says so.
    pub fn decide(&mut self, place: Place) -> Result<Option<Frame>> {
        let undecided = self.fragmented.iter_mut().flatten().find(|message| message.is_undecided());
        let Some(message) = undecided else { return Ok(None) };
        let keys;
        (message.destination, keys) = match place {
            Place::Library => (Destination::Library(Block::with_capacity(message.len)?), None),
            Place::Written(keys) => (Destination::Written, Some(keys)),
            Place::Copied(target) => (Destination::Copied(target), None),
            Place::Block(keys, block) => (Destination::Block(block), Some(keys)),
        };
        Ok(Some(Frame::Grant { number: message.number, keys }))
    }

    pub fn drop_unfinished(&mut self) {
        self.end_arrived &= !self.is_assembling();
        self.fragmented = Default::default();
    }

    pub fn consume(&mut self, charge: u64) {
        self.consumed = self.charged.min(self.consumed.saturating_add(charge));
    }

    /// Whether a peer that has been charged this much may now send `needed` more.
    pub fn would_admit(&self, charged: u64, needed: u64) -> bool {
        admits(self.window, charged.saturating_sub(self.consumed), needed)
    }

    pub fn is_assembling(&self) -> bool {
        self.fragmented.iter().any(|list| !list.is_empty())
    }

    /// Every message that the peer will ever send is whole.
    pub fn is_ended(&self) -> bool {
        self.end_arrived && !self.is_assembling()
    }
}
