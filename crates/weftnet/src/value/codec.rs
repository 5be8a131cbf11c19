//! A value's layout: a head, its MessagePack, and its attachments.

use std::cell::RefCell;
use std::fmt::Display;

use bytes::{Buf, BufMut, Bytes};
use rmp::Marker;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};

use super::scan::{check_limits, normalise};
use super::{ATTACHMENT, Extension, Reference};
use crate::channels::{Body, Part};
use crate::error::printable;
use crate::protocol::MAX_MESSAGE;
use crate::{Error, ErrorKind, Result};

pub const HEAD_BYTES: usize = 8;
/// How MessagePack starts an extension that refers to an attachment.
const REFERENCE_PREFIX: [u8; 3] = [0xc7, 9, ATTACHMENT as u8];
/// Copying a smaller array costs less than keeping track of it.
const SMALL_BYTES: usize = 2048;

#[derive(Default)]
struct Attachments {
    parts: Vec<Part>,
    /// With the padding after each.
    len: usize,
}

// serde gives a type no way to reach the call that serializes it.
thread_local! {
    static OUTGOING: RefCell<Option<Attachments>> = const { RefCell::new(None) };
    static INCOMING: RefCell<Option<Bytes>> = const { RefCell::new(None) };
}

/// Sets an array aside, and serializes a reference to it.
pub(super) fn attach<S: Serializer>(array_type: u8, part: Part, serializer: S) -> Result<S::Ok, S::Error> {
    let reference = OUTGOING.with_borrow_mut(|attachments| {
        let attachments = attachments.as_mut()?;
        let reference = Reference { array_type, offset: attachments.len, len: part.bytes().len() };
        attachments.len += reference.len.next_multiple_of(8);
        attachments.parts.push(part);
        Some(reference)
    });
    let reference = reference.ok_or_else(|| serde::ser::Error::custom("a weftnet array can only be sent in a call"))?;
    Extension((ATTACHMENT, reference.encode().into())).serialize(serializer)
}

pub(super) fn attachment(Reference { offset, len, .. }: Reference) -> Option<Bytes> {
    INCOMING.with_borrow(|all| {
        all.as_ref().filter(|all| offset + len <= all.len()).map(|all| all.slice(offset..offset + len))
    })
}

/// Appends the value to `out`, whose length must be a multiple of 8.
pub fn encode(value: &(impl Serialize + ?Sized), mut out: Vec<u8>) -> Result<Body> {
    let unsendable =
        |why: &dyn Display| Error::new(ErrorKind::InvalidInput, format!("the value cannot be sent: {why}"));
    let (head, start) = (out.len(), out.len() + HEAD_BYTES);
    out.resize(start, 0);
    let _restore = scopeguard::guard(OUTGOING.replace(Some(Attachments::default())), |outer| OUTGOING.set(outer));
    rmp_serde::encode::write_named(&mut out, value).map_err(|error| unsendable(&error))?;
    check_limits(&out[start..]).map_err(|why| unsendable(&why))?;
    let Attachments { parts, len } = OUTGOING.take().unwrap_or_default();
    if out.len() + len > MAX_MESSAGE {
        return Err(unsendable(&"it has more than 2 GiB"));
    }
    let lone_array = out[start..].strip_prefix(&REFERENCE_PREFIX).and_then(Reference::decode);
    let packed_len = if lone_array.is_some() { 0 } else { out.len() - start };
    out.truncate(start + packed_len);
    let mut head = &mut out[head..];
    head.put_u32_le(packed_len as u32);
    head.put_u32_le(lone_array.map_or(0, |reference| reference.array_type.into()));
    Ok(append_attachments(out, parts))
}

fn append_attachments(mut out: Vec<u8>, attachments: Vec<Part>) -> Body {
    let (mut parts, mut len) = (Vec::new(), out.len());
    for attachment in attachments {
        out.put_bytes(0, len.next_multiple_of(8) - len);
        len = len.next_multiple_of(8) + attachment.bytes().len();
        if attachment.bytes().len() <= SMALL_BYTES {
            attachment.bytes().append_to(&mut out);
        } else {
            parts.extend([Part::Bytes(std::mem::take(&mut out).into()), attachment]);
        }
    }
    parts.push(Part::Bytes(out.into()));
    Body::of_parts(parts)
}

/// Its arrays share the bytes.
pub fn decode<T: DeserializeOwned>(mut bytes: Bytes) -> Result<T> {
    let unreadable = |why: &dyn Display| {
        Error::new(ErrorKind::Protocol, format!("a value cannot be read: {}", printable(&why.to_string())))
    };
    let (packed_len, array_type) = (bytes.try_get_u32_le()? as usize, bytes.try_get_u32_le()?);
    let packed = if array_type == 0 {
        let packed = bytes.get(..packed_len).ok_or("it is cut short").and_then(normalise);
        bytes.advance(packed_len.next_multiple_of(8).min(bytes.len()));
        packed.map_err(|why| unreadable(&why))?
    } else {
        let reference = Reference { array_type: array_type.try_into().unwrap_or(0), offset: 0, len: bytes.len() };
        [&REFERENCE_PREFIX[..], &reference.encode()].concat()
    };
    let _restore = scopeguard::guard(INCOMING.replace(Some(bytes)), |outer| INCOMING.set(outer));
    rmp_serde::from_slice(&packed).map_err(|error| match error {
        rmp_serde::decode::Error::TypeMismatch(found) => {
            unreadable(&format!("it has {} where another type is expected", describe(found)))
        }
        other => unreadable(&other),
    })
}

/// rmp-serde would name the marker.
fn describe(marker: Marker) -> &'static str {
    use Marker::*;
    match marker {
        Null => "null",
        True | False => "a boolean",
        FixStr(_) | Str8 | Str16 | Str32 => "a string",
        FixArray(_) | Array16 | Array32 => "an array",
        FixMap(_) | Map16 | Map32 => "an object",
        FixPos(_) | FixNeg(_) | U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 | F32 | F64 => "a number",
        _ => "binary data or a Date",
    }
}
