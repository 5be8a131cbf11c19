use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Debug;
use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_bytes::ByteBuf;
use serde_json::{Value, json};

use super::{Array, ArrayBuffer, Map, Set, Timestamp, decode, decode_with_footprint, encode, fuzzing};
use crate::seeded::for_each_seed;

fn vectors() -> HashMap<String, Bytes> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../__test__/vectors/values-1.json");
    let vectors: HashMap<String, String> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let bytes_of =
        |hex: &str| (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect();
    vectors.into_iter().map(|(name, hex)| (name, bytes_of(&hex))).collect()
}

fn read<T: DeserializeOwned>(name: &str) -> T {
    decode(vectors()[name].clone()).unwrap()
}

fn check<T: Serialize + DeserializeOwned + PartialEq + Debug>(name: &str, value: T) {
    assert_eq!(encode(&value).unwrap(), vectors()[name], "{name}");
    assert_eq!(read::<T>(name), value);
}

fn sent_as<T: DeserializeOwned>(value: impl Serialize) -> T {
    decode(encode(&value).unwrap()).unwrap()
}

fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(sent_as::<T>(&value), value);
}

#[track_caller]
fn is_refused<T: DeserializeOwned + Debug>(message: impl Into<Bytes>, why: &str) {
    let error = decode::<T>(message).unwrap_err().to_string();
    assert!(error.contains(why), "{error}");
}

fn message(items: &[u8]) -> Vec<u8> {
    [&[0xf7, 1], items].concat()
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Tensor {
    name: Array<u8>,
    shape: Vec<u32>,
    data: Array<f64>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Row {
    id: u32,
    ok: bool,
}

#[test]
fn format_1_is_written_and_read_as_javascript_does() {
    check("scalars", ((), true, false, 1, 63, 64, -200, 1u32 << 31, 0.5, "text".to_owned(), "x".repeat(64)));
    check("negative zero", -0.0);
    check("bigints", (u64::MAX, i64::MIN, u128::MAX, i128::MIN));
    check("date", Timestamp(UNIX_EPOCH + Duration::from_millis(1_700_000_000_123)));
    check("buffer", Array::from(&b"abc"[..]));
    check("buffer", ByteBuf::from("abc"));
    check("floats", Array::from(vec![1f32, 2.0]));
    check("tensor", Tensor { name: b"w"[..].into(), shape: vec![2], data: vec![1.0, -1.0].into() });
    check("rows", [Row { id: 0, ok: false }, Row { id: 1, ok: true }]);
    check("long array", (0..16).collect::<Vec<u8>>());
    let (map, set) = (BTreeMap::from([(7, "seven".to_owned())]), BTreeSet::from(['a']));
    check("collections", (Map(map), Set(set), ArrayBuffer(vec![1, 2].into())));
}

#[test]
fn the_forms_that_only_rust_writes_are_kept() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Animal {
        #[serde(rename = "żółw")]
        picture: char,
    }
    check("utf-8", Animal { picture: '🐢' });
    check("nested options", [None, Some(None), Some(Some(()))]);
    check("integer keys", BTreeMap::from([(7, 1), (1u64 << 32, 2)]));
    check("nanoseconds", Timestamp(UNIX_EPOCH - Duration::from_nanos(1)));
}

#[test]
fn the_forms_that_only_javascript_writes_are_read() {
    assert_eq!(read::<HashMap<String, Option<u8>>>("absent")["a"], None);
    assert_eq!((read::<u64>("wide number"), read::<f64>("wide number")), (1 << 40, 2f64.powi(40)));
    assert_eq!((read::<u8>("small bigint"), read::<i32>("negative zero")), (5, 0));
    assert_eq!([read::<String>("latin-1"), read("utf-16")], ["Größe", "żółw 🐢"]);
    is_refused::<Vec<String>>(vectors()["half a pair"].clone(), "value[0]: it is a string with half a surrogate pair");
    assert_eq!(read::<Vec<Option<u8>>>("hole"), [None, Some(1)]);
    assert_eq!(read::<Value>("null prototype"), json!({ "a": 1 }));
    assert_eq!(read::<BTreeMap<u64, u8>>("index keys"), BTreeMap::from([(7, 1)]));
    let names = |prefix| (0..150).map(|index| (format!("{prefix}{index}"), index)).collect::<BTreeMap<_, u8>>();
    assert_eq!(read::<Vec<BTreeMap<String, u8>>>("many names"), ['a', 'b', 'b', 'a'].map(names));
    type Views = (
        Array<u8>,
        ByteBuf,
        Array<i8>,
        Array<i16>,
        Array<u16>,
        Array<i32>,
        Array<u32>,
        Array<i64>,
        Array<u64>,
        Array<u8>,
    );
    let views: Views = read("views");
    assert_eq!((views.0[0], views.3[0], views.7[0], views.9[0]), (1, 1, -1, 0));
}

#[test]
fn a_number_is_given_only_to_a_type_that_can_hold_it() {
    is_refused::<u128>(encode(&-1).unwrap(), "expected u128");
    is_refused::<u8>(encode(&256).unwrap(), "expected u8");
    is_refused::<i32>(encode(&0.5).unwrap(), "expected i32");
    is_refused::<u64>(encode(&1e19).unwrap(), "expected u64");
    is_refused::<f32>(encode(&1e300).unwrap(), "beyond its range");
    is_refused::<f64>(encode(&u64::MAX).unwrap(), "expected f64");
    for key in ["07", "+7", "-0", "7.0", ""] {
        is_refused::<BTreeMap<i8, u8>>(encode(&BTreeMap::from([(key, 1)])).unwrap(), "value.keys()[0]");
    }
    assert_eq!(sent_as::<(f32, f32, f64)>((0.1, f64::INFINITY, 1u64 << 60)), (0.1, f32::INFINITY, 2f64.powi(60)));
}

#[test]
fn what_serde_buffers_is_read_back() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Integer(i64),
        Float(f64),
        Floats(Array<f32>, Timestamp),
        Integers(Array<i32>, Timestamp),
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Tagged {
        Seen { from: IpAddr, at: u64, ids: BTreeMap<u64, Option<()>> },
        Wide { id: u128 },
    }
    survives([Untagged::Float(1e10), Untagged::Float(2.0), Untagged::Integer(1 << 40)]);
    survives(Untagged::Integers(vec![7; 100_000].into(), Timestamp(UNIX_EPOCH - Duration::from_millis(1))));
    let seen = |ids| Tagged::Seen { from: [127, 0, 0, 1].into(), at: 1_700_000_000_000, ids };
    survives(seen(BTreeMap::from([(1 << 40, Some(()))])));
    // serde's buffer has no integers of 128 bits, whatever the format.
    is_refused::<Vec<Tagged>>(encode(&[Tagged::Wide { id: 5 }]).unwrap(), "value[0]: u128 is not supported");
}

#[test]
fn a_wide_whole_number_from_javascript_suits_a_buffered_integer_and_is_a_float_to_an_untyped_value() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Page {
        since: u64,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(untagged)]
    enum Query {
        Paged(Page),
        Other(Value),
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        page: Option<Page>,
    }
    let page = || Page { since: 1_700_000_000_000 };
    let item = [&[0xf1, 0x45][..], b"since", &[0xf9], &1.7e12f64.to_le_bytes(), &[0xf5]].concat();
    let all: (Query, Flattened, Value) = decode(message(&[&[0xc3][..], &item.repeat(3)].concat())).unwrap();
    assert_eq!(all, (Query::Paged(page()), Flattened { page: Some(page()) }, json!({ "since": 1.7e12 })));
    assert_eq!(sent_as::<Query>(json!({ "since": 1.7e12 })), Query::Other(json!({ "since": 1.7e12 })));
}

#[test]
fn a_field_that_tells_null_from_absent_is_read_back_beside_nested_options() {
    fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<String>>, D::Error> {
        Option::deserialize(deserializer).map(Some)
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Patch {
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        note: Option<Option<String>>,
        nested: Option<Option<String>>,
    }
    survives([None, Some(None), Some(Some("text".into()))].map(|note| Patch { note, nested: Some(None) }));
}

#[test]
fn an_array_shares_an_aligned_message_and_copies_any_other() {
    let message = encode(&(1, Array::from(vec![0.5f64; 1000]))).unwrap();
    let (_, shared): (u8, Array<f64>) = decode(message.clone()).unwrap();
    assert!(message.as_ptr_range().contains(&shared.as_ptr().cast()));
    let (_, copied): (u8, Array<f64>) = decode(Bytes::from([&[0], &message[..]].concat()).slice(1..)).unwrap();
    assert_eq!(copied, shared);
    assert_eq!(serde_json::to_value(&shared).unwrap(), serde_json::json!(vec![0.5; 1000]));
}

#[test]
fn a_refusal_names_the_cause_and_the_path() {
    let rows = encode(&json!({ "all rows": [{ "id": 1, "ok": true }, { "id": "two", "ok": true }] })).unwrap();
    is_refused::<HashMap<String, Vec<Row>>>(rows, r#"value["all rows"][1].id: invalid type: string "two""#);
    is_refused::<Array<f64>>(vectors()["floats"].clone(), "Float32Array, expected a typed array of f64");
    is_refused::<u8>(vectors()["date"].clone(), "`weftnet::value::Timestamp` or `Array` takes), expected u8");
    is_refused::<(u8, u8)>(encode(&[1, 2, 3]).unwrap(), "more items than its type takes");
    is_refused::<u8>(&b"{}"[..], "does not start as an encoded value does");
    is_refused::<u8>(vec![0xf7, 2, 0], "format version 2, and this weftnet reads version 1");
    is_refused::<u8>(message(&[1, 1]), "bytes after its end");
    is_refused::<IgnoredAny>(message(&[0xf1, 0x80, 1, 0xf5]), "a name that it has not spelled out");
    let error = decode::<u8>(encode(&"\x1b".repeat(1 << 20)).unwrap()).unwrap_err().to_string();
    assert!(error.len() < 4096 && !error.contains('\x1b'), "{error}");

    let late = Timestamp(UNIX_EPOCH + Duration::from_secs(1 << 50));
    let error = encode(&BTreeMap::from([(7, [Ok::<_, ()>(late)])])).unwrap_err().to_string();
    assert!(error.contains("value[7][0].Ok: it is a time beyond the range of a Date"), "{error}");
    assert!(encode(&Map([Map(BTreeMap::<u8, u8>::new())])).unwrap_err().to_string().contains("must hold a map"));
}

#[test]
fn both_ends_hold_a_value_to_the_limits() {
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    survives(nested(64));
    assert!(encode(&nested(65)).unwrap_err().to_string().contains("deeper than 64"));
    for level in [0xc1, 0xf4, 0xf8] {
        is_refused::<IgnoredAny>(message(&[level; 66]), "deeper than 64");
    }
    is_refused::<IgnoredAny>(message(&[0xef, 0, 0, 0x40, 0]), "4194304 items");
    let error = encode(&vec![0u8; 4 << 20]).unwrap_err().to_string();
    assert!(error.contains("4194304 items") && error.contains("weftnet::value::Array"), "{error}");

    #[derive(Debug, Deserialize)]
    struct Endless(#[allow(dead_code, reason = "it is only decoded")] Option<Box<Endless>>);
    is_refused::<Endless>(message(&[1]), "nested without end");
}

#[test]
fn the_footprint_counts_what_a_few_bytes_stand_for() {
    #[derive(Debug, Default, Deserialize)]
    #[serde(default)]
    struct Large {
        _numbers: [[u64; 32]; 32],
    }
    /// It reads a `Large`, and keeps nothing.
    #[derive(Debug, Deserialize)]
    #[serde(from = "Box<Large>")]
    struct Dropped;
    impl From<Box<Large>> for Dropped {
        fn from(_: Box<Large>) -> Self {
            Self
        }
    }
    let empty_objects = |count| encode(&vec![json!({}); count]).unwrap();
    let (rows, footprint) = decode_with_footprint::<Vec<Box<Large>>>(&empty_objects(100)).unwrap();
    assert!((1.0..1.1).contains(&(footprint as f64 / (rows.len() * size_of::<Large>()) as f64)), "{footprint}");
    is_refused::<Vec<Dropped>>(empty_objects(140_000), "past 1 GiB of memory");
}

#[test]
fn no_damage_makes_the_decoder_panic() {
    let (mut vectors, values) = (vectors().into_iter().collect::<Vec<_>>(), std::cell::Cell::new(0));
    vectors.sort();
    for_each_seed(0..20_000, |mut random| {
        let mut input = vectors[random.below(vectors.len())].1[2..].to_vec();
        for _ in 0..=random.below(3) {
            let (at, tag) = (random.below(input.len()), 0xd0 + random.below(42) as u8);
            input[at] = if random.one_in(2) { tag } else { random.below(256) as u8 };
        }
        values.set(values.get() + usize::from(fuzzing::values(&input)));
    });
    assert!((1000..19_000).contains(&values.get()), "{values:?}");
}
