//! A connection behind the traits of `futures` and tokio.
//!
//! Their callers may stop polling at any time and go on using the connection, so no wait here keeps another call back.

mod byte_stream;
mod messages;
mod pending;
mod sink;
mod writer;

pub use byte_stream::ByteStream;
pub use messages::Messages;
pub use sink::MessageSink;
