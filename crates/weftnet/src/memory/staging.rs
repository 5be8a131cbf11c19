#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::Mutex;

use super::span::Owner;
use super::spares::Spares;
use super::{Memory, Pool, PoolSize, Span, SpanMut, VolatileSlice};
use crate::Result;

const SMALLEST: usize = 16 << 10;
/// Each piece of a file is one page of a link in shared memory.
const FILE: PoolSize = PoolSize { count: 128, size: 256 << 10 };

/// A part of a message.
pub enum Part<'a> {
    Copied(VolatileSlice<'a>),
    /// The send is over when this span, with every clone and part of it, has been dropped.
    Uncopied(Span),
}

impl Part<'_> {
    pub fn total_len(parts: &[Self]) -> usize {
        parts.iter().map(|part| part.bytes().len()).sum()
    }

    pub fn bytes(&self) -> VolatileSlice<'_> {
        match self {
            Self::Copied(bytes) => *bytes,
            Self::Uncopied(span) => span.as_volatile(),
        }
    }
}

/// Size-classed buffers for bytes that have no other place to wait. They keep their registrations between uses, so
/// steady traffic registers nothing.
#[derive(Default)]
pub struct Staging {
    free: Mutex<Spares<Arc<Memory>>>,
    /// If it has any, large buffers are cut from these files. A peer on this host is given each file that it is sent a
    /// piece of, and reads the piece from there. So all that is staged here must be fit for all of those peers to see.
    files: Option<Mutex<Vec<Arc<Pool>>>>,
}

impl Staging {
    pub const LARGEST: usize = 1 << 20;
    pub const FILE_BYTES: usize = FILE.count * FILE.size;
    pub const MOST_FILES: usize = 64;

    pub fn in_files() -> Self {
        Self { files: Some(Mutex::default()), ..Self::default() }
    }

    pub fn has_files(&self) -> bool {
        self.files.is_some()
    }

    /// How much memory a span of this length holds, unless it is cut from a file.
    pub fn buffer_size(len: usize) -> usize {
        len.clamp(SMALLEST, Self::LARGEST).next_power_of_two()
    }

    /// A span of `len` bytes, or of fewer if no buffer is that large.
    pub fn take(self: &Arc<Self>, len: usize) -> Result<SpanMut> {
        if let Some(mut piece) = self.take_from_file(len) {
            piece.truncate(len);
            return Ok(piece);
        }
        let size = Self::buffer_size(len);
        let kept = self.free.lock().take(size);
        let memory = kept.map_or_else(|| Memory::zeroed(size), Ok)?;
        // SAFETY: the memory is new or has left the free list, and returns only when its owner is dropped.
        Ok(unsafe { SpanMut::new(&memory, 0, len.min(size), Owner::Staging(self.clone())) })
    }

    /// `None` also if the system allows no more files. Other memory costs only a copy more.
    fn take_from_file(&self, len: usize) -> Option<SpanMut> {
        let mut files = self.files.as_ref().filter(|_| len > SMALLEST)?.lock();
        // A file is retired before its pieces are freed, so it is asked afterwards.
        let take = |file: &Arc<Pool>| file.take().filter(|_| !is_retired(file));
        if let Some(piece) = files.iter().find_map(take) {
            return Some(piece);
        }
        files.retain(|file| !is_spent(file));
        let file = (files.len() < Self::MOST_FILES).then(|| Pool::in_sealed_file(FILE).ok())??;
        files.push(file.clone());
        file.take()
    }

    /// The bytes of the parts, as spans to send. Neighbours that are to be copied are packed together.
    pub fn stage(self: &Arc<Self>, mut parts: &[Part<'_>]) -> Result<Vec<Span>> {
        let mut spans = Vec::new();
        loop {
            let is_copied = |part: &&Part<'_>| matches!(part, Part::Copied(_));
            let run;
            (run, parts) = parts.split_at(parts.iter().take_while(is_copied).count());
            let mut left: usize = run.iter().map(|part| part.bytes().len()).sum();
            let (mut sources, mut source) = (run.iter().map(Part::bytes), VolatileSlice::from(&[][..]));
            // Padding could double the one buffer of a shorter message.
            let mut padding = if left > Self::LARGEST { padding_for(run) } else { 0 };
            while left > 0 {
                let (mut piece, mut filled) = (self.take(padding + left)?, 0);
                piece.split_to(std::mem::take(&mut padding));
                while filled < piece.len() {
                    source = if source.is_empty() { sources.next().unwrap_or(source) } else { source };
                    let copied = piece.as_volatile_mut().skip(filled).fill(source);
                    (source, filled) = (source.skip(copied), filled + copied);
                }
                left -= filled;
                spans.push(piece.freeze());
            }
            let Some(Part::Uncopied(span)) = parts.split_off_first() else { return Ok(spans) };
            spans.push(span.clone());
        }
    }

    /// Frees the buffers and files that have not been needed since the last call.
    pub fn trim(&self) {
        let unneeded = self.free.lock().trim();
        drop(unneeded);
        let Some(files) = &self.files else { return };
        let is_unneeded = |file: &mut Arc<Pool>| file.take_fewest_available() == FILE.count || is_spent(file);
        let unneeded: Vec<_> = files.lock().extract_if(.., is_unneeded).collect();
        drop(unneeded);
    }

    pub(super) fn put_back(&self, memory: &Arc<Memory>) {
        self.free.lock().put(memory.size(), memory.clone());
    }
}

/// Where in a buffer these parts are to begin, so that the longest lines up with its copy.
fn padding_for(parts: &[Part<'_>]) -> usize {
    let mut end = 0;
    let with_offsets = parts.iter().map(Part::bytes).map(|bytes| {
        end += bytes.len();
        (bytes, end - bytes.len())
    });
    with_offsets.max_by_key(|(bytes, _)| bytes.len()).map_or(0, |(bytes, offset)| bytes.padding_to_line_up(offset))
}

/// A retired file counts towards [`Staging::MOST_FILES`] for as long as any piece of it is in use.
fn is_spent(file: &Pool) -> bool {
    is_retired(file) && file.available() == FILE.count
}

fn is_retired(file: &Pool) -> bool {
    file.memory().file().is_some_and(|file| file.is_retired())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::CACHE_LINE;

    #[test]
    fn a_message_is_staged_whole_with_its_longest_part_lined_up() {
        let source = Vec::from_iter((0..2 << 20).map(|at: usize| (at % 251) as u8));
        let aligned = &source[source.as_ptr().align_offset(CACHE_LINE)..];
        for staging in [Staging::default(), Staging::in_files()].map(Arc::new) {
            for (head, offset) in [(0, 0), (8, 0), (24, 16), (200, 56)] {
                let parts = [&source[..head], &aligned[offset..][..Staging::LARGEST], b"tail"];
                let spans = staging.stage(&parts.map(|part| Part::Copied(part.into()))).unwrap();
                assert!(spans.iter().flat_map(|span| span.as_volatile().to_vec()).eq(parts.concat()));
                assert_eq!((spans[0].offset() + head) % CACHE_LINE, offset);
            }
        }
    }
}
