//! serde's data model, as items.

use serde::Serialize;
use serde::ser::{self, SerializeSeq, SerializeStruct};

use super::format::*;
use super::handover::{collect_arrays, take_array};
use super::reader::{Reader, at_entry};
use super::refusal::{Refusal, Result};
use super::writer::Writer;
use crate::channels::Body;

pub fn serialize(value: &(impl Serialize + ?Sized), head: Vec<u8>) -> Result<Body> {
    let mut serializer = Serializer { writer: Writer::new(head), limits: Limits::new(), newtype: None };
    collect_arrays(|| value.serialize(&mut serializer))?;
    serializer.writer.finish()
}

struct Serializer {
    writer: Writer,
    limits: Limits,
    /// One of this module's own newtypes, whose content comes next.
    newtype: Option<&'static str>,
}

/// The variant that a container is the content of, if any. Such a variant is an object with one key.
type Variant = Option<&'static str>;

impl Serializer {
    #[inline]
    fn is_inside(&mut self, newtype: &str) -> bool {
        self.newtype.take_if(|name| *name == newtype).is_some()
    }

    /// Returns where the container's tag goes.
    #[inline]
    fn open(&mut self, variant: Variant) -> Result<usize> {
        if let Some(variant) = variant {
            self.limits.enter(1)?;
            self.limits.count(2)?;
            self.writer.tag(OBJECT);
            self.writer.name(variant);
        }
        self.limits.enter(1)?;
        Ok(self.writer.bytes.len())
    }

    #[inline]
    fn close(&mut self, variant: Variant) -> Result<()> {
        if variant.is_some() {
            self.writer.tag(END);
        }
        self.limits.leave(1 + usize::from(variant.is_some()));
        Ok(())
    }

    #[inline]
    fn open_elements(&mut self, variant: Variant, len: Option<usize>) -> Result<Elements<'_>> {
        let (tag_at, announced) = (self.open(variant)?, len.unwrap_or(0));
        self.limits.count(announced)?;
        match len {
            _ if self.is_inside(newtype::SET) => self.writer.tag(SET),
            Some(len @ ..SHORT_ARRAYS) => self.writer.tag(SHORT_ARRAY + len as u8),
            _ => self.writer.tag_and_len(ARRAY, 0),
        }
        Ok(Elements { serializer: self, variant, tag_at, announced, len: 0 })
    }

    #[inline]
    fn open_fields(&mut self, variant: Variant) -> Result<Fields<'_>> {
        self.open(variant)?;
        self.writer.tag(OBJECT);
        Ok(Fields { serializer: self, variant })
    }
}

#[inline]
fn at_variant(refusal: Refusal, variant: Variant) -> Refusal {
    variant.into_iter().fold(refusal, Refusal::at_key)
}

macro_rules! serialize_as {
    ($write:ident: $($method:ident($type:ty)),*) => {$(
        #[inline]
        fn $method(self, number: $type) -> Result<()> {
            self.writer.$write(number.into());
            Ok(())
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Serializer {
    type Ok = ();
    type Error = Refusal;
    type SerializeSeq = Elements<'a>;
    type SerializeTuple = Elements<'a>;
    type SerializeTupleStruct = Elements<'a>;
    type SerializeTupleVariant = Elements<'a>;
    type SerializeMap = Entries<'a>;
    type SerializeStruct = Fields<'a>;
    type SerializeStructVariant = Fields<'a>;

    serialize_as!(unsigned: serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64));
    serialize_as!(signed: serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64));
    serialize_as!(float: serialize_f32(f32), serialize_f64(f64));

    fn serialize_u128(self, number: u128) -> Result<()> {
        match number.try_into() {
            Ok(narrow) => self.writer.unsigned(narrow),
            Err(_) => self.writer.tagged(UINT_128, number.to_le_bytes()),
        }
        Ok(())
    }

    fn serialize_i128(self, number: i128) -> Result<()> {
        match (number.try_into(), number.try_into()) {
            (Ok(unsigned), _) => return self.serialize_u128(unsigned),
            (_, Ok(narrow)) => self.writer.signed(narrow),
            _ => self.writer.tagged(INT_128, number.to_le_bytes()),
        }
        Ok(())
    }

    #[inline]
    fn serialize_bool(self, is_true: bool) -> Result<()> {
        self.writer.tag(if is_true { TRUE } else { FALSE });
        Ok(())
    }

    fn serialize_char(self, character: char) -> Result<()> {
        self.serialize_str(character.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<()> {
        self.writer.string(text);
        Ok(())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<()> {
        if self.is_inside(newtype::ARRAY) {
            let (kind, part) = take_array(bytes)?;
            self.writer.binary(kind, part);
            return if kind == ARRAY_BUFFER { self.limits.count_heavy() } else { Ok(()) };
        }
        if !self.is_inside(newtype::DATE) {
            self.writer.begin_binary(BUFFER, bytes.len());
        }
        self.writer.bytes.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Result<()> {
        self.serialize_unit()
    }

    /// `Some` has a tag only where its content could be taken for `None`.
    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, content: &T) -> Result<()> {
        let at = self.writer.bytes.len();
        content.serialize(&mut *self)?;
        if matches!(self.writer.bytes.get(at), Some(&(NULL | SOME))) {
            let levels = self.writer.bytes.len() - at;
            self.writer.bytes.insert(at, SOME);
            self.limits.enter(levels)?;
            self.limits.leave(levels);
        }
        Ok(())
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        self.writer.tag(NULL);
        Ok(())
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result<()> {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result<()> {
        self.serialize_str(variant)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &'static str, content: &T) -> Result<()> {
        if !matches!(name, newtype::ARRAY | newtype::DATE | newtype::MAP | newtype::SET) {
            return content.serialize(self);
        }
        let at = self.writer.bytes.len();
        self.newtype = Some(name);
        content.serialize(&mut *self)?;
        match (name, self.writer.bytes.get(at)) {
            (newtype::MAP, Some(&MAP)) | (newtype::SET, Some(&SET)) | (newtype::ARRAY | newtype::DATE, _) => Ok(()),
            _ => Err(Refusal::new("a `Map` must hold a map, and a `Set` a sequence")),
        }
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        content: &T,
    ) -> Result<()> {
        let mut fields = self.open_fields(None)?;
        fields.serialize_field(variant, content)?;
        fields.end()
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Elements<'a>> {
        self.open_elements(None, len)
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<Elements<'a>> {
        self.open_elements(None, Some(len))
    }

    fn serialize_tuple_struct(self, _: &'static str, len: usize) -> Result<Elements<'a>> {
        self.open_elements(None, Some(len))
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Elements<'a>> {
        self.open_elements(Some(variant), Some(len))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Entries<'a>> {
        let (tag_at, may_be_object) = (self.open(None)?, !self.is_inside(newtype::MAP));
        self.writer.tag(OBJECT);
        let (has_only_strings, has_only_integers) = (may_be_object, may_be_object);
        Ok(Entries { serializer: self, tag_at, key_at: tag_at, len: 0, has_only_strings, has_only_integers })
    }

    #[inline]
    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Fields<'a>> {
        self.open_fields(None)
    }

    fn serialize_struct_variant(self, _: &'static str, _: u32, variant: &'static str, _: usize) -> Result<Fields<'a>> {
        self.open_fields(Some(variant))
    }
}

/// Of an array or a Set.
struct Elements<'a> {
    serializer: &'a mut Serializer,
    variant: Variant,
    tag_at: usize,
    announced: usize,
    len: usize,
}

impl SerializeSeq for Elements<'_> {
    type Ok = ();
    type Error = Refusal;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, element: &T) -> Result<()> {
        if self.len >= self.announced {
            self.serializer.limits.count(1)?;
        }
        element
            .serialize(&mut *self.serializer)
            .map_err(|refusal| at_variant(refusal.at_index(self.len), self.variant))?;
        self.len += 1;
        Ok(())
    }

    #[inline]
    fn end(self) -> Result<()> {
        let Serializer { writer, limits, .. } = self.serializer;
        match writer.bytes[self.tag_at] {
            ARRAY => writer.bytes[self.tag_at + 1..][..4].copy_from_slice(&(self.len as u32).to_le_bytes()),
            SET => limits.count_heavy().map(|()| writer.tag(END))?,
            _ if self.len == self.announced => {}
            _ => return Err(Refusal::new(format!("it announced {} elements, and has {}", self.announced, self.len))),
        }
        self.serializer.close(self.variant)
    }
}

macro_rules! serialize_as_sequence {
    ($($trait:ident::$method:ident),*) => {$(
        impl ser::$trait for Elements<'_> {
            type Ok = ();
            type Error = Refusal;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, element: &T) -> Result<()> {
                SerializeSeq::serialize_element(self, element)
            }

            #[inline]
            fn end(self) -> Result<()> {
                SerializeSeq::end(self)
            }
        }
    )*};
}

serialize_as_sequence!(
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field
);

/// Of a struct.
struct Fields<'a> {
    serializer: &'a mut Serializer,
    variant: Variant,
}

impl SerializeStruct for Fields<'_> {
    type Ok = ();
    type Error = Refusal;

    #[inline]
    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, field: &T) -> Result<()> {
        self.serializer.writer.name(name);
        let written = self.serializer.limits.count(2).and_then(|()| field.serialize(&mut *self.serializer));
        written.map_err(|refusal| at_variant(refusal.at_key(name), self.variant))
    }

    #[inline]
    fn end(self) -> Result<()> {
        self.serializer.writer.tag(END);
        self.serializer.close(self.variant)
    }
}

impl ser::SerializeStructVariant for Fields<'_> {
    type Ok = ();
    type Error = Refusal;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, field: &T) -> Result<()> {
        SerializeStruct::serialize_field(self, name, field)
    }

    fn end(self) -> Result<()> {
        SerializeStruct::end(self)
    }
}

/// Of a map. It is an object if no two of its keys could become the same property, and otherwise a Map.
struct Entries<'a> {
    serializer: &'a mut Serializer,
    tag_at: usize,
    key_at: usize,
    len: usize,
    has_only_strings: bool,
    has_only_integers: bool,
}

impl ser::SerializeMap for Entries<'_> {
    type Ok = ();
    type Error = Refusal;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.serializer.limits.count(2)?;
        self.key_at = self.serializer.writer.bytes.len();
        key.serialize(&mut *self.serializer).map_err(|refusal| refusal.at_entry("keys", self.len))?;
        let tag = self.serializer.writer.bytes.get(self.key_at).copied().unwrap_or(NULL);
        self.has_only_strings &= matches!(tag, SHORT_LATIN_1..LOW_NAME | LATIN_1 | UTF_8);
        self.has_only_integers &= matches!(tag, SMALL_INTEGER..SHORT_LATIN_1 | INT_32 | UINT_32 | INT_64..=UINT_128);
        Ok(())
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        value.serialize(&mut *self.serializer).map_err(|refusal| {
            at_entry(refusal, Reader::new(&self.serializer.writer.bytes[self.key_at..]).item(), self.len)
        })?;
        self.len += 1;
        Ok(())
    }

    fn end(self) -> Result<()> {
        if !self.has_only_strings && !self.has_only_integers {
            self.serializer.writer.bytes[self.tag_at] = MAP;
            self.serializer.limits.count_heavy()?;
        }
        self.serializer.writer.tag(END);
        self.serializer.close(None)
    }
}
