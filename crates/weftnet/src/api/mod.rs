//! The async Rust API, on top of the driver.
#![forbid(unsafe_code)]

mod adapters;
mod admitting;
mod call_order;
mod closing;
mod connection;
mod listen_options;
mod listener;
mod manager;
mod mesh;
mod message;
mod permit;
mod receiving;
mod receiving_into;
mod registry;
mod remote;
mod runtime;
mod send_buffer;
mod sending;
mod skipped;
mod streams;
mod unread;
mod watcher;

pub use adapters::{ByteStream, MessageSink, Messages};
pub use connection::{Capabilities, Connection};
pub use listen_options::{Caller, ListenOptions};
pub use listener::Listener;
pub use manager::{Manager, connect, listen};
pub use mesh::Mesh;
pub use message::{Batch, Message};
pub use permit::Permit;
pub use remote::{Exposure, TransferOptions};
#[cfg(feature = "blocking")]
pub(crate) use runtime::IS_BLOCKING;
pub use send_buffer::SendBuffer;
