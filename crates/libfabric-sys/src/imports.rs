//! Reads and redirects the functions that a loaded library imports. The dynamic linker keeps the address of each such
//! function in a _slot_ of the importing library, and the library's relocations say which slot belongs to which name.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, slice};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, dl_phdr_info};

// The tags of the dynamic section, from `elf.h`.
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// The imports of one library.
pub struct Imports {
    /// What the dynamic linker has added to each address in the file.
    base: usize,
    segments: &'static [Elf64_Phdr],
}

impl Imports {
    /// # Safety
    ///
    /// The library that holds `address` is never unloaded.
    pub unsafe fn of_library_at(address: *const c_void) -> Option<Self> {
        type Search = (usize, Option<Imports>);
        unsafe extern "C" fn visit(library: *mut dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the dynamic linker describes a loaded library, and passes on the search that is made below.
            let (imports, (address, found)) = unsafe {
                let dl_phdr_info { dlpi_addr, dlpi_phdr, dlpi_phnum, .. } = *library;
                let segments = slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
                (Imports { base: dlpi_addr as usize, segments }, &mut *search.cast::<Search>())
            };
            let is_found = imports.ranges_of(libc::PT_LOAD).any(|range| range.contains(address));
            *found = is_found.then_some(imports);
            is_found.into()
        }
        let mut search: Search = (address.addr(), None);
        // SAFETY: the search has the type that `visit` takes.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    pub fn has(&self, name: &CStr) -> bool {
        !self.slots_of(name).is_empty()
    }

    /// Has the library call `replacement` wherever it calls the function of this name. No other library is affected.
    ///
    /// # Safety
    ///
    /// `replacement` has that function's signature, keeps its contract, and is never unloaded.
    pub unsafe fn redirect(&self, name: &CStr, replacement: *const c_void) -> io::Result<()> {
        // SAFETY: it takes a number.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address / page_size * page_size;
        for slot in self.slots_of(name) {
            // The dynamic linker makes the whole pages of this segment read-only once it has filled them.
            let is_read_only =
                self.ranges_of(libc::PT_GNU_RELRO).any(|range| (range.start..page_of(range.end)).contains(&slot));
            // SAFETY: the page is the library's data, and stays readable.
            let protect = |access| unsafe { libc::mprotect(page_of(slot) as *mut c_void, page_size, access) };
            if is_read_only && protect(libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return Err(io::Error::last_os_error());
            }
            // SAFETY: the slot is one aligned and writable word. A thread that calls through it meanwhile gets either function.
            unsafe { AtomicUsize::from_ptr(slot as *mut usize) }.store(replacement as usize, Ordering::Release);
            if is_read_only {
                protect(libc::PROT_READ);
            }
        }
        Ok(())
    }

    fn ranges_of(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base.wrapping_add(segment.p_vaddr as usize);
            start..start + segment.p_memsz as usize
        })
    }

    fn dynamic_value(&self, tag: usize) -> Option<usize> {
        let range = self.ranges_of(libc::PT_DYNAMIC).next()?;
        // SAFETY: the segment is loaded, and holds pairs of a tag and a value. Tag 0 ends them.
        let entries = unsafe { slice::from_raw_parts(range.start as *const [usize; 2], range.len() / 16) };
        entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc has added the base to these addresses already, unless the dynamic section is read-only.
    fn dynamic_address(&self, tag: usize) -> Option<usize> {
        self.dynamic_value(tag).map(|address| if address < self.base { self.base + address } else { address })
    }

    fn slots_of(&self, name: &CStr) -> Vec<usize> {
        let Some((symbols, names)) = self.dynamic_address(DT_SYMTAB).zip(self.dynamic_address(DT_STRTAB)) else {
            return Vec::new();
        };
        let relocations = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)].into_iter().filter_map(|(table, bytes)| {
            let (table, count) = (self.dynamic_address(table)?, self.dynamic_value(bytes)? / size_of::<Elf64_Rela>());
            // SAFETY: the table is loaded, and on x86-64 and arm64 its entries have this form.
            Some(unsafe { slice::from_raw_parts(table as *const Elf64_Rela, count) })
        });
        // SAFETY: the upper half of `r_info` is the index of a symbol, whose `st_name` is the offset of a C string.
        let name_of = |relocation: &Elf64_Rela| unsafe {
            let symbol = &*(symbols as *const Elf64_Sym).add((relocation.r_info >> 32) as usize);
            CStr::from_ptr((names as *const c_char).add(symbol.st_name as usize))
        };
        let wanted = relocations.flatten().filter(|relocation| name_of(relocation) == name);
        wanted.map(|relocation| self.base + relocation.r_offset as usize).collect()
    }
}
