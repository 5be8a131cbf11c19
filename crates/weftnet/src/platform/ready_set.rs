//! Tells with one system call which of many descriptors are readable.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::reactor::open_epoll_set;
use crate::{Error, Result};

/// epoll names any others first the next time.
const MOST_READABLE: usize = 64;

/// It is readable itself while any of them is. A descriptor leaves it by being closed.
pub struct ReadySet(OwnedFd);

impl ReadySet {
    pub fn new() -> Result<Self> {
        open_epoll_set().map(Self)
    }

    pub fn add(&self, descriptor: impl AsFd, number: usize) -> Result<()> {
        let added = epoll::add(&self.0, descriptor, EventData::new_u64(number as u64), EventFlags::IN);
        added.map_err(|error| Error::system("watch a queue", error))
    }

    /// Closing it is not enough while a forked child has it too.
    pub fn remove(&self, descriptor: impl AsFd) {
        epoll::delete(&self.0, descriptor).ok();
    }

    /// Their numbers.
    pub fn readable(&self) -> ArrayVec<usize, MOST_READABLE> {
        let mut room = [const { MaybeUninit::<epoll::Event>::uninit() }; MOST_READABLE];
        let Ok((events, _)) = epoll::wait(&self.0, &mut room, Some(&Timespec::default())) else {
            return ArrayVec::new();
        };
        events.iter().map(|event| { event.data }.u64() as usize).collect()
    }
}

impl AsFd for ReadySet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
