//! The memory that this end has opened to its peer.

use std::collections::HashMap;

use super::{PendingRailKeys, RailKeys, Token};
use crate::connection::Io;
use crate::memory::Span;
use crate::protocol::{Exposed, ExposureId, Frame, Keys, Session};
use crate::{Error, ErrorKind, Result};

/// Each end keeps a table of the other's exposures, so both know this limit.
pub const MAX_EXPOSURES: usize = 1 << 14;

/// An exposure that the peer has been told of.
struct Announced {
    /// `None` if the memory could not be registered.
    _keys: Option<RailKeys>,
    is_revoking: bool,
}

#[derive(Default)]
pub struct Exposures {
    registering: Vec<(Token, PendingRailKeys)>,
    announced: HashMap<ExposureId, Announced>,
    revoked: u64,
}

impl Exposures {
    pub fn is_empty(&self) -> bool {
        self.registering.is_empty() && self.announced.is_empty()
    }

    /// How many revocations are over.
    pub fn revoked(&self) -> u64 {
        self.revoked
    }

    pub fn expose(
        &mut self,
        io: &mut Io,
        session: &mut Session<Span>,
        token: Token,
        mut keys: PendingRailKeys,
    ) -> Result<()> {
        if self.registering.len() + self.announced.len() >= MAX_EXPOSURES {
            return Err(Error::new(
                ErrorKind::OutOfRange,
                format!("a connection has at most {MAX_EXPOSURES} exposures"),
            ));
        }
        match keys.poll(io) {
            Some(registered) => self.announce(session, token, Some(registered?)),
            None => self.registering.push((token, keys)),
        }
        Ok(())
    }

    fn announce(&mut self, session: &mut Session<Span>, token: Token, keys: Option<RailKeys>) {
        let by_rail = keys.as_ref().map_or(Keys::default(), |keys| keys.by_rail);
        let exposed = Exposed { id: token.id, len: token.size, access: token.access, keys: by_rail };
        session.send_control(Frame::Expose(exposed.into()));
        self.announced.insert(token.id, Announced { _keys: keys, is_revoking: false });
    }

    /// Announces those whose memory has been registered since.
    pub fn advance(&mut self, io: &mut Io, session: &mut Session<Span>) {
        for (token, mut keys) in std::mem::take(&mut self.registering) {
            match keys.poll(io) {
                Some(registered) => {
                    self.announce(session, token, registered.inspect_err(|error| tracing::warn!(%error)).ok())
                }
                None => self.registering.push((token, keys)),
            }
        }
    }

    pub fn revoke(&mut self, session: &mut Session<Span>, id: ExposureId) {
        if let Some(index) = self.registering.iter().position(|(token, _)| token.id == id) {
            // The peer may be waiting to hear of it.
            self.registering.swap_remove(index);
            session.send_control(Frame::Unknown(id));
            self.revoked += 1;
        } else if let Some(announced) = self.announced.get_mut(&id).filter(|announced| !announced.is_revoking) {
            announced.is_revoking = true;
            session.send_control(Frame::Revoke(id));
        }
    }

    /// Whether the peer may still use it.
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
        if self.announced.get(id).is_some_and(|announced| announced.is_revoking) {
            self.announced.remove(id);
            self.revoked += 1;
        }
    }
}
