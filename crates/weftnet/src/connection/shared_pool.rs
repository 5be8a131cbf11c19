//! Shares out the buffers of a manager's shared send pool to the connections that wait for one, oldest first.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::Result;
use crate::link::{PollScope, Sleep};
use crate::memory::{Pool, PoolSize, STUCK_TIME};
use crate::progress::{Causes, PagePolicy, Poller, Report, TICK, Task, TaskSlot, Turn, Wants};
use crate::protocol::record::MAX_HEADER;

pub trait PoolWaiter: Send + Sync {
    /// The waiter has left the line, and joins it again if it still waits. With `has_chance`, it is to try to send again.
    /// Returns whether its user has been told anything.
    fn leave_line(&self, has_chance: bool) -> bool;
}

pub struct SharedSendPool {
    pub pool: Arc<Pool>,
    line: Mutex<VecDeque<Weak<dyn PoolWaiter>>>,
    slot: Arc<TaskSlot>,
}

impl SharedSendPool {
    /// The connections that use it must stay with this poller.
    pub fn new(size: PoolSize, poller: &Poller) -> Result<Arc<Self>> {
        let pool = Pool::new(size.plus(MAX_HEADER))?;
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            pool,
            line: Mutex::default(),
            slot: TaskSlot::new(this.clone(), poller),
        }))
    }

    pub(super) fn join_line(&self, waiter: Weak<dyn PoolWaiter>) {
        self.line.lock().push_back(waiter);
        self.slot.schedule(Causes::TOUCHED);
    }

    /// Returns whether any user has been told anything.
    fn serve(&self, count: usize, has_chance: bool) -> bool {
        let next = || self.line.lock().pop_front();
        let count = count.min(self.line.lock().len());
        let waiters = std::iter::from_fn(next).filter_map(|waiter| waiter.upgrade()).take(count);
        waiters.fold(false, |has_told, waiter| waiter.leave_line(has_chance) | has_told)
    }
}

impl Task for SharedSendPool {
    fn run(&self, turn: &Turn<'_>, _: Causes) -> Report {
        let mut report = Report::default();
        if turn.before_sleep.is_none() {
            // Only the writer can take back an open page, so the background thread has the writer try.
            let may_free_page = turn.pages == Some(PagePolicy::SendOnly) && turn.has_active_pages();
            if turn.look.scope == PollScope::All && self.pool.is_stuck(turn.now) {
                // A waiter that holds no buffer may now use its reserve, and gets a notice.
                report.findings.has_notices = self.serve(usize::MAX, false);
            }
            report.findings.has_notices |= self.serve(self.pool.available().max(may_free_page.into()), true);
        }
        if !self.line.lock().is_empty() {
            let limit = if self.pool.available() > 0 { TICK } else { STUCK_TIME };
            (report.wants, report.sleep, report.deadline) = (Wants::POLL, Sleep::AtMost(limit), Some(turn.now + limit));
        }
        report
    }
}
