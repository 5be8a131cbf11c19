//! The crate's `StallWatch`, for which JavaScript brings the timer.

use std::sync::Arc;

use napi_derive::napi;
use weftnet::internals::{self, Driver, Id, StallSubject};

use crate::core::Core;
use crate::values::{Failure, id};

#[napi]
pub const STALL_CHECK_MS: u32 = internals::StallWatch::CHECK_INTERVAL.as_millis() as u32;

#[napi]
pub struct StallWatch {
    driver: Arc<Driver>,
    connection: Id,
    watch: internals::StallWatch,
}

#[napi]
impl StallWatch {
    /// Call this every `STALL_CHECK_MS`, until it returns a failure.
    #[napi(catch_unwind)]
    pub fn check(&mut self) -> Option<Failure> {
        let progress = self.driver.lock().map(|mut engine| engine.progress(self.connection)).unwrap_or_default();
        self.watch.check(progress).err().map(Failure::from)
    }
}

#[napi]
impl Core {
    /// For the call with this verb, or without one, for a cancelled transfer.
    #[napi(catch_unwind)]
    pub fn watch_for_stall(&self, connection: f64, verb: Option<String>) -> StallWatch {
        let progress = self.lock_engine(|engine| engine.progress(id(connection))).unwrap_or_default();
        let watch =
            internals::StallWatch::new(verb.map_or(StallSubject::CancelledTransfer, StallSubject::Call), progress);
        StallWatch { driver: self.background.driver.clone(), connection: id(connection), watch }
    }
}
