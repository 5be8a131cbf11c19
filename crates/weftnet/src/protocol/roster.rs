//! Which connection two mesh members keep. The one with the lower id picks, and tells the other.

use std::collections::BTreeMap;
use std::net::SocketAddr;

/// Names one start of a member.
pub type MemberId = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub id: MemberId,
    /// Where it listens.
    pub address: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict<C> {
    /// Hand it out, and destroy the connections that it replaces. If this end picked it, send KEEP first.
    Keep { replaces: Vec<C>, picked: bool },
    /// Close it.
    Duplicate,
    /// The peer picks.
    Wait,
}

/// The connections that one member has kept, by peer.
#[derive(Debug)]
pub struct Roster<C> {
    pub me: Member,
    peers: BTreeMap<MemberId, (SocketAddr, C)>,
}

impl<C: Copy + PartialEq> Roster<C> {
    pub fn new(me: Member) -> Self {
        Self { me, peers: BTreeMap::new() }
    }

    pub fn get(&self, peer: &MemberId) -> Option<C> {
        self.peers.get(peer).map(|(_, connection)| *connection)
    }

    /// Judges a connection whose handshake is over. `told_to_keep` says that the peer's KEEP has come.
    pub fn judge(&mut self, peer: Member, connection: C, told_to_keep: bool) -> Verdict<C> {
        let picked = self.me.id < peer.id;
        if peer.id == self.me.id || (picked && self.peers.contains_key(&peer.id)) {
            return Verdict::Duplicate;
        }
        if !picked && !told_to_keep {
            return Verdict::Wait;
        }
        // The picker has given up on any earlier connection, and a new id at a known address is a restart.
        let replaced = self.peers.iter().filter(|(id, (address, _))| **id == peer.id || *address == peer.address);
        let replaces: Vec<_> = replaced.map(|(_, (_, old))| *old).collect();
        self.peers.retain(|_, (_, old)| !replaces.contains(old));
        self.peers.insert(peer.id, (peer.address, connection));
        Verdict::Keep { replaces, picked }
    }

    pub fn remove(&mut self, peer: &MemberId, connection: C) {
        if self.get(peer) == Some(connection) {
            self.peers.remove(peer);
        }
    }
}
