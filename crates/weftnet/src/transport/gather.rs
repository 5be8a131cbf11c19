//! Fits a send's parts to what a device gathers and registers.

use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::Result;
use crate::fabric::{Limits, MAX_PARTS};
use crate::memory::{Span, Staging};

/// The buffers of one send. There are no more than the device gathers.
pub fn gather(parts: &[&Span], limits: &Limits) -> ArrayVec<Span, MAX_PARTS> {
    let filled = parts.iter().copied().filter(|part| !part.is_empty());
    let mut gathered: ArrayVec<_, MAX_PARTS> = filled.take(MAX_PARTS).cloned().collect();
    if gathered.is_empty() {
        // An empty message keeps one empty part, which must be a pool's.
        gathered.extend(parts.first().copied().cloned());
    }
    // A raw message cannot be cut in two, but its parts can be, while there is room for more.
    let mut index = 0;
    while limits.pins_memory
        && gathered.len() < limits.parts
        && let Some(part) = gathered.get_mut(index)
    {
        if part.len_in_one_granule() < part.len() {
            let front = part.split_to(part.len_in_one_granule());
            gathered.insert(index, front);
        }
        index += 1;
    }
    gathered
}

/// The same for a device that gathers nothing: a copy of them all, which must fit one staging buffer.
pub fn join(parts: &[&Span], staging: &Arc<Staging>) -> Result<ArrayVec<Span, MAX_PARTS>> {
    let mut whole = staging.take(parts.iter().map(|part| part.len()).sum())?;
    whole.as_volatile_mut().fill_from_all(parts.iter().map(|part| part.as_volatile()));
    Ok([whole.freeze()].into_iter().collect())
}
