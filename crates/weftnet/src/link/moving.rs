//! Whether a link that has met its peer over tcp goes on to a faster transport.

use std::sync::Arc;

use super::resolve::AUTO;
use crate::{Address, Error, ErrorKind};

/// What an end's address says about that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MovePolicy {
    /// It names a provider that ends meet over.
    Never,
    /// It names none.
    IfPossible,
    /// It names shared memory, or a connectionless provider.
    Required(Arc<str>),
}

impl MovePolicy {
    /// For a link or a socket at this address. Only tcp is left for something faster.
    pub fn at(&self, address: &Address) -> Self {
        if address.provider() == Some("tcp") { self.clone() } else { Self::Never }
    }

    pub fn allows(&self, transport: &str) -> bool {
        *self == Self::IfPossible || self.required() == Some(transport)
    }

    pub fn required(&self) -> Option<&str> {
        if let Self::Required(transport) = self { Some(transport) } else { None }
    }

    /// The address to give the callers of a socket.
    pub fn advertise(&self, address: Address) -> Address {
        match self.at(&address) {
            Self::Never => address,
            Self::IfPossible => address.with_provider(AUTO),
            Self::Required(transport) => address.with_provider(&transport),
        }
    }

    /// For a link with no handshake, which has no way to move.
    pub fn for_raw_link(&self) -> crate::Result<Self> {
        let Some(transport) = self.required() else { return Ok(Self::Never) };
        let cause = format!("{transport} needs the weftnet protocol: a raw connection has no handshake to move in");
        Err(Error::refusal(ErrorKind::NoProvider, cause))
    }
}
