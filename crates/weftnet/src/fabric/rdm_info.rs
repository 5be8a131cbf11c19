//! Asks libfabric about its connectionless (`FI_EP_RDM`) providers.

use std::ffi::{CStr, CString};
use std::net::SocketAddr;
use std::ptr;

use libfabric_sys as sys;

use super::info::CRASHING_PROVIDER;
use super::library::require_descriptors;
use super::{Errno, Info, efa};
use crate::Result;
use crate::address::host_of;

const FI_REMOTE_COMM: u64 = 1 << 52;
/// libfabric's own shared memory leaves files behind, and hangs a process whose peer is killed.
const NEVER_USED: [&str; 3] = [CRASHING_PROVIDER, "shm", "sm2"];

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Errno(libc::EINVAL).during("fi_getinfo"))
}

impl Info {
    /// The connectionless offers that have all that weftnet needs: of one provider or of all, at one address or at any.
    pub fn connectionless(provider: Option<&str>, source: Option<SocketAddr>) -> Result<Vec<Self>> {
        let hints = Self::hints()?;
        // SAFETY: the hints are complete, and ours alone.
        unsafe {
            let raw = &mut *hints.ptr();
            raw.caps = (sys::FI_TAGGED | sys::FI_RMA).into();
            if provider == Some(efa::NAME) {
                // Otherwise it uses libfabric's shared memory beside the device, and then has no descriptor.
                raw.caps |= FI_REMOTE_COMM;
            }
            raw.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*raw.ep_attr).type_ = sys::FI_EP_RDM;
            (*raw.tx_attr).msg_order = 0;
            (*raw.domain_attr).mr_mode |= sys::FI_MR_ENDPOINT as i32;
        }
        let mut offers = hints.offers_of(provider, source)?;
        // Local registrations are shared by a device's endpoints.
        offers.retain(|info| !(info.limits().registers_local && info.limits().binds_registrations));
        offers.iter_mut().filter(|info| info.provider() == efa::NAME).for_each(efa::shrink_queues);
        Ok(offers)
    }

    /// Every connectionless offer, whatever it can do or demands.
    pub fn any_connectionless() -> Result<Vec<Self>> {
        let hints = Self::hints()?;
        // SAFETY: the hints are complete, and ours alone.
        unsafe {
            let raw = &mut *hints.ptr();
            (raw.caps, raw.mode, (*raw.ep_attr).type_) = (0, !0, sys::FI_EP_RDM);
            (*raw.tx_attr).msg_order = 0;
            // Every bit but the two of libfabric 1.4, which exclude the rest.
            ((*raw.domain_attr).threading, (*raw.domain_attr).mr_mode) = (0, !3);
        }
        hints.offers_of(None, None)
    }

    /// Whether the provider has connected endpoints.
    pub fn has_connected(provider: &str) -> Result<bool> {
        Ok(!Self::hints()?.offers_of(Some(provider), None)?.is_empty())
    }

    /// Only those of exactly this name: libfabric also offers `udp;ofi_rxd` for `udp`.
    fn offers_of(self, provider: Option<&str>, source: Option<SocketAddr>) -> Result<Vec<Self>> {
        require_descriptors("look for fabric devices")?;
        if let Some(name) = provider.map(c_string).transpose()? {
            // SAFETY: the hints are complete. `fi_freeinfo` frees the name, which comes from `malloc`.
            unsafe { (*(*self.ptr()).fabric_attr).prov_name = libc::strdup(name.as_ptr()) };
        }
        let node = source.map(|source| c_string(&host_of(source))).transpose()?;
        let mut offers = match node.as_deref().map(CStr::as_ptr) {
            Some(node) => self.query(node, c"0".as_ptr(), sys::FI_NUMERICHOST | sys::FI_SOURCE)?,
            None => self.query(ptr::null(), ptr::null(), 0)?,
        };
        let is_wanted = |name: &str| provider.is_none_or(|wanted| wanted == name) && !NEVER_USED.contains(&name);
        offers.retain(|info| is_wanted(&info.provider()));
        Ok(offers)
    }

    pub fn is_connectionless(&self) -> bool {
        // SAFETY: the info is complete.
        unsafe { (*(*self.ptr()).ep_attr).type_ == sys::FI_EP_RDM }
    }

    /// efa and cxi have addresses of their own.
    pub fn has_ip_addresses(&self) -> bool {
        // SAFETY: the info is complete.
        matches!(unsafe { (*self.ptr()).addr_format }, sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6)
    }

    /// How many endpoints its device has, if it says.
    pub fn most_endpoints(&self) -> Option<usize> {
        // SAFETY: the info is complete.
        Some(unsafe { (*(*self.ptr()).domain_attr).ep_cnt }).filter(|count| *count > 0)
    }
}
