//! Sending on a connection's streams, for calls and topics.

use std::sync::Arc;

use napi::bindgen_prelude::ClassInstance;
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{self, Part, Span, StreamMessage};

use crate::boundary::View;
use crate::manager::Manager;
use crate::memory::RegionMemory;
use crate::values::OrThrow;

fn message(stream: u32, tag: f64, ticket: f64) -> StreamMessage {
    StreamMessage { stream, tag: tag as u64, ticket: ticket as u64 }
}

/// Memory that is reused for large messages on their way out.
#[napi]
pub struct Staging(Arc<internals::Staging>);

#[napi]
impl Staging {
    /// Copies the parts as one message.
    #[napi(catch_unwind)]
    pub fn stage(
        &self,
        env: Env,
        #[napi(ts_arg_type = "readonly Uint8Array[]")] parts: Vec<View>,
    ) -> Result<StagedMessage> {
        // SAFETY: staging copies the bytes, and runs no JavaScript.
        let parts: Vec<_> = parts.iter().map(|part| Part::Copied(unsafe { part.bytes() })).collect();
        self.0.stage(&parts).map(StagedMessage).or_throw(&env)
    }

    /// Gives its memory and descriptors back without waiting for the garbage collector. What has been staged stays.
    #[napi(catch_unwind)]
    pub fn free(&mut self) {
        self.0 = Arc::default();
    }
}

/// A message that any number of connections can send with no further copy.
#[napi]
pub struct StagedMessage(Vec<Span>);

#[napi]
impl StagedMessage {
    #[napi(catch_unwind)]
    pub fn copy_to(&self, #[napi(ts_arg_type = "Uint8Array")] mut target: View) {
        // SAFETY: no JavaScript runs in this call.
        self.0.iter().fold(0, |at, span| at + unsafe { target.bytes_mut() }.skip(at).fill(span.as_volatile()));
    }

    /// Its memory is reused once the connections that were given it are done with it.
    #[napi(catch_unwind)]
    pub fn free(&mut self) {
        self.0.clear();
    }
}

/// The crate's `StreamNews` describes each field.
#[napi(object, object_from_js = false)]
pub struct StreamNews {
    pub done: Vec<f64>,
    pub starved: Vec<f64>,
}

/// The calls about a connection's streams.
#[napi]
pub struct Streams(pub(crate) Arc<Manager>);

#[napi]
impl Streams {
    /// With `in_files`, each peer on this host that is sent any of it can read all of it.
    #[napi(catch_unwind)]
    pub fn open_staging(&self, in_files: bool) -> Staging {
        Staging(self.0.engine.open_staging(in_files))
    }

    /// Copies a message of less than `Size.LargeMessage` bytes. Returns whether it has left.
    #[napi(catch_unwind)]
    pub fn send_small(
        &self,
        env: Env,
        connection: f64,
        stream: u32,
        tag: f64,
        ticket: f64,
        #[napi(ts_arg_type = "readonly Uint8Array[]")] parts: Vec<View>,
    ) -> Result<bool> {
        // SAFETY: the engine copies the bytes, and runs no JavaScript.
        let parts: Vec<_> = parts.iter().map(|part| unsafe { part.bytes() }).collect();
        let sent = self.0.with(connection, |shared| shared.send_on_stream(message(stream, tag, ticket), &parts));
        sent.flatten().or_throw(&env)
    }

    /// Queues a message. If it is not staged, its bytes follow through `supply`.
    #[napi(catch_unwind)]
    #[allow(clippy::too_many_arguments, reason = "an object would cost a look-up for each field")]
    pub fn send_large(
        &self,
        env: Env,
        connection: f64,
        stream: u32,
        tag: f64,
        ticket: f64,
        len: f64,
        staged: Option<&StagedMessage>,
    ) -> Result<()> {
        let (message, spans) = (message(stream, tag, ticket), staged.map_or_else(Vec::new, |staged| staged.0.clone()));
        self.0
            .update(connection, |connection| internals::Streams(connection).queue_large(message, len as usize, spans))
            .flatten()
            .or_throw(&env)
    }

    /// Gives a starved message its next bytes. A view without a region is copied.
    #[napi(catch_unwind)]
    pub fn supply(
        &self,
        env: Env,
        connection: f64,
        ticket: f64,
        staging: &Staging,
        #[napi(ts_arg_type = "Array<RegionMemory | undefined>")] regions: Vec<Option<ClassInstance<RegionMemory>>>,
        #[napi(ts_arg_type = "Array<Uint8Array>")] views: Vec<View>,
    ) -> Result<()> {
        // SAFETY: staging copies the bytes, and runs no JavaScript.
        let spans = unsafe { self.0.parts(&env, &regions, &views) }.and_then(|parts| staging.0.stage(&parts));
        spans
            .and_then(|spans| {
                self.0.update(connection, |connection| internals::Streams(connection).supply(ticket as u64, spans))
            })
            .or_throw(&env)
    }

    /// Withdraws what has not wholly left on a stream. Returns the oldest such message's ticket.
    #[napi(catch_unwind)]
    pub fn cancel_stream(&self, connection: f64, stream: u32) -> Option<f64> {
        Some(self.0.update(connection, |connection| internals::Streams(connection).cancel(stream)).ok()?? as f64)
    }

    #[napi(catch_unwind)]
    pub fn first_unsent(&self, connection: f64, stream: u32) -> Option<f64> {
        Some(self.0.query(connection, |connection| internals::Streams(connection).first_unsent(stream)).ok()?? as f64)
    }

    #[napi(catch_unwind)]
    pub fn take_stream_news(&self, connection: f64) -> StreamNews {
        let news =
            self.0.query(connection, |connection| internals::Streams(connection).take_news()).unwrap_or_default();
        let [done, starved] = [news.done, news.starved].map(|tickets| tickets.iter().map(|it| *it as f64).collect());
        StreamNews { done, starved }
    }
}
