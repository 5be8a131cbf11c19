//! Regions and lent send buffers, and messages that go from or into them.

use std::sync::Arc;
use std::task::Waker;

use napi::bindgen_prelude::ClassInstance;
use napi::{Env, Result};
use napi_derive::napi;
use parking_lot::Mutex;
use weftnet::internals::{JsMemory, Part, SharedConnection, SpanMut, Target};
use weftnet::{Error, ErrorKind};

use crate::boundary::{ExternalBuffer, View};
use crate::manager::Manager;
use crate::values::OrThrow;

fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, why)
}

/// Memory that Rust owns, or a `SharedArrayBuffer`'s: the two kinds that nothing in JavaScript can unmap.
#[napi]
pub struct RegionMemory {
    memory: Option<JsMemory>,
    is_shared: bool,
}

#[napi]
impl RegionMemory {
    #[napi(factory, catch_unwind)]
    pub fn allocate(env: Env, len: f64) -> Result<Self> {
        Ok(Self { memory: Some(JsMemory::zeroed(len as usize).or_throw(&env)?), is_shared: false })
    }

    #[napi(factory, catch_unwind)]
    pub fn register(#[napi(ts_arg_type = "Uint8Array")] whole: View) -> Self {
        // SAFETY: `Manager::target` makes targets only from a live shared view within these bounds, and keeps a reference to that view. A
        // SharedArrayBuffer can neither move nor shrink.
        Self { memory: Some(unsafe { JsMemory::foreign(whole.start(), whole.size()) }), is_shared: true }
    }

    #[napi(catch_unwind, ts_return_type = "ArrayBuffer")]
    pub fn array_buffer(&self, env: Env) -> Result<ExternalBuffer> {
        let memory = self
            .memory
            .as_ref()
            .filter(|_| !self.is_shared)
            .ok_or_else(|| invalid("the region has no memory of its own"))
            .or_throw(&env)?;
        // SAFETY: it is our own mapping, and Rust never borrows shared memory.
        unsafe { ExternalBuffer::of(&env, memory.memory().clone(), usize::MAX) }
    }

    #[napi(catch_unwind)]
    pub fn free(&mut self) {
        if let Some(memory) = self.memory.take() {
            memory.memory().unregister();
        }
    }
}

/// A buffer that is out of its pool.
struct CheckedOut {
    span: Mutex<Option<Target>>,
    waker: Waker,
}

impl Drop for CheckedOut {
    /// The garbage collector has found a buffer that was never given back, and a call may be waiting for one.
    fn drop(&mut self) {
        if let Some(span) = self.span.get_mut().take() {
            drop(span);
            self.waker.wake_by_ref();
        }
    }
}

/// A buffer of a send pool. If JavaScript moves its memory elsewhere, it stays out of the pool until that is collected.
#[napi]
pub struct PoolBuffer {
    checked_out: Arc<CheckedOut>,
    is_detached: bool,
}

#[napi]
impl PoolBuffer {
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer")]
    pub fn array_buffer(&self, env: Env) -> Result<ExternalBuffer> {
        let place =
            self.checked_out.span.lock().as_ref().map(|span| (span.memory().clone(), span.offset(), span.len()));
        let (memory, offset, len) = place.ok_or_else(|| invalid("the buffer has been given back")).or_throw(&env)?;
        // SAFETY: the span is within the mapping, which the `Arc` keeps. That is a send pool's, which Rust only copies to and from.
        unsafe {
            memory.share_with_javascript();
            ExternalBuffer::new(&env, memory.start().wrapping_add(offset), len, (memory, self.checked_out.clone()))
        }
    }

    /// Takes the memory away from JavaScript. Returns false if it has been moved out of reach.
    #[napi(catch_unwind)]
    pub fn detach(&mut self, env: Env, #[napi(ts_arg_type = "ArrayBuffer")] array_buffer: ExternalBuffer) -> bool {
        let start = self.checked_out.span.lock().as_ref().map(|span| span.memory().start().wrapping_add(span.offset()));
        self.is_detached = start.map(|start| array_buffer.detach(&env, start)).unwrap_or(false);
        if !self.is_detached {
            self.checked_out = Arc::new(CheckedOut { span: None.into(), waker: self.checked_out.waker.clone() });
        }
        self.is_detached
    }

    #[napi(catch_unwind)]
    pub fn release(&self) {
        self.checked_out.span.lock().take_if(|_| self.is_detached);
    }
}

impl Manager {
    pub(crate) fn target(&self, env: &Env, region: &RegionMemory, view: &View) -> weftnet::Result<Target> {
        let span = || {
            let shared = region.memory.as_ref().filter(|_| region.is_shared == view.is_shared(env))?;
            let offset =
                if view.size() == 0 { 0 } else { view.start().addr().checked_sub(shared.memory().start().addr())? };
            let reference = if region.is_shared {
                Some(Box::new(self.dead_references.new_reference(env, view).ok()?) as _)
            } else {
                None
            };
            shared.target(offset, view.size(), reference)
        };
        span().ok_or_else(|| invalid("the view is not of a Region that is still in use"))
    }

    /// The views that have a region go uncopied.
    ///
    /// # Safety
    ///
    /// As for [`View::bytes`].
    pub(crate) unsafe fn parts<'a>(
        &self,
        env: &Env,
        regions: &[Option<ClassInstance<RegionMemory>>],
        views: &'a [View],
    ) -> weftnet::Result<Vec<Part<'a>>> {
        let parts = views.iter().zip(regions).map(|(view, region)| match region {
            Some(region) => self.target(env, region, view).map(|target| Part::Uncopied(target.freeze())),
            // SAFETY: the caller's promise.
            None => Ok(Part::Copied(unsafe { view.bytes() })),
        });
        parts.collect()
    }
}

/// The calls that send from, and receive into, regions and lent buffers.
#[napi]
pub struct Buffers(pub(crate) Arc<Manager>);

#[napi]
impl Buffers {
    /// Returns the send's number, for `Slot.ZeroCopyCompleted`, or nothing if there is no room. Parts without a region are copied.
    #[napi(catch_unwind)]
    pub fn send_zero_copy(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Array<RegionMemory | undefined>")] regions: Vec<Option<ClassInstance<RegionMemory>>>,
        #[napi(ts_arg_type = "Array<Uint8Array>")] views: Vec<View>,
        tag: f64,
    ) -> Result<Option<f64>> {
        // SAFETY: the engine copies the bytes, and runs no JavaScript.
        let parts = unsafe { self.0.parts(&env, &regions, &views) };
        let send = |parts| self.0.with(connection, |shared| shared.send_zero_copy(parts, tag as u64))?;
        Ok(parts.and_then(send).or_throw(&env)?.map(|number| number as f64))
    }

    #[napi(catch_unwind)]
    pub fn acquire(&self, env: Env, connection: f64) -> Result<Option<PoolBuffer>> {
        let acquire = |shared: &Arc<SharedConnection>| {
            let span = shared.acquire_buffer()?;
            Ok(span.map(SpanMut::into_target).map(|span| CheckedOut { span: Some(span).into(), waker: shared.waker() }))
        };
        let checked_out = self.0.with(connection, acquire).flatten().or_throw(&env)?;
        Ok(checked_out.map(|checked_out| PoolBuffer { checked_out: Arc::new(checked_out), is_detached: false }))
    }

    /// Returns as `sendZeroCopy` does. The buffer must be detached.
    #[napi(catch_unwind)]
    pub fn send_buffer(
        &self,
        env: Env,
        connection: f64,
        buffer: &PoolBuffer,
        len: u32,
        tag: f64,
    ) -> Result<Option<f64>> {
        let span = buffer
            .checked_out
            .span
            .lock()
            .clone()
            .filter(|_| buffer.is_detached)
            .map(|mut span| span.split_to(len as usize).freeze());
        let send = |span| {
            let number =
                self.0.with(connection, |shared| shared.send_zero_copy(vec![Part::Uncopied(span)], tag as u64))??;
            if number.is_some() {
                // An injected message has no completion, so nothing else would show that the buffer is back.
                buffer.release();
                self.0.update(connection, |_| ())?;
            }
            Ok(number)
        };
        Ok(span
            .ok_or_else(|| invalid("the buffer has been given back"))
            .and_then(send)
            .or_throw(&env)?
            .map(|number| number as f64))
    }

    #[napi(catch_unwind)]
    pub fn available_buffers(&self, connection: f64, fewest: bool) -> u32 {
        self.0
            .update(connection, |connection| {
                if fewest { connection.take_fewest_available_buffers() } else { connection.available_buffers() }
            })
            .unwrap_or(0) as u32
    }

    #[napi(catch_unwind)]
    pub fn name_target(
        &self,
        env: Env,
        connection: f64,
        index: f64,
        region: &RegionMemory,
        #[napi(ts_arg_type = "Uint8Array")] view: View,
    ) -> bool {
        let name = |span| self.0.update(connection, |connection| connection.name_target(index as u64, span));
        self.0.target(&env, region, &view).and_then(name).unwrap_or(false)
    }

    #[napi(catch_unwind)]
    pub fn withdraw_target(&self, connection: f64, index: f64) -> bool {
        self.0.update(connection, |connection| connection.withdraw_target(index as u64)).unwrap_or(true)
    }
}
