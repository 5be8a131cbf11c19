//! Checks a ring's two cursors and its doorbells with loom, which tries every interleaving and every stale read that the
//! memory orderings allow. The cursors are the real ones, on loom's atomics. A lost wake-up shows as a deadlock.

#[allow(clippy::duplicate_mod, dead_code)]
#[path = "cursor.rs"]
mod cursor;

use std::rc::Rc;

use cursor::Cursor;
use loom::cell::Cell;
use loom::sync::atomic::{self, AtomicU64};
use loom::sync::{Condvar, Mutex};
use loom::thread;

/// A socket: it stays readable until it is read.
#[derive(Default)]
struct Doorbell {
    has_rung: Mutex<bool>,
    changed: Condvar,
}

#[derive(Default)]
struct Count {
    position: AtomicU64,
    is_awaited: AtomicU64,
    follower: Doorbell,
}

impl Count {
    fn cursor(&self) -> Cursor<'_> {
        Cursor { position: &self.position, is_awaited: &self.is_awaited }
    }

    fn publish(&self, position: u64) {
        let must_ring = self.cursor().publish(position);
        if must_ring {
            *self.follower.has_rung.lock().unwrap() = true;
            self.follower.changed.notify_one();
        }
    }

    /// As a link does: polls, arms, looks again, sleeps, and disarms when it polls again.
    fn wait_for(&self, position: u64, looks_again: bool) {
        while self.cursor().load() < position {
            self.cursor().arm();
            if !looks_again || self.cursor().load() < position {
                let mut has_rung = self.follower.has_rung.lock().unwrap();
                while !*has_rung {
                    has_rung = self.follower.changed.wait(has_rung).unwrap();
                }
                *has_rung = false;
            }
            self.cursor().disarm();
        }
    }
}

/// Each message takes one slot. loom fails a read of one that races with its write.
struct Ring {
    written: Count,
    read: Count,
    slots: Vec<Cell<u64>>,
}

fn pass_messages(messages: u64, slots: u64, looks_again: bool) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let cells = (0..slots).map(|_| Cell::new(u64::MAX)).collect();
        let ring = Rc::new(Ring { written: Count::default(), read: Count::default(), slots: cells });
        let writers = ring.clone();
        let writer = thread::spawn(move || {
            for number in 0..messages {
                writers.read.wait_for((number + 1).saturating_sub(slots), looks_again);
                writers.slots[(number % slots) as usize].set(number);
                writers.written.publish(number + 1);
            }
        });
        for number in 0..messages {
            ring.written.wait_for(number + 1, looks_again);
            assert_eq!(ring.slots[(number % slots) as usize].get(), number);
            ring.read.publish(number + 1);
        }
        writer.join().unwrap();
    });
}

#[test]
fn every_message_is_read_whole_and_no_end_sleeps_through_a_move() {
    pass_messages(2, 1, true);
    pass_messages(3, 2, true);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_look_after_arming_is_needed() {
    pass_messages(1, 1, false);
}
