//! The devices that a manager may use.

use std::sync::{Arc, OnceLock};

use crate::error::printable;
use crate::fabric::Info;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
struct Named {
    names: Vec<String>,
    are_known: OnceLock<()>,
}

/// By default, all of them. It does not limit tcp, which ends may need to meet over.
#[derive(Clone, Debug, Default)]
pub struct Devices(Option<Arc<Named>>);

impl Devices {
    pub fn named(names: Vec<String>) -> Self {
        Self(Some(Named { names, are_known: OnceLock::new() }.into()))
    }

    pub fn is_limited(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn allow(&self, info: &Info) -> bool {
        self.0.as_ref().is_none_or(|named| info.is_tcp() || named.names.contains(&info.domain_name()))
    }

    pub(super) fn refusal(&self, info: &Info) -> Error {
        let cause = format!("{} would use {}, which `devices` leaves out", info.provider(), info.domain_name());
        Error::new(ErrorKind::NoProvider, cause)
    }

    /// Fails if a name is no device's. The first call blocks.
    pub(super) fn check(&self) -> Result<()> {
        let Some(named) = self.0.as_ref().filter(|named| named.are_known.get().is_none()) else { return Ok(()) };
        let offers = Info::all()?.into_iter().chain(Info::connectionless(None, None)?);
        let mut known: Vec<_> = offers.map(|info| info.domain_name()).collect();
        known.sort();
        known.dedup();
        if let Some(unknown) = named.names.iter().find(|name| !known.contains(name)) {
            let cause = format!("there is no device {:?}; this host has {}", printable(unknown), known.join(", "));
            return Err(Error::refusal(ErrorKind::NoProvider, cause));
        }
        named.are_known.set(()).ok();
        Ok(())
    }
}
