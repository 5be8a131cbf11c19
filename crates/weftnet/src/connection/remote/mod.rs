//! Remote memory: exposes this end's to the peer, and reads and writes the peer's.

mod barriers;
mod budget;
mod chunk;
mod dispatch;
mod exposures;
mod keys;
mod peer_exposures;
mod ranges;
mod reports;
mod requests;
mod token;
mod transfer;
mod transfers;

pub use chunk::Staged;
pub use exposures::Exposures;
pub use keys::{PendingRailKeys, RailKeys};
pub use ranges::{Ranges, TransferRange};
pub use reports::Report;
pub use token::Token;
pub use transfer::Local;
pub use transfers::Transfers;
