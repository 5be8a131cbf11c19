//! A connection that speaks the weftnet protocol: its session, and the links and memory that serve it.

mod batching;
mod copying;
mod frames;
mod receiving;
mod state;

pub use state::Framed;
