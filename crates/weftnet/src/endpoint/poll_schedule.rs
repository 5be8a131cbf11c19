use std::time::{Duration, Instant};

use crate::link::PollScope;

const POLLS_PER_CLOCK_READ: u32 = 64;
const FULL_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Says which polls read connection events too. That takes system calls, which a loop that never waits should seldom pay.
#[derive(Default)]
pub struct PollSchedule {
    polls: u32,
    last_full_poll: Option<Instant>,
}

impl PollSchedule {
    pub fn require_full_poll(&mut self) {
        *self = Self::default();
    }

    pub fn next_scope(&mut self) -> PollScope {
        let reads_clock = self.polls.is_multiple_of(POLLS_PER_CLOCK_READ);
        self.polls = self.polls.wrapping_add(1);
        if !reads_clock || self.last_full_poll.is_some_and(|last| last.elapsed() < FULL_POLL_INTERVAL) {
            return PollScope::Data;
        }
        self.last_full_poll = Some(Instant::now());
        PollScope::All
    }
}
