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

use super::{Causes, Findings, Report, Seat, Timers, Turn, Wants};
use crate::link::{PollScope, Sleep};
use crate::platform::Platform;

/// While no more are listed, a task that needs nothing stays until the next thorough poll. Its next message then takes no lock.
const FEW_TASKS: usize = 16;
/// A task that another thread has in hand cannot be armed, so a thread that sleeps meanwhile looks again after this long.
const IN_HAND_SLEEP: Duration = Duration::from_micros(250);

#[derive(Default)]
struct State {
    seats: VecDeque<Arc<Seat>>,
    in_hand: usize,
    timers: Timers<Arc<Seat>>,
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

    pub fn push(&self, seat: Arc<Seat>) {
        self.state.lock().seats.push_back(seat);
    }

    /// Returns false if the seat was not waiting here.
    pub fn remove(&self, seat: &Arc<Seat>) -> bool {
        let mut state = self.state.lock();
        state.timers.set(seat, None);
        let position = state.seats.iter().position(|listed| listed == seat);
        position.and_then(|position| state.seats.remove(position)).is_some()
    }

    pub fn wake_poller(&self) {
        self.platform.wake();
    }

    pub fn is_wanted(&self, wants: Wants) -> bool {
        self.state.lock().seats.iter().any(|seat| seat.state.wants(wants))
    }

    /// Runs each task that has a cause, or any of these wants.
    #[inline]
    pub fn run(&self, turn: &Turn<'_>, wanted: Wants) -> Pass {
        let (mut findings, mut sleep) = (Findings::default(), Sleep::UntilWoken);
        let mut state = self.state.lock();
        for _ in 0..state.seats.len() {
            let Some(seat) = state.seats.pop_front() else { break };
            if seat.state.has_cause() || seat.state.wants(wanted) {
                state.in_hand += 1;
                let report = MutexGuard::unlocked(&mut state, || run_task(&seat, turn));
                state.in_hand -= 1;
                findings |= report.findings;
                if report.sleep != Sleep::UntilWoken {
                    sleep = sleep.and(report.sleep);
                }
                if seat.home_number.load(Relaxed) != self.number {
                    MutexGuard::unlocked(&mut state, || pass_on(&seat));
                    continue;
                }
                state.set_timer(&seat, report.deadline, turn.is_leased);
            }
            let may_stay = state.seats.len() < FEW_TASKS && turn.look.scope == PollScope::Data;
            if may_stay || !seat.state.try_unlist() {
                state.seats.push_back(seat);
            }
        }
        Pass { findings, sleep, next_timer: state.timers.next() }
    }

    /// Schedules the tasks whose time has come.
    pub fn fire_timers(&self, now: Instant) {
        let pop_due = || self.state.lock().timers.pop_due(now);
        std::iter::from_fn(pop_due).for_each(|seat| seat.schedule(Causes::TIMEOUT));
    }

    /// For when the tasks have been armed. Returns how long the thread may sleep, and when the next timer is due.
    pub fn check_sleep(&self) -> (Sleep, Option<Instant>) {
        let state = self.state.lock();
        let sleep = match (state.seats.iter().any(|seat| seat.state.has_cause()), state.in_hand) {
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
    fn set_timer(&mut self, seat: &Arc<Seat>, deadline: Option<Instant>, may_be_early: bool) {
        let set = self.timers.get(seat);
        let is_early = set.zip(deadline).is_some_and(|(set, deadline)| set < deadline);
        if set != deadline && !(is_early && may_be_early) {
            self.timers.set(seat, deadline);
        }
    }
}

#[inline]
fn run_task(seat: &Seat, turn: &Turn<'_>) -> Report {
    let causes = seat.state.take_causes();
    let report = seat.task.upgrade().map_or_else(Report::default, |task| task.run(turn, causes));
    seat.state.set_wants(report.wants);
    if report.sleep == Sleep::NotYet {
        // The seat is listed already.
        _ = seat.state.schedule(Causes::WOKEN);
    }
    report
}

/// For a seat that has moved while it was in hand.
#[cold]
fn pass_on(seat: &Arc<Seat>) {
    seat.enlist();
    seat.schedule_and_wake();
}
