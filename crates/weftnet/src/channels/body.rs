use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::Result;
use crate::memory::{self, RegionSlice, Span, Staging, VolatileSlice};
use crate::protocol::LARGE_MESSAGE;

/// Parts that are sent uncopied. The receiver fails once no body and no link uses any of them.
pub fn loans_of(slices: &[RegionSlice]) -> (Vec<Part>, oneshot::Receiver<()>) {
    let (release, released) = oneshot::channel();
    let release = Arc::new(release);
    let lend = |slice: &RegionSlice| Part::Span(slice.span().lend_with(Some(Box::new(release.clone()))));
    (slices.iter().map(lend).collect(), released)
}

#[derive(Clone, Debug)]
pub enum Part {
    Bytes(Bytes),
    /// Staged, or else lent from a region.
    Span(Span),
}

impl Part {
    pub fn bytes(&self) -> VolatileSlice<'_> {
        match self {
            Self::Bytes(bytes) => bytes[..].into(),
            Self::Span(span) => span.as_volatile(),
        }
    }
}

/// The bytes of a frame. Clones share them.
#[derive(Clone, Debug)]
pub enum Body {
    Whole(Bytes),
    /// With their length in all.
    Parts(Arc<[Part]>, usize),
}

impl Body {
    pub const EMPTY: Self = Self::Whole(Bytes::new());

    pub fn of_parts(mut parts: Vec<Part>) -> Self {
        parts.retain(|part| !part.bytes().is_empty());
        let len = parts.iter().map(|part| part.bytes().len()).sum();
        match &parts[..] {
            [] => Self::EMPTY,
            [Part::Bytes(bytes)] => Self::Whole(bytes.clone()),
            _ => Self::Parts(parts.into(), len),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Whole(bytes) => bytes.len(),
            Self::Parts(_, len) => *len,
        }
    }

    pub fn to_parts(&self) -> Vec<Part> {
        match self {
            Self::Whole(bytes) => vec![Part::Bytes(bytes.clone())],
            Self::Parts(parts, _) => parts.to_vec(),
        }
    }

    /// In one piece, which holds on to no lent memory.
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Whole(bytes) => bytes.clone(),
            Self::Parts(parts, len) => {
                let mut copy = Vec::with_capacity(*len);
                parts.iter().for_each(|part| part.bytes().append_to(&mut copy));
                copy.into()
            }
        }
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Whole(bytes.into())
    }
}

/// The bytes of a frame that is being sent. A small frame that leaves at once needs no memory of its own.
#[derive(Clone, Copy)]
pub enum BodyRef<'a> {
    Borrowed(&'a [u8]),
    Shared(&'a Body),
}

impl<'a> BodyRef<'a> {
    pub const EMPTY: Self = Self::Borrowed(&[]);

    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Shared(body) => body.len(),
        }
    }

    /// `None` if it is in parts.
    #[inline]
    pub fn as_slice(self) -> Option<&'a [u8]> {
        match self {
            Self::Borrowed(bytes) => Some(bytes),
            Self::Shared(Body::Whole(bytes)) => Some(bytes),
            Self::Shared(Body::Parts(..)) => None,
        }
    }

    #[inline]
    pub fn has_lent(self) -> bool {
        let is_lent = |part: &Part| matches!(part, Part::Span(span) if !span.is_library_owned());
        matches!(self, Self::Shared(Body::Parts(parts, _)) if parts.iter().any(is_lent))
    }

    /// A copy that holds on to no lent memory, and that links send from as it is.
    pub fn stage(self, staging: &Arc<Staging>) -> Result<Body> {
        let spans = match self {
            _ if self.len() < LARGE_MESSAGE => return Ok(Body::Whole(self.to_body().to_bytes())),
            Self::Borrowed(bytes) => staging.stage(&[memory::Part::Copied(bytes.into())])?,
            Self::Shared(body) => staging
                .stage(&body.to_parts().iter().map(|part| memory::Part::Copied(part.bytes())).collect::<Vec<_>>())?,
        };
        Ok(Body::of_parts(spans.into_iter().map(Part::Span).collect()))
    }

    pub fn to_body(self) -> Body {
        match self {
            Self::Borrowed(bytes) => Body::Whole(Bytes::copy_from_slice(bytes)),
            Self::Shared(body) => body.clone(),
        }
    }
}

impl<'a> From<&'a Body> for BodyRef<'a> {
    fn from(body: &'a Body) -> Self {
        Self::Shared(body)
    }
}

impl<'a> From<&'a [u8]> for BodyRef<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Borrowed(bytes)
    }
}
