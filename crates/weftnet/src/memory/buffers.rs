use super::PoolSize;
use crate::fabric::Limits;
use crate::{Error, ErrorKind, Result};

/// A page holds sixteen 64 KiB messages with their headers. tcp buffers cost nothing until they are touched.
const DEFAULT_POOL: PoolSize = PoolSize { count: 8, size: 1025 << 10 };
/// About 1.6 MiB for both pools, so that several connections fit under an `ulimit -l` of 8 MiB.
const DEFAULT_PINNED_POOL: PoolSize = PoolSize { count: 12, size: 65 << 10 };

/// The buffers of one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Buffers {
    /// A pool of its own, sized for the provider.
    #[default]
    Default,
    /// A pool of its own.
    Own(PoolSize),
    /// The manager's pool.
    Shared,
    /// None: this end does not send, or does not receive.
    None,
}

impl Buffers {
    /// The size of a pool of its own.
    pub(crate) fn own_size(self, limits: &Limits) -> Option<PoolSize> {
        match self {
            Self::Default => Some(if limits.pins_memory { DEFAULT_PINNED_POOL } else { DEFAULT_POOL }),
            Self::Own(size) => Some(size),
            Self::Shared | Self::None => None,
        }
    }

    pub(crate) fn check(self, name: &str, shared: Option<PoolSize>) -> Result<()> {
        match self {
            Self::Own(size) => size.check(name),
            Self::Shared if shared.is_none() => Err(Error::new(
                ErrorKind::Capability,
                format!("{name} is 'shared', but the manager has no such shared pool"),
            )),
            _ => Ok(()),
        }
    }
}
