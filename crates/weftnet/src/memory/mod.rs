//! Memory that providers and JavaScript may point into: pools, regions, staging, and their registrations.

mod assembly;
mod block;
mod block_pool;
mod buffers;
mod cache;
mod extent;
mod js_memory;
mod mapping;
mod owner;
mod pool;
mod region;
mod region_bytes;
mod region_slice;
mod remote_keys;
mod shared;
mod span;
mod staging;
mod users;
mod volatile;

pub use assembly::{Assembly, DeferredCopy, Piece, Source};
pub use block::{Block, SpareKeeper};
pub use block_pool::BlockPool;
pub use buffers::Buffers;
pub use cache::{RegistrationCache, RegistrationCacheStats};
pub use js_memory::{JsMemory, SharedBlock};
pub use mapping::{Memory, prefer_huge_pages};
pub use pool::{Pool, PoolSize, Quota, STUCK_TIME};
pub use region::Region;
pub use region_slice::RegionSlice;
pub use remote_keys::{DomainRegistration, Exposable, KeyRequest, PendingKeys, RemoteKeys};
pub use shared::SharedMemory;
pub use span::{Span, SpanMut, Target, WeakSpan};
pub use staging::Staging;
pub use users::User;
pub use volatile::{VolatileSlice, VolatileSliceMut};
