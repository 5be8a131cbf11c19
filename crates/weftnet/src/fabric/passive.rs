//! Listening endpoints, and the requests that reach them.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use libfabric_sys as sys;
use parking_lot::Mutex;

use super::callers::Callers;
use super::info::read_address;
use super::library::delay_exit;
use super::sockets::Socket;
use super::{ConnectionEvent, Errno, EventQueue, Fabric, Fid, Info, must};
use crate::{Error, Result};

/// Closing a tcp listener during a handshake leaves libfabric with a dangling pointer, which the next read of its queue
/// follows. So each listener has a queue of its own, and the two close together.
pub struct PassiveEndpoint {
    fid: Fid<sys::fid_pep>,
    events: EventQueue,
    /// tcp only. Locked around every read of the queue.
    callers: Mutex<Option<Callers>>,
    pub address: SocketAddr,
}

impl PassiveEndpoint {
    /// `request_size` is how much private data its callers usually send.
    pub fn listen(info: &Info, request_size: usize) -> Result<Arc<Self>> {
        let fabric = Fabric::open(info)?;
        let events = EventQueue::open(&fabric)?;
        let raw = fabric.0.ptr();
        // SAFETY: the fabric is open and, held by the queue, outlives the endpoint. The info is complete.
        let fid = unsafe { Fid::open("bind", |out| call!((*raw).ops, passive_ep(raw, info.ptr(), out, null_mut()))) }?;
        // SAFETY: the queue is a later field, and so closes after the endpoint.
        unsafe { fid.bind(&events.fid, 0) }?;
        // SAFETY: the endpoint is open and bound to a queue.
        must("listen", unsafe { call!((*fid.ptr()).cm, listen(fid.ptr())) })?;
        // SAFETY: the endpoint is open, and `read_address` gives room of the length that it states.
        let address = read_address(|room, length| unsafe { call!((*fid.ptr()).cm, getname(fid.fid(), room, length)) });
        let address = address.ok_or_else(|| Errno(libc::EAFNOSUPPORT).during("fi_getname"))?;
        let callers = info.is_tcp().then(|| Callers::watch(address, request_size)).flatten().into();
        Ok(Arc::new(Self { fid, events, callers, address }))
    }

    pub fn next_request(self: &Arc<Self>) -> Option<Request> {
        let _running = delay_exit();
        let mut callers = self.callers.lock();
        let event = match callers.as_mut() {
            Some(callers) => callers.around_read(|| self.events.read()),
            None => self.events.read(),
        };
        let ConnectionEvent::Request(info, data) = event? else { return None };
        let socket = callers.as_mut().zip(info.destination()).and_then(|(callers, peer)| callers.hand_over(peer));
        Some(Request { info, data, socket, listener: Some(self.clone()) })
    }

    /// tcp accepts callers in this call too.
    pub fn try_wait(&self) -> bool {
        let _running = delay_exit();
        match self.callers.lock().as_mut() {
            Some(callers) => callers.around_read(|| self.events.try_wait()),
            None => self.events.try_wait(),
        }
    }

    /// Why callers are left waiting, if they are. libfabric only logs that.
    pub fn shortage(&self) -> Option<Error> {
        self.callers.lock().as_ref()?.shortage.clone()
    }

    /// Hangs up on callers that have sent no request for this long, and on the oldest beyond `most`. libfabric lets go
    /// of them at the next read. Returns whether it is to be called again soon.
    pub fn tend_callers(&self, timeout: Duration, most: usize) -> bool {
        self.callers.lock().as_mut().is_some_and(|callers| callers.tend(timeout, most))
    }
}

impl AsFd for PassiveEndpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// A caller. Dropping it turns the caller down.
pub struct Request {
    /// It holds the provider's handle of the request.
    info: Info,
    pub data: Vec<u8>,
    /// On tcp, what is probably its socket.
    pub(super) socket: Option<Socket>,
    listener: Option<Arc<PassiveEndpoint>>,
}

impl Request {
    /// The private data that every provider can carry; verbs sets the limit.
    pub const MAX_DATA: usize = 55;

    pub fn info(&self) -> &Info {
        &self.info
    }

    pub fn set_depths(&mut self, send: usize, receive: Option<usize>) {
        self.info.set_depths(send, receive);
    }

    pub fn reject(mut self, data: &[u8]) {
        self.answer_no(data);
    }

    pub(super) fn mark_answered(mut self) {
        self.listener = None;
    }

    fn answer_no(&mut self, data: &[u8]) {
        let Some(listener) = self.listener.take() else { return };
        let (raw, length) = (listener.fid.ptr(), data.len().min(Self::MAX_DATA));
        // SAFETY: the listener is open, and the handle has been neither accepted nor rejected. Since 1.17 both
        // providers allow this after an endpoint that was opened for it has closed.
        unsafe { call!((*raw).cm, reject(raw, (*self.info.ptr()).handle, data.as_ptr().cast(), length)) };
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.answer_no(&[]);
    }
}
