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

use super::framed::Framed;
use super::{Connection, Io};
use crate::Result;
use crate::error::{closed, incapable};
use crate::memory::Exposable;

impl Connection {
    fn with_remote_memory<T>(&mut self, call: impl FnOnce(&mut Framed) -> Result<T>) -> Result<T> {
        if !self.is_live() {
            return Err(self.closed_error());
        }
        let outcome = match self.as_framed_mut() {
            Some(framed) => call(framed),
            None => Err(incapable("a raw connection has no remote memory")),
        };
        outcome.map_err(|error| self.at_peer(error))
    }

    pub fn expose(&mut self, io: &mut Io, memory: Exposable) -> Result<Token> {
        self.with_remote_memory(|framed| {
            let token = Token { id: io.platform.random()?, size: memory.span().len() as u64, access: memory.access() };
            framed.exposures.check_room()?;
            if framed.rails.limits().has_remote_memory {
                let keys = PendingRailKeys::start(io, framed.id, &framed.rails, memory.clone(), false);
                framed.exposures.register(io, &mut framed.session, token, memory, keys)?;
            } else {
                framed.exposures.serve(&mut framed.session, token, memory);
            }
            Ok(token)
        })
    }

    /// A `remote_memory` notice follows when [`Self::is_exposed`] turns false.
    pub fn revoke(&mut self, token: &Token) {
        if let Some(framed) = self.as_framed_mut() {
            framed.exposures.revoke(&mut framed.session, token.id);
        }
    }

    pub fn is_exposed(&self, token: &Token) -> bool {
        self.as_framed().is_some_and(|framed| framed.exposures.is_open(&token.id))
    }

    pub fn revocations_ended(&self) -> u64 {
        self.as_framed().map_or(0, |framed| framed.exposures.revoked())
    }

    /// The ranges must lie within the local memory. Returns a handle. `remote_memory` notices follow, each with a [`Report`] to take.
    pub fn start_transfer(&mut self, token: &Token, local: Local, ranges: Ranges) -> Result<u64> {
        self.with_remote_memory(|framed| framed.transfers.start(&mut framed.session, token.id, local, ranges))
    }

    /// Whether any transfer is under way.
    pub fn is_transferring(&self) -> bool {
        self.as_framed().is_some_and(|framed| !framed.transfers.is_idle())
    }

    pub fn cancel_transfer(&mut self, handle: u64) {
        if let Some(framed) = self.as_framed_mut() {
            framed.transfers.cancel(handle, closed("the transfer was cancelled"));
        }
    }

    /// Cancels a transfer, with no report to follow.
    pub fn forget_transfer(&mut self, handle: u64) {
        if let Some(framed) = self.as_framed_mut() {
            framed.transfers.forget(handle);
        }
        self.cancel_transfer(handle);
    }

    /// Call this after each report of a staged transfer. `copy` gets each range that waits, with its offset in the
    /// caller's memory.
    pub fn copy_staged(&mut self, handle: u64, copy: impl FnMut(usize, Staged<'_>)) {
        if let Some(framed) = self.as_framed_mut() {
            framed.transfers.copy_staged(handle, copy);
        }
    }

    /// The handles of the transfers that have got a report since the last call.
    pub fn take_transfer_news(&mut self) -> impl Iterator<Item = u64> {
        self.as_framed_mut().into_iter().flat_map(|framed| framed.transfers.reports.take_news())
    }

    /// The latest report of this transfer, or with no handle, of any.
    pub fn take_report(&mut self, handle: Option<u64>) -> Option<Report> {
        let report = self.as_framed_mut()?.transfers.reports.take(handle)?;
        Some(Report { outcome: report.outcome.map(|outcome| outcome.map_err(|error| self.at_peer(error))), ..report })
    }
}
