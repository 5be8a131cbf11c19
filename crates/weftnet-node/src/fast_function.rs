//! JavaScript functions made with raw Node-API. For each call of one of its own, napi-rs allocates a list of arguments
//! and updates several thread-locals, which guard borrows of class instances. These functions take no instance.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use napi::bindgen_prelude::{FromNapiValue, JsObjectValue, Object, ToNapiValue, Unknown};
use napi::{Env, Error, JsError, Result, check_status, sys};

const MOST_ARGUMENTS: usize = 4;

/// A call that is under way. Only a reference to it is handed out, so it cannot outlive its values.
pub struct Call {
    pub env: Env,
    /// Node fills those that were not passed with `undefined`.
    arguments: [sys::napi_value; MOST_ARGUMENTS],
}

impl Call {
    pub fn argument<T: FromNapiValue>(&self, index: usize) -> Result<T> {
        // SAFETY: the environment and the values are live until the call returns.
        unsafe { T::from_napi_value(self.env.raw(), self.arguments[index]) }
    }
}

/// Gives `object` a function that runs `body`. An error or a panic is thrown.
pub fn define<T, F>(env: &Env, object: &mut Object<'_>, name: &str, body: F) -> Result<()>
where
    T: ToNapiValue,
    F: Fn(&Call) -> Result<T> + 'static,
{
    let (env, body, mut function) = (env.raw(), Box::into_raw(Box::new(body)).cast(), ptr::null_mut());
    let (label, len) = (name.as_ptr().cast(), name.len() as isize);
    // SAFETY: Node copies the name, and both callbacks get the box as the type that it has. On failure the box leaks.
    let function = unsafe {
        check_status!(sys::napi_create_function(env, label, len, Some(invoke::<T, F>), body, &mut function))?;
        check_status!(sys::napi_add_finalizer(env, function, body, Some(free::<F>), ptr::null_mut(), ptr::null_mut()))?;
        Unknown::from_raw_unchecked(env, function)
    };
    object.set_named_property(name, function)
}

unsafe extern "C" fn invoke<T, F>(env: sys::napi_env, info: sys::napi_callback_info) -> sys::napi_value
where
    T: ToNapiValue,
    F: Fn(&Call) -> Result<T>,
{
    let run = || {
        let mut call = Call { env: Env::from_raw(env), arguments: [ptr::null_mut(); MOST_ARGUMENTS] };
        let (mut count, mut body) = (MOST_ARGUMENTS, ptr::null_mut());
        // SAFETY: Node passes a live environment and call, and writes no more than `count` arguments.
        check_status!(unsafe {
            sys::napi_get_cb_info(env, info, &mut count, call.arguments.as_mut_ptr(), ptr::null_mut(), &mut body)
        })?;
        // SAFETY: this is the box from `define`, which is freed only once the function can no longer be called.
        let body = unsafe { &*body.cast::<F>() };
        let result = body(&call)?;
        // SAFETY: the environment is live.
        unsafe { T::to_napi_value(env, result) }
    };
    let outcome = catch_unwind(AssertUnwindSafe(run))
        .unwrap_or_else(|_| Err(Error::from_reason("weftnet has a bug: it panicked")));
    outcome.unwrap_or_else(|error| {
        // SAFETY: the environment is live. Node ignores the result of a call that has thrown.
        unsafe { JsError::from(error).throw_into(env) };
        ptr::null_mut()
    })
}

unsafe extern "C" fn free<F>(_: sys::napi_env, body: *mut c_void, _: *mut c_void) {
    // SAFETY: this is the box from `define`, and Node calls this once.
    drop(unsafe { Box::from_raw(body.cast::<F>()) });
}
