//! A connection with nothing of ours on the wire: one send is one of the provider's messages.

mod gather;
mod state;

pub use state::{Raw, RawCarrier};
