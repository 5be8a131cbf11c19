//! Lets an array's memory pass through serde uncopied. serde gives a type no way to reach the call that serializes or
//! deserializes it, so the two meet in thread-locals.

use std::cell::RefCell;

use bytes::Bytes;
use serde::{Serializer, ser};

use super::format::newtype;
use super::refusal::{Refusal, Result};
use crate::channels::Part;

/// An array with its kind, until the serializer takes it.
type Offer = Option<(u8, Part)>;

thread_local! {
    /// While a value is being written, the arrays that it has offered.
    static OFFERED: RefCell<Option<Vec<Offer>>> = const { RefCell::new(None) };
    /// While a value that has arrays is being read, its frame.
    static FRAME: RefCell<Option<Bytes>> = const { RefCell::new(None) };
}

/// Arrays may be offered while `write` runs.
pub fn collect_arrays<T>(write: impl FnOnce() -> T) -> T {
    let _restore = scopeguard::guard(OFFERED.replace(Some(Vec::new())), |outer| OFFERED.set(outer));
    write()
}

/// Sets an array aside, and serializes a reference to it. serde may buffer the reference before the serializer gets it.
pub fn offer_array<S: Serializer>(kind: u8, part: Part, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    let index = OFFERED.with_borrow_mut(|offered| {
        let offered = offered.as_mut()?;
        offered.push(Some((kind, part)));
        Some(offered.len() - 1)
    });
    let index = index.ok_or_else(|| ser::Error::custom("a weftnet array can only be part of a weftnet value"))?;
    serializer.serialize_newtype_struct(newtype::ARRAY, serde_bytes::Bytes::new(&index.to_le_bytes()))
}

pub fn take_array(reference: &[u8]) -> Result<(u8, Part)> {
    let index = reference.try_into().map(usize::from_le_bytes).ok();
    let taken = OFFERED.with_borrow_mut(|offered| offered.as_mut()?.get_mut(index?)?.take());
    taken.ok_or_else(|| Refusal::new("it refers to an array of another value"))
}

/// The frame that is being read. Cloning it costs an allocation, so it is shared only once it is seen to hold an array.
pub struct SharedFrame<'de> {
    frame: &'de Bytes,
    /// Once it is shared: the frame of the value that this one is read inside, if any.
    outer: Option<Option<Bytes>>,
}

impl<'de> SharedFrame<'de> {
    pub fn new(frame: &'de Bytes) -> Self {
        Self { frame, outer: None }
    }

    /// Lets [`slice_of_frame`] find the frame from now on.
    pub fn share(&mut self) {
        self.outer.get_or_insert_with(|| FRAME.replace(Some(self.frame.clone())));
    }
}

impl Drop for SharedFrame<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(outer) = self.outer.take() {
            FRAME.set(outer);
        }
    }
}

/// The bytes as part of the frame that is being read, or else a copy of them.
pub fn slice_of_frame(bytes: &[u8]) -> Bytes {
    let holds_them = |frame: &&Bytes| {
        let (outer, inner) = (frame.as_ptr_range(), bytes.as_ptr_range());
        outer.start <= inner.start && inner.end <= outer.end
    };
    let shared = FRAME.with_borrow(|frame| frame.as_ref().filter(holds_them).map(|frame| frame.slice_ref(bytes)));
    shared.unwrap_or_else(|| Bytes::copy_from_slice(bytes))
}
