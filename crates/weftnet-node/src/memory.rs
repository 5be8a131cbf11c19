//! Regions and lent send buffers, and messages that go from or into them.

use std::sync::Arc;
use std::task::Waker;

use napi::bindgen_prelude::ClassInstance;
use napi::{Env, Result};
use napi_derive::napi;
use parking_lot::Mutex;
use weftnet::internals::{Engine, Part, SharedMemory, SpanMut, Target};
use weftnet::{Error, ErrorKind};

use crate::boundary::{Lent, View};
use crate::core::Core;
use crate::values::{OrThrow, id};

fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, why)
}

/// Memory that Rust owns, or a `SharedArrayBuffer`'s: the two kinds that nothing in JavaScript can unmap.
#[napi]
pub struct RegionMemory {
    memory: Option<SharedMemory>,
    is_shared: bool,
}

#[napi]
impl RegionMemory {
    #[napi(factory, catch_unwind)]
    pub fn allocate(env: Env, len: f64) -> Result<Self> {
        Ok(Self { memory: Some(SharedMemory::zeroed(len as usize).or_throw(&env)?), is_shared: false })
    }

    #[napi(factory, catch_unwind)]
    pub fn register(#[napi(ts_arg_type = "Uint8Array")] whole: View) -> Self {
        // SAFETY: `Core::target` makes targets only from a live shared view within these bounds, and pins that view. A
        // SharedArrayBuffer can neither move nor shrink.
        Self { memory: Some(unsafe { SharedMemory::foreign(whole.start, whole.len) }), is_shared: true }
    }

    #[napi(catch_unwind, ts_return_type = "ArrayBuffer")]
    pub fn lend(&self, env: Env) -> Result<Lent> {
        let memory = self
            .memory
            .as_ref()
            .filter(|_| !self.is_shared)
            .ok_or_else(|| invalid("the region has no memory to lend"))
            .or_throw(&env)?;
        // SAFETY: it is our own mapping, and Rust never borrows shared memory.
        unsafe { Lent::of(&env, memory.memory().clone(), usize::MAX) }
    }

    #[napi(catch_unwind)]
    pub fn free(&mut self) {
        if let Some(memory) = self.memory.take() {
            memory.memory().unregister();
        }
    }
}

/// Holds a buffer out of its pool.
struct Held {
    span: Mutex<Option<Target>>,
    waker: Waker,
}

impl Drop for Held {
    /// The garbage collector has found a buffer that was never given back, and a call may be waiting for one.
    fn drop(&mut self) {
        if self.span.get_mut().take().map(drop).is_some() {
            self.waker.wake_by_ref();
        }
    }
}

/// A buffer of a send pool. If JavaScript moves its memory elsewhere, it stays out of the pool until that is collected.
#[napi]
pub struct PoolBuffer {
    held: Arc<Held>,
    is_sealed: bool,
}

#[napi]
impl PoolBuffer {
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer")]
    pub fn lend(&self, env: Env) -> Result<Lent> {
        let place = self.held.span.lock().as_ref().map(|span| (span.memory().clone(), span.offset(), span.len()));
        let (memory, offset, len) = place.ok_or_else(|| invalid("the buffer has been given back")).or_throw(&env)?;
        // SAFETY: the span is within the mapping, which the `Arc` keeps.
        unsafe { Lent::new(&env, memory.start().wrapping_add(offset), len, (memory, self.held.clone())) }
    }

    /// Takes the memory away from JavaScript. Returns false if it has been moved out of reach.
    #[napi(catch_unwind)]
    pub fn seal(&mut self, env: Env, #[napi(ts_arg_type = "ArrayBuffer")] lent: Lent) -> bool {
        self.is_sealed = lent.detach(&env);
        if !self.is_sealed {
            self.held = Arc::new(Held { span: None.into(), waker: self.held.waker.clone() });
        }
        self.is_sealed
    }

    #[napi(catch_unwind)]
    pub fn release(&self) {
        self.held.span.lock().take_if(|_| self.is_sealed);
    }
}

#[napi]
impl Core {
    pub(crate) fn target(&self, env: &Env, region: &RegionMemory, view: &View) -> weftnet::Result<Target> {
        let span = || {
            let shared = region.memory.as_ref().filter(|_| region.is_shared == view.is_shared(env))?;
            let offset =
                if view.len == 0 { 0 } else { view.start.addr().checked_sub(shared.memory().start().addr())? };
            let pin = if region.is_shared { Some(Box::new(self.unpinned.pin(env, view).ok()?) as _) } else { None };
            shared.target(offset, view.len, pin)
        };
        span().ok_or_else(|| invalid("the view is not of a Region that is still in use"))
    }

    /// Returns the loan's number, or nothing if there is no room. Parts without a region are copied.
    #[napi(catch_unwind)]
    pub fn send_lent(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Array<RegionMemory | undefined>")] regions: Vec<Option<ClassInstance<RegionMemory>>>,
        #[napi(ts_arg_type = "Array<Uint8Array>")] views: Vec<View>,
        tag: f64,
    ) -> Result<Option<f64>> {
        let parts = views.iter().zip(&regions).map(|(view, region)| match region {
            Some(region) => self.target(&env, region, view).map(|target| Part::Uncopied(target.freeze())),
            // SAFETY: the engine copies the bytes, and runs no JavaScript.
            None => Ok(Part::Copied(unsafe { view.bytes() })),
        });
        let send = |parts| self.change(|engine| engine.send_zero_copy(id(connection), parts, tag as u64))?;
        Ok(parts.collect::<weftnet::Result<_>>().and_then(send).or_throw(&env)?.map(|loan| loan as f64))
    }

    #[napi(catch_unwind)]
    pub fn acquire(&self, env: Env, connection: f64) -> Result<Option<PoolBuffer>> {
        let acquire = |engine: &mut Engine| {
            let span = engine.acquire_buffer(id(connection))?;
            Ok(span
                .map(SpanMut::into_target)
                .map(|span| Held { span: Some(span).into(), waker: engine.waker(id(connection)) }))
        };
        let held = self.change(acquire).flatten().or_throw(&env)?;
        Ok(held.map(|held| PoolBuffer { held: Arc::new(held), is_sealed: false }))
    }

    /// Returns as `sendLent` does. The buffer must be sealed.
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
            .held
            .span
            .lock()
            .clone()
            .filter(|_| buffer.is_sealed)
            .map(|mut span| span.split_to(len as usize).freeze());
        let send = |span| {
            let mut engine = self.runtime.driver.attend()?;
            let loan = engine.send_zero_copy(id(connection), vec![Part::Uncopied(span)], tag as u64)?;
            if loan.is_some() {
                // An injected message has no completion, so nothing else would show that the buffer is back.
                buffer.release();
                engine.update(id(connection), |_, _| ())?;
            }
            Ok(loan)
        };
        Ok(span
            .ok_or_else(|| invalid("the buffer has been given back"))
            .and_then(send)
            .or_throw(&env)?
            .map(|loan| loan as f64))
    }

    #[napi(catch_unwind)]
    pub fn available_buffers(&self, connection: f64, fewest: bool) -> u32 {
        self.update(
            connection,
            |it, _| if fewest { it.take_fewest_available_buffers() } else { it.available_buffers() },
        )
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
        let name = |span| self.update(connection, |it, _| it.name_target(index as u64, span));
        self.target(&env, region, &view).and_then(name).unwrap_or(false)
    }

    #[napi(catch_unwind)]
    pub fn withdraw_target(&self, connection: f64, index: f64) -> bool {
        self.update(connection, |it, _| it.withdraw_target(index as u64)).unwrap_or(true)
    }
}
