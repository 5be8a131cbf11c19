//! Bytes that have arrived, on their way into a [`Block`].

use super::{Block, VolatileSlice};
use crate::Result;

/// Bytes that have arrived.
pub enum Source<'a> {
    /// They are gone after the call that shows them. The peer may be able to change them, so only a copy is parsed.
    Borrowed(VolatileSlice<'a>),
    /// As `Borrowed`, in two places: a frame's fields, and its whole payload.
    Split { fields: VolatileSlice<'a>, payload: VolatileSlice<'a> },
    /// They can be their reader's as they are.
    Kept(Block),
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
            Self::Split { fields, payload } => {
                Self::Kept(Self::Split { fields: fields.skip(skipped), payload }.into_block()?)
            }
            Self::Kept(mut block) => {
                block.skip(skipped);
                Self::Kept(block)
            }
        })
    }

    /// The bytes, where nobody else can change them.
    #[inline(always)]
    pub fn into_block(self) -> Result<Block> {
        if let Self::Kept(block) = self {
            return Ok(block);
        }
        let mut block = Block::with_capacity(self.len())?;
        self.append_to(&mut block);
        Ok(block)
    }

    #[inline]
    pub fn append_to(&self, block: &mut Block) {
        block.extend(self.bytes());
        if let Self::Split { payload, .. } = self {
            block.extend(*payload);
        }
    }
}
