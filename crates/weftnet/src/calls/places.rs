//! How many calls one connection may have under way. Both ends count them, so that further calls wait at the caller.

use rustc_hash::FxHashMap;

/// The largest `max_concurrent_calls`.
pub const MAX_CONCURRENT_CALLS: usize = 1 << 16;
const MOST_CALLS_OF_METHOD: usize = 1024;
const MOST_STREAMS_OF_METHOD: usize = 1 << 16;
const MOST_CHANNELS: usize = 1 << 20;

/// One method's plain calls, or its calls that stream either way. By default each lane has its own limit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lane {
    pub method: u16,
    pub is_stream: bool,
}

pub struct Places {
    /// The server's `max_concurrent_calls`, if it has set one.
    limit: Option<usize>,
    len: usize,
    len_by_lane: FxHashMap<Lane, usize>,
}

impl Places {
    pub fn new(limit: Option<usize>) -> Self {
        Self { limit, len: 0, len_by_lane: FxHashMap::default() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Also the highest channel.
    pub fn capacity(&self) -> usize {
        self.limit.unwrap_or(MOST_CHANNELS)
    }

    pub fn is_full(&self) -> bool {
        self.len >= self.capacity()
    }

    pub fn has_room_in(&self, lane: Lane) -> bool {
        let most = if lane.is_stream { MOST_STREAMS_OF_METHOD } else { MOST_CALLS_OF_METHOD };
        !self.is_full() && (self.limit.is_some() || self.len_by_lane.get(&lane).is_none_or(|len| *len < most))
    }

    pub fn take(&mut self, lane: Lane) {
        self.len += 1;
        *self.len_by_lane.entry(lane).or_default() += 1;
    }

    pub fn free(&mut self, lane: Lane) {
        self.len -= 1;
        self.len_by_lane.entry(lane).and_modify(|len| *len -= 1);
    }
}
