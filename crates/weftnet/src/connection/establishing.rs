//! What this end offers on a link, and making the link a connection, or a further rail of one, once both agree.

use std::sync::Arc;
use std::time::Instant;

use super::channel::{Channel, Description, Kind};
use super::listening::seen_from_here;
use super::messages::Messages;
use super::opening::{HANDSHAKE_TIME, Stage};
use super::outbox::SendBuffers;
use super::raw::Raw;
use super::{ConnectionOptions, Engine, Protocol, closed};
use crate::memory::{Buffers, PoolSize};
use crate::protocol::record::MAX_HEADER;
use crate::protocol::{CONTROL_PAGE, Frame, Hello, PAGE_OVERHEAD, RailId, Refusal, Secret, Session};
use crate::table::Id;
use crate::transport::{Capabilities, Link, choose_send_pool};
use crate::{Address, Result};

const MOST_CREDITS: usize = 128;
/// Receive buffers beyond the credits, for pages that need none.
const SPARE_BUFFERS: usize = 2;
/// On tcp the other pages wait in the socket. Fewer buffers touch less memory, and stay in the processor's cache.
const POSTED_ON_TCP: usize = 2;
const CREDITS_WITHOUT_A_POOL: usize = 8;

/// What a connection keeps until it is handed out.
pub struct Forming {
    pub deadline: Option<Instant>,
    /// For its dialler to call [`Engine::seal`], or, as a mesh's duplicate, for its deadline.
    pub is_waiting: bool,
    /// What further rails must prove and match, and the token by which they name it.
    rails: Option<(Secret, Terms, u64)>,
}

/// This end's side of a link.
#[derive(Clone)]
pub struct Terms {
    pub options: Arc<ConnectionOptions>,
    pub hello: Hello,
    /// Its own receive pool, if it has one.
    pub receives: Option<PoolSize>,
}

impl Engine {
    pub(super) fn terms(
        &self,
        options: &Arc<ConnectionOptions>,
        capabilities: &Capabilities,
        rails: usize,
        listener: Option<Id>,
    ) -> Terms {
        let own = capabilities.own_pool_size(options.receive);
        let shared = self.options.shared_receive.filter(|_| options.receive == Buffers::Shared);
        let page = own
            .or(shared)
            .map_or(0, |size| size.size.next_multiple_of(8) + MAX_HEADER + PAGE_OVERHEAD)
            .max(CONTROL_PAGE);
        let credits = own.map_or(CREDITS_WITHOUT_A_POOL, |size| size.count.min(MOST_CREDITS));
        let roster = listener.and_then(|listener| self.listeners.get(listener)?.roster.as_ref());
        let hello = Hello {
            sends: options.send != Buffers::None,
            receives: options.receive != Buffers::None,
            rails: rails as u8,
            credits: credits as u16,
            page,
            window: options.window as u64,
            max_message: options.max_message,
            timeout: options.patience(),
            member: roster.map(|roster| roster.me),
            metadata: options.metadata.clone(),
        };
        let receives = match options.protocol {
            Protocol::Raw => own.map(|size| PoolSize { count: credits, ..size }),
            Protocol::Messages => {
                let count = if capabilities.buffers_messages { POSTED_ON_TCP } else { credits + SPARE_BUFFERS };
                shared.is_none().then_some(PoolSize { count, size: page })
            }
        };
        Terms { options: options.clone(), hello, receives }
    }

    pub(super) fn forming_rails(&self, id: Id) -> Option<&(Secret, Terms, u64)> {
        self.channels.get(id).filter(|channel| channel.ending().is_none())?.forming.as_ref()?.rails.as_ref()
    }

    fn send_buffers(&mut self, link: &Link, options: &ConnectionOptions) -> Result<Option<SendBuffers>> {
        let resize = |size: PoolSize| PoolSize { size: size.size.next_multiple_of(8), ..size }.plus(MAX_HEADER);
        let pool = choose_send_pool(&mut *self.io.transport, link, options.send, self.shared_send.as_ref(), resize)?;
        Ok(pool.map(|pool| SendBuffers::new(pool, options.send == Buffers::Shared)))
    }

    /// Makes the link a connection, or a rail of one. An acceptor sends its hello last, when nothing more can fail.
    pub(super) fn establish(&mut self, link: Id, theirs: Option<Hello>) -> Result<()> {
        let Some(opening) = self.openings.get(&link) else { return Ok(()) };
        let (terms, joins, listener, is_dialler) =
            (opening.terms.clone(), opening.joins, opening.listener, opening.reply.is_some());
        let rail = RailId::from(opening.greeting.rail);
        let route = opening.route.clone();
        let ours = &terms.hello;
        let (sends, receives) = theirs
            .as_ref()
            .map_or((ours.sends, ours.receives), |theirs| (ours.can_send_to(theirs), theirs.can_send_to(ours)));
        let mut buffers = None;
        if let Some(id) = joins {
            let is_free = self.forming_rails(id).is_some()
                && self.channel(id)?.messages().is_some_and(|messages| messages.session.rails.stats(rail).is_none());
            let pool = self.channel(id)?.buffers.as_ref().map(|buffers| buffers.pool.clone());
            pool.map_or(Ok(()), |pool| self.io.transport.register_pool(link, &pool))?;
            is_free.then_some(()).ok_or_else(|| closed("the rail came too late for its connection"))?;
        } else if sends {
            buffers = self.send_buffers(&route, &terms.options)?;
        }
        if !is_dialler {
            self.greet_if_proved(link)?;
        }

        let Some(mut opening) = self.take_opening(link) else { return Ok(()) };
        let buffer_size = route
            .capabilities
            .own_pool_size(terms.options.send)
            .or(self.options.shared_send)
            .map_or(0, |size| size.size);
        let description = Description {
            local: route.local.clone(),
            remote: route.remote.clone(),
            peer_metadata: theirs.as_ref().map(|theirs| theirs.metadata.clone()).unwrap_or_default(),
            sends,
            receives,
            is_raw: theirs.is_none(),
            sends_from_shared_pool: terms.options.send == Buffers::Shared,
            max_message: theirs.as_ref().map_or(buffer_size, |theirs| theirs.max_message),
            window: terms.options.window,
            buffer_size,
            member: theirs
                .as_ref()
                .and_then(|theirs| theirs.member)
                .map(|member| seen_from_here(member, &route.remote)),
        };
        let mut forming = Forming { deadline: Some(self.io.now + HANDSHAKE_TIME), is_waiting: is_dialler, rails: None };
        let (kind, joining) = match (std::mem::replace(&mut opening.stage, Stage::Over), theirs) {
            (Stage::Handshaking(handshake) | Stage::Admitting(handshake, _), Some(theirs)) => {
                let has_rails = ours.rails.max(theirs.rails) > 1;
                let joined_terms = Terms { hello: Hello { metadata: Vec::new(), ..ours.clone() }, ..terms.clone() };
                forming.rails = handshake
                    .rail_secret()
                    .filter(|_| has_rails)
                    .map(|secret| (secret, joined_terms, handshake.theirs.token));
                let session = Session::new(ours, &theirs, route.capabilities.max_operation);
                let mut messages = Messages::new(session, !has_rails);
                messages.landing.keeps_regions_open = terms.options.keeps_regions_open;
                (Kind::Messages(messages.into()), Some((handshake.theirs.token, theirs.credits)))
            }
            (Stage::Raw(open), _) => {
                let max_message = receives.then(|| open.own_receive_size().unwrap_or(0).min(terms.options.max_message));
                (Kind::Raw(Raw::new(*open, terms.options.window, max_message).into()), None)
            }
            _ => return Err(Refusal::Malformed.error()),
        };
        let new =
            || Channel { is_released: !is_dialler, ..Channel::new(kind, description, buffers, listener, forming) };
        let id = joins.map_or_else(|| self.channels.insert_with(|_| Ok(new())), Ok)?;
        self.owners.insert(link, (id, opening.greeting.token));
        if let Some(listener) = listener.filter(|_| joins.is_none()) {
            self.enter_listener(listener, id)
        }

        let now = self.io.now;
        let channel = self.channel(id)?;
        channel.rails.push((rail, route.remote));
        if let (Some(messages), Some((token, credits)), Some(port)) = (channel.messages(), joining, opening.port.take())
        {
            messages.session.rails.add(rail, token, credits, ours.credits, now);
            messages.session.outbound.limit_gather(port.route.capabilities.max_gather);
            messages.ports.push(port);
        }
        if opening.reply.is_some_and(|reply| reply.send(Ok(id)).is_err()) && joins.is_none() {
            self.release(id);
        }
        self.serve(id);
        Ok(())
    }

    /// The dialler has opened all the rails that it will; `missing` are those that failed. A mesh connection belongs
    /// to its listener from here on.
    pub fn seal(&mut self, id: Id, missing: Vec<(RailId, Address)>) {
        self.update(id, |channel| {
            channel.rails.extend(missing);
            channel.is_released = channel.listener.is_some();
            if let Some(forming) = channel.forming.as_mut() {
                forming.is_waiting = false;
            }
            if let Some(messages) = channel.messages().filter(|messages| !messages.is_joined) {
                messages.is_joined = true;
                messages.session.send_control(Frame::Joined);
            }
            // One that has closed already still has messages and an ending for its dialler.
            channel.forming.take_if(|_| channel.listener.is_none());
        });
        if self.channels.get(id).is_some_and(|channel| channel.is_released && channel.is_closed) {
            self.release(id);
        }
    }
}
