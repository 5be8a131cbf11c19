//! Feeds arbitrary bytes to the decoder of values, for the fuzz target and a property test. Nothing here may panic.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::format::{MARK, VERSION};
use super::{Array, ArrayBuffer, Map, Set, Timestamp, decode, encode};

/// It asks for each item by its type. Short names let the fuzzer find the variants.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Typed {
    A,
    B(u8, i64, u128, i128, f32, f64, char),
    C(Option<Option<Box<Typed>>>),
    D { a: Option<String>, b: Option<ByteBuf>, c: Option<IpAddr> },
    E(Vec<Typed>),
    F(BTreeMap<i128, Typed>),
    G(Map<BTreeMap<(bool, String), Typed>>),
    H(Set<BTreeSet<u64>>),
    I(Array<f32>, ArrayBuffer, Timestamp),
    J(Box<Tagged>),
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "lowercase")]
enum Tagged {
    A { a: u64, b: Option<Array<u16>> },
    B { a: Typed },
}

/// serde buffers all of it, and takes whatever each item is.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Untyped {
    Bytes(Array<u8>),
    Floats(Array<f64>),
    Time(Timestamp),
    List(Vec<Untyped>),
    Map(BTreeMap<String, Untyped>),
    #[serde(serialize_with = "as_unit")]
    Other(IgnoredAny),
}

fn as_unit<S: serde::Serializer>(_: &IgnoredAny, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_unit()
}

/// What has been read and written again must be read back, and be written the same a second time. Returns whether it was read.
fn read_back<T: Serialize + DeserializeOwned>(message: &[u8]) -> bool {
    // A value can grow past a limit as it is written: a struct may have come as an array.
    let Ok(written) = decode::<T>(message.to_vec()).and_then(|value| encode(&value)) else { return false };
    let rewritten = decode::<T>(written.clone()).and_then(|value| encode(&value));
    assert_eq!(rewritten.map_err(|error| error.to_string()), Ok(written));
    true
}

/// The input is what follows a value's version. Returns whether it is a value.
pub fn values(input: &[u8]) -> bool {
    let message = [&[MARK, VERSION], input].concat();
    read_back::<Typed>(&message) | read_back::<Untyped>(&message)
}
