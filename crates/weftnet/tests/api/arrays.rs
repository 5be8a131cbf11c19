//! Arrays in serde formats other than weftnet's.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use weftnet::value::{Array, ArrayBuffer, decode, encode};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Tensor {
    weights: Array<f32>,
    mask: Array<u8>,
    raw: ArrayBuffer,
    step: u8,
}

fn tensor() -> Tensor {
    Tensor { weights: vec![0.5, -2.0].into(), mask: vec![1, 255].into(), raw: ArrayBuffer(vec![9].into()), step: 7 }
}

const TENSOR_JSON: &str = r#"{"weights":[0.5,-2.0],"mask":[1,255],"raw":[9],"step":7}"#;

fn check_formats<T: Debug + PartialEq + Serialize + DeserializeOwned>(value: T, json: &str) {
    assert_eq!(serde_json::to_string(&value).unwrap(), json);
    assert_eq!(serde_json::from_str::<T>(json).unwrap(), value);
    assert_eq!(postcard::from_bytes::<T>(&postcard::to_allocvec(&value).unwrap()).unwrap(), value);
    assert_eq!(decode::<T>(encode(&value).unwrap()).unwrap(), value);
}

#[test]
fn an_array_is_a_sequence_in_json_and_postcard() {
    check_formats(Array::from(vec![i64::MIN, 3]), "[-9223372036854775808,3]");
    check_formats(Array::from(vec![0u8, 200]), "[0,200]");
    check_formats(Array::from(vec![-1i8]), "[-1]");
    check_formats(Array::<f64>::from(vec![]), "[]");
    check_formats(tensor(), TENSOR_JSON);
    let numbers = vec![1u32, 70_000];
    assert_eq!(postcard::to_allocvec(&Array::from(&numbers[..])).unwrap(), postcard::to_allocvec(&numbers).unwrap());
    assert!(serde_json::from_str::<Array<u8>>("[256]").is_err());
}

#[test]
fn an_array_in_a_tagged_enum_keeps_to_its_format() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Whole(Tensor),
    }
    let value = Tagged::Whole(tensor());
    assert_eq!(serde_json::from_str::<Tagged>(&serde_json::to_string(&value).unwrap()).unwrap(), value);
    assert_eq!(decode::<Tagged>(encode(&value).unwrap()).unwrap(), value);
}

#[test]
fn json_that_is_written_while_a_value_is_encoded_has_its_arrays_as_numbers() {
    struct AsJson(Tensor);
    impl Serialize for AsJson {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_str(&serde_json::to_string(&self.0).unwrap())
        }
    }
    let decoded: (String, Tensor) = decode(encode(&(AsJson(tensor()), tensor())).unwrap()).unwrap();
    assert_eq!(decoded, (TENSOR_JSON.into(), tensor()));
}
