//! A device's shared receive context, and the buffers that keep it supplied.

use std::sync::Arc;
use std::time::Instant;

use super::blank::{is_blank, mark_blank};
use crate::Result;
use crate::fabric::{Completion, Domain, SharedReceiveContext};
use crate::memory::{Pool, PoolSize, STUCK_TIME, SharedCache, SpanMut, Target};
use crate::table::Id;

pub const SHARED_RECEIVE_DEPTH: usize = 1024;
/// The id of the shared receive context in completions. No table makes it.
pub const SHARED_CONTEXT: Id = Id(1);

pub struct SharedReceives {
    pub context: Arc<SharedReceiveContext<Target>>,
    domain: Arc<Domain>,
    pool: Arc<Pool>,
    /// How many of the pool's buffers to keep posted, and how many buffers are.
    depth: usize,
    posted: usize,
    /// On tcp, a peer that stops in mid-message keeps the buffer that it was filling. When such peers have them all,
    /// one of these is added, and so there are never more than links.
    extras: Vec<Arc<Pool>>,
    /// Since when no buffer has been blank, with no message finished meanwhile.
    taken_since: Option<Instant>,
    has_recovered: bool,
}

impl SharedReceives {
    pub fn open(domain: &Arc<Domain>, size: PoolSize, cache: &SharedCache) -> Result<Self> {
        let depth = size.count.min(domain.limits.receive_depth).min(SHARED_RECEIVE_DEPTH);
        let pool = Pool::new(size)?;
        cache.lock().pin(domain, pool.memory())?;
        let room = if domain.limits.is_tcp { domain.limits.receive_depth } else { depth };
        let context = SharedReceiveContext::open(domain, room, SHARED_CONTEXT)?;
        let mut shared = Self {
            context,
            domain: domain.clone(),
            pool,
            depth,
            posted: 0,
            extras: Vec::new(),
            taken_since: None,
            has_recovered: false,
        };
        shared.refill(cache);
        Ok(shared)
    }

    /// Whether buffers have been posted since the last call, after none had been left.
    pub fn take_recovery(&mut self) -> bool {
        std::mem::take(&mut self.has_recovered)
    }

    pub fn buffer_size(&self) -> usize {
        self.pool.size().size
    }

    pub fn finish(&mut self, completion: Completion) -> Option<Target> {
        let buffer = self.context.finish(completion)?;
        self.posted -= 1;
        self.taken_since = None;
        Some(buffer)
    }

    /// Tops the context up once a quarter of its buffers are gone.
    pub fn refill(&mut self, cache: &SharedCache) {
        if self.posted * 4 <= self.depth * 3 || !self.extras.is_empty() {
            self.top_up(cache);
        }
    }

    fn top_up(&mut self, cache: &SharedCache) {
        let had_run_out = !self.has_blank();
        while let Some(buffer) = self.next_to_post() {
            let Ok(buffer) = cache.register(&self.domain, mark_blank(buffer)) else { return };
            let Ok(()) = self.context.receive(buffer) else { return };
            self.posted += 1;
            self.has_recovered |= had_run_out;
        }
    }

    fn next_to_post(&self) -> Option<SpanMut> {
        let own = if self.posted < self.depth + self.extras.len() { self.pool.take() } else { None };
        own.or_else(|| self.extras.iter().find_map(|extra| extra.take()))
    }

    fn has_blank(&self) -> bool {
        if self.domain.limits.is_tcp { self.context.any_posted(is_blank) } else { self.posted > 0 }
    }

    /// Sees to it that a new message will find a buffer. Returns false if none would just now.
    pub fn ensure_blank(&mut self, cache: &SharedCache) -> bool {
        if !self.has_blank() {
            self.top_up(cache);
        }
        if self.has_blank() || self.posted == 0 {
            self.taken_since = None;
        } else {
            self.taken_since.get_or_insert_with(Instant::now);
        }
        if self.taken_since.is_some_and(|since| since.elapsed() >= STUCK_TIME) {
            self.taken_since = None;
            self.extras.extend(Pool::new(PoolSize { count: 1, ..self.pool.size() }).ok());
            self.top_up(cache);
        }
        self.has_blank()
    }

    /// Each extra buffer goes once its message has come. If they are still needed, they will be added again.
    pub fn drop_extras(&mut self) {
        self.extras.clear();
    }
}
