//! How a value is laid out. `docs/values.md` specifies it. Users store what `encode` returns, so a change here needs a new version.

use super::refusal::{Refusal, Result};

/// No UTF-8 text has this byte, so text is never mistaken for a value.
pub const MARK: u8 = 0xf7;
pub const VERSION: u8 = 1;
/// What a typed array that is the whole value has before its bytes.
pub const HEAD_BYTES: usize = 8;

// Each of the first five tags starts a range of tags, and a tag's place in its range is a number.
pub const SMALL_INTEGER: u8 = 0x00;
pub const SHORT_LATIN_1: u8 = 0x40;
pub const LOW_NAME: u8 = 0x80;
pub const SHORT_ARRAY: u8 = 0xc0;
pub const BINARY: u8 = 0xd0;
pub const UNDEFINED: u8 = 0xe0;
pub const NULL: u8 = 0xe1;
pub const FALSE: u8 = 0xe2;
pub const TRUE: u8 = 0xe3;
pub const INT_32: u8 = 0xe4;
pub const UINT_32: u8 = 0xe5;
pub const FLOAT_64: u8 = 0xe6;
pub const INT_64: u8 = 0xe7;
pub const UINT_64: u8 = 0xe8;
pub const INT_128: u8 = 0xe9;
pub const UINT_128: u8 = 0xea;
pub const LATIN_1: u8 = 0xeb;
pub const UTF_16: u8 = 0xec;
pub const UTF_8: u8 = 0xed;
pub const DATE: u8 = 0xee;
pub const ARRAY: u8 = 0xef;
pub const HOLE: u8 = 0xf0;
pub const OBJECT: u8 = 0xf1;
pub const NULL_PROTOTYPE_OBJECT: u8 = 0xf2;
pub const MAP: u8 = 0xf3;
pub const SET: u8 = 0xf4;
pub const END: u8 = 0xf5;
pub const NEW_NAME: u8 = 0xf6;
pub const HIGH_NAME: u8 = 0xf7;
pub const SOME: u8 = 0xf8;
pub const WHOLE_FLOAT_64: u8 = 0xf9;

/// How many tags each of the first three ranges has.
pub const RANGE_SIZE: usize = 64;
pub const SHORT_ARRAYS: usize = 16;
pub const NAME_SLOTS: usize = 256;
pub const LONGEST_NAME_BYTES: usize = 128;
/// After its tag.
pub const DATE_BYTES: usize = 12;

/// By kind, JavaScript's class and the size of an element.
pub const BINARY_KINDS: [(&str, usize); 15] = [
    ("Buffer", 1),
    ("Uint8Array", 1),
    ("Uint8ClampedArray", 1),
    ("DataView", 1),
    ("Int8Array", 1),
    ("Int16Array", 2),
    ("Uint16Array", 2),
    ("Int32Array", 4),
    ("Uint32Array", 4),
    ("Float32Array", 4),
    ("Float64Array", 8),
    ("BigInt64Array", 8),
    ("BigUint64Array", 8),
    ("Float16Array", 2),
    ("ArrayBuffer", 1),
];
pub const BUFFER: u8 = 0;
pub const ARRAY_BUFFER: u8 = 14;

/// A Date is the one other item that can stand where an array is expected.
pub fn class_of(kind: u8) -> &'static str {
    BINARY_KINDS.get(usize::from(kind)).map_or("Date", |(class, _)| class)
}

pub fn holds_plain_bytes(kind: u8) -> bool {
    matches!(kind, BUFFER..=3 | ARRAY_BUFFER)
}

/// The names of the newtypes through which this module's own types tell the serializer what they are.
pub mod newtype {
    pub const ARRAY: &str = "$weftnet::Array";
    pub const DATE: &str = "$weftnet::Date";
    pub const MAP: &str = "$weftnet::Map";
    pub const SET: &str = "$weftnet::Set";
}

const MAX_DEPTH: usize = 64;
const MAX_ITEMS: usize = 1 << 22;
/// An empty Map, Set or ArrayBuffer takes several times the memory of any other item in JavaScript.
const HEAVY_ITEMS: usize = 3;

/// Holds a value to the limits on depth and items, as it is written or read.
pub struct Limits {
    depth: usize,
    items: usize,
}

impl Limits {
    pub fn new() -> Self {
        Self { depth: 0, items: 1 }
    }

    #[inline]
    pub fn count(&mut self, items: usize) -> Result<()> {
        self.items = self.items.saturating_add(items);
        if self.items <= MAX_ITEMS {
            return Ok(());
        }
        Err(Refusal::new(
            "it takes the value past 4194304 items; put numbers or bytes in a `weftnet::value::Array`, or stream it in parts",
        ))
    }

    /// For an item that has been counted once already.
    pub fn count_heavy(&mut self) -> Result<()> {
        self.count(HEAVY_ITEMS - 1)
    }

    #[inline]
    pub fn enter(&mut self, levels: usize) -> Result<()> {
        self.depth += levels;
        if self.depth <= MAX_DEPTH { Ok(()) } else { Err(Refusal::new("it is nested deeper than 64 levels")) }
    }

    #[inline]
    pub fn leave(&mut self, levels: usize) {
        self.depth -= levels;
    }
}
