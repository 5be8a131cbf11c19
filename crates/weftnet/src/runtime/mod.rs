//! Drives the engine: from a tokio thread when things are quiet, and from the waiting thread when they are busy. On
//! top of that is the async Rust API.
#![forbid(unsafe_code)]

mod blocking;
mod connection;
pub mod dialling;
mod driver;
mod listener;
mod manager;
mod mesh;
mod receiving;
mod remote;
mod retry;
mod spin;
mod waiting;

pub use connection::Connection;
pub use dialling::ConnectOptions;
pub use driver::{Driver, Host, Runtime, Spun};
pub use listener::{ListenOptions, Listener};
pub use manager::{Manager, connect, listen};
pub use mesh::Mesh;
pub use receiving::{Batch, Message};
pub use remote::{Exposure, TransferOptions};
