//! Reads a value's items from bytes that nothing vouches for.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::format::*;
use super::refusal::{Refusal, Result};

/// A container's own items follow it.
pub enum Item<'de> {
    Null,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    WideUnsigned([u8; 16]),
    WideSigned([u8; 16]),
    Float(f64),
    Text(Cow<'de, str>),
    Bytes(&'de [u8]),
    /// A Date, or a typed array of anything but plain bytes: all of it, from its tag on.
    Tagged(&'de [u8]),
    Array(usize),
    Object,
    Map,
    Set,
    Some,
}

pub struct Reader<'de> {
    bytes: &'de [u8],
    rest: &'de [u8],
    /// By slot.
    names: SmallVec<[Cow<'de, str>; 16]>,
    spelled_names: usize,
}

fn cut_short() -> Refusal {
    Refusal::new("it is cut short")
}

impl<'de> Reader<'de> {
    /// `bytes` start with an item.
    pub fn new(bytes: &'de [u8]) -> Self {
        Self { bytes, rest: bytes, names: SmallVec::new(), spelled_names: 0 }
    }

    pub fn read_version(&mut self) -> Result<()> {
        match self.array()? {
            [MARK, VERSION] => Ok(()),
            [MARK, version] => {
                Err(Refusal::new(format!("it has format version {version}, and this weftnet reads version {VERSION}")))
            }
            _ => Err(Refusal::new("it does not start as an encoded value does")),
        }
    }

    #[inline]
    pub fn rest(&self) -> &'de [u8] {
        self.rest
    }

    #[inline]
    pub fn peek(&self) -> Result<u8> {
        self.rest.first().copied().ok_or_else(cut_short)
    }

    /// Returns whether the next tag was `tag`.
    #[inline]
    pub fn skip_if(&mut self, tag: u8) -> bool {
        self.rest.strip_prefix(&[tag]).map(|rest| self.rest = rest).is_some()
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'de [u8]> {
        self.rest.split_off(..len).ok_or_else(cut_short)
    }

    #[inline]
    fn array<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        let (array, rest) = self.rest.split_first_chunk().ok_or_else(cut_short)?;
        self.rest = rest;
        Ok(*array)
    }

    #[inline]
    fn len(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.array()?) as usize)
    }

    // The next three take the commonest items without making an `Item`, and leave any other item unread.

    #[inline]
    pub fn try_narrow_integer(&mut self) -> Option<i32> {
        let (number, rest) = match *self.rest {
            [tag @ SMALL_INTEGER..SHORT_LATIN_1, ref rest @ ..] => (tag.into(), rest),
            [INT_32, a, b, c, d, ref rest @ ..] => (i32::from_le_bytes([a, b, c, d]), rest),
            _ => return None,
        };
        self.rest = rest;
        Some(number)
    }

    #[inline]
    pub fn try_float(&mut self) -> Option<f64> {
        let (bytes, rest) = self.rest.strip_prefix(&[FLOAT_64])?.split_first_chunk()?;
        self.rest = rest;
        Some(f64::from_le_bytes(*bytes))
    }

    /// A short ASCII string, or where `is_key` a reference to a name that needed no converting.
    #[inline]
    pub fn try_short_text(&mut self, is_key: bool) -> Option<&'de str> {
        let (text, rest) = match *self.rest {
            [tag @ SHORT_LATIN_1..LOW_NAME, ref rest @ ..] => {
                let (bytes, rest) = rest.split_at_checked((tag - SHORT_LATIN_1).into())?;
                (str::from_utf8(bytes).ok().filter(|text| text.is_ascii())?, rest)
            }
            [tag @ LOW_NAME..SHORT_ARRAY, ref rest @ ..] if is_key => {
                match self.names.get(usize::from(tag - LOW_NAME))? {
                    Cow::Borrowed(name) => (*name, rest),
                    Cow::Owned(_) => return None,
                }
            }
            _ => return None,
        };
        self.rest = rest;
        Some(text)
    }

    pub fn item(&mut self) -> Result<Item<'de>> {
        let (start, [tag]) = (self.rest, self.array()?);
        Ok(match tag {
            SMALL_INTEGER..SHORT_LATIN_1 => Item::Unsigned(tag.into()),
            SHORT_LATIN_1..LOW_NAME | LATIN_1 | UTF_16 | UTF_8 => Item::Text(self.text(tag)?),
            SHORT_ARRAY..BINARY => Item::Array((tag - SHORT_ARRAY).into()),
            BINARY..UNDEFINED => self.binary(tag - BINARY, start)?,
            UNDEFINED | NULL | HOLE => Item::Null,
            FALSE | TRUE => Item::Bool(tag == TRUE),
            INT_32 => signed(i32::from_le_bytes(self.array()?).into()),
            UINT_32 => Item::Unsigned(u32::from_le_bytes(self.array()?).into()),
            FLOAT_64 | WHOLE_FLOAT_64 => Item::Float(f64::from_le_bytes(self.array()?)),
            INT_64 => signed(i64::from_le_bytes(self.array()?)),
            UINT_64 => Item::Unsigned(u64::from_le_bytes(self.array()?)),
            INT_128 => Item::WideSigned(self.array()?),
            UINT_128 => Item::WideUnsigned(self.array()?),
            DATE => self.take(DATE_BYTES).map(|_| Item::Tagged(&start[..1 + DATE_BYTES]))?,
            ARRAY => Item::Array(self.len()?),
            OBJECT | NULL_PROTOTYPE_OBJECT => Item::Object,
            MAP => Item::Map,
            SET => Item::Set,
            SOME => Item::Some,
            _ => return Err(Refusal::new(format!("it has the tag {tag:#04x} where an item should be"))),
        })
    }

    /// As [`Self::item`], where an object has a key.
    #[inline]
    pub fn key(&mut self) -> Result<Item<'de>> {
        let slot = match self.peek()? {
            LOW_NAME..SHORT_ARRAY => self.array::<1>()?[0] - LOW_NAME,
            HIGH_NAME => self.array::<2>()?[1],
            NEW_NAME => return self.new_name().map(Item::Text),
            _ => return self.item(),
        };
        let name = self.names.get(usize::from(slot)).cloned().map(Item::Text);
        name.ok_or_else(|| Refusal::new("it refers to a name that it has not spelled out"))
    }

    fn new_name(&mut self) -> Result<Cow<'de, str>> {
        let ([_, tag], before) = (self.array()?, self.rest.len());
        let name = self.text(tag)?;
        if before - self.rest.len() > size_of::<u32>() + LONGEST_NAME_BYTES {
            return Err(Refusal::new("it has a name that is too long"));
        }
        match self.names.get_mut(self.spelled_names % NAME_SLOTS) {
            Some(slot) => slot.clone_from(&name),
            None => self.names.push(name.clone()),
        }
        self.spelled_names += 1;
        Ok(name)
    }

    /// The key that was read when `at` was left. It serves an error's path, so a later name in its slot does no harm.
    pub fn key_at(&mut self, at: &'de [u8]) -> Result<Item<'de>> {
        self.rest = at;
        self.key()
    }

    #[inline]
    fn text(&mut self, tag: u8) -> Result<Cow<'de, str>> {
        let len = match tag {
            SHORT_LATIN_1..LOW_NAME => (tag - SHORT_LATIN_1).into(),
            LATIN_1 | UTF_16 | UTF_8 => self.len()?,
            _ => return Err(Refusal::new("it has a name that is no string")),
        };
        match (tag, self.take(len)?) {
            (UTF_16, bytes) => of_utf_16(bytes).map(Cow::Owned),
            (_, bytes) if tag == UTF_8 || bytes.is_ascii() => {
                str::from_utf8(bytes).map(Cow::Borrowed).map_err(Refusal::new)
            }
            (_, bytes) => Ok(bytes.iter().copied().map(char::from).collect()),
        }
    }

    fn binary(&mut self, kind: u8, start: &'de [u8]) -> Result<Item<'de>> {
        let (_, element_len) =
            BINARY_KINDS.get(usize::from(kind)).ok_or_else(|| Refusal::new("it is an unknown kind of array"))?;
        let len = self.len()?;
        self.take((self.bytes.len() - self.rest.len()).wrapping_neg() % 8)?;
        let bytes = self.take(len)?;
        if !len.is_multiple_of(*element_len) {
            return Err(Refusal::new("it is an array that ends inside an element"));
        }
        Ok(if holds_plain_bytes(kind) {
            Item::Bytes(bytes)
        } else {
            Item::Tagged(&start[..start.len() - self.rest.len()])
        })
    }
}

#[inline]
pub fn signed(number: i64) -> Item<'static> {
    u64::try_from(number).map_or(Item::Signed(number), Item::Unsigned)
}

fn of_utf_16(bytes: &[u8]) -> Result<String> {
    let (units, []) = bytes.as_chunks() else {
        return Err(Refusal::new("it is a string that ends inside a character"));
    };
    let mut text = String::with_capacity(bytes.len());
    for character in char::decode_utf16(units.iter().copied().map(u16::from_le_bytes)) {
        text.push(character.map_err(|_| Refusal::new("it is a string with half a surrogate pair"))?);
    }
    Ok(text)
}

/// Adds a map's entry to the path, by its key if that can be shown.
pub fn at_entry(refusal: Refusal, key: Result<Item<'_>>, index: usize) -> Refusal {
    match key {
        Ok(Item::Text(key)) => refusal.at_key(&key),
        Ok(Item::Unsigned(key)) => refusal.at_index(key),
        Ok(Item::Signed(key)) => refusal.at_index(key),
        _ => refusal.at_entry("values", index),
    }
}
