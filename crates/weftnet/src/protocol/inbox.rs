//! Messages that have arrived whole and wait for their reader.

use std::collections::VecDeque;

use super::record::{Record, fragmented_charge};
use crate::Result;
use crate::memory::Block;

/// Small pages are merged up to this size, so that a trickle to a slow reader costs no more memory than a flood.
const MERGED_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub enum Delivery {
    /// One or more whole records.
    Records(Block),
    Message {
        tag: u64,
        data: Block,
    },
    /// The message is in the place that its reader named.
    Placed {
        index: u64,
        tag: u64,
        len: usize,
    },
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
            Self::Message { data, .. } => fragmented_charge(data.len()),
            Self::Placed { len, .. } => fragmented_charge(*len),
        }
    }
}

#[derive(Debug, Default)]
pub struct Inbox {
    waiting: VecDeque<Delivery>,
    /// Every message that has ever been put in, and their bytes.
    pub messages: u64,
    pub bytes: u64,
}

impl Inbox {
    pub(super) fn push_records(&mut self, records: &[u8], messages: u64, bytes: u64) -> Result<()> {
        self.room_for(records.len())?.extend(records);
        self.messages += messages;
        self.bytes += bytes;
        Ok(())
    }

    /// Packs one untagged message, and returns its charge.
    pub fn push_copy(&mut self, data: &[u8]) -> Result<u64> {
        let record = Record { len: data.len(), tag: 0 };
        let block = self.room_for(record.size())?;
        block.extend(&record.header()[..record.header_size()]);
        block.extend(data);
        block.extend(&[0; 8][..record.size() - record.header_size() - data.len()]);
        self.messages += 1;
        self.bytes += data.len() as u64;
        Ok(record.size() as u64)
    }

    fn room_for(&mut self, len: usize) -> Result<&mut Block> {
        if !matches!(self.waiting.back(), Some(Delivery::Records(last)) if last.len() + len <= MERGED_BYTES) {
            self.waiting.push_back(Delivery::Records(Block::with_capacity(len)?));
        }
        match self.waiting.back_mut() {
            Some(Delivery::Records(block)) => Ok(block),
            _ => Err(super::violation("records are out of place")),
        }
    }

    pub(super) fn push(&mut self, delivery: Delivery, messages: u64, bytes: u64) {
        self.waiting.push_back(delivery);
        self.messages += messages;
        self.bytes += bytes;
    }

    pub(super) fn append(&mut self, mut later: Self) {
        self.waiting.append(&mut later.waiting);
        self.messages += later.messages;
        self.bytes += later.bytes;
    }

    pub fn holds_placed(&self, wanted: u64) -> bool {
        self.waiting.iter().any(|delivery| matches!(delivery, Delivery::Placed { index, .. } if *index == wanted))
    }

    pub fn peek(&self) -> Option<&Delivery> {
        self.waiting.front()
    }

    pub fn pop(&mut self) -> Option<Delivery> {
        self.waiting.pop_front()
    }
}
