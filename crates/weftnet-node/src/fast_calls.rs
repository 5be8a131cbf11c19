//! The calls that every message passes through. They are plain functions, because a class method costs napi-rs 400 ns in
//! checks of its receiver, and there are six such calls in a round trip.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use napi::bindgen_prelude::{Either, JsObjectValue, Object, ToNapiValue};
use napi::{Env, Result};
use napi_derive::napi;
use parking_lot::Mutex;
use weftnet::internals::{Delivery, Driver, IdMap, Outgoing, PollOutcome, SharedBlock};

use crate::boundary::{DeadReferences, ExternalBuffer, View};
use crate::core::Core;
use crate::fast_function::{self, Call};
use crate::layout::{DeliveryKind, Overflow, Size, Slot, bytes_taken, notice_bits};
use crate::tasks::Tasks;
use crate::values::{OrThrow, id};

/// The longest that polling keeps the event loop from its other work.
const SLICE: Duration = Duration::from_micros(100);
const MOST_NOTICES: usize = 256;

struct FastCalls {
    driver: Arc<Driver>,
    tasks: Arc<Tasks>,
    dead_references: DeadReferences,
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
        self.dead_references.delete(&call.env);
        let slice = if polls_once || self.tasks.has_outcomes() { Duration::ZERO } else { SLICE };
        Ok(self.put_notices(self.driver.busy_poll(slice, has_acted).unwrap_or(PollOutcome::Paused)))
    }

    /// Takes what has woken the event loop. Returns how many notices it has put in the results.
    fn poll_when_woken(&self, _: &Call) -> Result<i32> {
        Ok(self.put_notices(self.driver.poll_when_woken().map_or(PollOutcome::Paused, |()| PollOutcome::Notices)))
    }

    fn put_notices(&self, outcome: PollOutcome) -> i32 {
        let (mut count, mut has_events) = (0, self.tasks.has_outcomes());
        if matches!(outcome, PollOutcome::Notices | PollOutcome::BackgroundNotices)
            && let Ok(mut engine) = self.driver.lock()
        {
            for (id, notices) in std::iter::from_fn(|| engine.take_notices()).take(MOST_NOTICES) {
                let index = Slot::FirstNotice as usize + 2 * count;
                self.put_at(index, id.0);
                self.put_at(index + 1, notice_bits(notices));
                count += 1;
            }
            has_events |= engine.has_listener_events();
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
        let sent = self.driver.lock_for_polling().and_then(|mut engine| engine.send(id(connection), message));
        sent.map(bytes_taken).or_throw(&call.env)
    }

    /// Returns whether a poll must follow.
    fn send_packed(&self, call: &Call) -> Result<bool> {
        Ok(self.driver.send_packed(id(call.argument(0)?), call.argument(1)?).unwrap_or(true))
    }

    /// A poll must follow.
    fn cork(&self, call: &Call) -> Result<()> {
        let connection = id(call.argument(0)?);
        if let Ok(mut engine) = self.driver.lock() {
            engine.take_lease();
            engine.cork(connection);
        }
        Ok(())
    }

    /// Describes the next delivery in the results. Its bytes are returned, or else copied into the slab at the offset.
    fn take_delivery(&self, call: &Call) -> Result<Either<ExternalBuffer, ()>> {
        let (connection, mut slab, offset): (_, View, u32) =
            (id(call.argument(0)?), call.argument(1)?, call.argument(2)?);
        let taken = self.driver.lock().ok().and_then(|mut engine| {
            let delivery = engine.take_delivery(connection)?;
            Some((delivery, engine.connection(connection).ok()?.has_delivery()))
        });
        let Some((delivery, has_more)) = taken else {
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
        let Ok(mut engine) = self.driver.lock() else { return Ok(false) };
        let has_sent = engine.consume(id(connection), charge as u64);
        if has_sent {
            engine.take_lease();
        }
        Ok(has_sent)
    }

    fn status(&self, call: &Call) -> Result<()> {
        let connection = id(call.argument(0)?);
        let status = self.driver.lock().map(|engine| engine.status(connection)).or_throw(&call.env)?;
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
        let (driver, tasks, dead_references) =
            (self.background.driver.clone(), self.tasks.clone(), self.dead_references.clone());
        let calls = Arc::new(FastCalls {
            driver,
            tasks,
            dead_references,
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
