//! The memory that this end has opened to its peer.

use std::collections::HashMap;

use super::keying::{Keyed, Keying};
use super::{Token, random};
use crate::memory::{RegistrationCache, Span};
use crate::protocol::{Exposed, ExposureId, Frame, Keys, Session};
use crate::rma::Access;
use crate::{Error, ErrorKind, Result};

/// Each end keeps a table of the other's exposures, so both know this limit.
pub const MAX_EXPOSURES: usize = 1 << 14;

#[derive(Default)]
pub struct Exposures {
    registering: Vec<(Token, Keying)>,
    /// `None` if the memory could not be registered. The flag says that REVOKE has been sent.
    announced: HashMap<ExposureId, (Option<Keyed>, bool)>,
    /// Counts the revocations that are over.
    pub revoked: u64,
}

impl Exposures {
    pub fn is_empty(&self) -> bool {
        self.registering.is_empty() && self.announced.is_empty()
    }

    pub fn expose(
        &mut self,
        session: &mut Session<Span>,
        cache: &mut RegistrationCache,
        mut keying: Keying,
        size: usize,
        access: Access,
    ) -> Result<Token> {
        if self.registering.len() + self.announced.len() >= MAX_EXPOSURES {
            return Err(Error::new(
                ErrorKind::OutOfRange,
                format!("a connection has at most {MAX_EXPOSURES} exposures"),
            ));
        }
        let token = Token { id: random()?, size: size as u64, access };
        match keying.poll(cache) {
            Some(keyed) => self.announce(session, token, Some(keyed?)),
            None => self.registering.push((token, keying)),
        }
        Ok(token)
    }

    fn announce(&mut self, session: &mut Session<Span>, token: Token, keyed: Option<Keyed>) {
        let keys = keyed.as_ref().map_or(Keys::default(), |keyed| keyed.keys);
        session.send_control(Frame::Expose(Box::new(Exposed {
            id: token.id,
            len: token.size,
            access: token.access,
            keys,
        })));
        self.announced.insert(token.id, (keyed, false));
    }

    /// Announces those whose memory has been registered since.
    pub fn advance(&mut self, session: &mut Session<Span>, cache: &mut RegistrationCache) {
        for (token, mut keying) in std::mem::take(&mut self.registering) {
            match keying.poll(cache) {
                Some(keyed) => self.announce(session, token, keyed.inspect_err(|error| tracing::warn!(%error)).ok()),
                None => self.registering.push((token, keying)),
            }
        }
    }

    pub fn revoke(&mut self, session: &mut Session<Span>, id: ExposureId) {
        if let Some(index) = self.registering.iter().position(|(token, _)| token.id == id) {
            // The peer may be waiting to hear of it.
            self.registering.swap_remove(index);
            session.send_control(Frame::Unknown(id));
            self.revoked += 1;
        } else if let Some((_, is_revoking @ false)) = self.announced.get_mut(&id) {
            *is_revoking = true;
            session.send_control(Frame::Revoke(id));
        }
    }

    /// Whether the peer may still touch it.
    pub fn is_open(&self, id: &ExposureId) -> bool {
        self.announced.contains_key(id) || self.registering.iter().any(|(token, _)| token.id == *id)
    }

    /// An EXPOSE that has been sent is ahead of this answer, and one that has not will serve as the answer.
    pub fn handle_ask(&self, session: &mut Session<Span>, id: ExposureId) {
        if self.announced.contains_key(&id) || !self.is_open(&id) {
            session.send_control(Frame::Unknown(id));
        }
    }

    pub fn handle_revoked(&mut self, id: &ExposureId) {
        if matches!(self.announced.get(id), Some((_, true))) {
            self.announced.remove(id);
            self.revoked += 1;
        }
    }
}
