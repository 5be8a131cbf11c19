//! A connection's use of a send pool.

use std::sync::Arc;

use super::{Interrupted, Polled};
use crate::memory::{Pool, PoolSize, Quota, SpanMut, Target};
use crate::platform::Platform;

pub struct SendBuffers {
    pool: Arc<Pool>,
    is_shared: bool,
    quota: Quota,
    /// How much of a buffer is used as the open page.
    page_size: usize,
    /// One buffer of its own, for when other connections have the whole shared pool and do not give it back. It is not
    /// in the pool's memory, so it cannot be the open page.
    reserve: Option<Arc<Pool>>,
    clock: Arc<dyn Platform>,
}

impl SendBuffers {
    pub fn new(pool: Arc<Pool>, is_shared: bool, clock: Arc<dyn Platform>) -> Self {
        Self { page_size: pool.size().size, pool, is_shared, quota: Quota::default(), reserve: None, clock }
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub fn page_size(&self) -> usize {
        self.page_size
    }

    /// A page that is no larger than its link takes leaves whole, and is back while it is in the processor's cache.
    pub fn limit_pages(&mut self, bytes: usize) {
        self.page_size = self.page_size.min(bytes);
    }

    pub fn cut_to_page(&self, mut buffer: SpanMut) -> Target {
        buffer.truncate(self.page_size);
        buffer.into_target()
    }

    /// How many more it may hold.
    fn allowance(&self) -> usize {
        self.pool.quota_limit(self.is_shared).saturating_sub(self.quota.held())
    }

    pub fn available(&self) -> usize {
        self.allowance().min(self.pool.available())
    }

    /// Whether it may take a buffer, and other connections have them all.
    pub fn waits_for_others(&self) -> bool {
        self.is_shared && self.allowance() > 0 && self.pool.available() == 0
    }

    /// Whether it has no buffer of the pool, and can expect none.
    pub fn is_starved(&self) -> bool {
        self.is_shared && self.quota.held() == 0 && self.pool.is_stuck(self.clock.now())
    }

    /// Whether [`Self::take_any`] would give a buffer.
    pub fn has_buffer(&self) -> bool {
        self.available() > 0 || self.is_starved()
    }

    pub fn take(&self) -> Option<SpanMut> {
        if self.allowance() > 0 { self.pool.take_for(&self.quota) } else { None }
    }

    /// A buffer of the pool, or `None` once polling has brought none back.
    pub fn take_or_poll(&self, polled: Polled) -> Result<Option<SpanMut>, Interrupted> {
        match (self.take(), polled) {
            (None, Polled::NotYet) => Err(Interrupted::NeedsPoll),
            (None, Polled::Once) if self.is_shared && self.pool.available() == 0 => Err(Interrupted::NeedsPoll),
            (buffer, _) => Ok(buffer),
        }
    }

    /// A buffer that is not to be the open page.
    pub fn take_any(&mut self, polled: Polled) -> Result<Option<SpanMut>, Interrupted> {
        Ok(self.take_or_poll(polled)?.or_else(|| self.take_reserve()))
    }

    pub fn take_reserve(&mut self) -> Option<SpanMut> {
        if !self.is_starved() {
            return None;
        }
        if self.reserve.is_none() {
            self.reserve = Pool::new(PoolSize { count: 1, ..self.pool.size() }).ok();
        }
        self.reserve.as_ref()?.take_for(&self.quota)
    }

    /// A shared pool is as large as its user chose, however many connections it has, so it is left alone.
    pub fn trim(&mut self) {
        self.reserve = None;
        if !self.is_shared {
            self.pool.trim();
        }
    }
}
