//! One end of a simulated link: what is on its way there, and what it has posted.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::link::{CloseCause, LinkId};
use crate::memory::{Span, SpanMut, Target};
use crate::rma::RemoteAddress;

/// Operations are known to the peer by their numbers.
pub enum Packet {
    Accept(Vec<u8>),
    Message { bytes: Vec<u8>, remote_data: Option<u64>, confirm: Option<u64> },
    Write { to: RemoteAddress, bytes: Vec<u8>, confirm: Option<u64> },
    Read { from: RemoteAddress, len: usize, number: u64 },
    Close(CloseCause),
}

/// The end of an operation, with a read's bytes.
pub struct Completion {
    pub number: u64,
    pub bytes: Vec<u8>,
}

/// An operation that has been posted. It holds its memory, as a provider would.
pub struct Operation {
    pub context: u64,
    pub _sources: Vec<Span>,
    pub target: Option<Target>,
}

/// Things in the order of the times at which they arrive.
pub struct Timeline<T>(pub VecDeque<(Instant, T)>);

impl<T> Default for Timeline<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Timeline<T> {
    pub fn insert(&mut self, due: Instant, item: T) {
        let index = self.0.partition_point(|(other, _)| *other <= due);
        self.0.insert(index, (due, item));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.front().map(|(due, _)| *due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        self.next_due().filter(|due| *due <= now)?;
        self.0.pop_front().map(|(_, item)| item)
    }

    pub fn drop_later_than(&mut self, time: Instant) {
        self.0.retain(|(due, _)| *due <= time);
    }
}

pub struct End {
    pub host: usize,
    pub rail: usize,
    /// `None` until a dial is accepted, and once nothing that it sends can arrive.
    pub peer: Option<LinkId>,
    pub packets: Timeline<Packet>,
    /// When the last packet that others must stay behind arrives.
    pub ordered_until: Instant,
    pub completions: Timeline<Completion>,
    pub operations: BTreeMap<u64, Operation>,
    pub last_number: u64,
    /// `None` on shared receives.
    pub receives: Option<VecDeque<SpanMut>>,
    pub receive_depth: usize,
    /// Writes that the device has taken, and that no later packet has forced into memory yet.
    pub unplaced_writes: Vec<(RemoteAddress, Vec<u8>)>,
    pub is_cut_off: bool,
    pub is_closing: bool,
}

impl End {
    pub fn new(host: usize, rail: usize, now: Instant) -> Self {
        Self {
            host,
            rail,
            peer: None,
            packets: Timeline::default(),
            ordered_until: now,
            completions: Timeline::default(),
            operations: BTreeMap::new(),
            last_number: 0,
            receives: None,
            receive_depth: 0,
            unplaced_writes: Vec::new(),
            is_cut_off: false,
            is_closing: false,
        }
    }
}
