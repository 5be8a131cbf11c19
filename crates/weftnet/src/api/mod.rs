//! The async Rust API, on top of the driver.
#![forbid(unsafe_code)]

mod adapters;
mod admitting;
mod call_order;
mod closing;
mod connection;
mod exposure;
mod listen_options;
mod listener;
mod manager;
mod mesh;
mod message;
mod permit;
mod receiving;
mod receiving_into;
mod registry;
mod runtime;
mod send_buffer;
mod sending;
mod skipped;
mod streams;
mod transfers;
mod unread;
mod watcher;

pub use adapters::{ByteStream, MessageSink, Messages};
pub use connection::{Capabilities, Connection};
pub use exposure::Exposure;
pub use listen_options::{Caller, ListenOptions};
pub use listener::Listener;
pub use manager::{Manager, connect, listen};
pub use mesh::Mesh;
pub use message::{Batch, Message};
pub use permit::Permit;
#[cfg(feature = "blocking")]
pub(crate) use runtime::IS_BLOCKING;
pub use send_buffer::SendBuffer;
pub use transfers::TransferOptions;
