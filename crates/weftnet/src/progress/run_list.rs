//! The tasks that a poller is to run, and their timers.
//!
//! The lock is let go while a task runs, and the task is then *in hand*: off the list, and the business of the thread that runs it.
//! So threads that poll side by side share the tasks out, and none waits for another's copies.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::{Causes, Findings, Report, TaskSlot, Timers, Turn, Wants};
use crate::link::{PollScope, Sleep};
use crate::platform::Platform;

/// While no more are listed, a task that needs nothing stays until the next thorough poll. Its next message then takes no lock.
const FEW_TASKS: usize = 16;
/// A task that another thread has in hand cannot be armed, so a thread that sleeps meanwhile looks again after this long.
const IN_HAND_SLEEP: Duration = Duration::from_micros(250);

#[derive(Default)]
struct State {
    slots: VecDeque<Arc<TaskSlot>>,
    in_hand: usize,
    timers: Timers<Arc<TaskSlot>>,
}

/// Threads that have a poller each must not share a cache line.
#[repr(align(128))]
pub struct RunList {
    state: Mutex<State>,
    pub number: u64,
    platform: Arc<dyn Platform>,
}

/// What has come of going through the list once.
pub struct Pass {
    pub findings: Findings,
    pub sleep: Sleep,
    pub next_timer: Option<Instant>,
}

impl RunList {
    pub fn new(platform: Arc<dyn Platform>) -> Arc<Self> {
        static LISTS: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { state: Mutex::default(), number: LISTS.fetch_add(1, Relaxed), platform })
    }

    pub fn push(&self, slot: Arc<TaskSlot>) {
        self.state.lock().slots.push_back(slot);
    }

    /// Returns false if the slot was not waiting here.
    pub fn remove(&self, slot: &Arc<TaskSlot>) -> bool {
        let mut state = self.state.lock();
        state.timers.set(slot, None);
        let position = state.slots.iter().position(|listed| listed == slot);
        position.and_then(|position| state.slots.remove(position)).is_some()
    }

    pub fn wake_poller(&self) {
        self.platform.wake();
    }

    pub fn is_wanted(&self, wants: Wants) -> bool {
        self.state.lock().slots.iter().any(|slot| slot.state.wants(wants))
    }

    /// Runs each task that has a cause, or any of these wants.
    #[inline]
    pub fn run(&self, turn: &Turn<'_>, wanted: Wants) -> Pass {
        let (mut findings, mut sleep) = (Findings::default(), Sleep::UntilWoken);
        let mut state = self.state.lock();
        for _ in 0..state.slots.len() {
            let Some(slot) = state.slots.pop_front() else { break };
            if slot.state.has_cause() || slot.state.wants(wanted) {
                state.in_hand += 1;
                let report = MutexGuard::unlocked(&mut state, || run_task(&slot, turn));
                state.in_hand -= 1;
                findings |= report.findings;
                if report.sleep != Sleep::UntilWoken {
                    sleep = sleep.and(report.sleep);
                }
                if slot.home_number.load(Relaxed) != self.number {
                    MutexGuard::unlocked(&mut state, || pass_on(&slot));
                    continue;
                }
                state.set_timer(&slot, report.deadline, turn.is_leased);
            }
            let may_stay = state.slots.len() < FEW_TASKS && turn.look.scope == PollScope::Data;
            if may_stay || !slot.state.try_unlist() {
                state.slots.push_back(slot);
            }
        }
        Pass { findings, sleep, next_timer: state.timers.next() }
    }

    /// Schedules the tasks whose time has come.
    pub fn fire_timers(&self, now: Instant) {
        let pop_due = || self.state.lock().timers.pop_due(now);
        std::iter::from_fn(pop_due).for_each(|slot| slot.schedule(Causes::TIMEOUT));
    }

    /// For when the tasks have been armed. Returns how long the thread may sleep, and when the next timer is due.
    pub fn check_sleep(&self) -> (Sleep, Option<Instant>) {
        let state = self.state.lock();
        let sleep = match (state.slots.iter().any(|slot| slot.state.has_cause()), state.in_hand) {
            (true, _) => Sleep::NotYet,
            (false, 0) => Sleep::UntilWoken,
            (false, _) => Sleep::AtMost(IN_HAND_SLEEP),
        };
        (sleep, state.timers.next())
    }
}

impl State {
    /// A timer that is early finds nothing to do. That is cheaper than moving the timer, unless it would wake a thread.
    #[inline]
    fn set_timer(&mut self, slot: &Arc<TaskSlot>, deadline: Option<Instant>, may_be_early: bool) {
        let set = self.timers.get(slot);
        let is_early = set.zip(deadline).is_some_and(|(set, deadline)| set < deadline);
        if set != deadline && !(is_early && may_be_early) {
            self.timers.set(slot, deadline);
        }
    }
}

#[inline]
fn run_task(slot: &TaskSlot, turn: &Turn<'_>) -> Report {
    let causes = slot.state.take_causes();
    let report = slot.task.upgrade().map_or_else(Report::default, |task| task.run(turn, causes));
    slot.state.set_wants(report.wants);
    if report.sleep == Sleep::NotYet {
        // The slot is listed already.
        _ = slot.state.schedule(Causes::WOKEN);
    }
    report
}

/// For a slot that has moved while it was in hand.
#[cold]
fn pass_on(slot: &Arc<TaskSlot>) {
    slot.enlist();
    slot.schedule_and_wake();
}
