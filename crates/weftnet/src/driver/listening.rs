//! Opens listeners. That is a task, as resolving their addresses can block.

use super::Driver;
use super::blocking::{LOOKUPS, ROUTING};
use crate::engine::{Admission, ListenerId};
use crate::protocol::MemberId;
use crate::transport::ListenPlan;
use crate::{Address, ConnectionOptions, Error, ErrorKind, Protocol, Result};

/// A listener that is open, and its id if it is a mesh member.
pub struct Listening {
    pub id: ListenerId,
    pub addresses: Vec<Address>,
    pub member: Option<MemberId>,
}

impl Driver {
    /// Run this on the background thread.
    pub async fn listen(
        &self,
        addresses: Vec<Address>,
        options: ConnectionOptions,
        admission: Admission,
        is_mesh: bool,
    ) -> Result<Listening> {
        options.check(&self.options, addresses.len())?;
        if let Some(tls) = &options.tls {
            tls.check_listening()?;
            if is_mesh {
                tls.check_dialling()?;
            }
        }
        let is_raw = options.protocol == Protocol::Raw;
        if is_raw && (is_mesh || admission.asks_host) {
            return Err(Error::new(
                ErrorKind::Capability,
                "a raw listener has no handshake, so no `admit` and no mesh",
            ));
        }
        let addresses = self.with_provider(addresses);
        let threads = if addresses.iter().all(Address::is_ip) { &ROUTING } else { &LOOKUPS };
        let devices = self.options.devices.clone();
        let resolve = move || addresses.iter().map(|address| ListenPlan::resolve(address, is_raw, &devices)).collect();
        let plans: Vec<_> = threads.run(resolve).await?;
        self.with_engine_then_wake(|engine| {
            let (id, addresses) = engine.listen(plans, options.into(), admission)?;
            let member = match addresses.first().filter(|_| is_mesh) {
                Some(address) => Some(engine.join_mesh(id, address).inspect_err(|_| engine.release_listener(id))?),
                None => None,
            };
            for address in &addresses {
                tracing::debug!(%address, "listening");
            }
            Ok(Listening { id, addresses, member })
        })?
    }

    /// Gives the manager's provider to the addresses that name none.
    pub(super) fn with_provider(&self, addresses: Vec<Address>) -> Vec<Address> {
        addresses.into_iter().map(|address| address.or_provider(&self.options.provider)).collect()
    }
}
