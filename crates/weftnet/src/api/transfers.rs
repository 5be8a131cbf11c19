//! A connection's reads and writes of its peer's memory.

use std::fmt;

use bytes::Bytes;

use super::Connection;
use super::runtime::{Subject, yield_now};
use crate::connection::{self, Local, Ranges, Staged};
use crate::engine::Engine;
use crate::memory::{VolatileSlice, VolatileSliceMut};
use crate::{Error, Region, RegionSlice, Result, Token, TransferRange};

/// Settings for one read or write, or one batch of them.
#[derive(Default)]
#[must_use]
pub struct TransferOptions<'a> {
    remote_offset: u64,
    on_progress: Option<Box<dyn FnMut(usize, usize) + Send + 'a>>,
    notice: Option<(Bytes, u64)>,
}

impl<'a> TransferOptions<'a> {
    /// Where in the exposed memory to start. In a batch, it is added to the remote offset of every range.
    pub fn remote_offset(self, remote_offset: u64) -> Self {
        Self { remote_offset, ..self }
    }

    /// Called with the bytes done and the bytes in all.
    pub fn on_progress(self, on_progress: impl FnMut(usize, usize) + Send + 'a) -> Self {
        Self { on_progress: Some(Box::new(on_progress)), ..self }
    }

    /// Sends a copy of `data` as an ordinary message with this tag, once every byte has been read or written. A transfer that
    /// fails sends no such notice. If the future is dropped, the notice may not be sent even though every byte has moved. The call fails
    /// if the notice cannot be sent.
    pub fn notify(self, data: impl AsRef<[u8]>, tag: u64) -> Self {
        Self { notice: Some((Bytes::copy_from_slice(data.as_ref()), tag)), ..self }
    }

    fn whole(&self, len: usize) -> Ranges {
        Ranges::whole(self.remote_offset, len)
    }

    fn batch(&self, token: &Token, len: usize, ranges: impl IntoIterator<Item = TransferRange>) -> Result<Ranges> {
        let shifted = ranges.into_iter().map(|range| TransferRange {
            remote_offset: range.remote_offset.saturating_add(self.remote_offset),
            ..range
        });
        Ranges::batch(shifted, token.size(), len)
    }
}

impl fmt::Debug for TransferOptions<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("TransferOptions").field("remote_offset", &self.remote_offset).finish_non_exhaustive()
    }
}

/// The caller's end of a transfer.
enum CallerMemory<'a> {
    Target(&'a mut [u8]),
    Source(&'a [u8]),
    RegionTarget(&'a mut Region),
    RegionSource(&'a RegionSlice),
}

impl CallerMemory<'_> {
    async fn lend(&mut self) -> Result<Local> {
        Ok(match self {
            Self::Target(_) => Local::StagedRead,
            Self::Source(_) => Local::StagedWrite,
            Self::RegionSource(source) => Local::WriteFrom(source.span()),
            Self::RegionTarget(target) => {
                target.check_unlent()?;
                target.wait_for_writers().await;
                Local::ReadInto(target.target()?)
            }
        })
    }

    fn copy(&mut self, offset: usize, staged: Staged<'_>) {
        match (self, staged) {
            (Self::Target(target), Staged::ToEmpty(bytes)) => {
                _ = VolatileSliceMut::from(&mut **target).skip(offset).fill(bytes)
            }
            (Self::Source(source), Staged::ToFill(mut buffer)) => {
                _ = buffer.fill(VolatileSlice::from(*source).skip(offset))
            }
            _ => {}
        }
    }
}

impl Connection {
    /// Fills `target` from the peer's memory, through a copy. Dropping the future cancels the rest.
    pub async fn read(&self, token: &Token, target: &mut [u8], options: TransferOptions<'_>) -> Result<()> {
        self.transfer(token, options.whole(target.len()), CallerMemory::Target(target), options).await
    }

    /// Fills a region from the peer's memory, with no staging copy. To read into a part of one, [split](Region::split_to) that off.
    ///
    /// Dropping the future cancels the rest. The region is [being written](Region::writable) until what was in flight has
    /// come, and a new read waits for that by itself.
    pub async fn read_zero_copy(&self, token: &Token, target: &mut Region, options: TransferOptions<'_>) -> Result<()> {
        self.transfer(token, options.whole(target.len()), CallerMemory::RegionTarget(target), options).await
    }

    /// Returns once the bytes are in the peer's memory. Dropping the future cancels the rest.
    pub async fn write(&self, token: &Token, source: &[u8], options: TransferOptions<'_>) -> Result<()> {
        self.transfer(token, options.whole(source.len()), CallerMemory::Source(source), options).await
    }

    /// As [`write`](Self::write), with no staging copy. Dropping the future cancels the rest, and the slice's region can be written
    /// again once what was in flight has left.
    pub async fn write_zero_copy(
        &self,
        token: &Token,
        source: &RegionSlice,
        options: TransferOptions<'_>,
    ) -> Result<()> {
        self.transfer(token, options.whole(source.len()), CallerMemory::RegionSource(source), options).await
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
        self.transfer(token, options.batch(token, target.len(), ranges)?, CallerMemory::Target(target), options).await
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
        self.transfer(token, ranges, CallerMemory::RegionTarget(target), options).await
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
        self.transfer(token, options.batch(token, source.len(), ranges)?, CallerMemory::Source(source), options).await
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
        self.transfer(token, ranges, CallerMemory::RegionSource(source), options).await
    }

    async fn transfer(
        &self,
        token: &Token,
        ranges: Ranges,
        memory: CallerMemory<'_>,
        mut options: TransferOptions<'_>,
    ) -> Result<()> {
        let Some((data, tag)) = options.notice.take() else {
            return self.move_bytes(token, ranges, memory, options).await;
        };
        self.0.unsent_notices.send_modify(|count| *count += 1);
        scopeguard::defer!(self.0.unsent_notices.send_modify(|count| *count -= 1););
        self.0.runtime.with_engine(|engine| engine.connection(self.0.id)?.check_send(data.len(), tag))??;
        self.move_bytes(token, ranges, memory, options).await?;
        let explain = |error: Error| {
            error.reworded(error.kind(), format!("every byte has moved, but the notice was not sent: {error}"))
        };
        self.send_tagged(data, tag).await.map_err(explain)
    }

    async fn move_bytes(
        &self,
        token: &Token,
        ranges: Ranges,
        mut memory: CallerMemory<'_>,
        mut options: TransferOptions<'_>,
    ) -> Result<()> {
        let (inner, local) = (&*self.0, memory.lend().await?);
        let start = |connection: &mut connection::Connection| {
            Result::Ok((connection.is_transferring(), connection.start_transfer(token, local, ranges)?))
        };
        let (has_company, handle) = inner.runtime.driver().lock()?.connection_mut(inner.id).and_then(start)?;
        let subject = Subject::Transfer(inner.id, handle);
        let signal = inner.runtime.subscribe(subject);
        let mut is_over = scopeguard::guard(false, |is_over| {
            inner.runtime.unsubscribe(subject);
            if !is_over {
                inner.update(|connection, _| connection.forget_transfer(handle)).ok();
            }
        });
        // Transfers that are started together then share their pages.
        if has_company {
            yield_now().await;
        }
        let mut reported = 0;
        loop {
            let mut attempt = |engine: &mut Engine| {
                let copy = |offset, staged: Staged<'_>| memory.copy(offset, staged);
                engine.update(inner.id, |connection, _| connection.copy_staged(handle, copy))?;
                Ok(engine.connection_mut(inner.id)?.take_report(Some(handle)))
            };
            let report = inner.runtime.until(&signal, || inner.runtime.with_engine(&mut attempt)?).await?;
            if let Some(on_progress) = options.on_progress.as_mut().filter(|_| report.done > reported) {
                on_progress(report.done, report.total);
                reported = report.done;
            }
            if let Some(outcome) = report.outcome {
                *is_over = true;
                return outcome;
            }
        }
    }
}
