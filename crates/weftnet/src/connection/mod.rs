//! Joins the protocol to endpoints. The [`Engine`] is a plain state machine: any thread may drive it, one at a time.
#![forbid(unsafe_code)]

mod alarm;
mod channel;
mod closing;
mod engine;
mod establishing;
mod exposures;
mod keying;
mod landing;
mod lanes;
mod listening;
mod loans;
mod messages;
mod opening;
mod options;
mod outbox;
mod port;
mod progress;
mod raw;
mod raw_sending;
mod reading;
mod remote;
mod sending;
mod stats;
mod token;
mod transfer_budget;
mod transfers;
mod trimming;
mod wakeups;

pub use channel::{Description, Notice, Status};
pub use engine::{Caller, Engine};
pub use lanes::Packed;
pub use listening::{Admission, ListenerNews};
pub use opening::Dial;
pub use options::{ConnectionOptions, ManagerOptions, Protocol, SpinBudget};
pub use outbox::Lane;
pub use sending::{Part, Sent, Spill};
pub use stats::{ConnectionStats, ManagerStats, RailStats};
pub use token::Token;
pub use transfers::{Local, Staged};
pub use wakeups::Wakeup;

use crate::{Error, ErrorKind};

pub(crate) fn closed(why: &str) -> Error {
    Error::new(ErrorKind::Closed, why)
}

fn incapable(why: &str) -> Error {
    Error::new(ErrorKind::Capability, why)
}

pub(crate) fn random<const N: usize>() -> crate::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorKind::Fabric, format!("no random numbers: {error}")))?;
    Ok(bytes)
}
