//! A connection's messages and state.

use std::sync::Arc;

use napi::bindgen_prelude::Buffer;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{Connection, Outgoing, PageCursor, Poller};
use weftnet::{Error, ErrorKind};

use crate::boundary::{Lent, View};
use crate::core::Core;
use crate::hot::{spill, taken};
use crate::opening::member_name;
use crate::values::{Address, Failure, OrThrow, id};

#[napi(object, object_from_js = false)]
pub struct Description {
    pub local_address: Address,
    pub remote_address: Address,
    pub peer_metadata: Buffer,
    pub sends: bool,
    pub receives: bool,
    pub sends_from_shared_pool: bool,
    pub max_message_size: f64,
    pub window: f64,
    pub member: Option<String>,
}

#[napi(object)]
pub struct RailStats {
    pub remote_address: Address,
    pub up: bool,
    pub bytes_sent: f64,
    pub bytes_received: f64,
}

#[napi(object)]
pub struct ConnectionStats {
    pub messages_sent: f64,
    pub messages_received: f64,
    pub messages_acknowledged: f64,
    pub bytes_sent: f64,
    pub bytes_received: f64,
    pub send_stalls: f64,
    pub rails: Vec<RailStats>,
}

#[napi(object)]
pub struct Progress {
    pub count: f64,
    pub round_trip_ms: f64,
}

#[napi]
impl Core {
    #[napi(catch_unwind)]
    pub fn progress(&self, connection: f64) -> Progress {
        let it = self.inspect(|engine| engine.progress(id(connection))).unwrap_or_default();
        Progress { count: it.count as f64, round_trip_ms: it.round_trip.as_secs_f64() * 1e3 }
    }

    #[napi(catch_unwind)]
    pub fn describe(&self, env: Env, connection: f64) -> Result<Description> {
        let it = self.query(connection, |it| it.description().clone()).or_throw(&env)?;
        Ok(Description {
            local_address: (&it.local).into(),
            remote_address: (&it.remote).into(),
            peer_metadata: it.peer_metadata.into(),
            sends: it.sends,
            receives: it.receives,
            sends_from_shared_pool: it.sends_from_shared_pool,
            max_message_size: it.max_message as f64,
            window: it.window as f64,
            member: it.member.map(|member| member_name(member.id)),
        })
    }

    /// The lane's three words.
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer | null")]
    pub fn lane(&self, env: Env, connection: f64) -> Result<Option<Lent>> {
        let Ok(Some((lane, _))) = self.query(connection, |it| it.page_cursor()) else { return Ok(None) };
        // SAFETY: the `Arc` keeps the words, which are atomics and so may be written through a shared reference.
        unsafe { Lent::new(&env, Arc::as_ptr(&lane).cast_mut().cast(), size_of::<PageCursor>(), lane) }.map(Some)
    }

    /// Up to so many of the first bytes of the send pool that the lane points into.
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer | null")]
    pub fn pages(&self, env: Env, connection: f64, bytes: f64) -> Result<Option<Lent>> {
        let Ok(Some((_, memory))) = self.query(connection, |it| it.page_cursor()) else { return Ok(None) };
        // SAFETY: this is a send pool, whose buffers Rust only copies to and from.
        unsafe { Lent::of(&env, memory, bytes as usize) }.map(Some)
    }

    /// Sends a gathered message, or with `from` not negative, the rest of one. Returns as `Hot::send` does.
    #[napi(catch_unwind)]
    pub fn send_parts(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Array<Uint8Array>")] parts: Vec<View>,
        tag: f64,
        mode: u32,
        from: f64,
    ) -> Result<f64> {
        // SAFETY: the engine copies the bytes, and runs no JavaScript.
        let parts: Vec<_> = parts.iter().map(|part| unsafe { part.bytes() }).collect();
        let message = Outgoing {
            parts: &parts,
            tag: tag as u64,
            overflow: spill(mode),
            taken: (from >= 0.0).then_some(from as usize),
        };
        self.change(|engine| engine.send(id(connection), message)).flatten().map(taken).or_throw(&env)
    }

    #[napi(catch_unwind)]
    pub fn withdraw(&self, connection: f64) {
        self.update(connection, |it, _| it.cancel_send()).ok();
    }

    #[napi(catch_unwind)]
    pub fn trim(&self, connection: f64) {
        self.change(|engine| engine.trim(id(connection), Poller::Writer)).ok();
    }

    #[napi(catch_unwind)]
    pub fn failure(&self, connection: f64) -> Option<Failure> {
        self.query(connection, |it| it.failure()).ok()?.map(Failure::from)
    }

    #[napi(catch_unwind)]
    pub fn refusal(&self, connection: f64) -> Option<Failure> {
        self.query(connection, Connection::refusal).ok()?.map(Failure::from)
    }

    #[napi(catch_unwind)]
    pub fn stats(&self, env: Env, connection: f64) -> Result<ConnectionStats> {
        let it = self.query(connection, Connection::stats).or_throw(&env)?;
        let rail = |rail: &weftnet::RailStats| RailStats {
            remote_address: (&rail.remote_address).into(),
            up: rail.up,
            bytes_sent: rail.bytes_sent as f64,
            bytes_received: rail.bytes_received as f64,
        };
        Ok(ConnectionStats {
            messages_sent: it.messages_sent as f64,
            messages_received: it.messages_received as f64,
            messages_acknowledged: it.messages_acknowledged as f64,
            bytes_sent: it.bytes_sent as f64,
            bytes_received: it.bytes_received as f64,
            send_stalls: it.send_stalls as f64,
            rails: it.rails.iter().map(rail).collect(),
        })
    }

    /// Returns how many messages have been sent.
    #[napi(catch_unwind)]
    pub fn flush(&self, connection: f64) -> f64 {
        self.update(connection, |it, _| it.flush()).unwrap_or(0) as f64
    }

    #[napi(catch_unwind)]
    pub fn end(&self, connection: f64) {
        self.update(connection, |it, _| it.end()).ok();
    }

    #[napi(catch_unwind)]
    pub fn stop_reading(&self, connection: f64) {
        self.update(connection, |it, _| it.stop_reading()).ok();
    }

    #[napi(catch_unwind)]
    pub fn destroy(&self, connection: f64) {
        self.change(|engine| {
            engine.destroy(id(connection), Error::new(ErrorKind::Closed, "the connection was destroyed"))
        })
        .ok();
    }

    #[napi(catch_unwind)]
    pub fn release(&self, connection: f64) {
        self.inspect(|engine| engine.release(id(connection))).ok();
    }
}
