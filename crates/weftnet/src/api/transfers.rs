//! Takes a read or a write of the peer's memory from its start to its outcome.

use std::fmt;

use bytes::Bytes;

use super::Connection;
use crate::connection::{Local, Ranges, RemoteMemory, Staged};
use crate::memory::{VolatileSlice, VolatileSliceMut};
use crate::progress::yield_now;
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

    pub(super) fn whole(&self, len: usize) -> Ranges {
        Ranges::whole(self.remote_offset, len)
    }

    pub(super) fn batch(
        &self,
        token: &Token,
        len: usize,
        ranges: impl IntoIterator<Item = TransferRange>,
    ) -> Result<Ranges> {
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
pub(super) enum CallerMemory<'a> {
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

pub(super) async fn transfer(
    connection: &Connection,
    token: &Token,
    ranges: Ranges,
    memory: CallerMemory<'_>,
    mut options: TransferOptions<'_>,
) -> Result<()> {
    let Some((data, tag)) = options.notice.take() else {
        return move_bytes(connection, token, ranges, memory, options).await;
    };
    connection.0.unsent_notices.send_modify(|count| *count += 1);
    scopeguard::defer!(connection.0.unsent_notices.send_modify(|count| *count -= 1););
    connection.0.check_unsplit()?;
    connection.0.shared.lock().check_send(data.len(), tag)?;
    move_bytes(connection, token, ranges, memory, options).await?;
    let explain = |error: Error| {
        error.reworded(error.kind(), format!("every byte has moved, but the notice was not sent: {error}"))
    };
    connection.send_tagged(data, tag).await.map_err(explain)
}

async fn move_bytes(
    connection: &Connection,
    token: &Token,
    ranges: Ranges,
    mut memory: CallerMemory<'_>,
    mut options: TransferOptions<'_>,
) -> Result<()> {
    let (shared, local) = (&*connection.0.shared, memory.lend().await?);
    let start = |mut remote: RemoteMemory<'_>| {
        Result::<_>::Ok((remote.is_transferring(), remote.start_transfer(token, local, ranges)?))
    };
    let (has_company, handle) = start(RemoteMemory(&mut shared.lock()))?;
    let signal = shared.watch_transfer(handle);
    let mut is_over = scopeguard::guard(false, |is_over| {
        shared.unwatch_transfer(handle);
        if !is_over {
            shared.update(|connection| RemoteMemory(connection).forget_transfer(handle));
        }
    });
    // Transfers that are started together then share their pages.
    if has_company {
        yield_now().await;
    }
    let mut reported = 0;
    loop {
        let attempt = || {
            let copy = |offset, staged: Staged<'_>| memory.copy(offset, staged);
            shared.update(|connection| RemoteMemory(connection).copy_staged(handle, copy));
            RemoteMemory(&mut shared.lock()).take_report(Some(handle))
        };
        let report = shared.until(&signal, attempt).await;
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
