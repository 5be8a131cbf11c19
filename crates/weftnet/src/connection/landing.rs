//! Answers the peer's offers of large messages: with the place that the reader has named, or with none.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::keying::{KEYING_CHECK, Keyed, Keying};
use super::port::Port;
use crate::endpoint::Transport;
use crate::fabric::Access;
use crate::memory::Span;
use crate::protocol::Session;

/// A reader that named a place for the last message gets this long to name one for the next.
const GRACE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Landing {
    /// By the number of messages that come before each.
    targets: BTreeMap<u64, Span>,
    keying: Option<(u64, Keying)>,
    granted: VecDeque<(u64, Keyed)>,
    placed_last: bool,
    pub look_again: Option<Instant>,
}

impl Landing {
    pub fn name_target(&mut self, index: u64, target: Span) {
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

    pub fn advance(&mut self, session: &mut Session<Span>, transport: &mut Transport, ports: &[Port], now: Instant) {
        let arrived = session.inbox().messages;
        self.granted.retain(|(index, _)| *index >= arrived);
        while self
            .targets
            .first_entry()
            .filter(|target| *target.key() < arrived)
            .map(|target| target.remove())
            .is_some()
        {}

        while let Some(offer) = session.offer().filter(|_| session.ending().is_none()) {
            let target = self.targets.remove(&offer.index);
            let is_named = target.is_some();
            if let Some(mut target) = target.filter(|target| target.len() >= offer.len) {
                target.truncate(offer.len);
                self.keying = Some((offer.index, Keying::start(transport, ports, target, Access::Write)));
            }
            let keyed = match self.keying.as_ref().map(|(_, keying)| keying.poll()) {
                Some(None) => return self.look_again = Some(now + KEYING_CHECK),
                // Past the limit of locked memory, a copy is better than a failure.
                Some(Some(keyed)) => keyed.inspect_err(|error| tracing::debug!(%error, "receiving by copy")).ok(),
                None if is_named || !self.placed_last => None,
                None if !self.granted.is_empty() => return self.look_again = None,
                None if now < *self.look_again.get_or_insert(now + GRACE) => return,
                None => None,
            };
            (self.keying, self.look_again, self.placed_last) = (None, None, keyed.is_some());
            session.answer_offer(keyed.as_ref().map(|keyed| keyed.keys));
            self.granted.extend(keyed.map(|keyed| (offer.index, keyed)));
        }
    }
}
