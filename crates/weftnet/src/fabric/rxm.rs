//! Steers libfabric's rxm, up to 2.6 at least, away from its crashes as an endpoint closes.

use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, Ordering};

pub const SUFFIX: &str = ";ofi_rxm";

const SETTINGS: [(&str, &CStr); 2] = [
    // Without a shared receive queue, it posts a buffer again to the verbs endpoint that it has just freed.
    ("FI_OFI_RXM_USE_SRX", c"FI_OFI_RXM_USE_SRX=1"),
    // On libfabric 2, it takes a message of which only some segments have come for something else.
    ("FI_OFI_RXM_SAR_LIMIT", c"FI_OFI_RXM_SAR_LIMIT=0"),
];

/// The longest message that it sends with no rendezvous. Its `fi_info` gives only the far smaller inject size.
pub(super) fn eager_limit() -> usize {
    std::env::var("FI_OFI_RXM_BUFFER_SIZE").ok().and_then(|size| size.parse().ok()).unwrap_or(16 << 10)
}

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// Adds the settings that the user has not made. `setenv` could free the list under another thread's `getenv`, so this
/// puts a new list in its place and frees nothing.
pub(super) fn avoid_crashes() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let missing = SETTINGS.iter().filter(|(name, _)| std::env::var_os(name).is_none());
        let mut variables: Vec<_> = missing.map(|(_, setting)| setting.as_ptr()).collect();
        // SAFETY: the list is null or ends in null, and is read as `getenv` reads it. The new one lives for ever, and libc
        // copies a list that is not its own before it changes it.
        unsafe {
            let list = AtomicPtr::from_ptr(&raw mut environ);
            let mut next = list.load(Ordering::Acquire);
            while next.as_ref().is_some_and(|variable| !variable.is_null()) {
                variables.push(*next);
                next = next.add(1);
            }
            variables.push(null());
            list.store(variables.leak().as_mut_ptr(), Ordering::Release);
        }
    });
}
