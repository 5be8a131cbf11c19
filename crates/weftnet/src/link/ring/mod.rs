//! Links between two processes of one host: a ring each way in shared memory, and a Unix socket as their doorbell.
//!
//! Nobody dials one. Two ends meet over tcp, and move here during their handshake. libfabric's own `shm` provider has no
//! descriptor to sleep on, leaves files behind, and can hang a process whose peer is killed or stopped.

mod buffer;
mod cursor;
#[cfg(test)]
mod cursor_model;
mod doorbell;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod fuzzing;
mod lending;
mod link;
mod rendezvous;

// `cursor.rs` takes its atomics from here, so that `cursor_model.rs` can give it loom's.
use std::sync::atomic;

pub use link::open;
pub use rendezvous::{Rendezvous, call, check, may_be_local};

/// In addresses, and as a connection's transport.
pub const NAME: &str = "shm";
