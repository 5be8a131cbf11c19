//! Wrappers that make a map or a sequence one of JavaScript's collections. Reading a collection needs no wrapper.

use serde::{Deserialize, Serialize};

/// A map that is a `Map` in JavaScript whatever its keys are, and not a plain object.
///
/// ```
/// use std::collections::BTreeMap;
/// use weftnet::value::{Map, decode, encode};
///
/// let scores = BTreeMap::from([(7, 0.5)]);
/// assert_eq!(decode::<BTreeMap<u32, f64>>(encode(&Map(&scores))?)?, scores);
/// # Ok::<(), weftnet::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "$weftnet::Map")]
pub struct Map<M>(pub M);

/// A set or any other sequence that is a `Set` in JavaScript, and not an array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "$weftnet::Set")]
pub struct Set<S>(pub S);
