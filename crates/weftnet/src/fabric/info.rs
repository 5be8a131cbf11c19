//! Asks libfabric what it can do for an address.

use std::ffi::{CStr, CString, c_char, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ptr::{self, NonNull};

use libfabric_sys::{self as sys, Library};
use rustix::net::addr::SocketAddrArg;

use super::library::{delay_exit, require_descriptors};
use super::{Errno, check, environment_hint, load};
use crate::address::host_of;
use crate::{Error, ErrorKind, Result};

const VERBS: &str = "verbs";

/// What an [`Info`] is wanted for.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Listen(SocketAddr),
    Dial { to: SocketAddr, from: Option<SocketAddr> },
}

/// What differs between providers.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_message: usize,
    pub inject: usize,
    pub parts: usize,
    pub send_depth: usize,
    pub receive_depth: usize,
    pub remote_data_bytes: usize,
    pub has_shared_receives: bool,
    /// It honours `FI_DELIVERY_COMPLETE`. verbs accepts the flag, and ignores it.
    pub confirms_writes: bool,
    /// Messages must keep to this. Over verbs, rxm answers a longer one on a connection that it may have freed.
    pub eager_limit: Option<usize>,
    /// Its connections are kernel TCP sockets.
    pub is_tcp: bool,
    /// Registering pins pages: it is slow, and counts against `ulimit -l`.
    pub pins_memory: bool,
    /// A device makes each of the peer's writes, and so none goes on once its key has been closed. Software that copies would go on.
    pub has_device_writes: bool,
    /// The buffers of its own operations are registered.
    pub registers_local: bool,
    /// A registration opens memory through one endpoint, and not through all of the domain's.
    pub binds_registrations: bool,
    /// A message arrives only after the writes that were posted before it.
    pub orders_sends_after_writes: bool,
    /// The bytes of a key.
    pub key_size: usize,
    /// Remote memory is addressed by its owner's pointers, not by offsets.
    pub virtual_addresses: bool,
}

impl Limits {
    /// The most sends, reads and writes that any link has unfinished.
    const DEEPEST_SEND_QUEUE: usize = 1024;
    /// Without a device only pages are sent, and tcp would queue those without limit.
    const SOFTWARE_SEND_QUEUE: usize = 128;

    /// The most unfinished sends, reads and writes on one link of this provider. A device's queue is used to its depth, for the many small operations of a batch.
    pub fn link_send_depth(&self) -> usize {
        self.send_depth.min(if self.has_device() { Self::DEEPEST_SEND_QUEUE } else { Self::SOFTWARE_SEND_QUEUE })
    }

    /// Peers are given keys only if this holds. A provider with no device checks a key only as a transfer starts, and then goes on copying
    /// after the key has been closed. Only a provider with a device pins memory.
    pub fn has_device(&self) -> bool {
        self.pins_memory
    }
}

/// libfabric has deprecated this provider, and a thread of its own crashes the process as a caller is accepted.
pub(super) const CRASHING_PROVIDER: &str = "sockets";

/// Owns an `fi_info`.
pub struct Info {
    library: &'static Library,
    raw: NonNull<sys::fi_info>,
}

// SAFETY: an `fi_info` is plain heap data, which is changed only through `&mut self`.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    /// # Safety
    ///
    /// `raw` is null, or a complete `fi_info` from libfabric that nothing else owns.
    pub(super) unsafe fn own(raw: *mut sys::fi_info) -> Result<Self> {
        Ok(Self { library: load()?, raw: NonNull::new(raw).ok_or_else(|| Errno(libc::ENOMEM).during("fi_dupinfo"))? })
    }

    /// The provider's best offer. On verbs this blocks while the route is resolved.
    pub fn find(provider: &str, role: Role) -> Result<Self> {
        if provider == CRASHING_PROVIDER {
            let cause = format!("libfabric's '{provider}' provider is deprecated and crashes; use 'tcp'");
            return Err(Error::new(ErrorKind::NoProvider, cause));
        }
        if provider == VERBS {
            require_descriptors("look for RDMA devices")?;
        }
        let mut offers = Self::offers(provider, role)?;
        let chosen = exact_device(&offers.iter().map(Self::domain_name).collect::<Vec<_>>());
        let mut info = chosen.map(|index| offers.swap_remove(index)).ok_or_else(|| {
            let cause = format!(
                "libfabric has no '{provider}' provider for this address; `fabric_info()` says what it has, and why{}",
                environment_hint()
            );
            Error::new(ErrorKind::NoProvider, cause)
        })?;
        info.check_supported()?;
        if let Role::Listen(address) = role {
            info.set_source_port(address.port());
        }
        Ok(info)
    }

    fn offers(provider: &str, role: Role) -> Result<Vec<Self>> {
        let (Role::Listen(address) | Role::Dial { to: address, .. }) = role;
        let c_string = |text: String| CString::new(text).map_err(|_| Errno(libc::EINVAL).during("fi_getinfo"));
        let (name, node) = (c_string(provider.into())?, c_string(host_of(address))?);
        let is_verbs_wildcard = provider == VERBS && matches!(role, Role::Listen(_)) && address.ip().is_unspecified();
        let hints = Self::hints()?;
        // SAFETY: the hints are ours alone. `fi_freeinfo` frees the name and the address, which come from `malloc`.
        unsafe {
            let raw = &mut *hints.ptr();
            (*raw.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            let is_ipv4 = address.ip().to_canonical().is_ipv4();
            raw.addr_format = if is_ipv4 { sys::FI_SOCKADDR_IN } else { sys::FI_SOCKADDR_IN6 };
            if is_verbs_wildcard {
                // A wildcard's offer names no device, so it is the hint that leaves iWARP's out.
                (*raw.ep_attr).protocol = sys::FI_PROTO_RDMA_CM_IB_RC;
            }
            if let Role::Dial { from: Some(from), .. } = role {
                let from = from.as_any();
                raw.src_addr = libc::malloc(from.addr_len() as usize);
                if !raw.src_addr.is_null() {
                    raw.src_addrlen = from.addr_len() as usize;
                    ptr::copy_nonoverlapping(from.as_ptr().cast::<u8>(), raw.src_addr.cast(), raw.src_addrlen);
                }
            }
        }
        // verbs binds a listener's address as it answers, and takes a port that is in use for a missing device. So it is
        // asked about port 0. With that port, only a missing node keeps a wildcard from being tied to the first device.
        match role {
            Role::Listen(_) if is_verbs_wildcard => hints.query(ptr::null(), c"0".as_ptr(), sys::FI_SOURCE),
            Role::Listen(_) => hints.query(node.as_ptr(), c"0".as_ptr(), sys::FI_NUMERICHOST | sys::FI_SOURCE),
            Role::Dial { to, .. } => {
                hints.query(node.as_ptr(), c_string(to.port().to_string())?.as_ptr(), sys::FI_NUMERICHOST)
            }
        }
    }

    /// Every usable provider at every local address.
    pub fn all() -> Result<Vec<Self>> {
        require_descriptors("list the providers")?;
        let mut all = Self::hints()?.query(ptr::null(), ptr::null(), 0)?;
        let mut hosts: Vec<_> = all.iter().filter_map(Self::source).filter(|host| !host.ip().is_loopback()).collect();
        hosts.sort();
        hosts.dedup();
        let first_verbs = all.iter().position(|info| info.provider() == VERBS);
        all.retain(|info| ![VERBS, CRASHING_PROVIDER].contains(&&*info.provider()));
        // In this list, libfabric before 1.20 gives mlx5_10 the addresses of mlx5_1. So each address is asked about.
        if let Some(place) = first_verbs.map(|place| place.min(all.len())) {
            all.splice(place..place, hosts.into_iter().filter_map(|host| Self::find(VERBS, Role::Listen(host)).ok()));
        }
        Ok(all)
    }

    pub fn try_clone(&self) -> Result<Self> {
        // SAFETY: the info is complete, and its copy shares no memory with it.
        unsafe { Self::own((self.library.dupinfo)(self.ptr())) }
    }

    pub(super) fn hints() -> Result<Self> {
        // SAFETY: given null, `fi_dupinfo` allocates a zeroed `fi_info` with all of its attributes.
        unsafe {
            let hints = Self::own((load()?.dupinfo)(ptr::null()))?;
            let raw = &mut *hints.ptr();
            raw.caps = (sys::FI_MSG | sys::FI_RMA).into();
            raw.mode = sys::FI_RX_CQ_DATA;
            (*raw.ep_attr).type_ = sys::FI_EP_MSG;
            (*raw.tx_attr).msg_order = (sys::FI_ORDER_SAS | sys::FI_ORDER_SAW).into();
            (*raw.domain_attr).threading = sys::FI_THREAD_SAFE;
            (*raw.domain_attr).mr_mode =
                (sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY) as i32;
            Ok(hints)
        }
    }

    pub(super) fn query(&self, node: *const c_char, service: *const c_char, flags: u64) -> Result<Vec<Self>> {
        let _running = delay_exit();
        let mut next = ptr::null_mut();
        // SAFETY: the strings are null or outlive the call.
        let found = unsafe { (self.library.getinfo)(self.api_version(), node, service, flags, self.ptr(), &mut next) };
        match check(found as isize) {
            Ok(_) => {}
            Err(Errno(libc::ENODATA)) => return Ok(Vec::new()),
            Err(errno) => return Err(errno.during("fi_getinfo")),
        }
        let mut offers = Vec::new();
        while let Some(raw) = NonNull::new(next) {
            // SAFETY: the list is ours, and an entry that is cut from it is freed by itself.
            next = unsafe { std::mem::replace(&mut (*raw.as_ptr()).next, ptr::null_mut()) };
            offers.push(Self { library: self.library, raw });
        }
        Ok(offers)
    }

    /// The structures of 1.18 are those of 1.17. Asked for less, efa uses no RDMA on older devices, and aborts the process on
    /// newer ones that have none.
    fn api_version(&self) -> u32 {
        if self.is_connectionless() { self.library.version.min(sys::API_VERSION + 1) } else { sys::API_VERSION }
    }

    /// iWARP makes the target of a read remotely writable, and drops the connection when no receive is posted.
    pub fn check_supported(&self) -> Result<()> {
        // SAFETY: the info is complete.
        if unsafe { (*(*self.ptr()).ep_attr).protocol } != sys::FI_PROTO_IWARP {
            return Ok(());
        }
        let cause = format!("{} is an iWARP device, which weftnet does not support; use tcp", self.domain_name());
        Err(Error::new(ErrorKind::Capability, cause))
    }

    pub(super) fn ptr(&self) -> *mut sys::fi_info {
        self.raw.as_ptr()
    }

    pub fn provider(&self) -> String {
        // SAFETY: the info is complete, and its names are null or C strings.
        unsafe { text((*(*self.ptr()).fabric_attr).prov_name) }
    }

    pub fn domain_name(&self) -> String {
        // SAFETY: as for `provider`.
        unsafe { text((*(*self.ptr()).domain_attr).name) }
    }

    /// Whether its connections are kernel TCP sockets.
    pub fn is_tcp(&self) -> bool {
        self.provider() == "tcp" && !self.is_connectionless()
    }

    pub fn source(&self) -> Option<SocketAddr> {
        // SAFETY: the address is null or has this length.
        unsafe { socket_address((*self.ptr()).src_addr, (*self.ptr()).src_addrlen) }.filter(|_| self.has_ip_addresses())
    }

    pub fn destination(&self) -> Option<SocketAddr> {
        // SAFETY: as for `source`.
        unsafe { socket_address((*self.ptr()).dest_addr, (*self.ptr()).dest_addrlen) }
    }

    pub fn limits(&self) -> Limits {
        // SAFETY: the info is complete.
        unsafe {
            let raw = &*self.ptr();
            let mr_mode = (*raw.domain_attr).mr_mode as u32;
            let (is_connected, needs_descriptors) = (!self.is_connectionless(), mr_mode & sys::FI_MR_LOCAL != 0);
            let is_verbs = self.provider().starts_with(VERBS);
            Limits {
                max_message: (*raw.ep_attr).max_msg_size,
                inject: (*raw.tx_attr).inject_size,
                parts: (*raw.tx_attr).iov_limit.min(super::MAX_PARTS),
                send_depth: (*raw.tx_attr).size,
                receive_depth: (*raw.rx_attr).size,
                remote_data_bytes: (*raw.domain_attr).cq_data_size,
                has_shared_receives: (*raw.domain_attr).max_ep_srx_ctx > 0,
                confirms_writes: !is_connected && !is_verbs,
                eager_limit: (is_verbs && !is_connected).then(super::rxm::eager_limit),
                is_tcp: self.is_tcp(),
                pins_memory: needs_descriptors || (!is_connected && mr_mode & sys::FI_MR_ALLOCATED != 0),
                // efa pins memory too, but makes some writes in software.
                has_device_writes: is_verbs || self.provider() == "cxi",
                registers_local: needs_descriptors || is_connected,
                binds_registrations: mr_mode & sys::FI_MR_ENDPOINT != 0,
                orders_sends_after_writes: (*raw.tx_attr).msg_order & u64::from(sys::FI_ORDER_SAW) != 0,
                key_size: (*raw.domain_attr).mr_key_size,
                virtual_addresses: mr_mode & sys::FI_MR_VIRT_ADDR != 0,
            }
        }
    }

    pub fn set_source_port(&mut self, port: u16) {
        if self.source().is_some() {
            // SAFETY: the address is an IP one, and both forms have the port in this place.
            unsafe { (*(*self.ptr()).src_addr.cast::<libc::sockaddr_in>()).sin_port = port.to_be() };
        }
    }

    /// Shrinks the queues of the endpoint that will be made from this. `None` receives from a shared context.
    pub fn set_depths(&mut self, send: usize, receive: Option<usize>) {
        const FI_SHARED_CONTEXT: usize = usize::MAX;
        // SAFETY: the info is complete, and ours to change.
        unsafe {
            let raw = &mut *self.ptr();
            (*raw.tx_attr).size = send;
            match receive {
                Some(depth) => (*raw.rx_attr).size = depth,
                None => (*raw.ep_attr).rx_ctx_cnt = FI_SHARED_CONTEXT,
            }
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: this is the list's only owner.
        unsafe { (self.library.freeinfo)(self.ptr()) }
    }
}

/// Which of the offered devices to use: the first, unless its name only begins with that of another. libfabric before
/// 1.20 matches by prefix, and so offers mlx5_10 for an address of mlx5_1.
fn exact_device(names: &[String]) -> Option<usize> {
    let first = names.first()?;
    (0..names.len()).filter(|index| first.starts_with(&names[*index])).min_by_key(|index| names[*index].len())
}

/// # Safety
///
/// `name` is null or a C string.
unsafe fn text(name: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { name.as_ref().map(|name| CStr::from_ptr(name).to_string_lossy().into_owned()).unwrap_or_default() }
}

/// # Safety
///
/// `address` is null or points to `length` readable bytes.
pub(super) unsafe fn socket_address(address: *const c_void, length: usize) -> Option<SocketAddr> {
    if address.is_null() || length < size_of::<libc::sockaddr_in>() {
        return None;
    }
    // SAFETY: the length of each form is checked before it is read.
    unsafe {
        let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
        match i32::from(v4.sin_family) {
            libc::AF_INET => Some((Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr)), u16::from_be(v4.sin_port)).into()),
            libc::AF_INET6 if length >= size_of::<libc::sockaddr_in6>() => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let ip = Ipv6Addr::from(v6.sin6_addr.s6_addr);
                Some(SocketAddrV6::new(ip, u16::from_be(v6.sin6_port), 0, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

/// Reads an address through `fi_getname` or `fi_getpeer`.
pub(super) fn read_address(read: impl FnOnce(*mut c_void, *mut usize) -> isize) -> Option<SocketAddr> {
    let mut room = [0u64; 16];
    let mut length = size_of_val(&room);
    check(read(room.as_mut_ptr().cast(), &raw mut length)).ok()?;
    // SAFETY: `room` is initialised, and at least this long.
    unsafe { socket_address(room.as_ptr().cast(), length.min(size_of_val(&room))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_not_taken_for_one_whose_name_it_begins_with() {
        let chosen = |names: &[&str]| exact_device(&names.iter().map(|name| name.to_string()).collect::<Vec<_>>());
        assert_eq!(chosen(&["mlx5_10", "mlx5_11", "mlx5_1"]), Some(2));
        assert_eq!(chosen(&["mlx5_1", "mlx5_10", "mlx5_1"]), Some(0));
        assert_eq!(chosen(&["eth0", "lo"]), Some(0));
        assert_eq!(chosen(&[]), None);
    }
}
