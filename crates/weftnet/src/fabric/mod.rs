//! Safe owners of libfabric objects. Each keeps alive what it was made from, and closes when dropped.
#![allow(unsafe_code)]

/// Calls an entry of a function table. It yields libfabric's result as an `isize`, and needs an `unsafe` block.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match (*$table).$function {
            Some(function) => function($($argument),*) as isize,
            None => -(libc::ENOSYS as isize),
        }
    };
}

mod absence;
mod bound_registrations;
mod callers;
mod cxi;
mod domain;
mod efa;
mod endpoint;
mod info;
mod library;
mod operations;
mod passive;
mod provider_cache;
mod queues;
mod rdm_endpoint;
mod rdm_info;
mod rxm;
mod sockets;

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::{fmt, io};

use libfabric_sys as sys;

pub use absence::why_absent;
pub use domain::{Buffer, Domain, Fabric, Registered, Registrable, Registration, WritableBuffer};
pub use endpoint::{Bindings, Endpoint};
pub use info::{Info, Limits, Role};
pub use library::{
    FabricInfo, LibrarySource, ProviderInfo, environment_hint, fabric_info, load, require_descriptors,
    set_carried_library,
};
pub use operations::{MAX_PARTS, Operation, Parts, Posted, SharedReceiveContext};
pub use passive::{PassiveEndpoint, Request};
pub use queues::{Completion, CompletionQueue, ConnectionEvent, EventQueue};
pub use rdm_endpoint::RdmEndpoint;
pub use sockets::SocketActivity;

use crate::{Error, ErrorKind, Result};

/// A libfabric error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

impl Errno {
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const TRUNCATED: Self = Self(sys::FI_ETRUNC as i32);
    const ERROR_WAITS: Self = Self(sys::FI_EAVAIL as i32);

    pub fn kind(self) -> ErrorKind {
        if self == Self::TRUNCATED { ErrorKind::MessageSize } else { ErrorKind::of_errno(self.0) }
    }

    /// Its text, with what to do about it.
    pub fn error(self) -> Error {
        let fix = match self.kind() {
            ErrorKind::TooManyFiles => "; raise `ulimit -n`".into(),
            ErrorKind::Fabric => environment_hint(),
            _ => String::new(),
        };
        // libfabric's own numbers begin at FI_ERRNO_OFFSET.
        let source =
            if self.0 < 256 { io::Error::from_raw_os_error(self.0) } else { io::Error::other(self.to_string()) };
        Error::new(self.kind(), format!("{self}{fix}")).with_source(source)
    }

    pub fn during(self, call: &str) -> Error {
        let error = self.error();
        error.reworded(self.kind(), format!("{call} failed: {}", error.cause()))
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(library) = load() else { return write!(out, "error {}", self.0) };
        // SAFETY: `fi_strerror` returns a static C string for every number that is not negative.
        out.write_str(&unsafe { CStr::from_ptr((library.strerror)(self.0.max(0))) }.to_string_lossy())
    }
}

fn check(result: isize) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| Errno(result.unsigned_abs() as i32))
}

fn must(call: &str, result: isize) -> Result<()> {
    check(result).map(drop).map_err(|errno| errno.during(call))
}

/// Owns one `fid_*` object, all of which begin with a `fid`.
struct Fid<T>(NonNull<T>);

// SAFETY: every domain is opened with FI_THREAD_SAFE, and libfabric's other objects are always thread-safe.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// # Safety
    ///
    /// If `open` succeeds, it has stored an open libfabric object that nothing else owns.
    unsafe fn open(call: &str, open: impl FnOnce(*mut *mut T) -> isize) -> Result<Self> {
        let mut object = ptr::null_mut();
        must(call, open(&raw mut object))?;
        NonNull::new(object).map(Self).ok_or_else(|| Errno(libc::EIO).during(call))
    }

    fn ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.ptr().cast()
    }

    /// Returns whether it has closed.
    ///
    /// # Safety
    ///
    /// It is not used again, or dropped.
    unsafe fn close(&mut self) -> bool {
        // SAFETY: the object is open.
        let closed = check(unsafe { call!((*self.fid()).ops, close(self.fid())) });
        closed
            .inspect_err(|errno| tracing::warn!(%errno, object = std::any::type_name::<T>(), "fi_close failed"))
            .is_ok()
    }

    /// # Safety
    ///
    /// `other` stays open for as long as `self`.
    unsafe fn bind<U>(&self, other: &Fid<U>, flags: u32) -> Result<()> {
        // SAFETY: both objects are open.
        must("fi_bind", unsafe { call!((*self.fid()).ops, bind(self.fid(), other.fid(), flags.into())) })
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner, and its last use.
        unsafe { self.close() };
    }
}
