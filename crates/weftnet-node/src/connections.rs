//! A connection's messages and state.

use std::sync::Arc;

use napi::bindgen_prelude::{Buffer, Either};
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::{Delivery, Engine, Lane, Sent, Spill};
use weftnet::{Error, ErrorKind};

use crate::boundary::{Lent, View};
use crate::core::{Core, Mailbox};
use crate::opening::member_name;
use crate::values::{Address, Failure, OrThrow, id};

/// A delivery up to this size is copied into the connection's slab. That is cheaper than an ArrayBuffer of its own.
const SLAB_BYTES: usize = 4096;

/// The kinds of delivery, as in `ts/mailbox.ts`.
const NOTHING: u64 = 0;
const NEEDS_SLAB: u64 = 1;
const RECORDS: u64 = 2;
const MESSAGE: u64 = 3;
const PLACED: u64 = 4;

#[napi(object, object_from_js = false)]
pub struct Description {
    pub local_address: Address,
    pub remote_address: Address,
    pub peer_metadata: Buffer,
    pub sends: bool,
    pub receives: bool,
    pub is_raw: bool,
    pub sends_from_shared_pool: bool,
    pub max_message_size: f64,
    pub member: Option<String>,
}

#[napi(object)]
pub struct Status {
    pub acknowledged: f64,
    pub loans_returned: f64,
    pub peer_ended: bool,
    pub peer_blocked: bool,
    pub end_acknowledged: bool,
    pub closed: bool,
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

fn spill(mode: u32) -> Spill {
    [Spill::Some, Spill::All].get(mode as usize).copied().unwrap_or(Spill::Always)
}

fn taken(sent: Sent) -> f64 {
    if let Sent::Bytes(len) = sent { len as f64 } else { -1.0 }
}

#[napi]
impl Core {
    #[napi(catch_unwind)]
    pub fn describe(&self, env: Env, connection: f64) -> Result<Description> {
        let it = self.inspect(|engine| engine.describe(id(connection))).flatten().or_throw(&env)?;
        Ok(Description {
            local_address: (&it.local).into(),
            remote_address: (&it.remote).into(),
            peer_metadata: it.peer_metadata.into(),
            sends: it.sends,
            receives: it.receives,
            is_raw: it.is_raw,
            sends_from_shared_pool: it.sends_from_shared_pool,
            max_message_size: it.max_message as f64,
            member: it.member.map(|member| member_name(member.id)),
        })
    }

    /// The lane's three words.
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer | null")]
    pub fn lane(&self, env: Env, connection: f64) -> Result<Option<Lent>> {
        let Ok(Some((lane, _))) = self.inspect(|engine| engine.lane(id(connection))) else { return Ok(None) };
        // SAFETY: the `Arc` keeps the words, which are atomics and so may be written through a shared reference.
        unsafe { Lent::new(&env, Arc::as_ptr(&lane).cast_mut().cast(), size_of::<Lane>(), lane) }.map(Some)
    }

    /// The send pool that the lane points into.
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer | null")]
    pub fn pages(&self, env: Env, connection: f64) -> Result<Option<Lent>> {
        let Ok(Some((_, memory))) = self.inspect(|engine| engine.lane(id(connection))) else { return Ok(None) };
        // SAFETY: the mapping is ours, and the `Arc` keeps it.
        unsafe { Lent::new(&env, memory.start(), memory.size(), memory) }.map(Some)
    }

    #[napi(catch_unwind)]
    pub fn kick(&self, connection: f64) {
        self.change(|engine| engine.kick(id(connection))).ok();
    }

    /// Returns how many bytes were taken, or -1 if there is no room.
    #[napi(catch_unwind)]
    pub fn send(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Uint8Array")] data: View,
        tag: f64,
        mode: u32,
    ) -> Result<f64> {
        self.change(|engine| engine.send(id(connection), &[data.bytes()], tag as u64, spill(mode)))
            .flatten()
            .map(taken)
            .or_throw(&env)
    }

    /// The same for a gathered message, or with `from` not negative, for the rest of one.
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
        let parts: Vec<_> = parts.iter().map(View::bytes).collect();
        let send = |engine: &mut Engine| {
            if from < 0.0 {
                engine.send(id(connection), &parts, tag as u64, spill(mode))
            } else {
                engine.send_more(id(connection), &parts, from as usize, spill(mode)).map(Sent::Bytes)
            }
        };
        self.change(send).flatten().map(taken).or_throw(&env)
    }

    #[napi(catch_unwind)]
    pub fn withdraw(&self, connection: f64) {
        self.change(|engine| engine.withdraw(id(connection))).ok();
    }

    /// Describes the next delivery in the mailbox. Its bytes are returned, or else copied into the slab at `offset`.
    #[napi(catch_unwind, ts_return_type = "ArrayBuffer | undefined")]
    pub fn take(
        &self,
        env: Env,
        connection: f64,
        #[napi(ts_arg_type = "Uint8Array")] mut slab: View,
        offset: u32,
    ) -> Result<Either<Lent, ()>> {
        let room = slab.bytes_mut().get_mut(offset as usize..).unwrap_or_default();
        let take = |engine: &mut Engine| match engine.peek(id(connection)) {
            Some(Delivery::Records(block) | Delivery::Message { data: block, .. })
                if (room.len() + 1..=SLAB_BYTES).contains(&block.len()) =>
            {
                Err(NEEDS_SLAB)
            }
            _ => engine
                .take(id(connection))
                .map(|delivery| (delivery, engine.peek(id(connection)).is_some()))
                .ok_or(NOTHING),
        };
        let (delivery, has_more) = match self.inspect(take).unwrap_or(Err(NOTHING)) {
            Ok(taken) => taken,
            Err(kind) => return Ok(Either::B(self.mailbox.put(Mailbox::DELIVERY, [kind]))),
        };
        let charge = delivery.charge();
        let (kind, tag, len, block) = match delivery {
            Delivery::Records(block) => (RECORDS, 0, block.len(), Some(block)),
            Delivery::Message { tag, data } => (MESSAGE, tag, data.len(), Some(data)),
            Delivery::Placed { tag, len, .. } => (PLACED, tag, len, None),
        };
        self.mailbox.put(Mailbox::DELIVERY, [kind, len as u64, tag, charge, has_more.into()]);
        match (block, room.get_mut(..len).filter(|_| len <= SLAB_BYTES)) {
            (Some(block), Some(room)) => room.copy_from_slice(&block),
            // SAFETY: the block owns its bytes, which stay in place when it is moved.
            (Some(mut block), None) => {
                return unsafe { Lent::new(&env, block.as_mut_ptr(), len, block) }.map(Either::A);
            }
            (None, _) => {}
        }
        Ok(Either::B(()))
    }

    #[napi(catch_unwind)]
    pub fn consume(&self, connection: f64, charge: f64) {
        self.change(|engine| engine.consume(id(connection), charge as u64)).ok();
    }

    #[napi(catch_unwind)]
    pub fn status(&self, env: Env, connection: f64) -> Result<Status> {
        let it = self.inspect(|engine| engine.status(id(connection))).or_throw(&env)?;
        Ok(Status {
            acknowledged: it.acknowledged as f64,
            loans_returned: it.loans_returned as f64,
            peer_ended: it.peer_ended,
            peer_blocked: it.peer_blocked,
            end_acknowledged: it.end_acknowledged,
            closed: it.closed,
        })
    }

    /// Why a closed connection failed. This is for its lane's owner, who may have packed messages after its end.
    #[napi(catch_unwind)]
    pub fn failure(&self, connection: f64) -> Option<Failure> {
        self.inspect(|engine| engine.failure(id(connection)).or_else(|| engine.stranded(id(connection))))
            .ok()?
            .map(Failure::from)
    }

    #[napi(catch_unwind)]
    pub fn stats(&self, env: Env, connection: f64) -> Result<ConnectionStats> {
        let it = self.change(|engine| engine.connection_stats(id(connection))).flatten().or_throw(&env)?;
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
        self.change(|engine| engine.flush(id(connection))).unwrap_or(0) as f64
    }

    #[napi(catch_unwind)]
    pub fn end(&self, connection: f64) {
        self.change(|engine| engine.end(id(connection))).ok();
    }

    #[napi(catch_unwind)]
    pub fn stop_reading(&self, connection: f64) {
        self.change(|engine| engine.stop(id(connection))).ok();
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
