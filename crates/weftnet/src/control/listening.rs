//! Opens listeners. That is a task, as resolving their addresses can block.

use std::sync::Arc;

use super::blocking::{LOOKUPS, ROUTING};
use super::{CallerLimits, ListenerId, SharedControl};
use crate::error::closed;
use crate::link::ListenPlan;
use crate::progress::Signal;
use crate::protocol::MemberId;
use crate::{Address, ConnectionOptions, Error, ErrorKind, Protocol, Result, TlsOptions};

/// A listener that is open.
pub struct Listening {
    pub id: ListenerId,
    pub addresses: Vec<Address>,
    /// Set if the listener is a mesh member.
    pub member: Option<MemberId>,
    /// It is raised when the listener has events, unless the host has a notice board.
    pub signal: Arc<Signal>,
}

/// Renews a listener's certificates, for the handshakes that begin from now on. A mesh dials with them too.
pub fn renew_certificates(control: &SharedControl, id: ListenerId, parts: TlsOptions) -> Result<()> {
    let in_use = control.with(|control| control.listeners.get(id).map(|listener| listener.options.clone()))?;
    // Reading a key can take milliseconds, so the control plane is not locked meanwhile.
    let renewed = in_use.ok_or_else(|| closed("the listener is closed"))?.renewed(parts)?;
    control.with(|control| control.listeners.get_mut(id).map(|listener| listener.options = renewed.into()))?;
    Ok(())
}

/// Run this on the background thread.
pub async fn listen(
    control: &SharedControl,
    addresses: Vec<Address>,
    options: ConnectionOptions,
    limits: CallerLimits,
    is_mesh: bool,
) -> Result<Listening> {
    options.check(&control.options, addresses.len())?;
    if let Some(tls) = &options.tls {
        tls.check_listening()?;
        if is_mesh {
            tls.check_dialling()?;
        }
    }
    let is_raw = options.protocol == Protocol::Raw;
    if is_raw && (is_mesh || limits.asks_host) {
        return Err(Error::new(ErrorKind::Capability, "a raw listener has no handshake, so no `admit` and no mesh"));
    }
    let addresses = control.options.with_provider(addresses);
    let threads = if addresses.iter().all(Address::is_ip) { &ROUTING } else { &LOOKUPS };
    let devices = control.options.devices.clone();
    let resolve = move || addresses.iter().map(|address| ListenPlan::resolve(address, is_raw, &devices)).collect();
    let plans: Vec<_> = threads.run(resolve).await?;
    control.update_and_wake(|control| {
        let (id, addresses) = control.listen(plans, options.into(), limits)?;
        let member = match addresses.first().filter(|_| is_mesh) {
            Some(address) => Some(control.join_mesh(id, address).inspect_err(|_| control.release_listener(id))?),
            None => None,
        };
        for address in &addresses {
            tracing::debug!(%address, "listening");
        }
        let signal = control.listeners.get(id).map(|listener| listener.signal.clone()).unwrap_or_default();
        Ok(Listening { id, addresses, member, signal })
    })?
}
