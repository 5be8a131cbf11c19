//! Turns a user's choice of [`Buffers`] into a link's pools.

use std::sync::Arc;

use super::Capabilities;
use crate::Result;
use crate::memory::{Buffers, Pool, PoolSize};

/// A page holds sixteen 64 KiB messages with their headers. Unpinned buffers cost nothing until they are touched.
const DEFAULT_POOL: PoolSize = PoolSize { count: 8, size: 1025 << 10 };
/// About 1.6 MiB for both pools, so that several connections fit under an `ulimit -l` of 8 MiB.
const DEFAULT_PINNED_POOL: PoolSize = PoolSize { count: 12, size: 65 << 10 };

impl Capabilities {
    pub(super) fn default_pool_size(&self) -> PoolSize {
        if self.pins_memory { DEFAULT_PINNED_POOL } else { DEFAULT_POOL }
    }

    /// The size of a link's own pool, if it is to have one.
    pub fn own_pool_size(&self, buffers: Buffers) -> Option<PoolSize> {
        match buffers {
            Buffers::Default => Some(self.default_pool_size()),
            Buffers::Own(size) => Some(size),
            Buffers::Shared | Buffers::None => None,
        }
    }
}

/// The pool that a link sends from, if any. `resize` adjusts a pool of its own.
pub fn choose_send_pool(
    capabilities: &Capabilities,
    buffers: Buffers,
    shared: Option<&Arc<Pool>>,
    resize: impl FnOnce(PoolSize) -> PoolSize,
) -> Result<Option<Arc<Pool>>> {
    Ok(match capabilities.own_pool_size(buffers) {
        Some(size) => Some(Pool::new(resize(size))?),
        None => shared.filter(|_| buffers == Buffers::Shared).cloned(),
    })
}
