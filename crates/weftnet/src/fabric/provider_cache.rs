//! Keeps libfabric's own registration cache off. On verbs it patches libc's memory functions, registers everything as
//! remotely writable, and keeps a key alive after it has been closed.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::{self as sys, Library};

use super::{Domain, Registrable};
use crate::{Error, ErrorKind, Result};

pub(super) const MONITOR_VARIABLE: &str = "FI_MR_CACHE_MONITOR";

/// A domain caches only if the process's memory monitor starts. Importing a monitor makes it the process's, whatever
/// the environment says, and once it is closed again it cannot start.
pub(super) fn disable(library: &Library) {
    // There is no monitor then. cxi takes one that cannot start for an error, if the variable is set.
    if std::env::var_os(MONITOR_VARIABLE).is_some_and(|monitor| monitor == "disabled") {
        return;
    }
    let mut operations = sys::fi_ops_mem_monitor { size: size_of::<sys::fi_ops_mem_monitor>(), ..Default::default() };
    let mut monitor = sys::fid_mem_monitor { export_ops: &raw mut operations, ..Default::default() };
    monitor.fid.fclass = sys::FI_CLASS_MEM_MONITOR as usize;
    let monitor = (&raw mut monitor).cast::<sys::fid>();
    // SAFETY: the cache takes no attributes. libfabric forgets the monitor when it is closed, which is before it goes
    // out of scope, and calls none of its operations until a domain is opened.
    unsafe {
        let mut cache = null_mut();
        if (library.open_service)(sys::API_VERSION, c"mr_cache".as_ptr(), null_mut(), 0, 0, &mut cache, null_mut()) != 0
        {
            return;
        }
        if call!((*cache).ops, bind(cache, monitor, 0)) == 0 {
            call!((*monitor).ops, close(monitor));
        }
        call!((*cache).ops, close(cache));
    }
}

struct Probe(Box<[u8; 64]>);

impl Registrable for Probe {
    fn address_range(&self) -> (*const u8, usize) {
        (self.0.as_ptr(), self.0.len())
    }
}

/// The import fails if another library of this process has the cache running already. A cache gives itself away by
/// answering two registrations with one object.
pub(super) fn require_disabled(domain: &Arc<Domain>) -> Result<()> {
    let probe = Probe(Box::new([0; 64]));
    let (first, second) = (domain.register(&probe)?, domain.register(&probe)?);
    if first.descriptor() != second.descriptor() {
        return Ok(());
    }
    let cause = "another library in this process has started libfabric's registration cache, which would open all \
                 registered memory to peers; set FI_MR_CACHE_MONITOR=disabled";
    Err(Error::new(ErrorKind::NoProvider, cause))
}
