//! Links between two processes of one host: a ring each way in shared memory, and a Unix socket as their doorbell.

mod cursor;
#[cfg(test)]
mod cursor_model;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod fuzzing;
mod ring;

// `cursor.rs` takes its atomics from here, so that `cursor_model.rs` can give it loom's.
use std::sync::atomic;
