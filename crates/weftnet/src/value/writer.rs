//! Writes a value's items. Large arrays stay where they are.

use bytes::Bytes;
use smallvec::SmallVec;

use super::format::*;
use super::refusal::{Refusal, Result};
use crate::channels::{Body, Part};
use crate::protocol::MAX_MESSAGE;

/// Most values fit, and so are allocated once.
const FIRST_CAPACITY: usize = 240;
/// Copying a smaller array costs less than keeping track of it.
const SMALL_BYTES: usize = 2048;

pub struct Writer {
    pub bytes: Vec<u8>,
    /// The arrays that are left where they are, each with its place among `bytes`.
    splices: Vec<(usize, Part)>,
    spliced_len: usize,
    /// By slot.
    names: SmallVec<[&'static str; 16]>,
    spelled_names: usize,
    last_slot: usize,
}

impl Writer {
    /// The value follows `head`.
    pub fn new(mut head: Vec<u8>) -> Self {
        head.reserve(FIRST_CAPACITY);
        head.extend([MARK, VERSION]);
        let (splices, names) = Default::default();
        Self { bytes: head, splices, spliced_len: 0, names, spelled_names: 0, last_slot: 0 }
    }

    #[inline]
    pub fn tag(&mut self, tag: u8) {
        self.bytes.push(tag);
    }

    #[inline]
    pub fn tagged<const LEN: usize>(&mut self, tag: u8, bytes: [u8; LEN]) {
        self.bytes.push(tag);
        self.bytes.extend_from_slice(&bytes);
    }

    /// A length that does not fit its four bytes makes a value that [`Self::finish`] refuses.
    #[inline]
    pub fn tag_and_len(&mut self, tag: u8, len: usize) {
        self.tagged(tag, (len as u32).to_le_bytes());
    }

    #[inline]
    pub fn unsigned(&mut self, number: u64) {
        match number {
            0..0x40 => self.tag(SMALL_INTEGER + number as u8),
            0x40..0x8000_0000 => self.tagged(INT_32, (number as u32).to_le_bytes()),
            0x8000_0000..0x1_0000_0000 => self.tagged(UINT_32, (number as u32).to_le_bytes()),
            _ => self.tagged(UINT_64, number.to_le_bytes()),
        }
    }

    #[inline]
    pub fn signed(&mut self, number: i64) {
        match (u64::try_from(number), i32::try_from(number)) {
            (Ok(unsigned), _) => self.unsigned(unsigned),
            (_, Ok(narrow)) => self.tagged(INT_32, narrow.to_le_bytes()),
            _ => self.tagged(INT_64, number.to_le_bytes()),
        }
    }

    #[inline]
    pub fn float(&mut self, number: f64) {
        self.tagged(FLOAT_64, number.to_le_bytes());
    }

    /// ASCII is Latin-1 too, which JavaScript reads faster than UTF-8.
    #[inline]
    pub fn string(&mut self, text: &str) {
        match text.is_ascii() {
            true if text.len() < RANGE_SIZE => self.tag(SHORT_LATIN_1 + text.len() as u8),
            true => self.tag_and_len(LATIN_1, text.len()),
            false => self.tag_and_len(UTF_8, text.len()),
        }
        self.bytes.extend_from_slice(text.as_bytes());
    }

    /// A struct's field or an enum's variant, which is spelled out only the first time.
    #[inline]
    pub fn name(&mut self, name: &'static str) {
        let is_next = self.names.get(self.last_slot + 1).is_some_and(|next| std::ptr::eq(*next, name));
        let slot = if is_next { Some(self.last_slot + 1) } else { self.names.iter().position(|known| *known == name) };
        match slot {
            Some(slot @ ..RANGE_SIZE) => self.tag(LOW_NAME + slot as u8),
            Some(slot) => self.tagged(HIGH_NAME, [slot as u8]),
            None => return self.spell(name),
        }
        self.last_slot = slot.unwrap_or_default();
    }

    fn spell(&mut self, name: &'static str) {
        let needs_care = name.starts_with(|first: char| first.is_ascii_digit()) || name == "__proto__";
        if name.len() <= LONGEST_NAME_BYTES && !needs_care {
            self.last_slot = self.spelled_names % NAME_SLOTS;
            self.spelled_names += 1;
            match self.names.get_mut(self.last_slot) {
                Some(slot) => *slot = name,
                None => self.names.push(name),
            }
            self.tag(NEW_NAME);
        }
        self.string(name);
    }

    /// The bytes must follow.
    pub fn begin_binary(&mut self, kind: u8, len: usize) {
        self.tag_and_len(BINARY + kind, len);
        let padding = (self.bytes.len() + self.spliced_len).wrapping_neg() % 8;
        self.bytes.extend_from_slice(&[0; 8][..padding]);
    }

    pub fn binary(&mut self, kind: u8, part: Part) {
        let len = part.bytes().len();
        self.begin_binary(kind, len);
        if len <= SMALL_BYTES {
            return part.bytes().append_to(&mut self.bytes);
        }
        self.splices.push((self.bytes.len(), part));
        self.spliced_len += len;
    }

    pub fn finish(self) -> Result<Body> {
        if self.bytes.len() + self.spliced_len > MAX_MESSAGE {
            return Err(Refusal::new("it has more than 2 GiB"));
        }
        if self.splices.is_empty() {
            return Ok(self.bytes.into());
        }
        let (written, mut parts, mut from) = (Bytes::from(self.bytes), Vec::new(), 0);
        for (at, part) in self.splices {
            parts.extend([Part::Bytes(written.slice(from..at)), part]);
            from = at;
        }
        parts.push(Part::Bytes(written.slice(from..)));
        Ok(Body::of_parts(parts))
    }
}
