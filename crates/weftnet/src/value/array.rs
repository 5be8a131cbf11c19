use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use bytes::{Buf, Bytes};
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::format::{ARRAY_BUFFER, BINARY, BUFFER, class_of};
use super::handover::{offer_array, slice_of_frame};
use super::refusal::Refusal;
use crate::RegionSlice;
use crate::channels::{Body, Part, loans_of};

mod sealed {
    pub trait Element: bytemuck::Pod + Send + serde::Serialize + serde::de::DeserializeOwned {
        const KIND: u8;
    }
}

/// A number that JavaScript has a typed array for. An array of `u8` is a `Buffer` there.
pub trait Element: sealed::Element {}

macro_rules! elements {
    ($($element:ty = $kind:literal),*) => {$(
        impl sealed::Element for $element {
            const KIND: u8 = $kind;
        }
        impl Element for $element {}
    )*};
}

elements!(u8 = 0, i8 = 4, i16 = 5, u16 = 6, i32 = 7, u32 = 8, f32 = 9, f64 = 10, i64 = 11, u64 = 12);

/// Numbers that travel as one block of bytes. Clones share them, and so does a call that sends them. In any other
/// serde format it is a sequence of numbers, or bytes if the numbers are `u8`.
///
/// ```
/// let weights = weftnet::value::Array::from(vec![0.5f32, 1.5]);
/// assert_eq!(weights.iter().sum::<f32>(), 2.0);
/// ```
#[derive(Clone)]
pub struct Array<T> {
    /// Aligned for `T`, and a whole number of them.
    bytes: Bytes,
    element: PhantomData<T>,
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Element> Array<T> {
    /// Its memory.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    fn of_bytes(bytes: Bytes) -> Option<Self> {
        if bytemuck::try_cast_slice::<u8, T>(&bytes).is_ok() {
            return Some(Self { bytes, element: PhantomData });
        }
        let elements = bytes.chunks_exact(size_of::<T>());
        elements.remainder().is_empty().then(|| elements.map(bytemuck::pod_read_unaligned).collect::<Vec<T>>().into())
    }
}

impl<T: Element> From<Vec<T>> for Array<T> {
    fn from(elements: Vec<T>) -> Self {
        Self { bytes: Bytes::from_owner(Elements(elements)), element: PhantomData }
    }
}

impl<T: Element> From<&[T]> for Array<T> {
    fn from(elements: &[T]) -> Self {
        elements.to_vec().into()
    }
}

impl From<Bytes> for Array<u8> {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, element: PhantomData }
    }
}

impl<T: Element> Deref for Array<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // Only an empty one can be out of line.
        bytemuck::try_cast_slice(&self.bytes).unwrap_or_default()
    }
}

impl<T: Element + PartialEq> PartialEq for Array<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Array<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(out)
    }
}

/// serde's own buffers, as of `flatten` and tagged enums, stand between a type and its format, but keep the format's error type.
fn is_own_format<FormatError>() -> bool {
    typeid::of::<FormatError>() == std::any::TypeId::of::<Refusal>()
}

fn serialize_as<T: Element, S: Serializer>(kind: u8, part: Part, serializer: S) -> Result<S::Ok, S::Error> {
    if is_own_format::<S::Error>() {
        return offer_array(kind, part, serializer);
    }
    let bytes = Body::of_parts(vec![part]).to_bytes();
    match T::KIND {
        BUFFER => serializer.serialize_bytes(&bytes),
        _ => serializer.collect_seq(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>)),
    }
}

impl<T: Element> Serialize for Array<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serialize_as::<T, S>(T::KIND, Part::Bytes(self.bytes.clone()), serializer)
    }
}

impl<'de, T: Element> Deserialize<'de> for Array<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if is_own_format::<D::Error>() {
            deserializer.deserialize_any(ArrayVisitor(PhantomData))
        } else if T::KIND == BUFFER {
            let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?.into_vec().into();
            Ok(Self { bytes, element: PhantomData })
        } else {
            Vec::deserialize(deserializer).map(Self::from)
        }
    }
}

struct ArrayVisitor<T>(PhantomData<T>);

impl<T: Element> ArrayVisitor<T> {
    fn array<E: de::Error>(self, kind: u8, bytes: &[u8]) -> Result<Array<T>, E> {
        let array = (kind == T::KIND).then(|| slice_of_frame(bytes)).and_then(Array::of_bytes);
        array.ok_or_else(|| E::invalid_type(de::Unexpected::Other(class_of(kind)), &self))
    }
}

impl<'de, T: Element> Visitor<'de> for ArrayVisitor<T> {
    type Value = Array<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "a typed array of {}", std::any::type_name::<T>())
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Array<T>, E> {
        self.array(BUFFER, bytes)
    }

    /// The item is a tag, a length, padding and the elements.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, item: D) -> Result<Array<T>, D::Error> {
        let mut item = <&[u8]>::deserialize(item)?;
        let (tag, len) = (item.try_get_u8().unwrap_or(0), item.try_get_u32_le().unwrap_or(0));
        self.array(tag.wrapping_sub(BINARY), &item[item.len().saturating_sub(len as usize)..])
    }
}

/// Bytes that are an `ArrayBuffer` in JavaScript, and not a `Buffer`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct ArrayBuffer(pub Array<u8>);

impl Serialize for ArrayBuffer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serialize_as::<u8, S>(ARRAY_BUFFER, Part::Bytes(self.0.bytes.clone()), serializer)
    }
}

/// Part of a [`Region`](crate::Region) in a value, which is sent uncopied. It arrives as an [`Array`].
#[derive(Clone, Debug)]
pub struct Lent<T> {
    part: Part,
    element: PhantomData<T>,
}

/// Lends a slice as an array of `T`. The future is ready when the region may be written again: once the [`Lent`] has been
/// dropped, and every call that was given it has sent it or ended. Dropping the future changes nothing.
pub fn lend<T: Element>(slice: RegionSlice) -> (Lent<T>, impl Future<Output = ()> + Send) {
    let (mut loans, released) = loans_of(&[slice]);
    (Lent { part: loans.remove(0), element: PhantomData }, async { drop(released.await) })
}

impl<T: Element> Serialize for Lent<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.part.bytes().len().is_multiple_of(size_of::<T>()) {
            return Err(serde::ser::Error::custom("a lent slice ends inside an element"));
        }
        serialize_as::<T, S>(T::KIND, self.part.clone(), serializer)
    }
}
