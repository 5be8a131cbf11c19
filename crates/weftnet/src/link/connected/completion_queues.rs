//! A device's completion queues: which one a link gets, and which ones a poll reads.
//!
//! Where each read of a queue visits all of its endpoints, links are spread over many queues. A poll then reads only
//! those that are readable or have been posted to, so idle links cost a busy one little.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::shared_receives::SHARED_RECEIVE_DEPTH;
use crate::Result;
use crate::fabric::{Completion, CompletionQueue, Domain};
use crate::link::PollScope;
use crate::platform::{Reactor, ReadySet};

/// Overrunning a verbs queue is fatal, so endpoints reserve their places, and a full queue gets a sibling.
const QUEUE_PLACES: usize = 16 << 10;
/// tcp queues grow as they must.
const TCP_QUEUE_SIZE: usize = 1024;
/// Fewer would make a read quicker, but each queue costs three descriptors and a pool of its own.
const VISITED_LINKS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    /// Its descriptor will show whatever comes: it is new, or `fi_trywait` has said so.
    Armed,
    /// It has been read since, and nothing is known to wait.
    Read,
    /// The next poll reads it.
    Due,
}

struct Queue {
    completions: Arc<CompletionQueue>,
    links: usize,
    reserved_places: usize,
    activity: Activity,
}

pub struct CompletionQueues {
    domain: Arc<Domain>,
    reactor: Option<Arc<Reactor>>,
    can_sleep: bool,
    all: Vec<Queue>,
    /// While links are spread, this stands for all the queues.
    ready: Option<ReadySet>,
    /// While they are spread, the queues that are not armed.
    unarmed: VecDeque<usize>,
    /// While they are not: the last read found nothing, and nothing has been posted since.
    is_quiet: bool,
}

impl CompletionQueues {
    pub fn new(domain: Arc<Domain>, reactor: Option<Arc<Reactor>>, can_sleep: bool) -> Self {
        Self { domain, reactor, can_sleep, all: Vec::new(), ready: None, unarmed: VecDeque::new(), is_quiet: false }
    }

    pub fn get(&self, index: usize) -> &Arc<CompletionQueue> {
        &self.all[index].completions
    }

    /// The index of a queue with room for a link that has this many unfinished operations.
    pub fn reserve(&mut self, places: usize) -> Result<usize> {
        let has_room = |queue: &Queue| {
            let has_places = self.domain.limits.is_tcp || queue.reserved_places + places <= QUEUE_PLACES;
            has_places && (!self.may_spread() || queue.links < VISITED_LINKS)
        };
        let index = self.all.iter().position(has_room).unwrap_or(self.all.len());
        if index == self.all.len() {
            self.open_queue()?;
        }
        self.all[index].links += 1;
        self.all[index].reserved_places += places;
        Ok(index)
    }

    fn open_queue(&mut self) -> Result<()> {
        let size = if self.domain.limits.is_tcp { TCP_QUEUE_SIZE } else { QUEUE_PLACES + SHARED_RECEIVE_DEPTH };
        let completions = CompletionQueue::open(&self.domain, size, self.can_sleep)?;
        if let Some(descriptor) = completions.descriptor() {
            self.watch_new(descriptor)?;
        }
        self.all.push(Queue { completions, links: 0, reserved_places: 0, activity: Activity::Armed });
        // While it was alone, nothing was noted of it.
        self.mark_due(0);
        Ok(())
    }

    fn may_spread(&self) -> bool {
        self.domain.reads_visit_endpoints() && self.can_sleep
    }

    fn watch_new(&mut self, descriptor: BorrowedFd<'_>) -> Result<()> {
        match (self.all.first().and_then(|first| first.completions.descriptor()), &self.ready) {
            (_, Some(ready)) => ready.add(descriptor, self.all.len()),
            (Some(first), None) if self.may_spread() => {
                let ready = ReadySet::new()?;
                ready.add(first, 0)?;
                ready.add(descriptor, 1)?;
                self.add_to_reactor(ready.as_fd())?;
                self.ready = Some(ready);
                Ok(())
            }
            (_, None) => self.add_to_reactor(descriptor),
        }
    }

    fn add_to_reactor(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.reactor.as_ref().map_or(Ok(()), |reactor| reactor.add(descriptor))
    }

    pub fn release(&mut self, index: usize, places: usize) {
        self.all[index].links -= 1;
        self.all[index].reserved_places -= places;
    }

    /// Closes the last of the spread queues, as far as they have no links. Returns whether its descriptors have changed.
    pub fn trim(&mut self) -> bool {
        if !self.is_spread() {
            return false;
        }
        let needed = self.all.iter().rposition(|queue| queue.links > 0).unwrap_or(0) + 1;
        self.all.truncate(needed);
        self.unarmed.retain(|index| *index < needed);
        if needed == 1 {
            self.ready = None;
        }
        !self.is_spread()
    }

    fn is_spread(&self) -> bool {
        self.ready.is_some()
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let each = self.all.iter().filter(|_| self.ready.is_none()).filter_map(|queue| queue.completions.descriptor());
        each.chain(self.ready.as_ref().map(AsFd::as_fd))
    }

    /// The queue may have something that its descriptor does not show.
    #[inline]
    pub fn mark_due(&mut self, index: usize) {
        self.is_quiet = false;
        if self.is_spread() {
            let before = std::mem::replace(&mut self.all[index].activity, Activity::Due);
            self.unarmed.extend((before == Activity::Armed).then_some(index));
        }
    }

    pub fn mark_all_due(&mut self) {
        for index in 0..self.all.len() {
            self.mark_due(index);
        }
    }

    /// With `drain`, it reads until the queues are empty. That ends, as nothing is posted meanwhile.
    pub fn read(&mut self, drain: bool, out: &mut Vec<Completion>) {
        let mut read = |queue: &Queue| {
            let has_found = queue.completions.read(out);
            let mut has_more = has_found && drain;
            while has_more {
                has_more = queue.completions.read(out);
            }
            has_found
        };
        let Some(ready) = self.ready.as_ref() else {
            self.is_quiet = true;
            for queue in &self.all {
                let has_found = read(queue);
                self.is_quiet &= !has_found;
            }
            return;
        };
        let readable = ready.readable();
        for index in &readable {
            self.mark_due(*index);
        }
        for index in &self.unarmed {
            let queue = &mut self.all[*index];
            if queue.activity == Activity::Due {
                let has_found = read(queue);
                // What one read has begun, such as the answer to a peer's read, the next has the descriptor watch for.
                let is_busy = has_found || readable.contains(index);
                queue.activity = if is_busy { Activity::Due } else { Activity::Read };
            }
        }
        // The first takes the shared buffers first.
        self.unarmed.rotate_left(self.unarmed.len().min(1));
    }

    /// Lets later polls pass over the spread queues that have gone quiet. Returns whether all have.
    pub fn arm(&mut self) -> bool {
        self.unarmed.retain(|index| {
            let queue = &mut self.all[*index];
            let is_armed = queue.completions.try_wait();
            queue.activity = if is_armed { Activity::Armed } else { Activity::Due };
            !is_armed
        });
        self.unarmed.is_empty()
    }

    /// Whether it is safe to sleep on the descriptors.
    pub fn try_wait(&mut self, scope: PollScope) -> bool {
        // tcp's descriptors need no arming. `fi_trywait` would reset its signal, which the next message then waits for
        // it to set again.
        let is_quick = scope == PollScope::Data && self.domain.limits.is_tcp;
        if is_quick && self.is_quiet {
            return true;
        }
        if self.is_spread() && !is_quick {
            return self.arm();
        }
        for place in 0..if self.is_spread() { self.unarmed.len() } else { self.all.len() } {
            let index = if self.is_spread() { self.unarmed[place] } else { place };
            let is_empty = if is_quick { !self.get(index).progress() } else { self.get(index).try_wait() };
            if !is_empty {
                self.mark_due(index);
                return false;
            }
        }
        true
    }
}
