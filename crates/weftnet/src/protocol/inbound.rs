//! Turns the peer's frames into whole messages, in order, and holds the peer to the window.

use std::collections::VecDeque;

use super::outbound::OPEN_TRANSFERS;
use super::record::{Record, Tally, admits, transfer_charge};
use super::{Delivery, Inbox, require, violation};
use crate::Result;
use crate::memory::Block;

/// A large message whose sender waits to be told where to put it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// How many messages came before it.
    pub index: u64,
    pub len: usize,
}

#[derive(Debug)]
enum Sink {
    Undecided,
    Library(Block),
    Placed,
}

#[derive(Debug)]
struct Transfer {
    number: u32,
    index: u64,
    tag: u64,
    len: usize,
    filled: usize,
    sink: Sink,
    /// Whole messages between this transfer and the next.
    followers: Inbox,
}

#[derive(Debug)]
pub struct Inbound {
    pub inbox: Inbox,
    window: u64,
    /// `None` if the peer may send nothing.
    max_message: Option<usize>,
    pub charged: u64,
    pub consumed: u64,
    begun: u64,
    transfers: VecDeque<Transfer>,
    next_transfer: u32,
    end_arrived: bool,
}

impl Inbound {
    pub fn new(window: u64, max_message: Option<usize>) -> Self {
        Self {
            inbox: Inbox::default(),
            window,
            max_message,
            charged: 0,
            consumed: 0,
            begun: 0,
            transfers: VecDeque::new(),
            next_transfer: 0,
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

    pub fn handle_records(&mut self, records: &[u8]) -> Result<()> {
        let tally = Tally::of(records.len(), |offset| Record::at(records, offset)).filter(|tally| tally.messages > 0);
        let tally = tally.ok_or_else(|| violation("its records are malformed"))?;
        self.admit(tally.messages, tally.longest, records.len() as u64)?;
        let inbox = self.transfers.back_mut().map_or(&mut self.inbox, |transfer| &mut transfer.followers);
        inbox.push_records(records, tally.messages, tally.bytes)
    }

    /// Opens a transfer: with its first bytes, or without them as an offer.
    pub fn handle_opening(&mut self, len: usize, tag: u64, first: Option<&[u8]>) -> Result<()> {
        require(self.transfers.len() < OPEN_TRANSFERS, "too many of its messages are unfinished")?;
        require(first.is_some() || len > 0, "it offered an empty message")?;
        let (number, index) = (self.next_transfer, self.begun);
        self.admit(1, len, transfer_charge(len))?;
        self.next_transfer = number.wrapping_add(1);
        let sink = if first.is_some() { Sink::Library(Block::with_capacity(len)?) } else { Sink::Undecided };
        self.transfers.push_back(Transfer { number, index, tag, len, filled: 0, sink, followers: Inbox::default() });
        first.map_or(Ok(()), |bytes| self.handle_progress(number, bytes.len(), Some(bytes)))
    }

    /// Takes the next bytes of a transfer, or, without them, word that so many have been placed.
    pub fn handle_progress(&mut self, number: u32, len: usize, bytes: Option<&[u8]>) -> Result<()> {
        let position = self.transfers.iter().position(|transfer| transfer.number == number);
        let position = position.ok_or_else(|| violation("it continued a message that is not open"))?;
        let transfer = &mut self.transfers[position];
        require(len <= transfer.len - transfer.filled, "a message is longer than it said")?;
        match (&mut transfer.sink, bytes) {
            (Sink::Library(block), Some(bytes)) => block.extend(bytes),
            (Sink::Placed, None) => {}
            _ => return Err(violation("it sent a message in a way that was not granted")),
        }
        transfer.filled += len;
        if transfer.filled == transfer.len
            && let Some(Transfer { index, tag, len, sink, followers, .. }) = self.transfers.remove(position)
        {
            let before = position.checked_sub(1).and_then(|before| self.transfers.get_mut(before));
            let inbox = before.map_or(&mut self.inbox, |transfer| &mut transfer.followers);
            let message = if let Sink::Library(data) = sink {
                Delivery::Message { tag, data }
            } else {
                Delivery::Placed { index, tag, len }
            };
            inbox.push_message(message, len);
            inbox.append(followers);
        }
        Ok(())
    }

    pub fn handle_end(&mut self) -> Result<()> {
        require(!std::mem::replace(&mut self.end_arrived, true), "it ended twice")
    }

    /// The oldest offer that has no answer.
    pub fn offer(&self) -> Option<Offer> {
        let undecided = self.transfers.iter().find(|transfer| matches!(transfer.sink, Sink::Undecided));
        undecided.map(|transfer| Offer { index: transfer.index, len: transfer.len })
    }

    /// Answers that offer, and returns its transfer's number.
    pub fn decide(&mut self, placed: bool) -> Result<Option<u32>> {
        let Some(transfer) = self.transfers.iter_mut().find(|transfer| matches!(transfer.sink, Sink::Undecided)) else {
            return Ok(None);
        };
        transfer.sink = if placed { Sink::Placed } else { Sink::Library(Block::with_capacity(transfer.len)?) };
        Ok(Some(transfer.number))
    }

    pub fn drop_unfinished(&mut self) {
        self.end_arrived &= !self.is_assembling();
        self.transfers.clear();
    }

    pub fn consume(&mut self, charge: u64) {
        self.consumed = self.charged.min(self.consumed.saturating_add(charge));
    }

    /// Whether a peer that has been charged this much may now send `needed` more.
    pub fn would_admit(&self, charged: u64, needed: u64) -> bool {
        admits(self.window, charged.saturating_sub(self.consumed), needed)
    }

    pub fn is_assembling(&self) -> bool {
        !self.transfers.is_empty()
    }

    /// Every message that the peer will ever send is whole.
    pub fn is_ended(&self) -> bool {
        self.end_arrived && !self.is_assembling()
    }
}
