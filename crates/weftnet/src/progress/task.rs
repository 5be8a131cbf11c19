//! What a poller runs, and what the two tell each other.

use std::ops::BitOrAssign;
use std::time::Instant;

use super::run_list::RunList;
use super::{Causes, Wants};
use crate::link::{Look, PollScope, Sleep};

/// Something that owns links or timers. The poller holds no lock while it calls a task.
pub trait Task: Send + Sync {
    /// Does everything that can be done now.
    fn run(&self, turn: &Turn<'_>, causes: Causes) -> Report;
}

/// What a poll may do to open pages. In Node that depends on whether its thread is their writer. In Rust a page has a
/// lock, so every thread counts as its writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PagePolicy {
    /// For their writer, between bursts: send them, and give them back to their pools.
    Release,
    /// For their writer, in mid-burst.
    KeepFilling,
    /// For any other thread: send them, but leave them open, as the writer may be using one at this moment.
    SendOnly,
}

/// How soon a task needs the next poll.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Only the peer or a timer can give it more to do.
    #[default]
    Idle,
    /// Something of its own waits for a poll.
    AwaitsPoll,
    /// Large amounts are in flight, which show nothing until they are through.
    Transferring,
}

/// The circumstances in which tasks are run.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub now: Instant,
    pub look: Look,
    /// `None` if open pages are to be left alone.
    pub pages: Option<PagePolicy>,
    /// A writer has sent a message by itself, on any connection, since the pages were last flushed.
    pub has_sent_at_once: bool,
    /// Another poll will follow soon, so work that no user waits for can be left to that.
    pub is_leased: bool,
    /// The thread is about to sleep, so the task is to arm its links with this scope, and not to poll them.
    pub before_sleep: Option<PollScope>,
    pub(super) list: &'a RunList,
}

impl Turn<'_> {
    /// Whether any of the poller's connections has an open page that is in use.
    pub fn has_active_pages(&self) -> bool {
        self.list.is_wanted(Wants::FLUSH)
    }
}

/// What has come of running tasks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Findings {
    /// A link had an event.
    pub has_traffic: bool,
    /// A user has been told something, and would like to run.
    pub has_notices: bool,
    pub urgency: Urgency,
    /// Whether the latest page came through shared memory, if any came.
    pub is_peer_local: Option<bool>,
}

impl BitOrAssign for Findings {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.has_traffic |= other.has_traffic;
        self.has_notices |= other.has_notices;
        self.urgency = self.urgency.max(other.urgency);
        self.is_peer_local = other.is_peer_local.or(self.is_peer_local);
    }
}

/// What a task says after its turn.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub findings: Findings,
    pub wants: Wants,
    /// When it is next to be run with [`Causes::TIMEOUT`].
    pub deadline: Option<Instant>,
    /// How long its thread may sleep. [`Sleep::NotYet`] has the next poll run it again.
    pub sleep: Sleep,
}

impl Default for Report {
    fn default() -> Self {
        Self { findings: Findings::default(), wants: Wants::NOTHING, deadline: None, sleep: Sleep::UntilWoken }
    }
}
