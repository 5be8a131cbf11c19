//! Posted operations. Their queue owns their buffers until they complete, or until it has closed.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use arrayvec::ArrayVec;
use libfabric_sys as sys;
use parking_lot::Mutex;
use slab::Slab;
use smallvec::SmallVec;

use super::queues::SLOT_BITS;
use super::{Buffer, Completion, Domain, Errno, Fid, Registered, WritableBuffer, check};
use crate::Result;
use crate::rma::{DeviceId, RemoteAddress};
use crate::table::Id;

/// The most buffers that one operation gathers.
pub const MAX_PARTS: usize = 4;

/// A send's buffers. Only a header and a payload are held inline, as every operation is moved several times.
pub type Parts<R> = SmallVec<[Registered<R>; 2]>;

/// An operation with its buffers. The provider reads those of type `R`, and writes those of type `W`.
pub enum Operation<R, W> {
    Send {
        parts: Parts<R>,
        remote_data: Option<u64>,
    },
    Receive(Registered<W>),
    Read {
        into: Registered<W>,
        from: RemoteAddress,
    },
    /// With `confirm`, it completes only when the bytes are in the peer's memory, if the provider can tell.
    Write {
        from: Registered<R>,
        to: RemoteAddress,
        confirm: bool,
    },
}

pub struct Posted<R, W> {
    pub operation: Operation<R, W>,
    /// The poster's own name for it.
    pub context: u64,
}

/// An operation's buffers, as libfabric takes them.
#[derive(Default)]
pub(super) struct Vectors {
    pub ranges: ArrayVec<sys::iovec, MAX_PARTS>,
    pub descriptors: ArrayVec<*mut c_void, MAX_PARTS>,
}

impl Vectors {
    #[inline(always)]
    pub fn of<R: Buffer, W: Buffer>(operation: &Operation<R, W>, device: DeviceId) -> Result<Self, Errno> {
        let mut vectors = Self::default();
        match operation {
            Operation::Send { parts, .. } => parts.iter().try_for_each(|part| vectors.push(part, device))?,
            Operation::Receive(into) | Operation::Read { into, .. } => vectors.push(into, device)?,
            Operation::Write { from, .. } => vectors.push(from, device)?,
        }
        // verbs reads the first descriptor whatever the count.
        if vectors.ranges.is_empty() { Err(Errno(libc::EINVAL)) } else { Ok(vectors) }
    }

    fn push(&mut self, part: &Registered<impl Buffer>, device: DeviceId) -> Result<(), Errno> {
        // A provider would use another device's descriptor without checking it.
        let is_foreign = part.registration.as_ref().is_some_and(|registration| registration.device() != device);
        if is_foreign || self.ranges.is_full() {
            return Err(Errno(libc::EINVAL));
        }
        let (start, iov_len) = part.buffer.raw();
        self.ranges.push(sys::iovec { iov_base: start.cast(), iov_len });
        self.descriptors.push(part.registration.as_ref().map_or(null_mut(), |registration| registration.descriptor()));
        Ok(())
    }

    /// Posts a read or a write of its one buffer. `write_flags` makes it a write.
    ///
    /// # Safety
    ///
    /// The endpoint is open. The buffer stays until the completion or the endpoint's close, and for a read it is writable.
    pub unsafe fn transfer(
        &mut self,
        (endpoint, peer): (*mut sys::fid_ep, sys::fi_addr_t),
        remote: &RemoteAddress,
        write_flags: Option<u64>,
        context: *mut c_void,
    ) -> isize {
        let message = sys::fi_msg_rma {
            msg_iov: self.ranges.as_ptr(),
            desc: self.descriptors.as_mut_ptr(),
            iov_count: 1,
            addr: peer,
            rma_iov: &sys::fi_rma_iov { addr: remote.address, len: self.ranges[0].iov_len, key: remote.key },
            rma_iov_count: 1,
            context,
            data: 0,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match write_flags {
                Some(flags) => call!((*endpoint).rma, writemsg(endpoint, &message, flags)),
                None => call!((*endpoint).rma, readmsg(endpoint, &message, sys::FI_COMPLETION.into())),
            }
        }
    }
}

/// Asks for a completion, and perhaps for more.
pub(super) fn completion_and(flag: u32, is_wanted: bool) -> u64 {
    (sys::FI_COMPLETION | if is_wanted { flag } else { 0 }).into()
}

/// The fields drop in this order, so the provider has let go of the buffers before they are freed.
pub(super) struct OperationQueue<R, W> {
    pub fid: Fid<sys::fid_ep>,
    posted: Slab<Posted<R, W>>,
    id: Id,
    device: DeviceId,
}

impl<R, W> OperationQueue<R, W> {
    pub fn new(fid: Fid<sys::fid_ep>, id: Id, device: DeviceId) -> Self {
        Self { fid, posted: Slab::new(), id, device }
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation<R, W>> {
        self.posted.iter().map(|(_, posted)| &posted.operation)
    }

    pub fn receives(&self) -> impl Iterator<Item = &W> {
        self.operations().filter_map(|operation| match operation {
            Operation::Receive(into) => Some(&into.buffer),
            _ => None,
        })
    }

    /// Gives back what a completed operation held.
    pub fn finish(&mut self, completion: Completion) -> Option<Posted<R, W>> {
        if completion.owner() != self.id {
            return None;
        }
        self.posted.try_remove(completion.slot())
    }

    /// What libfabric will give back in the completion of the next operation.
    fn next_completion_context(&self) -> Result<*mut c_void, Errno> {
        let slot = self.posted.vacant_key() as u64;
        if slot >> SLOT_BITS == 0 { Ok((self.id.0 << SLOT_BITS | slot) as *mut c_void) } else { Err(Errno::AGAIN) }
    }

    /// Sends a copy of bytes that are within the provider's inject limit, and asks for a completion.
    pub fn inject_with_completion(
        &mut self,
        bytes: &[u8],
        remote_data: Option<u64>,
        context: u64,
    ) -> Result<(), Errno> {
        let (raw, completion) = (self.fid.ptr(), self.next_completion_context()?);
        let vector = sys::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let message = sys::fi_msg {
            msg_iov: &vector,
            desc: null_mut(),
            iov_count: 1,
            addr: 0,
            context: completion,
            data: remote_data.unwrap_or(0),
        };
        let flags = u64::from(sys::FI_INJECT) | completion_and(sys::FI_REMOTE_CQ_DATA, remote_data.is_some());
        // SAFETY: the endpoint is open. With FI_INJECT the provider copies the bytes, and needs no descriptor.
        check(unsafe { call!((*raw).msg, sendmsg(raw, &message, flags)) })?;
        let operation = Operation::Send { parts: Parts::new(), remote_data };
        self.posted.insert(Posted { operation, context });
        Ok(())
    }
}

impl<R: Buffer, W: WritableBuffer> OperationQueue<R, W> {
    /// Inlined, so that each caller has only the code for its kind of operation, and builds that in place.
    #[inline(always)]
    pub fn post(&mut self, posted: Posted<R, W>) -> Result<(), Errno> {
        let context = self.next_completion_context()?;
        let mut vectors = Vectors::of(&posted.operation, self.device)?;
        let (msg_iov, desc, iov_count) =
            (vectors.ranges.as_ptr(), vectors.descriptors.as_mut_ptr(), vectors.ranges.len());
        let message = |data| sys::fi_msg { msg_iov, desc, iov_count, addr: 0, context, data };
        let raw = self.fid.ptr();
        // SAFETY: the endpoint is open. The buffers are kept below until their completion, or until it has closed, and
        // those that the provider writes are writable.
        check(unsafe {
            match &posted.operation {
                Operation::Send { remote_data, .. } => {
                    let flags = completion_and(sys::FI_REMOTE_CQ_DATA, remote_data.is_some());
                    call!((*raw).msg, sendmsg(raw, &message(remote_data.unwrap_or(0)), flags))
                }
                Operation::Receive(_) => call!((*raw).msg, recvmsg(raw, &message(0), sys::FI_COMPLETION.into())),
                Operation::Read { from, .. } => vectors.transfer((raw, 0), from, None, context),
                Operation::Write { to, confirm, .. } => {
                    vectors.transfer((raw, 0), to, Some(completion_and(sys::FI_DELIVERY_COMPLETE, *confirm)), context)
                }
            }
        })?;
        self.posted.insert(posted);
        Ok(())
    }
}

/// Receive buffers that many endpoints draw from.
pub struct SharedReceiveContext<W> {
    pub(super) queue: Mutex<OperationQueue<W, W>>,
    _domain: Arc<Domain>,
}

impl<W: WritableBuffer> SharedReceiveContext<W> {
    pub fn open(domain: &Arc<Domain>, depth: usize, id: Id) -> Result<Arc<Self>> {
        let caps = (sys::FI_MSG | sys::FI_RECV).into();
        let mut attr = sys::fi_rx_attr { caps, size: depth, iov_limit: 1, ..Default::default() };
        let raw = domain.fid.ptr();
        // SAFETY: the domain is open and outlives the context.
        let fid =
            unsafe { Fid::open("fi_srx_context", |out| call!((*raw).ops, srx_ctx(raw, &mut attr, out, null_mut()))) }?;
        Ok(Arc::new(Self { queue: OperationQueue::new(fid, id, domain.id).into(), _domain: domain.clone() }))
    }

    pub fn receive(&self, buffer: Registered<W>) -> Result<(), Errno> {
        self.queue.lock().post(Posted { operation: Operation::Receive(buffer), context: 0 })
    }

    /// Gives back the buffer of a completed receive.
    pub fn finish(&self, completion: Completion) -> Option<W> {
        match self.queue.lock().finish(completion)?.operation {
            Operation::Receive(into) => Some(into.buffer),
            _ => None,
        }
    }

    /// Whether this holds for any buffer that is posted.
    pub fn any_posted(&self, holds: impl Fn(&W) -> bool) -> bool {
        self.queue.lock().receives().any(holds)
    }
}
