use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::extent::Extent;
use super::{Memory, Span};
use crate::fabric::{Domain, Registered, Registration};
use crate::rma::DeviceId;
use crate::table::Id;
use crate::{ErrorKind, Result};

/// Where registering pins pages, a region is registered in pieces of this size as they are used. No one call is slow
/// then, and a region may be larger than `ulimit -l`.
const GRANULE: usize = 1 << 20;

/// Names one registration of a memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    domain: DeviceId,
    start: usize,
    end: usize,
    /// The connection whose peer may write it. Otherwise it is for this process's own operations.
    open_to: Option<Id>,
}

/// The places in the cache's order whose entries are gone.
type Vacated = Arc<Mutex<Vec<u64>>>;

pub(super) struct Entry {
    registration: Arc<Registration>,
    /// Its place in the cache's order. A pool's registration has none: it lasts as long as the pool.
    last_use: Option<u64>,
    vacated: Vacated,
}

impl Drop for Entry {
    /// Memory is freed on any thread, and the cache must not have to search for what that took along.
    fn drop(&mut self) {
        self.vacated.lock().extend(self.last_use);
    }
}

/// Memory owns its registrations, so none outlives the bytes.
pub(super) type Registrations = Mutex<BTreeMap<Key, Entry>>;

impl Memory {
    /// Drops every registration, each as soon as no operation uses it.
    pub fn unregister(&self) {
        self.registrations.lock().clear();
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.registrations.lock().values().any(|entry| entry.registration.pins_memory())
    }
}

impl Span {
    /// How many of its first bytes lie in one piece of the cache. An operation that crosses from one piece into the
    /// next needs a registration of its own, which overlaps both.
    pub fn len_in_one_granule(&self) -> usize {
        if self.is_pooled() { self.len() } else { self.len().min(GRANULE - self.offset() % GRANULE) }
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

/// The [`RegistrationCache`] that all of a manager's queues use.
#[derive(Clone)]
pub struct SharedCache(Arc<Mutex<RegistrationCache>>);

impl SharedCache {
    pub fn new(budget: usize) -> Self {
        Self(Arc::new(RegistrationCache::new(budget).into()))
    }

    pub fn lock(&self) -> MutexGuard<'_, RegistrationCache> {
        self.0.lock()
    }

    #[inline]
    pub fn register<B: AsRef<Span>>(&self, domain: &Arc<Domain>, buffer: B) -> Result<Registered<B>> {
        // A device that does not pin takes no descriptor, so a pool's need not be looked up for each message.
        if !domain.limits.registers_local || (!domain.limits.pins_memory && buffer.as_ref().is_pooled()) {
            return Ok(Registered { registration: None, buffer });
        }
        self.lock().register(domain, buffer)
    }
}

/// Registers memory on first use, and evicts the least recently used past a budget.
pub struct RegistrationCache {
    budget: usize,
    order: BTreeMap<u64, (Weak<Registrations>, Key)>,
    uses: u64,
    vacated: Vacated,
    stats: RegistrationCacheStats,
}

impl RegistrationCache {
    pub fn new(budget: usize) -> Self {
        Self { budget, order: BTreeMap::new(), uses: 0, vacated: Arc::default(), stats: Default::default() }
    }

    fn register<B: AsRef<Span>>(&mut self, domain: &Arc<Domain>, buffer: B) -> Result<Registered<B>> {
        let span = buffer.as_ref();
        let memory = span.memory();
        let mut key = Key { domain: domain.id, start: 0, end: memory.size(), open_to: None };
        if domain.limits.pins_memory && !span.is_pooled() {
            key.start = span.offset() / GRANULE * GRANULE;
            key.end = key.end.min((span.offset() + span.len()).next_multiple_of(GRANULE));
        }
        let registration = self.find_or_register(domain, memory, key, !span.is_pooled())?;
        Ok(Registered { registration: Some(registration), buffer })
    }

    /// Registers a pool's memory now, so that a failure comes before any message depends on it.
    pub fn pin(&mut self, domain: &Arc<Domain>, memory: &Arc<Memory>) -> Result<()> {
        if !domain.limits.registers_local {
            return Ok(());
        }
        let key = Key { domain: domain.id, start: 0, end: memory.size(), open_to: None };
        self.find_or_register(domain, memory, key, false).map(drop)
    }

    /// The registration that keeps all of this memory writable by the connection's peer, if there is one.
    pub fn find_open(&mut self, domain: &Domain, memory: &Memory, connection: Id) -> Option<Arc<Registration>> {
        self.find(memory, Key { domain: domain.id, start: 0, end: memory.size(), open_to: Some(connection) }, true)
    }

    /// Keeps one for [`Self::find_open`], until it is evicted or [`Self::close_regions_open_to`] is called.
    pub fn keep_open(&mut self, memory: &Memory, registration: Arc<Registration>, connection: Id) {
        let key = Key { domain: registration.device(), start: 0, end: memory.size(), open_to: Some(connection) };
        self.insert(memory, key, registration, true);
    }

    pub fn close_regions_open_to(&mut self, connection: Id) {
        self.remove_where(|key| key.open_to == Some(connection));
    }

    /// Drops what would keep a device open.
    pub fn forget_device(&mut self, device: DeviceId) {
        self.remove_where(|key| key.domain == device);
    }

    fn find_or_register(
        &mut self,
        domain: &Arc<Domain>,
        memory: &Arc<Memory>,
        key: Key,
        evictable: bool,
    ) -> Result<Arc<Registration>> {
        if let Some(registration) = self.find(memory, key, evictable) {
            return Ok(registration);
        }
        let extent = Extent::new(memory, key.start..key.end);
        let registration = self.making_room(|| domain.register(&extent))?;
        self.insert(memory, key, registration.clone(), evictable);
        Ok(registration)
    }

    fn find(&mut self, memory: &Memory, key: Key, evictable: bool) -> Option<Arc<Registration>> {
        self.stats.searches += u64::from(evictable);
        let mut registrations = memory.registrations.lock();
        let entry = registrations.get_mut(&key)?;
        let place = entry.last_use.and_then(|last_use| self.order.remove(&last_use));
        if let Some(place) = place {
            self.stats.hits += 1;
            self.uses += 1;
            self.order.insert(self.uses, place);
            entry.last_use = Some(self.uses);
        }
        Some(entry.registration.clone())
    }

    fn insert(&mut self, memory: &Memory, key: Key, registration: Arc<Registration>, evictable: bool) {
        self.uses += 1;
        let entry = Entry { registration, last_use: evictable.then_some(self.uses), vacated: self.vacated.clone() };
        memory.registrations.lock().insert(key, entry);
        if evictable {
            self.order.insert(self.uses, (Arc::downgrade(&memory.registrations), key));
            self.stats.bytes += key.end - key.start;
            self.evict_down_to(self.budget);
        }
    }

    /// At the limit of locked memory, gives up every idle registration and tries once more.
    fn making_room<T>(&mut self, register: impl Fn() -> Result<T>) -> Result<T> {
        match register() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.evict_down_to(0);
                register()
            }
            other => other,
        }
    }

    pub fn evict_down_to(&mut self, bytes: usize) {
        self.forget_vacated();
        let mut next = 0;
        while self.stats.bytes > bytes
            && let Some((&last_use, (entries, key))) = self.order.range(next..).next()
        {
            next = last_use + 1;
            if let Some(entries) = entries.upgrade() {
                let mut registrations = entries.lock();
                if registrations.get(key).is_some_and(|entry| Arc::strong_count(&entry.registration) == 1) {
                    registrations.remove(key);
                }
            }
            self.forget_vacated();
        }
    }

    fn remove_where(&mut self, is_unwanted: impl Fn(&Key) -> bool) {
        for (entries, key) in self.order.values().filter(|(_, key)| is_unwanted(key)) {
            if let Some(entries) = entries.upgrade() {
                entries.lock().remove(key);
            }
        }
        self.forget_vacated();
    }

    fn forget_vacated(&mut self) {
        for last_use in self.vacated.lock().drain(..) {
            if let Some((_, key)) = self.order.remove(&last_use) {
                self.stats.bytes -= key.end - key.start;
                self.stats.deletes += 1;
            }
        }
    }

    /// An empty cache that keeps nothing, and has this one's counters.
    pub fn successor(&mut self) -> Self {
        let mut successor = Self::new(0);
        successor.stats = RegistrationCacheStats { bytes: 0, ..self.stats() };
        successor
    }

    pub fn stats(&mut self) -> RegistrationCacheStats {
        self.forget_vacated();
        self.stats
    }
}

impl Drop for RegistrationCache {
    /// A region may outlive its manager, and must not keep the device open.
    fn drop(&mut self) {
        self.remove_where(|_| true);
    }
}
