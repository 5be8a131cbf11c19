//! How much of a connection's reads and writes may be in flight on each rail, and how large a chunk is.

use std::time::{Duration, Instant};

use crate::protocol::{DeliveryRate, InFlight, MAX_RAILS, RailId};

/// Messages, heartbeats and a cancellation all wait behind what is in flight, so that is kept to about this long.
const QUEUE_TIME: Duration = Duration::from_millis(500);
/// A budget starts here and doubles with each round trip, until the link or the window stops it.
const FIRST_BUDGET: usize = 256 << 10;
const LARGEST_BUDGET: usize = 32 << 20;
/// A budget holds at least this many chunks, so that the link does not run dry while one is replaced.
pub const CHUNKS_IN_A_BUDGET: usize = 4;
const SMALLEST_CHUNK: usize = 16 << 10;
const LARGEST_CHUNK: usize = 1 << 20;
const LARGEST_CHUNK_ON_RAILS: usize = 256 << 10;

/// The session picks the rails of served chunks, so those have one budget, under this number that no rail has.
pub const SERVED: RailId = MAX_RAILS;

#[derive(Clone, Copy)]
struct RailBudget {
    in_flight: usize,
    chunks: usize,
    budget: usize,
    rate: DeliveryRate,
}

pub struct Budgets([RailBudget; SERVED + 1]);

impl Default for Budgets {
    fn default() -> Self {
        Self([RailBudget { in_flight: 0, chunks: 0, budget: FIRST_BUDGET, rate: DeliveryRate::default() }; SERVED + 1])
    }
}

fn largest_chunk(rails: &[RailId]) -> usize {
    if rails.len() > 1 { LARGEST_CHUNK_ON_RAILS } else { LARGEST_CHUNK }
}

impl Budgets {
    /// In every method, `rails` are those that a transfer may use now, or [`SERVED`] alone.
    pub fn chunk_size(&self, rails: &[RailId]) -> usize {
        let smallest = rails.iter().map(|rail| self.0[*rail].budget).min().unwrap_or(0);
        1 << (smallest / CHUNKS_IN_A_BUDGET).clamp(SMALLEST_CHUNK, largest_chunk(rails)).ilog2()
    }

    pub fn total(&self, rails: &[RailId]) -> usize {
        rails.iter().map(|rail| self.0[*rail].budget).sum()
    }

    pub fn has_room(&self, rail: RailId) -> bool {
        self.0[rail].in_flight < self.0[rail].budget
    }

    pub fn bytes_in_flight(&self, rail: RailId) -> usize {
        self.0[rail].in_flight
    }

    pub fn chunks_in_flight(&self, rail: RailId) -> usize {
        self.0[rail].chunks
    }

    pub fn handle_sent(&mut self, rail: RailId, len: usize, now: Instant) -> InFlight {
        self.0[rail].chunks += 1;
        self.0[rail].in_flight += len;
        InFlight { since: now, bytes_in_flight: self.0[rail].in_flight }
    }

    pub fn handle_completed(&mut self, rail: RailId, len: usize, in_flight: InFlight, now: Instant) {
        self.release(rail, len);
        let it = &mut self.0[rail];
        it.rate.handle_arrival(in_flight, now);
        let in_time = (it.rate.bytes_per_second() * QUEUE_TIME.as_secs_f64()) as usize;
        if in_time > 0 {
            it.budget = (it.budget + len).min(in_time).clamp(CHUNKS_IN_A_BUDGET * SMALLEST_CHUNK, LARGEST_BUDGET);
        }
    }

    /// A chunk is in flight no more: it has completed, or its rail is gone.
    pub fn release(&mut self, rail: RailId, len: usize) {
        self.0[rail].chunks -= 1;
        self.0[rail].in_flight -= len;
    }

    /// Keeps each rail to its share of the window.
    pub fn limit_to(&mut self, window: u64, rails: &[RailId]) {
        for &rail in rails {
            let share = self.0[rail].rate.share_of(window, rails.iter().map(|rail| self.0[*rail].rate));
            let most = share.max(CHUNKS_IN_A_BUDGET * largest_chunk(rails));
            self.0[rail].budget = self.0[rail].budget.min(most);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// The budget of one rail that has been kept full, on a link of this rate and round trip.
    fn settled(bytes_per_second: f64, round_trip: Duration, window: u64) -> usize {
        let (mut budgets, mut now, mut posted) = (Budgets::default(), Instant::now(), VecDeque::new());
        let mut link_free_at = now;
        for _ in 0..1000 {
            budgets.limit_to(window, &[0]);
            while budgets.has_room(0) {
                let len = budgets.chunk_size(&[0]);
                link_free_at = link_free_at.max(now) + Duration::from_secs_f64(len as f64 / bytes_per_second);
                posted.push_back((link_free_at + round_trip, len, budgets.handle_sent(0, len, now)));
            }
            let (arrival, len, in_flight) = posted.pop_front().unwrap();
            now = arrival;
            budgets.handle_completed(0, len, in_flight, now);
        }
        budgets.limit_to(window, &[0]);
        budgets.total(&[0])
    }

    #[test]
    fn a_budget_follows_the_link_and_the_window() {
        let [near, far] = [1, 100].map(Duration::from_millis);
        assert_eq!(settled(125e3, near, 4 << 20), 64 << 10);
        assert_eq!(settled(10e9, near, 4 << 20), 4 << 20);
        assert!(settled(10e9, far, 16 << 20) > 15 << 20);
    }
}
