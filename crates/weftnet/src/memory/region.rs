#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use bytes::BytesMut;

use super::owner::{AdoptedOwner, Pinned};
use super::region_bytes::RegionBytes;
use super::span::Owner;
use super::users::{User, UserCount};
use super::{Memory, RegionSlice, Target};
use crate::error::check_range;
use crate::{Error, ErrorKind, Result};

/// Memory that connections send from and receive into without copying: allocated here, or adopted from the caller.
///
/// It can be written only while no [`RegionSlice`] of it exists, so nothing changes under a send. To write one part while
/// another is in flight, [split](Self::split_to) it. Each part is a region of its own, and they share their registrations.
///
/// ```
/// let mut second = weftnet::Region::from(vec![0; 8192]);
/// let mut first = second.split_to(4096)?;
/// first.get_mut().unwrap()[..5].copy_from_slice(b"hello");
///
/// let in_flight = first.slice(..5).unwrap();
/// assert!(first.get_mut().is_none() && second.get_mut().is_some());
/// drop(in_flight);
/// assert!(first.get_mut().is_some());
/// # Ok::<(), weftnet::Error>(())
/// ```
///
/// A region is _being written_ while a device or the peer may put bytes there, which can outlast a receive or a read
/// that was cancelled. It reads as empty until that is over, and [`writable`](Self::writable) waits for it.
pub struct Region {
    bytes: RegionBytes,
    /// Every slice, send and exposure.
    readers: Arc<UserCount>,
    /// Every target.
    writers: Arc<UserCount>,
}

impl Region {
    /// Allocates `len` bytes, zeroed and page-aligned. Each device registers them when it first uses them.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self::unused(RegionBytes::all_of(Memory::zeroed(len)?)))
    }

    /// Adopts memory where it is: a `Vec`, a writable mapping, or anything else that lends bytes.
    ///
    /// The owner is dropped with the last part or slice. If a send or a transfer outlasts those, it is dropped
    /// afterwards, on another thread. Verbs registers each adoption anew, so adopt a large buffer once and use it often.
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        let mut owner = Pinned::new(owner);
        let bytes = owner.get().as_mut();
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the bytes are borrowed from the owner, which is neither moved nor used again until it is dropped.
        unsafe { Self::from_raw_parts(start, len, owner) }
    }

    /// Adopts memory by its address, such as a DMA buffer. `owner` is kept as [`from_owner`](Self::from_owner) says.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped:
    /// - the `len` bytes at `start` are initialised, readable and writable, and stay mapped to the same pages;
    /// - no Rust reference to them is made but through this region, its parts and its slices;
    /// - a device or another process writes only bytes that no slice, reference, send or receive covers.
    ///
    /// [`slice`](Self::slice) and [`split_to`](Self::split_to) touch no bytes, so they can pick the finished ones out of
    /// a ring that a device is filling. Dereferencing a region, as `len` does, makes a reference to all of it.
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize, owner: impl Send + 'static) -> Self {
        // SAFETY: the caller's promise.
        Self::unused(RegionBytes::all_of(unsafe { Memory::adopted(start, len, AdoptedOwner::new(owner)) }))
    }

    /// Lets connections with [`keep_regions_open`](crate::ConnectionOptions::keep_regions_open) keep this region registered
    /// between messages. That holds for every part of the same memory, whether it was split off before this call or is later.
    ///
    /// # Safety
    ///
    /// The peer of each such connection that receives into any part can write all of the memory, until the memory is dropped or
    /// the connection closes. It must write only where the protocol has granted it a place, as weftnet itself does. A peer that
    /// wrote anywhere else would change bytes behind a Rust reference.
    pub unsafe fn trust_peers(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.bytes.memory.trust_peers() };
    }

    fn unused(bytes: RegionBytes) -> Self {
        Self { bytes, readers: Arc::default(), writers: Arc::default() }
    }

    /// How many bytes it has, even while it is being written.
    pub fn size(&self) -> usize {
        self.bytes.len
    }

    /// The bytes to write, unless it has a slice or an unfinished send, or is being written.
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: no other region overlaps it. No slice, span or target of it exists, and none can be made while it is
        // borrowed. A peer keeps a key only after `trust_peers`, whose caller vouches for it.
        self.is_unused().then(|| unsafe { std::slice::from_raw_parts_mut(self.bytes.start(), self.bytes.len) })
    }

    /// Waits until [`get_mut`](Self::get_mut) gives the bytes, so drop your own slices of it first. Dropping the future
    /// changes nothing.
    pub async fn writable(&mut self) -> &mut [u8] {
        self.readers.wait_for_zero().await;
        self.writers.wait_for_zero().await;
        self.get_mut().unwrap_or_default()
    }

    /// A part to send. `None` if the range is out of bounds, or the region is being written.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<RegionSlice> {
        let bytes = self.bytes.part(range).filter(|_| !self.is_being_written())?;
        // SAFETY: no target exists, and neither `get_mut` nor `target` gives the bytes out while a reader is counted.
        Some(unsafe { RegionSlice::new(bytes, self.readers.add_user()) })
    }

    /// Takes off the first `len` bytes as a region of their own. It fails if there are fewer, or if the region is in use.
    pub fn split_to(&mut self, len: usize) -> Result<Self> {
        check_range("the length to split off", len, 0, self.size())?;
        self.check_unused()?;
        let front = RegionBytes { memory: self.bytes.memory.clone(), offset: self.bytes.offset, len };
        self.bytes.offset += len;
        self.bytes.len -= len;
        Ok(Self::unused(front))
    }

    /// Appends the part that follows it in memory. An empty region takes any. It gives `next` back if that is another
    /// part, or if either is in use.
    pub fn unsplit(&mut self, next: Self) -> Result<(), Self> {
        if !self.is_unused() || !next.is_unused() {
            return Err(next);
        }
        if self.size() == 0 {
            *self = next;
        } else if self.bytes.is_followed_by(&next.bytes) {
            self.bytes.len += next.size();
        } else if next.size() > 0 {
            return Err(next);
        }
        Ok(())
    }

    fn is_unused(&self) -> bool {
        self.readers.is_zero() && !self.is_being_written()
    }

    pub(crate) fn is_being_written(&self) -> bool {
        !self.writers.is_zero()
    }

    /// Whether it is all of what [`Self::new`] has allocated.
    pub(crate) fn is_whole_allocation(&self) -> bool {
        self.bytes.memory.is_own_mapping() && self.size() == self.bytes.memory.size()
    }

    pub(crate) fn check_unlent(&self) -> Result<()> {
        if self.readers.is_zero() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::InvalidInput,
            "the region cannot be changed while a slice, a send or an exposure of it exists",
        ))
    }

    fn check_unused(&self) -> Result<()> {
        self.check_unlent()?;
        if self.is_being_written() {
            let cause =
                "the region is still being written, for a call that was cancelled or an exposure that was dropped";
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        Ok(())
    }

    /// Until the result is dropped, a call that would wait for the region fails instead.
    pub(crate) fn mark_lent(&self) -> User {
        self.readers.add_user()
    }

    pub(crate) async fn wait_for_writers(&self) {
        self.writers.wait_for_zero().await;
    }

    /// All of it, for a device or the peer to write. The region reads as empty until the target is dropped.
    pub(crate) fn target(&mut self) -> Result<Target> {
        self.check_unused()?;
        let owner = Owner::Region { _user: self.writers.add_user() };
        // SAFETY: nothing borrows the bytes now, and nothing lends them while a writer is counted.
        Ok(unsafe { Target::new(&self.bytes.memory, self.bytes.offset, self.bytes.len, owner) })
    }
}

impl Default for Region {
    /// An empty region.
    fn default() -> Self {
        // SAFETY: there are no bytes.
        Self::unused(RegionBytes::all_of(unsafe { Memory::foreign(std::ptr::null_mut(), 0) }))
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let len = if self.is_being_written() { 0 } else { self.size() };
        // SAFETY: no target exists, and none can be made while it is borrowed. A peer keeps a key only after
        // `trust_peers`, whose caller vouches for it.
        unsafe { std::slice::from_raw_parts(self.bytes.start(), len) }
    }
}

impl From<Vec<u8>> for Region {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_owner(bytes)
    }
}

impl From<BytesMut> for Region {
    fn from(bytes: BytesMut) -> Self {
        Self::from_owner(bytes)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Region({} bytes)", self.size())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};
    use std::thread::{self, ThreadId};

    use super::*;

    #[test]
    fn a_region_lends_no_bytes_while_a_device_may_write_it() {
        let mut region = Region::new(100).unwrap();
        let part = region.target().unwrap().split_to(1);
        assert!(region.is_empty() && region.get_mut().is_none() && region.target().is_err());
        assert!(region.slice(..1).is_none() && region.split_to(1).is_err() && region.size() == 100);
        drop(part);
        let slice = region.slice(..100).unwrap();
        assert!(region.target().is_err());
        drop(slice);
        assert!(region.target().is_ok());
    }

    #[test]
    fn only_unused_neighbours_join() {
        let mut last = Region::from((0..9).collect::<Vec<u8>>());
        assert_eq!(last.split_to(10).unwrap_err().kind(), ErrorKind::OutOfRange);
        let (mut first, middle) = (last.split_to(3).unwrap(), last.split_to(3).unwrap());
        let last = first.unsplit(last).unwrap_err();
        first.unsplit(Region::from(vec![0; 9]).split_to(3).unwrap()).unwrap_err();

        let slice = middle.slice(1..=1).unwrap();
        assert_eq!(slice[..], [4]);
        assert!(middle.slice(..4).is_none() && middle.slice(..=usize::MAX).is_none() && slice.slice(2..).is_none());
        let middle = first.unsplit(middle).unwrap_err();
        drop(slice);

        let mut whole = Region::default();
        for part in [first, middle, Region::default(), last] {
            whole.unsplit(part).unwrap();
        }
        assert!(whole.iter().copied().eq(0..9));
    }

    struct Telling([u8; 8], Sender<ThreadId>);

    impl AsMut<[u8]> for Telling {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }

    impl Drop for Telling {
        fn drop(&mut self) {
            self.1.send(thread::current().id()).unwrap();
        }
    }

    #[test]
    fn an_owner_is_dropped_by_the_last_handle_and_never_where_a_span_is() {
        let (tell, dropped_on) = channel();
        let mut region = Region::from_owner(Telling([7; 8], tell.clone()));
        let slice = region.split_to(4).unwrap().slice(..).unwrap();
        drop(region);
        assert!(dropped_on.try_recv().is_err() && slice[..] == [7; 4]);
        drop(slice);
        assert_eq!(dropped_on.try_recv(), Ok(thread::current().id()));

        let span = Region::from_owner(Telling([7; 8], tell)).slice(..).unwrap().span();
        assert!(dropped_on.try_recv().is_err());
        drop(span);
        assert_ne!(dropped_on.recv().unwrap(), thread::current().id());
    }
}
