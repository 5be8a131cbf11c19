use std::collections::HashMap;
use std::fmt::Debug;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::{Array, Timestamp, decode, encode};

fn vector(name: &str) -> Bytes {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../__test__/vectors/values.json");
    let vectors: HashMap<String, String> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    (0..vectors[name].len()).step_by(2).map(|at| u8::from_str_radix(&vectors[name][at..at + 2], 16).unwrap()).collect()
}

fn bytes_of(value: &impl Serialize) -> Bytes {
    encode(value, Vec::new()).unwrap().to_bytes()
}

fn check<T: Serialize + DeserializeOwned + PartialEq + Debug>(name: &str, value: T) {
    assert_eq!(bytes_of(&value), vector(name), "{name}");
    assert_eq!(decode::<T>(vector(name)).unwrap(), value);
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Tensor {
    name: Array<u8>,
    shape: Vec<u32>,
    data: Array<f64>,
}

#[test]
fn values_are_encoded_as_javascript_encodes_them() {
    check("scalars", ((), true, 1, -200, 0.5, "żółw".to_owned()));
    check("bigint", u64::MAX);
    check("date", Timestamp(UNIX_EPOCH + Duration::from_millis(1_700_000_000_123)));
    check("buffer", Array::from(&b"abc"[..]));
    check("floats", Array::from(vec![1f32, 2.0]));
    check("tensor", Tensor { name: b"w"[..].into(), shape: vec![2], data: vec![1.0, -1.0].into() });
}

#[test]
fn the_forms_that_only_javascript_writes_are_read() {
    assert_eq!(decode::<HashMap<String, Option<u8>>>(vector("absent")).unwrap()["a"], None);
    assert!(decode::<f64>(vector("negative zero")).unwrap().is_sign_negative());
    assert_eq!(decode::<u64>(vector("wide number")).unwrap(), 1 << 40);
    assert_eq!(decode::<f64>(vector("wide number")).unwrap(), 2f64.powi(40));
}

#[test]
fn times_before_the_epoch_and_arrays_in_buffered_enums_survive() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either {
        Floats(Array<f32>, Timestamp),
        Integers(Array<i32>, Timestamp),
    }
    let value = Either::Integers(vec![7; 100_000].into(), Timestamp(UNIX_EPOCH - Duration::from_millis(1)));
    assert_eq!(decode::<Either>(bytes_of(&value)).unwrap(), value);
}

#[test]
fn an_array_of_another_type_is_refused_by_name() {
    let error = decode::<Array<f64>>(vector("floats")).unwrap_err();
    assert!(error.to_string().contains("a typed array of f64"), "{error}");
    assert!(serde_json::to_string(&Array::from(vec![1u8])).is_err());
}

#[test]
fn both_ends_hold_a_value_to_the_limits() {
    let nested = |depth| (0..depth).fold(serde_json::json!(1), |inner, _| serde_json::json!([inner]));
    assert_eq!(decode::<serde_json::Value>(bytes_of(&nested(64))).unwrap(), nested(64));
    assert!(encode(&nested(65), Vec::new()).unwrap_err().to_string().contains("deeper than 64"));
    let refusal = |packed: &[u8]| {
        decode::<IgnoredAny>([&(packed.len() as u64).to_le_bytes(), packed].concat().into()).unwrap_err().to_string()
    };
    assert!(refusal(&[0x91; 66]).contains("deeper than 64"));
    assert!(refusal(&[0xdd, 0, 0x40, 0, 0]).contains("4194304 items"));
}
