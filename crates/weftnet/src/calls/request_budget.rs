//! Bounds the memory that the requests of one connection's running calls take. At the bound, further calls wait to start.

use std::collections::BTreeMap;
use std::task::Waker;

use rustc_hash::FxHashMap;

/// The bound is this, or so many requests of the largest size, whichever is more.
const LEAST_BOUND: usize = 256 << 20;
const LARGEST_REQUESTS: usize = 4;
/// A method whose calls hold less than this may always start one more, so that no method shuts out another.
const METHOD_SHARE: usize = 1 << 20;

pub struct RequestBudget {
    bound: usize,
    held: usize,
    held_by_method: Vec<usize>,
    /// By method, the calls that wait, by their serial numbers. No line is empty.
    lines: FxHashMap<u16, BTreeMap<u64, Waker>>,
}

impl RequestBudget {
    pub fn new(methods: usize, max_bytes: usize) -> Self {
        let bound = LEAST_BOUND.max(LARGEST_REQUESTS * max_bytes);
        Self { bound, held: 0, held_by_method: vec![0; methods], lines: FxHashMap::default() }
    }

    fn has_room_for(&self, method: u16) -> bool {
        self.held < self.bound || self.held_by_method[usize::from(method)] < METHOD_SHARE
    }

    /// Returns whether the call may start. If not, it has a place in its method's line until [`Self::leave_line`].
    pub fn admit(&mut self, method: u16, serial: u64, waker: &Waker) -> bool {
        let is_first = self.lines.get(&method).is_none_or(|line| line.range(..serial).next().is_none());
        let is_admitted = is_first && self.has_room_for(method);
        if !is_admitted {
            self.lines.entry(method).or_default().insert(serial, waker.clone());
        }
        is_admitted
    }

    pub fn leave_line(&mut self, method: u16, serial: u64) {
        let Some(line) = self.lines.get_mut(&method) else { return };
        line.remove(&serial);
        if line.is_empty() {
            self.lines.remove(&method);
        }
        self.serve_lines();
    }

    /// Changes what one call holds.
    pub fn hold(&mut self, method: u16, held_by_call: &mut usize, bytes: usize) {
        let before = std::mem::replace(held_by_call, bytes);
        for total in [&mut self.held, &mut self.held_by_method[usize::from(method)]] {
            *total = *total + bytes - before;
        }
        if bytes < before {
            self.serve_lines();
        }
    }

    fn serve_lines(&self) {
        for (_, line) in self.lines.iter().filter(|(method, _)| self.has_room_for(**method)) {
            line.values().take(1).for_each(Waker::wake_by_ref);
        }
    }
}
