//! Borrowed bytes that another thread or a device may change at any moment, such as a `SharedArrayBuffer`'s. A Rust
//! reference to them would be unsound, so they can only be copied.
//!
//! Rust has no atomic `memcpy`, so the copies are plain ones. A racing writer can tear them. Each value
//! that is acted on is read once, from the copy.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

pub const CACHE_LINE: usize = 64;
/// glibc copies up to this many bytes with vector instructions.
const VECTOR_COPY: usize = 2048;

/// Keeps the compiler from reading the source again in place of the copy that has just been made of it.
#[inline]
fn forbid_rereading() {
    compiler_fence(SeqCst);
}

/// Bytes to copy from.
#[derive(Clone, Copy)]
pub struct VolatileSlice<'a> {
    start: *const u8,
    len: usize,
    _borrow: PhantomData<&'a [u8]>,
}

/// Bytes to copy into.
pub struct VolatileSliceMut<'a> {
    start: *mut u8,
    len: usize,
    _borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a [u8]> for VolatileSlice<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), _borrow: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for VolatileSliceMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), _borrow: PhantomData }
    }
}

impl VolatileSlice<'_> {
    /// # Safety
    ///
    /// The bytes stay readable while the result lives, and no `&mut` reference to them exists meanwhile.
    #[inline]
    pub unsafe fn from_raw_parts(start: *const u8, len: usize) -> Self {
        Self { start, len, _borrow: PhantomData }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// What follows the first `count` bytes, which is nothing if there are fewer.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// How many bytes to skip at an address, so that a copy of this slice lies in its cache lines as the slice does. The processor
    /// then overwrites whole lines without reading them first, which makes a large copy up to twice as fast.
    ///
    /// It is a multiple of 8, so that the copy stays aligned for any number.
    pub fn padding_to_line_up(self, address: usize) -> usize {
        self.start.addr().wrapping_sub(address) % CACHE_LINE / 8 * 8
    }

    /// The `N` bytes at an offset, if there are so many.
    #[inline]
    pub fn read_at<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        let rest = self.skip(offset);
        // SAFETY: the bytes are within the slice, and an array of bytes needs no alignment.
        let copy = (rest.len >= N).then(|| unsafe { rest.start.cast::<[u8; N]>().read() });
        forbid_rereading();
        copy
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    #[inline]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: there is room for so many after the last, and they are all written before they count.
        unsafe {
            ptr::copy_nonoverlapping(self.start, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
        forbid_rereading();
    }

    /// As [`Self::append_to`], for memory that has left the processor's cache. The copy goes straight to main memory, so it
    /// evicts nothing that this or another process is working on.
    #[inline(never)]
    pub fn append_bypassing_cache(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        let before_line = bytes.as_ptr_range().end.addr().wrapping_neg() % CACHE_LINE;
        self.take(before_line).append_to(bytes);
        let rest = self.skip(before_line);
        let lines = rest.take(rest.len / CACHE_LINE * CACHE_LINE);
        // SAFETY: there is room for the lines after the last byte, which ends a cache line unless there are no lines. They are
        // all written before they count.
        unsafe {
            stream_lines(lines, bytes.as_mut_ptr().add(bytes.len()));
            bytes.set_len(bytes.len() + lines.len);
        }
        rest.skip(lines.len).append_to(bytes);
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

impl VolatileSliceMut<'_> {
    /// # Safety
    ///
    /// The bytes stay writable while the result lives, and no Rust reference to them exists meanwhile.
    #[inline]
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        Self { start, len, _borrow: PhantomData }
    }

    /// What follows the first `count` bytes, which is nothing if there are fewer.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    /// Copies in as much as fits, and returns how much that was.
    #[inline]
    pub fn fill(&mut self, source: VolatileSlice<'_>) -> usize {
        let source = source.take(self.len);
        self.write_at(0, source);
        forbid_rereading();
        source.len
    }

    /// The same with several sources, one after another.
    #[inline]
    pub fn fill_from_all<'source>(mut self, sources: impl IntoIterator<Item = VolatileSlice<'source>>) -> usize {
        let mut len = 0;
        for source in sources {
            let copied = self.fill(source);
            self = self.skip(copied);
            len += copied;
        }
        len
    }

    /// Has the processor fetch the two cache lines from an offset on, which may be past the end. On arm64 it does nothing.
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        for _line in [offset, offset + CACHE_LINE].map(|offset| self.start.wrapping_add(offset)) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 processor has SSE, and no address makes a prefetch fault.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
            }
        }
    }

    /// Copies all of `source` to an offset. Returns false, having done nothing, if it does not fit.
    #[inline]
    pub fn write_at(&mut self, offset: usize, source: VolatileSlice<'_>) -> bool {
        if offset > self.len || source.len > self.len - offset {
            return false;
        }
        let to = self.start.wrapping_add(offset);
        let distance = to.addr().wrapping_sub(source.start.addr());
        // SAFETY: both ranges are within their slices.
        unsafe {
            // A call to `memmove` would be a tenth of what a small message costs its sender.
            match source.len {
                8..=16 => copy_ends::<8>(source, to),
                17..=32 => copy_ends::<16>(source, to),
                33..=64 => copy_ends::<32>(source, to),
                VECTOR_COPY.. if distance >= source.len && (1..CACHE_LINE).contains(&(distance % 4096)) => {
                    copy_in_short_runs(source, to);
                }
                len => ptr::copy(source.start, to, len),
            }
        }
        true
    }
}

/// Copies the first and the last `N` bytes, which is all of a source of `N` to twice as many.
///
/// # Safety
///
/// The source has at least `N` bytes, and `to` can be written for its length.
#[inline]
unsafe fn copy_ends<const N: usize>(source: VolatileSlice<'_>, to: *mut u8) {
    let last = source.len - N;
    // SAFETY: both ends lie within that length, and an array of bytes needs no alignment.
    unsafe {
        let ends = (source.start.cast::<[u8; N]>().read(), source.start.add(last).cast::<[u8; N]>().read());
        to.cast::<[u8; N]>().write(ends.0);
        to.add(last).cast::<[u8; N]>().write(ends.1);
    }
}

/// For a target that lies a few bytes further into its page than the source does, as a Buffer does beside a staging buffer. glibc
/// makes a long copy with `rep movsb`, which is then several times slower on AMD's processors. The target must not start inside the source.
///
/// # Safety
///
/// `to` can be written for the source's length.
#[inline(never)]
unsafe fn copy_in_short_runs(source: VolatileSlice<'_>, to: *mut u8) {
    for offset in (0..source.len).step_by(VECTOR_COPY) {
        let run = source.skip(offset).take(VECTOR_COPY);
        // SAFETY: the run lies within that length.
        unsafe { ptr::copy(run.start, to.add(offset), run.len) };
    }
}

/// Copies whole cache lines with non-temporal stores. An arm64 processor switches to such stores by itself.
///
/// # Safety
///
/// `to` starts a cache line, and can be written for the source's length.
unsafe fn stream_lines(source: VolatileSlice<'_>, to: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise, and every x86-64 processor has SSE2. The fence comes before any other access to the copy.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        for index in 0..source.len / size_of::<__m128i>() {
            _mm_stream_si128(
                to.cast::<__m128i>().add(index),
                _mm_loadu_si128(source.start.cast::<__m128i>().add(index)),
            );
        }
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller's promise.
    unsafe {
        ptr::copy_nonoverlapping(source.start, to, source.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bypassing_the_cache_copies_any_length_to_any_alignment() {
        let source = Vec::from_iter(1..=255);
        for (before, len) in (0..CACHE_LINE).flat_map(|before| (0..255).map(move |len| (before, len))) {
            let mut bytes = vec![0; before];
            VolatileSlice::from(&source[255 - len..]).append_bypassing_cache(&mut bytes);
            assert_eq!(bytes, [&vec![0; before], &source[255 - len..]].concat());
        }
    }

    #[test]
    fn a_long_write_is_whole_wherever_in_a_page_its_target_starts() {
        let source = Vec::from_iter((0..5000).map(|at| (at % 251 + 1) as u8));
        for offset in 0..4096 {
            let mut all = vec![0; 10_000];
            VolatileSliceMut::from(&mut all[..]).write_at(offset, source[..].into());
            assert!(all == [&vec![0; offset], &source[..], &vec![0; 5000 - offset]].concat());
        }
    }

    #[test]
    fn a_write_of_any_length_changes_its_own_bytes_alone() {
        for len in 0..=130 {
            let (mut all, bytes) = (vec![0; len + 6], Vec::from_iter(1..=len as u8));
            let mut memory = VolatileSliceMut::from(&mut all[..]);
            assert!(memory.write_at(3, bytes[..].into()) && !memory.write_at(7, bytes[..].into()));
            assert_eq!(all, [&[0; 3], &bytes[..], &[0; 3]].concat());
        }
    }
}
