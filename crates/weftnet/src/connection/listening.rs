//! Listeners: their sockets, their callers, and the connections that they hand out.

use std::collections::{HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::channel::Channel;
use super::{ConnectionOptions, Engine, Notice, Protocol, closed};
use crate::protocol::{Frame, Greeting, Member, MemberId, Roster, Verdict};
use crate::table::Id;
use crate::transport::ListenPlan;
use crate::{Address, Error, ErrorKind, Result};

/// Past this many connections that nobody has taken, callers are refused.
const BACKLOG: usize = 4096;
/// Past this many items of news, failed handshakes are only logged.
const REPORTED_REJECTIONS: usize = 1024;

const DUPLICATE_TIME: Duration = Duration::from_millis(100);

/// Which callers a listener lets in.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub max_connections: usize,
    /// Each caller waits for [`Engine::decide`].
    pub is_asked: bool,
}

#[derive(Debug)]
pub enum ListenerNews {
    Caller {
        ticket: Id,
        remote: Address,
        metadata: Vec<u8>,
    },
    /// Whoever takes this must release the connection. A mesh reports those that it dialled, too.
    Connection(Id),
    Rejected(Error),
    /// Every port is free again.
    Closed,
}

pub struct Listening {
    pub options: Arc<ConnectionOptions>,
    pub admission: Admission,
    sockets: Vec<Id>,
    pub is_stopped: bool,
    /// Unfinished handshakes by link, oldest first.
    pub handshakes: VecDeque<Id>,
    connections: HashSet<Id>,
    news: VecDeque<ListenerNews>,
    /// Connections that have been taken from `news`, and wait in a queue further up.
    waiting_above: usize,
    pub roster: Option<Roster<Id>>,
    /// Told when the roster changes, or a connection that might have joined it closes.
    roster_changed: Arc<Notify>,
}

impl Listening {
    pub fn is_full(&self) -> bool {
        self.connections.len() >= self.admission.max_connections || self.news.len() + self.waiting_above >= BACKLOG
    }
}

impl Engine {
    /// A listener with no sockets yet.
    pub fn add_listener(&mut self, options: Arc<ConnectionOptions>, admission: Admission) -> Result<Id> {
        let listening = Listening {
            options,
            admission,
            sockets: Vec::new(),
            is_stopped: false,
            handshakes: VecDeque::new(),
            connections: HashSet::new(),
            news: VecDeque::new(),
            waiting_above: 0,
            roster: None,
            roster_changed: Arc::default(),
        };
        self.listeners.insert_with(|_| Ok(listening))
    }

    pub fn add_sockets(&mut self, listener: Id, binding: ListenPlan) -> Result<Address> {
        let listening = self.listeners.get_mut(listener).ok_or_else(|| closed("the listener is closed"))?;
        let expected_data = if listening.options.protocol == Protocol::Raw { 0 } else { Greeting::SIZE };
        let (sockets, address) = self.io.transport.listen(binding, expected_data)?;
        listening.sockets.extend(sockets);
        Ok(address)
    }

    /// Makes it a mesh member. Call this before the engine is next polled.
    pub fn join_mesh(&mut self, listener: Id, me: Member) {
        if let Some(listening) = self.listeners.get_mut(listener) {
            listening.roster = Some(Roster::new(me));
        }
    }

    pub fn mesh_member(&self, listener: Id) -> Result<MemberId> {
        let roster = self
            .listeners
            .get(listener)
            .filter(|listening| !listening.is_stopped)
            .and_then(|listening| listening.roster.as_ref());
        roster.map(|roster| roster.me.id).ok_or_else(|| closed("the mesh is closed"))
    }

    /// The kept connection to a member, and what tells of changes. An error once the mesh is closed.
    pub fn mesh_peer(&self, listener: Id, peer: &MemberId) -> Result<(Option<Id>, Arc<Notify>)> {
        let listening = self.listeners.get(listener).filter(|listening| !listening.is_stopped);
        let listening = listening.ok_or_else(|| closed("the mesh is closed"))?;
        Ok((listening.roster.as_ref().and_then(|roster| roster.get(peer)), listening.roster_changed.clone()))
    }

    pub fn next_news(&mut self, listener: Id) -> Option<ListenerNews> {
        self.listeners.get_mut(listener)?.news.pop_front()
    }

    pub fn set_waiting_above(&mut self, listener: Id, connections: usize) {
        if let Some(listening) = self.listeners.get_mut(listener) {
            listening.waiting_above = connections;
        }
    }

    /// Ends its handshakes too. [`ListenerNews::Closed`] follows.
    pub fn stop_listening(&mut self, listener: Id) {
        let Some(listening) = self.listeners.get_mut(listener).filter(|listening| !listening.is_stopped) else {
            return;
        };
        listening.is_stopped = true;
        listening.roster_changed.notify_waiters();
        listening.sockets.iter().for_each(|socket| self.io.transport.stop_listening(*socket));
        let (handshakes, connections) = (listening.handshakes.clone(), listening.connections.clone());
        if listening.sockets.is_empty() {
            self.report(listener, ListenerNews::Closed);
        }
        handshakes.into_iter().for_each(|link| self.abandon(link));
        for id in connections {
            if self.channels.get(id).is_some_and(|channel| channel.forming.is_some()) {
                self.update(id, |channel| channel.fail(closed("the listener is closed")));
            }
        }
    }

    /// Forgets a listener, with the connections that nobody has taken from it.
    pub fn release_listener(&mut self, listener: Id) {
        self.stop_listening(listener);
        for news in self.listeners.remove(listener).into_iter().flat_map(|listening| listening.news) {
            if let ListenerNews::Connection(id) = news {
                self.release(id);
            }
        }
    }

    /// Whether it can take this caller. A mesh member that is here already takes no second place.
    pub(super) fn has_place_for(&self, listener: Option<Id>, caller: Option<Member>) -> bool {
        let member_of = |id: &Id| self.channels.get(*id)?.description.member.map(|member| member.id);
        listener.and_then(|listener| self.listeners.get(listener)).is_some_and(|listening| {
            !listening.is_full()
                || caller.is_some_and(|caller| listening.connections.iter().any(|id| member_of(id) == Some(caller.id)))
        })
    }

    pub(super) fn listener_of(&self, socket: Id) -> Option<Id> {
        self.listeners.iter().find(|(_, listening)| listening.sockets.contains(&socket)).map(|(id, _)| id)
    }

    pub(super) fn handle_shortage(&mut self, socket: Id, error: Error) {
        tracing::warn!(%error, "callers are left waiting");
        if let Some(listener) = self.listener_of(socket) {
            self.report(listener, ListenerNews::Rejected(error));
        }
    }

    pub(super) fn handle_socket_closed(&mut self, socket: Id) {
        let Some(listener) = self.listener_of(socket) else { return };
        let Some(listening) = self.listeners.get_mut(listener) else { return };
        listening.sockets.retain(|other| *other != socket);
        if listening.sockets.is_empty() {
            self.report(listener, ListenerNews::Closed);
        }
    }

    pub(super) fn report(&mut self, listener: Id, news: ListenerNews) {
        let Some(listening) = self.listeners.get_mut(listener) else { return };
        if let ListenerNews::Rejected(error) = &news {
            tracing::info!(%error, "a caller failed its handshake");
            if listening.news.len() >= REPORTED_REJECTIONS || listening.is_stopped {
                return;
            }
        }
        listening.news.push_back(news);
        if !self.noticed_listeners.contains(&listener) {
            self.noticed_listeners.push(listener);
        }
    }

    pub(super) fn enter_listener(&mut self, listener: Id, id: Id) {
        self.listeners.get_mut(listener).map(|listening| listening.connections.insert(id));
    }

    pub(super) fn leave_listener(&mut self, id: Id) {
        let Some(channel) = self.channels.get(id) else { return };
        let Some(listening) = channel.listener.and_then(|listener| self.listeners.get_mut(listener)) else { return };
        listening.connections.remove(&id);
        if let (Some(roster), Some(member)) = (&mut listening.roster, channel.description.member) {
            roster.remove(&member.id, id);
            listening.roster_changed.notify_waiters();
        } else if let (Some(listener), true) = (channel.listener, channel.forming.is_some()) {
            self.report(listener, ListenerNews::Rejected(channel.closed_error()));
        }
    }

    /// Hands a connection out once its rails have joined and, in a mesh, it has been picked.
    pub(super) fn advance_forming(&mut self, id: Id) {
        let Some(channel) = self.channels.get_mut(id).filter(|channel| channel.ending().is_none()) else { return };
        let (is_joined, told_to_keep) =
            channel.messages().map_or((true, false), |messages| (messages.is_joined, messages.told_to_keep));
        if !is_joined || channel.forming.as_ref().is_none_or(|forming| forming.is_waiting) {
            return;
        }
        let listening = channel.listener.and_then(|listener| self.listeners.get_mut(listener));
        if channel.listener.is_some() && listening.as_ref().is_none_or(|listening| listening.is_stopped) {
            return self.release(id);
        }
        if let (Some(Listening { roster: Some(roster), roster_changed, .. }), Some(member)) =
            (listening, channel.description.member)
        {
            match roster.judge(member, id, told_to_keep) {
                Verdict::Wait => return,
                Verdict::Duplicate => {
                    // Closing now could lose our hello, and the dialler would not learn whom it has reached.
                    let deadline = Some(self.io.now + DUPLICATE_TIME);
                    channel
                        .forming
                        .iter_mut()
                        .for_each(|forming| (forming.deadline, forming.is_waiting) = (deadline, true));
                    return;
                }
                Verdict::Keep { replaces, picked } => {
                    roster_changed.notify_waiters();
                    if let Some(messages) = channel.messages().filter(|_| picked) {
                        messages.session.send_control(Frame::Keep)
                    }
                    let replaced = Error::new(ErrorKind::Reset, "connection reset: the member has connected anew");
                    replaces.into_iter().for_each(|old| _ = self.update(old, |channel| channel.fail(replaced.clone())));
                }
            }
        }
        let hand_out = |channel: &mut Channel| {
            (channel.forming, channel.is_released) = (None, false);
            channel.listener
        };
        if let Some(listener) = self.update(id, hand_out).flatten() {
            self.report(listener, ListenerNews::Connection(id));
        }
        self.notify(id, Notice::READABLE | Notice::STATUS);
    }
}

/// Where a member listens, as seen from here. A wildcard, or another host's loopback, tells only the port.
pub fn seen_from_here(member: Member, remote: &Address) -> Member {
    let (said, seen) = (member.address.ip(), remote.host().parse::<IpAddr>().ok());
    let seen = seen.filter(|seen| said.is_unspecified() || (said.is_loopback() && !seen.is_loopback()));
    Member { address: SocketAddr::new(seen.unwrap_or(said), member.address.port()), ..member }
}
