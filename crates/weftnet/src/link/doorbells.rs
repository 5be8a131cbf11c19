//! Watches the descriptors of the links that share no queue, for one poller, and wakes the owners of those that are readable.
//!
//! Looking at such a link costs a few nanoseconds in shared memory, and a system call on tcp. So a few links are simply polled.
//! With many, the idle ones are *dormant*: they are armed, and looked at again only when their doorbells ring.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::task::Waker;

use parking_lot::Mutex;

use super::{PollScope, Rest};
use crate::Result;
use crate::platform::{Platform, ReadySet, Sleeper, Watchers};
use crate::table::{Id, Table};

/// While any link is dormant, one poll in this many asks the kernel which doorbells have rung.
const POLLS_BETWEEN_CHECKS: u32 = 32;

/// What a look at a link costs.
#[derive(Clone, Copy)]
pub enum LookCost {
    Load,
    SystemCall,
}

impl LookCost {
    /// Up to this many links of the kind, none is ever dormant.
    fn always_polled(self) -> usize {
        match self {
            Self::Load => 16,
            Self::SystemCall => 2,
        }
    }
}

#[derive(Default)]
struct State {
    /// It is opened with the first link.
    ready: Option<ReadySet>,
    bells: Table<(Arc<AtomicBool>, Waker)>,
    watchers: Watchers,
}

pub struct Doorbells {
    state: Mutex<State>,
    /// By [`LookCost`].
    links: [AtomicUsize; 2],
    dormant_links: AtomicUsize,
    polls_until_check: AtomicU32,
    platform: Arc<dyn Platform>,
}

impl Doorbells {
    pub fn new(platform: Arc<dyn Platform>) -> Arc<Self> {
        let (state, links, dormant_links, polls_until_check) = Default::default();
        Arc::new(Self { state, links, dormant_links, polls_until_check, platform })
    }

    pub(super) fn add(self: &Arc<Self>, descriptors: &[BorrowedFd<'_>], cost: LookCost, waker: &Waker) -> Result<Bell> {
        let is_rung = Arc::<AtomicBool>::default();
        let State { ready, bells, .. } = &mut *self.state.lock();
        let ready = match ready {
            Some(ready) => ready,
            unopened => {
                let ready = ReadySet::new()?;
                self.platform.add_queue(&ready)?;
                unopened.insert(ready)
            }
        };
        let id = bells.insert_with(|id| {
            let added = descriptors.iter().try_for_each(|descriptor| ready.add(descriptor, id.0 as usize));
            added.inspect_err(|_| descriptors.iter().for_each(|descriptor| ready.remove(descriptor)))?;
            Ok((is_rung.clone(), waker.clone()))
        })?;
        self.links[cost as usize].fetch_add(1, Relaxed);
        Ok(Bell { doorbells: self.clone(), id, cost, is_rung, is_dormant: false, uses: [true; 2] })
    }

    #[inline]
    fn has_many(&self, cost: LookCost) -> bool {
        self.links[cost as usize].load(Relaxed) > cost.always_polled()
    }

    /// Returns whether any doorbell has rung.
    #[inline]
    pub fn poll(&self, scope: PollScope) -> bool {
        let is_due = scope == PollScope::All || self.has_many(LookCost::SystemCall) || self.is_check_due();
        is_due && self.answer()
    }

    #[inline]
    fn is_check_due(&self) -> bool {
        if self.dormant_links.load(Relaxed) == 0 {
            return false;
        }
        let left = self.polls_until_check.load(Relaxed);
        self.polls_until_check.store(left.saturating_sub(1), Relaxed);
        left == 0
    }

    fn answer(&self) -> bool {
        let state = self.state.lock();
        let rung = state.ready.as_ref().filter(|_| state.bells.len() > 0).map(ReadySet::readable).unwrap_or_default();
        // More may be waiting behind these.
        self.polls_until_check.store(if rung.is_empty() { POLLS_BETWEEN_CHECKS } else { 0 }, Relaxed);
        for (is_rung, waker) in rung.iter().filter_map(|number| state.bells.get(Id(*number as u64))) {
            is_rung.store(true, Release);
            waker.wake_by_ref();
        }
        !rung.is_empty()
    }

    /// The first poll after a sleep asks the kernel.
    pub fn prepare_to_sleep(&self) {
        self.polls_until_check.store(0, Relaxed);
    }

    pub fn watch(&self, sleeper: Sleeper, is_watched: bool) {
        let State { ready, bells, watchers } = &mut *self.state.lock();
        let is_watched = is_watched && bells.len() > 0;
        if let Some(ready) = ready.as_ref().filter(|_| watchers.set(sleeper, is_watched)) {
            self.platform.watch_queue(sleeper, ready, is_watched);
        }
    }

    /// Gives its descriptor back, once every link has closed.
    pub fn close(&self) {
        self.state.lock().ready = None;
    }
}

/// One link's place among the [`Doorbells`].
pub struct Bell {
    doorbells: Arc<Doorbells>,
    id: Id,
    cost: LookCost,
    is_rung: Arc<AtomicBool>,
    is_dormant: bool,
    /// Whether the link has had traffic since the last call of [`Self::age`], and before that.
    uses: [bool; 2],
}

impl Bell {
    /// For each poll of the link. Returns whether its descriptors have been readable since the last call.
    #[inline]
    pub fn note_poll(&mut self, scope: PollScope) -> bool {
        if std::mem::take(&mut self.is_dormant) {
            self.doorbells.dormant_links.fetch_sub(1, Relaxed);
        }
        if scope == PollScope::All {
            self.age();
        }
        self.is_rung.load(Relaxed) && self.is_rung.swap(false, AcqRel)
    }

    #[inline]
    pub fn note_traffic(&mut self) {
        self.uses[0] = true;
    }

    pub fn note_rest(&mut self, rest: Rest) {
        self.age();
        if rest == Rest::Dormant && !std::mem::replace(&mut self.is_dormant, true) {
            self.doorbells.dormant_links.fetch_add(1, Relaxed);
        }
    }

    fn age(&mut self) {
        self.uses = [false, self.uses[0]];
    }

    /// Whether the poller has so many links of this kind that it asks the kernel about them.
    #[inline]
    pub fn is_one_of_many(&self) -> bool {
        self.doorbells.has_many(self.cost)
    }

    #[inline]
    pub fn wants_polling(&self) -> bool {
        self.uses != [false; 2] || !self.is_one_of_many()
    }

    /// Closing the descriptors is not enough while a forked child has them too.
    pub fn remove(self, descriptors: &[BorrowedFd<'_>]) {
        let State { ready, bells, .. } = &mut *self.doorbells.state.lock();
        ready.iter().for_each(|ready| descriptors.iter().for_each(|descriptor| ready.remove(descriptor)));
        bells.remove(self.id);
        self.doorbells.links[self.cost as usize].fetch_sub(1, Relaxed);
        self.doorbells.dormant_links.fetch_sub(self.is_dormant.into(), Relaxed);
    }
}
