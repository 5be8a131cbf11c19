//! Connectionless endpoints. Each has one peer, and a queue and an address vector of its own.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys as sys;
use slab::Slab;

use super::efa::{self, ErrorQueue};
use super::info::socket_address;
use super::library::delay_exit;
use super::operations::{Vectors, completion_and};
use super::queues::wait_descriptor;
use super::rxm::{self, InnerListener};
use super::{Buffer, Completion, Domain, Errno, Fid, Info, Operation, Posted, WritableBuffer, check, must};
use crate::{Error, ErrorKind, Result};

const FI_ADDR_UNSPEC: sys::fi_addr_t = u64::MAX;
const LONGEST_ADDRESS: usize = 256;

/// An `fi_context2`, in which a provider may keep its own state while an operation lasts.
type Context = UnsafeCell<[u64; size_of::<sys::fi_context2>() / 8]>;

/// The fields drop in this order.
struct Objects {
    endpoint: Arc<Fid<sys::fid_ep>>,
    addresses: Fid<sys::fid_av>,
    completions: Fid<sys::fid_cq>,
    /// Only efa needs one.
    errors: Option<ErrorQueue>,
}

/// One `FI_EP_RDM` endpoint. Nothing cancels its operations, so it keeps their buffers until they succeed or it has closed.
pub struct RdmEndpoint<R, W> {
    /// `None` once it has closed.
    objects: Option<Objects>,
    descriptor: Option<RawFd>,
    peer: Option<sys::fi_addr_t>,
    /// One for each place in `posted`.
    contexts: Box<[Context]>,
    posted: Slab<Posted<R, W>>,
    /// Kept between reads for its capacity.
    completions: Vec<Completion>,
    pub address: Vec<u8>,
    /// Only rxm over tcp has one.
    inner_listener: Option<InnerListener>,
    /// What its buffers, and memory for its peer, are registered with.
    pub domain: Arc<Domain>,
}

fn open_queue(domain: &Domain, size: usize) -> Result<(Fid<sys::fid_cq>, Option<RawFd>)> {
    let with_descriptor = || {
        let queue = Fid::open_queue(domain, size, sys::FI_WAIT_FD)?;
        let descriptor = wait_descriptor(&queue)?;
        Result::Ok((queue, Some(descriptor)))
    };
    with_descriptor().or_else(|_: Error| Ok((Fid::open_queue(domain, size, sys::FI_WAIT_NONE)?, None)))
}

impl<R: Buffer, W: WritableBuffer> RdmEndpoint<R, W> {
    /// It takes `places` unfinished operations. This can block for a long time.
    pub fn open(domain: &Arc<Domain>, info: &Info, places: usize) -> Result<Self> {
        if info.provider() != efa::NAME {
            return Self::open_with(domain, info, places, None);
        }
        let open = || {
            let mut endpoint = Self::open_with(domain, info, places, Some(ErrorQueue::open(domain)?))?;
            // efa locks the memory for its receives at the first read, which is slow and can fail.
            endpoint.read(|_, _| {}).map_err(|errno| errno.during("fi_cq_read"))?;
            Ok(endpoint)
        };
        open().map_err(|error| domain.explain_locked_memory(error, efa::LOCKED_BY_ENDPOINT))
    }

    fn open_with(domain: &Arc<Domain>, info: &Info, places: usize, errors: Option<ErrorQueue>) -> Result<Self> {
        let _running = delay_exit();
        let (completions, descriptor) = open_queue(domain, 2 * places)?;
        let mut attr = sys::fi_av_attr { type_: sys::FI_AV_TABLE, count: 2, ..Default::default() };
        let raw = domain.fid.ptr();
        let mut address = vec![0; LONGEST_ADDRESS];
        let mut len = address.len();
        // SAFETY: the domain is open and outlives these, and the endpoint closes before what it is bound to. The address
        // has the room that is claimed.
        let objects = unsafe {
            let addresses = Fid::open("fi_av_open", |out| call!((*raw).ops, av_open(raw, &mut attr, out, null_mut())))?;
            let endpoint: Fid<sys::fid_ep> =
                Fid::open("fi_endpoint", |out| call!((*raw).ops, endpoint(raw, info.ptr(), out, null_mut())))?;
            let fid = endpoint.fid();
            endpoint.bind(&addresses, 0)?;
            endpoint.bind(&completions, sys::FI_SEND | sys::FI_RECV)?;
            if let Some(errors) = &errors {
                endpoint.bind(&errors.0, 0)?;
            }
            must("fi_enable", call!((*fid).ops, control(fid, sys::FI_ENABLE as i32, null_mut())))?;
            must("fi_getname", call!((*endpoint.ptr()).cm, getname(fid, address.as_mut_ptr().cast(), &mut len)))?;
            Objects { endpoint: endpoint.into(), addresses, completions, errors }
        };
        address.truncate(len);
        // SAFETY: the vector has the length that is claimed.
        let ip_address = unsafe { socket_address(address.as_ptr().cast(), address.len()) };
        let is_bound = domain.limits.binds_registrations;
        Ok(Self {
            domain: if is_bound { domain.bound_to(objects.endpoint.clone()) } else { domain.clone() },
            objects: Some(objects),
            descriptor,
            peer: None,
            contexts: (0..places).map(|_| Context::default()).collect(),
            posted: Slab::new(),
            completions: Vec::new(),
            address,
            inner_listener: ip_address.filter(|_| info.provider() == rxm::OVER_TCP).map(InnerListener::new),
        })
    }

    pub fn set_peer(&mut self, address: &[u8]) -> Result<()> {
        let unusable = || Error::new(ErrorKind::Unreachable, "the peer's fabric address is of no use to this device");
        let objects = self.objects.as_ref().filter(|_| address.len() == self.address.len()).ok_or_else(unusable)?;
        // A provider may take the length from the bytes, so they get zeroes to end in.
        let mut padded = [0u64; LONGEST_ADDRESS / 8 + 1];
        for (word, bytes) in padded.iter_mut().zip(address.chunks(8)) {
            *word = u64::from_ne_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)));
        }
        let (raw, mut peer) = (objects.addresses.ptr(), FI_ADDR_UNSPEC);
        // SAFETY: the vector is open, and is given one address that is at least as long as its own.
        let inserted = unsafe { call!((*raw).ops, insert(raw, padded.as_ptr().cast(), 1, &mut peer, 0, null_mut())) };
        self.peer = (inserted == 1).then_some(peer);
        self.peer.map(drop).ok_or_else(unusable)
    }

    /// A send arrives in the receive that has its tag. If the operation cannot be posted, it is left in `operation`.
    pub fn post(&mut self, operation: &mut Option<Posted<R, W>>, tag: u32) -> Result<(), Errno> {
        let (Some(objects), Some(addr), Some(posted)) = (&self.objects, self.peer, &*operation) else {
            return Err(Errno(libc::ENOTCONN));
        };
        let context = self.contexts.get(self.posted.vacant_key()).ok_or(Errno::AGAIN)?.get().cast::<c_void>();
        let mut vectors = Vectors::of(&posted.operation, self.domain.id)?;
        let (msg_iov, desc, iov_count) =
            (vectors.ranges.as_ptr(), vectors.descriptors.as_mut_ptr(), vectors.ranges.len());
        let message =
            |addr| sys::fi_msg_tagged { msg_iov, desc, iov_count, addr, tag: tag.into(), ignore: 0, context, data: 0 };
        let (raw, completion) = (objects.endpoint.ptr(), sys::FI_COMPLETION.into());
        // SAFETY: the endpoint is open. The buffers and the context are kept until the operation has succeeded or the
        // endpoint has closed, and the buffers that the provider writes are writable.
        check(unsafe {
            match &posted.operation {
                Operation::Send { .. } => call!((*raw).tagged, sendmsg(raw, &message(addr), completion)),
                Operation::Receive(_) => call!((*raw).tagged, recvmsg(raw, &message(FI_ADDR_UNSPEC), completion)),
                Operation::Read { from, .. } => vectors.transfer((raw, addr), from, None, context),
                Operation::Write { to, confirm, .. } => vectors.transfer(
                    (raw, addr),
                    to,
                    Some(completion_and(sys::FI_DELIVERY_COMPLETE, *confirm)),
                    context,
                ),
            }
        })?;
        operation.take().map(|posted| self.posted.insert(posted));
        Ok(())
    }

    /// Makes progress, and shows `finish` each operation that has succeeded, with its length. Returns whether there was any.
    pub fn read(&mut self, mut finish: impl FnMut(Posted<R, W>, usize)) -> Result<bool, Errno> {
        let Some(objects) = &self.objects else { return Ok(false) };
        let has_found = objects.completions.read(&mut self.completions);
        for Completion { context, outcome, .. } in self.completions.drain(..) {
            let len = outcome?;
            let place = (context as usize).wrapping_sub(self.contexts.as_ptr().addr()) / size_of::<Context>();
            if let Some(posted) = self.posted.try_remove(place) {
                finish(posted, len);
            }
        }
        objects.errors.as_ref().map_or(Ok(()), ErrorQueue::check)?;
        Ok(has_found)
    }
}

impl<R, W> RdmEndpoint<R, W> {
    /// What to sleep on, if the provider has anything.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor is open for as long as the queue, which closes only through `&mut self`.
        self.objects.as_ref().and(self.descriptor).map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// From now on it has none.
    pub fn forget_descriptor(&mut self) {
        self.descriptor = None;
    }

    /// Whether it is safe to sleep on the descriptor.
    pub fn try_wait(&self) -> bool {
        self.objects.as_ref().is_none_or(|objects| self.domain.fabric.try_wait(&objects.completions))
    }

    /// Afterwards the provider touches none of its memory. This can block for a long time.
    pub fn close(&mut self) {
        let Some(Objects { endpoint, addresses, completions, errors }) = self.objects.take() else { return };
        let _running = delay_exit();
        self.domain.bound.iter().for_each(|bound| bound.close());
        let callers = self.inner_listener.as_ref().map(InnerListener::unanswered_callers);
        // SAFETY: it is neither used again nor dropped.
        let has_closed = Arc::into_inner(endpoint).is_some_and(|fid| unsafe { ManuallyDrop::new(fid).close() });
        if has_closed {
            drop((addresses, completions, errors));
            if let Some(callers) = callers {
                // SAFETY: the endpoint has just closed.
                unsafe { callers.close() };
            }
        } else {
            // The provider may still use any of these.
            let kept = (std::mem::take(&mut self.posted), std::mem::take(&mut self.contexts), self.domain.clone());
            std::mem::forget((kept, addresses, completions, errors));
        }
    }
}

impl<R, W> Drop for RdmEndpoint<R, W> {
    fn drop(&mut self) {
        self.close();
    }
}
