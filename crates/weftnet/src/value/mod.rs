//! Values: what a call's request, reply or item holds, and what [`encode`] turns into one message.
//!
//! Any `Serialize` type is a value. It arrives equal, or is refused with its path. Structs, and maps whose keys are all strings
//! or all integers, are plain objects in JavaScript. An integer is a number there if it fits 32 bits, and otherwise a bigint.
//! JavaScript's `undefined` arrives as `None` or `()`.
//!
//! An [`Array`] or a [`Lent`] slice is a typed array in JavaScript, and is not encoded number by number. A [`Timestamp`] is a `Date`.
//! [`Map`], [`Set`] and [`ArrayBuffer`] are JavaScript's classes of those names.
#![forbid(unsafe_code)]

mod array;
mod collections;
mod deserializer;
mod format;
#[cfg(any(test, feature = "unstable-internals"))]
pub(crate) mod fuzzing;
mod handover;
mod reader;
mod refusal;
mod serializer;
#[cfg(test)]
mod tests;
mod timestamp;
mod writer;

pub use array::{Array, ArrayBuffer, Element, Lent, lend};
use bytes::Bytes;
pub use collections::{Map, Set};
pub(crate) use format::HEAD_BYTES;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use timestamp::Timestamp;

use crate::channels::Body;
use crate::{Error, ErrorKind, Result};

/// Returns a value as one self-contained message, for `send` or `publish`. The message may be stored: it carries a format
/// version, and later releases read it, in Rust and in Node.js.
///
/// ```
/// use weftnet::value::{Array, decode, encode};
///
/// let message = encode(&("step", 7, Array::from(vec![0.5f32, 1.5])))?;
/// let (name, step, weights): (String, u32, Array<f32>) = decode(message)?;
/// assert_eq!((&*name, step, &*weights), ("step", 7, &[0.5, 1.5][..]));
/// # Ok::<(), weftnet::Error>(())
/// ```
pub fn encode(value: &(impl Serialize + ?Sized)) -> Result<Bytes> {
    Ok(match encode_body(value, Vec::new())? {
        Body::Whole(bytes) => bytes,
        parts => parts.to_bytes(),
    })
}

/// Returns the value that [`encode`] made `message` from. An [`Array`] in the result shares `message` where that is aligned, and
/// is a copy otherwise. Bad bytes, and a value of another type, fail with [`InvalidInput`](ErrorKind::InvalidInput).
pub fn decode<T: DeserializeOwned>(message: impl Into<Bytes>) -> Result<T> {
    let decoded = deserializer::deserialize(&message.into());
    decoded.map(|(value, _)| value).map_err(|refusal| unreadable(ErrorKind::InvalidInput, &refusal))
}

/// Appends the value to `head`, whose length must be a multiple of 8.
pub(crate) fn encode_body(value: &(impl Serialize + ?Sized), head: Vec<u8>) -> Result<Body> {
    serializer::serialize(value, head)
        .map_err(|refusal| Error::new(ErrorKind::InvalidInput, format!("the value cannot be sent: {refusal}")))
}

/// As [`decode`], for what a peer has sent.
pub(crate) fn decode_frame<T: DeserializeOwned>(frame: Bytes) -> Result<T> {
    decode_with_footprint(&frame).map(|(value, _)| value)
}

/// Also returns about how much memory the value takes.
pub(crate) fn decode_with_footprint<T: DeserializeOwned>(frame: &Bytes) -> Result<(T, usize)> {
    deserializer::deserialize(frame).map_err(|refusal| unreadable(ErrorKind::Protocol, &refusal))
}

fn unreadable(kind: ErrorKind, refusal: &refusal::Refusal) -> Error {
    Error::new(kind, format!("a value cannot be read: {refusal}"))
}
