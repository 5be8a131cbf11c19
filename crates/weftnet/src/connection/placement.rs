//! Answers the peer's offers of large messages. One goes to the place that its reader has named: written by the peer where
//! the transport has remote memory, and otherwise copied from its pages. A message on a stream has no such reader, and is written
//! into a block of the library's.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::io::Io;
use super::rail_set::RailSet;
use super::remote::{PendingRailKeys, RailKeys};
use crate::memory::{Exposable, OpenBlock, Span, Target};
use crate::protocol::{Inbox, Offer, Place, Session};
use crate::rma::Access;

/// A reader that named a place for the last message gets this long to name one for the next.
const GRACE: Duration = Duration::from_millis(5);

enum Answer {
    NotYet,
    Write(Box<RailKeys>),
    WriteBlock(Box<RailKeys>, OpenBlock),
    CopyPages(Target),
    SendPages,
}

/// Messages are known by their index: the number of those that come before.
#[derive(Default)]
pub struct Placement {
    /// A target's whole region stays open to the peer, so that later messages register nothing.
    keeps_regions_open: bool,
    /// A whole region could not be locked, so from then on each message is registered by itself.
    is_short_of_memory: bool,
    targets: BTreeMap<u64, Target>,
    /// The target of the oldest offer, while it is being registered.
    registering: Option<(u64, PendingRailKeys)>,
    /// Likewise for an offer on a stream.
    opening: Option<(Offer, OpenBlock, PendingRailKeys)>,
    /// The messages that are on their way to their places, with any keys that the peer has for those.
    granted: VecDeque<(u64, Option<Box<RailKeys>>)>,
    /// The granted places that their readers no longer wait for.
    abandoned: BTreeMap<u64, Target>,
    was_last_placed: bool,
    grace_until: Option<Instant>,
}

impl Placement {
    pub fn new(keeps_regions_open: bool) -> Self {
        Self { keeps_regions_open, ..Self::default() }
    }

    pub fn name_target(&mut self, index: u64, target: Target) {
        self.targets.insert(index, target);
    }

    /// Forgets a place that has not been granted.
    pub fn withdraw(&mut self, index: u64) {
        self.registering.take_if(|(registering, _)| *registering == index);
        self.targets.remove(&index);
    }

    pub fn abandon(&mut self, index: u64, target: Target, inbox: &mut Inbox) {
        self.abandoned.insert(index, target);
        self.release_arrived(inbox);
    }

    pub fn is_placing(&self) -> bool {
        !self.granted.is_empty()
    }

    pub fn is_granted(&self, index: u64) -> bool {
        self.granted.iter().any(|(granted, _)| *granted == index)
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.grace_until
    }

    /// Lets go of the places of the messages that have arrived. Call this before their reader can see them.
    pub fn release_arrived(&mut self, inbox: &mut Inbox) {
        let arrived = inbox.messages;
        while self.granted.front().is_some_and(|(index, _)| *index < arrived) {
            self.granted.pop_front();
        }
        while self.targets.first_key_value().is_some_and(|(index, _)| *index < arrived) {
            self.targets.pop_first();
        }
        while let Some(entry) = self.abandoned.first_entry().filter(|entry| *entry.key() < arrived) {
            let (index, target) = entry.remove_entry();
            inbox.copy_placed(index, target.as_volatile());
        }
    }

    pub fn advance(&mut self, io: &Io, session: &mut Session<Span>, rails: &RailSet) {
        self.release_arrived(session.inbox_mut());
        // Its sender may have abandoned it.
        self.opening.take_if(|(offer, ..)| Some(*offer) != session.offer());
        while let Some(offer) = session.offer().filter(|_| session.ending().is_none()) {
            let answer = if offer.stream == 0 { Self::answer } else { Self::answer_on_stream };
            let (place, keys) = match answer(self, io, offer, rails) {
                Answer::WriteBlock(keys, block) => (Place::Block(keys.by_rail.into(), block.with_keys(keys)), None),
                Answer::NotYet => return,
                Answer::Write(keys) => (Place::Written(keys.by_rail.into()), Some(keys)),
                Answer::CopyPages(target) => (Place::Copied(target), None),
                Answer::SendPages => (Place::Library, None),
            };
            self.grace_until = None;
            self.was_last_placed = matches!(place, Place::Written(_) | Place::Copied(_));
            self.granted.extend(self.was_last_placed.then_some((offer.index, keys)));
            session.answer_offer(place);
        }
    }

    fn answer(&mut self, io: &Io, offer: Offer, rails: &RailSet) -> Answer {
        if let Some(mut target) = self.targets.remove(&offer.index) {
            if target.len() < offer.len {
                return Answer::SendPages;
            }
            target.truncate(offer.len);
            if !rails.limits().has_remote_memory {
                return Answer::CopyPages(target);
            }
            let keeps_open = self.keeps_regions_open && !self.is_short_of_memory;
            let memory = Exposable::Writable(target, Access::Write);
            self.registering = Some((offer.index, PendingRailKeys::start(io, rails, memory, keeps_open)));
            self.grace_until = None;
        }
        let Some((_, pending)) = &mut self.registering else { return self.wait_for_target(io.now) };
        let Some(registered) = pending.poll(io) else { return Answer::NotYet };
        self.registering = None;
        match registered {
            Ok(keys) => Answer::Write(keys.into()),
            // Past the limit of locked memory, a copy is better than a failure.
            Err(error) => {
                tracing::debug!(%error, "receiving by copy");
                self.is_short_of_memory = true;
                Answer::SendPages
            }
        }
    }

    fn answer_on_stream(&mut self, io: &Io, offer: Offer, rails: &RailSet) -> Answer {
        let opening = self.opening.take().or_else(|| {
            // A rail that is down would get no key, and so could not take over from another.
            let is_placed = rails.limits().places_in_block(offer.len) && rails.is_whole();
            let block = is_placed.then(|| OpenBlock::new(offer.len))??;
            let memory = Exposable::Writable(block.target.clone(), Access::Write);
            Some((offer, block, PendingRailKeys::start(io, rails, memory, false)))
        });
        let Some((_, block, mut pending)) = opening else { return Answer::SendPages };
        match pending.poll(io) {
            Some(Ok(keys)) => Answer::WriteBlock(keys.into(), block),
            Some(Err(error)) => {
                tracing::debug!(%error, "receiving by copy");
                Answer::SendPages
            }
            None => {
                self.opening = Some((offer, block, pending));
                Answer::NotYet
            }
        }
    }

    fn wait_for_target(&mut self, now: Instant) -> Answer {
        if !self.was_last_placed {
            return Answer::SendPages;
        }
        // The reader names the next place when it has the message that is being placed.
        if self.is_placing() {
            self.grace_until = None;
            return Answer::NotYet;
        }
        let grace_until = *self.grace_until.get_or_insert(now + GRACE);
        if now < grace_until { Answer::NotYet } else { Answer::SendPages }
    }

    /// Call this once every link has closed.
    pub fn tear_down(&mut self, io: &Io) {
        if self.keeps_regions_open {
            io.network.registration_cache().lock().close_regions_open_to(io.id);
        }
        *self = Self::default();
    }
}
