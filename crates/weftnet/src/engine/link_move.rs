//! Moves a link that has met its peer over tcp onto shared memory, between the proofs and the hellos.
//!
//! The dialler asks, and the acceptor offers the memory. The move is made when the dialler sends its hello there. Until the
//! handshake is over, both links stay open, so a move that fails can be given up.

use std::net::SocketAddr;

use crate::connection::Io;
use crate::protocol::{Handshake, MoveAnswer, MoveKeys, Side};
use crate::transport::shm::{self, Rendezvous};
use crate::transport::{Link, LinkId, MovePolicy};
use crate::{Address, Error, ErrorKind, Result};

pub struct LinkMove {
    policy: MovePolicy,
    rendezvous: Option<Rendezvous>,
    /// The link that is not in use: the offered one, or after the move, the one that the ends met on.
    inactive_link: Option<Link>,
    has_moved: bool,
}

impl LinkMove {
    pub fn new(policy: MovePolicy) -> Self {
        Self { policy, rendezvous: None, inactive_link: None, has_moved: false }
    }

    fn is_allowed(&self) -> bool {
        self.policy != MovePolicy::Never
    }

    pub fn is_required_but_not_made(&self) -> bool {
        self.policy == MovePolicy::Required && !self.has_moved
    }

    pub fn inactive_link(&self) -> Option<LinkId> {
        self.inactive_link.as_ref().map(|link| link.id)
    }

    pub fn take_inactive_link(&mut self) -> Option<LinkId> {
        self.inactive_link.take().map(|link| link.id)
    }

    /// For the dialler. Returns the page that asks, or `None` if the link is to stay.
    pub fn ask(&mut self, link: &Link, handshake: &mut Handshake) -> Result<Option<Vec<u8>>> {
        if !self.is_allowed() {
            return Ok(None);
        }
        match listen_for_peer(link, handshake) {
            Ok(rendezvous) => self.rendezvous = Some(rendezvous),
            Err(error) => return self.stay(error).map(|()| None),
        }
        Ok(Some(handshake.move_page()))
    }

    /// For the acceptor. Returns the page that answers.
    pub fn answer(
        &mut self,
        io: &mut Io,
        link: &Link,
        handshake: &mut Handshake,
        wants_shared_memory: bool,
    ) -> Vec<u8> {
        if !self.is_allowed() || !wants_shared_memory {
            return handshake.move_answer_page(MoveAnswer::NotOffered);
        }
        let channel = keys_of(link, Side::Acceptor, handshake).and_then(|keys| shm::call(&keys.name, &keys.proof()));
        let answer = match channel.and_then(|channel| io.transport.open_shared(channel, link)) {
            Ok(offered) => {
                self.inactive_link = Some(offered);
                MoveAnswer::Offered
            }
            Err(error) => {
                tracing::debug!(%error, remote = %link.remote, "no shared memory for a caller");
                if error.kind() == ErrorKind::Refused { MoveAnswer::OutOfReach } else { MoveAnswer::Failed }
            }
        };
        handshake.move_answer_page(answer)
    }

    /// For the dialler. Afterwards `link` is the one to send its hello on.
    pub fn handle_answer(
        &mut self,
        io: &mut Io,
        link: &mut Link,
        handshake: &Handshake,
        answer: MoveAnswer,
    ) -> Result<()> {
        let rendezvous = self.rendezvous.take().filter(|_| answer == MoveAnswer::Offered);
        let Some(rendezvous) = rendezvous else { return self.stay(no_shared_memory(answer.reason())) };
        let keys = keys_of(link, Side::Dialler, handshake)?;
        let channel = rendezvous.accept(|proof| keys.is_proof(proof));
        match channel.and_then(|channel| io.transport.open_shared(channel, link)) {
            Ok(offered) => {
                self.inactive_link = Some(offered);
                self.switch(link);
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::Protocol => Err(error),
            Err(error) => self.stay(error),
        }
    }

    /// Puts the offered link in the place of `link`, unless that has been done.
    pub fn switch(&mut self, link: &mut Link) {
        if let Some(offered) = self.inactive_link.as_mut().filter(|_| !self.has_moved) {
            std::mem::swap(link, offered);
            self.has_moved = true;
        }
    }

    fn stay(&self, reason: Error) -> Result<()> {
        tracing::debug!(%reason, "a link stays on tcp");
        if self.policy == MovePolicy::Required { Err(reason) } else { Ok(()) }
    }
}

fn no_shared_memory(why: &str) -> Error {
    Error::refusal(ErrorKind::NoProvider, format!("shared memory cannot be used: {why}"))
}

fn listen_for_peer(link: &Link, handshake: &Handshake) -> Result<Rendezvous> {
    if !handshake.can_move() {
        return Err(no_shared_memory("the peer's release of weftnet has none"));
    }
    if !shm::may_be_local(socket_of(&link.remote)?) {
        return Err(no_shared_memory("the peer is on another host, or in another network namespace"));
    }
    Rendezvous::listen(&keys_of(link, Side::Dialler, handshake)?.name)
}

/// They follow from the two addresses as this end sees them. Through a proxy or NAT the peer sees others, and so has
/// other keys.
fn keys_of(link: &Link, side: Side, handshake: &Handshake) -> Result<MoveKeys> {
    let (local, mut remote) = (socket_of(&link.local)?, socket_of(&link.remote)?);
    // Linux takes a wildcard that is dialled to mean this host.
    if remote.ip().is_unspecified() {
        remote.set_ip(local.ip());
    }
    let keys =
        if side == Side::Dialler { handshake.move_keys(local, remote) } else { handshake.move_keys(remote, local) };
    keys.ok_or_else(|| no_shared_memory("its keys cannot be derived"))
}

/// A link's addresses are numeric, so this does not block.
fn socket_of(address: &Address) -> Result<SocketAddr> {
    address.resolve()?.pop().ok_or_else(|| no_shared_memory("the link has no IP address"))
}
