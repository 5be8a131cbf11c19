//! One poll: runs the tasks that are due, reads the queues and doorbells, runs the tasks that those have woken, and then the timers.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::lease::Lease;
use super::pollers::Users;
use super::run_list::RunList;
use super::waiting::Waits;
use super::watcher::Watcher;
use super::{Bursts, Findings, PagePolicy, Turn, Urgency, Wants};
use crate::ManagerOptions;
use crate::link::{Doorbells, Look, PollScope, SharedQueue};
use crate::memory::Staging;
use crate::platform::{Lock, Platform};

/// A timer this late means that the process was stopped. What came meanwhile is read before any deadline is enforced.
const STOPPED: Duration = Duration::from_millis(50);
const POLLS_AFTER_STOP: usize = 64;

/// An event loop that collects its connections' notices, as Node's does. Its thread is the only one that makes calls.
/// Rust's tasks need no host, as each connection wakes its own.
pub trait Host: Send + Sync {
    fn has_notices(&self) -> bool;
    /// There are notices. This is called on the background thread, with no lock held.
    fn wake(&self);
}

pub struct PollerSetup {
    pub platform: Arc<dyn Platform>,
    /// What an event loop can sleep on. It is readable when there is traffic that no thread spins for.
    pub host_descriptor: Option<Arc<OwnedFd>>,
    pub queues: Vec<Arc<SharedQueue>>,
    pub host: Option<Arc<dyn Host>>,
}

/// Threads that have a poller each must not share a cache line.
#[repr(align(128))]
pub struct Poller {
    pub platform: Arc<dyn Platform>,
    pub doorbells: Arc<Doorbells>,
    pub bursts: Arc<Bursts>,
    /// Its connections stage here, so that a buffer is reused on the core that has it in its cache.
    pub staging: Arc<Staging>,
    /// It never holds anything but sealed pages, for links whose peers can read what is sent from.
    pub sealed_staging: Arc<Staging>,
    pub watcher: Arc<Watcher>,
    pub(super) queues: Vec<Arc<SharedQueue>>,
    pub(super) list: Arc<RunList>,
    /// It is taken before a queue's lock and the list's, and never while a task's is held.
    pub(super) lease: Lock<Lease>,
    pub(super) is_leased: AtomicBool,
    /// By `Sleeper`: whether traffic wakes that thread.
    pub(super) is_watched: [AtomicBool; 2],
    pub(super) waits: Waits,
    pub(super) users: Users,
    pub(super) host: Option<Arc<dyn Host>>,
}

impl Poller {
    pub fn new(
        PollerSetup { platform, host_descriptor, queues, host }: PollerSetup,
        options: &ManagerOptions,
    ) -> Arc<Self> {
        Arc::new(Self {
            doorbells: Doorbells::new(platform.clone()),
            bursts: Bursts::new(platform.now()).into(),
            staging: Arc::default(),
            sealed_staging: Arc::default(),
            watcher: Watcher::new(host_descriptor, options.runtime_has_io).into(),
            queues,
            list: RunList::new(platform.clone()),
            lease: Lock::new(Lease::new(platform.clone(), options.spin)),
            is_leased: false.into(),
            is_watched: Default::default(),
            waits: Waits::default(),
            users: Users::default(),
            host,
            platform,
        })
    }

    /// Whether the host has said that it will poll: in a loop, or when traffic wakes it.
    #[inline]
    pub fn is_leased(&self) -> bool {
        self.is_leased.load(SeqCst)
    }

    #[inline]
    pub(super) fn host_has_notices(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.has_notices())
    }

    #[inline]
    pub fn look(&self, scope: PollScope) -> Look {
        Look { scope, is_spinning: !self.is_watched.iter().any(|is_watched| is_watched.load(Relaxed)) }
    }

    #[inline]
    pub(super) fn turn(&self, now: Instant, scope: PollScope) -> Turn<'_> {
        let (look, is_leased, list) = (self.look(scope), self.is_leased(), &*self.list);
        Turn { now, look, pages: None, has_sent_at_once: false, is_leased, before_sleep: None, list }
    }

    /// Makes progress once, without blocking. Afterwards the caller must hold the lease, or prepare the poller to sleep.
    pub fn poll(&self, page_policy: PagePolicy, scope: PollScope) -> Findings {
        let now = self.platform.now();
        let is_tick = self.lease.lock().begin_poll(now);
        let findings = self.poll_at(now, is_tick, page_policy, scope);
        self.note_findings(findings, now);
        findings
    }

    #[inline]
    pub(super) fn poll_at(&self, now: Instant, is_tick: bool, page_policy: PagePolicy, scope: PollScope) -> Findings {
        let turn = self.turn(now, if is_tick { PollScope::All } else { scope });
        let pages = Some(page_policy).filter(|policy| *policy != PagePolicy::KeepFilling || is_tick);
        let has_sent_at_once = pages.is_some() && self.bursts.take_sent_at_once();
        let pass = self
            .list
            .run(&Turn { pages, has_sent_at_once, ..turn }, Wants::POLL | Wants::FLUSH.only_if(pages.is_some()));
        let mut findings = pass.findings;
        findings |= self.poll_queues(&turn);
        if let Some(first) = pass.next_timer.filter(|due| *due <= now) {
            findings |= self.run_timers(&turn, first + STOPPED <= now);
        }
        findings
    }

    #[inline]
    pub(super) fn poll_queues(&self, turn: &Turn<'_>) -> Findings {
        let (mut findings, mut has_woken) = (Findings::default(), self.doorbells.poll(turn.look.scope));
        for queue in &self.queues {
            queue.post_shared_receives();
            let found = queue.poll(turn.look.scope);
            has_woken |= found.has_events;
            findings.has_traffic |= found.has_events;
            if found.is_transferring {
                findings.urgency = Urgency::Transferring;
            }
        }
        if has_woken {
            findings |= self.list.run(turn, Wants::NOTHING).findings;
        }
        findings
    }

    #[cold]
    fn run_timers(&self, turn: &Turn<'_>, was_stopped: bool) -> Findings {
        let mut findings = if was_stopped { self.catch_up_at(turn.now) } else { Findings::default() };
        self.list.fire_timers(turn.now);
        findings |= self.list.run(turn, Wants::NOTHING).findings;
        findings
    }

    /// Takes what has reached this host. A process that was frozen has not heard yet that its peers gave up on it.
    pub fn catch_up(&self) {
        let now = self.platform.now();
        self.note_findings(self.catch_up_at(now), now);
    }

    fn catch_up_at(&self, now: Instant) -> Findings {
        let (turn, mut findings) = (Turn { is_leased: false, ..self.turn(now, PollScope::All) }, Findings::default());
        for _ in 0..POLLS_AFTER_STOP {
            let mut found = self.list.run(&turn, Wants::POLL).findings;
            found |= self.poll_queues(&turn);
            findings |= found;
            if !found.has_traffic {
                break;
            }
        }
        findings
    }

    /// For a call that has more steps to come, the last of which calls [`Self::follow_up`].
    #[inline]
    pub fn note_urgency(&self, urgency: Urgency, now: Instant) {
        self.note_findings(Findings { urgency, ..Findings::default() }, now);
    }

    #[inline]
    pub(super) fn note_findings(&self, findings: Findings, now: Instant) {
        if findings.urgency != Urgency::Idle {
            let mut lease = self.lease.lock();
            lease.apply_urgency(findings.urgency, now);
            lease.is_peer_local = findings.is_peer_local.unwrap_or(lease.is_peer_local);
        }
    }

    /// Call this every few seconds. Frees what has not been needed since the last call.
    pub fn trim(&self) {
        self.staging.trim();
        self.sealed_staging.trim();
        self.queues.iter().for_each(|queue| queue.with(|queue| queue.trim()));
    }
}
