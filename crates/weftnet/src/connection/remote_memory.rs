//! The calls that expose this end's memory, and that read and write the peer's.

use super::framed::Framed;
use super::io::Io;
use super::remote::{Local, PendingRailKeys, Ranges, Report, Staged, Token};
use super::state::{Connection, Kind};
use crate::Result;
use crate::error::{closed, incapable};
use crate::memory::Exposable;

/// A connection's remote memory.
pub struct RemoteMemory<'a>(pub &'a mut Connection);

impl RemoteMemory<'_> {
    fn if_live<T>(&mut self, call: impl FnOnce(&mut Framed, &Io) -> Result<T>) -> Result<T> {
        if !self.0.is_live() {
            return Err(self.0.closed_error());
        }
        let outcome = match &mut self.0.kind {
            Kind::Framed(framed) => call(framed, &self.0.io),
            Kind::Raw(_) => Err(incapable("a raw connection has no remote memory")),
        };
        outcome.map_err(|error| self.0.at_peer(error))
    }

    pub fn expose(&mut self, memory: Exposable) -> Result<Token> {
        self.if_live(|framed, io| {
            let token =
                Token { id: io.poller.platform.random()?, size: memory.span().len() as u64, access: memory.access() };
            framed.exposures.check_room()?;
            if framed.rails.limits().has_remote_memory {
                let keys = PendingRailKeys::start(io, &framed.rails, memory.clone(), false);
                framed.exposures.register(io, &mut framed.session, token, memory, keys)?;
            } else {
                framed.exposures.serve(&mut framed.session, token, memory);
            }
            Ok(token)
        })
    }

    /// A `remote_memory` notice follows when [`Self::is_exposed`] turns false.
    pub fn revoke(&mut self, token: &Token) {
        if let Some(framed) = self.0.as_framed_mut() {
            framed.exposures.revoke(&mut framed.session, token.id);
        }
    }

    pub fn is_exposed(&self, token: &Token) -> bool {
        self.0.as_framed().is_some_and(|framed| framed.exposures.is_open(&token.id))
    }

    pub fn revocations_ended(&self) -> u64 {
        self.0.as_framed().map_or(0, |framed| framed.exposures.revoked())
    }

    /// The ranges must lie within the local memory. Returns a handle. `remote_memory` notices follow, each with a [`Report`] to take.
    pub fn start_transfer(&mut self, token: &Token, local: Local, ranges: Ranges) -> Result<u64> {
        self.if_live(|framed, _| framed.transfers.start(&mut framed.session, token.id, local, ranges))
    }

    /// Whether any transfer is under way.
    pub fn is_transferring(&self) -> bool {
        self.0.as_framed().is_some_and(|framed| !framed.transfers.is_idle())
    }

    pub fn cancel_transfer(&mut self, handle: u64) {
        if let Some(framed) = self.0.as_framed_mut() {
            framed.transfers.cancel(handle, closed("the transfer was cancelled"));
        }
    }

    /// Cancels a transfer, with no report to follow.
    pub fn forget_transfer(&mut self, handle: u64) {
        if let Some(framed) = self.0.as_framed_mut() {
            framed.transfers.forget(handle);
        }
        self.cancel_transfer(handle);
    }

    /// Call this after each report of a staged transfer. `copy` gets each range that waits, with its offset in the
    /// caller's memory.
    pub fn copy_staged(&mut self, handle: u64, copy: impl FnMut(usize, Staged<'_>)) {
        if let Some(framed) = self.0.as_framed_mut() {
            framed.transfers.copy_staged(handle, copy);
        }
    }

    /// The handles of the transfers that have got a report since the last call.
    pub fn take_transfer_news(&mut self) -> Vec<u64> {
        self.0.as_framed_mut().into_iter().flat_map(|framed| framed.transfers.reports.take_news()).collect()
    }

    /// The latest report of this transfer, or with no handle, of any.
    pub fn take_report(&mut self, handle: Option<u64>) -> Option<Report> {
        let report = self.0.as_framed_mut()?.transfers.reports.take(handle)?;
        Some(Report { outcome: report.outcome.map(|outcome| outcome.map_err(|error| self.0.at_peer(error))), ..report })
    }
}
