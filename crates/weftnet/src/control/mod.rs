//! The control plane: everything that opens a connection or gives it a link. No message passes through here.
//!
//! [`Control`] is a plain state machine of three tables: the listeners, the handshakes and the directory of connections.
//! `admission.rs` turns a finished handshake into a connection or a rail, and `handing_out.rs` gives a connection to its user.
//! What has to wait, such as name lookups and retries, is in `dial/` and `listening.rs`, and runs on the background thread.
#![forbid(unsafe_code)]

mod accepting;
mod admission;
mod blocking;
mod context;
mod dial;
mod directory;
mod handing_out;
mod handshake;
mod healing;
mod listeners;
mod listening;
mod membership;
mod shared;
mod state;

pub use dial::{Backoff, ConnectOptions, DIAL_TIMEOUT, connect, look_up, reach_member, timeout_while_running};
pub use directory::ManagerStats;
pub use handshake::HandshakeId;
pub use healing::Redial;
pub use listeners::{CallerLimits, ListenerEvent, ListenerId};
pub use listening::{Listening, listen, renew_certificates};
pub use shared::SharedControl;
pub use state::{Control, Dial};
