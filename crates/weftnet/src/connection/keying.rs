//! Opens memory to the peer on every rail of a connection.

use std::sync::Arc;

use super::engine::Io;
use super::port::Port;
use crate::Result;
use crate::memory::{DomainRegistration, Exposable, KeyRequest, PendingKeys, RegistrationCache, RemoteKeys};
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
    pending: DomainRegistration,
}

impl Keying {
    /// With `keeps`, a device that pins gets the whole region, and keeps it for the connection's later requests.
    pub fn start(io: &mut Io, connection: Id, ports: &[Port], memory: Exposable, keeps: bool) -> Self {
        let (mut rails, mut domains) = (Vec::<(RailId, DeviceId)>::new(), Vec::new());
        for port in ports {
            let Some(domain) = io.transport.domain(port.link) else { continue };
            let is_new = !rails.iter().any(|(_, other)| *other == domain.id);
            rails.push((port.rail, domain.id));
            domains.extend(is_new.then_some(domain));
        }
        let waker = Arc::new(io.wakeups.of(connection)).into();
        let request = KeyRequest { memory, keep_for: keeps.then_some(connection), waker };
        Self { rails, pending: DomainRegistration::start(domains, request, &mut io.transport.cache) }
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
