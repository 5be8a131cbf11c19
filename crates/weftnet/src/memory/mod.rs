//! Memory that providers and JavaScript may point into: pools, regions, staging, and their registrations.

mod block;
mod buffers;
mod cache;
mod mapping;
mod pool;
mod region;
mod span;
mod staging;

pub use block::Block;
pub use buffers::Buffers;
pub use cache::{RegistrationCache, RegistrationCacheStats};
pub use mapping::Memory;
pub use pool::{Pool, PoolSize, STUCK_TIME, Share};
pub use region::{Region, RegionSlice};
pub use span::{Span, Watch};
pub use staging::Staging;
