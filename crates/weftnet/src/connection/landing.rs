//! Answers the peer's offers of large messages: with the place that the reader has named, or with none.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::engine::Io;
use super::keying::{Keyed, Keying};
use super::port::Port;
use crate::memory::{Exposable, Span, Target};
use crate::protocol::Session;
use crate::rma::Access;
use crate::table::Id;

/// A reader that named a place for the last message gets this long to name one for the next.
const GRACE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Landing {
    /// A target's whole region stays open to the peer, so that later messages register nothing.
    pub keeps_regions_open: bool,
    /// A whole region could not be locked, so from then on each message is registered by itself.
    is_short_of_memory: bool,
    /// By the number of messages that come before each.
    targets: BTreeMap<u64, Target>,
    keying: Option<(u64, Keying)>,
    granted: VecDeque<(u64, Keyed)>,
    placed_last: bool,
    pub look_again: Option<Instant>,
}

impl Landing {
    pub fn name_target(&mut self, index: u64, target: Target) {
        self.targets.insert(index, target);
    }

    /// Returns whether there was still time.
    pub fn withdraw(&mut self, index: u64) -> bool {
        self.keying.take_if(|(keyed_for, _)| *keyed_for == index).is_some() || self.targets.remove(&index).is_some()
    }

    pub fn is_landing(&self) -> bool {
        !self.granted.is_empty()
    }

    pub fn is_granted(&self, index: u64) -> bool {
        self.granted.iter().any(|(granted, _)| *granted == index)
    }

    /// Lets go of the places of the messages that have arrived. Call this before their reader can see them.
    pub fn release_before(&mut self, arrived: u64) {
        while self.granted.front().is_some_and(|(index, _)| *index < arrived) {
            self.granted.pop_front();
        }
        while self.targets.first_key_value().is_some_and(|(index, _)| *index < arrived) {
            self.targets.pop_first();
        }
    }

    pub fn advance(&mut self, session: &mut Session<Span>, io: &mut Io, connection: Id, ports: &[Port]) {
        self.release_before(session.inbox().messages);
        while let Some(offer) = session.offer().filter(|_| session.ending().is_none()) {
            let target = self.targets.remove(&offer.index);
            let is_named = target.is_some();
            if let Some(mut target) = target.filter(|target| target.len() >= offer.len) {
                target.truncate(offer.len);
                let keeps = self.keeps_regions_open && !self.is_short_of_memory;
                let keying = Keying::start(io, connection, ports, Exposable::Writable(target, Access::Write), keeps);
                self.keying = Some((offer.index, keying));
            }
            let keyed = match self.keying.as_mut().map(|(_, keying)| keying.poll(io.transport.registration_cache())) {
                Some(None) => return self.look_again = None,
                // Past the limit of locked memory, a copy is better than a failure.
                Some(Some(Err(error))) => {
                    tracing::debug!(%error, "receiving by copy");
                    self.is_short_of_memory = true;
                    None
                }
                Some(Some(Ok(keyed))) => Some(keyed),
                None if is_named || !self.placed_last => None,
                None if !self.granted.is_empty() => return self.look_again = None,
                None if io.now < *self.look_again.get_or_insert(io.now + GRACE) => return,
                None => None,
            };
            (self.keying, self.look_again, self.placed_last) = (None, None, keyed.is_some());
            session.answer_offer(keyed.as_ref().map(|keyed| keyed.keys));
            self.granted.extend(keyed.map(|keyed| (offer.index, keyed)));
        }
    }
}
