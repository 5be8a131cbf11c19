//! Sends from the caller's own memory, and counts the sends that are done with it.

use std::collections::VecDeque;

use super::{Interrupted, Overflow, Polled, SendBuffers, SendOutcome};
use crate::Result;
use crate::connection::framed::Framed;
use crate::connection::{Connection, Io, Kind};
use crate::memory::{Part, WeakSpan};
use crate::protocol::Ending;
use crate::protocol::record::fragmented_charge;

/// They complete in order.
#[derive(Default)]
pub struct ZeroCopySends {
    /// The uncopied parts of each.
    unfinished: VecDeque<Vec<WeakSpan>>,
    completed: u64,
}

impl ZeroCopySends {
    pub fn completed(&self) -> u64 {
        self.completed
    }

    pub fn is_any_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Returns what `completed` will be when this one is.
    fn push(&mut self, parts: &[Part<'_>]) -> u64 {
        let uncopied = parts.iter().filter_map(|part| match part {
            Part::Uncopied(span) => Some(span.downgrade()),
            Part::Copied(_) => None,
        });
        self.unfinished.push_back(uncopied.collect());
        self.completed + self.unfinished.len() as u64
    }

    fn count_completions(&mut self) {
        while self.unfinished.front().is_some_and(|parts| parts.iter().all(WeakSpan::is_released)) {
            self.unfinished.pop_front();
            self.completed += 1;
        }
    }
}

impl Framed {
    fn send_zero_copy(
        &mut self,
        io: &mut Io,
        buffers: &mut SendBuffers,
        parts: &[Part<'_>],
        tag: u64,
        polled: Polled,
    ) -> Result<SendOutcome, Interrupted> {
        let len = len_of(parts);
        let awaited = self.admit_or_block(fragmented_charge(len), polled)?;
        if let Some(awaited) = awaited {
            return Ok(SendOutcome::Blocked(awaited));
        }
        self.session.begin_message(len, tag, self.session.should_offer(len, true));
        for part in parts {
            match part {
                Part::Copied(bytes) => self.supply_all(io, buffers, *bytes)?,
                Part::Uncopied(span) => {
                    self.rails.cut_for_devices(span.clone()).for_each(|span| self.session.supply(span))
                }
            }
        }
        Ok(SendOutcome::Queued)
    }
}

impl Connection {
    /// Returns what `zero_copy_completed` will be when the send is done with its parts, or `None` if there is no room:
    /// then a `writable` notice will follow.
    pub fn send_zero_copy(
        &mut self,
        io: &mut Io,
        parts: &[Part<'_>],
        tag: u64,
        polled: Polled,
    ) -> Result<Option<u64>, Interrupted> {
        self.check_send(len_of(parts), tag)?;
        let Some(buffers) = &mut self.sender.buffers else { return Err(self.closed_error().into()) };
        let outcome = match &mut self.kind {
            Kind::Framed(framed) => framed.send_zero_copy(io, buffers, parts, tag, polled),
            Kind::Raw(raw) => raw.send(io, buffers, parts, Overflow::StageWithoutBuffer, polled),
        };
        match outcome {
            Ok(SendOutcome::Blocked(awaited)) => {
                self.sender.stall(awaited);
                Ok(None)
            }
            Ok(_) => Ok(Some(self.sender.zero_copy.push(parts))),
            Err(Interrupted::Failed(error)) => Err(self.at_peer(error).into()),
            Err(Interrupted::NeedsPoll) => Err(Interrupted::NeedsPoll),
        }
    }

    /// Returns whether any send has completed since the last call.
    pub fn count_zero_copy_completions(&mut self) -> bool {
        // A failure drops spans too, and those sends did not complete.
        if matches!(self.ending(), Some(Ending::Failed(_))) {
            return false;
        }
        let before = self.sender.zero_copy.completed;
        self.sender.zero_copy.count_completions();
        self.sender.zero_copy.completed > before
    }
}

fn len_of(parts: &[Part<'_>]) -> usize {
    parts.iter().map(|part| part.bytes().len()).sum()
}
