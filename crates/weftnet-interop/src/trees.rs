//! Seeded values that use all of serde's data model.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use weftnet::value::{Array, ArrayBuffer, Map, Set, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tree {
    Unit,
    Narrow(bool, u8, i16, u32, i32, char),
    Wide(u64, i64, u128, i128),
    Floats {
        single: f32,
        double: f64,
    },
    Text(String),
    Bytes(ByteBuf, ArrayBuffer),
    Arrays(Array<u8>, Array<f32>, Array<i64>),
    Time(Timestamp),
    Ids(Set<BTreeSet<u64>>, Vec<i64>),
    Tagged(Tagged),
    Number(Number),
    Maybe(Option<Box<Tree>>),
    /// JavaScript has only one null, so this cannot come back from there.
    Nested(Option<Option<()>>),
    List(Vec<Tree>),
    Named(BTreeMap<String, Tree>),
    Numbered(BTreeMap<i128, Tree>),
    Keyed(BTreeMap<(bool, u8), Tree>, Map<BTreeMap<u64, ()>>),
    Flattened(Flattened),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Tagged {
    Idle,
    Seen { from: IpAddr, at: u64, weights: Array<f32> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Number {
    Integer(i64),
    Float(f64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flattened {
    first: Box<Tree>,
    #[serde(flatten)]
    rest: BTreeMap<String, u64>,
}

/// Of any width, and not nearly always of the widest.
fn wide() -> impl Strategy<Value = i128> + Clone {
    (any::<i128>(), 0..128).prop_map(|(number, shift)| number >> shift)
}

fn text() -> impl Strategy<Value = String> + Clone {
    let ascii = vec(proptest::char::range('0', 'z'), 0..70);
    prop_oneof![vec(any::<char>(), 0..70), ascii].prop_map(String::from_iter)
}

fn floats() -> impl Strategy<Value = Array<f32>> + Clone {
    prop_oneof![vec(-1e9f32..1e9, 0..4), vec(-1f32..1.0, 510..515)].prop_map(Array::from)
}

fn leaf(is_for_javascript: bool) -> impl Strategy<Value = Tree> {
    let bytes = || vec(any::<u8>(), 0..20);
    // JavaScript has no whole float of 32 bits that differs from the integer, and no time between two milliseconds.
    let (whole_floats, nanos) = if is_for_javascript { (1 << 32..1i64 << 53, 0..1u64) } else { (-5..5, 0..1_000_000) };
    let nested = proptest::option::of(proptest::option::of(Just(())));
    prop_oneof![
        Just(Tree::Unit),
        any::<(bool, u8, i16, u32, i32, char)>().prop_map(|(a, b, c, d, e, f)| Tree::Narrow(a, b, c, d, e, f)),
        (wide(), wide()).prop_map(|(a, b)| Tree::Wide(a as u64, b as i64, a as u128, b)),
        (any::<f32>(), any::<f64>()).prop_map(|(single, double)| Tree::Floats { single, double }),
        (-9..9i8, wide()).prop_map(|(single, double)| Tree::Floats { single: single.into(), double: double as f64 }),
        text().prop_map(Tree::Text),
        (bytes(), bytes()).prop_map(|(a, b)| Tree::Bytes(a.into(), ArrayBuffer(b.into()))),
        (bytes(), floats(), vec(any::<i64>(), 0..3)).prop_map(|(a, b, c)| Tree::Arrays(a.into(), b, c.into())),
        (0..1u64 << 45, nanos).prop_map(|(millis, nanos)| {
            let since = Duration::from_millis(millis) + Duration::from_nanos(nanos);
            Tree::Time(Timestamp(UNIX_EPOCH - Duration::from_secs(1 << 33) + since))
        }),
        (btree_set(wide().prop_map(|id| id as u64), 0..4), vec(wide().prop_map(|id| id as i64), 0..20))
            .prop_map(|(set, list)| Tree::Ids(Set(set), list)),
        Just(Tree::Tagged(Tagged::Idle)),
        (any::<IpAddr>(), wide(), floats()).prop_map(|(from, at, weights)| Tree::Tagged(Tagged::Seen {
            from,
            at: at as u64,
            weights
        })),
        wide().prop_map(|number| Tree::Number(Number::Integer(number as i64))),
        whole_floats.prop_map(|number| Tree::Number(Number::Float(number as f64))),
        nested.prop_map(move |nested| Tree::Nested(nested.filter(|_| !is_for_javascript))),
    ]
}

/// With `is_for_javascript`, the tree has nothing that JavaScript's types cannot tell apart.
pub fn tree_of(seed: u64, is_for_javascript: bool) -> Option<Tree> {
    let trees = leaf(is_for_javascript).prop_recursive(4, 200, 6, |tree| {
        let counts = btree_map(text().prop_map(|key| key + "!"), wide().prop_map(|count| count as u64), 0..3);
        prop_oneof![
            proptest::option::of(tree.clone()).prop_map(|tree| Tree::Maybe(tree.map(Box::new))),
            vec(tree.clone(), 0..18).prop_map(Tree::List),
            btree_map(text(), tree.clone(), 0..5).prop_map(Tree::Named),
            btree_map(wide(), tree.clone(), 0..5).prop_map(Tree::Numbered),
            (btree_map(any::<(bool, u8)>(), tree.clone(), 0..4), btree_map(any::<u64>(), Just(()), 0..3))
                .prop_map(|(keyed, ids)| Tree::Keyed(keyed, Map(ids))),
            (tree, counts).prop_map(|(first, rest)| Tree::Flattened(Flattened { first: first.into(), rest })),
        ]
    });
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    Some(trees.new_tree(&mut TestRunner::new_with_rng(Default::default(), random)).ok()?.current())
}

#[cfg(test)]
mod tests {
    use weftnet::value::{decode, encode};

    use super::{Tree, tree_of};

    #[test]
    fn from_rust_to_rust_any_tree_arrives_equal() {
        for seed in 0..1000 {
            let tree = tree_of(seed, false).unwrap();
            assert_eq!(decode::<Tree>(encode(&tree).unwrap()).unwrap(), tree, "seed {seed}");
        }
    }
}
