//! What AWS's provider needs beyond its `fi_info`. These facts are from the source of libfabric 2.6.

use std::ptr::null_mut;

use libfabric_sys as sys;

use super::{Domain, Errno, Fid, Info, check};
use crate::Result;

pub const NAME: &str = "efa";

/// The places in each of an endpoint's two queues. efa writes past a send queue that is shorter than its bursts, and a peer
/// chooses those up to `FI_EFA_TX_QUEUE_SIZE`. So `libfabric_sys` gives that variable this value too.
const QUEUE_PLACES: usize = 256;
/// efa locks one packet of about 9 KB for each place.
pub(super) const LOCKED_BY_ENDPOINT: usize = 2 * QUEUE_PLACES * 9000;

/// By default the queues are as long as the device allows, which locks about 110 MB for each endpoint.
pub(super) fn shrink_queues(info: &mut Info) {
    let limits = info.limits();
    let has_longer_bursts = std::env::var_os("FI_EFA_TX_QUEUE_SIZE").is_some();
    let send_depth = if has_longer_bursts { limits.send_depth } else { limits.send_depth.min(QUEUE_PLACES) };
    info.set_depths(send_depth, Some(limits.receive_depth.min(QUEUE_PLACES)));
}

/// The event queue in which efa reports an error that belongs to no operation of ours: a peer that dies in the middle of an
/// emulated transfer, say, or memory that cannot be locked. If an endpoint has no such queue, efa aborts the process.
pub(super) struct ErrorQueue(pub(super) Fid<sys::fid_eq>);

impl ErrorQueue {
    /// The domain's fabric must outlive it. It has no descriptor, as efa finds errors only while it is being polled.
    pub(super) fn open(domain: &Domain) -> Result<Self> {
        let mut attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_NONE, ..Default::default() };
        let raw = domain.fabric.0.ptr();
        // SAFETY: the fabric is open.
        unsafe { Fid::open("fi_eq_open", |out| call!((*raw).ops, eq_open(raw, &mut attr, out, null_mut()))) }.map(Self)
    }

    /// Fails with the oldest error, if there is any.
    pub(super) fn check(&self) -> Result<(), Errno> {
        let (raw, mut entry) = (self.0.ptr(), sys::fi_eq_err_entry::default());
        // SAFETY: the queue is open, and the entry asks for no copy of the provider's own data.
        let has_error = check(unsafe { call!((*raw).ops, readerr(raw, &mut entry, 0)) }).is_ok_and(|bytes| bytes > 0);
        // efa gives some of these numbers with a minus sign.
        if has_error { Err(Errno(entry.err.saturating_abs())) } else { Ok(()) }
    }
}
