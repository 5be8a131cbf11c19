//! The async Rust API, on top of the driver.
#![forbid(unsafe_code)]

mod closing;
mod connection;
mod listener;
mod manager;
mod mesh;
mod receiving;
mod remote;
mod runtime;
mod sending;
mod watcher;

pub use connection::Connection;
pub use listener::{Caller, ListenOptions, Listener};
pub use manager::{Manager, connect, listen};
pub use mesh::Mesh;
pub use receiving::{Batch, Message};
pub use remote::{Exposure, TransferOptions};
