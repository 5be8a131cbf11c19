//! Counts the bytes of one connection's requests, at either end, and says whether a method may have one more.

/// The bound is this, or so many requests of the largest size, whichever is more.
const LEAST_BOUND: usize = 256 << 20;
const LARGEST_REQUESTS: usize = 4;
/// A method whose calls hold less than this may always have one more, so that no method shuts out another.
const METHOD_SHARE: usize = 1 << 20;

pub struct RequestTally {
    pub bound: usize,
    bytes: usize,
    bytes_by_method: Vec<usize>,
}

impl RequestTally {
    /// `max_bytes` is the largest value that the server accepts.
    pub fn new(methods: usize, max_bytes: usize) -> Self {
        Self { bound: LEAST_BOUND.max(LARGEST_REQUESTS * max_bytes), bytes: 0, bytes_by_method: vec![0; methods] }
    }

    pub fn has_room_for(&self, method: u16) -> bool {
        self.bytes < self.bound || self.bytes_by_method[usize::from(method)] < METHOD_SHARE
    }

    /// One of the method's calls has held `before`, and now holds `after`.
    pub fn change(&mut self, method: u16, before: usize, after: usize) {
        for total in [&mut self.bytes, &mut self.bytes_by_method[usize::from(method)]] {
            *total = *total + after - before;
        }
    }
}
