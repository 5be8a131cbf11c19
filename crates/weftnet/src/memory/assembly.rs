//! Fills a [`Block`] with received bytes: at once, or later, when the engine's lock has been let go.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::{Block, VolatileSlice};
use crate::Result;

/// Bytes that have arrived.
pub enum Source<'a> {
    /// They are to be copied now. The peer may be able to change them, so only a copy is parsed.
    Borrowed(VolatileSlice<'a>),
    /// As `Borrowed`, in two places: a frame's fields, and its whole payload.
    Split { fields: VolatileSlice<'a>, payload: VolatileSlice<'a> },
    /// They are to be copied later. Until then they keep their buffer.
    Deferred(Piece),
    /// They can be their reader's as they are.
    Kept(Block),
}

/// The tail of a block.
#[derive(Debug)]
pub struct Piece {
    pub block: Block,
    pub start: usize,
}

impl Piece {
    fn bytes(&self) -> VolatileSlice<'_> {
        self.block[self.start..].into()
    }
}

impl Source<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes().len() + if let Self::Split { payload, .. } = self { payload.len() } else { 0 }
    }

    /// If they are split, only the fields.
    #[inline(always)]
    pub fn bytes(&self) -> VolatileSlice<'_> {
        match self {
            Self::Borrowed(bytes) | Self::Split { fields: bytes, .. } => *bytes,
            Self::Deferred(piece) => piece.bytes(),
            Self::Kept(block) => block[..].into(),
        }
    }

    /// The last `len` of [`Self::bytes`], and all that follows them.
    #[inline]
    pub fn into_tail(self, len: usize) -> Result<Self> {
        let skipped = self.bytes().len() - len;
        Ok(match self {
            Self::Borrowed(bytes) => Self::Borrowed(bytes.skip(skipped)),
            Self::Split { payload, .. } if len == 0 => Self::Borrowed(payload),
            Self::Split { fields, payload } => Self::Split { fields: fields.skip(skipped), payload }.into_private()?,
            Self::Deferred(Piece { block, start }) => Self::Deferred(Piece { block, start: start + skipped }),
            Self::Kept(mut block @ Block::Received(_)) => {
                if let Block::Received(buffer) = &mut block {
                    buffer.split_to(skipped);
                }
                Self::Kept(block)
            }
            Self::Kept(block) if skipped > 0 => Self::Deferred(Piece { block, start: skipped }),
            whole => whole,
        })
    }

    /// The same bytes, where nobody else can change them.
    #[inline(always)]
    pub fn into_private(self) -> Result<Self> {
        let (front, back) = match self {
            Self::Borrowed(bytes) => (bytes, bytes.take(0)),
            Self::Split { fields, payload } => (fields, payload),
            private => return Ok(private),
        };
        let mut block = Block::with_capacity(front.len() + back.len())?;
        block.extend(front);
        if !back.is_empty() {
            block.extend(back);
        }
        Ok(Self::Kept(block))
    }
}

/// Pieces that are still to be appended to a block. Any thread may do that, and needs no other lock.
#[derive(Debug)]
pub struct DeferredCopy {
    /// It is locked for as long as pieces are being copied.
    block: Mutex<Block>,
    pieces: Mutex<VecDeque<Piece>>,
}

impl DeferredCopy {
    fn block_if_done(&self) -> Option<MutexGuard<'_, Block>> {
        self.block.try_lock().filter(|_| self.pieces.lock().is_empty())
    }

    /// When this returns, every piece so far has been copied, and has let go of its buffer.
    pub fn run(&self) {
        let mut block = self.block.lock();
        let next = || self.pieces.lock().pop_front();
        while let Some(piece) = next() {
            block.extend(piece.bytes());
        }
    }
}

/// A block that is being filled.
#[derive(Debug)]
pub enum Assembly {
    Ready(Block),
    Deferred(Arc<DeferredCopy>),
}

impl Assembly {
    pub fn with_capacity(capacity: usize) -> Result<Self> {
        Block::with_capacity(capacity).map(Self::Ready)
    }

    /// A copy that it defers is added to `copies`.
    pub fn of(source: Source<'_>, copies: &mut Vec<Arc<DeferredCopy>>) -> Result<Self> {
        if let Source::Kept(block) = source {
            return Ok(Self::Ready(block));
        }
        let mut assembly = Self::with_capacity(source.len())?;
        assembly.append(source, copies);
        Ok(assembly)
    }

    /// A copy that it defers is added to `copies`.
    pub fn append(&mut self, source: Source<'_>, copies: &mut Vec<Arc<DeferredCopy>>) {
        let piece = match (&mut *self, source) {
            (_, Source::Split { fields, payload }) => {
                self.append(Source::Borrowed(fields), copies);
                return self.append(Source::Borrowed(payload), copies);
            }
            (_, Source::Deferred(piece)) => piece,
            (_, Source::Kept(block)) => Piece { block, start: 0 },
            (Self::Ready(block), Source::Borrowed(bytes)) => return block.extend(bytes),
            (Self::Deferred(copy), Source::Borrowed(bytes)) => match copy.block_if_done() {
                Some(mut block) => return block.extend(bytes),
                // They must not overtake the pieces that wait.
                None => Piece { block: bytes.to_vec().into(), start: 0 },
            },
        };
        let copy = match self {
            Self::Ready(block) => {
                Arc::new(DeferredCopy { block: std::mem::take(block).into(), pieces: Mutex::default() })
            }
            Self::Deferred(copy) => copy.clone(),
        };
        copy.pieces.lock().push_back(piece);
        copies.push(copy.clone());
        *self = Self::Deferred(copy);
    }

    /// Whether [`Self::finish`] would neither copy nor wait.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Ready(_) => true,
            Self::Deferred(copy) => copy.block_if_done().is_some(),
        }
    }

    pub fn finish(self) -> Block {
        match self {
            Self::Ready(block) => block,
            Self::Deferred(copy) => {
                copy.run();
                std::mem::take(&mut copy.block.lock())
            }
        }
    }

    /// Undoes [`Self::of`]. A copy that has not begun is called off.
    pub fn into_source(self) -> Source<'static> {
        let uncopied = match &self {
            Self::Ready(_) => None,
            Self::Deferred(copy) => copy.pieces.lock().pop_front(),
        };
        uncopied.map_or_else(|| Source::Kept(self.finish()), Source::Deferred)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn borrowed(bytes: &[u8]) -> Source<'_> {
        Source::Borrowed(bytes.into())
    }

    fn deferred(bytes: &[u8]) -> Source<'static> {
        Source::Deferred(Piece { block: [b"head", bytes].concat().into(), start: 0 }).into_tail(bytes.len()).unwrap()
    }

    #[test]
    fn bytes_keep_their_order_whenever_they_are_copied() {
        for run_after in 0..=4 {
            let (mut assembly, mut copies) = (Assembly::with_capacity(4).unwrap(), Vec::new());
            let sources = [borrowed(b"a"), deferred(b"b"), borrowed(b"c"), deferred(b"d")];
            for (count, source) in sources.into_iter().enumerate() {
                assembly.append(source, &mut copies);
                if count == run_after {
                    copies.drain(..).for_each(|copy| copy.run());
                }
                assert_eq!(assembly.is_ready(), copies.is_empty());
            }
            assert_eq!(&assembly.finish()[..], b"abcd");
        }
    }
}
