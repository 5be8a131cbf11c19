//! Which providers are connectionless, and which of them this host has. These calls block.

use std::sync::OnceLock;

use crate::Result;
use crate::fabric::{Info, why_absent};

/// What `auto` tries, in order.
const AUTOMATIC: [&str; 2] = ["efa", "cxi"];

static FOUND: OnceLock<Vec<&'static str>> = OnceLock::new();

/// Finds out, once, what [`automatic_providers`] is to say. A failure is not kept, as its cause may pass.
pub fn find_automatic_providers() {
    let find = || -> Result<_> {
        let mut found = Vec::new();
        for provider in AUTOMATIC {
            found.extend((!Info::connectionless(Some(provider), None)?.is_empty()).then_some(provider));
        }
        Ok(found)
    };
    if FOUND.get().is_none() {
        find().map(|found| FOUND.set(found)).ok();
    }
}

/// Those that `auto` tries and that have a device here. This does not block.
pub fn automatic_providers() -> &'static [&'static str] {
    FOUND.get().map_or(&[], Vec::as_slice)
}

/// A provider that has connected endpoints too is used with those.
pub fn is_connectionless(provider: &str) -> Result<bool> {
    Ok(!Info::connectionless(Some(provider), None)?.is_empty() && !Info::has_connected(provider)?)
}

/// A provider of connectionless (`FI_EP_RDM`) endpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionlessProvider {
    /// Its name, such as `efa` or `udp;ofi_rxd`.
    pub provider: String,
    /// Whether `auto` tries it. Any other is used only when it is named.
    pub is_automatic: bool,
    /// The devices that weftnet can use it on.
    pub devices: Vec<String>,
    /// Why there are none.
    pub why_unusable: Option<String>,
}

/// Those that `auto` tries, whether or not this host has them, and all others that it has. This loads libfabric.
pub fn connectionless_providers() -> Result<Vec<ConnectionlessProvider>> {
    let (usable, present) = (Info::connectionless(None, None)?, Info::any_connectionless()?);
    let mut all = Vec::<ConnectionlessProvider>::new();
    for provider in AUTOMATIC.map(String::from).into_iter().chain(usable.iter().chain(&present).map(Info::provider)) {
        if all.iter().any(|listed| listed.provider == provider) || Info::has_connected(&provider)? {
            continue;
        }
        let devices = device_names(usable.iter().filter(|info| info.provider() == provider));
        let has_device = present.iter().any(|info| info.provider() == provider);
        let why_unusable = if devices.is_empty() { Some(why_unusable(&provider, has_device)?) } else { None };
        let is_automatic = AUTOMATIC.contains(&&*provider);
        all.push(ConnectionlessProvider { provider, is_automatic, devices, why_unusable });
    }
    Ok(all)
}

/// Each once, in the provider's order.
pub(super) fn device_names<'a>(offers: impl IntoIterator<Item = &'a Info>) -> Vec<String> {
    let mut names = Vec::new();
    for name in offers.into_iter().map(Info::domain_name) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

fn why_unusable(provider: &str, has_device: bool) -> Result<String> {
    if has_device {
        let why = "it has a device, but lacks tagged messages, remote memory or thread safety, or demands a mode that \
                   weftnet does not have. FI_LOG_LEVEL=info shows which";
        return Ok(why.into());
    }
    let why_no_device = match provider {
        "efa" => {
            "it finds no device. The instance needs an EFA interface and the efa kernel module, and a container needs \
             /dev/infiniband"
        }
        _ => "it finds no device that this user may open. Check /dev/cxi* and the job's SLINGSHOT_* variables",
    };
    Ok(why_absent(provider)?.unwrap_or_else(|| why_no_device.into()))
}
