//! Connected endpoints.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys as sys;

use super::info::read_address;
use super::operations::{OperationQueue, Posted};
use super::sockets::{Socket, SocketActivity, is_same_address};
use super::{
    Buffer, Completion, CompletionQueue, Errno, EventQueue, Fid, Info, Operation, Request, SharedReceiveContext,
    WritableBuffer, check, must,
};
use crate::Result;
use crate::table::Id;

/// One `FI_EP_MSG` endpoint. Its id comes back in its events and completions.
pub struct Endpoint<R, W> {
    queue: ManuallyDrop<OperationQueue<R, W>>,
    shut_down: bool,
    /// On tcp, unless it could not be found.
    socket: Option<Socket>,
    /// While a dialled socket waits for its answer: how much private data that probably has.
    expected_answer: Option<usize>,
    completions: Arc<CompletionQueue>,
    events: Arc<EventQueue>,
    _shared: Option<Arc<SharedReceiveContext<W>>>,
}

/// What an endpoint reports to and receives from.
pub struct Bindings<W> {
    pub completions: Arc<CompletionQueue>,
    pub events: Arc<EventQueue>,
    pub shared: Option<Arc<SharedReceiveContext<W>>>,
}

impl<R: Buffer, W: WritableBuffer> Endpoint<R, W> {
    fn open(info: &Info, id: Id, bindings: Bindings<W>) -> Result<Self> {
        let Bindings { completions, events, shared } = bindings;
        let domain = completions.domain.fid.ptr();
        // SAFETY: the domain is open and outlives the endpoint. The context is a number that is never dereferenced.
        let fid = unsafe {
            Fid::open("fi_endpoint", |out| call!((*domain).ops, endpoint(domain, info.ptr(), out, id.0 as *mut c_void)))
        }?;
        // SAFETY: the endpoint holds all three until it has closed.
        unsafe {
            fid.bind(&events.fid, 0)?;
            fid.bind(&completions.fid, sys::FI_SEND | sys::FI_RECV)?;
            if let Some(shared) = &shared {
                fid.bind(&shared.queue.lock().fid, 0)?;
            }
        }
        // SAFETY: the endpoint is open, and this command takes no argument.
        must("fi_enable", unsafe { call!((*fid.fid()).ops, control(fid.fid(), sys::FI_ENABLE as i32, null_mut())) })?;
        let queue = ManuallyDrop::new(OperationQueue::new(fid, id, completions.domain.id));
        Ok(Self { queue, shut_down: false, socket: None, expected_answer: None, completions, events, _shared: shared })
    }

    /// Dials the info's destination, once `prepare` has posted receives.
    pub fn connect(
        info: &Info,
        id: Id,
        bindings: Bindings<W>,
        data: &[u8],
        prepare: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: the info is complete. One with a handle is a caller's, which only `accept` may use.
        if !unsafe { (*info.ptr()).handle }.is_null() {
            return Err(Errno(libc::EINVAL).during("fi_connect"));
        }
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
        bindings: Bindings<W>,
        data: &[u8],
        prepare: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        let mut endpoint = Self::open(request.info(), id, bindings)?;
        prepare(&mut endpoint)?;
        let raw = endpoint.queue.fid.ptr();
        // SAFETY: the endpoint is open, and the provider copies the data. tcp does not check its length, so we do.
        let accepted =
            unsafe { call!((*raw).cm, accept(raw, data.as_ptr().cast(), data.len().min(Request::MAX_DATA))) };
        must("fi_accept", accepted)?;
        if let (true, Some(local), Some(remote)) =
            (endpoint.completions.domain.limits.is_tcp, endpoint.local_address(), request.info().destination())
        {
            endpoint.socket = Socket::between(request.socket, local, remote);
        }
        request.mark_answered();
        Ok(endpoint)
    }

    /// Call this now and then while it connects. An answer that is shorter than expected is not read until then.
    pub fn check_answer(&self) {
        if let (Some(socket), Some(data_size)) = (self.socket, self.expected_answer) {
            socket.await_whole_handshake(data_size);
        }
    }

    /// Call this as soon as it has connected.
    pub fn end_handshake(&mut self) {
        if let (Some(socket), Some(_)) = (self.socket, self.expected_answer.take()) {
            socket.end_handshake();
        }
    }

    pub fn posted_receives(&self) -> impl Iterator<Item = &W> {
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

    #[inline(always)]
    pub fn post(&mut self, operation: Operation<R, W>, context: u64) -> Result<(), Errno> {
        self.queue.post(Posted { operation, context })
    }

    /// Sends a copy of a few bytes. Returns whether a completion will follow, with the context.
    pub fn inject(&mut self, bytes: &[u8], remote_data: Option<u64>, context: u64) -> Result<bool, Errno> {
        let limits = &self.completions.domain.limits;
        if bytes.len() > limits.inject {
            return Err(Errno(libc::EMSGSIZE));
        }
        if !limits.is_tcp {
            // `fi_inject` takes a place in the send queue too, but hides the completion that frees it. A sender that
            // found the queue full of those would never be woken.
            self.queue.inject_with_completion(bytes, remote_data, context)?;
            return Ok(true);
        }
        let raw = self.queue.fid.ptr();
        // SAFETY: the endpoint is open, and the provider copies the bytes, which are within its limit.
        check(unsafe {
            match remote_data {
                None => call!((*raw).msg, inject(raw, bytes.as_ptr().cast(), bytes.len(), 0)),
                Some(data) => call!((*raw).msg, injectdata(raw, bytes.as_ptr().cast(), bytes.len(), data, 0)),
            }
        })?;
        Ok(false)
    }

    /// Gives back what a completed operation held.
    pub fn finish(&mut self, completion: Completion) -> Option<Posted<R, W>> {
        self.queue.finish(completion)
    }
}

impl<R, W> Endpoint<R, W> {
    /// Tells the peer, and makes the provider flush what is posted.
    pub fn shut_down(&mut self) {
        if !self.shut_down {
            self.shut_down = true;
            let raw = self.queue.fid.ptr();
            // SAFETY: the endpoint is open. This fails harmlessly on one that never connected.
            unsafe { call!((*raw).cm, shutdown(raw, 0)) };
        }
    }
}

impl<R, W> Drop for Endpoint<R, W> {
    fn drop(&mut self) {
        // Closing alone would not end a socket that a child process has inherited.
        self.shut_down();
        let _no_event_is_read = self.events.reading.lock();
        // SAFETY: the queue is not used again.
        unsafe { ManuallyDrop::drop(&mut self.queue) };
    }
}
