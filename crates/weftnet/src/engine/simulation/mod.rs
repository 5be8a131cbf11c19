//! Whole engines on a simulated network. Everything follows from the seed, which a failure names.
//!
//! A [`Scenario`] picks the fabric, the options and the faults. Each host then plays its two threads,
//! and a user of each connection sends, reads, uses remote memory and closes. Users act only on the notices that they
//! are promised, so a wake-up that is missed shows as a hang.
//!
//! `WEFTNET_SEEDS=0..10000` runs other seeds than the first few hundred.

mod dialler;
mod host;
mod ledger;
mod machine;
mod reader;
mod remote;
mod rounds;
mod scenario;
mod sender;
mod streams;
mod user;
mod world;

use std::ops::Range;

use scenario::Scenario;
use world::World;

use crate::link::Capabilities;
use crate::seeded::{Random, for_each_seed, take_coverage};

const QUICK_SEEDS: Range<u64> = 0..400;

/// The quick seeds reach each of these.
const SITUATIONS: &[&str] = &[
    "a caller is admitted by its host",
    "a connection fails",
    "a connection has no rail",
    "a connection is trimmed",
    "a dial is repeated",
    "a join finds the old link open",
    "a lent buffer is sent",
    "a link breaks",
    "a mesh is complete",
    "a message is packed",
    "a message is placed",
    "a message leaves alone",
    "a page is read in place",
    "a poll comes while a message is copied",
    "a rail is replaced",
    "a rail joins late",
    "a raw connection closes",
    "a read succeeds",
    "a registration fails",
    "a registration is slow",
    "a revocation ends",
    "a send is cancelled",
    "a send is refused",
    "a send overtakes a write",
    "a send queue is full",
    "a send waits",
    "a sole writer packs",
    "a stream is cancelled",
    "a stream overtakes another",
    "a stream stalls",
    "a stream's message is placed",
    "a target cannot be withdrawn",
    "a target is withdrawn",
    "a transfer is cancelled",
    "a transfer is denied",
    "a transfer is served in frames",
    "a transfer's notice arrives",
    "a write completes before it is in memory",
    "a write succeeds",
    "a zero-copy send completes",
    "the watchdog takes over",
    "traffic wakes the users",
];

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("WEFTNET_SEEDS").ok()?;
    let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
    let seeds = text.split_once("..").and_then(parse).filter(|seeds: &Range<u64>| !seeds.is_empty());
    Some(seeds.expect("WEFTNET_SEEDS must be a range, such as 0..10000"))
}

#[test]
fn nothing_is_lost_leaked_or_left_waiting() {
    let chosen = chosen_seeds();
    for_each_seed(chosen.clone().unwrap_or(QUICK_SEEDS), |random| _ = World::new(random).run());
    let coverage = take_coverage();
    println!("{coverage:#?}");
    if chosen.is_none() {
        assert_eq!(Vec::from_iter(coverage.into_keys()), SITUATIONS);
    }
}

/// One rail is slow, so what is said on the others outruns the writes on it.
#[test]
fn memory_is_revoked_only_after_a_cancelled_write_has_reached_it() {
    for_each_seed(0..200, |mut random| {
        let mut scenario = Scenario::pick(&mut random);
        let can_write_late = |it: Capabilities| it.has_remote_memory && !it.confirms_writes;
        while scenario.rails < 3 || !can_write_late(scenario.profile.capabilities) {
            scenario = Scenario::pick(&mut random);
        }
        (scenario.profile.delays, scenario.exposures) = ([3000, 2, 2], 10);
        World::with(scenario, random).run();
    });
}

#[test]
fn a_seed_always_runs_the_same_way() {
    for_each_seed(0..30, |Random(seed)| {
        let run = || (World::new(Random(seed)).run(), take_coverage());
        assert_eq!(run(), run());
    });
}
