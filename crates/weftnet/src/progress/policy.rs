//! When a thread polls, and when it sleeps.
//!
//! While traffic lasts, the user's thread (the *host*) has a *lease* on its poller: it spins, or its own event loop sleeps on the
//! poller's descriptor. The background thread stands in when the lease runs out.
//!
//! One rule keeps work from being forgotten. A thread that has polled or changed a task afterwards either takes the lease, or
//! prepares the poller to sleep. A thread that ends the lease does so before it prepares. So either that thread sees the change,
//! or the changing thread sees that there is no lease, and takes a new one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::lease::Lease;
use super::spin_policy::Wait;
use super::{Findings, PagePolicy, Poller, Turn, Urgency, Wants};
use crate::link::{PollScope, Sleep};
use crate::platform::Sleeper;

/// How a call of [`Poller::busy_poll`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollOutcome {
    /// There are notices. Call again once they have been handled.
    Notices,
    /// There are notices, which the background thread found. That thread goes on, as traffic is too sparse to poll for.
    BackgroundNotices,
    /// Its time is up. Call again soon.
    OutOfTime,
    /// The caller may sleep. It is woken when there is more.
    Paused,
}

/// What the background thread does after a poll.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StandIn {
    Poll,
    /// A transfer goes on, which the host may take over.
    PollUnlessLeased,
    Sleep,
}

/// The lease.
impl Poller {
    /// The host will poll. Traffic does not wake the background thread from now on, unless the lease runs out.
    #[inline]
    pub fn take_lease(&self) {
        if !self.is_leased() {
            self.start_lease(&mut self.lease.lock());
        }
    }

    #[cold]
    fn start_lease(&self, lease: &mut Lease) {
        if !self.is_leased.swap(true, SeqCst) {
            self.watch(Sleeper::Background, false);
            lease.watchdog.start(self.platform.now());
        }
    }

    fn end_lease(&self, lease: &mut Lease) {
        self.is_leased.store(false, SeqCst);
        lease.watchdog.stop();
    }

    /// The lease's lock must be held.
    fn watch(&self, sleeper: Sleeper, is_watched: bool) {
        if self.is_watched[sleeper as usize].swap(is_watched, Relaxed) || is_watched {
            self.doorbells.watch(sleeper, is_watched);
            self.queues.iter().for_each(|queue| queue.watch(sleeper, is_watched));
        }
    }

    /// For a call that has changed a task. Its thread is expected to poll soon, and the watchdog makes up for it if not. But a
    /// parked task would notice the watchdog's delay, so if nobody polls for that task, the poller goes back to sleep.
    #[inline]
    pub fn follow_up(&self, urgency: Urgency, now: Instant) {
        self.users.note_caller();
        // Once the watchdog has taken over from a task that was polling, that task is not counted on.
        let must_pause = self.waits.is_any_parked() && !(self.waits.is_any_polling() && self.is_leased());
        if !must_pause {
            self.take_lease();
        }
        self.note_urgency(urgency, now);
        if must_pause {
            self.pause(PagePolicy::KeepFilling);
        }
    }

    /// As [`Self::follow_up`], for a host that has slept since its last send. Returns whether the host must
    /// [`busy_poll`](Self::busy_poll) soon. It need not if polling has not been paying.
    pub fn follow_up_after_sleep(&self, urgency: Urgency, now: Instant) -> bool {
        let is_skipped = self.lease.lock().spin.skip_if_backing_off();
        if !is_skipped {
            self.follow_up(urgency, now);
            return true;
        }
        self.note_urgency(urgency, now);
        self.poll_and_pause();
        self.host_has_notices()
    }
}

/// Polling.
impl Poller {
    /// Polls for at most `slice`, and less if there are notices or polling does not pay. `has_acted` says that the
    /// caller has sent or read since its last call. Returns also how long the thread has yielded its core.
    pub fn busy_poll(&self, slice: Duration, has_acted: bool) -> (PollOutcome, Duration) {
        let (mut now, mut yielded) = (self.platform.now(), Duration::ZERO);
        let (end, mut lease) = (now + slice, self.lease.lock());
        if has_acted {
            lease.spin.restart();
        } else if lease.spin.is_backing_off() && self.has_background_notices(&mut lease, now) {
            lease.spin.skip();
            return (PollOutcome::BackgroundNotices, yielded);
        }
        let outcome = loop {
            if !self.is_leased() {
                self.start_lease(&mut lease);
            }
            let is_tick = lease.begin_poll(now);
            drop(lease);
            let findings = self.poll_at(now, is_tick, PagePolicy::Release, PollScope::Data);
            self.take_lease();
            self.note_findings(findings, now);
            lease = self.lease.lock();
            if findings.has_notices || self.host_has_notices() {
                lease.spin.handle_traffic();
                break PollOutcome::Notices;
            }
            if findings.has_traffic {
                lease.spin.handle_traffic();
            } else {
                let is_transferring = lease.is_transferring(now);
                let wait = lease.spin.handle_empty_poll(is_transferring, now);
                if wait == Wait::Sleep {
                    drop(lease);
                    self.pause(PagePolicy::Release);
                    break if self.host_has_notices() { PollOutcome::Notices } else { PollOutcome::Paused };
                }
                // The host polls in a loop, so traffic need not wake its event loop.
                if self.is_watched[Sleeper::Host as usize].load(Relaxed) {
                    self.watch(Sleeper::Host, false);
                }
                let may_yield = wait == Wait::Yield || (wait == Wait::YieldToLocalPeer && lease.is_peer_local);
                if may_yield && now < end {
                    crate::platform::LockGuard::unlocked(&mut lease, std::thread::yield_now);
                    let time_away = self.platform.now() - now;
                    lease.spin.handle_yield(time_away);
                    yielded += time_away;
                }
            }
            if now >= end {
                break PollOutcome::OutOfTime;
            }
            now = self.platform.now();
        };
        (outcome, yielded)
    }

    /// During a transfer the host takes the lease at once. Each call that it made without one would wait for a long poll.
    fn has_background_notices(&self, lease: &mut Lease, now: Instant) -> bool {
        if lease.is_transferring(now) {
            self.start_lease(lease);
        }
        !self.is_leased() && self.host_has_notices()
    }

    /// For a host that traffic has woken. It does only what the message waits for, so a full poll must follow.
    pub fn poll_when_woken(&self) {
        self.take_lease();
        let now = self.platform.now();
        let poll = |scope| {
            let turn = self.turn(now, scope);
            let mut findings = self.list.run(&turn, Wants::POLL).findings;
            findings |= self.poll_queues(&turn);
            findings
        };
        let mut findings = poll(PollScope::Data);
        if !findings.has_traffic {
            self.lease.lock().was_woken_for_nothing = true;
            findings |= poll(PollScope::All);
        }
        self.take_lease();
        self.note_findings(findings, now);
    }

    /// For a call that needs a poll before it can go on. That call's connection may move, and so follow up on another poller.
    pub fn poll_within_call(&self, page_policy: PagePolicy) {
        self.take_lease();
        self.poll(page_policy, PollScope::Data);
        self.take_lease();
    }

    /// For a host that has no reason to spin.
    pub fn poll_and_pause(&self) {
        self.poll(PagePolicy::Release, PollScope::Data);
        self.pause(PagePolicy::Release);
    }

    /// One step of the background thread. `page_policy` says whether that thread may change open pages.
    pub fn stand_in(&self, step: StandIn, page_policy: PagePolicy) -> StandIn {
        {
            let mut lease = self.lease.lock();
            if step == StandIn::PollUnlessLeased && self.is_leased() {
                return StandIn::Sleep;
            }
            self.end_lease(&mut lease);
        }
        let findings = self.poll(page_policy, PollScope::All);
        // The host is woken first, as it waits for nothing that follows.
        self.wake_host(findings);
        if self.is_leased() {
            return StandIn::Sleep;
        }
        if findings.has_traffic && self.lease.lock().is_transferring(self.platform.now()) {
            return StandIn::PollUnlessLeased;
        }
        let (may_sleep, findings) = self.prepare_to_sleep(None);
        if findings.has_notices {
            self.wake_host(findings);
        }
        if may_sleep { StandIn::Sleep } else { StandIn::Poll }
    }

    fn wake_host(&self, findings: Findings) {
        match &self.host {
            Some(host) if host.has_notices() => host.wake(),
            None if findings.has_notices => self.watcher.handle_stand_in(),
            _ => {}
        }
    }
}

/// Sleeping.
impl Poller {
    /// Ends the host's polling, and sees that traffic wakes a thread. A host must still take the notices that turn up meanwhile.
    ///
    /// A lease that runs out wakes the background thread for nothing, so with sparse traffic the host keeps none.
    pub fn pause(&self, page_policy: PagePolicy) {
        let start = self.platform.now();
        {
            let mut lease = self.lease.lock();
            lease.is_host_watching = self.watcher.is_watching();
            let is_traffic_dense = lease.watchdog.note_pause(start);
            if lease.is_host_watching && is_traffic_dense {
                self.start_lease(&mut lease)
            } else {
                self.end_lease(&mut lease)
            }
        }
        // A writer that goes to sleep has ended its round, and removing its corks at once spares a timer.
        let pages = Some(page_policy).filter(|policy| *policy == PagePolicy::Release);
        let (mut may_sleep, _) = self.prepare_to_sleep(pages);
        if !may_sleep {
            self.poll(page_policy, PollScope::All);
            (may_sleep, _) = self.prepare_to_sleep(pages);
        }
        if !may_sleep {
            self.platform.wake();
        }
        // The time spent here was no pause of the writer's, so a burst that lasted until then goes on.
        if page_policy == PagePolicy::KeepFilling && self.bursts.is_on(start) {
            self.bursts.extend(self.platform.now());
        }
    }

    /// Sees that traffic and the next timer wake a thread. Returns false if there is more to do first.
    fn prepare_to_sleep(&self, pages: Option<PagePolicy>) -> (bool, Findings) {
        // What a quick look misses, the background thread finds when the lease ends.
        let is_quick = self.is_leased() && !self.lease.lock().was_woken_for_nothing;
        let (scope, now) = (if is_quick { PollScope::Data } else { PollScope::All }, self.platform.now());
        let turn = Turn { pages, before_sleep: Some(scope), ..self.turn(now, scope) };
        let pass = self.list.run(&turn, Wants::POLL | Wants::FLUSH);
        self.note_findings(pass.findings, now);
        (pass.sleep != Sleep::NotYet && self.arm(pass.sleep, scope), pass.findings)
    }

    fn arm(&self, sleep_of_tasks: Sleep, scope: PollScope) -> bool {
        let lease = &mut *self.lease.lock();
        let (sleep_of_list, next_timer) = self.list.check_sleep();
        let mut sleep = sleep_of_tasks.and(sleep_of_list);
        for queue in &self.queues {
            if sleep != Sleep::NotYet {
                sleep = sleep.and(queue.prepare_to_sleep(scope));
            }
        }
        if sleep == Sleep::NotYet {
            return false;
        }
        let is_leased = self.is_leased();
        lease.was_woken_for_nothing = false;
        self.doorbells.prepare_to_sleep();
        self.watch(Sleeper::Host, sleep.uses_descriptors() && lease.is_host_watching);
        self.watch(Sleeper::Background, sleep.uses_descriptors() && !is_leased);

        let now = self.platform.now();
        let latest = sleep.limit().map(|limit| now + limit);
        if is_leased {
            // A timer can wait for the host's next poll, or for the end of its lease.
            lease.watchdog.expire_by(latest, now);
            // The descriptor shows links that come or go, so a tick has only the lease to renew.
            lease.next_tick = lease.watchdog.renewal_due().map_or(lease.next_tick, |due| due.max(lease.next_tick));
        } else {
            lease.watchdog.set_timer(latest.into_iter().chain(next_timer).min(), now);
        }
        true
    }
}
