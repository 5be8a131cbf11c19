//! Polls and arms a queue that has only one link, for that link's owner.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::doorbells::{Bell, LookCost};
use super::{Doorbells, PollScope, Rest, SharedQueue, Sleep};
use crate::Result;

/// How often a queue is polled while the system refuses to watch its descriptors.
const UNWATCHED_SLEEP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct OwnQueue {
    bell: Option<Bell>,
    attached: Option<(Waker, Arc<Doorbells>)>,
    /// The queue may have something that its descriptors do not show.
    is_due: bool,
    /// The last poll that a doorbell caused found nothing, so the next look has to be thorough.
    was_rung_for_nothing: bool,
}

impl OwnQueue {
    pub fn attach(&mut self, queue: &SharedQueue, waker: &Waker, doorbells: &Arc<Doorbells>) -> Result<()> {
        self.remove_bell(queue);
        (self.attached, self.is_due) = (Some((waker.clone(), doorbells.clone())), true);
        self.hang_bell(queue)
    }

    #[inline]
    pub fn note_post(&mut self) {
        self.is_due = true;
        self.bell.iter_mut().for_each(Bell::note_traffic);
    }

    pub fn wants_polling(&self) -> bool {
        self.bell.as_ref().is_some_and(Bell::wants_polling)
    }

    fn hang_bell(&mut self, queue: &SharedQueue) -> Result<()> {
        let Some((waker, doorbells)) = &self.attached else { return Ok(()) };
        self.bell = Some(queue.with(|queue| doorbells.add(&queue.descriptors(), LookCost::SystemCall, waker))?);
        Ok(())
    }

    pub fn remove_bell(&mut self, queue: &SharedQueue) {
        if let Some(bell) = self.bell.take() {
            queue.with(|queue| bell.remove(&queue.descriptors()));
        }
    }

    #[inline]
    pub fn poll(&mut self, queue: &SharedQueue, scope: PollScope) {
        let is_rung = self.bell.as_mut().is_some_and(|bell| bell.note_poll(scope));
        let is_watched = self.bell.as_ref().is_some_and(Bell::is_one_of_many);
        if is_watched && !is_rung && !self.is_due && scope == PollScope::Data {
            return;
        }
        let mut has_found = queue.poll(scope).has_events;
        if is_rung && !has_found && scope == PollScope::Data {
            has_found = queue.poll(PollScope::All).has_events;
        }
        self.was_rung_for_nothing |= is_rung && !has_found;
        self.is_due = has_found || is_rung;
        self.bell.iter_mut().filter(|_| has_found).for_each(Bell::note_traffic);
    }

    pub fn arm(&mut self, queue: &SharedQueue, rest: Rest) -> Sleep {
        let scope = match rest {
            Rest::Sleep(scope) if !self.was_rung_for_nothing => scope,
            _ => PollScope::All,
        };
        let mut sleep = queue.prepare_to_sleep(scope);
        (self.is_due, self.was_rung_for_nothing) = (sleep != Sleep::UntilWoken, sleep == Sleep::NotYet);
        // Descriptors that are readable for nothing would keep the poller's other links from being slept on.
        if let Sleep::ByTheClock(limit) = sleep {
            self.remove_bell(queue);
            sleep = Sleep::AtMost(limit);
        } else if self.bell.is_none() && self.hang_bell(queue).is_err() {
            sleep = sleep.and(Sleep::AtMost(UNWATCHED_SLEEP));
        }
        self.bell.iter_mut().for_each(|bell| bell.note_rest(rest));
        sleep
    }
}
