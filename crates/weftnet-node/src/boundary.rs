//! Raw Node-API: borrowed views, external buffers, references and the cleanup hook.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Weak};

use napi::bindgen_prelude::{FromNapiValue, ToNapiValue};
use napi::{Env, Error, Result, Status, check_status, sys};
use parking_lot::Mutex;
use weftnet::Token;
use weftnet::internals::{BackgroundThread, Memory, VolatileSlice, VolatileSliceMut};

/// A `Uint8Array` argument. A reference does not pin its memory, so it is good only until JavaScript next runs.
pub struct View {
    value: sys::napi_value,
    start: *mut u8,
    len: usize,
    buffer: sys::napi_value,
}

impl FromNapiValue for View {
    unsafe fn from_napi_value(env: sys::napi_env, value: sys::napi_value) -> Result<Self> {
        let (mut kind, mut len, mut start, mut buffer) = (0, 0, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the caller gives a live environment and value.
        check_status!(unsafe {
            sys::napi_get_typedarray_info(env, value, &mut kind, &mut len, &mut start, &mut buffer, ptr::null_mut())
        })?;
        if kind != sys::TypedarrayType::uint8_array {
            return Err(Error::new(Status::InvalidArg, "expected a Uint8Array"));
        }
        let start = if len == 0 { ptr::dangling_mut() } else { start.cast() };
        Ok(Self { value, start, len, buffer })
    }
}

impl View {
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn is_shared(&self, env: &Env) -> bool {
        let mut is_plain = true;
        // SAFETY: the value is live.
        unsafe { sys::napi_is_arraybuffer(env.raw(), self.buffer, &mut is_plain) };
        !is_plain
    }

    /// Its bytes, which a worker may be changing if they are shared.
    ///
    /// # Safety
    ///
    /// No JavaScript runs on this thread between the start of the call and the last use of the result.
    pub unsafe fn bytes(&self) -> VolatileSlice<'_> {
        // SAFETY: only JavaScript on this thread can unmap the memory, and Rust never borrows it.
        unsafe { VolatileSlice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    ///
    /// As for [`Self::bytes`].
    pub unsafe fn bytes_mut(&mut self) -> VolatileSliceMut<'_> {
        // SAFETY: as in `bytes`.
        unsafe { VolatileSliceMut::from_raw_parts(self.start, self.len) }
    }
}

/// A `Uint8Array` argument that should be a token. It is parsed before any JavaScript can run.
pub struct TokenArgument(pub weftnet::Result<Token>);

impl FromNapiValue for TokenArgument {
    unsafe fn from_napi_value(env: sys::napi_env, value: sys::napi_value) -> Result<Self> {
        // SAFETY: the caller gives a live environment and value, and the bytes are copied at once.
        let (bytes, len) =
            unsafe { View::from_napi_value(env, value).map(|view| (view.bytes().read_at::<32>(0), view.len)) }?;
        Ok(Self(Token::from_bytes(bytes.as_ref().filter(|bytes| bytes.len() == len).map_or(&[], |bytes| bytes))))
    }
}

/// An `ArrayBuffer` on its way to JavaScript, or back.
pub struct ExternalBuffer(sys::napi_value);

impl ExternalBuffer {
    /// # Safety
    ///
    /// The bytes stay valid until `owner` is dropped, which happens once JavaScript can no longer reach them.
    pub unsafe fn new<T: 'static>(env: &Env, start: *mut u8, len: usize, owner: T) -> Result<Self> {
        unsafe extern "C" fn finalize<T>(_: sys::napi_env, _: *mut c_void, owner: *mut c_void) {
            // SAFETY: this is the box made below, and Node calls this once.
            drop(unsafe { Box::from_raw(owner.cast::<T>()) });
        }
        let (owner, mut value) = (Box::into_raw(Box::new(owner)).cast(), ptr::null_mut());
        // SAFETY: the caller vouches for the bytes. On failure the owner leaks, as Node may yet call the finalizer.
        let status = unsafe {
            sys::napi_create_external_arraybuffer(env.raw(), start.cast(), len, Some(finalize::<T>), owner, &mut value)
        };
        if status == sys::Status::napi_no_external_buffers_allowed {
            return Err(Error::from_reason(
                "weftnet needs external buffers, which this runtime forbids, as Electron does",
            ));
        }
        check_status!(status)?;
        Ok(Self(value))
    }

    /// The start of memory that Rust has mapped.
    ///
    /// # Safety
    ///
    /// The memory is not foreign, and Rust holds no reference to its bytes.
    pub unsafe fn of(env: &Env, memory: Arc<Memory>, most: usize) -> Result<Self> {
        // SAFETY: the caller's promise, and the `Arc` keeps the mapping.
        unsafe {
            memory.share_with_javascript();
            Self::new(env, memory.start(), memory.size().min(most), memory)
        }
    }

    /// Returns whether it has detached the memory at `start`. Something else may have done so first, and taken it along.
    pub fn detach(&self, env: &Env, start: *mut u8) -> bool {
        let (mut data, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the value is live, and the call checks its type.
        unsafe { sys::napi_get_arraybuffer_info(env.raw(), self.0, &mut data, &mut len) };
        if len == 0 || data.cast() != start {
            return false;
        }
        // SAFETY: as above.
        unsafe { sys::napi_detach_arraybuffer(env.raw(), self.0) == sys::Status::napi_ok }
    }
}

impl ToNapiValue for ExternalBuffer {
    unsafe fn to_napi_value(_: sys::napi_env, buffer: Self) -> Result<sys::napi_value> {
        Ok(buffer.0)
    }
}

impl FromNapiValue for ExternalBuffer {
    unsafe fn from_napi_value(_: sys::napi_env, value: sys::napi_value) -> Result<Self> {
        Ok(Self(value))
    }
}

/// References that other threads have finished with. Only the JavaScript thread may delete them.
#[derive(Clone, Default)]
pub struct DeadReferences(Arc<Mutex<Vec<usize>>>);

/// Keeps a view, and so its `SharedArrayBuffer`, from being collected.
pub struct Reference(usize, DeadReferences);

impl DeadReferences {
    pub fn new_reference(&self, env: &Env, view: &View) -> Result<Reference> {
        let mut reference = ptr::null_mut();
        // SAFETY: the value is live.
        check_status!(unsafe { sys::napi_create_reference(env.raw(), view.value, 1, &mut reference) })?;
        Ok(Reference(reference as usize, self.clone()))
    }

    pub fn delete(&self, env: &Env) {
        for reference in self.0.lock().drain(..) {
            // SAFETY: `new_reference` made it in this environment, and it is listed once.
            unsafe { sys::napi_delete_reference(env.raw(), reference as sys::napi_ref) };
        }
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        self.1.0.lock().push(self.0);
    }
}

/// Stops a background thread when its environment ends. Calling a thread-safe function while a worker ends can crash Node.
pub struct StopWithEnvironment(sys::napi_env, *mut Weak<BackgroundThread>);

unsafe extern "C" fn stop(background: *mut c_void) {
    // SAFETY: the box lives until the hook is removed.
    if let Some(background) = unsafe { &*background.cast::<Weak<BackgroundThread>>() }.upgrade() {
        background.stop();
    }
}

impl StopWithEnvironment {
    /// Hooks run newest first, so make this after the thread-safe function.
    pub fn new(env: &Env, background: &Arc<BackgroundThread>) -> Result<Self> {
        let hook = Self(env.raw(), Box::into_raw(Box::new(Arc::downgrade(background))));
        // SAFETY: the argument is a box of its own, which `drop` frees after removing the hook.
        check_status!(unsafe { sys::napi_add_env_cleanup_hook(hook.0, Some(stop), hook.1.cast()) })?;
        Ok(hook)
    }
}

impl Drop for StopWithEnvironment {
    fn drop(&mut self) {
        // SAFETY: this runs in a finalizer of the same environment. Removing a hook that has run does nothing.
        unsafe {
            sys::napi_remove_env_cleanup_hook(self.0, Some(stop), self.1.cast());
            drop(Box::from_raw(self.1));
        }
    }
}
