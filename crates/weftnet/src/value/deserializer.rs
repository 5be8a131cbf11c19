//! Items, as serde's data model. A number is given to a type only if the type can hold it.

use std::any::type_name;
use std::borrow::Cow;

use bytes::Bytes;
use serde::de::value::{BorrowedBytesDeserializer, CowStrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Unexpected, Visitor};

use super::format::*;
use super::handover::SharedFrame;
use super::reader::{Item, Reader, at_entry, signed};
use super::refusal::{Refusal, Result};

const LARGEST_EXACT_INTEGER: f64 = (1u64 << 53) as f64;
/// A few bytes can stand for a large struct whose fields have defaults. This bounds what a value takes beside its own bytes.
const MOST_FOOTPRINT: usize = 1 << 30;
/// A type such as `struct Chain(Option<Box<Chain>>)` can recurse for ever without reading an item.
const MOST_WRAPPERS: usize = 64;

/// Also returns about how much memory the value takes.
pub fn deserialize<T: DeserializeOwned>(frame: &Bytes) -> Result<(T, usize)> {
    let mut flat_options = Vec::new();
    loop {
        let (reader, limits, known) = (Reader::new(frame), Limits::new(), flat_options.len());
        let (frame, flat_options) = (SharedFrame::new(frame), &mut flat_options);
        let deserializer =
            Deserializer { reader, frame, limits, flat_options, footprint: 0, wrappers: 0, is_key: false };
        let outcome = deserializer.whole_value();
        if outcome.is_ok() || flat_options.len() == known {
            return outcome;
        }
    }
}

/// Whether `T` is the buffer that serde reads a tagged enum or a flattened struct into, before it knows the types of the fields.
fn is_serde_buffer<T>() -> bool {
    type_name::<T>().starts_with("serde") && type_name::<T>().contains("::content::Content")
}

struct Deserializer<'de, 'a> {
    reader: Reader<'de>,
    frame: SharedFrame<'de>,
    limits: Limits,
    /// Types that were offered `Some(None)`, and have no second level. A field that tells null from absent is written as an
    /// `Option<Option<T>>`, and often read as an `Option<T>`. Only a failure shows that, so the value is then read again.
    flat_options: &'a mut Vec<&'static str>,
    footprint: usize,
    /// Options and newtypes since the last item.
    wrappers: usize,
    /// The next item is an object's key.
    is_key: bool,
}

fn whole(float: f64) -> Option<Item<'static>> {
    (float.fract() == 0.0 && float.abs() <= LARGEST_EXACT_INTEGER).then(|| signed(float as i64))
}

/// JavaScript's objects have strings for keys. Only one spelling of a number is taken, so no two keys become one.
fn parse_key(key: &str) -> Option<Item<'static>> {
    let item = match key.parse::<u128>() {
        Ok(number) => number.try_into().map_or(Item::WideUnsigned(number.to_le_bytes()), Item::Unsigned),
        Err(_) => {
            key.parse::<i128>().ok().map(|it| it.try_into().map_or(Item::WideSigned(it.to_le_bytes()), signed))?
        }
    };
    (key == "0" || !key.strip_prefix('-').unwrap_or(key).starts_with(['0', '+'])).then_some(item)
}

impl<'de> Deserializer<'de, '_> {
    fn whole_value<T: DeserializeOwned>(mut self) -> Result<(T, usize)> {
        let len = self.reader.rest().len();
        self.reader.read_version()?;
        let value = T::deserialize(&mut self)?;
        if !self.reader.rest().is_empty() {
            return Err(Refusal::new("it has bytes after its end"));
        }
        Ok((value, len + self.footprint))
    }

    #[inline]
    fn handle_item(&mut self) {
        (self.wrappers, self.is_key) = (0, false);
    }

    #[inline]
    fn next(&mut self) -> Result<Item<'de>> {
        let is_key = self.is_key;
        self.handle_item();
        if !is_key {
            return self.reader.item();
        }
        let key = self.reader.key()?;
        if let Item::Text(name) = &key {
            // One byte stands for the whole name.
            self.footprint += name.len().min(LONGEST_NAME_BYTES);
        }
        Ok(key)
    }

    #[inline]
    fn allocate<T>(&mut self) -> Result<()> {
        self.footprint += size_of::<T>();
        if self.footprint <= MOST_FOOTPRINT {
            return Ok(());
        }
        Err(Refusal::new("it takes the value past 1 GiB of memory, beside its own bytes"))
    }

    #[inline]
    fn child<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.allocate::<S::Value>()?;
        // JavaScript's `Date.now()` must suit a `u64`, and serde's buffer would not turn a float into one.
        if self.reader.rest().first() == Some(&WHOLE_FLOAT_64) && is_serde_buffer::<S::Value>() {
            return self.buffer_as_integer(seed);
        }
        seed.deserialize(self)
    }

    fn buffer_as_integer<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        match self.next()? {
            Item::Float(float) if whole(float).is_some() && float < 0.0 => {
                seed.deserialize((float as i64).into_deserializer())
            }
            Item::Float(float) if whole(float).is_some() => seed.deserialize((float as u64).into_deserializer()),
            _ => Err(Refusal::new("it is not the whole number that it claims to be")),
        }
    }

    #[inline]
    fn wrap(&mut self) -> Result<&mut Self> {
        self.wrappers += 1;
        if self.wrappers <= MOST_WRAPPERS { Ok(self) } else { Err(Refusal::new("its type is nested without end")) }
    }

    #[inline]
    fn inside<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.limits.enter(1)?;
        let value = read(self)?;
        self.limits.leave(1);
        Ok(value)
    }

    #[inline]
    fn end_container(&mut self) -> Result<()> {
        self.reader.peek()?;
        if self.reader.skip_if(END) { Ok(()) } else { Err(too_long()) }
    }

    #[inline]
    fn visit<V: Visitor<'de>>(&mut self, item: Item<'de>, visitor: V) -> Result<V::Value> {
        match item {
            Item::Null => visitor.visit_unit(),
            Item::Bool(is_true) => visitor.visit_bool(is_true),
            Item::Unsigned(number) => visitor.visit_u64(number),
            Item::Signed(number) => visitor.visit_i64(number),
            Item::WideUnsigned(bytes) => visitor.visit_u128(u128::from_le_bytes(bytes)),
            Item::WideSigned(bytes) => visitor.visit_i128(i128::from_le_bytes(bytes)),
            Item::Float(number) => visitor.visit_f64(number),
            Item::Text(Cow::Borrowed(text)) => visitor.visit_borrowed_str(text),
            Item::Text(Cow::Owned(text)) => visitor.visit_string(text),
            Item::Bytes(bytes) => {
                self.frame.share();
                visitor.visit_borrowed_bytes(bytes)
            }
            Item::Tagged(_) => Err(Refusal::invalid_type(Unexpected::NewtypeStruct, &visitor)),
            Item::Some => self.inside(|inner| visitor.visit_some(inner)),
            Item::Array(len) => self.visit_elements(Some(len), visitor),
            Item::Set => self.limits.count_heavy().and_then(|()| self.visit_elements(None, visitor)),
            Item::Object => self.visit_entries(true, visitor),
            Item::Map => self.limits.count_heavy().and_then(|()| self.visit_entries(false, visitor)),
        }
    }

    fn visit_elements<V: Visitor<'de>>(&mut self, len: Option<usize>, visitor: V) -> Result<V::Value> {
        self.limits.count(len.unwrap_or(0))?;
        self.inside(|deserializer| {
            let mut elements = Elements { deserializer, len, index: 0 };
            let value = visitor.visit_seq(&mut elements)?;
            match len {
                Some(len) if elements.index < len => Err(too_long()),
                Some(_) => Ok(value),
                None => elements.deserializer.end_container().map(|()| value),
            }
        })
    }

    fn visit_entries<V: Visitor<'de>>(&mut self, is_object: bool, visitor: V) -> Result<V::Value> {
        self.inside(|deserializer| {
            let value = visitor.visit_map(Entries { deserializer, is_object, key_at: &[], index: 0 })?;
            deserializer.end_container().map(|()| value)
        })
    }

    #[inline]
    fn as_it_is<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let item = self.next()?;
        self.visit(item, visitor)
    }

    #[inline]
    fn text<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let Some(text) = self.reader.try_short_text(self.is_key) else { return self.as_it_is(visitor) };
        self.footprint += text.len();
        self.handle_item();
        visitor.visit_borrowed_str(text)
    }

    #[inline]
    fn integer<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let Some(number) = self.reader.try_narrow_integer() else { return self.other_integer(visitor) };
        self.handle_item();
        if number < 0 { visitor.visit_i64(number.into()) } else { visitor.visit_u64(number as u64) }
    }

    fn other_integer<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let (is_key, item) = (self.is_key, self.next()?);
        let converted = match &item {
            Item::Float(float) => whole(*float),
            Item::Text(key) if is_key => parse_key(key),
            _ => None,
        };
        self.visit(converted.unwrap_or(item), visitor)
    }

    /// A fraction is rounded to the nearest f32, as it has been to the nearest f64 already. An integer must be exact as an f64.
    #[inline]
    fn float<V: Visitor<'de>>(&mut self, is_narrow: bool, visitor: V) -> Result<V::Value> {
        let item = self.next()?;
        let unexpected = match item {
            Item::Unsigned(number) if number as f64 as u128 != number.into() => Unexpected::Unsigned(number),
            Item::Signed(number) if number as f64 as i128 != number.into() => Unexpected::Signed(number),
            Item::Float(number) if is_narrow && number.is_finite() && (number as f32).is_infinite() => {
                Unexpected::Other("a number beyond its range")
            }
            _ => return self.visit(item, visitor),
        };
        Err(Refusal::invalid_value(unexpected, &visitor))
    }
}

fn too_long() -> Refusal {
    Refusal::new("it has more items than its type takes")
}

macro_rules! deserialize_with {
    ($read:ident: $($method:ident$(($($ignored:ty),*))?),*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($(_: $ignored,)*)? visitor: V) -> Result<V::Value> {
            self.$read(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Deserializer<'de, '_> {
    type Error = Refusal;

    deserialize_with!(integer: deserialize_u8, deserialize_u16, deserialize_u32, deserialize_u64, deserialize_u128);
    deserialize_with!(integer: deserialize_i8, deserialize_i16, deserialize_i32, deserialize_i64, deserialize_i128);
    deserialize_with!(text: deserialize_char, deserialize_str, deserialize_string, deserialize_identifier);
    deserialize_with!(as_it_is: deserialize_bytes, deserialize_byte_buf, deserialize_unit, deserialize_unit_struct(&'static str));
    deserialize_with!(as_it_is: deserialize_seq, deserialize_tuple(usize), deserialize_tuple_struct(&'static str, usize));
    deserialize_with!(as_it_is: deserialize_bool, deserialize_map);
    deserialize_with!(deserialize_any: deserialize_ignored_any);

    /// A Date or a typed array is given as a newtype around its bytes, which survives when serde buffers it.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.next()? {
            Item::Tagged(bytes) => {
                self.frame.share();
                visitor.visit_newtype_struct(BorrowedBytesDeserializer::new(bytes))
            }
            item => self.visit(item, visitor),
        }
    }

    #[inline]
    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.float(true, visitor)
    }

    #[inline]
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some(number) = self.reader.try_float() else { return self.float(false, visitor) };
        self.handle_item();
        visitor.visit_f64(number)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.reader.peek()? {
            UNDEFINED | NULL | HOLE => self.next().and_then(|_| visitor.visit_none()),
            SOME if self.flat_options.contains(&type_name::<V::Value>()) => {
                self.next().and_then(|_| self.inside(|inner| inner.deserialize_option(visitor)))
            }
            SOME => self.as_it_is(visitor).inspect_err(|_| self.flat_options.push(type_name::<V::Value>())),
            _ => visitor.visit_some(self.wrap()?),
        }
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        if name == newtype::DATE { self.deserialize_any(visitor) } else { visitor.visit_newtype_struct(self.wrap()?) }
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(self, _: &'static str, _: &[&str], visitor: V) -> Result<V::Value> {
        // It may be in a box, which is all that its container has counted.
        self.allocate::<V::Value>()?;
        self.as_it_is(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &'static str, _: &[&str], visitor: V) -> Result<V::Value> {
        match self.next()? {
            Item::Text(variant) => visitor.visit_enum(CowStrDeserializer::new(variant)),
            Item::Object => self.inside(|deserializer| {
                let entries = Entries { deserializer, is_object: true, key_at: &[], index: 0 };
                let value = visitor.visit_enum(de::value::MapAccessDeserializer::new(entries))?;
                deserializer.end_container().map(|()| value)
            }),
            item => self.visit(item, visitor),
        }
    }
}

/// Of an array, or of a Set if there is no length.
struct Elements<'de, 'a, 'b> {
    deserializer: &'b mut Deserializer<'de, 'a>,
    len: Option<usize>,
    index: usize,
}

impl<'de> de::SeqAccess<'de> for Elements<'de, '_, '_> {
    type Error = Refusal;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        match self.len {
            Some(len) if self.index == len => return Ok(None),
            Some(_) => {}
            None if self.deserializer.reader.peek()? == END => return Ok(None),
            None => self.deserializer.limits.count(1)?,
        }
        let element = self.deserializer.child(seed).map_err(|refusal| refusal.at_index(self.index))?;
        self.index += 1;
        Ok(Some(element))
    }

    /// No element has less than a byte, so a length that is only claimed reserves nothing.
    fn size_hint(&self) -> Option<usize> {
        self.len.map(|len| (len - self.index).min(self.deserializer.reader.rest().len()))
    }
}

/// Of an object or a Map.
struct Entries<'de, 'a, 'b> {
    deserializer: &'b mut Deserializer<'de, 'a>,
    is_object: bool,
    /// What was left when the last key was next.
    key_at: &'de [u8],
    index: usize,
}

impl<'de> de::MapAccess<'de> for Entries<'de, '_, '_> {
    type Error = Refusal;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.deserializer.reader.peek()? == END {
            return Ok(None);
        }
        self.deserializer.limits.count(2)?;
        (self.key_at, self.deserializer.is_key) = (self.deserializer.reader.rest(), self.is_object);
        self.deserializer.child(seed).map(Some).map_err(|refusal| refusal.at_entry("keys", self.index))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let value = self.deserializer.child(seed);
        self.index += 1;
        value.map_err(|refusal| at_entry(refusal, self.deserializer.reader.key_at(self.key_at), self.index - 1))
    }
}
