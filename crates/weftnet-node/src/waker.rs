//! How the background thread wakes JavaScript's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use napi::bindgen_prelude::Function;
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Result, Status};

/// An empty call into JavaScript. At most one is queued, and JavaScript then pulls whatever there is.
pub struct JsWaker {
    function: ThreadsafeFunction<(), (), (), Status, false, true>,
    is_queued: Arc<AtomicBool>,
}

impl JsWaker {
    pub fn new(wake: Function<(), ()>) -> Result<Self> {
        let is_queued = Arc::new(AtomicBool::new(false));
        let queued = is_queued.clone();
        let function = wake.build_threadsafe_function().weak::<true>().build_callback(move |_| {
            queued.store(false, Ordering::SeqCst);
            Ok(())
        })?;
        Ok(Self { function, is_queued })
    }

    pub fn call(&self) {
        let was_queued = self.is_queued.swap(true, Ordering::SeqCst);
        if !was_queued {
            self.function.call((), ThreadsafeFunctionCallMode::NonBlocking);
        }
    }
}
