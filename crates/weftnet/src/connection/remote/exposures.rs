//! The memory that this end has opened to its peer.

use std::collections::HashMap;

use super::{PendingRailKeys, RailKeys, Token};
use crate::connection::Io;
use crate::memory::{Exposable, Span, VolatileSlice, WeakSpan};
use crate::protocol::{Exposed, ExposureId, Frame, Keys, Reach, Session, violation};
use crate::{Access, Error, ErrorKind, Result};

/// Each end keeps a table of the other's exposures, so both know this limit.
pub const MAX_EXPOSURES: usize = 1 << 14;

/// An exposure that the peer has been told of. It can always be served, as the rails that have its keys may be lost.
struct Announced {
    memory: Exposable,
    /// The answers to the peer's reads are parts of this.
    lent: Span,
    _keys: Option<RailKeys>,
    is_revoking: bool,
}

#[derive(Default)]
pub struct Exposures {
    registering: Vec<(Token, Exposable, PendingRailKeys)>,
    announced: HashMap<ExposureId, Announced>,
    /// The peer is done with these, but a rail may still hold an answer that was read from them.
    releasing: Vec<(ExposureId, WeakSpan)>,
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

    pub fn check_room(&self) -> Result<()> {
        if self.registering.len() + self.announced.len() + self.releasing.len() < MAX_EXPOSURES {
            return Ok(());
        }
        Err(Error::new(ErrorKind::OutOfRange, format!("a connection has at most {MAX_EXPOSURES} exposures")))
    }

    pub fn register(
        &mut self,
        io: &mut Io,
        session: &mut Session<Span>,
        token: Token,
        memory: Exposable,
        mut keys: PendingRailKeys,
    ) -> Result<()> {
        match keys.poll(io) {
            Some(registered) => self.announce_keys(session, token, memory, Some(registered?)),
            None => self.registering.push((token, memory, keys)),
        }
        Ok(())
    }

    pub fn serve(&mut self, session: &mut Session<Span>, token: Token, memory: Exposable) {
        self.announce(session, token, memory, Reach::Served, None);
    }

    /// With no keys, the memory could not be registered.
    fn announce_keys(&mut self, session: &mut Session<Span>, token: Token, memory: Exposable, keys: Option<RailKeys>) {
        let reach = Reach::Keys(keys.as_ref().map_or(Keys::default(), |keys| keys.by_rail).into());
        self.announce(session, token, memory, reach, keys);
    }

    fn announce(
        &mut self,
        session: &mut Session<Span>,
        token: Token,
        memory: Exposable,
        reach: Reach,
        keys: Option<RailKeys>,
    ) {
        session
            .send_control(Frame::Expose(Exposed { id: token.id, len: token.size, access: token.access, reach }.into()));
        self.announced
            .insert(token.id, Announced { lent: memory.span().lend(), memory, _keys: keys, is_revoking: false });
    }

    /// The memory of a request that the exposure allows. The peer checks its own, so any other is a violation.
    fn check_request(&self, id: &ExposureId, offset: u64, len: usize, wanted: Access) -> Result<(&Exposable, &Span)> {
        let Some(Announced { memory, lent, .. }) = self.announced.get(id) else {
            return Err(violation("it asked for memory that is not exposed"));
        };
        let is_inside = offset.checked_add(len as u64).is_some_and(|end| end <= lent.len() as u64);
        if !is_inside || !memory.access().allows(wanted) {
            return Err(violation("it asked for more than an exposure allows"));
        }
        Ok((memory, lent))
    }

    pub fn serve_read(&self, session: &mut Session<Span>, id: &ExposureId, offset: u64, len: usize) -> Result<()> {
        let mut data = self.check_request(id, offset, len, Access::Read)?.1.clone();
        data.split_to(offset as usize);
        data.truncate(len);
        session.served.answer_read(data)
    }

    pub fn serve_write(
        &self,
        session: &mut Session<Span>,
        id: &ExposureId,
        offset: u64,
        data: VolatileSlice<'_>,
    ) -> Result<()> {
        if let (Exposable::Writable(target, _), _) = self.check_request(id, offset, data.len(), Access::Write)? {
            target.write_at(offset as usize, data);
        }
        session.served.answer_write(data.len())
    }

    /// Announces those whose memory has been registered since, and ends the revocations of those that are free.
    pub fn advance(&mut self, io: &mut Io, session: &mut Session<Span>) {
        self.revoked += self.releasing.extract_if(.., |(_, lent)| lent.is_released()).count() as u64;
        for (token, memory, mut keys) in std::mem::take(&mut self.registering) {
            match keys.poll(io) {
                Some(registered) => {
                    let keys = registered.inspect_err(|error| tracing::warn!(%error)).ok();
                    self.announce_keys(session, token, memory, keys);
                }
                None => self.registering.push((token, memory, keys)),
            }
        }
    }

    pub fn revoke(&mut self, session: &mut Session<Span>, id: ExposureId) {
        if let Some(index) = self.registering.iter().position(|(token, ..)| token.id == id) {
            // The peer may be waiting to hear of it.
            self.registering.swap_remove(index);
            session.send_control(Frame::Unknown(id));
            self.revoked += 1;
        } else if let Some(announced) = self.announced.get_mut(&id).filter(|announced| !announced.is_revoking) {
            announced.is_revoking = true;
            session.send_control(Frame::Revoke(id));
        }
    }

    /// Whether its memory may still be in use.
    pub fn is_open(&self, id: &ExposureId) -> bool {
        self.announced.contains_key(id)
            || self.is_registering(id)
            || self.releasing.iter().any(|(other, _)| other == id)
    }

    fn is_registering(&self, id: &ExposureId) -> bool {
        self.registering.iter().any(|(token, ..)| token.id == *id)
    }

    /// An EXPOSE that has been sent is ahead of this answer, and one that has not will serve as the answer.
    pub fn handle_ask(&self, session: &mut Session<Span>, id: ExposureId) {
        if !self.is_registering(&id) {
            session.send_control(Frame::Unknown(id));
        }
    }

    pub fn handle_revoked(&mut self, id: &ExposureId) {
        if !self.announced.get(id).is_some_and(|announced| announced.is_revoking) {
            return;
        }
        let announced = self.announced.remove(id);
        self.releasing.extend(announced.map(|announced| (*id, announced.lent.downgrade())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::SpanMut;
    use crate::protocol::fuzzing::hello;

    #[test]
    fn a_request_beyond_what_is_exposed_is_a_violation_and_changes_nothing() {
        let (mut exposures, session) =
            (Exposures::default(), &mut Session::new(&hello(1), &hello(1), usize::MAX, usize::MAX));
        let mut whole = SpanMut::zeroed(12).unwrap().into_target();
        let all = whole.clone();
        for (id, access) in [([1; 16], Access::Read), ([2; 16], Access::Write)] {
            exposures.serve(session, Token { id, size: 4, access }, Exposable::Writable(whole.split_to(4), access));
        }
        for (id, offset) in [(1, 0), (2, 3), (2, u64::MAX), (3, 0)] {
            let refusal = exposures.serve_write(session, &[id; 16], offset, b"no"[..].into()).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Protocol);
        }
        for (id, offset) in [(2, 0), (1, 3), (1, u64::MAX), (3, 0)] {
            assert_eq!(exposures.serve_read(session, &[id; 16], offset, 2).unwrap_err().kind(), ErrorKind::Protocol);
        }
        exposures.serve_write(session, &[2; 16], 2, b"ok"[..].into()).unwrap();
        assert_eq!(all.as_volatile().to_vec(), b"\0\0\0\0\0\0ok\0\0\0\0");
    }
}
