//! The async Rust API, on top of the engine.
#![forbid(unsafe_code)]

mod adapters;
mod admitting;
mod call_order;
mod connection;
mod deadline;
mod exposure;
mod halves;
mod handle;
mod handle_receiving;
mod handle_sending;
mod listen_options;
mod listener;
mod manager;
mod mesh;
mod message;
mod pace;
mod permit;
mod receiving;
mod receiving_into;
mod registry;
mod remote_memory;
mod runtime;
mod send_buffer;
mod sending;
mod skipped;
mod transfers;
mod unread;

pub use adapters::{ByteStream, MessageSink, Messages};
pub use connection::{Capabilities, Connection};
pub use exposure::Exposure;
pub use halves::{ReceiveHalf, SendHalf};
pub use listen_options::{Caller, ListenOptions};
pub use listener::Listener;
pub use manager::{Manager, connect, listen};
pub use mesh::Mesh;
pub use message::{Batch, Message};
pub use permit::Permit;
pub use send_buffer::SendBuffer;
pub use transfers::TransferOptions;
