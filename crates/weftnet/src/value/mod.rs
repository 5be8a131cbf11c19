//! What a call's request, reply or item can hold beside plain serde data.
//!
//! Any `Serialize` type is a value. Structs travel as maps, so JavaScript sees plain objects. An integer reaches it as a
//! number if it fits 32 bits, and otherwise as a bigint. Its `undefined` arrives as `None` or `()`.
//!
//! An [`Array`] or a [`Lent`] slice travels beside the value, unencoded, and is a typed array in JavaScript. A
//! [`Timestamp`] is a `Date`.
#![forbid(unsafe_code)]

mod array;
mod codec;
mod scan;
#[cfg(test)]
mod tests;
mod timestamp;

pub use array::{Array, Element, Lent, lend};
pub(crate) use codec::{HEAD_BYTES, decode, encode};
pub use timestamp::Timestamp;

const TIMESTAMP: i8 = -1;
const CONSTANT: i8 = 0;
const ATTACHMENT: i8 = 1;

/// MessagePack's extension type, as rmp-serde names it.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(rename = "_ExtStruct")]
struct Extension((i8, serde_bytes::ByteBuf));

/// What an extension says of an attachment.
#[derive(Clone, Copy)]
struct Reference {
    array_type: u8,
    offset: usize,
    len: usize,
}

impl Reference {
    fn encode(self) -> Vec<u8> {
        [&[self.array_type][..], &(self.offset as u32).to_le_bytes(), &(self.len as u32).to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let &[array_type, a, b, c, d, e, f, g, h] = bytes else { return None };
        let [offset, len] = [[a, b, c, d], [e, f, g, h]].map(|word| u32::from_le_bytes(word) as usize);
        Some(Self { array_type, offset, len })
    }
}
