//! Walks MessagePack before it is decoded, to hold it to the limits and to give serde plain forms of JavaScript's.

use bytes::Buf;
use rmp::Marker;

use super::{ATTACHMENT, CONSTANT, Reference};

const MAX_DEPTH: usize = 64;
const MAX_ITEMS: usize = 1 << 22;
const LARGEST_EXACT_INTEGER: f64 = (1u64 << 53) as f64;
const CUT_SHORT: &str = "it is cut short";

enum Item<'a> {
    Container { children: usize },
    Extension(i8, &'a [u8]),
    Float(f64),
    Other,
}

fn take<'a>(rest: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    rest.split_off(..len)
}

fn next_item<'a>(rest: &mut &'a [u8]) -> Option<Item<'a>> {
    use Marker::*;
    let marker = Marker::from_u8(rest.try_get_u8().ok()?);
    let len = match marker {
        FixPos(_) | FixNeg(_) | Null | True | False | Reserved => 0,
        FixStr(len) | FixArray(len) | FixMap(len) => len.into(),
        U8 | I8 | FixExt1 => 1,
        U16 | I16 | FixExt2 => 2,
        U32 | I32 | F32 | FixExt4 => 4,
        U64 | I64 | F64 | FixExt8 => 8,
        FixExt16 => 16,
        Str8 | Bin8 | Ext8 => rest.try_get_u8().ok()?.into(),
        Str16 | Bin16 | Ext16 | Array16 | Map16 => rest.try_get_u16().ok()?.into(),
        Str32 | Bin32 | Ext32 | Array32 | Map32 => rest.try_get_u32().ok()? as usize,
    };
    Some(match marker {
        FixArray(_) | Array16 | Array32 => Item::Container { children: len },
        FixMap(_) | Map16 | Map32 => Item::Container { children: 2 * len },
        FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => {
            Item::Extension(rest.try_get_i8().ok()?, take(rest, len)?)
        }
        F64 => Item::Float(rest.try_get_f64().ok()?),
        _ => take(rest, len).map(|_| Item::Other)?,
    })
}

/// Shows `visit` each item with its bytes.
fn walk(
    mut rest: &[u8],
    mut visit: impl FnMut(Item<'_>, &[u8]) -> Result<(), &'static str>,
) -> Result<(), &'static str> {
    // For each open container, how many items are still to come.
    let (mut open, mut items) = (vec![1], 1);
    while let Some(left) = open.last_mut() {
        if *left == 0 {
            open.pop();
            continue;
        }
        *left -= 1;
        let start = rest;
        let item = next_item(&mut rest).ok_or(CUT_SHORT)?;
        if let Item::Container { children } = item {
            items += children;
            open.push(children);
        }
        if items > MAX_ITEMS {
            return Err("it has more than 4194304 items");
        }
        if open.len() > MAX_DEPTH + 1 {
            return Err("it is nested deeper than 64 levels");
        }
        visit(item, &start[..start.len() - rest.len()])?;
    }
    if rest.is_empty() { Ok(()) } else { Err("bytes follow its end") }
}

pub fn check_limits(packed: &[u8]) -> Result<(), &'static str> {
    walk(packed, |_, _| Ok(()))
}

/// A copy in which `undefined` is nil, -0 a float, and a whole number that JavaScript wrote as a float an integer.
pub fn normalise(packed: &[u8]) -> Result<Vec<u8>, &'static str> {
    let (mut out, mut attached) = (Vec::with_capacity(packed.len()), 0);
    walk(packed, |item, bytes| {
        match item {
            Item::Extension(CONSTANT, [0]) => out.push(Marker::Null.to_u8()),
            Item::Extension(CONSTANT, [1]) => put(&mut out, Marker::F64, (-0f64).to_be_bytes()),
            Item::Float(number) if is_wide_integer(number) => put(&mut out, Marker::I64, (number as i64).to_be_bytes()),
            Item::Extension(ATTACHMENT, data) => {
                let reference = Reference::decode(data).filter(|it| it.offset % 8 == 0 && it.offset >= attached);
                attached = reference.map(|it| it.offset + it.len).ok_or("an array is out of place")?;
                out.extend(bytes);
            }
            _ => out.extend(bytes),
        }
        Ok(())
    })?;
    Ok(out)
}

fn put(out: &mut Vec<u8>, marker: Marker, bytes: [u8; 8]) {
    out.push(marker.to_u8());
    out.extend(bytes);
}

fn is_wide_integer(number: f64) -> bool {
    let fits_32_bits = (f64::from(i32::MIN)..=f64::from(u32::MAX)).contains(&number);
    !fits_32_bits && number.fract() == 0.0 && number.abs() <= LARGEST_EXACT_INTEGER
}
