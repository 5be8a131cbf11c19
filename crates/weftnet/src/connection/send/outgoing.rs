//! A message that is being copied. The connection finds room for it, and its sender copies, which needs no lock.

use super::page_writer::write_record;
use crate::memory::{Target, VolatileSlice};
use crate::protocol::record::Record;

/// What to do with the bytes of a message that the send pool has no room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)]
pub enum Overflow {
    /// Stage them if they are at most 16 MiB; else leave them to a later call.
    StageUpToLimit,
    StageAll,
    /// Stage them all, and begin even with no buffer free: the buffers are lent out to sends that wait behind this.
    StageWithoutBuffer,
}

pub enum Room {
    /// The tail of the open page, for the whole message as a record.
    Record(Target),
    /// For as many of the next bytes as fit.
    Bytes(Target),
}

pub struct Outgoing<'a> {
    pub(in crate::connection) parts: &'a [VolatileSlice<'a>],
    pub(in crate::connection) tag: u64,
    pub(in crate::connection) overflow: Overflow,
    /// How many bytes have been taken, once the message has begun. Nothing else may be sent before the rest.
    pub taken: Option<usize>,
    /// What [`Self::copy_into`] has filled, for the next call to send.
    pub(in crate::connection) filled: Option<Room>,
}

impl<'a> Outgoing<'a> {
    /// `taken` is where an earlier call has left the message.
    pub fn new(parts: &'a [VolatileSlice<'a>], tag: u64, overflow: Overflow, taken: Option<usize>) -> Self {
        Self { parts, tag, overflow, taken, filled: None }
    }

    pub(in crate::connection) fn len(&self) -> usize {
        self.parts.iter().map(|part| part.len()).sum()
    }

    pub(in crate::connection) fn record(&self) -> Record {
        Record { len: self.len(), tag: self.tag }
    }

    pub fn copy_into(&mut self, mut room: Room) {
        match &mut room {
            Room::Record(tail) => write_record(tail.as_volatile_mut(), self.record(), self.parts),
            Room::Bytes(buffer) => {
                let (mut to_skip, mut len) = (self.taken.unwrap_or(0), 0);
                for part in self.parts {
                    len += buffer.as_volatile_mut().skip(len).fill(part.skip(to_skip));
                    to_skip = to_skip.saturating_sub(part.len());
                }
                buffer.truncate(len);
            }
        }
        self.filled = Some(room);
    }
}
