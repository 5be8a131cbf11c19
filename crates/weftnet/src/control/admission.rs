//! Admits a link whose peer has been heard, and makes it a connection or a further rail of one.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock};

use super::context::{Context, Subject};
use super::directory::{Directory, Entry, JoinTerms, Stage, gone};
use super::handshake::{Agreed, HANDSHAKE_TIME, HandshakeId, Handshakes, LinkHandshake, LinkSettings, Pending};
use super::listeners::{ListenerEvent, ListenerId, Listeners};
use crate::connection::{Carrier, ConnectionId, Description, Joining, SendBuffers, SharedConnection};
use crate::error::closed;
use crate::link::choose_send_pool;
use crate::memory::{Buffers, PoolSize};
use crate::protocol::record::MAX_HEADER;
use crate::protocol::{Handshake, Member, Refusal, Session, Side};
use crate::tls::Holder;
use crate::{Address, Error, ErrorKind, Result};

/// One handshake, with the tables that its admission changes. Each call returns the connection that the link has become part of, if any.
pub struct Admission<'a> {
    pub id: HandshakeId,
    pub context: &'a Context,
    pub handshakes: &'a mut Handshakes,
    pub listeners: &'a mut Listeners,
    pub directory: &'a mut Directory,
}

impl Admission<'_> {
    /// Establishes the link, unless a listener's limits or its host have a say first.
    pub fn admit_or_ask_host(mut self) -> Option<ConnectionId> {
        let Pending { link_handshake, joins, listener, .. } = self.handshakes.get(self.id)?;
        let (Side::Acceptor, Some(listener), Some(theirs)) =
            (link_handshake.side, *listener, link_handshake.peer_hello())
        else {
            return self.establish().map_err(|error| self.handshakes.fail(self.listeners, self.id, error)).ok();
        };
        let asks_host = self.listeners.get(listener).is_some_and(|listener| {
            listener.limits.asks_host && joins.is_none() && (theirs.member.is_some() || !listener.is_full())
        });
        if !asks_host {
            return self.decide(true);
        }
        let caller = ListenerEvent::Caller {
            handshake: self.id,
            remote: link_handshake.link.info.remote.clone(),
            metadata: theirs.metadata.clone(),
            certificate: link_handshake.heard().and_then(|handshake| handshake.peer_certificate.clone()),
        };
        self.handshakes.lift_deadline(self.id);
        self.listeners.report(listener, caller);
        None
    }

    pub fn decide(mut self, is_admitted: bool) -> Option<ConnectionId> {
        let Pending { link_handshake, joins, listener, .. } = self.handshakes.get(self.id)?;
        let theirs = link_handshake.peer_hello()?;
        let (is_further_rail, join) = (joins.is_some(), joins.zip(link_handshake.join()));
        if !is_further_rail && !listener.is_some_and(|listener| self.has_room_for(listener, theirs.member)) {
            return self.refuse(Refusal::Full, Refusal::Full.error());
        }
        if !is_admitted {
            return self.refuse(Refusal::NotAdmitted, Refusal::NotAdmitted.error());
        }
        if let Some((id, join)) = join
            && let Ok(connection) = self.directory.connection(id)
            && connection.change_for_control(|connection| Joining(connection).close_replaced_link(join))
        {
            self.handshakes.refuse_for_now(self.context, self.id);
            return None;
        }
        let error = match self.establish() {
            Ok(id) => return Some(id),
            Err(error) => error,
        };
        let refusal = match error.kind() {
            ErrorKind::Closed => Refusal::NoSuchConnection,
            ErrorKind::Capability if is_further_rail => Refusal::UnfitRail,
            _ => Refusal::NoResources,
        };
        self.refuse(refusal, error)
    }

    fn refuse(self, refusal: Refusal, error: Error) -> Option<ConnectionId> {
        self.handshakes.refuse(self.context, self.listeners, self.id, refusal, error);
        None
    }

    /// A mesh member that is here already is not counted twice.
    fn has_room_for(&self, listener: ListenerId, caller: Option<Member>) -> bool {
        let Some(listener) = self.listeners.get(listener) else { return false };
        let member_of = |id: &ConnectionId| Some(self.directory.get(*id)?.connection.description.member?.id);
        let is_here = |caller: Member| listener.connections.iter().any(|id| member_of(id) == Some(caller.id));
        !listener.is_full() || caller.is_some_and(is_here)
    }

    /// An acceptor sends its hello last, when nothing more can fail.
    fn establish(&mut self) -> Result<ConnectionId> {
        let buffers = self.prepare_link()?;
        let Pending { link_handshake, .. } = self.handshakes.get_mut(self.id).ok_or_else(gone)?;
        if link_handshake.side == Side::Acceptor {
            link_handshake.send_hello(self.context)?;
        }
        let mut pending = self.handshakes.take(self.id).ok_or_else(gone)?;
        let (reply, joins) = (pending.reply.take(), pending.joins);
        let id = match joins {
            Some(id) => self.add_rail(id, pending),
            None => self.add_connection(pending, buffers),
        }?;
        let has_dialler_left = reply.is_some_and(|reply| reply.send(Ok(id)).is_err());
        if let Some(entry) = self.directory.get_mut(id).filter(|_| has_dialler_left && joins.is_none()) {
            entry.is_unowned = true;
            self.directory.fail(id, closed("the connection was dropped"));
        }
        Ok(id)
    }

    /// Does what can fail. Returns the send buffers of a new connection.
    fn prepare_link(&mut self) -> Result<Option<SendBuffers>> {
        let Pending { link_handshake, joins, .. } = self.handshakes.get_mut(self.id).ok_or_else(gone)?;
        if let (Some(id), Some(join)) = (*joins, link_handshake.join()) {
            self.directory.join_terms(id).filter(|terms| join.rail < terms.rails).ok_or_else(gone)?;
            let as_rail = link_handshake.link_as_rail();
            link_handshake.settings.hello.pages_received =
                self.directory.connection(id)?.change_for_control(|connection| {
                    let mut joining = Joining(connection);
                    joining
                        .prepare_rail(join, &as_rail, &mut link_handshake.link)
                        .map(|()| joining.pages_received_on(join.rail))
                })?;
            return Ok(None);
        }
        let LinkSettings { options, hello, .. } = &link_handshake.settings;
        if !link_handshake.peer_hello().map_or(hello.sends, |theirs| hello.can_send_to(theirs)) {
            return Ok(None);
        }
        let for_a_record = |size: PoolSize| PoolSize { size: size.size.next_multiple_of(8), ..size }.plus(MAX_HEADER);
        let (shared, is_shared) = (self.context.around.shared_pool.as_ref(), options.send == Buffers::Shared);
        let capabilities = &link_handshake.link.info.capabilities;
        let Some(pool) = choose_send_pool(capabilities, options.send, shared.map(|shared| &shared.pool), for_a_record)?
        else {
            return Ok(None);
        };
        link_handshake.link.device().map_or(Ok(()), |device| device.register_pool(&pool))?;
        Ok(Some(SendBuffers::new(pool, is_shared, self.context.poller().platform.clone())))
    }

    fn add_rail(&mut self, id: ConnectionId, pending: Pending) -> Result<ConnectionId> {
        let Some(Agreed::Rail(rail)) = pending.link_handshake.into_agreed(self.context.now) else {
            return Err(Refusal::Malformed.error());
        };
        self.directory.connection(id)?.add_rail(rail.link, rail.terms);
        Ok(id)
    }

    fn add_connection(
        &mut self,
        Pending { link_handshake, listener, .. }: Pending,
        buffers: Option<SendBuffers>,
    ) -> Result<ConnectionId> {
        let (context, side, settings) = (self.context, link_handshake.side, link_handshake.settings.clone());
        let description = describe(context, &link_handshake)?;
        let agreed = link_handshake.into_agreed(context.now).ok_or_else(|| Refusal::Malformed.error())?;
        let join_terms = join_terms(&agreed, &settings);
        let join_cookie = join_terms.as_ref().map(|terms| terms.target.cookie);
        let (carrier, first_rail) = match agreed {
            Agreed::Raw(carrier) => (Carrier::Raw { carrier, max_message: settings.options.max_message }, None),
            Agreed::Rail(rail) => {
                let limits = rail.link.link.info.capabilities;
                let session =
                    Session::new(&settings.hello, &rail.theirs, limits.max_message, limits.max_transfer).into();
                (Carrier::Session { session, keeps_regions_open: settings.options.keeps_regions_open }, Some(rail))
            }
        };
        let id = self.directory.insert_with(|id| {
            let waker = context.inbox.waker(Subject::Connection(id));
            let connection = SharedConnection::new(id, description, (carrier, buffers), &context.around, waker);
            match first_rail {
                Some(rail) => connection.add_rail(rail.link, rail.terms),
                // Its link may have events already.
                None => connection.change_for_control(|_| ()),
            }
            let stage = if side == Side::Dialler { Stage::Held } else { Stage::Waiting };
            Entry { connection, listener, stage, join_terms, is_unowned: side == Side::Acceptor }
        })?;
        self.directory.deadlines.set(&id, Some(context.now + HANDSHAKE_TIME));
        if let Some(cookie) = join_cookie.filter(|_| side == Side::Acceptor) {
            self.directory.allow_joins(id, cookie);
        }
        if let Some(listener) = listener.and_then(|listener| self.listeners.get_mut(listener)) {
            listener.connections.insert(id);
        }
        Ok(id)
    }
}

/// A raw link has no handshake, and no hello from its peer.
fn describe(context: &Context, link_handshake: &LinkHandshake) -> Result<Description> {
    let (link, settings) = (&link_handshake.link.info, &link_handshake.settings);
    let (handshake, theirs) = (link_handshake.heard(), link_handshake.peer_hello());
    let id = match handshake {
        Some(handshake) => handshake.connection_id(),
        None => u64::from_be_bytes(context.random()?),
    };
    let LinkSettings { options, hello: ours, .. } = settings;
    let send_pool = link.capabilities.own_pool_size(options.send).or(context.options.shared_send);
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
        pattern: options.pattern,
        listener: handshake.map_or(0, name_listener),
        max_message: theirs.map_or(buffer_size, |theirs| theirs.max_message),
        window: options.effective_window(),
        buffer_size,
        member: theirs.and_then(|theirs| theirs.member).map(|member| seen_from_here(member, &link.remote)),
    })
}

/// Every caller learns a listener's random name, so only the holder of the listener's certificate may go by it.
fn name_listener(handshake: &Handshake) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let claimed = handshake.greeting_of(Side::Acceptor).join_target().listener;
    HASHER.hash_one((claimed, handshake.peer_certificate.as_deref().map(Holder::of)))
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
