//! Tells whether a connection lives and moves. JavaScript brings the timers.

use std::sync::{Arc, Weak};

use napi_derive::napi;
use weftnet::internals::{self, SharedConnection, StallSubject};

use crate::connections::Connections;
use crate::values::Failure;

#[napi]
pub const STALL_CHECK_MS: u32 = internals::StallWatch::CHECK_INTERVAL.as_millis() as u32;

#[napi]
pub struct StallWatch {
    connection: Weak<SharedConnection>,
    watch: internals::StallWatch,
}

#[napi]
impl StallWatch {
    /// Call this every `STALL_CHECK_MS`, until it returns a failure.
    #[napi(catch_unwind)]
    pub fn check(&mut self) -> Option<Failure> {
        let progress = self.connection.upgrade().map(|shared| shared.lock().measure_progress()).unwrap_or_default();
        self.watch.check(progress).err().map(Failure::from)
    }
}

/// The crate's `Progress` describes each field.
#[napi(object)]
pub struct Progress {
    pub count: f64,
    pub ms_to_notice_outage: f64,
}

#[napi]
impl Connections {
    #[napi(catch_unwind)]
    pub fn is_live_after_polling(&self, connection: f64) -> bool {
        self.0.with(connection, |shared| shared.is_live_after_polling()).unwrap_or(false)
    }

    #[napi(catch_unwind)]
    pub fn progress(&self, connection: f64) -> Progress {
        let progress = self.0.query(connection, |connection| connection.measure_progress()).unwrap_or_default();
        Progress {
            count: progress.count as f64,
            ms_to_notice_outage: progress.time_to_notice_outage.as_millis() as f64,
        }
    }

    /// For the call with this verb, or without one, for a cancelled transfer.
    #[napi(catch_unwind)]
    pub fn watch_for_stall(&self, connection: f64, verb: Option<String>) -> StallWatch {
        let progress = self.0.query(connection, |connection| connection.measure_progress()).unwrap_or_default();
        let watch =
            internals::StallWatch::new(verb.map_or(StallSubject::CancelledTransfer, StallSubject::Call), progress);
        StallWatch { connection: self.0.with(connection, Arc::downgrade).unwrap_or_default(), watch }
    }
}
