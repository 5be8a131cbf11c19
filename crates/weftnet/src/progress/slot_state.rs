//! The one word through which any thread has a task run.
//!
//! A task is *listed* from the moment that a thread schedules it until its poller has run it and found that it needs nothing more.
//! Only the thread that lists a task takes the poller's lock. The poller takes a task off its list only if no cause has come
//! since the run began, so none is lost. `slot_state_model.rs` checks that with loom.

use std::ops::BitOr;

use super::atomic::AtomicU8;
use super::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// Why a task is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Causes(u8);

impl Causes {
    /// A call has changed the task, and has done the work that followed. Its deadline or its wants may be new.
    pub const TOUCHED: Self = Self(1);
    /// A link has events, or there is other work to do.
    pub const WOKEN: Self = Self(2);
    pub const TIMEOUT: Self = Self(4);
    const ALL: u8 = 7;

    #[inline]
    pub fn has(self, cause: Self) -> bool {
        self.0 & cause.0 != 0
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// Which polls are to run a task that has no cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wants(u8);

impl Wants {
    pub const NOTHING: Self = Self(0);
    /// Every poll, as nothing else would show that its links have events.
    pub const POLL: Self = Self(8);
    /// The polls that flush open pages.
    pub const FLUSH: Self = Self(16);
    const ALL: u8 = 24;

    #[inline]
    #[must_use]
    pub fn only_if(self, is_wanted: bool) -> Self {
        if is_wanted { self } else { Self::NOTHING }
    }
}

impl BitOr for Wants {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

const LISTED: u8 = 32;

#[derive(Default)]
pub struct SlotState(AtomicU8);

impl SlotState {
    /// Call this after the change that is the cause. Returns whether the caller must put the task on its poller's list.
    #[inline]
    #[must_use]
    pub fn schedule(&self, cause: Causes) -> bool {
        self.0.fetch_or(cause.0 | LISTED, AcqRel) & LISTED == 0
    }

    #[inline]
    pub fn has_cause(&self) -> bool {
        self.0.load(Acquire) & Causes::ALL != 0
    }

    #[inline]
    pub fn wants(&self, any_of: Wants) -> bool {
        self.0.load(Relaxed) & any_of.0 != 0
    }

    /// For the poller, just before it runs the task.
    #[inline]
    pub fn take_causes(&self) -> Causes {
        Causes(if self.has_cause() { self.0.fetch_and(!Causes::ALL, AcqRel) & Causes::ALL } else { 0 })
    }

    /// For the poller, after it has run the task. No other thread changes the wants.
    #[inline]
    pub fn set_wants(&self, wants: Wants) {
        let changed = (self.0.load(Relaxed) & Wants::ALL) ^ wants.0;
        if changed != 0 {
            self.0.fetch_xor(changed, AcqRel);
        }
    }

    /// For the poller. Returns whether the task has no cause and no wants, and so is listed no more.
    #[inline]
    #[must_use]
    pub fn try_unlist(&self) -> bool {
        self.0.load(Relaxed) == LISTED && self.0.compare_exchange(LISTED, 0, AcqRel, Relaxed).is_ok()
    }
}
