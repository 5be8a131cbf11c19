//! Fits a send's parts to what a device gathers and registers.

use std::sync::Arc;

use crate::Result;
use crate::fabric::{Domain, MAX_PARTS, Parts};
use crate::memory::{SharedCache, Span, Staging};

/// The registered buffers of one send. There are no more than the device gathers.
pub fn gather(parts: &[&Span], domain: &Arc<Domain>, cache: &SharedCache) -> Result<Parts<Span>> {
    let filled = parts.iter().copied().filter(|part| !part.is_empty()).take(MAX_PARTS);
    // A raw message cannot be cut in two, but its parts can be, while there is room for more.
    let limits = &domain.limits;
    let mut cuts_left = if limits.pins_memory { limits.parts.saturating_sub(filled.clone().count()) } else { 0 };
    let mut gathered = Parts::new();
    for mut part in filled.cloned() {
        while cuts_left > 0 && part.len_in_one_granule() < part.len() {
            let front = part.split_to(part.len_in_one_granule());
            gathered.push(cache.register(domain, front)?);
            cuts_left -= 1;
        }
        gathered.push(cache.register(domain, part)?);
    }
    // An empty message keeps one empty part, which must be a pool's.
    if let Some(&first) = parts.first().filter(|_| gathered.is_empty()) {
        gathered.push(cache.register(domain, first.clone())?);
    }
    Ok(gathered)
}

/// For a device that cannot gather so many parts: a copy of them all, which must fit one staging buffer.
pub fn join<'a>(parts: impl Iterator<Item = &'a Span> + Clone, staging: &Arc<Staging>) -> Result<Span> {
    let mut whole = staging.take(parts.clone().map(Span::len).sum())?;
    whole.as_volatile_mut().fill_from_all(parts.map(Span::as_volatile));
    Ok(whole.freeze())
}
