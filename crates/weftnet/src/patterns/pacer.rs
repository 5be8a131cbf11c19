//! Notices a loop that keeps the runtime's other tasks from running, such as those that let new subscribers in.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

/// How long a loop that can wait may run before it lets other tasks have their turn.
pub const LONGEST_RUN: Duration = Duration::from_millis(4);
/// How long a loop that awaits nothing may keep them waiting. Any burst that is over sooner goes through whole.
const LONGEST_BURST: Duration = Duration::from_millis(200);
/// Asking wakes a task, which would cost a busy loop too much at every step.
const ASK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
enum State {
    AnsweredAt(Instant),
    AskedAt(Instant),
    Refused,
}

/// Now and then it asks a task to answer, and sees how long that takes.
pub struct Pacer {
    state: Mutex<State>,
    asked: Notify,
}

impl Pacer {
    pub fn new() -> Self {
        Self { state: State::AnsweredAt(Instant::now()).into(), asked: Notify::new() }
    }

    /// Run this in a task of its own. It never ends.
    pub async fn answer(&self) {
        loop {
            self.asked.notified().await;
            *self.state.lock() = State::AnsweredAt(Instant::now());
        }
    }

    fn step(&self, now: Instant) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if matches!(*state, State::AnsweredAt(at) if now - at > ASK_INTERVAL) {
            *state = State::AskedAt(now);
            self.asked.notify_one();
        }
        state
    }

    /// For a loop that can wait.
    pub fn must_yield(&self, now: Instant) -> bool {
        match *self.step(now) {
            State::AnsweredAt(_) => false,
            State::AskedAt(at) => now - at > LONGEST_RUN,
            State::Refused => true,
        }
    }

    /// For a call that cannot wait, but can say no. Returns true once, after a long burst.
    pub fn must_refuse(&self, now: Instant) -> bool {
        let mut state = self.step(now);
        let is_starved = matches!(*state, State::AskedAt(at) if now - at > LONGEST_BURST);
        if is_starved {
            *state = State::Refused;
        }
        is_starved
    }
}

/// The most steps from one look at the clock to the next.
const LONGEST_STRIDE: u32 = 64;
/// The stride grows while looks are closer together than this.
const QUICK_STRIDE: Duration = Duration::from_micros(100);

/// Lets a quick loop skip the clock and the scheduler at most of its steps. A slow loop skips neither.
#[derive(Default)]
pub struct Sampler {
    /// Threads that race here skip a few steps more, which does no harm.
    skips_left: AtomicU32,
    last_look: Mutex<Option<(Instant, u32)>>,
}

impl Sampler {
    #[inline]
    pub fn may_skip(&self) -> bool {
        let left = self.skips_left.load(Relaxed);
        self.skips_left.store(left.checked_sub(1).unwrap_or_else(|| self.next_stride() - 1), Relaxed);
        left > 0
    }

    pub fn look_next(&self) {
        self.skips_left.store(0, Relaxed);
    }

    /// Looks at the clock, and says after how many steps to look again.
    pub fn next_stride(&self) -> u32 {
        let (mut last_look, now) = (self.last_look.lock(), Instant::now());
        let stride = last_look.filter(|(at, _)| now - *at < QUICK_STRIDE).map_or(1, |(_, stride)| 2 * stride);
        last_look.insert((now, stride.min(LONGEST_STRIDE))).1
    }
}
