//! A user's remote memory. It exposes some to its peer, and reads or writes each piece of the peer's once.
//!
//! A transfer's notice is sent as the Rust and Node APIs send it: as an ordinary message, after a report of success.
//!
//! Tokens pass through the ledger, so they outrun the frames that announce them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::ledger::{SharedDirection, UserMemory, pick_bytes};
use super::user::Handle;
use crate::connection::{Local, Ranges, RemoteMemory as Remote, Staged};
use crate::memory::{Exposable, VolatileSlice};
use crate::seeded::{Random, cover};
use crate::{Access, Error, ErrorKind, Token, TransferRange};

pub struct Exposure {
    token: Token,
    memory: UserMemory,
    /// What a read is to find, or a write to leave.
    bytes: &'static [u8],
    is_revoked: Cell<bool>,
    /// Its revocation is over, and its owner has overwritten it.
    is_reused: Cell<bool>,
}

pub struct Transfer {
    exposure: Rc<Exposure>,
    ranges: Vec<TransferRange>,
    local: UserMemory,
    notifies: bool,
    is_cancelled: bool,
}

pub struct RemoteMemory {
    outbound: SharedDirection,
    inbound: SharedDirection,
    exposures_left: usize,
    transfers_left: usize,
    exposed: Vec<Rc<Exposure>>,
    transfers: BTreeMap<u64, Transfer>,
    /// A `remote_memory` notice has yet to be followed up.
    pub has_notice: bool,
}

impl RemoteMemory {
    pub fn new(outbound: SharedDirection, inbound: SharedDirection, count: usize) -> Self {
        let (exposed, transfers) = Default::default();
        Self { outbound, inbound, exposures_left: count, transfers_left: count, exposed, transfers, has_notice: false }
    }

    pub fn has_begun_all(&self) -> bool {
        self.exposures_left == 0 && self.transfers_left == 0
    }

    /// Whether every transfer has had its outcome, and every revocation its end.
    pub fn is_settled(&self) -> bool {
        self.transfers.is_empty() && !self.exposed.iter().any(|exposure| exposure.is_revoked.get())
    }

    pub fn can_act(&self) -> bool {
        self.has_notice || self.exposures_left > 0 || !self.inbound.borrow().exposures.is_empty()
    }

    pub fn act(&mut self, handle: &mut Handle<'_>) {
        let offered = self.inbound.borrow_mut().exposures.pop_front();
        if let Some(exposure) = offered {
            self.transfers_left -= 1;
            exposure.into_iter().for_each(|exposure| self.start_transfer(handle, exposure));
        } else if self.has_notice {
            self.follow_up(handle);
        } else if self.exposures_left > 0 {
            self.expose(handle);
        }
    }

    fn expose(&mut self, handle: &mut Handle<'_>) {
        let most = handle.random.pick(&[100, 100_000, 1_500_000]);
        let len = 1 + handle.random.below(most);
        let (bytes, access) = (pick_bytes(handle.random, len), handle.random.pick(&[Access::Read, Access::Write]));
        let memory = if access == Access::Read { UserMemory::holding(bytes) } else { UserMemory::zeroed(len) };
        let token = handle.update(|connection| Remote(connection).expose(Exposable::Writable(memory.target(), access)));
        let exposure = token
            .inspect_err(|error| check_failure(handle, error))
            .ok()
            .map(|token| Rc::new(Exposure { token, memory, bytes, is_revoked: false.into(), is_reused: false.into() }));
        self.exposed.extend(exposure.clone());
        self.outbound.borrow_mut().exposures.push_back(exposure);
        self.exposures_left -= 1;
    }

    fn start_transfer(&mut self, handle: &mut Handle<'_>, exposure: Rc<Exposure>) {
        let (size, is_read) = (exposure.bytes.len(), exposure.token.access() == Access::Read);
        let (list, local) = (pick_ranges(handle.random, size), UserMemory::zeroed(size));
        for range in list.iter().filter(|_| !is_read) {
            local.target().write_at(range.local_offset, exposure.bytes_of(range).into());
        }
        let way = match (is_read, handle.random.one_in(2)) {
            (true, true) => Local::StagedRead,
            (true, false) => Local::ReadInto(local.target()),
            (false, true) => Local::StagedWrite,
            (false, false) => Local::WriteFrom(local.target().freeze()),
        };
        let ranges = Ranges::batch(list.iter().copied(), exposure.token.size(), size).unwrap();
        let notifies = !handle.scenario.has_streams && handle.random.one_in(2);
        match handle.update(|connection| Remote(connection).start_transfer(&exposure.token, way, ranges)) {
            Ok(number) => {
                self.transfers
                    .insert(number, Transfer { exposure, ranges: list, local, notifies, is_cancelled: false });
            }
            Err(error) => check_failure(handle, &error),
        }
    }

    /// Revokes an exposure or cancels a transfer, whatever is in flight.
    pub fn interrupt(&mut self, handle: &mut Handle<'_>) {
        if handle.random.one_in(3) {
            if let Some((&number, transfer)) = self.transfers.iter_mut().next() {
                transfer.is_cancelled = true;
                handle.update(|connection| Remote(connection).cancel_transfer(number));
            }
        } else if let Some(exposure) = self.exposed.iter().find(|exposure| !exposure.is_revoked.get()) {
            exposure.is_revoked.set(true);
            handle.update(|connection| Remote(connection).revoke(&exposure.token));
        }
    }

    pub fn follow_up(&mut self, handle: &mut Handle<'_>) {
        self.has_notice = false;
        let is_over = |exposure: &mut Rc<Exposure>| {
            exposure.is_revoked.get() && !Remote(&mut handle.connection()).is_exposed(&exposure.token)
        };
        for exposure in self.exposed.extract_if(.., is_over) {
            cover("a revocation ends");
            exposure.is_reused.set(true);
            exposure.memory.reuse();
        }
        let take_report = |handle: &Handle<'_>| Remote(&mut handle.connection()).take_report(None);
        while let Some(report) = take_report(handle) {
            if let Some(outcome) = report.outcome {
                let notifying = self.transfers.remove(&report.handle).unwrap().check(handle, outcome);
                self.outbound.borrow_mut().due_notices.extend(notifying);
                continue;
            }
            let local = self.transfers[&report.handle].local.target();
            let copy = |offset, staged: Staged<'_>| match staged {
                Staged::ToFill(mut buffer) => _ = buffer.fill(VolatileSlice::skip(local.as_volatile(), offset)),
                Staged::ToEmpty(bytes) => assert!(local.write_at(offset, bytes)),
            };
            handle.update(|connection| Remote(connection).copy_staged(report.handle, copy));
        }
    }
}

/// Ranges that overlap at neither end. Some continue the one before, some are empty, and some bytes lie in none.
fn pick_ranges(random: &mut Random, size: usize) -> Vec<TransferRange> {
    let count = random.pick(&[1, 1, 3, 40, 300]);
    let mut cuts = Vec::from_iter((0..count).map(|_| random.below(size)).chain([size]));
    cuts.sort();
    let mut pieces = Vec::from_iter(cuts.windows(2).map(|pair| (pair[0], pair[1] - pair[0])));
    for _ in 0..count / 4 {
        let (one, other) = (random.below(count), random.below(count));
        pieces.swap(one, other);
    }
    let mut local_end = 0;
    let to_range = |(offset, len): (usize, usize)| {
        local_end += len;
        TransferRange { remote_offset: offset as u64, local_offset: local_end - len, len }
    };
    pieces.into_iter().map(to_range).filter(|_| count == 1 || !random.one_in(5)).collect()
}

impl Exposure {
    fn bytes_of(&self, range: &TransferRange) -> &'static [u8] {
        &self.bytes[range.remote_offset as usize..][..range.len]
    }
}

impl Transfer {
    /// Asserts that the memory that it has written, at either end, holds its ranges and nothing else.
    pub fn check_bytes(&self, when: &str) {
        let Exposure { token, memory, bytes, is_reused, .. } = &*self.exposure;
        let (is_read, mut expected) = (token.access() == Access::Read, vec![0; bytes.len()]);
        for range in &self.ranges {
            let offset = if is_read { range.local_offset } else { range.remote_offset as usize };
            expected[offset..][..range.len].copy_from_slice(self.exposure.bytes_of(range));
        }
        let is_there =
            if is_read { self.local.to_vec() == expected } else { is_reused.get() || memory.to_vec() == expected };
        assert!(is_there, "{when}, and its bytes are not in place");
    }

    /// Returns the transfer if its notice is now due.
    fn check(self, handle: &mut Handle<'_>, outcome: crate::Result<()>) -> Option<Self> {
        let Exposure { token, is_revoked, .. } = &*self.exposure;
        if outcome.is_ok() && !handle.scenario.profile.capabilities.has_remote_memory {
            cover("a transfer is served in frames");
        }
        match outcome {
            Ok(()) => {
                cover(if token.access() == Access::Read { "a read succeeds" } else { "a write succeeds" });
                self.check_bytes("a transfer succeeded");
                return self.notifies.then_some(self);
            }
            Err(error) if error.kind() == ErrorKind::Closed && self.is_cancelled => cover("a transfer is cancelled"),
            Err(error) if error.kind() == ErrorKind::RemoteAccess && is_revoked.get() => cover("a transfer is denied"),
            Err(error) => check_failure(handle, &error),
        }
        None
    }
}

fn check_failure(handle: &mut Handle<'_>, error: &Error) {
    let is_expected = match error.kind() {
        ErrorKind::OutOfMemory => handle.scenario.profile.fails_registrations,
        // The peer's close ends the connection, whatever this end had yet to begin.
        ErrorKind::Closed => !handle.connection().is_live(),
        _ => handle.scenario.is_fatal,
    };
    assert!(is_expected, "remote memory failed: {error}");
}
