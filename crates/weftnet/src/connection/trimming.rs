//! Tells when a connection has been idle, so that its memory can go back to the system until it is busy again.

/// A connection that moves less than this between two surveys is idle.
const IDLE_BYTES: u64 = 64 << 10;
/// One that has moved less than this since it was last trimmed has little to give back.
const WORTH_TRIMMING: u64 = 256 << 10;

/// The bytes that a connection had moved at the last survey, and when it was last trimmed.
#[derive(Default)]
pub struct Usage {
    at_survey: u64,
    at_trim: u64,
}

impl Usage {
    /// Call this every few seconds, with the bytes that have moved so far. Returns whether the connection is to be trimmed now.
    pub fn survey(&mut self, moved: u64) -> bool {
        let is_due = moved - self.at_survey < IDLE_BYTES && moved - self.at_trim >= WORTH_TRIMMING;
        self.at_survey = moved;
        if is_due {
            self.at_trim = moved;
        }
        is_due
    }
}
