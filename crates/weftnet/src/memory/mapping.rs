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
        // SAFETY: the range is in bounds. The layers above write only what they have not lent out.
        self.at(offset, bytes.len()).map(|to| unsafe { ptr::copy(bytes.as_ptr(), to, bytes.len()) }).is_some()
    }

    /// Returns false, having done nothing, if the range is out of bounds.
    #[inline]
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> bool {
        // SAFETY: the range is in bounds, and any bytes are valid.
        self.at(offset, bytes.len()).map(|from| unsafe { ptr::copy(from, bytes.as_mut_ptr(), bytes.len()) }).is_some()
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
