//! Turns the peer's frames into whole messages, in order, and holds the peer to the window.

use std::collections::VecDeque;
use std::sync::Arc;

use super::outbound::MAX_OPEN_MESSAGES;
use super::record::{RecordTotals, admits, fragmented_charge};
use super::{Delivery, Frame, Inbox, Keys, require, violation};
use crate::Result;
use crate::memory::{Assembly, DeferredCopy, Source, Target};

/// A large message whose sender waits to be told where to put it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// How many messages came before it.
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
}

#[derive(Debug)]
enum Destination {
    Undecided,
    Library(Assembly),
    /// The peer writes it into the reader's target.
    Written,
    /// Its pages are copied into the reader's target.
    Copied(Target),
}

/// A fragmented message that is not whole yet.
#[derive(Debug)]
struct IncomingMessage {
    number: u32,
    index: u64,
    tag: u64,
    len: usize,
    filled: usize,
    destination: Destination,
    /// Whole messages between this one and the next that is unfinished.
    later_messages: Inbox,
}

#[derive(Debug)]
pub struct Inbound {
    pub inbox: Inbox,
    /// Those that the last page has deferred.
    pub copies: Vec<Arc<DeferredCopy>>,
    window: u64,
    /// `None` if the peer may send nothing.
    max_message: Option<usize>,
    pub charged: u64,
    pub consumed: u64,
    begun: u64,
    fragmented: VecDeque<IncomingMessage>,
    next_number: u32,
    end_arrived: bool,
}

impl Inbound {
    pub fn new(window: u64, max_message: Option<usize>) -> Self {
        Self {
            inbox: Inbox::default(),
            copies: Vec::new(),
            window,
            max_message,
            charged: 0,
            consumed: 0,
            begun: 0,
            fragmented: VecDeque::new(),
            next_number: 0,
            end_arrived: false,
        }
    }

    fn admit(&mut self, messages: u64, longest: usize, charge: u64) -> Result<()> {
        require(!self.end_arrived, "a message came after its end")?;
        require(longest <= self.max_message.ok_or_else(|| violation("it may not send"))?, "a message is too large")?;
        let unread = self.charged - self.consumed;
        require(unread + charge <= self.window || (unread == 0 && messages == 1), "it overran the window")?;
        self.charged += charge;
        self.begun += messages;
        Ok(())
    }

    pub fn handle_records(&mut self, records: Source<'_>) -> Result<()> {
        let records = records.into_private()?;
        let bytes = records.bytes();
        let totals = RecordTotals::read(bytes).filter(|totals| totals.messages > 0);
        let totals = totals.ok_or_else(|| violation("its records are malformed"))?;
        self.admit(totals.messages, totals.longest, bytes.len() as u64)?;
        let inbox = self.fragmented.back_mut().map_or(&mut self.inbox, |message| &mut message.later_messages);
        inbox.push_records(records, totals, &mut self.copies)
    }

    /// Opens a fragmented message: with its first bytes, or without them as an offer.
    pub fn handle_message_start(&mut self, len: usize, tag: u64, first: Option<Source<'_>>) -> Result<()> {
        require(self.fragmented.len() < MAX_OPEN_MESSAGES, "too many of its messages are unfinished")?;
        require(first.is_some() || len > 0, "it offered an empty message")?;
        let (number, index) = (self.next_number, self.begun);
        self.admit(1, len, fragmented_charge(len))?;
        self.next_number = number.wrapping_add(1);
        let destination =
            if first.is_some() { Destination::Library(Assembly::with_capacity(len)?) } else { Destination::Undecided };
        self.fragmented.push_back(IncomingMessage {
            number,
            index,
            tag,
            len,
            filled: 0,
            destination,
            later_messages: Inbox::default(),
        });
        first.map_or(Ok(()), |bytes| self.handle_fragment(number, bytes.bytes().len(), Some(bytes)))
    }

    /// Takes the next bytes of a message, or, without them, word that so many have been placed.
    pub fn handle_fragment(&mut self, number: u32, len: usize, bytes: Option<Source<'_>>) -> Result<()> {
        let position = self.fragmented.iter().position(|message| message.number == number);
        let position = position.ok_or_else(|| violation("it continued a message that is not open"))?;
        let message = &mut self.fragmented[position];
        require(len <= message.len - message.filled, "a message is longer than it said")?;
        match (&mut message.destination, bytes) {
            (Destination::Library(data), Some(bytes)) => data.append(bytes, &mut self.copies),
            (Destination::Copied(target), Some(bytes)) => _ = target.write_at(message.filled, bytes.bytes()),
            (Destination::Written, None) => {}
            _ => return Err(violation("it sent a message in a way that was not granted")),
        }
        message.filled += len;
        if message.filled == message.len {
            self.finish(position);
        }
        Ok(())
    }

    /// A whole message waits behind any earlier one that is not.
    fn finish(&mut self, position: usize) {
        let Some(IncomingMessage { index, tag, len, destination, later_messages, .. }) =
            self.fragmented.remove(position)
        else {
            return;
        };
        let before = position.checked_sub(1).and_then(|before| self.fragmented.get_mut(before));
        let inbox = before.map_or(&mut self.inbox, |message| &mut message.later_messages);
        let delivery = if let Destination::Library(data) = destination {
            Delivery::Message { tag, data }
        } else {
            Delivery::Placed { index, tag, len }
        };
        inbox.push_message(delivery, len);
        inbox.append(later_messages);
    }

    pub fn handle_end(&mut self) -> Result<()> {
        require(!self.end_arrived, "it ended twice")?;
        self.end_arrived = true;
        Ok(())
    }

    /// The oldest offer that has no answer.
    pub fn offer(&self) -> Option<Offer> {
        let undecided = self.fragmented.iter().find(|message| matches!(message.destination, Destination::Undecided));
        undecided.map(|message| Offer { index: message.index, len: message.len })
    }

    /// Answers that offer, and returns the GRANT that says so.
    pub fn decide(&mut self, place: Place) -> Result<Option<Frame>> {
        let Some(message) =
            self.fragmented.iter_mut().find(|message| matches!(message.destination, Destination::Undecided))
        else {
            return Ok(None);
        };
        let keys;
        (message.destination, keys) = match place {
            Place::Library => (Destination::Library(Assembly::with_capacity(message.len)?), None),
            Place::Written(keys) => (Destination::Written, Some(keys)),
            Place::Copied(target) => (Destination::Copied(target), None),
        };
        Ok(Some(Frame::Grant { number: message.number, keys }))
    }

    pub fn drop_unfinished(&mut self) {
        self.end_arrived &= !self.is_assembling();
        self.fragmented.clear();
    }

    pub fn consume(&mut self, charge: u64) {
        self.consumed = self.charged.min(self.consumed.saturating_add(charge));
    }

    /// Whether a peer that has been charged this much may now send `needed` more.
    pub fn would_admit(&self, charged: u64, needed: u64) -> bool {
        admits(self.window, charged.saturating_sub(self.consumed), needed)
    }

    pub fn is_assembling(&self) -> bool {
        !self.fragmented.is_empty()
    }

    /// Every message that the peer will ever send is whole.
    pub fn is_ended(&self) -> bool {
        self.end_arrived && !self.is_assembling()
    }
}
