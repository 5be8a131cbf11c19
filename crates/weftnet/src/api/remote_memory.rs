//! A connection's remote memory: exposing this end's, and reading and writing the peer's.

use super::transfers::{CallerMemory, transfer};
use super::{Connection, Exposure, TransferOptions};
use crate::memory::Exposable;
use crate::{Access, Region, RegionSlice, Result, Token, TransferRange};

impl Connection {
    /// Lets the peer read a slice, with none of this program's code running. Many connections may expose the same one.
    pub fn expose(&self, slice: RegionSlice) -> Result<Exposure<()>> {
        Exposure::open(self, Exposable::ReadOnly(slice.span()), ())
    }

    /// Lets the peer use a whole region, which must have no slices. [`Exposure::revoke`] gives it back.
    pub fn expose_region(&self, mut region: Region, access: Access) -> Result<Exposure<Region>> {
        Exposure::open(self, Exposable::Writable(region.target()?, access), region)
    }

    /// The same, for a region that stays the caller's even if this fails or the exposure is dropped. It is
    /// [being written](Region::writable) until the exposure has ended.
    pub fn expose_mut(&self, region: &mut Region, access: Access) -> Result<Exposure<()>> {
        let mut exposure = Exposure::open(self, Exposable::Writable(region.target()?, access), ())?;
        exposure.keep_lent(region.mark_lent());
        Ok(exposure)
    }

    /// Fills `target` from the peer's memory, through a copy. Dropping the future cancels the rest.
    pub async fn read(&self, token: &Token, target: &mut [u8], options: TransferOptions<'_>) -> Result<()> {
        transfer(self, token, options.whole(target.len()), CallerMemory::Target(target), options).await
    }

    /// Fills a region from the peer's memory, with no staging copy. To read into a part of one, [split](Region::split_to) that off.
    ///
    /// Dropping the future cancels the rest. The region is [being written](Region::writable) until what was in flight has
    /// come, and a new read waits for that by itself.
    pub async fn read_zero_copy(&self, token: &Token, target: &mut Region, options: TransferOptions<'_>) -> Result<()> {
        transfer(self, token, options.whole(target.len()), CallerMemory::RegionTarget(target), options).await
    }

    /// Returns once the bytes are in the peer's memory. Dropping the future cancels the rest.
    pub async fn write(&self, token: &Token, source: &[u8], options: TransferOptions<'_>) -> Result<()> {
        transfer(self, token, options.whole(source.len()), CallerMemory::Source(source), options).await
    }

    /// As [`write`](Self::write), with no staging copy. Dropping the future cancels the rest, and the slice's region can be written
    /// again once what was in flight has left.
    pub async fn write_zero_copy(
        &self,
        token: &Token,
        source: &RegionSlice,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        transfer(self, token, options.whole(source.len()), CallerMemory::RegionSource(source), options).await
    }

    /// Reads up to 1,048,576 ranges of the peer's memory into `target`, as one transfer. Dropping the future cancels the rest.
    ///
    /// The ranges are all checked first. If one lies outside either memory, nothing moves, and the error has the kind
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) and gives the range's index. A byte that several ranges cover gets the value of
    /// any one of them.
    pub async fn read_many(
        &self,
        token: &Token,
        target: &mut [u8],
        ranges: impl IntoIterator<Item = TransferRange>,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        transfer(self, token, options.batch(token, target.len(), ranges)?, CallerMemory::Target(target), options).await
    }

    /// As [`read_many`](Self::read_many), into a region that it uses as [`read_zero_copy`](Self::read_zero_copy) does, also if the
    /// future is dropped.
    pub async fn read_many_zero_copy(
        &self,
        token: &Token,
        target: &mut Region,
        ranges: impl IntoIterator<Item = TransferRange>,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        let ranges = options.batch(token, target.len(), ranges)?;
        transfer(self, token, ranges, CallerMemory::RegionTarget(target), options).await
    }

    /// Writes ranges of `source` into the peer's memory as one transfer, and returns once they are all there. The ranges are checked
    /// as in [`read_many`](Self::read_many). Dropping the future cancels the rest.
    pub async fn write_many(
        &self,
        token: &Token,
        source: &[u8],
        ranges: impl IntoIterator<Item = TransferRange>,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        transfer(self, token, options.batch(token, source.len(), ranges)?, CallerMemory::Source(source), options).await
    }

    /// As [`write_many`](Self::write_many), from a slice that it uses as [`write_zero_copy`](Self::write_zero_copy) does, also if the
    /// future is dropped.
    pub async fn write_many_zero_copy(
        &self,
        token: &Token,
        source: &RegionSlice,
        ranges: impl IntoIterator<Item = TransferRange>,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        let ranges = options.batch(token, source.len(), ranges)?;
        transfer(self, token, ranges, CallerMemory::RegionSource(source), options).await
    }
}
