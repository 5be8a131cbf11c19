//! Frames that arrive together are answered together, in one system call. But if all of a client's calls travel as one burst, each
//! end idles while the other works. So the first half of a long burst's answers leaves early, and the two ends overlap.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Half a burst that takes less than this is not worth a system call of its own.
const SHORTEST_HALF: Duration = Duration::from_micros(20);

/// Threads that race here change only whether some frames leave at once or at the next poll.
pub struct BurstSplitter {
    answers_to_half: AtomicUsize,
    began_at: Mutex<Instant>,
}

impl BurstSplitter {
    pub fn new() -> Self {
        Self { answers_to_half: 0.into(), began_at: Instant::now().into() }
    }

    pub fn note_burst(&self, arrivals: usize) {
        *self.began_at.lock() = Instant::now();
        self.answers_to_half.store(arrivals / 2, Relaxed);
    }

    /// Returns whether what has been packed should leave now.
    #[inline]
    pub fn note_answer(&self) -> bool {
        let Some(left) = self.answers_to_half.load(Relaxed).checked_sub(1) else { return false };
        self.answers_to_half.store(left, Relaxed);
        left == 0 && self.began_at.lock().elapsed() > SHORTEST_HALF
    }
}
