//! A connection's sending and closing.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use scopeguard::ScopeGuard;
use tokio::sync::{Mutex as Turn, Notify};
use tokio::task::coop;

use super::receiving::Reader;
use super::waiting::{OnDrop, Subject, Waiting};
use crate::connection::{self, Description, Io, Outgoing, Overflow, Packed, Part, Status};
use crate::engine::Engine;
use crate::error::closed;
use crate::table::Id;
use crate::{Address, ConnectionStats, Error, ErrorKind, RegionSlice, Result};

/// How long a close or a revocation may go without progress, and how often that is looked for.
const STALL_SECONDS: u32 = 10;
const PROGRESS_CHECK: Duration = Duration::from_secs(1);

pub(super) struct Inner {
    pub waiting: Arc<Waiting>,
    pub id: Id,
    signal: Arc<Notify>,
    pub description: Description,
    /// Held by a send that waits, so that those behind it keep their order.
    send_turn: Turn<()>,
    /// How many hold the turn or wait for it. Nothing is packed past them.
    in_line: AtomicUsize,
    pub reader: Reader,
}

/// Whole messages, in order, once each. Clones are handles to the same connection.
///
/// Dropping the last handle closes it gracefully in the background, for which the process must go on living. Call
/// [`close`](Self::close) to wait for that. For a deadline on any call, drop its future: each says what that does.
#[derive(Clone)]
pub struct Connection(pub(super) Arc<Inner>);

impl Inner {
    pub async fn until<T>(&self, attempt: impl FnMut(&mut Engine) -> Option<T>) -> Result<T> {
        self.waiting.until(&self.signal, attempt).await
    }

    /// Changes the connection, and lets it act on that.
    pub fn update<T>(&self, change: impl FnOnce(&mut connection::Connection, &mut Io) -> T) -> Result<T> {
        self.waiting.change(|engine| engine.update(self.id, change))?
    }

    async fn take_turn(&self) -> impl Send {
        self.in_line.fetch_add(1, Relaxed);
        let leave = OnDrop(|| _ = self.in_line.fetch_sub(1, Relaxed));
        // Out of budget, tokio would yield before this call had its place, and a later one could pass it.
        (coop::unconstrained(self.send_turn.lock()).await, leave)
    }

    /// Waits until `is_reached` holds, or fails with the reason that it never will.
    async fn reach(&self, is_reached: impl Fn(Status) -> bool) -> Result<()> {
        let attempt = |engine: &mut Engine| {
            let status = engine.status(self.id);
            if is_reached(status) { Some(Ok(())) } else { status.closed.then(|| Err(self.closed_error(engine))) }
        };
        self.until(attempt).await?
    }

    pub fn closed_error(&self, engine: &Engine) -> Error {
        engine.connection(self.id).map_or_else(|gone| gone.at(&self.description.remote), |it| it.closed_error())
    }

    /// Destroys the connection once it has made no progress for a while. Dropping the result calls that off.
    pub fn destroy_if_stalled(&self, doing: &'static str) -> impl Send + use<> {
        let (driver, id) = (self.waiting.driver().clone(), self.id);
        let timer = self.waiting.runtime.tasks.spawn(async move {
            let (mut seen, mut still_checks) = (driver.lock()?.progress(id).count, 0);
            while still_checks < STALL_SECONDS {
                tokio::time::sleep(PROGRESS_CHECK).await;
                let count = driver.lock()?.progress(id).count;
                (seen, still_checks) = (count, if count == seen { still_checks + 1 } else { 0 });
            }
            let error =
                Error::new(ErrorKind::TimedOut, format!("could not {doing}: nothing moved for {STALL_SECONDS} s"));
            driver.change(|engine| {
                let _: () = engine.destroy(id, error);
                Ok(())
            })
        });
        OnDrop(move || timer.abort())
    }
}

impl Connection {
    pub(super) fn new(waiting: &Arc<Waiting>, id: Id) -> Result<Self> {
        let signal = waiting.subscribe(Subject::Connection(id));
        let description = waiting.driver().lock()?.connection(id)?.description().clone();
        Ok(Self(Arc::new(Inner {
            waiting: waiting.clone(),
            id,
            signal,
            description,
            send_turn: Turn::new(()),
            in_line: 0.into(),
            reader: Reader::default(),
        })))
    }

    /// This end's address.
    pub fn local_address(&self) -> &Address {
        &self.0.description.local
    }

    /// The peer's address, with the provider that was chosen.
    pub fn remote_address(&self) -> &Address {
        &self.0.description.remote
    }

    /// The peer's [`metadata`](crate::ConnectionOptions::metadata).
    pub fn peer_metadata(&self) -> &[u8] {
        &self.0.description.peer_metadata
    }

    /// Copies a message, waiting for room. That is not delivery, but it leaves promptly whatever this thread does next.
    ///
    /// If the future is dropped, the message is either sent whole or not at all.
    #[inline]
    pub async fn send(&self, data: impl AsRef<[u8]>) -> Result<()> {
        self.send_tagged(data, 0).await
    }

    /// The same, with a tag of up to 2^53 - 1.
    #[inline]
    pub async fn send_tagged(&self, data: impl AsRef<[u8]>, tag: u64) -> Result<()> {
        let data = data.as_ref();
        // A task that has used up its turn takes the long way, which yields before it sends.
        if coop::has_budget_remaining() && self.pack(data, tag)? {
            coop::consume_budget().await;
            return Ok(());
        }
        Box::pin(self.send_waiting(data, tag)).await
    }

    /// Sends each as a message with this tag, in order. For small ones that is much quicker than a call for each.
    ///
    /// If it fails or the future is dropped, some of the first have been sent, and none after those. Other tasks'
    /// messages may come between.
    pub async fn send_many(&self, mut messages: &[&[u8]], tag: u64) -> Result<()> {
        let Inner { waiting, id, in_line, .. } = &*self.0;
        while let Some((first, rest)) = messages.split_first() {
            self.send_tagged(first, tag).await?;
            let is_next = in_line.load(Relaxed) == 0;
            let packed = if is_next { waiting.driver().lock()?.connection_mut(*id)?.pack_corked(rest, tag) } else { 0 };
            messages = &rest[packed..];
        }
        Ok(())
    }

    #[inline]
    fn pack(&self, data: &[u8], tag: u64) -> Result<bool> {
        let Inner { waiting, id, in_line, .. } = &*self.0;
        let packed =
            if in_line.load(Relaxed) == 0 { waiting.driver().lock()?.pack(*id, data, tag) } else { Packed::No };
        if packed == Packed::Uncorked {
            waiting.change(|engine| engine.send_packed(*id))?;
        }
        Ok(packed != Packed::No)
    }

    async fn send_waiting(&self, data: &[u8], tag: u64) -> Result<()> {
        let (inner, _turn) = (&*self.0, self.0.take_turn().await);
        let send = |engine: &mut Engine, overflow, taken| {
            engine.send(inner.id, Outgoing { parts: &[data.into()], tag, overflow, taken })
        };
        // While it waits, this holds how much has been taken.
        let mut blocked = scopeguard::guard(None, |blocked: Option<Option<usize>>| match blocked {
            None => {}
            Some(None) => drop(inner.update(|connection, _| connection.cancel_send())),
            Some(taken) => drop(inner.waiting.change(|engine| send(engine, Overflow::StageAll, taken))),
        });
        let attempt = |engine: &mut Engine| match send(engine, Overflow::StageFew, blocked.take().flatten()) {
            Ok(taken) if taken != Some(data.len()) => {
                *blocked = Some(taken);
                None
            }
            outcome => Some(outcome.map(drop)),
        };
        inner.until(attempt).await?
    }

    /// Sends a message if there is room and no other send waits. Returns whether it did.
    #[inline]
    pub fn try_send(&self, data: impl AsRef<[u8]>, tag: u64) -> Result<bool> {
        if self.pack(data.as_ref(), tag)? {
            return Ok(true);
        }
        let Ok(_turn) = self.0.send_turn.try_lock() else { return Ok(false) };
        let message = Outgoing { parts: &[data.as_ref().into()], tag, overflow: Overflow::StageAll, taken: None };
        Ok(self.0.waiting.change(|engine| engine.send(self.0.id, message))??.is_some())
    }

    /// Sends a copied header and uncopied parts as one message, and returns when the parts are no longer used.
    ///
    /// If the future is dropped, the message is either sent whole or not at all. Its regions cannot be written until then.
    pub async fn send_zero_copy(&self, header: &[u8], parts: &[RegionSlice], tag: u64) -> Result<()> {
        let turn = self.0.take_turn().await;
        let attempt = |engine: &mut Engine| {
            let parts =
                [Part::Copied(header.into())].into_iter().chain(parts.iter().map(|part| Part::Uncopied(part.span())));
            engine.send_zero_copy(self.0.id, parts.collect(), tag).transpose()
        };
        // The peer must not go on thinking that a message waits for its reader.
        let cancel = scopeguard::guard((), |()| drop(self.0.update(|connection, _| connection.cancel_send())));
        let number = self.0.until(attempt).await??;
        ScopeGuard::into_inner(cancel);
        drop(turn);
        self.0.reach(|status| status.zero_copy_completed >= number).await
    }

    /// Waits until everything sent so far has reached the peer's library. Never needed to get a message moving.
    pub async fn flush(&self) -> Result<()> {
        drop(self.0.take_turn().await);
        let sent = self.0.update(|connection, _| connection.flush())?;
        self.0.reach(|status| status.acknowledged >= sent).await
    }

    /// Sends nothing more, and flushes. The peer may go on sending; when both have ended, the connection closes.
    pub async fn end(&self) -> Result<()> {
        let turn = self.0.take_turn().await;
        self.0.update(|connection, _| connection.end())?;
        drop(turn);
        self.0.reach(|status| status.end_acknowledged).await
    }

    /// Delivers everything sent, then closes both ways. What has arrived can still be read. If nothing moves for
    /// 10 s, it destroys the connection and fails.
    pub async fn close(&self) -> Result<()> {
        let _deadline = self.0.destroy_if_stalled("close");
        self.0.update(|connection, _| connection.stop_reading())?;
        self.end().await.ok();
        self.closed().await
    }

    /// Closes at once. The peer sees a reset.
    pub fn destroy(&self) {
        self.0.waiting.change(|engine| engine.destroy(self.0.id, closed("the connection was destroyed"))).ok();
    }

    /// Waits until it has closed. An error unless that was graceful; then
    /// [`messages_acknowledged`](ConnectionStats::messages_acknowledged) says where to resume.
    pub async fn closed(&self) -> Result<()> {
        let attempt = |engine: &mut Engine| {
            let Ok(connection) = engine.connection_mut(self.0.id) else { return Some(None) };
            connection.is_closed().then(|| connection.failure().or_else(|| connection.refusal()))
        };
        self.0.waiting.until_idly(&self.0.signal, attempt).await?.map_or(Ok(()), Err)
    }

    /// Its counters.
    pub fn stats(&self) -> ConnectionStats {
        self.0
            .waiting
            .change(|engine| engine.connection_mut(self.0.id).map(|it| it.stats()))
            .flatten()
            .unwrap_or_default()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let (waiting, signal, id) = (self.waiting.clone(), self.signal.clone(), self.id);
        let deadline = self.destroy_if_stalled("close");
        self.waiting.runtime.tasks.spawn(async move {
            let close = |engine: &mut Engine| {
                engine
                    .update(id, |connection, _| {
                        connection.stop_reading();
                        connection.end();
                    })
                    .ok();
                engine.status(id).closed.then(|| engine.release(id))
            };
            waiting.until_idly(&signal, close).await.ok();
            waiting.unsubscribe(Subject::Connection(id));
            drop(deadline);
        });
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Connection({})", self.remote_address())
    }
}
