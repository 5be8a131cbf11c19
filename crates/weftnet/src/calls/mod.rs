//! The rules of calls: channels, credit, cancelling, draining and routing. `docs/patterns-protocol.md` specifies their
//! frames. No I/O and no clock: frames and the time come in as arguments, and frames to send go to an outbox.
#![forbid(unsafe_code)]

mod client;
mod client_call;
mod client_session;
mod counts;
mod places;
mod reply_budget;
mod request_budget;
mod request_tally;
mod rotation;
mod server;
#[cfg(test)]
mod simulation;
mod stream;
mod wire;

pub use client::Client;
pub use client_call::{CallId, NewCall};
pub use client_session::SessionId;
pub use counts::{CallCounts, Totals};
pub use places::MAX_CONCURRENT_CALLS;
pub use server::{CallKey, Failure, Server, ServerTerms, Started, expired, is_ordinary_end};
pub use wire::{CallHead, Headers, MAX_METHODS, frame_limit, server_additions};
