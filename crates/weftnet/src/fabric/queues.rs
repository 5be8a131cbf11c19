//! Completion queues and event queues, with their descriptors to sleep on.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys as sys;
use parking_lot::Mutex;

use super::{Domain, Errno, Fabric, Fid, Info, check, must, sockets};
use crate::Result;
use crate::table::Id;

const BATCH: usize = 64;
/// The most private data that a provider carries with a connection event.
const PRIVATE_DATA: usize = 256;
pub(super) const SLOT_BITS: u32 = 16;

pub(super) fn wait_descriptor<T>(queue: &Fid<T>) -> Result<RawFd> {
    let mut descriptor: RawFd = -1;
    // SAFETY: the queue was opened with FI_WAIT_FD, for which this command stores one `int`.
    let result = unsafe {
        call!((*queue.fid()).ops, control(queue.fid(), sys::FI_GETWAIT as i32, (&raw mut descriptor).cast()))
    };
    must("fi_control(FI_GETWAIT)", result)?;
    must("fi_control(FI_GETWAIT)", descriptor as isize)?;
    Ok(descriptor)
}

/// The end of an operation. Only a queue makes one, and it is used up in releasing the operation's buffers.
#[derive(Debug)]
pub struct Completion {
    pub(super) context: u64,
    pub outcome: Result<usize, Errno>,
    pub remote_data: Option<u64>,
}

impl Completion {
    /// The endpoint or shared context that the operation was posted to.
    pub fn owner(&self) -> Id {
        Id(self.context >> SLOT_BITS)
    }

    pub(super) fn slot(&self) -> usize {
        (self.context & ((1 << SLOT_BITS) - 1)) as usize
    }
}

impl Fid<sys::fid_cq> {
    /// The domain must outlive it.
    pub(super) fn open_queue(domain: &Domain, size: usize, wait_obj: sys::fi_wait_obj) -> Result<Self> {
        let mut attr = sys::fi_cq_attr { size, format: sys::FI_CQ_FORMAT_DATA, wait_obj, ..Default::default() };
        let raw = domain.fid.ptr();
        // SAFETY: the domain is open.
        unsafe { Fid::open("fi_cq_open", |out| call!((*raw).ops, cq_open(raw, &mut attr, out, null_mut()))) }
    }

    /// Makes progress, and appends one batch. Returns whether there was anything.
    pub(super) fn read(&self, out: &mut Vec<Completion>) -> bool {
        let raw = self.ptr();
        let mut entries = [const { std::mem::MaybeUninit::<sys::fi_cq_data_entry>::uninit() }; BATCH];
        // SAFETY: the queue is open, and has this format.
        match check(unsafe { call!((*raw).ops, read(raw, entries.as_mut_ptr().cast(), BATCH)) }) {
            Ok(count) => {
                out.extend(entries.iter().take(count).map(|entry| {
                    // SAFETY: the provider has filled in the first `count`. It leaves `data` unset without the flag.
                    unsafe {
                        let entry = entry.as_ptr();
                        let has_data = (*entry).flags & u64::from(sys::FI_REMOTE_CQ_DATA) != 0;
                        let remote_data = has_data.then(|| (*entry).data);
                        Completion { context: (*entry).op_context as u64, outcome: Ok((*entry).len), remote_data }
                    }
                }));
                count > 0
            }
            Err(Errno::ERROR_WAITS) => {
                let Some(failure) = self.read_error() else { return false };
                out.push(failure);
                true
            }
            Err(_) => false,
        }
    }

    fn read_error(&self) -> Option<Completion> {
        /// Later versions append fields.
        #[repr(C)]
        #[derive(Default)]
        struct Roomy(sys::fi_cq_err_entry, [u64; 4]);
        let (raw, mut entry) = (self.ptr(), Roomy::default());
        // SAFETY: the queue is open, and the entry is at least as large as the provider's.
        check(unsafe { call!((*raw).ops, readerr(raw, (&raw mut entry).cast(), 0)) }).ok()?;
        let errno = Errno(entry.0.err.saturating_abs());
        Some(Completion { context: entry.0.op_context as u64, outcome: Err(errno), remote_data: None })
    }
}

pub struct CompletionQueue {
    pub(super) fid: Fid<sys::fid_cq>,
    /// `None` if it cannot be slept on.
    descriptor: Option<RawFd>,
    pub(super) domain: Arc<Domain>,
}

impl CompletionQueue {
    pub fn open(domain: &Arc<Domain>, size: usize, can_sleep: bool) -> Result<Arc<Self>> {
        // 1.17 turns the default wait object into a kind that has no single descriptor.
        let fid = Fid::open_queue(domain, size, if can_sleep { sys::FI_WAIT_FD } else { sys::FI_WAIT_NONE })?;
        let descriptor = can_sleep.then(|| wait_descriptor(&fid)).transpose()?;
        let queue = Self { descriptor, fid, domain: domain.clone() };
        if let Some(descriptor) = queue.descriptor().filter(|_| domain.limits.is_tcp) {
            sockets::ignore_completion_signal(descriptor);
        }
        if domain.is_tcp_1_17 && !can_sleep {
            queue.silence_completion_signal();
        }
        Ok(Arc::new(queue))
    }

    /// Does what [`sockets::ignore_completion_signal`] does, for a queue with no descriptor. 1.17 gives such a queue a `poll`
    /// set, from which the signal cannot be removed. So this raises the signal and takes its byte. The provider believes
    /// that the byte is still unread, and never writes another. `fi_trywait` would wait for it, but is never called on this queue.
    fn silence_completion_signal(&self) {
        // The set takes in the signal at its first poll. It comes second, after the set's own wake-up socket.
        self.progress();
        let mut members = [sys::pollfd { fd: -1, events: 0, revents: 0 }; 2];
        let mut set = sys::fi_wait_pollfd { change_index: 0, nfds: members.len(), fd: members.as_mut_ptr() };
        let (raw, fid) = (self.fid.ptr(), self.fid.fid());
        // SAFETY: the queue is open. For a `poll` set, this command fills a `fi_wait_pollfd` with at most `nfds` members.
        let listed = unsafe { call!((*fid).ops, control(fid, sys::FI_GETWAIT as i32, (&raw mut set).cast())) };
        if listed != 0 || set.nfds != members.len() || members[1].fd < 0 {
            return;
        }
        // SAFETY: the queue is open, and so is the descriptor that it has named.
        let signal = unsafe {
            call!((*raw).ops, signal(raw));
            BorrowedFd::borrow_raw(members[1].fd)
        };
        rustix::net::recv(signal, &mut [0], rustix::net::RecvFlags::DONTWAIT).ok();
    }

    /// Makes progress, and appends one batch. Returns whether there was anything.
    pub fn read(&self, out: &mut Vec<Completion>) -> bool {
        self.fid.read(out)
    }

    /// Makes progress, and leaves the completions for the next read. Returns whether there are any.
    pub fn progress(&self) -> bool {
        let raw = self.fid.ptr();
        // SAFETY: the queue is open, and with a count of 0 nothing is written.
        check(unsafe { call!((*raw).ops, read(raw, null_mut(), 0)) }) != Err(Errno::AGAIN)
    }

    pub fn try_wait(&self) -> bool {
        self.descriptor.is_some() && self.domain.fabric.try_wait(&self.fid)
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the queue.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }
}

pub enum ConnectionEvent {
    Request(Info, Vec<u8>),
    Connected(Id, Vec<u8>),
    Shutdown(Id),
    /// The data is that of a rejection.
    Failed(Id, Errno, Vec<u8>),
}

pub struct EventQueue {
    pub(super) fid: Fid<sys::fid_eq>,
    descriptor: RawFd,
    fabric: Arc<Fabric>,
    /// An event points at its endpoint, so an endpoint takes this to close.
    pub(super) reading: Mutex<()>,
}

impl EventQueue {
    pub fn open(fabric: &Arc<Fabric>) -> Result<Self> {
        let mut attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_FD, ..Default::default() };
        let raw = fabric.0.ptr();
        // SAFETY: the fabric is open and outlives the queue.
        let fid =
            unsafe { Fid::open("fi_eq_open", |out| call!((*raw).ops, eq_open(raw, &mut attr, out, null_mut()))) }?;
        Ok(Self { descriptor: wait_descriptor(&fid)?, fid, fabric: fabric.clone(), reading: Mutex::default() })
    }

    /// Makes progress, and takes one event.
    pub fn read(&self) -> Option<ConnectionEvent> {
        #[repr(C)]
        struct Entry(sys::fi_eq_cm_entry, [u8; PRIVATE_DATA]);
        let (raw, mut kind, mut entry) = (self.fid.ptr(), 0, Entry(Default::default(), [0; PRIVATE_DATA]));
        let _reading = self.reading.lock();
        forget_errno();
        // SAFETY: the queue is open, and the entry has the size that is claimed.
        let read = unsafe { call!((*raw).ops, read(raw, &mut kind, (&raw mut entry).cast(), size_of::<Entry>(), 0)) };
        let length = match check(read) {
            Ok(length) => length.saturating_sub(size_of::<sys::fi_eq_cm_entry>()).min(PRIVATE_DATA),
            Err(Errno::ERROR_WAITS) => return self.read_error(),
            Err(_) => return None,
        };
        let data = entry.1[..length].to_vec();
        // SAFETY: a request's info is ours to free. Other events name an open endpoint, as closing one drops its events.
        unsafe {
            match kind {
                sys::FI_CONNREQ => Some(ConnectionEvent::Request(Info::own(entry.0.info).ok()?, data)),
                sys::FI_CONNECTED => Some(ConnectionEvent::Connected(owner(entry.0.fid), data)),
                sys::FI_SHUTDOWN => Some(ConnectionEvent::Shutdown(owner(entry.0.fid))),
                _ => None,
            }
        }
    }

    fn read_error(&self) -> Option<ConnectionEvent> {
        let (raw, mut data) = (self.fid.ptr(), [0u8; PRIVATE_DATA]);
        let room = data.as_mut_ptr().cast();
        let mut entry = sys::fi_eq_err_entry { err_data: room, err_data_size: PRIVATE_DATA, ..Default::default() };
        // SAFETY: the queue is open, and `err_data` has the size that is claimed.
        check(unsafe { call!((*raw).ops, readerr(raw, &mut entry, 0)) }).ok()?;
        let length = if entry.err_data == room { entry.err_data_size.min(PRIVATE_DATA) } else { 0 };
        // SAFETY: as in `read`.
        let owner = unsafe { owner(entry.fid) };
        Some(ConnectionEvent::Failed(owner, Errno(entry.err.saturating_abs()), data[..length].to_vec()))
    }

    pub fn try_wait(&self) -> bool {
        forget_errno();
        self.fabric.try_wait(&self.fid)
    }
}

impl AsFd for EventQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the queue.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

/// # Safety
///
/// `fid` is null or open.
unsafe fn owner(fid: *mut sys::fid) -> Id {
    // SAFETY: the caller's promise.
    Id(unsafe { fid.as_ref() }.map_or(0, |fid| fid.context as u64))
}

/// When a peer hangs up in mid-handshake, tcp on 1.17 reports whatever `errno` held. A stale EAGAIN would keep the dead
/// socket in its set for ever.
fn forget_errno() {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = 0 };
}
