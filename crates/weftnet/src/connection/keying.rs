//! Opens memory to the peer on every rail of a connection.

use std::sync::Arc;

use super::engine::Io;
use super::port::Port;
use crate::Result;
use crate::memory::{Exposable, KeyRequest, PendingKeys, RegistrationCache, RemoteKeys};
use crate::protocol::{Keys, MAX_RAILS, RailId};
use crate::rma::{DeviceId, RemoteAddress};
use crate::table::Id;

/// The peer can reach the memory until this is dropped.
pub struct Keyed {
    pub keys: Keys,
    _registration: RemoteKeys,
}

pub struct Keying {
    rails: Vec<(RailId, DeviceId)>,
    pending: Box<dyn PendingKeys>,
}

impl Keying {
    /// With `keeps`, a device that pins gets the whole region, and keeps it for the connection's later requests.
    pub fn start(io: &mut Io, connection: Id, ports: &[Port], memory: Exposable, keeps: bool) -> Self {
        let rails: Vec<_> = ports.iter().map(|port| (port.rail, port.route.device)).collect();
        let devices: Vec<_> = rails.iter().map(|(_, device)| *device).collect();
        let waker = Arc::new(io.wakeups.of(connection)).into();
        let request = KeyRequest { memory, keep_for: keeps.then_some(connection), waker };
        Self { rails, pending: io.transport.register_for_peers(&devices, request) }
    }

    /// Gives the result once. Until then, the connection will be served again when there is one.
    pub fn poll(&mut self, cache: &mut RegistrationCache) -> Option<Result<Keyed>> {
        Some(self.pending.poll(cache)?.map(|registration| {
            // The peer may not know yet that a rail is down, so every rail gets a key, if only one that opens nothing.
            let mut keys = [Some(RemoteAddress::default()); MAX_RAILS];
            for (rail, device) in &self.rails {
                keys[*rail] = registration.on(*device);
            }
            Keyed { keys, _registration: registration }
        }))
    }
}
