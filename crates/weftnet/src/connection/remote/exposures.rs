//! The memory that this end has opened to its peer.

use std::collections::HashMap;

use super::{PendingRailKeys, RailKeys, Token};
use crate::connection::Io;
use crate::memory::{Exposable, Span, VolatileSlice, WeakSpan};
use crate::protocol::{Exposed, ExposureId, Frame, Keys, ListedRange, Reach, Session, require, violation};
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
        io: &Io,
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

    /// An exposure that allows a request. The peer checks its own requests, so any other is a violation.
    fn find_allowing(&self, id: &ExposureId, wanted: Access) -> Result<&Announced> {
        let announced = self.announced.get(id).ok_or_else(|| violation("it asked for memory that is not exposed"))?;
        require(announced.memory.access().allows(wanted), "it asked for an access that an exposure does not allow")?;
        Ok(announced)
    }

    pub fn serve_read(&self, session: &mut Session<Span>, id: &ExposureId, list: VolatileSlice<'_>) -> Result<()> {
        let Announced { lent, .. } = self.find_allowing(id, Access::Read)?;
        for range in ListedRange::all_in(list)? {
            let (offset, len) = range.within(lent.len())?;
            session.answer_read(lent.slice(offset, len))?;
        }
        Ok(())
    }

    /// The payload is the list of ranges, and then their bytes.
    pub fn serve_write(
        &self,
        session: &mut Session<Span>,
        id: &ExposureId,
        range_count: u32,
        payload: VolatileSlice<'_>,
    ) -> Result<()> {
        let Exposable::Writable(target, _) = &self.find_allowing(id, Access::Write)?.memory else { return Ok(()) };
        let list_len = range_count as usize * ListedRange::SIZE;
        let mut data = payload.skip(list_len);
        let written = data.len();
        for range in ListedRange::all_in(payload.take(list_len))? {
            let (offset, len) = range.within(target.len())?;
            require(len <= data.len(), "a write has fewer bytes than its ranges")?;
            target.write_at(offset, data.take(len));
            data = data.skip(len);
        }
        require(data.is_empty(), "a write has more bytes than its ranges")?;
        session.answer_write(written);
        Ok(())
    }

    /// Announces those whose memory has been registered since, and ends the revocations of those that are free.
    pub fn advance(&mut self, io: &Io, session: &mut Session<Span>) {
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
        let list = |offset, len| ListedRange { offset, len }.encode();
        let mut write =
            |id, count, parts: &[&[u8]]| exposures.serve_write(session, &[id; 16], count, parts.concat()[..].into());
        for (id, offset) in [(1, 0), (2, 3), (2, u64::MAX), (3, 0)] {
            assert_eq!(write(id, 1, &[&list(offset, 2), b"no"]).unwrap_err().kind(), ErrorKind::Protocol);
        }
        for (count, len) in [(0, 2), (1, 0), (1, 3), (2, 2), (u32::MAX, 2)] {
            assert_eq!(write(2, count, &[&list(0, len), b"no"]).unwrap_err().kind(), ErrorKind::Protocol);
        }
        write(2, 2, &[&list(3, 1), &list(2, 1), b"ko"]).unwrap();
        let mut read = |id, list: &[u8]| exposures.serve_read(session, &[id; 16], list.into());
        for (id, offset, len) in [(2, 0, 2), (1, 3, 2), (1, u64::MAX, 2), (3, 0, 2), (1, 0, 0)] {
            assert_eq!(read(id, &list(offset, len)).unwrap_err().kind(), ErrorKind::Protocol);
        }
        assert!(read(1, &list(0, 2)).is_ok() && read(1, &list(0, 2)[1..]).is_err());
        assert_eq!(all.as_volatile().to_vec(), b"\0\0\0\0\0\0ok\0\0\0\0");
    }
}
