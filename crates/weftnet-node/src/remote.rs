//! Exposures, and reads and writes of the peer's memory.

use crate::boundary::View;
use crate::core::Core;
use crate::memory::RegionMemory;
use crate::values::{Failure, OrThrow, id};
use napi::bindgen_prelude::Buffer;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{Direction, Engine, Local, Span};
use weftnet::{Access, Token};

#[napi(object)]
pub struct TokenInfo {
    pub byte_length: f64,
    pub reads: bool,
    pub writes: bool,
}

#[napi(catch_unwind)]
pub fn describe_token(env: Env, #[napi(ts_arg_type = "Uint8Array")] token: View) -> Result<TokenInfo> {
    let token = Token::from_bytes(token.bytes()).or_throw(&env)?;
    Ok(TokenInfo {
        byte_length: token.size() as f64,
        reads: token.access() != Access::Write,
        writes: token.access() != Access::Read,
    })
}

#[napi(object)]
pub struct TransferReport {
    pub handle: f64,
    pub done: f64,
    pub is_over: bool,
    pub failure: Option<Failure>,
}

#[napi]
impl Core {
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
        let expose = |span| self.change(|engine| engine.expose(id(connection), span, access))?;
        Ok(self.span(&env, region, &view).and_then(expose).or_throw(&env)?.to_bytes().to_vec().into())
    }

    /// Begins to revoke, if it has not, and returns whether that is over.
    #[napi(catch_unwind)]
    pub fn revoke(&self, connection: f64, #[napi(ts_arg_type = "Uint8Array")] token: View) -> bool {
        let revoke = |engine: &mut Engine, token| {
            engine.revoke(id(connection), &token);
            !engine.is_exposed(id(connection), &token)
        };
        Token::from_bytes(token.bytes()).and_then(|token| self.change(|engine| revoke(engine, token))).unwrap_or(true)
    }

    #[napi(catch_unwind)]
    pub fn revocations_ended(&self, connection: f64) -> f64 {
        self.inspect(|engine| engine.revocations_ended(id(connection))).unwrap_or(0) as f64
    }

    /// Without a region, the view's bytes go through `copyStaged`.
    #[napi(catch_unwind)]
    #[allow(clippy::too_many_arguments)]
    pub fn start_transfer(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Uint8Array")] token: View,
        is_write: bool,
        remote_offset: f64,
        #[napi(ts_arg_type = "Uint8Array")] view: View,
        region: Option<&RegionMemory>,
    ) -> Result<f64> {
        let start = || {
            let token = Token::from_bytes(token.bytes())?;
            let local =
                region.map_or(Ok(Local::Staged(view.len)), |region| self.span(&env, region, &view).map(Local::Lent))?;
            let direction = if is_write { Direction::Write } else { Direction::Read };
            self.change(|engine| engine.start_transfer(id(connection), &token, direction, local, remote_offset as u64))?
        };
        Ok(start().or_throw(&env)? as f64)
    }

    #[napi(catch_unwind)]
    pub fn copy_staged(
        &self,
        connection: f64,
        handle: f64,
        is_write: bool,
        #[napi(ts_arg_type = "Uint8Array")] mut view: View,
    ) {
        let copy = |offset: usize, staged: &Span| {
            let rest = view.bytes_mut().get_mut(offset..).unwrap_or_default();
            _ = if is_write { staged.fill(rest) } else { staged.copy_to(rest) };
        };
        self.change(|engine| engine.copy_staged(id(connection), handle as u64, copy)).ok();
    }

    #[napi(catch_unwind)]
    pub fn cancel_transfer(&self, connection: f64, handle: f64) {
        self.change(|engine| engine.cancel_transfer(id(connection), handle as u64)).ok();
    }

    #[napi(catch_unwind)]
    pub fn take_report(&self, connection: f64) -> Option<TransferReport> {
        let (handle, report) = self.inspect(|engine| engine.take_report(id(connection), None)).ok()??;
        let (is_over, failure) =
            (report.outcome.is_some(), report.outcome.and_then(|outcome| outcome.err()).map(Failure::from));
        Some(TransferReport { handle: handle as f64, done: report.done as f64, is_over, failure })
    }
}
