use std::time::Duration;

use super::pair::{Pair, TIMEOUT, random_messages};
use crate::ErrorKind;
use crate::protocol::record::fragmented_charge;
use crate::seeded::for_each_seed;

fn load(pair: &mut Pair, counts: [usize; 2]) {
    for (peer, count) in pair.peers.iter_mut().zip(counts) {
        peer.unsent = random_messages(&mut pair.random, count);
        peer.ends = true;
    }
}

#[test]
fn everything_arrives_whole_and_in_order_both_ways() {
    for_each_seed(0..1000, |random| {
        let mut pair = Pair::new(random, 1);
        load(&mut pair, [40, 25]);
        assert_eq!(pair.finish(), [None, None]);
        assert_eq!(pair.peers.each_ref().map(|peer| peer.read.len()), [25, 40]);
    });
}

#[test]
fn delay_and_lost_rails_lose_repeat_and_reorder_nothing() {
    for_each_seed(0..10_000, |mut random| {
        let rails = 2 + random.below(3);
        let mut pair = Pair::new(random, rails);
        load(&mut pair, [14, 8]);
        let survivor = pair.random.below(rails);
        for rail in (0..rails).filter(|rail| *rail != survivor) {
            let wait = Duration::from_millis(pair.random.below(60) as u64);
            pair.run_for(wait);
            match pair.random.below(4) {
                0 => {}
                1 => pair.silence(rail),
                _ => pair.reset(rail),
            }
        }
        assert_eq!(pair.finish(), [None, None]);
        assert_eq!(pair.peers.each_ref().map(|peer| peer.read.len()), [8, 14]);
    });
}

#[test]
fn losing_every_rail_leaves_a_prefix_and_is_reported_in_time() {
    for_each_seed(0..1000, |mut random| {
        let (rails, wait, is_silent) = (1 + random.below(2), random.below(80), random.one_in(2));
        let mut pair = Pair::new(random, rails);
        load(&mut pair, [30, 30]);
        pair.peers[0].ends = false;
        pair.run_for(Duration::from_millis(wait as u64));
        (0..rails).for_each(|rail| if is_silent { pair.silence(rail) } else { pair.reset(rail) });
        let cut = pair.now;
        assert_eq!(pair.finish(), [Some(if is_silent { ErrorKind::TimedOut } else { ErrorKind::Reset }); 2]);
        assert!(pair.now - cut <= TIMEOUT + Duration::from_millis(10));
    });
}

#[test]
fn a_reader_that_stops_holds_the_sender_to_the_window_and_both_stay_alive() {
    for_each_seed(0..300, |random| {
        let mut pair = Pair::new(random, 1);
        let window = pair.peers[1].hello.window;
        load(&mut pair, [if window > 5000 { 0 } else { 200 }, 0]);
        (pair.peers[1].is_reading, pair.peers[1].ends) = (false, false);
        pair.run_for(TIMEOUT * 5);
        let [sender, reader] = &mut pair.peers;
        assert!(sender.session.outbound.charged <= window.max(fragmented_charge(3000) + 16));
        assert_eq!(reader.session.is_peer_blocked(), window <= 5000);
        // What was let in has been acknowledged, with no help from the reader.
        assert_eq!(sender.session.outbound.acknowledged, sender.sent.len() as u64);
        (reader.is_reading, reader.ends) = (true, true);
        assert_eq!(pair.finish(), [None, None]);
    });
}

#[test]
fn a_close_delivers_everything_without_reading_what_comes_back() {
    for_each_seed(0..1000, |mut random| {
        let rails = 1 + random.below(2);
        let mut pair = Pair::new(random, rails);
        load(&mut pair, [20, 200]);
        (pair.peers[0].is_reading, pair.peers[1].ends) = (false, false);
        pair.peers[0].session.stop();
        assert_eq!(pair.finish(), [None, None]);
        assert_eq!(pair.peers[1].read.len(), 20);
    });
}

#[test]
fn both_may_close_at_once_with_neither_reading() {
    for_each_seed(0..1000, |random| {
        let mut pair = Pair::new(random, 1);
        load(&mut pair, [30, 30]);
        for peer in &mut pair.peers {
            peer.is_reading = false;
            peer.session.stop();
        }
        assert_eq!(pair.finish(), [None, None]);
    });
}
