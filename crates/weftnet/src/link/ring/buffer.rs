//! One direction of a link: whole messages, one after another, in memory that both processes map.
//!
//! Each end keeps its own position in private, and checks whatever it reads of the peer's. `docs/protocol.md` has the layout.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::cursor::Cursor;
use super::lending::SEATS;
use crate::memory::{SharedMemory, VolatileSlice};
use crate::{Error, ErrorKind, Result};

/// An entry starts a cache line, so the writer of one does not disturb the reader of the last.
const ALIGNMENT: usize = 64;
/// An entry's first bytes: the length of its message, or [`SKIP`].
const PREFIX: usize = 8;
/// The next entry is at the start of the ring.
const SKIP: u64 = u64::MAX;
/// In an entry's length, says that its payload lies in a staging file.
const LENT: u64 = 1 << 62;
/// The header's first word for the seats of staging files.
const FIRST_SEAT: usize = 256;
/// Words in the header are this far apart. Processors fetch cache lines in pairs.
const WORDS_APART: usize = 128 / 8;
/// It stays in the processor's cache between its copies, and is worth a delivery of its own.
const LARGEST_PAYLOAD: usize = 256 << 10;
/// A writer that passes a multiple of this goes back to the start if its reader has kept up. So such traffic touches
/// little memory, and stays in the cache.
const REWIND_STEP: usize = 8 << 10;
/// Until the reader has followed it there, it has only the room that it has passed. That must hold this many entries.
const ENTRIES_BEFORE_REWIND: usize = 4;

pub fn corrupt(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: {what} in shared memory"))
}

fn entry_size(len: usize) -> usize {
    (PREFIX + len).next_multiple_of(ALIGNMENT)
}

/// One of the two rings of some memory, whose data is twice a power of two.
#[derive(Clone)]
pub struct Ring {
    memory: Arc<SharedMemory>,
    /// 0 or 1.
    index: usize,
    capacity: usize,
}

impl Ring {
    pub fn both(memory: SharedMemory) -> [Self; 2] {
        let (capacity, memory) = (memory.data().len() / 2, Arc::new(memory));
        [0, 1].map(|index| Self { memory: memory.clone(), index, capacity })
    }

    #[inline]
    fn cursor(&self, number: usize) -> Cursor<'_> {
        let words = &self.memory.header()[(4 * self.index + 2 * number) * WORDS_APART..];
        Cursor { position: &words[0], is_awaited: &words[WORDS_APART] }
    }

    #[inline]
    pub fn written(&self) -> Cursor<'_> {
        self.cursor(0)
    }

    #[inline]
    pub fn read(&self) -> Cursor<'_> {
        self.cursor(1)
    }

    /// The inode of the file that the reader has mapped for a seat, or 0.
    pub fn seat(&self, seat: usize) -> &AtomicU64 {
        &self.memory.header()[FIRST_SEAT + self.index * SEATS + seat]
    }

    #[inline]
    fn offset_of(&self, position: u64) -> usize {
        position as usize & (self.capacity - 1)
    }

    /// Its bytes from an offset to its end.
    #[inline]
    pub(super) fn bytes_from(&self, offset: usize) -> VolatileSlice<'_> {
        self.memory.data().skip(self.index * self.capacity).take(self.capacity).skip(offset)
    }

    #[inline]
    pub(super) fn write_at(&self, offset: usize, bytes: VolatileSlice<'_>) {
        self.memory.data_mut().write_at(self.index * self.capacity + offset, bytes);
    }
}

/// Where the next entry goes.
#[derive(Clone, Copy)]
pub struct Room {
    /// The bytes to the end of the ring, if it is to go at the start.
    skipped: usize,
    len: usize,
    is_lent: bool,
}

impl Room {
    /// Says whether the entry's payload lies in a staging file.
    pub fn into_lent(self, is_lent: bool) -> Self {
        Self { is_lent, ..self }
    }
}

pub struct Writer {
    pub ring: Ring,
    pub written: u64,
    /// The reader's position when it was last looked at. A look costs a cache miss.
    pub read: u64,
}

impl Writer {
    pub fn new(ring: Ring) -> Self {
        Self { ring, written: 0, read: 0 }
    }

    /// A part of the ring, and a page's headers. The next messages are then written while the last is read.
    pub fn max_message(&self) -> usize {
        (self.ring.capacity / 4).min(LARGEST_PAYLOAD) + 1024
    }

    fn free(&self) -> usize {
        self.ring.capacity - (self.written - self.read) as usize
    }

    pub fn look_at_reader(&mut self) -> Result<()> {
        let read = self.ring.read().load();
        if !(self.read..=self.written).contains(&read) {
            return Err(corrupt("its read cursor is out of range"));
        }
        self.read = read;
        Ok(())
    }

    /// Finds room for up to [`Self::max_message`] bytes, unless the reader has yet to make it.
    #[inline]
    pub fn find_room(&mut self, len: usize) -> Result<Option<Room>> {
        let (size, offset) = (entry_size(len), self.ring.offset_of(self.written));
        let to_end = self.ring.capacity - offset;
        let may_rewind = offset >= ENTRIES_BEFORE_REWIND * size && offset % REWIND_STEP + size >= REWIND_STEP;
        let needed = if size > to_end { to_end + size } else { size };
        if may_rewind || needed > self.free() {
            self.look_at_reader()?;
        }
        let goes_at_start = size > to_end || (may_rewind && self.read == self.written);
        Ok((needed <= self.free()).then_some(Room {
            skipped: if goes_at_start { to_end } else { 0 },
            len,
            is_lent: false,
        }))
    }

    /// The parts must have the length that the room was found for. Returns whether to ring the reader's doorbell.
    #[inline]
    #[must_use]
    pub fn write<'a>(&mut self, room: Room, parts: impl Iterator<Item = VolatileSlice<'a>>) -> bool {
        if room.skipped > 0 {
            self.ring.write_at(self.ring.offset_of(self.written), SKIP.to_le_bytes()[..].into());
            self.written += room.skipped as u64;
        }
        let mut offset = self.ring.offset_of(self.written);
        self.ring.write_at(offset, (room.len as u64 | if room.is_lent { LENT } else { 0 }).to_le_bytes()[..].into());
        offset += PREFIX;
        for part in parts {
            self.ring.write_at(offset, part);
            offset += part.len();
        }
        self.written += entry_size(room.len) as u64;
        self.ring.written().publish(self.written)
    }

    /// Gives the ring's memory back to the system, if nothing in it is unread.
    pub fn trim(&mut self) -> Result<()> {
        self.look_at_reader()?;
        if self.read == self.written {
            let Ring { memory, index, capacity } = &self.ring;
            memory.discard(index * capacity..(index + 1) * capacity);
        }
        Ok(())
    }
}

pub struct Reader {
    pub ring: Ring,
    read: u64,
    /// The writer's position at the last [`Self::look_at_writer`].
    written: u64,
}

impl Reader {
    pub fn new(ring: Ring) -> Self {
        Self { ring, read: 0, written: 0 }
    }

    /// Whether there is anything to read, or to fail on.
    #[inline]
    pub fn is_readable(&self) -> bool {
        self.ring.written().load() != self.read
    }

    /// [`Self::read`] goes no further than the writer has now, so a fast writer cannot keep this end reading.
    #[inline]
    pub fn look_at_writer(&mut self) -> Result<()> {
        let written = self.ring.written().load();
        if !(self.written..=self.read + self.ring.capacity as u64).contains(&written) {
            return Err(corrupt("its write cursor is out of range"));
        }
        self.written = written;
        Ok(())
    }

    /// The next entry, if there is one, and whether its payload is lent. [`Self::release`] must follow.
    #[inline]
    pub fn read(&mut self) -> Result<Option<(VolatileSlice<'_>, bool)>> {
        while self.read != self.written {
            let rest = self.ring.bytes_from(self.ring.offset_of(self.read));
            let prefix = rest.read_at(0).map_or(SKIP, u64::from_le_bytes);
            let len = (prefix & !LENT).min(rest.len() as u64) as usize;
            let size = if prefix == SKIP { rest.len() } else { entry_size(len) };
            if size > rest.len() || size as u64 > self.written - self.read {
                return Err(corrupt("a message is longer than what was written"));
            }
            self.read += size as u64;
            if prefix != SKIP {
                return Ok(Some((rest.skip(PREFIX).take(len), prefix & LENT != 0)));
            }
        }
        Ok(None)
    }

    #[inline]
    pub fn has_caught_up(&self) -> bool {
        self.read == self.written
    }

    /// Lets the writer reuse what has been read. Returns whether to ring its doorbell.
    #[inline]
    #[must_use]
    pub fn release(&self) -> bool {
        self.ring.read().publish(self.read)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::seeded::for_each_seed;

    const CAPACITY: usize = 64 << 10;

    fn ends() -> (Writer, Reader) {
        let [_, ring] = Ring::both(SharedMemory::create(2 * CAPACITY).unwrap().0);
        (Writer::new(ring.clone()), Reader::new(ring))
    }

    fn write(writer: &mut Writer, bytes: &[u8]) -> bool {
        let Some(room) = writer.find_room(bytes.len()).unwrap() else { return false };
        let (front, back) = bytes.split_at(bytes.len() / 3);
        _ = writer.write(room, [front.into(), back.into()].into_iter());
        true
    }

    fn read(reader: &mut Reader) -> Result<Option<Vec<u8>>> {
        reader.look_at_writer()?;
        let message = reader.read().map(|entry| entry.map(|(bytes, _)| bytes.to_vec()));
        _ = reader.release();
        message
    }

    #[test]
    fn messages_of_any_size_arrive_whole_and_an_empty_ring_takes_the_largest() {
        for_each_seed(0..50, |mut random| {
            let ((mut writer, mut reader), mut unread) = (ends(), VecDeque::new());
            for number in 0..2000 {
                if random.one_in(2) {
                    let most = random.pick(&[100, 100, 5000, writer.max_message()]);
                    let message = vec![number as u8; most - random.below(most + 1)];
                    let has_fitted = write(&mut writer, &message);
                    assert!(has_fitted || !unread.is_empty());
                    unread.extend(has_fitted.then_some(message));
                } else if random.one_in(50) {
                    writer.trim().unwrap();
                } else {
                    assert_eq!(read(&mut reader).unwrap(), unread.pop_front());
                }
            }
        });
    }

    #[test]
    fn traffic_whose_reader_keeps_up_stays_near_the_start() {
        for (largest, touched) in [(300, REWIND_STEP), (6000, 4 * REWIND_STEP)] {
            let (mut writer, mut reader) = ends();
            for number in 0..10_000 {
                assert!(write(&mut writer, &vec![1; number % largest]));
                read(&mut reader).unwrap().unwrap();
            }
            assert!(reader.ring.bytes_from(touched).to_vec().iter().all(|byte| *byte == 0));
        }
    }

    #[test]
    fn a_cursor_or_a_length_that_cannot_be_is_a_violation() {
        let is_violation = |error: Error| error.kind() == ErrorKind::Protocol;
        for written in [1, 63, CAPACITY as u64 + 64, u64::MAX] {
            let (_, mut reader) = ends();
            _ = reader.ring.written().publish(written);
            assert!(read(&mut reader).is_err_and(is_violation), "{written}");
        }
        for len in [57, CAPACITY as u64, 1 << 32, SKIP - 1, SKIP] {
            let (mut writer, mut reader) = ends();
            write(&mut writer, b"short");
            reader.ring.write_at(0, len.to_le_bytes()[..].into());
            assert!(read(&mut reader).is_err_and(is_violation), "{len}");
        }
        let (mut writer, reader) = ends();
        _ = reader.ring.read().publish(64);
        assert!(writer.trim().is_err_and(is_violation));
    }
}
