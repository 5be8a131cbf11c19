//! Opens one connection, rail by rail, as `control/dial/dialling.rs` does. Afterwards it dials the rails that are down.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::scenario::{MOST_CONNECTIONS, Scenario};
use crate::Result;
use crate::connection::ConnectionId;
use crate::control::{Control, Dial, HandshakeId, Redial};
use crate::link::simulated::{SharedNetwork, address_of, route_to};
use crate::protocol::RailId;
use crate::seeded::{Random, cover};

/// How long a link has for its handshake.
const HANDSHAKE_TIME: Duration = Duration::from_millis(300);

struct Attempt {
    handshake: HandshakeId,
    outcome: oneshot::Receiver<Result<ConnectionId>>,
    deadline: Instant,
    has_joined_before: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    NotBegun,
    FirstRail,
    FurtherRails(ConnectionId),
    Open(ConnectionId),
}

pub struct Dialler {
    network: SharedNetwork,
    pub peer: usize,
    pub number: usize,
    dial: Dial,
    stage: Stage,
    attempts: BTreeMap<RailId, Attempt>,
    joined: Vec<RailId>,
    /// When it next begins a dial, or looks for rails that are down.
    next_try: Option<Instant>,
    looks_left: usize,
    /// The connection waits for a rail, and when it may next be dialled for that.
    needs_redial: bool,
    next_redial: Instant,
}

impl Dialler {
    pub fn new(network: SharedNetwork, (peer, number): (usize, usize), dial: Dial, begins_at: Instant) -> Self {
        let (attempts, joined) = Default::default();
        Self {
            network,
            peer,
            number,
            dial,
            stage: Stage::NotBegun,
            attempts,
            joined,
            next_try: Some(begins_at),
            looks_left: 12,
            needs_redial: false,
            next_redial: begins_at,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    pub fn is_finished(&self) -> bool {
        self.next_try.is_none() && self.attempts.is_empty()
    }

    /// Stands in for the dialler's being woken when a link closes.
    pub fn watch(&mut self, control: &Control) {
        let Stage::Open(id) = self.stage else { return };
        self.needs_redial = (0..self.dial.rails).any(|rail| control.directory.redial(id, rail) == Redial::Urgent);
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let of_attempt = |attempt: &Attempt| if attempt.outcome.is_empty() { attempt.deadline } else { now };
        let of_outage = self.needs_redial.then_some(self.next_redial);
        self.attempts.values().map(of_attempt).min().or(self.next_try.into_iter().chain(of_outage).min())
    }

    /// Returns the connection when it has just opened.
    pub fn advance(&mut self, control: &mut Control, scenario: &Scenario, random: &mut Random) -> Option<ConnectionId> {
        let now = self.now();
        self.collect_outcomes(control, scenario, random);
        if !self.attempts.is_empty() {
            return None;
        }
        match self.stage {
            Stage::NotBegun if self.next_try.is_some_and(|due| due <= now) => {
                (self.stage, self.next_try) = (Stage::FirstRail, None);
                self.dial_rail(control, random.below(scenario.rails), None);
            }
            Stage::FirstRail => self.begin_again(),
            Stage::FurtherRails(id) if !self.joined.contains(&scenario.sound_rail) => {
                control.release(id);
                self.begin_again();
            }
            Stage::FurtherRails(id) => {
                let missing = (0..scenario.rails).filter(|rail| !self.joined.contains(rail));
                control.finish_dialling(id, missing.map(|rail| (rail, address_of(self.peer, rail))).collect());
                (self.stage, self.next_try) = (Stage::Open(id), Some(now + random.micros(2000)));
                return Some(id);
            }
            Stage::Open(id) if self.needs_redial && self.next_redial <= now => {
                cover("a connection has no rail");
                self.next_redial = now + random.micros(20_000);
                (0..scenario.rails).for_each(|rail| self.dial_rail(control, rail, Some(id)));
            }
            Stage::Open(id) if self.next_try.is_some_and(|due| due <= now) => {
                self.looks_left -= 1;
                let longest = random.pick(&[3000, 30_000, 700_000]);
                self.next_try = (self.looks_left > 0).then(|| now + random.micros(longest));
                (0..scenario.rails).for_each(|rail| self.dial_rail(control, rail, Some(id)));
            }
            Stage::NotBegun | Stage::Open(_) => {}
        }
        None
    }

    fn now(&self) -> Instant {
        self.network.lock().clock.now()
    }

    fn begin_again(&mut self) {
        cover("a dial is repeated");
        self.joined.clear();
        // The peer may have handed out the connection that was given up, so the next one has another number.
        if self.dial.mesh.is_none() {
            self.number += MOST_CONNECTIONS;
            let host = self.dial.options.metadata[0];
            self.dial.options = Arc::new((*self.dial.options).clone().metadata([host, self.number as u8]));
        }
        (self.stage, self.next_try) = (Stage::NotBegun, Some(self.now()));
    }

    /// The control plane refuses a rail that still has a link.
    fn dial_rail(&mut self, control: &mut Control, rail: RailId, joins: Option<ConnectionId>) {
        let has_joined_before =
            joins.and_then(|id| control.directory.get(id)?.ask(|it| it.last_address_of(rail))).is_some();
        let dialled =
            control.dial(route_to(&self.network, self.peer, rail), &Dial { rail, joins, ..self.dial.clone() });
        if let Ok((handshake, outcome)) = dialled {
            self.attempts
                .insert(rail, Attempt { handshake, outcome, deadline: self.now() + HANDSHAKE_TIME, has_joined_before });
        }
    }

    fn collect_outcomes(&mut self, control: &mut Control, scenario: &Scenario, random: &mut Random) {
        let now = self.now();
        for (rail, mut attempt) in std::mem::take(&mut self.attempts) {
            match (attempt.outcome.try_recv(), self.stage) {
                (Ok(Ok(id)), Stage::FirstRail) => {
                    (self.stage, self.joined) = (Stage::FurtherRails(id), vec![rail]);
                    for further in (0..scenario.rails).filter(|further| *further != rail) {
                        let is_left_for_later = further != scenario.sound_rail && random.one_in(4);
                        if !is_left_for_later {
                            self.dial_rail(control, further, Some(id));
                        }
                    }
                }
                (Ok(Ok(_)), Stage::Open(_)) if !attempt.has_joined_before => cover("a rail joins late"),
                (Ok(Ok(_)), Stage::Open(_)) => cover("a rail is replaced"),
                (Ok(Ok(_)), _) => self.joined.push(rail),
                (Ok(Err(error)), Stage::Open(id)) => {
                    if error.cause().contains("still closing") {
                        cover("a join finds the old link open");
                    }
                    control.directory.handle_failed_join(id, rail, &error);
                }
                (Ok(Err(_)), _) => {}
                (Err(_), _) if attempt.deadline <= now => control.abandon_handshake(attempt.handshake),
                (Err(_), _) => _ = self.attempts.insert(rail, attempt),
            }
        }
    }
}
