//! Bounds the memory that the requests of one connection's running calls take. At the bound, further calls wait to start.
//!
//! The server goes on reading while calls wait here, since the running calls may need credit or items in order to finish. What
//! bounds the waiting calls is the client's own tally of the requests that it has under way.

use std::collections::BTreeMap;
use std::task::Waker;

use rustc_hash::FxHashMap;

use super::request_tally::RequestTally;

pub struct RequestBudget {
    running: RequestTally,
    waiting_bytes: usize,
    /// By method, the calls that wait: by serial number, each call's task and its bytes. No line is empty.
    lines: FxHashMap<u16, BTreeMap<u64, (Waker, usize)>>,
}

impl RequestBudget {
    pub fn new(methods: usize, max_bytes: usize) -> Self {
        Self { running: RequestTally::new(methods, max_bytes), waiting_bytes: 0, lines: FxHashMap::default() }
    }

    pub fn admits(&self, method: u16, serial: u64) -> bool {
        let is_first = self.lines.get(&method).is_none_or(|line| line.range(..serial).next().is_none());
        is_first && self.running.has_room_for(method)
    }

    /// Gives the call a place, unless it has one. Returns false if far more is waiting than a client should have sent.
    pub fn join_line(&mut self, method: u16, serial: u64, bytes: usize, waker: &Waker) -> bool {
        if let Some((known, _)) = self.lines.get_mut(&method).and_then(|line| line.get_mut(&serial)) {
            known.clone_from(waker);
        } else if self.waiting_bytes < 2 * self.running.bound {
            self.lines.entry(method).or_default().insert(serial, (waker.clone(), bytes));
            self.waiting_bytes += bytes;
        } else {
            return false;
        }
        true
    }

    pub fn leave_line(&mut self, method: u16, serial: u64) {
        let Some(line) = self.lines.get_mut(&method) else { return };
        self.waiting_bytes -= line.remove(&serial).map_or(0, |(_, bytes)| bytes);
        if line.is_empty() {
            self.lines.remove(&method);
        }
        self.serve_lines();
    }

    /// Changes what one running call holds.
    pub fn hold(&mut self, method: u16, held_by_call: &mut usize, bytes: usize) {
        let before = std::mem::replace(held_by_call, bytes);
        self.running.change(method, before, bytes);
        if bytes < before {
            self.serve_lines();
        }
    }

    fn serve_lines(&self) {
        for (_, line) in self.lines.iter().filter(|(method, _)| self.running.has_room_for(**method)) {
            line.values().take(1).for_each(|(waker, _)| waker.wake_by_ref());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;
    use std::time::Instant;

    use bytes::Bytes;

    use crate::ErrorKind;
    use crate::calls::wire::CALL;
    use crate::calls::{Server, ServerTerms};
    use crate::channels::simulation::Wire;
    use crate::channels::{Frame, Head, Outbox, Wait};

    #[test]
    fn a_client_that_ignores_the_bound_on_its_requests_has_its_further_calls_refused() {
        let (size, now) = (64 << 20, Instant::now());
        let mut server = Server::new(ServerTerms::new([false], None, size), Outbox::new(Wire::new(2)), size);
        let body = Bytes::from(vec![0; size]);
        let outcomes = (1..=13).map(|channel| {
            let frame = Frame { head: Head::new(CALL, channel), body: body.clone() };
            let call = server.handle_frame(frame, now).unwrap().unwrap();
            let started = server.poll_start(call.key, now, Waker::noop());
            started.map(|wait| matches!(wait, Wait::Ready(()))).map_err(|error| error.kind())
        });
        let expected = [&[Ok(true); 4][..], &[Ok(false); 8], &[Err(ErrorKind::Overloaded)]].concat();
        assert_eq!(outcomes.collect::<Vec<_>>(), expected);
    }
}
