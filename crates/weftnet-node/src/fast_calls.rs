//! The calls that every message passes through. They are plain functions, because a class method costs napi-rs 400 ns in
//! checks of its receiver, and there are six such calls in a round trip.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use napi::bindgen_prelude::{Either, JsObjectValue, Object, ToNapiValue};
use napi::{Env, Result};
use napi_derive::napi;
use parking_lot::Mutex;
use weftnet::internals::{Connection, Delivery, IdMap, Outgoing, PollOutcome, SharedBlock, SharedConnection, Status};

use crate::boundary::{ExternalBuffer, View};
use crate::core::Core;
use crate::fast_function::{self, Call};
use crate::layout::{DeliveryKind, Overflow, Size, Slot, bytes_taken, notice_bits};
use crate::manager::Manager;
use crate::values::{OrThrow, id};

/// The longest that polling keeps the event loop from its other work.
const SLICE: Duration = Duration::from_micros(100);
const MOST_NOTICES: usize = 256;

struct FastCalls {
    manager: Arc<Manager>,
    /// By connection, the batch that JavaScript is cutting up. A reader can detach one message's ArrayBuffer, and with
    /// it those that have yet to be cut.
    batches: Mutex<IdMap<Arc<SharedBlock>>>,
    /// Numbers that JavaScript reads in place after a call.
    results: [AtomicU64; Slot::FirstNotice as usize + 2 * MOST_NOTICES],
}

impl FastCalls {
    fn put(&self, slot: Slot, number: impl Into<u64>) {
        self.put_at(slot as usize, number.into());
    }

    fn put_at(&self, index: usize, number: u64) {
        self.results[index].store((number as f64).to_bits(), Ordering::Relaxed);
    }

    /// Polls for a moment, or only once. Returns how many notices it has put in the results.
    fn busy_poll(&self, call: &Call) -> Result<i32> {
        let (has_acted, polls_once): (bool, bool) = (call.argument(0)?, call.argument(1)?);
        self.manager.dead_references.delete(&call.env);
        let slice = if polls_once || self.manager.tasks.has_outcomes() { Duration::ZERO } else { SLICE };
        let (outcome, yielded) = self.manager.engine.poller().busy_poll(slice, has_acted);
        self.put(Slot::MicrosecondsYielded, yielded.as_micros() as u64);
        Ok(self.put_notices(outcome))
    }

    /// Takes what has woken the event loop. Returns how many notices it has put in the results.
    fn poll_when_woken(&self, _: &Call) -> Result<i32> {
        self.manager.engine.poller().poll_when_woken();
        Ok(self.put_notices(PollOutcome::Notices))
    }

    fn put_notices(&self, outcome: PollOutcome) -> i32 {
        let (mut count, mut has_events) = (0, self.manager.tasks.has_outcomes());
        if matches!(outcome, PollOutcome::Notices | PollOutcome::BackgroundNotices) {
            self.manager.board.take(MOST_NOTICES, |id, notices| {
                let index = Slot::FirstNotice as usize + 2 * count;
                self.put_at(index, id.0);
                self.put_at(index + 1, notice_bits(notices));
                count += 1;
            });
            has_events |= self.manager.board.has_listener_events();
        }
        let must_poll_again = matches!(outcome, PollOutcome::Notices | PollOutcome::OutOfTime) || count == MOST_NOTICES;
        self.put(Slot::HasEvents, has_events);
        self.put(Slot::IsPaused, !must_poll_again);
        count as i32
    }

    /// Returns how many bytes were taken, or `Taken.NoRoom`.
    fn send(&self, call: &Call) -> Result<f64> {
        let (connection, data, tag, overflow): (f64, View, f64, Overflow) =
            (call.argument(0)?, call.argument(1)?, call.argument(2)?, call.argument(3)?);
        // SAFETY: the engine copies the bytes, and runs no JavaScript.
        let parts = [unsafe { data.bytes() }];
        let message = Outgoing::new(&parts, tag as u64, overflow.into(), None);
        let sent = self.manager.with(connection, |shared| shared.send(message)).flatten();
        sent.map(bytes_taken).or_throw(&call.env)
    }

    /// Returns whether a poll must follow.
    fn send_packed(&self, call: &Call) -> Result<bool> {
        let (connection, has_slept): (f64, bool) = (call.argument(0)?, call.argument(1)?);
        let send = |shared: &Arc<SharedConnection>| {
            if has_slept {
                return shared.send_packed_after_sleep();
            }
            shared.send_packed();
            true
        };
        Ok(self.manager.with(connection, send).unwrap_or(true))
    }

    /// A poll must follow.
    fn cork(&self, call: &Call) -> Result<()> {
        self.manager.with(call.argument(0)?, |shared| shared.cork()).ok();
        Ok(())
    }

    /// Describes the next delivery in the results. Its bytes are returned, or else copied into the slab at the offset.
    fn take_delivery(&self, call: &Call) -> Result<Either<ExternalBuffer, ()>> {
        let (number, mut slab, offset): (f64, View, u32) = (call.argument(0)?, call.argument(1)?, call.argument(2)?);
        let take = |connection: &mut Connection| {
            Some((connection.next_arrival(), connection.take_delivery()?, connection.has_delivery()))
        };
        let (connection, taken) = (id(number), self.manager.with(number, |shared| shared.read(take).0).ok().flatten());
        let Some((arrived_at, delivery, has_more)) = taken else {
            self.put(Slot::DeliveryKind, DeliveryKind::Nothing as u64);
            return Ok(Either::B(()));
        };
        let charge = delivery.charge();
        let is_batch = delivery.is_batch();
        let (kind, tag, len, block) = match delivery {
            Delivery::Records(block) if is_batch => (DeliveryKind::Batch, 0, block.len(), Some(block)),
            Delivery::Records(block) => (DeliveryKind::Record, 0, block.len(), Some(block)),
            Delivery::Message { tag, data, .. } => (DeliveryKind::Message, tag, data.len(), Some(data)),
            Delivery::Placed { tag, len, .. } => (DeliveryKind::Placed, tag, len, None),
        };
        self.put(Slot::DeliveryKind, kind as u64);
        self.put(Slot::DeliveryLength, len as u64);
        self.put(Slot::DeliveryTag, tag);
        self.put(Slot::DeliveryCharge, charge);
        self.put(Slot::DeliveryAgeNanoseconds, arrived_at.map_or(0, |at| at.elapsed().as_nanos() as u64));
        self.put(Slot::HasMoreDeliveries, has_more);
        let Some(block) = block else { return Ok(Either::B(())) };
        if len <= Size::SmallDelivery as usize && offset as usize + len <= slab.size() {
            // SAFETY: no JavaScript has run in this call.
            unsafe { slab.bytes_mut() }.write_at(offset as usize, block[..].into());
            if is_batch {
                self.batches.lock().insert(connection, SharedBlock::new(block).into());
            }
            return Ok(Either::B(()));
        }
        let block = Arc::new(SharedBlock::new(block));
        if is_batch {
            self.batches.lock().insert(connection, block.clone());
        }
        // SAFETY: the block owns its bytes, which stay in place when it is moved.
        unsafe { ExternalBuffer::new(&call.env, block.start(), len, block) }.map(Either::A)
    }

    /// Lets go of the connection's batch, having copied it if there is somewhere to.
    fn forget_batch(&self, call: &Call) -> Result<()> {
        let (connection, copy): (_, Option<View>) = (id(call.argument(0)?), call.argument(1)?);
        let batch = self.batches.lock().remove(&connection);
        if let (Some(batch), Some(mut copy)) = (batch, copy) {
            // SAFETY: no JavaScript has run in this call.
            unsafe { copy.bytes_mut() }.fill(batch.as_volatile());
        }
        Ok(())
    }

    /// Gives window back. Returns whether that had anything sent.
    fn consume(&self, call: &Call) -> Result<bool> {
        let (connection, charge): (f64, f64) = (call.argument(0)?, call.argument(1)?);
        let consume = |connection: &mut Connection| connection.consume(charge as u64);
        Ok(self.manager.with(connection, |shared| shared.read(consume).1).unwrap_or(false))
    }

    fn status(&self, call: &Call) -> Result<()> {
        // A connection that has been released counts as closed.
        let status = self.manager.query(call.argument(0)?, |connection| connection.status());
        let status = status.unwrap_or(Status { closed: true, ..Status::default() });
        self.put(Slot::Acknowledged, status.acknowledged);
        self.put(Slot::ZeroCopyCompleted, status.zero_copy_completed);
        self.put(Slot::PeerEnded, status.peer_ended);
        self.put(Slot::PeerBlocked, status.peer_blocked);
        self.put(Slot::EndAcknowledged, status.end_acknowledged);
        self.put(Slot::Closed, status.closed);
        Ok(())
    }
}

fn export<T: ToNapiValue + 'static>(
    env: &Env,
    object: &mut Object<'_>,
    name: &str,
    calls: &Arc<FastCalls>,
    method: fn(&FastCalls, &Call) -> Result<T>,
) -> Result<()> {
    let calls = calls.clone();
    fast_function::define(env, object, name, move |call| method(&calls, call))
}

#[napi]
impl Core {
    #[napi(
        catch_unwind,
        ts_return_type = "{
            results: ArrayBuffer
            busyPoll(hasActed: boolean, pollsOnce: boolean): number
            pollWhenWoken(): number
            sendPacked(connection: number, hasSlept: boolean): boolean
            cork(connection: number): void
            send(connection: number, data: Uint8Array, tag: number, overflow: Overflow): number
            takeDelivery(connection: number, slab: Uint8Array, offset: number): ArrayBuffer | undefined
            forgetBatch(connection: number, copy: Uint8Array | undefined): void
            consume(connection: number, charge: number): boolean
            status(connection: number): void
        }"
    )]
    pub fn fast_calls<'env>(&self, env: &'env Env) -> Result<Object<'env>> {
        let calls = Arc::new(FastCalls {
            manager: self.manager.clone(),
            batches: Mutex::default(),
            results: std::array::from_fn(|_| AtomicU64::new(0)),
        });
        let mut object = Object::new(env)?;
        // SAFETY: the `Arc` keeps the numbers, which are atomics and so may be written through a shared reference.
        let results = unsafe {
            ExternalBuffer::new(
                env,
                calls.results.as_ptr().cast_mut().cast(),
                size_of_val(&calls.results),
                calls.clone(),
            )
        }?;
        object.set_named_property("results", results)?;
        export(env, &mut object, "busyPoll", &calls, FastCalls::busy_poll)?;
        export(env, &mut object, "pollWhenWoken", &calls, FastCalls::poll_when_woken)?;
        export(env, &mut object, "sendPacked", &calls, FastCalls::send_packed)?;
        export(env, &mut object, "cork", &calls, FastCalls::cork)?;
        export(env, &mut object, "send", &calls, FastCalls::send)?;
        export(env, &mut object, "takeDelivery", &calls, FastCalls::take_delivery)?;
        export(env, &mut object, "forgetBatch", &calls, FastCalls::forget_batch)?;
        export(env, &mut object, "consume", &calls, FastCalls::consume)?;
        export(env, &mut object, "status", &calls, FastCalls::status)?;
        Ok(object)
    }
}
