//! Checks the handover of an open page with loom, which tries every interleaving and every stale read that the memory
//! orderings allow. The cursor is the real one, on loom's atomics.

#[allow(clippy::duplicate_mod, dead_code)]
#[path = "cursor.rs"]
mod cursor;

use std::rc::Rc;

use cursor::PageCursor;
use loom::cell::Cell;
use loom::sync::{Mutex, atomic};
use loom::thread;

const RECORDS: usize = 3;

/// A record takes one position, and holds its own number. loom fails a read of one that races with its write.
struct Page {
    cursor: PageCursor,
    records: [Cell<Option<usize>>; RECORDS],
    /// Its lock stands for the connection's.
    sent: Mutex<Vec<usize>>,
}

impl Page {
    fn corked(limit: usize) -> Rc<Self> {
        let page =
            Self { cursor: PageCursor::default(), records: [None; RECORDS].map(Cell::new), sent: Mutex::default() };
        page.cursor.set_limit(limit);
        page.cursor.cork();
        Rc::new(page)
    }

    /// As `PageWriter.write` does. Returns how many it has written.
    fn write_while_there_is_room(&self) -> usize {
        for number in 0..RECORDS {
            let (position, limit) = self.cursor.room();
            if position + 1 > limit {
                return number;
            }
            self.records[position].set(Some(number));
            self.cursor.publish(position + 1);
            if !self.cursor.is_corked() {
                self.send_packed();
            }
        }
        RECORDS
    }

    fn send_published(&self, sent: &mut Vec<usize>) {
        let unsent = &self.records[sent.len()..self.cursor.published()];
        sent.extend(unsent.iter().map(|record| record.get().expect("a record was sent before it was written")));
    }

    /// As `Connection::send_packed` does for a message on its own.
    fn send_packed(&self) {
        self.send_published(&mut self.sent.lock().unwrap());
    }

    /// As `Connection::flush_page` does. Returns whether it owes a second look.
    fn flush(&self, new_limit: usize) -> bool {
        let mut sent = self.sent.lock().unwrap();
        let was_corked = self.cursor.uncork();
        self.send_published(&mut sent);
        self.cursor.set_limit(new_limit);
        was_corked
    }
}

/// The writer packs a burst and then blocks, while the background thread flushes the page and changes its limit.
fn check_handover(first_limit: usize, new_limit: usize, takes_second_look: bool) {
    loom::model(move || {
        let page = Page::corked(first_limit);
        let writers_page = page.clone();
        let writer = thread::spawn(move || writers_page.write_while_there_is_room());
        let owes_second_look = page.flush(new_limit);
        // Joining stands for the moment that a store takes to become visible.
        let written = writer.join().unwrap();
        if owes_second_look && takes_second_look {
            page.flush(new_limit);
        }
        assert!(written <= first_limit.max(new_limit));
        assert_eq!(*page.sent.lock().unwrap(), Vec::from_iter(0..written), "a record was left behind");
    });
}

#[test]
fn every_record_is_sent_once_and_whole() {
    check_handover(RECORDS, RECORDS, true);
}

#[test]
fn none_is_lost_while_the_limit_grows_or_the_page_is_shut() {
    check_handover(1, RECORDS, true);
    check_handover(RECORDS, 0, true);
}

#[test]
#[should_panic(expected = "a record was left behind")]
fn the_second_look_is_needed() {
    check_handover(RECORDS, RECORDS, false);
}
