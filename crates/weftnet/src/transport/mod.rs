//! Carries bytes between two processes, for both the engine and the `endpoint` API.
#![forbid(unsafe_code)]

mod connected;
mod event;
mod reactor;
mod routes;

pub use connected::{Cause, NotPosted, Origin, Receives, Rest, Route, SEND_DEPTH, Transport};
pub use event::TransportEvent;
pub use reactor::{Reactor, Readiness};
pub use routes::{Binding, Candidate, UNANSWERED_TIME, candidates, may_try_another, more_telling};
