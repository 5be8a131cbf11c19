//! Exposures, and reads and writes of the peer's memory.

use std::sync::Arc;

use crate::boundary::{TokenArgument, View};
use crate::manager::Manager;
use crate::memory::RegionMemory;
use crate::values::{Failure, OrThrow};
use napi::bindgen_prelude::Buffer;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{Connection, Exposable, Local, Ranges, RemoteMemory, Staged, VolatileSlice};
use weftnet::{Access, TransferRange};

#[napi(object)]
pub struct TokenInfo {
    pub byte_length: f64,
    pub reads: bool,
    pub writes: bool,
}

#[napi(catch_unwind)]
pub fn describe_token(env: Env, #[napi(ts_arg_type = "Uint8Array")] token: TokenArgument) -> Result<TokenInfo> {
    let token = token.0.or_throw(&env)?;
    Ok(TokenInfo {
        byte_length: token.size() as f64,
        reads: token.access() != Access::Write,
        writes: token.access() != Access::Read,
    })
}

#[napi]
pub enum TransferState {
    Running,
    Succeeded,
    Failed,
}

/// An object for each report would cost more than a small transfer does.
#[napi(object)]
#[derive(Default)]
pub struct TransferReports {
    /// Four for each report: the transfer's handle, its `TransferState`, its bytes done, and its bytes in all.
    pub numbers: Vec<f64>,
    /// One for each report of a failure, in order.
    pub failures: Vec<Failure>,
}

/// The list has three `f64`s for each range: its remote offset, its local offset and its length.
fn ranges_in(list: VolatileSlice<'_>) -> impl Iterator<Item = TransferRange> {
    let number = move |index: usize| list.read_at(8 * index).map_or(0, |bytes| f64::from_ne_bytes(bytes) as u64);
    (0..list.len() / 8).step_by(3).map(move |first| TransferRange {
        remote_offset: number(first),
        local_offset: number(first + 1) as usize,
        len: number(first + 2) as usize,
    })
}

/// The calls about remote memory.
#[napi]
pub struct Remote(pub(crate) Arc<Manager>);

#[napi]
impl Remote {
    #[napi(catch_unwind)]
    pub fn expose(
        &self,
        env: Env,
        connection: f64,
        region: &RegionMemory,
        #[napi(ts_arg_type = "Uint8Array")] view: View,
        reads: bool,
        writes: bool,
    ) -> Result<Buffer> {
        let access = if reads && writes {
            Access::ReadWrite
        } else if writes {
            Access::Write
        } else {
            Access::Read
        };
        let expose = |target| {
            self.0
                .update(connection, |connection| RemoteMemory(connection).expose(Exposable::Writable(target, access)))?
        };
        Ok(self.0.target(&env, region, &view).and_then(expose).or_throw(&env)?.to_bytes().to_vec().into())
    }

    /// Begins to revoke, if it has not, and returns whether that is over.
    #[napi(catch_unwind)]
    pub fn revoke(&self, connection: f64, #[napi(ts_arg_type = "Uint8Array")] token: TokenArgument) -> bool {
        let Ok(token) = token.0 else { return true };
        self.0
            .update(connection, |connection| {
                RemoteMemory(connection).revoke(&token);
                !RemoteMemory(connection).is_exposed(&token)
            })
            .unwrap_or(true)
    }

    #[napi(catch_unwind)]
    pub fn revocations_ended(&self, connection: f64) -> f64 {
        self.0.query(connection, |connection| RemoteMemory(connection).revocations_ended()).unwrap_or(0) as f64
    }

    /// Without a region, the view's bytes go through `copyStaged`. Without `ranges`, all of them move. With `is_deferred`, nothing is sent
    /// before `advanceTransfers`.
    #[napi(catch_unwind)]
    #[allow(clippy::too_many_arguments)]
    pub fn start_transfer(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Uint8Array")] token: TokenArgument,
        is_write: bool,
        is_deferred: bool,
        remote_offset: f64,
        #[napi(ts_arg_type = "Uint8Array")] view: View,
        region: Option<&RegionMemory>,
        #[napi(ts_arg_type = "Uint8Array | undefined")] ranges: Option<View>,
    ) -> Result<f64> {
        let start = || {
            let token = token.0?;
            let ranges = match ranges {
                // SAFETY: no JavaScript has run since the call began, and none runs before the ranges have been copied.
                Some(list) => Ranges::batch(ranges_in(unsafe { list.bytes() }), token.size(), view.size())?,
                None => Ranges::whole(remote_offset as u64, view.size()),
            };
            let target = region.map(|region| self.0.target(&env, region, &view)).transpose()?;
            let local = match (target, is_write) {
                (Some(target), true) => Local::WriteFrom(target.freeze()),
                (Some(target), false) => Local::ReadInto(target),
                (None, true) => Local::StagedWrite,
                (None, false) => Local::StagedRead,
            };
            if is_deferred {
                self.0.query(connection, |connection| RemoteMemory(connection).start_transfer(&token, local, ranges))?
            } else {
                self.0
                    .update(connection, |connection| RemoteMemory(connection).start_transfer(&token, local, ranges))?
            }
        };
        Ok(start().or_throw(&env)? as f64)
    }

    /// `advanceTransfers` must follow.
    #[napi(catch_unwind)]
    pub fn copy_staged(&self, connection: f64, handle: f64, #[napi(ts_arg_type = "Uint8Array")] mut view: View) {
        // SAFETY: the engine runs no JavaScript.
        let copy = |offset: usize, staged: Staged<'_>| unsafe {
            match staged {
                Staged::ToFill(mut buffer) => buffer.fill(view.bytes().skip(offset)),
                Staged::ToEmpty(bytes) => view.bytes_mut().skip(offset).fill(bytes),
            };
        };
        self.0.query(connection, |connection| RemoteMemory(connection).copy_staged(handle as u64, copy)).ok();
    }

    #[napi(catch_unwind)]
    pub fn advance_transfers(&self, connection: f64) {
        self.0.update(connection, |_| ()).ok();
    }

    /// Throws what a send of such a message would.
    #[napi(catch_unwind)]
    pub fn check_send(&self, env: Env, connection: f64, len: f64, tag: f64) -> Result<()> {
        self.0.query(connection, |connection| connection.check_send(len as usize, tag as u64)).flatten().or_throw(&env)
    }

    #[napi(catch_unwind)]
    pub fn cancel_transfer(&self, connection: f64, handle: f64) {
        self.0.update(connection, |connection| RemoteMemory(connection).cancel_transfer(handle as u64)).ok();
    }

    #[napi(catch_unwind)]
    pub fn take_reports(&self, connection: f64) -> TransferReports {
        let mut all = TransferReports::default();
        let take_all = |connection: &mut Connection| {
            while let Some(report) = RemoteMemory(connection).take_report(None) {
                let state = match report.outcome {
                    None => TransferState::Running,
                    Some(Ok(())) => TransferState::Succeeded,
                    Some(Err(error)) => {
                        all.failures.push(error.into());
                        TransferState::Failed
                    }
                };
                all.numbers.extend([
                    report.handle as f64,
                    f64::from(state as u8),
                    report.done as f64,
                    report.total as f64,
                ]);
            }
        };
        self.0.query(connection, take_all).ok();
        all
    }
}
