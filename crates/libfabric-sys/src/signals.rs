//! Keeps the program's signal handlers in place while libfabric loads.
//!
//! Debian's libfabric links a library that takes over six signals as it loads, and the load then lasts 200 ms. A SIGTERM in
//! that time would skip the program's handler or deadlock, and a WebAssembly trap would kill the process. That library's own
//! switch is an environment variable, which no thread may set while other threads run. So the load has a thread of its own,
//! and the kernel refuses that one thread's calls to `sigaction`.

use std::ffi::{c_int, c_ulong};
use std::mem::{self, offset_of};
use std::{io, ptr, thread};

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

/// Runs `load` once. Where no thread or no seccomp filter can be had, the handlers are put back after it instead.
pub fn keeping_handlers<T: Send>(load: impl Fn() -> T + Sync) -> T {
    let loaded = thread::scope(|scope| {
        let filtered_load = || forbid_new_handlers().then(&load);
        thread::Builder::new().name("weftnet-load".into()).spawn_scoped(scope, filtered_load).ok()?.join().ok()?
    });
    loaded.unwrap_or_else(|| {
        let _handlers = SavedHandlers::new();
        load()
    })
}

/// Makes `sigaction` fail with EPERM if this thread, or a thread that it starts, gives it a new action for a standard signal.
/// Returns whether that has worked. Under valgrind, which emulates `sigaction`, the kernel takes the filter and it has no effect.
fn forbid_new_handlers() -> bool {
    /// glibc needs the first real-time signals for itself.
    const FIRST_REAL_TIME_SIGNAL: u32 = 32;
    const SIGNAL: usize = offset_of!(seccomp_data, args);
    const NEW_ACTION: usize = SIGNAL + size_of::<u64>();
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let skip = |test, value, if_true, if_false| step(BPF_JMP | test, value, if_true, if_false);
    let mut steps = [
        load(offset_of!(seccomp_data, nr)),
        skip(BPF_JEQ, libc::SYS_rt_sigaction as u32, 0, 7),
        load(SIGNAL),
        skip(BPF_JGE, FIRST_REAL_TIME_SIGNAL, 5, 0),
        // A call whose new action is null only reads. The pointer is compared in two halves.
        load(NEW_ACTION),
        skip(BPF_JEQ, 0, 0, 2),
        load(NEW_ACTION + size_of::<u32>()),
        skip(BPF_JEQ, 0, 1, 0),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (on, unused): (c_ulong, c_ulong) = (1, 0);
    // SAFETY: `prctl` changes only the calling thread, and copies the program. SIGKILL's action cannot be changed: without the
    // filter, that call fails with EINVAL.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, c_ulong::from(libc::SECCOMP_MODE_FILTER), &raw const program) == 0
            && libc::sigaction(libc::SIGKILL, &mem::zeroed(), ptr::null_mut()) != 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::EPERM)
    }
}

/// Dropping this puts back each of the six signals' handlers that a shared library has replaced. A change that the program
/// itself has made meanwhile, on another thread, stays.
pub struct SavedHandlers([(c_int, libc::sigaction); 6]);

impl SavedHandlers {
    pub fn new() -> Self {
        let signals = [libc::SIGINT, libc::SIGTERM, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT];
        Self(signals.map(|signal| (signal, action_of(signal))))
    }
}

impl Drop for SavedHandlers {
    fn drop(&mut self) {
        for (signal, saved) in &self.0 {
            let handler = action_of(*signal).sa_sigaction;
            if handler != saved.sa_sigaction && is_in_shared_library(handler) {
                // SAFETY: this is the action that was installed a moment ago.
                unsafe { libc::sigaction(*signal, saved, ptr::null_mut()) };
            }
        }
    }
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

fn is_in_shared_library(address: usize) -> bool {
    // SAFETY: `Dl_info` is plain pointers, `dladdr` takes any address without reading it, and `getauxval` has no conditions.
    unsafe {
        let file_at = |address: usize| {
            let mut info: libc::Dl_info = mem::zeroed();
            (libc::dladdr(address as *const _, &mut info) != 0).then_some(info.dli_fbase)
        };
        file_at(address).is_some_and(|file| Some(file) != file_at(libc::getauxval(libc::AT_ENTRY) as usize))
    }
}
