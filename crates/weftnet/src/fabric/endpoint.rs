//! Connected endpoints and shared receive contexts. Each owns the buffers of its unfinished operations.

use std::ffi::c_void;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use arrayvec::ArrayVec;
use libfabric_sys as sys;
use slab::Slab;

use super::info::read_address;
use super::queues::SLOT_BITS;
use super::sockets::{Socket, SocketActivity, is_same_address};
use super::{
    Buffer, Completion, CompletionQueue, Domain, Errno, EventQueue, Fid, Info, Registered, Request, check, must,
};
use crate::Result;
use crate::rma::RemoteAddress;
use crate::table::Id;

/// The most buffers that one operation gathers.
pub const MAX_PARTS: usize = 4;
/// tcp on 1.17 serves this many ready sockets at a time, and may need a few visits to use up what it has read ahead.
const SOCKETS_PER_PROGRESS: usize = 100;
const VISITS_TO_FAIL: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send {
        remote_data: Option<u64>,
    },
    Receive,
    Read(RemoteAddress),
    /// With `delivered`, it completes only when the bytes are in the peer's memory, if the provider can tell.
    Write {
        to: RemoteAddress,
        delivered: bool,
    },
}

pub struct Posted<B> {
    pub operation: Operation,
    pub parts: ArrayVec<Registered<B>, MAX_PARTS>,
    pub token: u64,
}

/// The fields drop in this order, so the provider has let go of the buffers before they are freed.
struct Queue<B> {
    fid: Fid<sys::fid_ep>,
    posted: Slab<Posted<B>>,
    id: Id,
}

impl<B: Buffer> Queue<B> {
    /// What the completion of the next operation will carry.
    fn next_context(&self) -> Result<*mut c_void, Errno> {
        let slot = self.posted.vacant_key() as u64;
        if slot >> SLOT_BITS == 0 { Ok((self.id.0 << SLOT_BITS | slot) as *mut c_void) } else { Err(Errno::AGAIN) }
    }

    fn post(&mut self, posted: Posted<B>) -> Result<(), Errno> {
        let context = self.next_context()?;
        // verbs reads the first descriptor whatever the count.
        if posted.parts.is_empty() {
            return Err(Errno(libc::EINVAL));
        }
        let mut vectors = ArrayVec::<sys::iovec, MAX_PARTS>::new();
        let mut descriptors = ArrayVec::<*mut c_void, MAX_PARTS>::new();
        for part in &posted.parts {
            let (start, iov_len) = part.buffer.raw();
            vectors.push(sys::iovec { iov_base: start.cast(), iov_len });
            descriptors.push(part.registration.descriptor());
        }
        let (msg_iov, desc, iov_count) = (vectors.as_ptr(), descriptors.as_mut_ptr(), vectors.len());
        let message = |data| sys::fi_msg { msg_iov, desc, iov_count, addr: 0, context, data };
        let remote = |at: RemoteAddress| sys::fi_rma_iov {
            addr: at.address,
            len: vectors.iter().map(|vector| vector.iov_len).sum(),
            key: at.key,
        };
        let transfer = |rma_iov: &sys::fi_rma_iov| sys::fi_msg_rma {
            msg_iov,
            desc,
            iov_count,
            addr: 0,
            rma_iov,
            rma_iov_count: 1,
            context,
            data: 0,
        };
        let flags = |flag: u32, wanted: bool| u64::from(sys::FI_COMPLETION | if wanted { flag } else { 0 });
        let raw = self.fid.ptr();
        // SAFETY: the endpoint is open. The buffers are kept below until their completion, or until it has closed.
        check(unsafe {
            match posted.operation {
                Operation::Send { remote_data } => {
                    let flags = flags(sys::FI_REMOTE_CQ_DATA, remote_data.is_some());
                    call!((*raw).msg, sendmsg(raw, &message(remote_data.unwrap_or(0)), flags))
                }
                Operation::Receive => call!((*raw).msg, recvmsg(raw, &message(0), flags(0, false))),
                Operation::Read(from) => call!((*raw).rma, readmsg(raw, &transfer(&remote(from)), flags(0, false))),
                Operation::Write { to, delivered } => {
                    call!(
                        (*raw).rma,
                        writemsg(raw, &transfer(&remote(to)), flags(sys::FI_DELIVERY_COMPLETE, delivered))
                    )
                }
            }
        })?;
        self.posted.insert(posted);
        Ok(())
    }

    fn receives(&self) -> impl Iterator<Item = &B> {
        let receives = self.posted.iter().filter(|(_, posted)| posted.operation == Operation::Receive);
        receives.flat_map(|(_, posted)| posted.parts.iter().map(|part| &part.buffer))
    }

    fn finish(&mut self, completion: &Completion) -> Option<Posted<B>> {
        (completion.owner() == self.id).then(|| self.posted.try_remove(completion.slot()))?
    }
}

/// Receive buffers that many endpoints draw from.
pub struct SharedReceiveContext<B> {
    queue: parking_lot::Mutex<Queue<B>>,
    _domain: Arc<Domain>,
}

impl<B: Buffer> SharedReceiveContext<B> {
    pub fn open(domain: &Arc<Domain>, depth: usize, id: Id) -> Result<Arc<Self>> {
        let caps = (sys::FI_MSG | sys::FI_RECV).into();
        let mut attr = sys::fi_rx_attr { caps, size: depth, iov_limit: 1, ..Default::default() };
        let raw = domain.fid.ptr();
        // SAFETY: the domain is open and outlives the context.
        let fid =
            unsafe { Fid::open("fi_srx_context", |out| call!((*raw).ops, srx_ctx(raw, &mut attr, out, null_mut()))) }?;
        Ok(Arc::new(Self { queue: Queue { fid, posted: Slab::new(), id }.into(), _domain: domain.clone() }))
    }

    pub fn receive(&self, buffer: Registered<B>) -> Result<(), Errno> {
        self.queue.lock().post(Posted {
            operation: Operation::Receive,
            parts: [buffer].into_iter().collect(),
            token: 0,
        })
    }

    pub fn finish(&self, completion: &Completion) -> Option<Posted<B>> {
        self.queue.lock().finish(completion)
    }

    /// Whether this holds for any buffer that is posted.
    pub fn any_posted(&self, holds: impl Fn(&B) -> bool) -> bool {
        self.queue.lock().receives().any(holds)
    }
}

/// One `FI_EP_MSG` endpoint. Its id comes back in its events and completions.
pub struct Endpoint<B> {
    queue: Queue<B>,
    shut_down: bool,
    /// On tcp, unless it could not be found.
    socket: Option<Socket>,
    /// While a dialled socket waits for its answer: how much private data that probably has.
    expected_answer: Option<usize>,
    completions: Arc<CompletionQueue>,
    _events: Arc<EventQueue>,
    _shared: Option<Arc<SharedReceiveContext<B>>>,
}

/// What an endpoint reports to and receives from.
pub struct Bindings<B> {
    pub completions: Arc<CompletionQueue>,
    pub events: Arc<EventQueue>,
    pub shared: Option<Arc<SharedReceiveContext<B>>>,
}

impl<B: Buffer> Endpoint<B> {
    fn open(info: &Info, id: Id, bindings: Bindings<B>) -> Result<Self> {
        let Bindings { completions, events, shared } = bindings;
        let domain = completions.domain.fid.ptr();
        // SAFETY: the domain is open and outlives the endpoint. The context is a number that is never dereferenced.
        let fid = unsafe {
            Fid::open("fi_endpoint", |out| call!((*domain).ops, endpoint(domain, info.ptr(), out, id.0 as *mut c_void)))
        }?;
        fid.bind(&events.fid, 0)?;
        fid.bind(&completions.fid, sys::FI_SEND | sys::FI_RECV)?;
        if let Some(shared) = &shared {
            fid.bind(&shared.queue.lock().fid, 0)?;
        }
        // SAFETY: the endpoint is open, and this command takes no argument.
        must("fi_enable", unsafe { call!((*fid.fid()).ops, control(fid.fid(), sys::FI_ENABLE as i32, null_mut())) })?;
        let queue = Queue { fid, posted: Slab::new(), id };
        Ok(Self {
            queue,
            shut_down: false,
            socket: None,
            expected_answer: None,
            completions,
            _events: events,
            _shared: shared,
        })
    }

    /// Dials the info's destination, once `prepare` has posted receives.
    pub fn connect(
        info: &Info,
        id: Id,
        bindings: Bindings<B>,
        data: &[u8],
        prepare: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        let likely_socket = Socket::next(&bindings.events).ok();
        let mut endpoint = Self::open(info, id, bindings)?;
        prepare(&mut endpoint)?;
        let raw = endpoint.queue.fid.ptr();
        // SAFETY: the endpoint is open, and the provider copies the address and the data.
        must("fi_connect", unsafe {
            call!((*raw).cm, connect(raw, (*info.ptr()).dest_addr, data.as_ptr().cast(), data.len()))
        })?;
        if let (true, Some(local)) = (endpoint.completions.domain.limits.is_tcp, endpoint.local_address()) {
            let is_ours =
                |socket: Socket| socket.local().is_some_and(|name| is_same_address(name, local)) && socket.is_stream();
            (endpoint.socket, endpoint.expected_answer) = (Socket::claim(likely_socket, is_ours), Some(data.len()));
            endpoint.check_answer();
        }
        Ok(endpoint)
    }

    /// Accepts a caller, once `prepare` has posted receives.
    pub fn accept(
        request: Request,
        id: Id,
        bindings: Bindings<B>,
        data: &[u8],
        prepare: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        let mut endpoint = Self::open(&request.info, id, bindings)?;
        prepare(&mut endpoint)?;
        let raw = endpoint.queue.fid.ptr();
        // SAFETY: the endpoint is open, and the provider copies the data. tcp does not check its length, so we do.
        let accepted =
            unsafe { call!((*raw).cm, accept(raw, data.as_ptr().cast(), data.len().min(Request::MAX_DATA))) };
        must("fi_accept", accepted)?;
        if let (true, Some(local), Some(remote)) =
            (endpoint.completions.domain.limits.is_tcp, endpoint.local_address(), request.info.destination())
        {
            endpoint.socket = Socket::between(request.socket, local, remote);
        }
        request.mark_answered();
        Ok(endpoint)
    }

    /// Call this now and then while it connects. An answer that is shorter than expected is not read until then.
    pub fn check_answer(&self) {
        if let (Some(socket), Some(expected_data)) = (self.socket, self.expected_answer) {
            socket.await_whole_handshake(expected_data);
        }
    }

    /// Call this as soon as it has connected.
    pub fn end_handshake(&mut self) {
        if let (Some(socket), Some(_)) = (self.socket, self.expected_answer.take()) {
            socket.end_handshake();
        }
    }

    pub fn posted_receives(&self) -> impl Iterator<Item = &B> {
        self.queue.receives()
    }

    pub fn activity(&self) -> Option<SocketActivity> {
        self.socket?.activity()
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        let fid = &self.queue.fid;
        // SAFETY: the endpoint is open, and `read_address` gives room of the length that it states.
        read_address(|room, length| unsafe { call!((*fid.ptr()).cm, getname(fid.fid(), room, length)) })
    }

    pub fn post(
        &mut self,
        operation: Operation,
        parts: ArrayVec<Registered<B>, MAX_PARTS>,
        token: u64,
    ) -> Result<(), Errno> {
        // A socket that was not found had been reset, and the provider is about to say so.
        if matches!(operation, Operation::Read(_)) && self.completions.domain.frees_reads_twice && self.socket.is_none()
        {
            return Err(Errno::AGAIN);
        }
        self.queue.post(Posted { operation, parts, token })
    }

    /// Sends a copy of a few bytes. Returns whether a completion will follow, with the token.
    pub fn inject(&mut self, bytes: &[u8], token: u64) -> Result<bool, Errno> {
        let domain = &self.completions.domain;
        if bytes.len() > domain.limits.inject {
            return Err(Errno(libc::EMSGSIZE));
        }
        let raw = self.queue.fid.ptr();
        if domain.limits.is_tcp {
            // SAFETY: the endpoint is open, and the provider copies the bytes, which are within its limit.
            return check(unsafe { call!((*raw).msg, inject(raw, bytes.as_ptr().cast(), bytes.len(), 0)) })
                .map(|_| false);
        }
        // `fi_inject` takes a place in the send queue too, but hides the completion that frees it. A sender that found
        // the queue full of those would never be woken.
        let vector = sys::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let context = self.queue.next_context()?;
        let message = sys::fi_msg { msg_iov: &vector, desc: null_mut(), iov_count: 1, addr: 0, context, data: 0 };
        // SAFETY: as above. With FI_INJECT no descriptor is needed.
        check(unsafe { call!((*raw).msg, sendmsg(raw, &message, (sys::FI_INJECT | sys::FI_COMPLETION).into())) })?;
        self.queue.posted.insert(Posted {
            operation: Operation::Send { remote_data: None },
            parts: ArrayVec::new(),
            token,
        });
        Ok(true)
    }

    /// Gives back what a completed operation held.
    pub fn finish(&mut self, completion: &Completion) -> Option<Posted<B>> {
        self.queue.finish(completion)
    }
}

impl<B> Endpoint<B> {
    /// Tells the peer, and makes the provider flush what is posted.
    pub fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.shut_down, true) {
            self.fail_reads();
            let raw = self.queue.fid.ptr();
            // SAFETY: the endpoint is open. This fails harmlessly on one that never connected.
            unsafe { call!((*raw).cm, shutdown(raw, 0)) };
        }
    }

    /// Shutting down in the middle of a read makes tcp on 1.17 free that operation twice, which corrupts the queue's
    /// other endpoints. A read that meets the end of its socket is freed once.
    fn fail_reads(&self) {
        let is_reading = self.queue.posted.iter().any(|(_, posted)| matches!(posted.operation, Operation::Read(_)));
        if let Some(socket) = self.socket.filter(|_| is_reading && self.completions.domain.frees_reads_twice) {
            socket.cut_short();
            // Every endpoint holds its queue.
            let sockets = Arc::strong_count(&self.completions);
            (0..VISITS_TO_FAIL * sockets.div_ceil(SOCKETS_PER_PROGRESS)).for_each(|_| self.completions.progress());
        }
    }
}

impl<B> Drop for Endpoint<B> {
    fn drop(&mut self) {
        // Closing alone would not end a socket that a child process has inherited.
        self.shut_down();
    }
}
