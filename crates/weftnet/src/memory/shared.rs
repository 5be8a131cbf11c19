//! Memory that another process maps too. It can change any byte at any moment, so they are only ever copied.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rustix::fs::{
    MemfdFlags, SealFlags, Stat, fcntl_add_seals, fcntl_get_seals, fstat, fstatfs, ftruncate, memfd_create,
};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use super::{VolatileSlice, VolatileSliceMut};
use crate::{Error, ErrorKind, Result};

/// The first bytes are atomic words, and the rest are data.
const HEADER_BYTES: usize = 4096;
/// Touching a mapping beyond the end of its file raises SIGBUS, so its size must be fixed for good.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

fn unfit(why: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: its shared memory {why}"))
}

/// It has no name, so it is gone when every process has let go of it, however they end. It is mapped before it is sealed.
fn create_memfd(len: usize, seals: SealFlags) -> Result<(Mapping, OwnedFd)> {
    let create = || {
        // The limit on files holds for a memfd too, and growing one past it raises SIGXFSZ, which ends the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
            return Err(Errno::FBIG);
        }
        let file = memfd_create("weftnet", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, len as u64)?;
        let mapping = Mapping::new(file.as_fd(), len, ProtFlags::READ | ProtFlags::WRITE)?;
        fcntl_add_seals(&file, seals)?;
        Ok((mapping, file))
    };
    create().map_err(|error| Error::system("create shared memory", error))
}

/// The seals and the size of a peer's file, if no use of a mapping of it can fault.
///
/// The error is [`ErrorKind::Protocol`] only if the file is seen to be unfit. A call that fails is this end's own
/// trouble, as when its sandbox forbids the call.
fn inspect(file: BorrowedFd<'_>) -> Result<(SealFlags, Stat)> {
    let cannot_inspect = |error| Error::system("inspect shared memory", error);
    let seals = match fcntl_get_seals(file) {
        // This kind of file has no seals.
        Err(Errno::INVAL) => SealFlags::empty(),
        seals => seals.map_err(cannot_inspect)?,
    };
    if !seals.contains(SEALS) {
        return Err(unfit("is not a sealed memfd"));
    }
    // Huge pages can run out, which raises SIGBUS too.
    if i128::from(fstatfs(file).map_err(cannot_inspect)?.f_type) != i128::from(libc::TMPFS_MAGIC) {
        return Err(unfit("is not made of ordinary pages"));
    }
    Ok((seals, fstat(file).map_err(cannot_inspect)?))
}

/// The start of a file that is at least as long, and cannot shrink.
struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the bytes are plain data that belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: they are reached only as atomics and through `VolatileSlice`, which copies.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd<'_>, len: usize, access: ProtFlags) -> rustix::io::Result<Self> {
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    #[inline]
    fn bytes(&self) -> VolatileSlice<'_> {
        // SAFETY: the bytes stay mapped while `self` is borrowed, and no reference to them is ever made.
        unsafe { VolatileSlice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is our mapping, and nothing borrows it any more.
        unsafe { munmap(self.start.as_ptr().cast(), self.len) }.ok();
    }
}

/// A file that only this process's one mapping can write. Whoever is given it can read all of it, for good.
pub struct SealedFile {
    pub descriptor: OwnedFd,
    /// What both ends know the file by.
    pub inode: u64,
    is_retired: AtomicBool,
}

impl SealedFile {
    /// Returns where it is mapped, too. The caller unmaps it.
    pub(super) fn create(len: usize) -> Result<(Self, NonNull<u8>)> {
        let (mapping, descriptor) = create_memfd(len, SEALS | SealFlags::FUTURE_WRITE)?;
        let inode = inspect(descriptor.as_fd())?.1.st_ino;
        Ok((Self { descriptor, inode, is_retired: false.into() }, ManuallyDrop::new(mapping).start))
    }

    /// Somebody may still read parts that are about to be freed, so no part of it is to be filled again.
    pub fn retire(&self) {
        self.is_retired.store(true, SeqCst);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.is_retired.load(SeqCst)
    }
}

/// A peer's [`SealedFile`], mapped for reading.
pub struct FileView {
    mapping: Mapping,
    pub inode: u64,
}

impl FileView {
    /// `None` if the file is unfit or longer than `most`, or cannot be mapped.
    pub fn of(file: BorrowedFd<'_>, most: usize) -> Option<Self> {
        let (_, stat) = inspect(file).ok()?;
        let len = usize::try_from(stat.st_size).ok().filter(|len| *len <= most)?;
        Some(Self { mapping: Mapping::new(file, len, ProtFlags::READ).ok()?, inode: stat.st_ino })
    }

    pub fn bytes(&self) -> VolatileSlice<'_> {
        self.mapping.bytes()
    }
}

/// Memory that both processes write.
pub struct SharedMemory(Mapping);

impl SharedMemory {
    /// Zeroed memory, and the file to pass to the peer. The system backs each page when it is first touched.
    pub fn create(data_len: usize) -> Result<(Self, OwnedFd)> {
        create_memfd(HEADER_BYTES + data_len, SEALS).map(|(mapping, file)| (Self(mapping), file))
    }

    /// Maps a peer's file, if no use of it can fault and `is_wanted` accepts the length of its data.
    pub fn adopt(file: BorrowedFd<'_>, is_wanted: impl FnOnce(usize) -> bool) -> Result<Self> {
        let (seals, stat) = inspect(file)?;
        if seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE) {
            return Err(unfit("cannot be written"));
        }
        let data_len = usize::try_from(stat.st_size).ok().and_then(|size| size.checked_sub(HEADER_BYTES));
        let Some(data_len) = data_len else { return Err(unfit("is too small")) };
        if !is_wanted(data_len) {
            return Err(unfit("has the wrong size"));
        }
        let mapping = Mapping::new(file, HEADER_BYTES + data_len, ProtFlags::READ | ProtFlags::WRITE);
        mapping.map(Self).map_err(|error| Error::system("map shared memory", error))
    }

    #[inline]
    pub fn header(&self) -> &[AtomicU64; HEADER_BYTES / 8] {
        // SAFETY: the mapping starts a page and holds the header. Any bits are a valid atomic, whoever writes them.
        unsafe { self.0.start.cast().as_ref() }
    }

    #[inline]
    pub fn data(&self) -> VolatileSlice<'_> {
        self.0.bytes().skip(HEADER_BYTES)
    }

    #[inline]
    pub fn data_mut(&self) -> VolatileSliceMut<'_> {
        // SAFETY: the bytes stay mapped for writing while `self` is borrowed, and no reference to them is ever made.
        unsafe { VolatileSliceMut::from_raw_parts(self.0.start.as_ptr().add(HEADER_BYTES), self.data().len()) }
    }

    /// Gives the whole pages of a range of the data back to the system. Both processes read zeroes there afterwards.
    pub fn discard(&self, range: Range<usize>) {
        let page = rustix::param::page_size();
        let start = (HEADER_BYTES + range.start).next_multiple_of(page);
        let end = (HEADER_BYTES + range.end.min(self.data().len())) / page * page;
        if start < end {
            // SAFETY: the range is within the data, to which no reference exists.
            unsafe { madvise(self.0.start.as_ptr().add(start).cast(), end - start, Advice::LinuxRemove) }.ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    use rustix::fs::{FallocateFlags, fallocate};
    use rustix::mm::{MprotectFlags, mprotect};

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
    fn whoever_is_given_a_sealed_file_can_read_it_and_change_nothing() {
        let memory = crate::memory::Memory::in_sealed_file(8192).unwrap();
        // SAFETY: the memory is new, and has that many bytes.
        unsafe { memory.start().write(7) };
        let path = format!("/proc/self/fd/{}", memory.file().unwrap().descriptor.as_raw_fd());
        let reopened = File::options().read(true).write(true).open(path).unwrap();
        let view = FileView::of(reopened.as_fd(), 8192).unwrap();
        assert_eq!(view.bytes().read_at(0), Some([7]));
        assert_eq!(rustix::io::write(&reopened, b"x"), Err(Errno::PERM));
        assert_eq!(Mapping::new(reopened.as_fd(), 8192, ProtFlags::WRITE).err(), Some(Errno::PERM));
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        assert_eq!(fallocate(&reopened, hole, 0, 4096), Err(Errno::PERM));
        // SAFETY: the range is the view's own mapping, and the call is to be refused.
        let upgraded = unsafe { mprotect(view.mapping.start.as_ptr().cast(), 8192, MprotectFlags::WRITE) };
        assert_eq!(upgraded, Err(Errno::ACCESS));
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
