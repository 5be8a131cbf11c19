//! Lets arbitrary bytes scribble on a ring that is in use, for the fuzz target and a property test. Nothing here may panic,
//! except the checks of what must hold whatever the peer does.

use bytes::Buf;

use super::buffer::{Reader, Ring, Writer};
use super::lending::Borrower;
use crate::memory::{Memory, SharedMemory, VolatileSlice};

const CAPACITY: usize = 16 << 10;
const CANARY: u8 = 0xa5;

/// Each step is a byte that picks what happens, a u16 that says where or how much, and a u64 to scribble.
pub fn ring(mut input: &[u8]) {
    let Ok((memory, _)) = SharedMemory::create(2 * CAPACITY) else { return };
    let [ring, neighbour] = Ring::both(memory);
    neighbour.write_at(0, [CANARY; CAPACITY][..].into());
    let (mut writer, mut reader) = (Writer::new(ring.clone()), Reader::new(ring.clone()));
    let (mut borrower, Ok(lent)) = (Borrower::default(), Memory::in_sealed_file(CAPACITY)) else { return };
    borrower.handle_seat(0, lent.file().and_then(|file| file.descriptor.try_clone().ok()), &ring);
    while let (Ok(choice), Ok(amount), Ok(value)) = (input.try_get_u8(), input.try_get_u16_le(), input.try_get_u64_le())
    {
        let amount = usize::from(amount);
        match choice % 8 {
            0 => ring.write_at(amount % CAPACITY / 8 * 8, value.to_le_bytes()[..].into()),
            1 => _ = ring.written().publish(value),
            2 => _ = ring.written().publish(ring.written().load().wrapping_add(amount as u64)),
            3 => _ = ring.read().publish(value),
            4 => {
                let reference =
                    (u128::from(value % 2) | u128::from(value >> 1) << 32 | (amount as u128) << 64).to_le_bytes();
                let Ok(room) = writer.find_room(reference.len()) else { break };
                _ = room.map(|room| writer.write(room.into_lent(true), [reference[..].into()].into_iter()));
            }
            5 => {
                let message = vec![0; amount % writer.max_message()];
                let Ok(room) = writer.find_room(message.len()) else { break };
                _ = room.map(|room| writer.write(room, [message[..].into()].into_iter()));
            }
            _ => {
                let Some(bytes) = read_all(&mut reader, &borrower) else { break };
                assert!(bytes <= CAPACITY, "it read more than the ring holds");
            }
        }
    }
    assert!(neighbour.bytes_from(0).to_vec() == [CANARY; CAPACITY], "the other ring was written");
}

/// `None` after a violation.
fn read_all(reader: &mut Reader, borrower: &Borrower) -> Option<usize> {
    reader.look_at_writer().ok()?;
    let mut bytes = 0;
    let copy = |(entry, is_lent): (VolatileSlice<'_>, bool)| {
        let payload = borrower.resolve(entry).filter(|_| is_lent).map(|(_, payload)| payload.to_vec());
        assert!(payload.is_none_or(|payload| payload.len() <= CAPACITY), "it read more than the file holds");
        entry.to_vec()
    };
    while let Some(message) = reader.read().ok()?.map(copy) {
        bytes += message.len().max(1);
    }
    _ = reader.release();
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use crate::seeded::for_each_seed;

    #[test]
    fn no_scribbling_takes_an_end_outside_its_ring() {
        for_each_seed(0..2000, |mut random| {
            let mut step = || {
                let choice = if random.one_in(8) { random.below(4) } else { 4 + random.below(4) };
                let (near, far) = (random.below(200) as u64, random.below(40_000) as u64);
                let value = random.pick(&[near, far, far * 64, u64::MAX - near, u64::MAX]);
                [&[choice as u8][..], &(random.below(1 << 16) as u16).to_le_bytes(), &value.to_le_bytes()].concat()
            };
            super::ring(&(0..100).flat_map(|_| step()).collect::<Vec<_>>());
        });
    }
}
