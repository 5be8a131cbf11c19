//! The user of one end of one connection.

use parking_lot::MappedMutexGuard;

use super::ledger::SharedDirection;
use super::reader::Reader;
use super::remote::RemoteMemory;
use super::scenario::{Scenario, Shape};
use super::sender::Sender;
use super::streams::StreamSender;
use crate::connection::{Connection, Notices, SharedConnection};
use crate::engine::Engine;
use crate::error::closed;
use crate::seeded::{Random, cover};

/// A connection, with what its user needs to act on it.
pub struct Handle<'a> {
    pub engine: &'a Engine,
    pub shared: &'a SharedConnection,
    pub random: &'a mut Random,
    pub scenario: &'a Scenario,
    pub is_raw: bool,
}

impl Handle<'_> {
    pub fn connection(&self) -> MappedMutexGuard<'_, Connection> {
        self.shared.lock()
    }

    pub fn update<T>(&mut self, change: impl FnOnce(&mut Connection) -> T) -> T {
        self.shared.update(change)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// It sends no more, and goes on reading.
    Ended,
    /// It neither sends nor reads until the connection has closed.
    Closing,
    /// It has had the notice of that.
    Closed,
    Finished,
}

pub struct User {
    outbound: SharedDirection,
    inbound: SharedDirection,
    sender: Sender,
    streams: StreamSender,
    reader: Reader,
    remote: RemoteMemory,
    stage: Stage,
    /// It ends the connection with its transfers, revocations and zero-copy sends unfinished.
    is_hasty: bool,
    /// It destroys the connection after this many more acts.
    acts_left: usize,
    is_idle: bool,
}

impl User {
    pub fn new(
        outbound: SharedDirection,
        inbound: SharedDirection,
        is_sole_writer: bool,
        scenario: &Scenario,
        random: &mut Random,
    ) -> Self {
        let messages = random.pick(&[0, 3, 20, 60]);
        let on_streams = if scenario.has_streams { messages } else { 0 };
        Self {
            sender: Sender::new(outbound.clone(), messages - on_streams, is_sole_writer),
            streams: StreamSender::new(outbound.clone(), on_streams),
            reader: Reader::new(inbound.clone(), scenario.has_streams, random),
            remote: RemoteMemory::new(outbound.clone(), inbound.clone(), scenario.exposures),
            outbound,
            inbound,
            stage: Stage::Open,
            is_hasty: random.one_in(2),
            acts_left: if scenario.is_fatal && random.one_in(3) { random.below(100) } else { usize::MAX },
            is_idle: false,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.stage == Stage::Finished
    }

    pub fn handle_notices(&mut self, shared: &SharedConnection, notices: Notices) {
        // A connection that has been released may have left a notice on the board, which Node ignores too.
        if self.stage == Stage::Finished {
            return;
        }
        self.reader.is_readable |= notices.readable;
        self.sender.is_blocked &= !notices.writable;
        self.remote.has_notice |= notices.remote_memory;
        self.streams.has_notice |= notices.streams;
        self.is_idle |= notices.idle;
        if notices.status {
            let status = shared.lock().status();
            self.sender.handle_status(status);
            let inbound = self.inbound.borrow();
            let arrived = shared.lock().has_delivery() || inbound.read == inbound.sent.len();
            assert!(!status.peer_ended || arrived, "the peer's end came before its messages");
            if status.closed {
                self.stage = Stage::Closed;
            }
        }
    }

    /// `may_end` is the world's say.
    pub fn can_act(&self, scenario: &Scenario, may_end: bool) -> bool {
        match self.stage {
            Stage::Open if self.sender.can_act() || self.streams.can_act() => true,
            Stage::Open => self.can_follow_up() || (may_end && self.wants_to_end(scenario)),
            Stage::Ended => self.can_follow_up(),
            Stage::Closing => self.remote.can_act(),
            Stage::Closed => true,
            Stage::Finished => false,
        }
    }

    fn can_follow_up(&self) -> bool {
        self.reader.is_readable || self.remote.can_act() || self.is_idle
    }

    fn wants_to_end(&self, scenario: &Scenario) -> bool {
        if scenario.shape == Shape::Raw {
            // A raw connection closes both ways at once.
            let is_delivered = |direction: &SharedDirection| {
                let direction = direction.borrow();
                direction.is_all_sent && direction.read == direction.sent.len()
            };
            return is_delivered(&self.inbound) && is_delivered(&self.outbound);
        }
        let is_settled = self.remote.is_settled() && !self.sender.has_unfinished_zero_copy();
        self.sender.is_done() && self.streams.is_done() && self.remote.has_begun_all() && (is_settled || self.is_hasty)
    }

    /// Does one thing, or nothing.
    pub fn act(&mut self, handle: &mut Handle<'_>, may_end: bool) {
        if self.stage == Stage::Closed {
            return self.finish(handle);
        }
        if self.acts_left == 0 {
            self.stage = Stage::Closing;
            handle.shared.destroy(closed("the connection was destroyed"));
        }
        self.acts_left = self.acts_left.wrapping_sub(1);
        if self.is_idle {
            self.is_idle = false;
            handle.update(Connection::trim);
        }
        let (is_open, is_reading) = (self.stage == Stage::Open, self.stage != Stage::Closing);
        match handle.random.below(40) {
            0..14 if is_open && self.sender.can_act() => self.sender.act(handle),
            0..14 if is_open && self.streams.can_act() => self.streams.act(handle),
            14..24 if is_reading && self.reader.is_readable => self.reader.read(handle),
            24..32 if is_reading => self.reader.name_or_withdraw_target(handle),
            32..36 => self.remote.act(handle),
            36 if handle.random.one_in(3) => self.remote.interrupt(handle),
            37.. if is_open && may_end && self.wants_to_end(handle.scenario) => self.end(handle),
            _ => {}
        }
    }

    fn end(&mut self, handle: &mut Handle<'_>) {
        self.stage = Stage::Ended;
        if handle.random.one_in(3) {
            self.stage = Stage::Closing;
            self.inbound.borrow_mut().is_unwanted = true;
            handle.update(|connection| connection.stop_reading());
        }
        handle.update(|connection| connection.end());
    }

    fn finish(&mut self, handle: &mut Handle<'_>) {
        assert!(self.reader.is_readable || !handle.connection().has_delivery(), "messages came with no notice");
        while self.reader.is_readable {
            self.reader.read(handle);
        }
        self.remote.follow_up(handle);
        assert!(self.remote.is_settled(), "remote memory outlived its connection");
        let has_unsent = self.streams.finish(handle);
        assert!(!has_unsent || handle.scenario.is_fatal || self.outbound.borrow().is_unwanted, "a message never left");
        let failure = handle.connection().failure();
        match failure {
            Some(error) => {
                cover("a connection fails");
                assert!(handle.scenario.is_fatal, "the connection failed: {error}");
            }
            None => assert!(!self.sender.has_unfinished_zero_copy(), "a zero-copy send never completed"),
        }
        if handle.is_raw {
            cover("a raw connection closes");
        }
        self.outbound.borrow_mut().is_graceful = Some(handle.connection().failure().is_none());
        self.sender.drop_current();
        handle.engine.control.update(|control| control.release(handle.shared.id)).unwrap();
        self.stage = Stage::Finished;
    }
}
