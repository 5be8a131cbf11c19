//! Messages that have arrived whole and wait for their reader.

use std::collections::VecDeque;
use std::time::Instant;

use super::StreamId;
use super::record::{Record, RecordTotals, fragmented_charge};
use crate::Result;
use crate::memory::{Block, VolatileSlice};

/// Small pages are merged up to this size, so that a trickle to a slow reader costs no more memory than a flood.
const MERGED_BYTES: usize = 16 << 10;
/// Past so many waiting deliveries, records are merged even if that costs the earlier records their time of arrival.
const MOST_DATED: usize = 1024;

#[derive(Debug)]
pub enum Delivery {
    /// One or more whole records.
    Records(Block),
    /// On a stream other than 0, it takes that stream's credit and nothing of the window.
    Message { stream: StreamId, tag: u64, data: Block },
    /// The message is in the place that its reader named.
    Placed { index: u64, tag: u64, len: usize },
}

impl Delivery {
    /// Whether it is more than one message.
    pub fn is_batch(&self) -> bool {
        matches!(self, Self::Records(block) if Record::at(block, 0).is_some_and(|first| first.size() < block.len()))
    }

    /// What it takes of the window until it is consumed.
    pub fn charge(&self) -> u64 {
        match self {
            Self::Records(block) => block.len() as u64,
            Self::Message { stream: 0, data, .. } => fragmented_charge(data.len()),
            Self::Message { .. } => 0,
            Self::Placed { len, .. } => fragmented_charge(*len),
        }
    }
}

#[derive(Debug)]
struct Entry {
    delivery: Delivery,
    /// The bytes of its messages.
    bytes: u64,
    arrived_at: Option<Instant>,
}

impl From<Delivery> for Entry {
    fn from(delivery: Delivery) -> Self {
        Self { delivery, bytes: 0, arrived_at: None }
    }
}

#[derive(Debug, Default)]
pub struct Inbox {
    waiting: VecDeque<Entry>,
    /// Every message that has ever been put in, and their bytes.
    pub messages: u64,
    pub bytes: u64,
}

impl Inbox {
    #[inline]
    pub(super) fn push_records(&mut self, records: Block, totals: RecordTotals) {
        match self.last_with_room(records.len()).filter(|_| records.len() < MERGED_BYTES / 2) {
            Some(last) => last.extend(records[..].into()),
            None => self.waiting.push_back(Delivery::Records(records).into()),
        }
        self.count_in_last(totals.messages, totals.bytes);
    }

    /// Copies one untagged message, and returns its charge.
    pub fn push_untagged(&mut self, data: VolatileSlice<'_>) -> Result<u64> {
        let record = Record { len: data.len(), tag: 0 };
        let mut new_block = None;
        let block = match self.last_with_room(record.size()) {
            Some(last) => last,
            None => new_block.insert(Block::with_capacity(record.size())?),
        };
        block.extend(record.header()[..record.header_size()].into());
        block.extend(data);
        block.extend([0; 8][..record.size() - record.header_size() - data.len()].into());
        self.waiting.extend(new_block.map(|block| Delivery::Records(block).into()));
        self.count_in_last(1, data.len() as u64);
        Ok(record.size() as u64)
    }

    /// The newest delivery, if so many more bytes of records may be merged into it.
    fn last_with_room(&mut self, len: usize) -> Option<&mut Block> {
        let is_crowded = self.waiting.len() >= MOST_DATED;
        let Entry { delivery, arrived_at, .. } = self.waiting.back_mut()?;
        match delivery {
            Delivery::Records(last) if last.len() + len <= MERGED_BYTES && (arrived_at.is_none() || is_crowded) => {
                *arrived_at = None;
                Some(last)
            }
            _ => None,
        }
    }

    pub(super) fn push_message(&mut self, message: Delivery, len: usize) {
        self.waiting.push_back(message.into());
        self.count_in_last(1, len as u64);
    }

    fn count_in_last(&mut self, messages: u64, bytes: u64) {
        self.messages += messages;
        self.bytes += bytes;
        if let Some(last) = self.waiting.back_mut() {
            last.bytes += bytes;
        }
    }

    /// Notes that the deliveries which have no time of arrival yet have come at `now`.
    pub fn date_new_deliveries(&mut self, now: Instant) {
        for entry in self.waiting.iter_mut().rev().take_while(|entry| entry.arrived_at.is_none()) {
            entry.arrived_at = Some(now);
        }
    }

    /// When the next delivery came, if that has been noted.
    #[inline]
    pub fn next_arrival(&self) -> Option<Instant> {
        self.waiting.front()?.arrived_at
    }

    /// The bytes of the messages that wait.
    pub fn unread_bytes(&self) -> u64 {
        self.waiting.iter().map(|entry| entry.bytes).sum()
    }

    pub(super) fn append(&mut self, mut later: Self) {
        self.waiting.append(&mut later.waiting);
        self.messages += later.messages;
        self.bytes += later.bytes;
    }

    pub fn holds_placed(&self, wanted: u64) -> bool {
        self.waiting.iter().any(|entry| matches!(entry.delivery, Delivery::Placed { index, .. } if index == wanted))
    }

    /// Makes a placed message one that waits here, by copying it from the start of its place.
    pub fn copy_placed(&mut self, wanted: u64, place: VolatileSlice<'_>) {
        for Entry { delivery, .. } in &mut self.waiting {
            if let Delivery::Placed { index, tag, len } = *delivery
                && index == wanted
            {
                *delivery = Delivery::Message { stream: 0, tag, data: place.take(len).to_vec().into() };
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Delivery> {
        self.waiting.pop_front().map(|entry| entry.delivery)
    }
}
