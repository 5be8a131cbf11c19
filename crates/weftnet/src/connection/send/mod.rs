//! The parts of a connection's sending side: its buffers, the open page, and what a send waits for.

mod buffers;
mod cursor;
#[cfg(test)]
mod cursor_model;
mod open_page;
mod outcome;
mod outgoing;
mod page_writer;
mod sender;
mod stream_loans;
mod zero_copy;

// `cursor.rs` takes its atomics from here, so that `cursor_model.rs` can give it loom's.
use std::sync::atomic;

pub use buffers::SendBuffers;
pub use cursor::PageCursor;
pub use open_page::OpenPage;
pub use outcome::{Awaited, Interrupted, Polled, SendOutcome, refused_by_peer};
pub use outgoing::{Outgoing, Overflow, Room};
pub use page_writer::{Packed, PageWriter, write_record};
pub use sender::Sender;
pub use stream_loans::StreamLoans;
