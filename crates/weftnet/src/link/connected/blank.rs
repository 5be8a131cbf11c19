//! Tells a posted receive buffer that tcp has begun to fill from one that it has not, which libfabric does not say.
//! tcp fills a buffer from its start, and only while its queue is being read.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use crate::memory::{SpanMut, Target};

/// It is random, so that no message begins with it.
static MARK: LazyLock<[u8; 8]> = LazyLock::new(|| RandomState::new().hash_one(()).to_ne_bytes());

/// Makes a buffer ready to post.
pub fn mark_blank(mut buffer: SpanMut) -> Target {
    buffer.as_volatile_mut().fill(MARK[..].into());
    buffer.into_target()
}

/// Gives a posted buffer's memory back to the system, unless a message has begun to arrive in it.
pub fn trim_if_blank(buffer: &Target) {
    // With io_uring, the kernel fills buffers while nobody reads the queue.
    static FILLS_ONLY_IN_READS: LazyLock<bool> = LazyLock::new(|| std::env::var_os("FI_TCP_IO_URING").is_none());
    if *FILLS_ONLY_IN_READS && is_blank(buffer) {
        buffer.discard_after(MARK.len());
    }
}

pub fn is_blank(buffer: &Target) -> bool {
    buffer.as_volatile().read_at(0) == Some(*MARK)
}
