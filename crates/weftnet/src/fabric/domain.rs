//! Fabrics, domains and memory registration.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use libfabric_sys as sys;
use rustix::process::{Resource, getrlimit};

use super::bound_registrations::BoundRegistrations;
use super::library::delay_exit;
use super::{Fid, Info, Limits, check, cxi, load, provider_cache};
use crate::rma::{Access, DeviceId, RemoteAddress};
use crate::{Error, ErrorKind, Result};

pub struct Fabric(pub(super) Fid<sys::fid_fabric>);

impl Fabric {
    pub fn open(info: &Info) -> Result<Arc<Self>> {
        let library = load()?;
        let _running = delay_exit();
        // SAFETY: the info is complete.
        let fid = unsafe {
            Fid::open("fi_fabric", |out| (library.fabric)((*info.ptr()).fabric_attr, out, null_mut()) as isize)
        };
        Ok(Arc::new(Self(fid?)))
    }

    /// Whether it is safe to sleep on the queue's descriptor.
    pub(super) fn try_wait<T>(&self, queue: &Fid<T>) -> bool {
        // SAFETY: both objects are open, and the array has the one entry that is claimed.
        check(unsafe { call!((*self.0.ptr()).ops, trywait(self.0.ptr(), &mut queue.fid(), 1)) }).is_ok()
    }
}

/// One device or, where registrations are bound to endpoints, one endpoint's view of it.
pub struct Domain {
    pub(super) bound: Option<BoundRegistrations>,
    pub(super) fid: Arc<Fid<sys::fid_domain>>,
    pub fabric: Arc<Fabric>,
    pub limits: Limits,
    /// The tcp provider of libfabric 1.17, which has quirks of its own. Later versions' tcp is different code.
    pub(super) is_tcp_1_17: bool,
    /// Unique in the process.
    pub id: DeviceId,
    registered_bytes: Arc<AtomicUsize>,
}

fn next_id() -> DeviceId {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    DeviceId(NEXT_ID.fetch_add(1, Ordering::Relaxed))
}

impl Domain {
    pub fn open(info: &Info) -> Result<Arc<Self>> {
        let fabric = Fabric::open(info)?;
        let raw = fabric.0.ptr();
        let _running = delay_exit();
        // SAFETY: the fabric is open and outlives the domain, and the info is complete.
        let fid = unsafe { Fid::open("fi_domain", |out| call!((*raw).ops, domain(raw, info.ptr(), out, null_mut()))) };
        let fid = if info.provider() == cxi::NAME {
            fid.inspect(cxi::make_keys_revocable).map_err(cxi::explain_domain_failure)?
        } else {
            fid?
        };
        let limits = info.limits();
        let is_tcp_1_17 = super::load()?.version == (1 << 16 | 17) && info.provider() == "tcp";
        let domain = Arc::new(Self {
            bound: None,
            fid: fid.into(),
            fabric,
            limits,
            is_tcp_1_17,
            id: next_id(),
            registered_bytes: Arc::default(),
        });
        if limits.pins_memory && limits.registers_local {
            provider_cache::require_disabled(&domain)?;
        }
        Ok(domain)
    }

    /// The same device under another id, whose registrations open memory through this endpoint alone.
    pub(super) fn bound_to(&self, endpoint: Arc<Fid<sys::fid_ep>>) -> Arc<Self> {
        Arc::new(Self {
            bound: Some(BoundRegistrations::new(endpoint)),
            fid: self.fid.clone(),
            fabric: self.fabric.clone(),
            id: next_id(),
            registered_bytes: self.registered_bytes.clone(),
            ..*self
        })
    }

    /// Whether each read of a completion queue visits all of its endpoints.
    pub fn reads_visit_endpoints(&self) -> bool {
        self.is_tcp_1_17
    }

    pub fn registered_bytes(&self) -> usize {
        self.registered_bytes.load(Ordering::Relaxed)
    }

    /// Registers memory for this process's own operations. On tcp and verbs no peer can reach it by this. efa and rxm let one
    /// read it, as that is how they send a large message.
    pub fn register(self: &Arc<Self>, memory: &impl Registrable) -> Result<Arc<Registration>> {
        let as_target = if memory.is_read_only() { 0 } else { sys::FI_RECV | sys::FI_READ };
        self.register_for(memory, sys::FI_SEND | sys::FI_WRITE | as_target)
    }

    /// Registers memory for peers. None can reach it until it is given the key from [`Registration::remote_address`].
    ///
    /// # Safety
    ///
    /// The key is given out only for a range that stays mapped, and that Rust does not borrow against the access, while the
    /// peer is allowed to use it.
    pub unsafe fn register_for_peers(
        self: &Arc<Self>,
        memory: &impl Registrable,
        access: Access,
    ) -> Result<Arc<Registration>> {
        let flags = match access {
            Access::Read => sys::FI_REMOTE_READ,
            Access::Write => sys::FI_REMOTE_WRITE,
            Access::ReadWrite => sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE,
        };
        self.register_for(memory, flags)
    }

    fn register_for(self: &Arc<Self>, memory: &impl Registrable, access: u32) -> Result<Arc<Registration>> {
        let (start, bytes) = memory.address_range();
        // A provider that lets us choose keys gives them no other protection.
        let key =
            getrandom::u64().map_err(|error| Error::new(ErrorKind::Fabric, format!("no random numbers: {error}")))?;
        let key = key >> (8 * (8 - self.limits.key_size.clamp(1, 8)));
        // SAFETY: the domain is open and outlives the registration. Registering does not touch the bytes.
        let fid = unsafe {
            Fid::open("fi_mr_reg", |out| {
                call!(
                    (*self.fid.ptr()).mr,
                    reg(self.fid.fid(), start.cast(), bytes, access.into(), 0, key, 0, out, null_mut())
                )
            })
        };
        let fid = fid.map_err(|error| self.explain_locked_memory(error, bytes))?;
        // SAFETY: the registration is open.
        let (descriptor, key) = unsafe { ((*fid.ptr()).mem_desc as usize, (*fid.ptr()).key) };
        let (keeper, key) = match self.bound.as_ref() {
            None => (Keeper::Own { _fid: fid }, key),
            Some(bound) => bound.add(fid)?.map_or((Keeper::Nobody, 0), |(place, key)| (Keeper::Endpoint(place), key)),
        };
        self.registered_bytes.fetch_add(bytes, Ordering::Relaxed);
        Ok(Arc::new(Registration { keeper, domain: self.clone(), descriptor, key, start: start.addr(), bytes }))
    }

    pub(super) fn explain_locked_memory(&self, error: Error, bytes: usize) -> Error {
        if !self.limits.pins_memory || !matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::PermissionDenied) {
            return error;
        }
        let limit =
            getrlimit(Resource::Memlock).current.map_or("unlimited".into(), |limit| format!("{} KiB", limit / 1024));
        let cause = format!(
            "cannot lock {bytes} more bytes of memory for RDMA, on top of {}: `ulimit -l` is {limit}; raise it \
             (memlock in /etc/security/limits.conf, or LimitMEMLOCK for systemd), or use smaller or shared pools",
            self.registered_bytes()
        );
        error.reworded(ErrorKind::OutOfMemory, cause)
    }
}

/// Addresses to register. Registering does not touch the bytes, and fails if they are not mapped.
pub trait Registrable {
    fn address_range(&self) -> (*const u8, usize);

    /// Verbs cannot pin a read-only mapping for receives or reads.
    fn is_read_only(&self) -> bool {
        false
    }
}

/// Memory that a provider may read.
///
/// # Safety
///
/// The bytes stay mapped and in place for as long as the value lives, wherever it is moved. No `&mut` reference to them
/// exists meanwhile.
pub unsafe trait Buffer {
    fn raw(&self) -> (*mut u8, usize);
}

/// Memory that a provider may also write.
///
/// # Safety
///
/// No Rust reference at all to the bytes exists while the value lives.
pub unsafe trait WritableBuffer: Buffer {}

/// What closes a registration.
enum Keeper {
    Own {
        _fid: Fid<sys::fid_mr>,
    },
    /// At this place among its domain's bound registrations.
    Endpoint(usize),
    /// Its endpoint was closing already, so it opens nothing.
    Nobody,
}

pub struct Registration {
    keeper: Keeper,
    domain: Arc<Domain>,
    descriptor: usize,
    key: u64,
    start: usize,
    bytes: usize,
}

impl Registration {
    pub fn device(&self) -> DeviceId {
        self.domain.id
    }

    pub fn pins_memory(&self) -> bool {
        self.domain.limits.pins_memory
    }

    /// How a peer names a buffer that this covers.
    pub fn remote_address(&self, buffer: &impl Buffer) -> RemoteAddress {
        let base = if self.domain.limits.virtual_addresses { 0 } else { self.start };
        RemoteAddress { address: buffer.raw().0.addr().wrapping_sub(base) as u64, key: self.key }
    }

    pub(super) fn descriptor(&self) -> *mut c_void {
        self.descriptor as *mut c_void
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let (Keeper::Endpoint(place), Some(bound)) = (&self.keeper, &self.domain.bound) {
            bound.remove(*place);
        }
        self.domain.registered_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A buffer, with a registration that covers it if its device wants one.
pub struct Registered<B> {
    pub registration: Option<Arc<Registration>>,
    pub buffer: B,
}
