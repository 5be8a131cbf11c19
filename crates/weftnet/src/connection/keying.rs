//! Opens a span to the peer on every rail of a connection.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::time::Duration;

use super::port::Port;
use crate::endpoint::Transport;
use crate::fabric::{Access, Domain, Registered, RemoteAddress};
use crate::memory::Span;
use crate::protocol::{Keys, MAX_RAILS, RailId};
use crate::{Error, ErrorKind, Result};

/// Pinning more than this would hold up the engine, so a thread of its own does it.
const PINNED_AT_ONCE: usize = 4 << 20;
/// How often to look whether that thread has finished.
pub const KEYING_CHECK: Duration = Duration::from_millis(2);

/// The peer can reach the span until this is dropped.
pub struct Keyed {
    pub keys: Keys,
    _registrations: Vec<Registered<Span>>,
}

pub struct Keying(Receiver<Result<Keyed>>);

impl Keying {
    pub fn start(transport: &mut Transport, ports: &[Port], span: Span, access: Access) -> Self {
        let domains: Vec<_> = ports.iter().filter_map(|port| Some((port.rail, transport.domain(port.link)?))).collect();
        let (report, result) = sync_channel(1);
        if span.len() > PINNED_AT_ONCE && domains.iter().any(|(_, domain)| domain.limits.pins_memory) {
            let run = move || drop(report.send(open(&domains, &span, access)));
            std::thread::Builder::new().name("weftnet-register".into()).spawn(run).ok();
        } else {
            report.send(transport.cache.making_room(|| open(&domains, &span, access))).ok();
        }
        Self(result)
    }

    /// Gives the result once.
    pub fn poll(&self) -> Option<Result<Keyed>> {
        match self.0.try_recv() {
            Ok(result) => Some(result),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Err(Error::new(ErrorKind::OutOfMemory, "cannot start a thread"))),
        }
    }
}

fn open(domains: &[(RailId, Arc<Domain>)], span: &Span, access: Access) -> Result<Keyed> {
    // The peer may not know yet that a rail is down, so every rail gets a key, if only one that opens nothing.
    let mut keys = [Some(RemoteAddress { address: 0, key: 0 }); MAX_RAILS];
    let mut registrations = Vec::new();
    for (index, (rail, domain)) in domains.iter().enumerate() {
        if let Some((sibling, _)) = domains[..index].iter().find(|(_, other)| other.id == domain.id) {
            keys[*rail] = keys[*sibling];
        } else if !span.is_empty() {
            let (registration, address) = domain.expose(span.clone(), access)?;
            registrations.push(registration);
            keys[*rail] = Some(address);
        }
    }
    Ok(Keyed { keys, _registrations: registrations })
}
