//! Lets a page's payload stay where it was staged. The ring carries only where that is, and the reader copies from there.
//!
//! A staging file takes a *seat* of the link when its first piece is sent: the writer passes it over the doorbell, and the reader
//! maps it and puts its inode in the seat's word. Until then, and if the reader cannot map it, its pieces go through the ring.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use super::buffer::Ring;
use super::doorbell::Doorbell;
use crate::memory::{FileView, Memory, Span, Staging, VolatileSlice};
use crate::table::pop_front_if;

pub const SEATS: usize = Staging::MOST_FILES;
/// A small message can find this much in front of it.
const MOST_LENT_BYTES: usize = 8 << 20;

/// Where a payload lies: its seat, offset and length as u32s, and 4 reserved bytes.
pub type Reference = [u8; 16];

#[derive(Default)]
pub struct Lender {
    seats: Vec<Option<Weak<Memory>>>,
    /// Each with the reader's position at which it has been read.
    loans: VecDeque<(u64, Span)>,
    lent_bytes: usize,
}

impl Lender {
    /// `None` if the payload is to be copied.
    pub fn reference_to(&mut self, payload: &Span, ring: &Ring, doorbell: &Doorbell) -> Option<Reference> {
        let (memory, file) = (payload.memory(), payload.memory().file()?);
        let is_seat = |seat: &Option<Weak<Memory>>| seat.as_ref().is_some_and(|it| it.as_ptr() == Arc::as_ptr(memory));
        let Some(seat) = self.seats.iter().position(is_seat) else {
            self.free_seats(doorbell);
            self.seats.resize(SEATS, None);
            let seat = self.seats.iter().position(Option::is_none)?;
            let is_passed = doorbell.pass(seat, Some(file.descriptor.as_fd()));
            self.seats[seat] = is_passed.then(|| Arc::downgrade(memory));
            return None;
        };
        let reference = seat as u128 | (payload.offset() as u128) << 32 | (payload.len() as u128) << 64;
        (ring.seat(seat).load(Acquire) == file.inode).then(|| reference.to_le_bytes())
    }

    pub fn has_room(&self) -> bool {
        self.lent_bytes < MOST_LENT_BYTES
    }

    #[inline]
    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    pub fn lend(&mut self, payload: Span, until_read: u64) {
        self.lent_bytes += payload.len();
        self.loans.push_back((until_read, payload));
    }

    pub fn handle_read(&mut self, read: u64) {
        while let Some((_, payload)) = pop_front_if(&mut self.loans, |(until_read, _)| *until_read <= read) {
            self.lent_bytes -= payload.len();
        }
    }

    /// Tells the reader to unmap the files that have been freed.
    pub fn free_seats(&mut self, doorbell: &Doorbell) {
        for (number, seat) in self.seats.iter_mut().enumerate() {
            seat.take_if(|memory| memory.strong_count() == 0 && doorbell.pass(number, None));
        }
    }
}

impl Drop for Lender {
    /// A reader reads what was written before the link closed, and must not find later messages' bytes in its place.
    fn drop(&mut self) {
        self.loans.iter().filter_map(|(_, payload)| payload.memory().file()).for_each(|file| file.retire());
    }
}

#[derive(Default)]
pub struct Borrower {
    views: Vec<Option<FileView>>,
}

impl Borrower {
    pub fn handle_seat(&mut self, seat: usize, file: Option<OwnedFd>, ring: &Ring) {
        self.views.resize_with(SEATS, || None);
        let Some(view) = self.views.get_mut(seat) else { return };
        *view = file.and_then(|file| FileView::of(file.as_fd(), Staging::FILE_BYTES));
        ring.seat(seat).store(view.as_ref().map_or(0, |view| view.inode), Release);
    }

    /// Splits an entry into the page's head and its payload. `None` if the entry names bytes that the writer has not passed.
    pub fn resolve<'a>(&'a self, entry: VolatileSlice<'a>) -> Option<(VolatileSlice<'a>, VolatileSlice<'a>)> {
        let reference = u128::from_le_bytes(entry.read_at(0)?);
        let [seat, offset, len] = [0, 32, 64].map(|shift| (reference >> shift) as u32 as usize);
        let payload = self.views.get(seat)?.as_ref()?.bytes().skip(offset).take(len);
        (payload.len() == len).then(|| (entry.skip(size_of::<Reference>()), payload))
    }
}
