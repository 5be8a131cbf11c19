#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::cache::Registrations;
use crate::{Error, ErrorKind, Result};

/// Bytes at a fixed address. Providers and JavaScript may use them at any time, so they are reached by copying, and
/// borrowed only where an owner can prove that it is alone.
pub struct Memory {
    start: NonNull<u8>,
    len: usize,
    pub(super) registrations: Arc<Registrations>,
    /// Otherwise the bytes are our own mapping.
    is_foreign: bool,
}

// SAFETY: the bytes are plain data that belongs to no thread.
unsafe impl Send for Memory {}
// SAFETY: as above; shared access goes through raw copies and atomics.
unsafe impl Sync for Memory {}

impl Memory {
    /// Zeroed and page-aligned. The system backs each page when it is first touched.
    pub fn zeroed(len: usize) -> Result<Arc<Self>> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len.max(1), access, kind, -1, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        let start = start.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {len} bytes")))?;
        Ok(Arc::new(Self { start, len, registrations: Arc::default(), is_foreign: false }))
    }

    /// # Safety
    ///
    /// The bytes stay readable, writable and in place while any span of them exists.
    pub unsafe fn foreign(start: *mut u8, len: usize) -> Arc<Self> {
        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        Arc::new(Self { start, len, registrations: Arc::default(), is_foreign: true })
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset <= self.len && len <= self.len - offset).then(|| self.start().wrapping_add(offset))
    }

    /// Returns false, having done nothing, if the range is out of bounds.
    #[inline]
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> bool {
        let Some(to) = self.at(offset, bytes.len()) else { return false };
        // SAFETY: the range is in bounds. The layers above write only what they have not lent out.
        unsafe {
            // A call to `memmove` would be a tenth of what a small message costs its sender.
            match bytes.len() {
                8..=16 => copy_ends::<8>(bytes, to),
                17..=32 => copy_ends::<16>(bytes, to),
                33..=64 => copy_ends::<32>(bytes, to),
                len => ptr::copy(bytes.as_ptr(), to, len),
            }
        }
        true
    }

    /// Gives the whole pages of a range back to the system. They read as zeroes afterwards. A device that has them
    /// pinned would go on using the old ones, so this does nothing while one has.
    pub(super) fn discard(&self, offset: usize, len: usize) {
        let page = rustix::param::page_size();
        let (start, end) = (offset.next_multiple_of(page), (offset + len).min(self.len) / page * page);
        if start < end && !self.is_foreign && !self.is_pinned() {
            // SAFETY: the range is within our own mapping. It is a write of zeroes, to what nobody has been lent.
            unsafe { libc::madvise(self.start().add(start).cast(), end - start, libc::MADV_DONTNEED) };
        }
    }

    /// Returns false, having done nothing, if the range is out of bounds.
    #[inline]
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> bool {
        // SAFETY: the range is in bounds, and any bytes are valid.
        self.at(offset, bytes.len()).map(|from| unsafe { ptr::copy(from, bytes.as_mut_ptr(), bytes.len()) }).is_some()
    }
}

/// Copies the first and the last `N` bytes, which is all of up to twice as many.
///
/// # Safety
///
/// `to` can be written for the length of `bytes`.
#[inline]
unsafe fn copy_ends<const N: usize>(bytes: &[u8], to: *mut u8) {
    if let (Some(&first), Some(&last)) = (bytes.first_chunk::<N>(), bytes.last_chunk::<N>()) {
        // SAFETY: both lie within that length, and an array of bytes needs no alignment.
        unsafe {
            to.cast::<[u8; N]>().write(first);
            to.add(bytes.len() - N).cast::<[u8; N]>().write(last);
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.unregister();
        if !self.is_foreign {
            // SAFETY: this is our mapping, and nothing points into it any more.
            unsafe { libc::munmap(self.start().cast(), self.len.max(1)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_of_any_length_changes_its_own_bytes_alone() {
        for len in 0..=130 {
            let (memory, bytes) = (Memory::zeroed(len + 6).unwrap(), Vec::from_iter(1..=len as u8));
            assert!(memory.write(3, &bytes) && !memory.write(7, &bytes));
            let mut all = vec![0xff; len + 6];
            assert!(memory.read(0, &mut all));
            assert_eq!(all, [&[0; 3], &bytes[..], &[0; 3]].concat());
        }
    }
}
