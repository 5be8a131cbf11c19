//! Dials: names, providers, rails, retries and deadlines. These futures must run on the background thread.

mod connect_options;
mod dialling;
mod members;
mod pauses;
mod redialling;
mod retry;

pub use connect_options::{ConnectOptions, DIAL_TIMEOUT};
pub use dialling::{connect, look_up};
pub use members::{SharedDials, reach_member};
pub use pauses::timeout_while_running;
pub use retry::Backoff;
