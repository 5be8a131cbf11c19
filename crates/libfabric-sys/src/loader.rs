use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{mem, ptr};

use crate::imports::Imports;
use crate::{fi_info, settings, signals};

/// The version to pass to `getinfo`. Struct sizes follow the version asked for, so it must match the bindings.
pub const API_VERSION: u32 = (crate::FI_MAJOR_VERSION << 16) | crate::FI_MINOR_VERSION;

/// Why a library cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The dynamic linker's own words.
    #[error("{0}")]
    Linker(String),
    /// It is older than [`API_VERSION`].
    #[error("it is version {}.{}, and 1.17 or newer is needed", .0 >> 16, .0 & 0xffff)]
    TooOld(u32),
}

type GetInfo = unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
type OpenFabric = unsafe extern "C" fn(*mut crate::fi_fabric_attr, *mut *mut crate::fid_fabric, *mut c_void) -> c_int;
type OpenService =
    unsafe extern "C" fn(u32, *const c_char, *mut c_void, usize, u64, *mut *mut crate::fid, *mut c_void) -> c_int;

/// The functions that libfabric exports. Everything else is reached through its objects' function tables.
///
/// One that has been accepted is never unloaded.
#[derive(Debug)]
pub struct Library {
    /// The file that was loaded.
    pub path: PathBuf,
    /// Its major version in the upper 16 bits, and its minor version in the lower.
    pub version: u32,
    /// `fi_getinfo`
    pub getinfo: GetInfo,
    /// `fi_dupinfo`
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    /// `fi_freeinfo`
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    /// `fi_fabric`
    pub fabric: OpenFabric,
    /// `fi_open`
    pub open_service: OpenService,
    /// `fi_strerror`
    pub strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Loads the library with this name or path, and starts its providers. When this returns, the program's signal handlers and
    /// its `FI_` environment variables are as they were.
    ///
    /// Another thread does the loading, so a call from the initialiser of a shared library deadlocks.
    ///
    /// # Safety
    ///
    /// This runs the file's initialisers. If it exports libfabric's symbols, it must be libfabric.
    pub unsafe fn open(name: &OsStr) -> Result<Self, LoadError> {
        let name = CString::new(name.as_bytes()).map_err(|error| LoadError::Linker(error.to_string()))?;
        // SAFETY: the caller vouches for the file.
        let library = signals::keeping_handlers(|| unsafe { Self::load(&name) })?;
        library.start_providers();
        Ok(library)
    }

    /// Whether the library's own code calls the function of this name in another library.
    pub fn imports(&self, function: &CStr) -> bool {
        self.all_imports().is_some_and(|imports| imports.has(function))
    }

    fn all_imports(&self) -> Option<Imports> {
        // SAFETY: a library that has been accepted is never unloaded.
        unsafe { Imports::of_library_at(self.getinfo as *const c_void) }
    }

    /// # Safety
    ///
    /// As for [`Self::open`].
    unsafe fn load(name: &CStr) -> Result<Self, LoadError> {
        // SAFETY: the name is a C string, and the caller vouches for the file.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if handle.is_null() {
            return Err(linker_error());
        }
        // SAFETY: the handle is open, and the caller vouches for the file.
        let library = unsafe { Self::resolve(handle) }.inspect_err(|_| {
            // Left loaded, its libibverbs would be the one that the next libfabric is linked to.
            // SAFETY: nothing of it has been kept.
            unsafe { libc::dlclose(handle) };
        })?;
        if let Some(imports) = library.all_imports() {
            // SAFETY: the library is libfabric.
            unsafe { settings::supply_defaults(&imports) }
                .map_err(|error| LoadError::Linker(format!("cannot give it its settings: {error}")))?;
        }
        Ok(library)
    }

    /// # Safety
    ///
    /// `handle` comes from `dlopen`. If the file exports libfabric's symbols, it must be libfabric.
    unsafe fn resolve(handle: *mut c_void) -> Result<Self, LoadError> {
        // SAFETY: each type is the symbol's C signature at that version of the ABI.
        unsafe {
            let fi_version: unsafe extern "C" fn() -> u32 = symbol(handle, c"fi_version", c"FABRIC_1.0")?;
            let version = fi_version();
            if version < API_VERSION {
                return Err(LoadError::TooOld(version));
            }
            Ok(Self {
                path: file_of(fi_version as *const c_void),
                version,
                getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                open_service: symbol(handle, c"fi_open", c"FABRIC_1.5")?,
                strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            })
        }
    }

    /// The first `fi_getinfo` loads more libraries, which may take over signals too. It runs under no seccomp filter, because
    /// it starts CUDA, whose threads and setuid helper would inherit the filter.
    fn start_providers(&self) {
        let _handlers = signals::SavedHandlers::new();
        const FI_PROV_ATTR_ONLY: u64 = 1 << 54;
        let mut list = ptr::null_mut();
        // SAFETY: with this flag the node, service and hints may be null. The list is freed once.
        unsafe {
            if (self.getinfo)(API_VERSION, ptr::null(), ptr::null(), FI_PROV_ATTR_ONLY, ptr::null(), &mut list) == 0 {
                (self.freeinfo)(list);
            }
        }
    }
}

/// # Safety
///
/// `handle` comes from `dlopen`, and `F` is the function pointer type of the symbol.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, LoadError> {
    // SAFETY: the handle is open and both names are C strings.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    if address.is_null() {
        return Err(linker_error());
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&address) })
}

fn linker_error() -> LoadError {
    // SAFETY: `dlerror` returns null or a C string that lives until this thread's next linker call.
    let text = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) };
    LoadError::Linker(text.unwrap_or_else(|| "the dynamic linker gave no reason".into()))
}

fn file_of(address: *const c_void) -> PathBuf {
    // SAFETY: `Dl_info` is plain pointers, and `dladdr` fills in a C string or leaves null.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        libc::dladdr(address, &mut info);
        info.dli_fname
            .as_ref()
            .map(|name| OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
            .unwrap_or_default()
    }
}
