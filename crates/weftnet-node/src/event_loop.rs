//! Has Node's event loop sleep on a descriptor, with libuv's `uv_poll`.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::rc::{Rc, Weak};

use napi::bindgen_prelude::Function;
use napi::{Env, Error, JsValue, Result, check_status, sys};

const UV_POLL: c_int = 8;
const UV_READABLE: c_int = 1;

/// The functions are looked up at run time, so that the addon also loads where there are none.
struct Libuv {
    handle_size: unsafe extern "C" fn(c_int) -> usize,
    poll_init: unsafe extern "C" fn(*mut sys::uv_loop_s, *mut Handle, c_int) -> c_int,
    poll_start: unsafe extern "C" fn(*mut Handle, c_int, unsafe extern "C" fn(*mut Handle, c_int, c_int)) -> c_int,
    unref: unsafe extern "C" fn(*mut Handle),
    close: unsafe extern "C" fn(*mut Handle, unsafe extern "C" fn(*mut Handle)),
}

/// # Safety
///
/// `F` is a pointer to a function with the type that libuv gives this one.
unsafe fn look_up<F>(name: &CStr) -> Result<F> {
    // SAFETY: the name ends in a zero.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        return Err(Error::from_reason(format!("weftnet needs libuv's {name:?}, which this runtime lacks")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

impl Libuv {
    fn find() -> Result<Self> {
        // SAFETY: the fields have the types of `uv.h`.
        unsafe {
            Ok(Self {
                handle_size: look_up(c"uv_handle_size")?,
                poll_init: look_up(c"uv_poll_init")?,
                poll_start: look_up(c"uv_poll_start")?,
                unref: look_up(c"uv_unref")?,
                close: look_up(c"uv_close")?,
            })
        }
    }
}

/// Room for a `uv_poll_t`, which has 160 bytes in libuv 1.
#[repr(C)]
struct Handle([u64; 32]);

/// libuv holds one count of it, from `uv_poll_init` until the handle has closed. The handle comes first, so a pointer to
/// one is a pointer to the other.
#[repr(C)]
struct PollHandle {
    handle: UnsafeCell<Handle>,
    libuv: Libuv,
    env: sys::napi_env,
    /// Weak references to the functions to call.
    callbacks: [sys::napi_ref; 2],
    /// An environment that ends waits until this has been removed.
    cleanup_hook: Cell<sys::napi_async_cleanup_hook_handle>,
    is_closing: Cell<bool>,
    /// libuv needs it open until `uv_close` has been called.
    descriptor: Cell<Option<OwnedFd>>,
}

/// It does not keep the process alive. Dropping it ends the watch, and so does the end of its environment.
pub struct EventLoopWatch(Weak<PollHandle>);

impl EventLoopWatch {
    /// Whenever the descriptor is readable, the functions are called in turn, each followed by its microtasks.
    pub fn start(env: &Env, descriptor: BorrowedFd<'_>, functions: [Function<(), ()>; 2]) -> Result<Self> {
        let (libuv, event_loop) = (Libuv::find()?, env.get_uv_event_loop()?);
        // SAFETY: it takes a number.
        if unsafe { (libuv.handle_size)(UV_POLL) } > size_of::<Handle>() {
            return Err(Error::from_reason("weftnet does not know this version of libuv"));
        }
        let mut callbacks = [ptr::null_mut(); 2];
        for (function, reference) in functions.iter().zip(&mut callbacks) {
            // SAFETY: the environment and the function are live.
            check_status!(unsafe { sys::napi_create_reference(env.raw(), function.raw(), 0, reference) })?;
        }
        let descriptor = descriptor.try_clone_to_owned()?;
        let number = descriptor.as_raw_fd();
        let poll_handle = Rc::new(PollHandle {
            handle: Handle([0; 32]).into(),
            libuv,
            env: env.raw(),
            callbacks,
            cleanup_hook: ptr::null_mut::<sys::napi_async_cleanup_hook_handle__>().into(),
            is_closing: false.into(),
            descriptor: Some(descriptor).into(),
        });
        let handle = Rc::as_ptr(&poll_handle).cast_mut().cast::<Handle>();
        // SAFETY: this is the loop's thread, and the handle has room. One that is refused is not kept.
        check_uv(unsafe { (poll_handle.libuv.poll_init)(event_loop, handle, number) })?;
        std::mem::forget(poll_handle.clone());
        let watch = Self(Rc::downgrade(&poll_handle));
        // SAFETY: the handle stays in place until `handle_closed`, which removes the hook first.
        unsafe {
            let hook = poll_handle.cleanup_hook.as_ptr();
            check_status!(sys::napi_add_async_cleanup_hook(env.raw(), Some(handle_cleanup), handle.cast(), hook))?;
            check_uv((poll_handle.libuv.poll_start)(handle, UV_READABLE, handle_readable))?;
            (poll_handle.libuv.unref)(handle);
        }
        Ok(watch)
    }
}

impl Drop for EventLoopWatch {
    fn drop(&mut self) {
        if let Some(poll_handle) = self.0.upgrade() {
            // SAFETY: it has just been found alive.
            unsafe { close(Rc::as_ptr(&poll_handle)) };
        }
    }
}

fn check_uv(result: c_int) -> Result<()> {
    if result < 0 { Err(std::io::Error::from_raw_os_error(-result).into()) } else { Ok(()) }
}

/// # Safety
///
/// The pointer is that of the `Rc` which libuv holds, and this is the loop's thread.
unsafe fn close(pointer: *const PollHandle) {
    // SAFETY: the caller's promise.
    let poll_handle = unsafe { &*pointer };
    let was_closing = poll_handle.is_closing.replace(true);
    if was_closing {
        return;
    }
    // SAFETY: this runs once, and before the environment has gone, as its hook comes here too.
    unsafe {
        for reference in poll_handle.callbacks {
            sys::napi_delete_reference(poll_handle.env, reference);
        }
        (poll_handle.libuv.close)(pointer.cast_mut().cast(), handle_closed);
    }
    poll_handle.descriptor.take();
}

unsafe extern "C" fn handle_cleanup(_: sys::napi_async_cleanup_hook_handle, poll_handle: *mut c_void) {
    // SAFETY: the hook is removed before the handle is freed.
    unsafe { close(poll_handle.cast()) };
}

unsafe extern "C" fn handle_closed(handle: *mut Handle) {
    // SAFETY: this is libuv's count, and its last use of the handle. Node ignores a hook that is null.
    unsafe {
        let poll_handle = Rc::from_raw(handle.cast::<PollHandle>());
        sys::napi_remove_async_cleanup_hook(poll_handle.cleanup_hook.get());
    }
}

unsafe extern "C" fn handle_readable(handle: *mut Handle, _status: c_int, _events: c_int) {
    // SAFETY: libuv holds its count until a later phase of the loop, even if a callback closes the handle.
    let poll_handle = unsafe { &*handle.cast::<PollHandle>() };
    for reference in poll_handle.callbacks {
        if !poll_handle.is_closing.get() {
            // SAFETY: until it closes, the environment and the references are live.
            unsafe { call(poll_handle.env, reference) };
        }
    }
}

/// Calls a function from the event loop, unless it has been collected. What it throws is an uncaught exception.
///
/// # Safety
///
/// Both are live, and no JavaScript is on the stack.
unsafe fn call(env: sys::napi_env, reference: sys::napi_ref) {
    let (mut scope, mut function, mut result) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    let mut has_thrown = false;
    // SAFETY: the caller's promise. Each value is used within the scope, and Node checks for null ones.
    unsafe {
        sys::napi_open_handle_scope(env, &mut scope);
        sys::napi_get_reference_value(env, reference, &mut function);
        sys::napi_make_callback(env, ptr::null_mut(), function, function, 0, ptr::null(), &mut result);
        sys::napi_is_exception_pending(env, &mut has_thrown);
        if has_thrown {
            sys::napi_get_and_clear_last_exception(env, &mut result);
            sys::napi_fatal_exception(env, result);
        }
        sys::napi_close_handle_scope(env, scope);
    }
}
