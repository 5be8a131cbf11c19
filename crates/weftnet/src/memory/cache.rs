use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Memory, Span};
use crate::fabric::{Domain, Registered, Registration};
use crate::{ErrorKind, Result};

/// Where registering pins pages, a region is registered in pieces of this size as they are used. No one call is slow
/// then, and a region may be larger than `ulimit -l`.
const GRANULE: usize = 1 << 20;

/// A domain, and a range of bytes.
type Key = (u64, usize, usize);

pub(super) struct Entry {
    registration: Arc<Registration>,
    /// Its place in the cache's order. A pool's registration has none: it lasts as long as the pool.
    last_use: Option<u64>,
}

/// Memory owns its registrations, so none outlives the bytes.
pub(super) type Registrations = Mutex<BTreeMap<Key, Entry>>;

impl Memory {
    /// Drops every registration, each as soon as no operation uses it.
    pub fn unregister(&self) {
        self.registrations.lock().clear();
    }
}

/// What the registration cache has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegistrationCacheStats {
    /// Operations on regions and staging buffers.
    pub searches: u64,
    /// Those that found their memory registered.
    pub hits: u64,
    /// Registrations that were evicted, or whose memory was freed.
    pub deletes: u64,
    /// The bytes that are registered now.
    pub bytes: usize,
}

/// Registers memory on first use, and evicts the least recently used past a budget.
pub struct RegistrationCache {
    budget: usize,
    order: BTreeMap<u64, (Weak<Registrations>, Key)>,
    sweep_at: usize,
    stats: RegistrationCacheStats,
}

impl RegistrationCache {
    pub fn new(budget: usize) -> Self {
        Self { budget, order: BTreeMap::new(), sweep_at: 64, stats: RegistrationCacheStats::default() }
    }

    pub fn register(&mut self, domain: &Arc<Domain>, buffer: Span) -> Result<Registered<Span>> {
        let memory = buffer.memory();
        let (start, end) = if domain.limits.pins_memory && !buffer.is_pooled() {
            let end = (buffer.offset() + buffer.len()).next_multiple_of(GRANULE);
            (buffer.offset() / GRANULE * GRANULE, end.min(memory.size()))
        } else {
            (0, memory.size())
        };
        let registration = self.find_or_register(domain, memory, (domain.id, start, end), !buffer.is_pooled())?;
        Ok(Registered { registration, buffer })
    }

    /// Registers a pool's memory now, so that a failure comes before any message depends on it.
    pub fn pin(&mut self, domain: &Arc<Domain>, memory: &Arc<Memory>) -> Result<()> {
        self.find_or_register(domain, memory, (domain.id, 0, memory.size()), false).map(drop)
    }

    fn find_or_register(
        &mut self,
        domain: &Arc<Domain>,
        memory: &Arc<Memory>,
        key: Key,
        evictable: bool,
    ) -> Result<Arc<Registration>> {
        self.stats.searches += u64::from(evictable);
        let now = evictable.then_some(self.stats.searches);
        if let Some(entry) = memory.registrations.lock().get_mut(&key) {
            if let (Some(before), Some(now)) = (entry.last_use, now)
                && let Some(place) = self.order.remove(&before)
            {
                self.stats.hits += 1;
                self.order.insert(now, place);
                entry.last_use = Some(now);
            }
            return Ok(entry.registration.clone());
        }
        let range = Span::lend(memory, key.1, key.2 - key.1, super::span::Home::Nowhere);
        let registration = self.making_room(|| domain.register(&range))?;
        memory.registrations.lock().insert(key, Entry { registration: registration.clone(), last_use: now });
        if let Some(now) = now {
            self.order.insert(now, (Arc::downgrade(&memory.registrations), key));
            self.stats.bytes += range.len();
            if self.order.len() >= self.sweep_at || self.stats.bytes > self.budget {
                self.forget_freed();
            }
            self.evict_down_to(self.budget);
        }
        Ok(registration)
    }

    /// At the limit of locked memory, gives up every idle registration and tries once more.
    pub fn making_room<T>(&mut self, register: impl Fn() -> Result<T>) -> Result<T> {
        match register() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.evict_down_to(0);
                register()
            }
            other => other,
        }
    }

    pub fn evict_down_to(&mut self, bytes: usize) {
        let mut next = 0;
        while self.stats.bytes > bytes
            && let Some((&last_use, (entries, key))) = self.order.range(next..).next()
        {
            next = last_use + 1;
            if let Some(entries) = entries.upgrade() {
                let mut registrations = entries.lock();
                match registrations.get(key).filter(|entry| entry.last_use == Some(last_use)) {
                    Some(entry) if Arc::strong_count(&entry.registration) > 1 => continue,
                    Some(_) => drop(registrations.remove(key)),
                    None => {}
                }
            }
            self.stats.bytes -= key.2 - key.1;
            self.stats.deletes += 1;
            self.order.remove(&last_use);
        }
    }

    fn forget_freed(&mut self) {
        self.order.retain(|last_use, (entries, key)| {
            let is_current = |entry: &Entry| entry.last_use == Some(*last_use);
            let lives = entries.upgrade().is_some_and(|entries| entries.lock().get(key).is_some_and(is_current));
            if !lives {
                self.stats.bytes -= key.2 - key.1;
                self.stats.deletes += 1;
            }
            lives
        });
        self.sweep_at = self.order.len() * 2 + 64;
    }

    pub fn stats(&mut self) -> RegistrationCacheStats {
        self.forget_freed();
        self.stats
    }
}

impl Drop for RegistrationCache {
    /// A region may outlive its manager, and must not keep the device open.
    fn drop(&mut self) {
        for (entries, key) in self.order.values() {
            if let Some(entries) = entries.upgrade() {
                entries.lock().remove(key);
            }
        }
    }
}
