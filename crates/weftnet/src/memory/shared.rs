//! Memory that another process maps too. It can change any byte at any moment, so they are only ever copied.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, fstatfs, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use super::{VolatileSlice, VolatileSliceMut};
use crate::{Error, ErrorKind, Result};

/// The first bytes are atomic words, and the rest are data.
const HEADER_BYTES: usize = 4096;
/// Touching a mapping beyond the end of its file raises SIGBUS, so its size must be fixed for good.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// A mapped memfd. It has no name, so it is gone when both processes have let go of it, however they end.
pub struct SharedMemory {
    start: NonNull<u8>,
    data_len: usize,
}

// SAFETY: the bytes are plain data that belongs to no thread.
unsafe impl Send for SharedMemory {}
// SAFETY: they are reached only as atomics and through `VolatileSlice`, which copies.
unsafe impl Sync for SharedMemory {}

fn unfit(why: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: its shared memory {why}"))
}

impl SharedMemory {
    /// Zeroed memory, and the file to pass to the peer. The system backs each page when it is first touched.
    pub fn create(data_len: usize) -> Result<(Self, OwnedFd)> {
        let size = (HEADER_BYTES + data_len) as u64;
        // The limit on files holds for a memfd too, and growing one past it raises SIGXFSZ, which ends the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size) {
            return Err(Error::system("create shared memory", Errno::FBIG));
        }
        let create = || {
            let file = memfd_create("weftnet", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, size)?;
            fcntl_add_seals(&file, SEALS)?;
            // SAFETY: it has just been given that size, and sealed.
            rustix::io::Result::Ok((unsafe { Self::map(file.as_fd(), data_len) }?, file))
        };
        create().map_err(|error| Error::system("create shared memory", error))
    }

    /// Maps a peer's file, if no use of it can fault and `is_wanted` accepts the length of its data.
    ///
    /// The error is [`ErrorKind::Protocol`] only if the file is seen to be unfit. A call that fails is this end's own
    /// trouble, as when its sandbox forbids the call.
    pub fn adopt(file: BorrowedFd<'_>, is_wanted: impl FnOnce(usize) -> bool) -> Result<Self> {
        let cannot_inspect = |error| Error::system("inspect shared memory", error);
        let seals = match fcntl_get_seals(file) {
            // This kind of file has no seals.
            Err(Errno::INVAL) => SealFlags::empty(),
            seals => seals.map_err(cannot_inspect)?,
        };
        if !seals.contains(SEALS) {
            return Err(unfit("is not a sealed memfd"));
        }
        if seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE) {
            return Err(unfit("cannot be written"));
        }
        // Huge pages can run out, which raises SIGBUS too.
        if i128::from(fstatfs(file).map_err(cannot_inspect)?.f_type) != i128::from(libc::TMPFS_MAGIC) {
            return Err(unfit("is not made of ordinary pages"));
        }
        let size = usize::try_from(fstat(file).map_err(cannot_inspect)?.st_size).ok();
        let data_len = size.and_then(|size| size.checked_sub(HEADER_BYTES));
        let Some(data_len) = data_len else { return Err(unfit("is too small")) };
        if !is_wanted(data_len) {
            return Err(unfit("has the wrong size"));
        }
        // SAFETY: its seals were checked before its size was.
        unsafe { Self::map(file, data_len) }.map_err(|error| Error::system("map shared memory", error))
    }

    /// # Safety
    ///
    /// The file holds a header and so much data, and cannot shrink.
    unsafe fn map(file: BorrowedFd<'_>, data_len: usize) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), HEADER_BYTES + data_len, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, data_len })
    }

    #[inline]
    pub fn header(&self) -> &[AtomicU64; HEADER_BYTES / 8] {
        // SAFETY: the mapping starts a page and holds the header. Any bits are a valid atomic, whoever writes them.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    pub fn data(&self) -> VolatileSlice<'_> {
        // SAFETY: the bytes stay mapped while `self` is borrowed, and no reference to them is ever made.
        unsafe { VolatileSlice::from_raw_parts(self.start.as_ptr().add(HEADER_BYTES), self.data_len) }
    }

    #[inline]
    pub fn data_mut(&self) -> VolatileSliceMut<'_> {
        // SAFETY: as for `data`.
        unsafe { VolatileSliceMut::from_raw_parts(self.start.as_ptr().add(HEADER_BYTES), self.data_len) }
    }

    /// Gives the whole pages of a range of the data back to the system. Both processes read zeroes there afterwards.
    pub fn discard(&self, range: Range<usize>) {
        let page = rustix::param::page_size();
        let start = (HEADER_BYTES + range.start).next_multiple_of(page);
        let end = (HEADER_BYTES + range.end.min(self.data_len)) / page * page;
        if start < end {
            // SAFETY: the range is within the data, to which no reference exists.
            unsafe { madvise(self.start.as_ptr().add(start).cast(), end - start, Advice::LinuxRemove) }.ok();
        }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is our mapping, and nothing borrows it any more.
        unsafe { munmap(self.start.as_ptr().cast(), HEADER_BYTES + self.data_len) }.ok();
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn memfd(len: usize, seals: SealFlags) -> OwnedFd {
        let file = memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        ftruncate(&file, len as u64).unwrap();
        fcntl_add_seals(&file, seals).unwrap();
        file
    }

    #[test]
    fn a_file_that_could_fault_is_refused() {
        let right = HEADER_BYTES + 8192;
        for (file, words) in [
            (memfd(right, SealFlags::empty()), "not a sealed memfd"),
            (memfd(right, SEALS - SealFlags::SHRINK), "not a sealed memfd"),
            (File::open("/dev/zero").unwrap().into(), "not a sealed memfd"),
            (memfd(0, SEALS), "too small"),
            (memfd(right - 1, SEALS), "wrong size"),
            (memfd(right, SEALS | SealFlags::WRITE), "cannot be written"),
        ] {
            let error = SharedMemory::adopt(file.as_fd(), |len| len == 8192).err().unwrap();
            assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn both_mappings_show_the_same_bytes_and_neither_end_can_shrink_them() {
        let (ours, file) = SharedMemory::create(1 << 20).unwrap();
        let theirs = SharedMemory::adopt(file.as_fd(), |len| len == 1 << 20).unwrap();
        assert!(ours.data_mut().write_at(500_000, b"here"[..].into()));
        assert_eq!(theirs.data().read_at(500_000), Some(*b"here"));
        assert_eq!(ftruncate(&file, 0), Err(Errno::PERM));
        ours.discard(0..1 << 20);
        assert_eq!(theirs.data().read_at(500_000), Some([0; 4]));
    }
}
