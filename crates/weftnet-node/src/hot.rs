//! The calls that a lone message passes through. They are closures, because a class method costs napi-rs 400 ns in
//! checks of its receiver, and there are six such calls in a round trip.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use napi::bindgen_prelude::{Either, FunctionCallContext, JsObjectValue, Object, ToNapiValue};
use napi::{Env, Result};
use napi_derive::napi;
use parking_lot::Mutex;
use weftnet::internals::{Block, Delivery, Driver, IdMap, Outgoing, Overflow, Spun};

use crate::boundary::{Lent, Unpinned, View};
use crate::core::Core;
use crate::opening::Tasks;
use crate::values::{OrThrow, id};

/// The longest that polling keeps the event loop from its other work.
const SLICE: Duration = Duration::from_micros(100);
/// A delivery up to this size is copied into its connection's slab, which is cheaper than an ArrayBuffer of its own.
const SMALL_DELIVERY: usize = 4096;

/// The mailbox's layout and the kinds of delivery, as in `ts/mailbox.ts`.
const HAS_NEWS: usize = 0;
const IS_RESTING: usize = 1;
const DELIVERY: usize = 2;
const STATUS: usize = 7;
const NOTICES: usize = 13;
const MOST_NOTICES: usize = 256;
const NOTHING: u64 = 0;
const RECORD: u64 = 1;
const MESSAGE: u64 = 2;
const PLACED: u64 = 3;
/// Several records, which are kept until `forgetBatch`.
const BATCH: u64 = 4;

struct Hot {
    driver: Arc<Driver>,
    tasks: Arc<Tasks>,
    unpinned: Unpinned,
    /// By connection, the batch that JavaScript is cutting up. A reader can detach one message's ArrayBuffer, and with
    /// it those that have yet to be cut.
    batches: Mutex<IdMap<Arc<Block>>>,
    /// Numbers that JavaScript reads in place after a call.
    mailbox: [AtomicU64; NOTICES + 2 * MOST_NOTICES],
}

pub fn spill(mode: u32) -> Overflow {
    [Overflow::StageFew, Overflow::StageAll].get(mode as usize).copied().unwrap_or(Overflow::StageWithoutBuffer)
}

pub fn taken(bytes: Option<usize>) -> f64 {
    bytes.map_or(-1.0, |bytes| bytes as f64)
}

impl Hot {
    fn put<const N: usize>(&self, at: usize, numbers: [u64; N]) {
        for (slot, number) in self.mailbox.iter().skip(at).zip(numbers) {
            slot.store((number as f64).to_bits(), Ordering::Relaxed);
        }
    }

    /// Polls for a moment. Returns how many notices it has put in the mailbox. If it is resting, it need not be called again.
    fn spin(&self, call: FunctionCallContext<'_>) -> Result<i32> {
        let (is_fresh, is_hurried): (bool, bool) = (call.get(0)?, call.get(1)?);
        self.unpinned.delete(call.env);
        let spun =
            self.driver.spin(if is_hurried || self.tasks.has_outcomes() { Duration::ZERO } else { SLICE }, is_fresh);
        let (mut count, mut has_news) = (0, self.tasks.has_outcomes());
        if let (Ok(Spun::Notices | Spun::Sparse), Ok(mut engine)) = (&spun, self.driver.lock()) {
            while count < MOST_NOTICES
                && let Some((id, it)) = engine.take_notices()
            {
                let bits = [it.readable, it.writable, it.status, it.remote_memory, it.idle]
                    .iter()
                    .rev()
                    .fold(0, |bits, bit| bits << 1 | u64::from(*bit));
                self.put(NOTICES + 2 * count, [id.0, bits]);
                count += 1;
            }
            has_news |= engine.has_listener_events();
        }
        let goes_on = matches!(spun, Ok(Spun::Notices | Spun::Busy)) || count == MOST_NOTICES;
        self.put(HAS_NEWS, [has_news.into()]);
        self.put(IS_RESTING, [(!goes_on).into()]);
        Ok(count as i32)
    }

    /// Returns how many bytes were taken, or -1 if there is no room.
    fn send(&self, call: FunctionCallContext<'_>) -> Result<f64> {
        let (connection, data, tag, mode): (f64, View, f64, u32) =
            (call.get(0)?, call.get(1)?, call.get(2)?, call.get(3)?);
        // SAFETY: the engine copies the bytes, and runs no JavaScript.
        let data = unsafe { data.bytes() };
        let sent = self.driver.attend().and_then(|mut engine| {
            engine
                .send(id(connection), Outgoing { parts: &[data], tag: tag as u64, overflow: spill(mode), taken: None })
        });
        sent.map(taken).or_throw(call.env)
    }

    /// Returns whether a turn must follow.
    fn kick(&self, call: FunctionCallContext<'_>) -> Result<bool> {
        Ok(self.driver.kick(id(call.get(0)?), call.get(1)?).unwrap_or(true))
    }

    /// Describes the next delivery in the mailbox. Its bytes are returned, or else copied into the slab at the offset.
    fn take(&self, call: FunctionCallContext<'_>) -> Result<Either<Lent, ()>> {
        let (connection, mut slab, offset): (_, View, u32) = (id(call.get(0)?), call.get(1)?, call.get(2)?);
        let Some((delivery, has_more)) = self.driver.lock().ok().and_then(|mut engine| {
            let it = engine.connection_mut(connection).ok()?;
            Some((it.take_delivery()?, it.has_delivery()))
        }) else {
            self.put(DELIVERY, [NOTHING]);
            return Ok(Either::B(()));
        };
        let charge = delivery.charge();
        let is_batch = delivery.is_batch();
        let (kind, tag, len, block) = match delivery {
            Delivery::Records(block) => (if is_batch { BATCH } else { RECORD }, 0, block.len(), Some(block)),
            Delivery::Message { tag, data } => (MESSAGE, tag, data.len(), Some(data)),
            Delivery::Placed { tag, len, .. } => (PLACED, tag, len, None),
        };
        self.put(DELIVERY, [kind, len as u64, tag, charge, has_more.into()]);
        let Some(mut block) = block else { return Ok(Either::B(())) };
        if len <= SMALL_DELIVERY && offset as usize + len <= slab.len {
            // SAFETY: no JavaScript has run in this call.
            unsafe { slab.bytes_mut() }.write_at(offset as usize, block[..].into());
            if is_batch {
                self.batches.lock().insert(connection, block.into());
            }
            return Ok(Either::B(()));
        }
        let (start, block) = (block.as_mut_ptr(), Arc::new(block));
        if is_batch {
            self.batches.lock().insert(connection, block.clone());
        }
        // SAFETY: the block owns its bytes, which stay in place when it is moved.
        unsafe { Lent::new(call.env, start, len, block) }.map(Either::A)
    }

    /// Lets go of the connection's batch, having copied it if there is somewhere to.
    fn forget_batch(&self, call: FunctionCallContext<'_>) -> Result<()> {
        let (connection, copy): (_, Option<View>) = (id(call.get(0)?), call.get(1)?);
        let batch = self.batches.lock().remove(&connection);
        if let (Some(batch), Some(mut copy)) = (batch, copy) {
            // SAFETY: no JavaScript has run in this call.
            unsafe { copy.bytes_mut() }.fill(batch[..].into());
        }
        Ok(())
    }

    /// Gives window back. Returns whether that had anything sent.
    fn consume(&self, call: FunctionCallContext<'_>) -> Result<bool> {
        let (connection, charge): (f64, f64) = (call.get(0)?, call.get(1)?);
        let Ok(mut engine) = self.driver.lock() else { return Ok(false) };
        let has_sent = engine.consume(id(connection), charge as u64);
        if has_sent {
            engine.start_busy_polling();
        }
        Ok(has_sent)
    }

    fn status(&self, call: FunctionCallContext<'_>) -> Result<()> {
        let connection = id(call.get(0)?);
        let it = self.driver.lock().map(|engine| engine.status(connection)).or_throw(call.env)?;
        self.put(STATUS, [it.acknowledged, it.zero_copy_completed]);
        self.put(STATUS + 2, [it.peer_ended, it.peer_blocked, it.end_acknowledged, it.closed].map(u64::from));
        Ok(())
    }
}

fn export<T: ToNapiValue + 'static>(
    env: &Env,
    object: &mut Object<'_>,
    name: &str,
    hot: &Arc<Hot>,
    method: fn(&Hot, FunctionCallContext<'_>) -> Result<T>,
) -> Result<()> {
    let hot = hot.clone();
    let caught = move |call: FunctionCallContext<'_>| {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| method(&hot, call)));
        outcome.unwrap_or_else(|_| Err(napi::Error::from_reason("weftnet has a bug: it panicked")))
    };
    object.set_named_property(name, env.create_function_from_closure::<(), T, _>(name, caught)?)
}

#[napi]
impl Core {
    #[napi(
        catch_unwind,
        ts_return_type = "{ mailbox: ArrayBuffer; spin(isFresh: boolean, isHurried: boolean): number; kick(connection: number, hasSlept: boolean): boolean; send(connection: number, data: Uint8Array, tag: number, mode: number): number; take(connection: number, slab: Uint8Array, offset: number): ArrayBuffer | undefined; forgetBatch(connection: number, copy: Uint8Array | undefined): void; consume(connection: number, charge: number): boolean; status(connection: number): void }"
    )]
    pub fn hot<'env>(&self, env: &'env Env) -> Result<Object<'env>> {
        let (driver, tasks, unpinned) = (self.runtime.driver.clone(), self.tasks.clone(), self.unpinned.clone());
        let hot = Arc::new(Hot {
            driver,
            tasks,
            unpinned,
            batches: Mutex::default(),
            mailbox: std::array::from_fn(|_| AtomicU64::new(0)),
        });
        let mut object = Object::new(env)?;
        // SAFETY: the `Arc` keeps the numbers, which are atomics and so may be written through a shared reference.
        let mailbox =
            unsafe { Lent::new(env, hot.mailbox.as_ptr().cast_mut().cast(), size_of_val(&hot.mailbox), hot.clone()) }?;
        object.set_named_property("mailbox", mailbox)?;
        export(env, &mut object, "spin", &hot, Hot::spin)?;
        export(env, &mut object, "kick", &hot, Hot::kick)?;
        export(env, &mut object, "send", &hot, Hot::send)?;
        export(env, &mut object, "take", &hot, Hot::take)?;
        export(env, &mut object, "forgetBatch", &hot, Hot::forget_batch)?;
        export(env, &mut object, "consume", &hot, Hot::consume)?;
        export(env, &mut object, "status", &hot, Hot::status)?;
        Ok(object)
    }
}
