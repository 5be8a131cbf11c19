//! Opens memory to the peer on the rails of a connection.

use crate::Result;
use crate::connection::Io;
use crate::connection::rail_set::RailSet;
use crate::memory::{Exposable, KeyRequest, PendingKeys, RemoteKeys};
use crate::protocol::{Keys, RailId};
use crate::rma::DeviceId;

/// The peer can reach the memory until this is dropped.
pub struct RailKeys {
    pub by_rail: Keys,
    _registration: RemoteKeys,
}

pub struct PendingRailKeys {
    devices: Vec<(RailId, DeviceId)>,
    registration: Box<dyn PendingKeys>,
}

impl PendingRailKeys {
    /// With `keeps_open`, a device that pins gets the whole region, and keeps it for the connection's later requests.
    pub fn start(io: &Io, rails: &RailSet, memory: Exposable, keeps_open: bool) -> Self {
        let devices = rails.devices_for_keys();
        let request = KeyRequest { memory, keep_for: keeps_open.then_some(io.id), waker: io.waker.clone() };
        let ids: Vec<_> = devices.iter().map(|(_, device)| *device).collect();
        Self { registration: io.network.register_for_peers(&ids, request), devices }
    }

    /// Gives the result once. Until then it gives `None`, and the connection will be advanced when there is one.
    pub fn poll(&mut self, io: &Io) -> Option<Result<RailKeys>> {
        Some(self.registration.poll(&mut io.network.registration_cache().lock())?.map(|registration| {
            let mut by_rail = Keys::default();
            for (rail, device) in &self.devices {
                by_rail[*rail] = registration.on(*device);
            }
            RailKeys { by_rail, _registration: registration }
        }))
    }
}
