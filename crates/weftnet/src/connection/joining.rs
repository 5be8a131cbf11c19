//! Lets links join a connection as its rails: at its start, later, and in place of those that it has lost.

use super::rail_link::RailLink;
use super::rail_set::cannot_take;
use super::state::Connection;
use crate::link::{LinkInfo, OpenLink};
use crate::protocol::{Frame, RailId, RailTerms};
use crate::{Address, Error, ErrorKind, Result};

/// What a link's handshake has said of the rail that it is to be.
#[derive(Clone, Copy)]
pub struct Join {
    pub rail: RailId,
    pub generation: u32,
    /// How many pages the peer has had by the rail's earlier links.
    pub pages_received: u16,
}

/// A connection, as the control plane sees it.
pub struct Joining<'a>(pub &'a mut Connection);

impl Joining<'_> {
    /// Whether the rail has no link, not even one that is closing.
    pub fn lacks_rail(&self, rail: RailId) -> bool {
        self.0.as_framed().is_some_and(|framed| !framed.rails.has_link(rail))
    }

    pub fn is_resumable(&self) -> bool {
        self.0.as_framed().is_some_and(|framed| framed.session.is_resumable())
    }

    /// Where the rail's last link led, with the transport that carried it.
    pub fn last_address_of(&self, rail: RailId) -> Option<Address> {
        let record = self.0.rail_history.get(rail)?;
        Some(record.address.clone().with_provider(record.transport.as_ref()?))
    }

    /// How many pages this end has had by the rail's links, for the hello of its next.
    pub fn pages_received_on(&self, rail: RailId) -> u16 {
        self.0.as_framed().map_or(0, |framed| framed.session.pages_received(rail))
    }

    /// For the dialler: the generation of a new try to open this rail. Each try has its own, as the acceptor may have taken
    /// one whose answer never came.
    pub fn begin_join(&mut self, rail: RailId) -> Result<u32> {
        let is_missing = self.lacks_rail(rail);
        let framed = self.0.as_framed_mut().filter(|_| is_missing).ok_or_else(cannot_take)?;
        let latest = framed.session.generation(rail).max(framed.latest_tries[rail]);
        let generation = match latest {
            Some(latest) => latest.checked_add(1).ok_or_else(cannot_take)?,
            None => 0,
        };
        framed.latest_tries[rail] = Some(generation);
        Ok(generation)
    }

    fn is_newest(&self, Join { rail, generation, .. }: Join) -> bool {
        self.0.as_framed().is_some_and(|framed| {
            Some(generation) > framed.session.generation(rail) && Some(generation) >= framed.latest_tries[rail]
        })
    }

    /// For the acceptor, which may learn only from a new link that the dialler has lost the old one. Returns whether that
    /// has yet to close: a write could still land by it, so the new one must try again.
    pub fn close_replaced_link(&mut self, join: Join) -> bool {
        let now = self.0.io.now;
        let is_replaced = self.is_newest(join) && !self.lacks_rail(join.rail);
        if let Some(framed) = self.0.as_framed_mut().filter(|_| is_replaced) {
            let error = Error::new(ErrorKind::Reset, "the connection broke: the peer has lost the rail");
            framed.session.lose_rail(join.rail, error, now);
        }
        is_replaced
    }

    /// Readies a link to join, or says why it cannot.
    pub fn prepare_rail(&mut self, join: Join, as_rail: &LinkInfo, link: &mut OpenLink) -> Result<()> {
        let now = self.0.io.now;
        let (is_newest, is_late) = (self.0.is_live() && self.is_newest(join), self.0.is_handed_out);
        let framed = self.0.as_framed_mut().filter(|_| is_newest).ok_or_else(cannot_take)?;
        framed.rails.check(join.rail, as_rail, is_late)?;
        framed.session.settle_rail(join.rail, join.pages_received, now)?;
        self.0.sender.register_pool(link)
    }

    pub(super) fn add_rail(&mut self, link: RailLink, terms: RailTerms) {
        let now = self.0.io.now;
        if self.0.is_handed_out {
            tracing::info!(id = self.0.description.id, rail = link.rail, remote = %link.link.info.remote, "a rail is up");
        }
        self.0.rail_history.handle_joined(link.rail, &link.link.info, self.0.is_handed_out);
        self.0.sender.limit_pages(&link.link.info);
        if let Some(framed) = self.0.as_framed_mut() {
            framed.add_rail(link, terms, now);
        }
    }

    /// For the dialler, which has tried all of its rails once. `missing` are those that failed.
    pub fn finish_joining(&mut self, missing: Vec<(RailId, Address)>) {
        for (rail, address) in missing {
            self.0.rail_history.name(rail, address);
        }
        if let Some(framed) = self.0.as_framed_mut().filter(|framed| !framed.has_all_rails) {
            framed.has_all_rails = true;
            framed.session.send_control(Frame::Joined);
        }
    }

    /// Whether the connection can be handed out, which a framed connection can once its dialler has tried every rail.
    /// A raw peer waits for no answer, and so may have sent its messages and left already.
    pub fn is_ready(&self) -> bool {
        self.0.as_framed().is_none_or(|framed| self.0.is_live() && framed.has_all_rails)
    }

    /// For the dialler, when a redial finds another listener at a rail's address. The connection is in use by then, and
    /// to fail it would lose messages, so it goes on with its other rails and its user is told.
    pub fn note_foreign_rail(&mut self, rail: RailId, error: &Error) {
        self.0.has_foreign_rail = true;
        if self.0.rail_history.mark_foreign(rail) {
            tracing::warn!(id = self.0.description.id, rail, %error, "a rail leads to another listener, and is not used");
        }
    }

    /// No rail can come back, so from now on it ends with its last.
    pub fn stop_resuming(&mut self) {
        if let Some(framed) = self.0.as_framed_mut() {
            framed.session.stop_resuming();
        }
    }

    /// Whether the other mesh member has picked this connection.
    pub fn is_picked_by_peer(&self) -> bool {
        self.0.as_framed().is_some_and(|framed| framed.is_picked_by_peer)
    }

    /// Tells the other mesh member that this is the connection to keep.
    pub fn pick(&mut self) {
        if let Some(framed) = self.0.as_framed_mut() {
            framed.session.send_control(Frame::Keep);
        }
    }
}
