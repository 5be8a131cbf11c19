#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::cache::Registrations;
use super::owner::AdoptedOwner;
use super::shared::SealedFile;
use crate::{Error, ErrorKind, Result};

/// Bytes at a fixed address, with their registrations. They are reached only through spans.
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    pub(super) registrations: Arc<Registrations>,
    origin: Origin,
    /// JavaScript can write the bytes at any moment, so Rust must never borrow them.
    is_shared_with_javascript: AtomicBool,
    /// Its user has vouched that a peer with a key writes only what it is granted.
    trusts_peers: AtomicBool,
}

enum Origin {
    OwnMapping,
    /// A mapping of this process's own, which others may read through the file.
    File(SealedFile),
    /// Its spans keep it in place.
    Foreign,
    /// Its owner does.
    Adopted {
        owner: AdoptedOwner,
        is_read_only: bool,
    },
}

// SAFETY: the bytes are plain data that belongs to no thread, and an owner is `Send`.
unsafe impl Send for Memory {}
// SAFETY: this type never touches the bytes, and an owner is reached only through `&mut self`.
unsafe impl Sync for Memory {}

impl Memory {
    /// Zeroed and page-aligned. The system backs each page when it is first touched.
    pub(super) fn zeroed(len: usize) -> Result<Arc<Self>> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len.max(1), access, kind, -1, 0) };
        let start = NonNull::new(start.cast::<u8>()).filter(|_| start != libc::MAP_FAILED);
        let start = start.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {len} bytes")))?;
        Ok(Self::at(start.as_ptr(), len, Origin::OwnMapping))
    }

    /// Zeroed memory that no other process can change, though it is given the file.
    pub(crate) fn in_sealed_file(len: usize) -> Result<Arc<Self>> {
        let (file, start) = SealedFile::create(len)?;
        Ok(Self::at(start.as_ptr(), len, Origin::File(file)))
    }

    pub fn file(&self) -> Option<&SealedFile> {
        if let Origin::File(file) = &self.origin { Some(file) } else { None }
    }

    /// # Safety
    ///
    /// The bytes stay readable, writable and in place while any span of them exists.
    pub(super) unsafe fn foreign(start: *mut u8, len: usize) -> Arc<Self> {
        Self::at(start, len, Origin::Foreign)
    }

    /// # Safety
    ///
    /// The bytes stay readable, writable and in place until `owner` is dropped.
    pub(super) unsafe fn adopted(start: *mut u8, len: usize, owner: AdoptedOwner) -> Arc<Self> {
        Self::at(start, len, Origin::Adopted { owner, is_read_only: false })
    }

    /// # Safety
    ///
    /// The bytes stay readable and in place until `owner` is dropped. No target or `SpanMut` is made of them.
    pub(super) unsafe fn adopted_read_only(start: *const u8, len: usize, owner: AdoptedOwner) -> Arc<Self> {
        Self::at(start.cast_mut(), len, Origin::Adopted { owner, is_read_only: true })
    }

    fn at(start: *mut u8, len: usize, origin: Origin) -> Arc<Self> {
        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        let (is_shared_with_javascript, trusts_peers) = Default::default();
        Arc::new(Self { start, len, registrations: Arc::default(), origin, is_shared_with_javascript, trusts_peers })
    }

    /// Call this before JavaScript is given any of the bytes. From then on, spans only copy to and from them.
    ///
    /// # Safety
    ///
    /// No Rust reference to the bytes exists, and no `Region` is made of them.
    pub unsafe fn share_with_javascript(&self) {
        self.is_shared_with_javascript.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn is_shared_with_javascript(&self) -> bool {
        self.is_shared_with_javascript.load(Relaxed)
    }

    /// # Safety
    ///
    /// As for [`Region::trust_peers`](super::Region::trust_peers).
    pub(super) unsafe fn trust_peers(&self) {
        self.trusts_peers.store(true, Relaxed);
    }

    /// Whether a peer may keep a key to all of it between messages. Such a peer could write behind a Rust reference.
    pub(super) fn may_stay_open(&self) -> bool {
        self.is_shared_with_javascript() || self.trusts_peers.load(Relaxed)
    }

    pub(super) fn is_own_mapping(&self) -> bool {
        matches!(self.origin, Origin::OwnMapping)
    }

    pub(super) fn is_read_only(&self) -> bool {
        matches!(self.origin, Origin::Adopted { is_read_only: true, .. })
    }

    /// For its last holder, if that holds no lock. Adopted memory is empty afterwards.
    pub(super) fn drop_owner_here(&mut self) {
        if self.is_own_mapping() {
            return;
        }
        self.unregister();
        self.len = 0;
        if let Origin::Adopted { owner, .. } = std::mem::replace(&mut self.origin, Origin::Foreign) {
            owner.drop_here();
        }
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Gives the whole pages of a range back to the system. They read as zeroes afterwards. A device that has them
    /// pinned would go on using the old ones, so this does nothing while one has.
    ///
    /// # Safety
    ///
    /// No Rust reference to the range exists.
    pub(super) unsafe fn discard(&self, offset: usize, len: usize) {
        // SAFETY: it takes a number. rustix's `page_size` would read the kernel's auxiliary vector, which crashes under valgrind.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (start, end) = (offset.next_multiple_of(page), (offset + len).min(self.len) / page * page);
        if start < end && self.is_own_mapping() && !self.is_pinned() {
            // SAFETY: the range is within our own mapping, and the caller lets it be zeroed.
            unsafe { libc::madvise(self.start().add(start).cast(), end - start, libc::MADV_DONTNEED) };
        }
    }
}

/// For fresh memory that is about to be filled, where a fault for each small page would cost more than the copy.
pub(super) fn prefer_huge_pages(start: *const u8, len: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.align_offset(HUGE_PAGE);
    let whole = len.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: this advice changes no byte and no mapping, whatever the range is.
        unsafe { libc::madvise(start.wrapping_add(skipped).cast_mut().cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.unregister();
        if self.is_own_mapping() || self.file().is_some() {
            // SAFETY: this is our mapping, and nothing points into it any more.
            unsafe { libc::munmap(self.start().cast(), self.len.max(1)) };
        }
    }
}
