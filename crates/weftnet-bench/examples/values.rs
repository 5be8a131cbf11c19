//! Times `encode` and `decode` beside serde_json, on values of several shapes. `bench/values.mjs` does that for Node.

use std::collections::HashMap;
use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weftnet::value::{decode, encode};

const ROUNDS: usize = 7;
const ROUND_TIME: Duration = Duration::from_millis(60);

#[derive(PartialEq, Serialize, Deserialize)]
struct Record {
    id: u32,
    name: String,
    value: f64,
    tags: Vec<String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Tree {
    depth: u32,
    children: Vec<Tree>,
}

fn record(id: u32) -> Record {
    Record { id, name: format!("sensor-{id}"), value: f64::from(id) / 7.0, tags: vec!["east".into(), "hot".into()] }
}

fn tree(depth: u32) -> Tree {
    Tree { depth, children: (0..depth.min(1) * 2).map(|_| tree(depth - 1)).collect() }
}

fn microseconds<T>(run: impl Fn() -> T) -> f64 {
    let (began, mut count) = (Instant::now(), 0u32);
    while began.elapsed() < ROUND_TIME {
        let batch = 1 + count / 8;
        (0..batch).for_each(|_| drop(black_box(run())));
        count += batch;
    }
    began.elapsed().as_secs_f64() * 1e6 / f64::from(count)
}

fn compare<T: Serialize + DeserializeOwned + PartialEq>(name: &str, value: T) -> Result<(), Box<dyn Error>> {
    let (ours, theirs) = (encode(&value)?, serde_json::to_vec(&value)?);
    if decode::<T>(ours.clone())? != value {
        return Err(format!("{name} has changed").into());
    }
    let round = |_| {
        let writing = [microseconds(|| encode(&value)), microseconds(|| serde_json::to_vec(&value))];
        let reading =
            [microseconds(|| decode::<T>(ours.clone())), microseconds(|| serde_json::from_slice::<T>(&theirs))];
        [writing[0], writing[1], reading[0], reading[1], (writing[1] + reading[1]) / (writing[0] + reading[0])]
    };
    let rounds: [_; ROUNDS] = std::array::from_fn(round);
    let medians = [0, 1, 2, 3, 4].map(|column| {
        let mut figures = rounds.map(|round| round[column]);
        figures.sort_by(f64::total_cmp);
        format!("{:.2}", figures[ROUNDS / 2])
    });
    println!("| {name} | {} |", medians.join(" | "));
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("| Value | Encode, µs | JSON | Decode, µs | JSON | Both, times as fast |\n|---|---|---|---|---|---|");
    compare("1 record", record(700))?;
    compare("1,000 records", (0..1000).map(record).collect::<Vec<_>>())?;
    compare("deep tree", tree(12))?;
    compare(
        "100,000 keys in one object",
        (0..100_000).map(|id| (format!("key-{id}"), id)).collect::<HashMap<_, u32>>(),
    )?;
    compare("1,000,000 integers", (0..1_000_000).map(|index| index * 79 % 100_000).collect::<Vec<u32>>())?;
    compare("1,000,000 floats", (0..1_000_000).map(|index| f64::from(index) / 7.0).collect::<Vec<_>>())?;
    compare("1 MiB of ASCII", "Words in a row, ".repeat(1 << 16))?;
    compare("1 MiB of Chinese", "消息按顺序到达，不会丢失，也不会重复。".repeat(18_400))
}
