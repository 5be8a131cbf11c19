//! Takes the frames that the session leaves to the connection to the parts that they are about.

use crate::Result;
use crate::connection::remote::{Exposures, Transfers};
use crate::memory::{Span, VolatileSlice};
use crate::protocol::{Frame, Session, UpperLayer, violation};

pub struct ConnectionFrames<'a> {
    pub exposures: &'a mut Exposures,
    pub transfers: &'a mut Transfers,
    pub has_all_rails: &'a mut bool,
    pub is_picked_by_peer: &'a mut bool,
}

impl UpperLayer<Span> for ConnectionFrames<'_> {
    fn handle_frame(&mut self, session: &mut Session<Span>, frame: Frame, payload: VolatileSlice<'_>) -> Result<()> {
        match frame {
            Frame::Joined => *self.has_all_rails = true,
            Frame::Keep => *self.is_picked_by_peer = true,
            Frame::Ask(id) => self.exposures.handle_ask(session, id),
            Frame::Revoked(id) => self.exposures.handle_revoked(&id),
            Frame::Revoke(id) => self.transfers.handle_revoke(id),
            Frame::Unknown(id) => self.transfers.handle_unknown(&id),
            Frame::Expose(exposed) => self.transfers.handle_expose(*exposed)?,
            Frame::Read(id) => self.exposures.serve_read(session, &id, payload)?,
            Frame::Write { id, range_count } => self.exposures.serve_write(session, &id, range_count, payload)?,
            Frame::Data => self.transfers.requests().handle_data(payload)?,
            Frame::Written { bytes } => self.transfers.requests().handle_written(bytes)?,
            _ => return Err(violation("it sent a frame that nothing here handles")),
        }
        Ok(())
    }
}
