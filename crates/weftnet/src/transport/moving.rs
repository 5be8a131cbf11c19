//! Whether a link that has met its peer over tcp goes on to shared memory.

use super::shm;
use crate::{Address, Error, ErrorKind};

/// What an end's address says about that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MovePolicy {
    /// It names another provider.
    Never,
    /// It names none.
    IfPossible,
    /// It names shared memory.
    Required,
}

impl MovePolicy {
    pub(super) fn of(provider: &str) -> Self {
        match provider {
            super::resolve::AUTO => Self::IfPossible,
            shm::NAME => Self::Required,
            _ => Self::Never,
        }
    }

    /// For a link or a socket at this address. Only tcp is left for something faster.
    pub fn at(self, address: &Address) -> Self {
        if address.provider() == Some("tcp") { self } else { Self::Never }
    }

    /// The address to give the callers of a socket.
    pub fn advertise(self, address: Address) -> Address {
        match self.at(&address) {
            Self::Never => address,
            Self::IfPossible => address.with_provider(super::resolve::AUTO),
            Self::Required => address.with_provider(shm::NAME),
        }
    }

    /// For a link with no handshake, which has no way to move.
    pub fn for_raw_link(self) -> crate::Result<Self> {
        if self == Self::Required {
            let cause = "shared memory needs the weftnet protocol: a raw connection has no handshake to move in";
            return Err(Error::refusal(ErrorKind::NoProvider, cause));
        }
        Ok(Self::Never)
    }
}
