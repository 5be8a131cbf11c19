//! Gives libfabric the settings without which it can end the process.
//!
//! libfabric takes its settings from environment variables alone. Setting one would race with every other thread's use of
//! the environment, and child processes would inherit it. So libfabric's own calls to `getenv` and `setenv` are answered
//! here, and no `FI_` variable changes.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Mutex, PoisonError};
use std::{io, mem, ptr};

use crate::imports::Imports;

/// A variable that the user has set keeps its value.
const DEFAULTS: [(&CStr, &CStr); 4] = [
    // Before Linux 5.13, efa otherwise aborts the process at its next `fork`. On later kernels efa ignores this.
    (c"FI_EFA_FORK_SAFE", c"1"),
    // weftnet shortens efa's send queue to this, and efa would write past its end in a longer burst.
    (c"FI_EFA_TX_QUEUE_SIZE", c"256"),
    // Without a shared receive queue, rxm posts a buffer again to the verbs endpoint that it has just freed.
    (c"FI_OFI_RXM_USE_SRX", c"1"),
    // On libfabric 2, a closing rxm endpoint takes a message of which only some segments have come for something else.
    (c"FI_OFI_RXM_SAR_LIMIT", c"0"),
];

/// efa aborts the process if this variable is on where `FI_EFA_FORK_SAFE` takes effect. With the variable unset, efa uses huge
/// pages wherever they are safe. So libfabric sees only a value that turns them off.
const EFA_HUGE_PAGES: &CStr = c"FI_EFA_USE_HUGE_PAGE";
const OFF: [&[u8]; 4] = [b"0", b"false", b"no", b"off"];

/// What libfabric has set for itself, as cxi does when it starts. A value is never freed, since a caller of `getenv` may keep it.
static SET_BY_LIBFABRIC: Mutex<BTreeMap<CString, &CStr>> = Mutex::new(BTreeMap::new());

/// # Safety
///
/// The imports are libfabric's.
pub unsafe fn supply_defaults(libfabric: &Imports) -> io::Result<()> {
    // SAFETY: `Dl_info` is plain pointers, and this `dlopen` loads nothing: it keeps a plug-in that holds this crate from being
    // unloaded. Each replacement has the signature and the contract of libc's function.
    unsafe {
        let mut this_file: libc::Dl_info = mem::zeroed();
        libc::dladdr(getenv as *const c_void, &mut this_file);
        libc::dlopen(this_file.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        libfabric.redirect(c"getenv", getenv as *const c_void)?;
        libfabric.redirect(c"setenv", setenv as *const c_void)
    }
}

unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the name is a C string, and so is a value that is not null.
    let (name, given) = unsafe { (CStr::from_ptr(name), libc::getenv(name)) };
    // SAFETY: as above.
    let given = (!given.is_null()).then(|| unsafe { CStr::from_ptr(given) });
    let given = SET_BY_LIBFABRIC.lock().unwrap_or_else(PoisonError::into_inner).get(name).copied().or(given);
    let value = if name == EFA_HUGE_PAGES {
        given.filter(|value| OFF.iter().any(|off| value.to_bytes().eq_ignore_ascii_case(off)))
    } else {
        given.or_else(|| DEFAULTS.iter().find(|(variable, _)| *variable == name).map(|(_, value)| *value))
    };
    value.map_or(ptr::null(), CStr::as_ptr)
}

unsafe extern "C" fn setenv(name: *const c_char, value: *const c_char, overwrites: c_int) -> c_int {
    // SAFETY: both arguments are C strings.
    unsafe {
        // Any other variable is meant for a vendor's library, which would not find it here.
        if !CStr::from_ptr(name).to_bytes().starts_with(b"FI_") {
            return libc::setenv(name, value, overwrites);
        }
        if overwrites != 0 || getenv(name).is_null() {
            let (name, value) = (CStr::from_ptr(name).into(), Box::<CStr>::leak(CStr::from_ptr(value).into()));
            SET_BY_LIBFABRIC.lock().unwrap_or_else(PoisonError::into_inner).insert(name, value);
        }
    }
    0
}
