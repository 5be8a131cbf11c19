//! Tells a posted receive buffer that tcp has begun to fill from one that it has not, which libfabric does not say.
//! tcp fills a buffer from its start, and only while its queue is being read.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use crate::memory::Span;

/// It is random, so that no message begins with it.
static MARK: LazyLock<[u8; 8]> = LazyLock::new(|| RandomState::new().hash_one(()).to_ne_bytes());

/// Call this before it is posted.
pub fn mark_blank(buffer: &Span) {
    buffer.fill(&*MARK);
}

pub fn is_blank(buffer: &Span) -> bool {
    let mut start = [0; 8];
    buffer.copy_to(&mut start);
    start == *MARK
}
