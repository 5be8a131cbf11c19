//! A connection as threads share it: its lock, whom it tells of changes, and its place with a poller.
//!
//! A user's call that changes the connection has one shape. It takes the connection's lock, changes the connection and collects the notices. With the lock let go,
//! it delivers those notices, and has the connection's poller follow up.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use parking_lot::{MappedMutexGuard, Mutex};
use rustc_hash::FxHashMap;

use super::io::{ConnectionId, Io};
use super::joining::Joining;
use super::notice_board::NoticeBoard;
use super::rail_link::RailLink;
use super::remote_memory::RemoteMemory;
use super::send::{PageWriter, SendBuffers};
use super::shared_pool::{PoolWaiter, SharedSendPool};
use super::state::{Carrier, Connection};
use super::stats::ConnectionStats;
use super::status::{Description, Notices};
use super::turn::take_turn;
use crate::Error;
use crate::link::{Network, PollScope};
use crate::platform::{Lock, LockGuard};
use crate::progress::{Affinity, Causes, PagePolicy, Poller, Pollers, Report, Signal, Task, TaskSlot, Turn, Urgency};
use crate::protocol::RailTerms;

/// What all of a manager's connections have around them.
pub struct Surroundings {
    pub pollers: Arc<Pollers>,
    pub network: Arc<dyn Network>,
    pub shared_pool: Option<Arc<SharedSendPool>>,
    /// Without a board, each connection raises its own signal.
    pub board: Option<Arc<NoticeBoard>>,
}

struct Guarded {
    connection: Connection,
    affinity: Affinity,
    deadline: Option<Instant>,
    is_in_line_for_pool: bool,
}

/// Threads that have their own connections must not share a cache line.
#[repr(align(128))]
pub struct SharedConnection {
    pub id: ConnectionId,
    pub description: Arc<Description>,
    /// It is raised with each notice, unless the manager has a [`NoticeBoard`], as in Node.
    pub signal: Signal,
    /// `None` if the connection is raw, or does not send.
    pub(super) writer: Option<PageWriter>,
    /// A longer message cannot go straight to the link, so no call is made to try.
    pub(super) longest_alone: AtomicUsize,
    /// It is taken after the control plane's lock, and before that of a page, a queue or a poller's list.
    guarded: Lock<Guarded>,
    slot: Arc<TaskSlot>,
    /// The number of its poller.
    home: AtomicUsize,
    /// Thousands of transfers may wait at once, and a report concerns only one. So each has a signal, by its handle.
    transfer_signals: Mutex<FxHashMap<u64, Arc<Signal>>>,
    control: Waker,
    around: Arc<Surroundings>,
    this: Weak<Self>,
}

/// What a call leaves to its poller.
#[must_use]
pub(super) struct FollowUp {
    pub urgency: Urgency,
    pub now: Instant,
}

impl SharedConnection {
    /// `control` is woken when the control plane has to look at the connection.
    pub fn new(
        id: ConnectionId,
        description: Description,
        (carrier, buffers): (Carrier, Option<SendBuffers>),
        around: &Arc<Surroundings>,
        control: Waker,
    ) -> Arc<Self> {
        let (description, poller) = (Arc::new(description), around.pollers.first.clone());
        Arc::new_cyclic(|this: &Weak<Self>| {
            let slot = TaskSlot::new(this.clone(), &poller);
            let (network, link_scheduler, waker) =
                (around.network.clone(), slot.clone().into(), slot.waker_for_any_thread());
            let io = Io { id, now: poller.platform.now(), network, poller, link_scheduler, waker };
            let mut connection = Connection::new(description.clone(), io, carrier, buffers);
            connection.attach_links().unwrap_or_else(|error| connection.fail(error));
            let writer = connection.page_writer();
            let guarded = Lock::new(Guarded {
                connection,
                affinity: Affinity::default(),
                deadline: None,
                is_in_line_for_pool: false,
            });
            let (signal, longest_alone, home, transfer_signals) = Default::default();
            let (around, this) = (around.clone(), this.clone());
            Self {
                id,
                description,
                signal,
                writer,
                longest_alone,
                guarded,
                slot,
                home,
                transfer_signals,
                control,
                around,
                this,
            }
        })
    }

    #[inline]
    pub fn poller(&self) -> &Arc<Poller> {
        self.around.pollers.get(self.home.load(Relaxed))
    }

    /// For calls that leave the connection nothing to do, such as reading its status. Other calls need [`Self::update`].
    #[inline]
    pub fn lock(&self) -> MappedMutexGuard<'_, Connection> {
        LockGuard::map(self.guarded.lock(), |guarded| &mut guarded.connection)
    }

    /// Changes the connection, and lets it act on that.
    pub fn update<T>(&self, change: impl FnOnce(&mut Connection) -> T) -> T {
        self.call(|connection| (change(connection), connection.advance()).0)
    }

    /// For a reader, which takes deliveries and gives window back. Returns also whether that had anything sent, or set a timer.
    #[inline]
    pub fn read<T>(&self, read: impl FnOnce(&mut Connection) -> T) -> (T, bool) {
        let mut guarded = self.guarded.lock();
        let (result, must_answer) = (read(&mut guarded.connection), guarded.connection.must_answer_reader);
        let may_move = self.around.pollers.may_be_several() && guarded.affinity.note_read();
        drop(guarded);
        if must_answer || may_move {
            self.update(|_| ());
        }
        (result, must_answer)
    }

    #[inline]
    pub(super) fn call<T>(&self, change: impl FnOnce(&mut Connection) -> T) -> T {
        let (result, FollowUp { urgency, now }) = self.call_without_follow_up(change);
        self.poller().follow_up(urgency, now);
        result
    }

    #[inline]
    pub(super) fn call_without_follow_up<T>(&self, change: impl FnOnce(&mut Connection) -> T) -> (T, FollowUp) {
        let mut guarded = self.guarded.lock();
        guarded.connection.io.read_clock();
        let result = change(&mut guarded.connection);
        let has_moved = guarded.affinity.note_call() && self.follow_thread(&mut guarded.connection);
        let notices = guarded.connection.take_notices();
        let follow_up =
            FollowUp { urgency: std::mem::take(&mut guarded.connection.urgency), now: guarded.connection.io.now };
        self.slot.schedule(Causes::TOUCHED);
        self.deliver(guarded, notices);
        if has_moved {
            // The tasks that wait on the connection must wait on its new poller.
            self.signal.raise();
            self.transfer_signals().iter().for_each(|signal| signal.raise());
        }
        (result, follow_up)
    }

    /// Lets go of the lock, and tells whoever has to know. Returns whether the user is among those.
    #[inline]
    fn deliver(&self, mut guarded: LockGuard<'_, Guarded>, notices: Notices) -> bool {
        let Guarded { connection, is_in_line_for_pool, .. } = &mut *guarded;
        if connection.has_news_for_control {
            self.tell_control(connection);
        }
        if let Some(pool) =
            self.around.shared_pool.as_ref().filter(|_| !*is_in_line_for_pool && connection.waits_for_shared_pool())
        {
            *is_in_line_for_pool = true;
            pool.join_line(self.this.clone());
        }
        // A connection that has not been handed out has nobody to tell.
        if notices.is_empty() || !connection.is_handed_out {
            return false;
        }
        if let Some(board) = &self.around.board {
            board.post(self.id, notices);
            return true;
        }
        let transfers = if notices.remote_memory { RemoteMemory(connection).take_transfer_news() } else { Vec::new() };
        drop(guarded);
        self.signal.raise();
        for handle in transfers {
            let signal = self.transfer_signals.lock().get(&handle).cloned();
            signal.iter().for_each(|signal| signal.raise());
        }
        true
    }

    #[cold]
    fn tell_control(&self, connection: &mut Connection) {
        connection.has_news_for_control = false;
        self.control.wake_by_ref();
        if self.home.load(Relaxed) != 0 {
            self.around.pollers.first.platform.wake();
        }
        // A Rust program may keep a closed connection for long, and its send buffers need not stay resident.
        if connection.is_closed() && self.around.board.is_none() {
            connection.trim();
        }
    }

    /// Moves the connection to the poller of the thread that keeps calling on it. Returns whether that is another poller.
    #[cold]
    fn follow_thread(&self, connection: &mut Connection) -> bool {
        let may_move = !self.description.sends_from_shared_pool && connection.links().all(|link| !link.shares_queue());
        let home = self.home.load(Relaxed);
        let chosen = self.around.pollers.choose(home, may_move && connection.is_live(), connection.io.now);
        if chosen != home {
            self.move_to(connection, chosen, home);
        }
        chosen != home
    }

    /// If the system refuses to watch the links there, the connection goes to `fallback`.
    fn move_to(&self, connection: &mut Connection, chosen: usize, fallback: usize) {
        let mut attach_to = |number| {
            connection.io.poller = self.around.pollers.get(number).clone();
            self.home.store(number, Relaxed);
            connection.attach_links()
        };
        attach_to(chosen).or_else(|_| attach_to(fallback)).unwrap_or_else(|error| connection.fail(error));
        self.slot.move_to(&connection.io.poller);
    }

    /// For the control plane, which holds its own lock and so must wake no user. The next poll delivers the notices.
    pub fn change_for_control<T>(&self, change: impl FnOnce(&mut Connection) -> T) -> T {
        let mut connection = self.lock();
        connection.io.read_clock();
        let result = change(&mut connection);
        connection.advance();
        if self.home.load(Relaxed) == 0 {
            self.slot.schedule(Causes::WOKEN)
        } else {
            self.slot.schedule_and_wake()
        }
        result
    }

    /// For the control plane.
    pub fn add_rail(&self, mut rail: RailLink, terms: RailTerms) {
        self.change_for_control(|connection| {
            // Another thread may have ended the connection since the rail was admitted. Dropping the rail closes it.
            if !connection.is_live() {
                return;
            }
            // Only the first poller polls the queues that links share.
            if rail.link.shares_queue() && self.home.load(Relaxed) != 0 {
                self.move_to(connection, 0, 0);
                // Its waiters find their new poller with this notice.
                connection.reported.extra.status = true;
            }
            let attached = rail.link.attach(&connection.io.link_scheduler, &connection.io.poller.doorbells);
            let is_only_rail = connection.as_framed().is_some_and(|framed| !framed.session.keeps_pages());
            self.longest_alone.store(if is_only_rail { rail.longest_small_page() } else { 0 }, Relaxed);
            Joining(connection).add_rail(rail, terms);
            attached.unwrap_or_else(|error| connection.fail(error));
        });
    }

    /// Closes the connection at once. It is closed when this returns, unless it has a connectionless link: that closes on a
    /// worker, and a `status` notice follows.
    pub fn destroy(&self, error: Error) {
        self.update(|connection| connection.fail(error));
        let poller = self.poller();
        poller.poll_within_call(PagePolicy::KeepFilling);
        // Another thread may have had the connection in hand during that poll.
        self.update(|connection| connection.poll_links(poller.look(PollScope::Data)));
    }

    /// Takes what has reached this host, and then says whether the connection can still carry a message.
    pub fn is_live_after_polling(&self) -> bool {
        let poller = self.poller();
        poller.catch_up();
        poller.take_lease();
        self.update(|connection| connection.is_live())
    }

    /// For whoever frees, outside any call, something that the connection may wait for.
    pub fn waker(&self) -> Waker {
        self.slot.waker_for_any_thread()
    }

    pub fn stats(&self) -> ConnectionStats {
        self.count_with_packed(Connection::stats)
    }

    /// The messages that it has sent and their bytes, and then the messages that it has received and their bytes.
    pub fn traffic(&self) -> [(u64, u64); 2] {
        self.count_with_packed(Connection::traffic)
    }

    /// Counting takes what has been packed out of the open page, so a flush of that page would no longer send it.
    fn count_with_packed<T>(&self, count: impl FnOnce(&mut Connection) -> T) -> T {
        let mut connection = self.lock();
        let counted = count(&mut connection);
        if connection.has_queued_pages() {
            self.slot.schedule(Causes::WOKEN);
        }
        counted
    }

    /// Call this every few seconds. Only a page's writer can give the page up, so any other thread leaves an `idle` notice for the
    /// writer to trim the connection. Returns whether the connection was idle.
    pub fn trim_if_idle(&self, page_policy: PagePolicy) -> bool {
        let mut connection = self.lock();
        if !connection.survey_usage() {
            return false;
        }
        if page_policy == PagePolicy::SendOnly && connection.has_open_page() {
            connection.reported.extra.idle = true;
        } else {
            connection.trim();
        }
        self.slot.schedule_and_wake();
        true
    }

    /// Tries `attempt` each time that `signal` is raised, and polls meanwhile until another task does.
    pub async fn until<T>(&self, signal: &Signal, mut attempt: impl FnMut() -> Option<T>) -> T {
        tokio::task::coop::consume_budget().await;
        loop {
            let seen = signal.changes();
            if let Some(result) = attempt() {
                return result;
            }
            self.around.pollers.pause_others(self.home.load(Relaxed));
            self.poller().wait(signal, seen).await;
        }
    }

    /// A signal that is raised when the transfer has a report, until [`Self::unwatch_transfer`].
    pub fn watch_transfer(&self, handle: u64) -> Arc<Signal> {
        self.transfer_signals.lock().entry(handle).or_default().clone()
    }

    pub fn unwatch_transfer(&self, handle: u64) {
        self.transfer_signals.lock().remove(&handle);
    }

    fn transfer_signals(&self) -> Vec<Arc<Signal>> {
        self.transfer_signals.lock().values().cloned().collect()
    }
}

impl Task for SharedConnection {
    fn run(&self, turn: &Turn<'_>, causes: Causes) -> Report {
        let mut guarded = self.guarded.lock();
        let Guarded { connection, deadline, .. } = &mut *guarded;
        let (mut report, notices) = take_turn(connection, deadline, turn, causes);
        report.findings.has_notices = notices.is_some_and(|notices| self.deliver(guarded, notices));
        report
    }
}

impl PoolWaiter for SharedConnection {
    fn leave_line(&self, has_chance: bool) -> bool {
        let mut guarded = self.guarded.lock();
        guarded.is_in_line_for_pool = false;
        if has_chance {
            guarded.connection.forget_blocked_calls();
        }
        let mut notices = guarded.connection.take_notices();
        notices.writable |= has_chance;
        self.deliver(guarded, notices)
    }
}
