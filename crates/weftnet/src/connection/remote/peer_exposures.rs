//! What the peer has exposed, and which transfers use or wait for each exposure.

use std::collections::{BTreeSet, HashMap};

use super::exposures::MAX_EXPOSURES;
use crate::Result;
use crate::memory::Span;
use crate::protocol::{Exposed, ExposureId, Frame, Session, require};

struct PeerExposure {
    exposed: Exposed,
    /// How many transfers may still touch it.
    users: usize,
    is_revoked: bool,
}

#[derive(Default)]
pub struct PeerExposures {
    known: HashMap<ExposureId, PeerExposure>,
    /// The transfers whose tokens have outrun their EXPOSE, or name nothing.
    waiting: BTreeSet<(ExposureId, u64)>,
    /// Revoked by the peer, and used no more. The peer has yet to be told.
    unused: Vec<ExposureId>,
    /// How many revocations the peer waits to have answered.
    revocations: usize,
}

impl PeerExposures {
    pub fn has_revocations(&self) -> bool {
        self.revocations > 0
    }

    /// `None` once it has been revoked.
    pub fn get(&self, id: &ExposureId) -> Option<&Exposed> {
        self.known.get(id).filter(|known| !known.is_revoked).map(|known| &known.exposed)
    }

    /// Its revocation is not answered until [`Self::remove_user`] has been called as often as this.
    pub fn add_user(&mut self, id: &ExposureId) {
        self.known.get_mut(id).into_iter().for_each(|known| known.users += 1);
    }

    pub fn remove_user(&mut self, id: &ExposureId) {
        let Some(known) = self.known.get_mut(id) else { return };
        known.users -= 1;
        self.unused.extend((known.is_revoked && known.users == 0).then_some(*id));
    }

    /// Asks the peer about an id, unless an earlier transfer has.
    pub fn wait_for(&mut self, id: ExposureId, handle: u64, session: &mut Session<Span>) {
        if self.waiting.range((id, 0)..=(id, u64::MAX)).next().is_none() {
            session.send_control(Frame::Ask(id));
        }
        self.waiting.insert((id, handle));
    }

    pub fn stop_waiting(&mut self, id: ExposureId, handle: u64) {
        self.waiting.remove(&(id, handle));
    }

    /// The handles of the transfers that have waited to hear of an id.
    pub fn take_waiting(&mut self, id: ExposureId) -> Vec<u64> {
        let handles = Vec::from_iter(self.waiting.range((id, 0)..=(id, u64::MAX)).map(|(_, handle)| *handle));
        handles.iter().for_each(|handle| self.stop_waiting(id, *handle));
        handles
    }

    pub fn handle_expose(&mut self, exposed: Exposed) -> Result<()> {
        require(self.known.len() < MAX_EXPOSURES, "it has too many exposures")?;
        require(!self.known.contains_key(&exposed.id), "it exposed one id twice")?;
        self.known.insert(exposed.id, PeerExposure { exposed, users: 0, is_revoked: false });
        Ok(())
    }

    pub fn handle_revoke(&mut self, id: ExposureId) {
        let Some(known) = self.known.get_mut(&id).filter(|known| !known.is_revoked) else { return };
        known.is_revoked = true;
        self.revocations += 1;
        self.unused.extend((known.users == 0).then_some(id));
    }

    pub fn answer_revocations(&mut self, session: &mut Session<Span>) {
        for id in self.unused.drain(..) {
            self.known.remove(&id);
            self.revocations -= 1;
            session.send_control(Frame::Revoked(id));
        }
    }
}
