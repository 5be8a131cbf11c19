//! The registrations of one endpoint, where a provider ties them to it (`FI_MR_ENDPOINT`). They must close before the
//! endpoint does, while their memory must stay until afterwards. So they are kept here, and not by their users.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys as sys;
use parking_lot::Mutex;
use slab::Slab;

use super::{Fid, must};
use crate::Result;

/// The fields drop in this order.
struct Open {
    registrations: Slab<Fid<sys::fid_mr>>,
    endpoint: Arc<Fid<sys::fid_ep>>,
}

/// `None` once the endpoint is closing.
pub(super) struct BoundRegistrations(Mutex<Option<Open>>);

impl BoundRegistrations {
    pub fn new(endpoint: Arc<Fid<sys::fid_ep>>) -> Self {
        Self(Some(Open { registrations: Slab::new(), endpoint }).into())
    }

    /// Binds and enables a registration. Returns its place and its key, unless the endpoint is closing.
    pub fn add(&self, registration: Fid<sys::fid_mr>) -> Result<Option<(usize, u64)>> {
        let mut open = self.0.lock();
        let Some(Open { registrations, endpoint }) = &mut *open else { return Ok(None) };
        let fid = registration.fid();
        // SAFETY: both are open, and the registration closes first. The command takes no argument.
        let key = unsafe {
            registration.bind(endpoint, 0)?;
            must("fi_mr_enable", call!((*fid).ops, control(fid, sys::FI_ENABLE as i32, null_mut())))?;
            (*registration.ptr()).key
        };
        Ok(Some((registrations.insert(registration), key)))
    }

    pub fn remove(&self, place: usize) {
        if let Some(open) = &mut *self.0.lock() {
            open.registrations.try_remove(place);
        }
    }

    /// Closes them all, and lets go of the endpoint. It holds the lock meanwhile, so that [`Self::remove`] returns only
    /// when a key is dead.
    pub fn close(&self) {
        *self.0.lock() = None;
    }
}
