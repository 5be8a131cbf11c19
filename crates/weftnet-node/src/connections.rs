//! A connection's messages and state.

use std::sync::Arc;

use napi::bindgen_prelude::Buffer;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{Connection, Outgoing, PageCursor, Streams};
use weftnet::{Error, ErrorKind, WaitingFor};

use crate::boundary::{ExternalBuffer, View};
use crate::layout::{Overflow, bytes_taken};
use crate::manager::Manager;
use crate::values::{Address, Failure, OrThrow, id, member_name};

#[napi(object, object_from_js = false)]
pub struct Description {
    pub id: String,
    pub transport: String,
    pub local_address: Address,
    pub remote_address: Address,
    pub peer_metadata: Buffer,
    pub peer_certificate: Option<Buffer>,
    pub sends: bool,
    pub receives: bool,
    pub sends_from_shared_pool: bool,
    /// Whether the peer reads staged bytes where they lie.
    pub shares_memory: bool,
    pub max_message_size: f64,
    pub window: f64,
    pub member: Option<String>,
    /// The random name of the listener that has accepted it.
    pub listener: String,
}

#[napi(object)]
pub struct RailStats {
    pub remote_address: Address,
    pub up: bool,
    pub transport: String,
    pub redials: f64,
    pub bytes_sent: f64,
    pub bytes_received: f64,
}

#[napi(object)]
pub struct RailChange {
    pub index: u32,
    pub up: bool,
}

#[napi(object, object_from_js = false)]
pub struct ConnectionStats {
    pub messages_sent: f64,
    pub messages_received: f64,
    pub messages_acknowledged: f64,
    pub bytes_sent: f64,
    pub bytes_received: f64,
    pub send_stalls: f64,
    /// Of those that are still in the engine.
    pub unread_bytes: f64,
    #[napi(ts_type = "'reader' | 'buffers' | 'link'")]
    pub waiting_for: Option<&'static str>,
    pub silent_ms: f64,
    pub rails: Vec<RailStats>,
}

/// The calls about a connection as a whole.
#[napi]
pub struct Connections(pub(crate) Arc<Manager>);

#[napi]
impl Connections {
    /// JavaScript calls this first, and `release` last.
    #[napi(catch_unwind)]
    pub fn describe(&self, env: Env, connection: f64) -> Result<Description> {
        let shared = self.0.remember(connection).or_throw(&env)?;
        let (description, shares_memory) =
            ((*shared.description).clone(), Streams(&mut shared.lock()).can_lend_files());
        Ok(Description {
            id: description.id,
            transport: description.transport,
            local_address: (&description.local).into(),
            remote_address: (&description.remote).into(),
            peer_metadata: description.peer_metadata.into(),
            peer_certificate: description.peer_certificate.map(Into::into),
            sends: description.sends,
            receives: description.receives,
            sends_from_shared_pool: description.sends_from_shared_pool,
            shares_memory,
            max_message_size: description.max_message as f64,
            window: description.window as f64,
            member: description.member.map(|member| member_name(member.id)),
            listener: description.listener.to_string(),
        })
    }

    /// The words that `CursorWord` names.
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer | null")]
    pub fn page_cursor(&self, env: Env, connection: f64) -> Result<Option<ExternalBuffer>> {
        let Ok(Some((cursor, _))) = self.0.query(connection, |connection| connection.page_cursor()) else {
            return Ok(None);
        };
        // SAFETY: the `Arc` keeps the words, which are atomics and so may be written through a shared reference.
        unsafe { ExternalBuffer::new(&env, Arc::as_ptr(&cursor).cast_mut().cast(), size_of::<PageCursor>(), cursor) }
            .map(Some)
    }

    /// Up to so many of the first bytes of the send pool that the cursor points into.
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer | null")]
    pub fn send_pool(&self, env: Env, connection: f64, bytes: f64) -> Result<Option<ExternalBuffer>> {
        let Ok(Some((_, memory))) = self.0.query(connection, |connection| connection.page_cursor()) else {
            return Ok(None);
        };
        // SAFETY: this is a send pool, whose buffers Rust only copies to and from.
        unsafe { ExternalBuffer::of(&env, memory, bytes as usize) }.map(Some)
    }

    /// Sends a gathered message, or the rest of one if some bytes were `taken` before. Returns as `FastCalls::send` does.
    #[napi(catch_unwind)]
    pub fn send_parts(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Array<Uint8Array>")] parts: Vec<View>,
        tag: f64,
        overflow: Overflow,
        taken: f64,
    ) -> Result<f64> {
        // SAFETY: the engine copies the bytes, and runs no JavaScript.
        let parts: Vec<_> = parts.iter().map(|part| unsafe { part.bytes() }).collect();
        let message = Outgoing::new(&parts, tag as u64, overflow.into(), (taken >= 0.0).then_some(taken as usize));
        self.0.with(connection, |shared| shared.send(message)).flatten().map(bytes_taken).or_throw(&env)
    }

    #[napi(catch_unwind)]
    pub fn cancel_send(&self, connection: f64) {
        self.0.update(connection, |connection| connection.cancel_send()).ok();
    }

    #[napi(catch_unwind)]
    pub fn trim(&self, connection: f64) {
        self.0.update(connection, Connection::trim).ok();
    }

    #[napi(catch_unwind)]
    pub fn failure(&self, connection: f64) -> Option<Failure> {
        self.0.query(connection, |connection| connection.failure()).ok()?.map(Failure::from)
    }

    #[napi(catch_unwind)]
    pub fn check_lost_send(&self, connection: f64) -> Option<Failure> {
        self.0.query(connection, Connection::check_lost_send).ok()?.map(Failure::from)
    }

    #[napi(catch_unwind)]
    pub fn bytes_sent(&self, env: Env, connection: f64) -> Result<f64> {
        let [(_, bytes_sent), _] = self.0.with(connection, |shared| shared.traffic()).or_throw(&env)?;
        Ok(bytes_sent as f64)
    }

    #[napi(catch_unwind)]
    pub fn stats(&self, env: Env, connection: f64) -> Result<ConnectionStats> {
        let stats = self.0.with(connection, |shared| shared.stats()).or_throw(&env)?;
        let rail = |rail: &weftnet::RailStats| RailStats {
            remote_address: (&rail.remote_address).into(),
            up: rail.up,
            transport: rail.transport.clone(),
            redials: rail.redials as f64,
            bytes_sent: rail.bytes_sent as f64,
            bytes_received: rail.bytes_received as f64,
        };
        Ok(ConnectionStats {
            messages_sent: stats.messages_sent as f64,
            messages_received: stats.messages_received as f64,
            messages_acknowledged: stats.messages_acknowledged as f64,
            bytes_sent: stats.bytes_sent as f64,
            bytes_received: stats.bytes_received as f64,
            send_stalls: stats.send_stalls as f64,
            unread_bytes: stats.unread_bytes as f64,
            waiting_for: stats.waiting_for.map(|cause| match cause {
                WaitingFor::Reader => "reader",
                WaitingFor::Buffers => "buffers",
                _ => "link",
            }),
            silent_ms: stats.silent_for.as_millis() as f64,
            rails: stats.rails.iter().map(rail).collect(),
        })
    }

    /// Whether a redial has found another listener at the address of one of its rails.
    #[napi(catch_unwind)]
    pub fn has_foreign_rail(&self, connection: f64) -> bool {
        self.0.query(connection, |connection| connection.has_foreign_rail).unwrap_or(false)
    }

    #[napi(catch_unwind)]
    pub fn take_rail_change(&self, connection: f64) -> Option<RailChange> {
        let change = self.0.query(connection, Connection::take_rail_change).ok()??;
        Some(RailChange { index: change.index as u32, up: change.up })
    }

    /// Returns how many messages have been sent.
    #[napi(catch_unwind)]
    pub fn flush(&self, connection: f64) -> f64 {
        self.0.update(connection, |connection| connection.flush()).unwrap_or(0) as f64
    }

    #[napi(catch_unwind)]
    pub fn end(&self, connection: f64) {
        self.0.update(connection, |connection| connection.end()).ok();
    }

    #[napi(catch_unwind)]
    pub fn stop_reading(&self, connection: f64) {
        self.0.update(connection, |connection| connection.stop_reading()).ok();
    }

    #[napi(catch_unwind)]
    pub fn destroy(&self, connection: f64) {
        self.0
            .with(connection, |shared| shared.destroy(Error::new(ErrorKind::Closed, "the connection was destroyed")))
            .ok();
    }

    #[napi(catch_unwind)]
    pub fn release(&self, connection: f64) {
        self.0.forget(connection);
        self.0.engine.control.update(|control| control.release(id(connection))).ok();
    }
}
