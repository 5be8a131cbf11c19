//! Puts a manager together: its network, its pollers, its control plane and its background thread. Node and the Rust API share all of it.
#![forbid(unsafe_code)]

mod background;
mod parts;
#[cfg(test)]
mod simulation;
mod tasks;

pub use background::BackgroundThread;
pub use parts::Engine;
pub use tasks::Tasks;
