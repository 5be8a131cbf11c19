//! Chooses the server for each call. `docs/services.md` gives the rules, which Node's `rotation.ts` follows too.
//!
//! The server with the fewest calls under way is chosen, so a slow server gets fewer. But a server that fails at once never has any
//! under way. So a failed call goes on counting against its server, as a penalty, for longer than a good call would have lasted.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use slab::Slab;

use super::client_call::NewCall;
use super::client_session::{Session, SessionId};

/// A call compares so many servers, whatever their number.
const MOST_COMPARED: usize = 8;
/// While one call is under way, about as many start as are under way in all. A penalty lasts so many times as long.
const PENALTY_LIVES: usize = 3;
/// While the others are full, a server that fails would take every call that waits. So after this many failures in a row, it rests.
const FAILURES_BEFORE_REST: u32 = 3;
/// A rest ends with the server's penalties. The other servers may be stuck, so it also ends after a time that doubles.
const FIRST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(5);
/// Calls that are made one by one find every server idle. So two slow calls in a row earn one penalty too.
const SLOW_FACTOR: u32 = 2;
const SLOW_MARGIN: Duration = Duration::from_millis(5);
/// The quickest recent call of a method is forgotten at this rate.
const QUICK_TIME_GROWTH: f64 = 1.05;

/// How one server's calls have lately ended.
#[derive(Clone, Default)]
struct Standing {
    penalties: usize,
    failures_in_a_row: u32,
    rests_until: Option<Instant>,
    was_last_slow: bool,
}

impl Standing {
    fn rest_end(&self, now: Instant) -> Option<Instant> {
        self.rests_until.filter(|end| self.penalties > 0 && *end > now)
    }
}

#[derive(Default)]
pub struct Rotation {
    ready: Vec<SessionId>,
    unready: Vec<SessionId>,
    /// By session. A session that has been removed has none.
    standings: Vec<Option<Standing>>,
    /// The search starts after the server that was chosen last, so that equally loaded servers take turns.
    last_chosen: usize,
    started: u64,
    /// Each has the number of calls that had started when it was given.
    penalties: VecDeque<(SessionId, u64)>,
    quick_time_by_method: HashMap<String, Duration>,
}

impl Rotation {
    pub fn len(&self) -> usize {
        self.ready.len() + self.unready.len()
    }

    /// The servers that may be given calls: those that are ready, or all if none is.
    fn candidates(&self) -> &[SessionId] {
        if self.ready.is_empty() { &self.unready } else { &self.ready }
    }

    pub fn add(&mut self, id: SessionId, is_ready: bool) {
        self.standings.resize(self.standings.len().max(id + 1), None);
        self.standings[id] = Some(Standing::default());
        self.set_ready(id, is_ready);
    }

    pub fn set_ready(&mut self, id: SessionId, is_ready: bool) {
        self.ready.retain(|other| *other != id);
        self.unready.retain(|other| *other != id);
        if self.standings[id].is_some() {
            if is_ready { &mut self.ready } else { &mut self.unready }.push(id);
        }
    }

    pub fn remove(&mut self, id: SessionId) {
        self.standings[id] = None;
        self.set_ready(id, false);
        self.penalties.retain(|(other, _)| *other != id);
    }

    /// `under_way` is the number of calls that all servers have.
    pub fn choose(
        &mut self,
        sessions: &Slab<Session>,
        call: &NewCall,
        under_way: usize,
        now: Instant,
    ) -> Option<SessionId> {
        self.drop_old_penalties(under_way);
        let chosen = self.least_loaded(sessions, call, Some(now));
        let is_up = chosen.is_some_and(|index| !sessions[self.candidates()[index]].is_cut_off());
        self.last_chosen =
            if is_up || self.heeds_rests(sessions, now) { chosen } else { self.least_loaded(sessions, call, None) }?;
        Some(self.candidates()[self.last_chosen])
    }

    /// Whether a call to some method could be given to a server.
    pub fn has_room(&self, sessions: &Slab<Session>, now: Instant) -> bool {
        let heeds_rests = self.heeds_rests(sessions, now);
        self.candidates()
            .iter()
            .any(|id| sessions[*id].has_room() && !(heeds_rests && self.rest_end(*id, now).is_some()))
    }

    pub fn next_rest_end(&self, now: Instant) -> Option<Instant> {
        self.penalties.front()?;
        self.candidates().iter().filter_map(|id| self.rest_end(*id, now)).min()
    }

    /// A server rests only while there is another to wait for.
    fn heeds_rests(&self, sessions: &Slab<Session>, now: Instant) -> bool {
        self.candidates().iter().any(|id| !sessions[*id].is_cut_off() && self.rest_end(*id, now).is_none())
    }

    fn rest_end(&self, id: SessionId, now: Instant) -> Option<Instant> {
        self.standings[id].as_ref()?.rest_end(now)
    }

    /// Returns an index among the candidates. With `now`, it passes over the servers that rest at that time.
    fn least_loaded(&self, sessions: &Slab<Session>, call: &NewCall, now: Option<Instant>) -> Option<usize> {
        let (candidates, mut compared) = (self.candidates(), 0);
        let mut best: Option<(usize, usize)> = None;
        for index in (1..=candidates.len()).map(|step| (self.last_chosen + step) % candidates.len()) {
            let (session, standing) = (&sessions[candidates[index]], self.standings[candidates[index]].as_ref()?);
            if !session.has_room_for(call) || now.is_some_and(|now| standing.rest_end(now).is_some()) {
                continue;
            }
            let load = if session.is_cut_off() { usize::MAX } else { session.load() + standing.penalties };
            best = best.filter(|(_, least)| *least <= load).or(Some((index, load)));
            compared += usize::from(load < usize::MAX);
            if load == 0 || compared == MOST_COMPARED {
                break;
            }
        }
        best.map(|(index, _)| index)
    }

    fn drop_old_penalties(&mut self, under_way: usize) {
        let oldest = self.started.saturating_sub((PENALTY_LIVES * (under_way + self.len())) as u64);
        while let Some(&(id, _)) = self.penalties.front().filter(|(_, started)| *started < oldest) {
            self.penalties.pop_front();
            self.standings[id].iter_mut().for_each(|standing| standing.penalties -= 1);
        }
    }

    pub fn note_start(&mut self) {
        self.started += 1;
    }

    pub fn note_failure(&mut self, id: SessionId, now: Instant) {
        let has_choice = self.len() > 1;
        let Some(standing) = self.standings[id].as_mut().filter(|_| has_choice) else { return };
        standing.failures_in_a_row = standing.failures_in_a_row.saturating_add(1);
        let doublings = standing.failures_in_a_row.checked_sub(FAILURES_BEFORE_REST);
        standing.rests_until = doublings.map(|it| now + LONGEST_REST.min(FIRST_REST * 2u32.saturating_pow(it)));
        standing.penalties += 1;
        self.penalties.push_back((id, self.started));
    }

    pub fn note_success(&mut self, id: SessionId, call: &NewCall, time: Duration) {
        let has_choice = self.len() > 1;
        let Some(standing) = &mut self.standings[id] else { return };
        (standing.failures_in_a_row, standing.rests_until) = (0, None);
        if !has_choice || call.is_stream() {
            return;
        }
        let Some(quick_time) = self.quick_time_by_method.get_mut(&call.method) else {
            self.quick_time_by_method.insert(call.method.clone(), time);
            return;
        };
        let is_slow = time > SLOW_FACTOR * *quick_time + SLOW_MARGIN;
        *quick_time = time.min((*quick_time + Duration::from_micros(1)).mul_f64(QUICK_TIME_GROWTH));
        if std::mem::replace(&mut standing.was_last_slow, is_slow) && is_slow && standing.penalties == 0 {
            standing.penalties += 1;
            self.penalties.push_back((id, self.started));
        }
    }
}
