use std::collections::BTreeSet;
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::connection::ConnectionId;
use crate::transport::LinkId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    Connection(ConnectionId),
    Handshake(LinkId),
    Probe(LinkId),
}

/// Each timer is set at most once.
#[derive(Default)]
pub struct Timers {
    in_order: BTreeSet<(Instant, Timer)>,
    due: FxHashMap<Timer, Instant>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer, due: Instant) {
        self.cancel(timer);
        self.due.insert(timer, due);
        self.in_order.insert((due, timer));
    }

    pub fn set_for_connection(&mut self, id: ConnectionId, due: Instant, may_be_early: bool) {
        let timer = Timer::Connection(id);
        let is_good = self.due.get(&timer).is_some_and(|&set| set == due || (may_be_early && set < due));
        if !is_good {
            self.set(timer, due);
        }
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(due) = self.due.remove(&timer) {
            self.in_order.remove(&(due, timer));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.in_order.first().map(|(due, _)| *due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        let &(_, timer) = self.in_order.first().filter(|(due, _)| *due <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}
