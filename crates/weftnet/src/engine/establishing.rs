//! Admits a link whose peer has been heard, and makes it a connection or a further rail of one.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::connections::{Entry, JoinTerms, Setup};
use super::handshakes::{HANDSHAKE_TIME, Pending};
use super::link_handshake::{Agreed, LinkHandshake};
use super::link_settings::LinkSettings;
use super::timers::Timer;
use super::{Engine, ListenerEvent, ListenerId, gone};
use crate::connection::{Connection, ConnectionId, Description, Notices, SendBuffers};
use crate::memory::{Buffers, PoolSize};
use crate::protocol::record::MAX_HEADER;
use crate::protocol::{Member, Refusal, Session, Side};
use crate::transport::{LinkId, choose_send_pool};
use crate::{Address, ErrorKind, Result};

impl Engine {
    /// Establishes the link, unless a listener's limits or its host have a say first.
    pub(super) fn admit_or_ask_host(&mut self, link: LinkId) {
        let Some(Pending { link_handshake, joins, listener, .. }) = self.handshakes.get(link) else { return };
        let (Side::Acceptor, Some(id), Some(theirs)) = (link_handshake.side, *listener, link_handshake.peer_hello())
        else {
            return self.establish(link).unwrap_or_else(|error| self.fail_handshake(link, error));
        };
        let asks_host = self.listeners.get(id).is_some_and(|listener| {
            listener.admission.asks_host && joins.is_none() && (theirs.member.is_some() || !listener.is_full())
        });
        if !asks_host {
            return self.decide(link, true);
        }
        let caller = ListenerEvent::Caller {
            link,
            remote: link_handshake.link.remote.clone(),
            metadata: theirs.metadata.clone(),
            certificate: link_handshake.heard().and_then(|handshake| handshake.peer_certificate.clone()),
        };
        self.timers.cancel(Timer::Handshake(link));
        self.listeners.report(id, caller);
    }

    /// Answers [`ListenerEvent::Caller`].
    pub fn decide(&mut self, link: LinkId, is_admitted: bool) {
        let Some(Pending { link_handshake, joins, listener, .. }) = self.handshakes.get(link) else { return };
        let Some(theirs) = link_handshake.peer_hello() else { return };
        let (is_further_rail, join) = (joins.is_some(), joins.zip(link_handshake.join()));
        self.io.read_clock();
        if !is_further_rail && !listener.is_some_and(|listener| self.has_room_for(listener, theirs.member)) {
            return self.refuse(link, Refusal::Full, Refusal::Full.error());
        }
        if !is_admitted {
            return self.refuse(link, Refusal::NotAdmitted, Refusal::NotAdmitted.error());
        }
        if let Some((id, join)) = join {
            let is_busy = self.update(id, |connection, io| connection.close_replaced_link(join, io.now));
            if is_busy.unwrap_or(false) {
                return self.refuse_for_now(link);
            }
        }
        let established = self.establish(link);
        if let Err(error) = established {
            let refusal = match error.kind() {
                ErrorKind::Closed => Refusal::NoSuchConnection,
                ErrorKind::Capability if is_further_rail => Refusal::UnfitRail,
                _ => Refusal::NoResources,
            };
            self.refuse(link, refusal, error);
        }
    }

    /// A mesh member that is here already is not counted twice.
    fn has_room_for(&self, listener: ListenerId, caller: Option<Member>) -> bool {
        let Some(listener) = self.listeners.get(listener) else { return false };
        let member_of = |id: &ConnectionId| Some(self.connections.get(*id)?.connection.description().member?.id);
        let is_here = |caller: Member| listener.connections.iter().any(|id| member_of(id) == Some(caller.id));
        !listener.is_full() || caller.is_some_and(is_here)
    }

    /// An acceptor sends its hello last, when nothing more can fail.
    fn establish(&mut self, link: LinkId) -> Result<()> {
        let buffers = self.prepare_link(link)?;
        if let Some(pending) =
            self.handshakes.get_mut(link).filter(|pending| pending.link_handshake.side == Side::Acceptor)
        {
            pending.link_handshake.send_hello(&mut self.io)?;
        }
        let Some(mut pending) = self.take_handshake(link) else { return Ok(()) };
        let (reply, joins, link) = (pending.reply.take(), pending.joins, pending.link_handshake.link.id);
        let established = match joins {
            Some(id) => self.add_rail(id, pending),
            None => self.add_connection(pending, buffers),
        };
        let id = established.inspect_err(|_| self.io.transport.close(link))?;
        self.connections.add_link(link, id);
        if let Some(reply) = reply {
            let sent = reply.send(Ok(id));
            if sent.is_err() && joins.is_none() {
                // Its dialler has given up.
                self.release(id);
            }
        }
        self.advance(id);
        Ok(())
    }

    /// Does what can fail. Returns the send buffers of a new connection.
    fn prepare_link(&mut self, link: LinkId) -> Result<Option<SendBuffers>> {
        let Pending { link_handshake, joins, .. } = self.handshakes.get_mut(link).ok_or_else(gone)?;
        if let (Some(id), Some(join)) = (*joins, link_handshake.join()) {
            self.connections.join_terms(id).filter(|terms| join.rail < terms.rails).ok_or_else(gone)?;
            // Even a join that fails may have given it pages to send again.
            self.connections.dirty.push(id);
            let connection = &mut self.connections.get_mut(id).ok_or_else(gone)?.connection;
            connection.prepare_rail(&mut self.io, join, &link_handshake.link_as_rail())?;
            link_handshake.settings.hello.pages_received = connection.pages_received_on(join.rail);
            return Ok(None);
        }
        let LinkSettings { options, hello, .. } = &link_handshake.settings;
        if !link_handshake.peer_hello().map_or(hello.sends, |theirs| hello.can_send_to(theirs)) {
            return Ok(None);
        }
        let for_a_record = |size: PoolSize| PoolSize { size: size.size.next_multiple_of(8), ..size }.plus(MAX_HEADER);
        let shared = self.sends.shared_pool.as_ref();
        let pool = choose_send_pool(&mut *self.io.transport, &link_handshake.link, options.send, shared, for_a_record)?;
        Ok(pool.map(|pool| SendBuffers::new(pool, options.send == Buffers::Shared, self.io.platform.clone())))
    }

    fn add_rail(&mut self, id: ConnectionId, pending: Pending) -> Result<ConnectionId> {
        let Some(Agreed::Rail(rail)) = pending.link_handshake.into_agreed(self.io.now) else {
            return Err(Refusal::Malformed.error());
        };
        self.connections.get_mut(id).ok_or_else(gone)?.connection.add_rail(&self.io, rail.link, rail.terms);
        Ok(id)
    }

    fn add_connection(
        &mut self,
        Pending { link_handshake, listener, .. }: Pending,
        buffers: Option<SendBuffers>,
    ) -> Result<ConnectionId> {
        let (side, settings) = (link_handshake.side, link_handshake.settings.clone());
        let description = self.describe(&link_handshake)?;
        let agreed = link_handshake.into_agreed(self.io.now).ok_or_else(|| Refusal::Malformed.error())?;
        let join_terms = join_terms(&agreed, &settings);
        let join_cookie = join_terms.as_ref().map(|terms| terms.target.cookie);
        let io = &self.io;
        let id = self.connections.insert_with(|id| Entry {
            connection: match agreed {
                Agreed::Raw(raw) => {
                    Connection::raw(id, description, buffers, *raw, settings.options.max_message, io.now)
                }
                Agreed::Rail(rail) => {
                    let limits = rail.link.link.capabilities;
                    let session = Session::new(&settings.hello, &rail.theirs, limits.max_message, limits.max_transfer);
                    let mut connection =
                        Connection::framed(id, description, buffers, session, settings.options.keeps_regions_open);
                    connection.add_rail(io, rail.link, rail.terms);
                    connection
                }
            },
            listener,
            setup: Some(Setup { deadline: Some(io.now + HANDSHAKE_TIME), is_held: side == Side::Dialler }),
            join_terms,
            is_unowned: side == Side::Acceptor,
            notices: Notices::default(),
        })?;
        if let Some(cookie) = join_cookie.filter(|_| side == Side::Acceptor) {
            self.connections.allow_joins(id, cookie);
        }
        if let Some(listener) = listener.and_then(|listener| self.listeners.get_mut(listener)) {
            listener.connections.insert(id);
        }
        Ok(id)
    }

    /// A raw link has no handshake, and no hello from its peer.
    fn describe(&self, link_handshake: &LinkHandshake) -> Result<Description> {
        let LinkHandshake { link, settings, .. } = link_handshake;
        let (handshake, theirs) = (link_handshake.heard(), link_handshake.peer_hello());
        let id = match handshake {
            Some(handshake) => handshake.connection_id(),
            None => u64::from_be_bytes(self.io.platform.random()?),
        };
        let LinkSettings { options, hello: ours, .. } = settings;
        let send_pool = link.capabilities.own_pool_size(options.send).or(self.options.shared_send);
        let buffer_size = send_pool.map_or(0, |pool| pool.size);
        Ok(Description {
            id: format!("{id:016x}"),
            transport: link.transport.clone(),
            local: link.local.clone(),
            remote: link.remote.clone(),
            peer_metadata: theirs.map(|theirs| theirs.metadata.clone()).unwrap_or_default(),
            peer_certificate: handshake.and_then(|handshake| handshake.peer_certificate.clone()),
            sends: theirs.map_or(ours.sends, |theirs| ours.can_send_to(theirs)),
            receives: theirs.map_or(ours.receives, |theirs| theirs.can_send_to(ours)),
            sends_from_shared_pool: options.send == Buffers::Shared,
            max_message: theirs.map_or(buffer_size, |theirs| theirs.max_message),
            window: options.effective_window(),
            has_foreign_rail: false,
            buffer_size,
            member: theirs.and_then(|theirs| theirs.member).map(|member| seen_from_here(member, &link.remote)),
        })
    }
}

/// `None` for a connection of one rail that cannot be resumed.
fn join_terms(agreed: &Agreed, settings: &LinkSettings) -> Option<JoinTerms> {
    let Agreed::Rail(rail) = agreed else { return None };
    let rails = settings.hello.rails.max(rail.theirs.rails).into();
    if rails == 1 && settings.hello.resume_timeout_with(&rail.theirs).is_none() {
        return None;
    }
    let target = rail.handshake.greeting_of(Side::Acceptor).join_target();
    let settings = settings.for_further_rails(rail.handshake.rail_secret()?);
    Some(JoinTerms { settings, target, rails, changed: Arc::default() })
}

/// A new member at a known address replaces the old one, so the address that a member states counts only if its
/// connection comes from that host. Otherwise, as behind a NAT or with a wildcard, several may state one address.
fn seen_from_here(member: Member, remote: &Address) -> Member {
    let seen = remote.host().parse::<IpAddr>().ok().filter(|seen| *seen != member.address.ip());
    Member { address: seen.map_or(member.address, |seen| SocketAddr::new(seen, remote.port())), ..member }
}
