//! How much each rail of several keeps in flight.

use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::protocol::fragments::OutgoingFrame;
use crate::protocol::fuzzing::terms;
use crate::protocol::rails::Rails;
use crate::protocol::{Frame, Header};

const PAGE: usize = 64 << 10;

/// The bytes that each of two like rails has in flight, once their rates are known.
fn in_flight(window: usize) -> [usize; 2] {
    let (mut rails, mut now) = (Rails::<Bytes>::new(true, window as u64, PAGE), Instant::now());
    let page =
        || OutgoingFrame { parts: [Bytes::from_static(&[0; PAGE])].into_iter().collect(), ..Frame::Records.into() };
    let (mut sent, mut received) = ([0u16; 2], [0u16; 2]);
    for rail in 0..2 {
        rails.add(rail, terms(128, 128), now);
    }
    for _ in 0..10 {
        (received, now) = (sent, now + Duration::from_millis(10));
        for (rail, pages_received) in received.into_iter().enumerate() {
            rails.handle_page(rail, &Header { pages_received, ..Header::default() }, 0, now).unwrap();
        }
        while let Some(transmit) = rails.poll_transmit(0b11, Header::default(), || Some(page()), now) {
            sent[transmit.rail] += 1;
        }
    }
    [0, 1].map(|rail| usize::from(sent[rail] - received[rail]) * PAGE)
}

#[test]
fn what_a_rail_has_under_way_follows_the_window() {
    for window in [2 << 20, 8 << 20] {
        for bytes in in_flight(window) {
            assert!((window / 2 - 2 * PAGE..=window / 2).contains(&bytes), "{bytes} bytes of a window of {window}");
        }
    }
}
