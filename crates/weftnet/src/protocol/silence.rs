//! Measures how long a peer has been silent, leaving out time in which this end was not running.

use std::time::{Duration, Instant};

/// A timeout is waited out in this many parts, and a part counts once however late it is seen to end. So a process that
/// was stopped has the other parts in which to read what came meanwhile. Heartbeats come sooner than a part ends.
const PARTS: u32 = 3;
/// Two of the longest ticks that a kernel has.
const CLOCK_STEP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub struct Silence {
    heard: Instant,
    parts_passed: u32,
    part_began: Instant,
}

impl Silence {
    pub fn since(heard: Instant) -> Self {
        Self { heard, parts_passed: 0, part_began: heard }
    }

    pub fn last_heard(&self) -> Instant {
        self.heard
    }

    /// Takes a time from a coarse clock, which may be that of what was heard already.
    pub fn hear(&mut self, at: Instant) {
        if at > self.heard + CLOCK_STEP {
            *self = Self::since(at);
        }
    }

    pub fn next_timeout(&self, timeout: Duration) -> Instant {
        self.part_began + timeout / PARTS
    }

    /// Returns whether the peer has run out of time.
    pub fn handle_timeout(&mut self, timeout: Duration, now: Instant) -> bool {
        if now >= self.next_timeout(timeout) {
            self.parts_passed += 1;
            self.part_began = now;
        }
        self.parts_passed >= PARTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(9);

    /// When the peer is given up, in seconds, if each timeout is handled `late`.
    fn verdict(late: impl Fn(u32) -> u64) -> u64 {
        let start = Instant::now();
        let mut silence = Silence::since(start);
        let verdict = (0..10).find_map(|turn| {
            let due = silence.next_timeout(TIMEOUT);
            assert!(!silence.handle_timeout(TIMEOUT, due - Duration::from_millis(1)));
            let now = due + Duration::from_secs(late(turn));
            silence.handle_timeout(TIMEOUT, now).then_some(now)
        });
        (verdict.unwrap() - start).as_secs()
    }

    #[test]
    fn only_the_time_that_this_end_ran_counts_against_the_peer() {
        assert_eq!(verdict(|_| 0), 9);
        assert_eq!(verdict(|turn| if turn == 0 { 100 } else { 0 }), 109);
        assert_eq!(verdict(|_| 100), 309);
    }
}
