//! A user's reading. It names places for messages, takes some back, and checks all that arrives.

use std::collections::BTreeMap;

use super::ledger::{SharedDirection, UserMemory};
use super::user::Handle;
use crate::connection::Connection;
use crate::protocol::record::Record;
use crate::protocol::{Delivery, LARGE_MESSAGE, Ticket};
use crate::seeded::{Random, cover};

pub struct Reader {
    direction: SharedDirection,
    /// A `readable` notice has come since the inbox was last found empty.
    pub is_readable: bool,
    has_streams: bool,
    names_targets: bool,
    /// By the index of their messages.
    targets: BTreeMap<u64, UserMemory>,
}

impl Reader {
    pub fn new(direction: SharedDirection, has_streams: bool, random: &mut Random) -> Self {
        let names_targets = !random.one_in(3) && !has_streams;
        Self { direction, is_readable: false, has_streams, names_targets, targets: BTreeMap::new() }
    }

    fn next_index(&self) -> u64 {
        self.direction.borrow().read as u64
    }

    pub fn name_or_withdraw_target(&mut self, handle: &mut Handle<'_>) {
        let index = self.next_index() + handle.random.pick(&[0, 0, 1, 2]);
        if !self.targets.contains_key(&index) {
            let memory = UserMemory::zeroed(handle.random.pick(&[LARGE_MESSAGE + 50_000, 400_000, 400_000]));
            let is_named =
                self.names_targets && handle.update(|connection| connection.name_target(index, memory.target()));
            self.targets.extend(is_named.then_some((index, memory)));
        } else if handle.random.one_in(4) {
            let is_free = handle.update(|connection| connection.withdraw_target(index));
            cover(if is_free { "a target is withdrawn" } else { "a target cannot be withdrawn" });
            if is_free {
                self.targets.remove(&index);
            }
        }
    }

    /// Reads one delivery, if there is any.
    pub fn read(&mut self, handle: &mut Handle<'_>) {
        let Some(delivery) = handle.shared.read(Connection::take_delivery).0 else {
            self.is_readable = false;
            return;
        };
        handle.shared.read(|connection| connection.consume(delivery.charge()));
        match delivery {
            Delivery::Records(block) => {
                let mut offset = 0;
                while let Some(record) = Record::at(&block, offset) {
                    self.check(&block[offset + record.header_size()..][..record.len], record.tag);
                    offset += record.size();
                }
            }
            Delivery::Message { tag, data, .. } => self.check(&data, tag),
            Delivery::Placed { index, tag, len } => {
                cover("a message is placed");
                assert_eq!(index, self.next_index());
                let memory = self.targets.get(&index).expect("a message was placed in memory that was taken back");
                self.check(&memory.to_vec()[..len], tag);
            }
        }
    }

    fn check_on_stream(&mut self, bytes: &[u8], ticket: Ticket) {
        let mut direction = self.direction.borrow_mut();
        let (stream, expected) = direction.on_streams.remove(&ticket).expect("a message came twice, or was cancelled");
        assert!(expected == bytes, "message {ticket} is not what was sent");
        for (_, (overtaken, _)) in direction.on_streams.range(..ticket) {
            assert_ne!(*overtaken, stream, "message {ticket} overtook another on its own stream");
            cover("a stream overtakes another");
        }
        direction.read_on_streams += 1;
    }

    fn check(&mut self, bytes: &[u8], tag: u64) {
        if self.has_streams {
            return self.check_on_stream(bytes, tag);
        }
        let index = self.next_index();
        self.targets.remove(&index);
        let mut direction = self.direction.borrow_mut();
        let expected = direction.sent.get(direction.read).expect("a message arrived that was never sent");
        assert!(expected.bytes == bytes && expected.tag == tag, "message {index} is not what was sent");
        if let Some(transfer) = direction.notices.remove(&(index as usize)) {
            cover("a transfer's notice arrives");
            transfer.check_bytes("a transfer's notice has arrived");
        }
        direction.read += 1;
    }
}
