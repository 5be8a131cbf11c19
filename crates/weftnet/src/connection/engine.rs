//! The loop: takes the transport's events to their connections, and lets each do what it then can.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::alarm::Alarm;
use super::channel::{Channel, Kind};
use super::listening::Listening;
use super::opening::Opening;
use super::wakeups::{Wakeup, Wakeups};
use super::{ManagerOptions, Notice, closed};
use crate::memory::{Pool, STUCK_TIME, SpanMut, Staging};
use crate::platform::Reactor;
use crate::protocol::record::MAX_HEADER;
use crate::protocol::{Header, LARGE_MESSAGE};
use crate::table::{Id, IdMap, Table};
use crate::transport::{PollScope, Sleep, Transport, TransportEvent};
use crate::{Error, ErrorKind, Result};

/// How often a busy thread also reads connection events, and sends every half-filled page.
pub const TICK: Duration = Duration::from_millis(1);
/// A timer this late means that the process was stopped. What came meanwhile is read before any deadline is enforced.
const STALL: Duration = Duration::from_millis(50);
const POLLS_AFTER_STALL: usize = 64;
/// A page that comes alone and is no larger than this is a request or a reply, not part of a stream.
const LONE_PAGE: usize = 8 << 10;
/// How long after the last sign of a transfer more of it is expected.
const TRANSFER_LASTS: Duration = Duration::from_millis(2);

/// Who is driving the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The thread that writes the lanes, between bursts.
    Owner,
    /// The same, in mid-burst: half-filled pages go on filling.
    Sender,
    /// Any other thread. The owner may be writing a lane at this moment.
    Background,
}

/// What connections need of the engine.
pub struct Io {
    pub transport: Box<dyn Transport>,
    reactor: Arc<Reactor>,
    pub staging: Arc<Staging>,
    pub wakeups: Wakeups,
    pub now: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Connection(Id),
    Opening(Id),
}

pub struct Engine {
    pub(super) io: Io,
    pub(super) options: ManagerOptions,
    pub(super) shared_send: Option<Arc<Pool>>,
    pub(super) channels: Table<Channel>,
    pub(super) listeners: Table<Listening>,
    /// By link.
    pub(super) openings: HashMap<Id, Opening>,
    /// By link: its connection, and its token.
    pub(super) owners: IdMap<(Id, u64)>,
    /// The link that each token names.
    pub(super) tokens: HashMap<u64, Id>,
    pub(super) timers: BTreeSet<(Instant, Timer)>,
    touched: Vec<Id>,
    /// Connections with an open page.
    pub(super) lanes: Vec<Id>,
    pub(super) lanes_need_look: bool,
    /// Connections that wait for the shared send pool.
    line: VecDeque<Id>,
    noticed: Vec<Id>,
    pub(super) noticed_listeners: Vec<Id>,
    events: Vec<TransportEvent>,
    next_tick: Instant,
    alarm: Alarm,
    is_attended: bool,
    transferring_until: Instant,
}

impl Engine {
    pub fn new(options: ManagerOptions) -> Result<Self> {
        let now = Instant::now();
        let reactor = Arc::new(Reactor::new()?);
        let transport = crate::transport::open(&reactor, options.registration_cache_bytes);
        Ok(Self {
            alarm: Alarm::new(reactor.clone(), now),
            io: Io { wakeups: Wakeups::new(reactor.clone()), transport, reactor, staging: Arc::default(), now },
            shared_send: options.shared_send.map(|size| Pool::new(size.plus(MAX_HEADER))).transpose()?,
            options,
            channels: Table::default(),
            listeners: Table::default(),
            openings: HashMap::new(),
            owners: IdMap::default(),
            tokens: HashMap::new(),
            timers: BTreeSet::new(),
            touched: Vec::new(),
            lanes: Vec::new(),
            lanes_need_look: false,
            line: VecDeque::new(),
            noticed: Vec::new(),
            noticed_listeners: Vec::new(),
            events: Vec::new(),
            next_tick: now,
            is_attended: false,
            transferring_until: now,
        })
    }

    pub fn reactor(&self) -> &Arc<Reactor> {
        &self.io.reactor
    }

    /// For whoever frees, outside the engine, something that the connection may wait for.
    pub fn wakeup(&self, id: Id) -> Wakeup {
        self.io.wakeups.of(id)
    }

    /// When it last looked at the clock.
    pub fn now(&self) -> Instant {
        self.io.now
    }

    /// Whether large amounts are under way, which show nothing until they are through.
    pub fn is_transferring(&self) -> bool {
        self.io.now < self.transferring_until
    }

    /// Makes progress once, without blocking. `thorough` says that a descriptor woke the caller. Returns whether the
    /// transport had anything.
    pub fn poll(&mut self, caller: Caller, thorough: bool) -> bool {
        self.io.now = Instant::now();
        let is_tick = self.io.now >= self.next_tick;
        if is_tick {
            self.next_tick = self.io.now + TICK;
            if self.is_attended {
                self.alarm.wind(self.io.now);
            }
        }
        self.serve_touched();
        if caller != Caller::Sender || is_tick {
            self.flush_lanes(caller);
        }
        if thorough || is_tick {
            self.io.wakeups.take().into_iter().for_each(|id| self.serve(id));
        }
        let found = self.poll_transport(thorough || is_tick);
        if self.timers.first().is_some_and(|(due, _)| *due <= self.io.now) {
            self.run_timers();
        }
        self.serve_line(caller, is_tick);
        found
    }

    fn poll_transport(&mut self, thorough: bool) -> bool {
        let mut events = std::mem::take(&mut self.events);
        self.io.transport.poll(if thorough { PollScope::All } else { PollScope::Data }, &mut events);
        let found = !events.is_empty();
        let is_lone = matches!(&events[..], [TransportEvent::Received { buffer, .. }] if buffer.len() <= LONE_PAGE);
        events.drain(..).for_each(|event| self.handle(event));
        self.events = events;
        if found && !(is_lone && self.announce_lone()) && !self.announce_loans() {
            self.serve_touched();
        }
        found
    }

    /// A sender hears that its memory is back before the next transfer begins, which on tcp holds this thread until it
    /// is through. Its next offer then goes first, and is answered meanwhile.
    fn announce_loans(&mut self) -> bool {
        let (true, &[id]) = (self.is_attended, &self.touched[..]) else { return false };
        let is_news = self.channels.get_mut(id).is_some_and(Channel::settle_loans);
        if is_news {
            self.note(id);
        }
        is_news
    }

    /// A lone message's reader hears of it first. What else its page calls for waits for the reply, or the next poll.
    fn announce_lone(&mut self) -> bool {
        let (true, &[id]) = (self.is_attended, &self.touched[..]) else { return false };
        let is_news = self.channels.get_mut(id).is_some_and(|channel| {
            channel.inbox().peek().is_some() && !std::mem::replace(&mut channel.books.seen_readable, true)
        });
        if is_news {
            self.notify(id, Notice::READABLE);
        }
        is_news
    }

    fn serve_touched(&mut self) {
        self.io.transport.post_shared_receives();
        while let Some(id) = self.touched.pop() {
            if self.channels.get(id).is_some_and(|channel| channel.books.is_touched) {
                self.serve(id);
            }
        }
    }

    fn handle(&mut self, event: TransportEvent) {
        match event {
            TransportEvent::Request { socket, origin, data } => self.handle_request(socket, *origin, &data),
            TransportEvent::CannotAccept { socket, error } => self.handle_shortage(socket, error),
            TransportEvent::SocketClosed(socket) => self.handle_socket_closed(socket),
            TransportEvent::Connected { link, local, data } => self.handle_connected(link, local, &data),
            TransportEvent::Received { link, buffer, .. } => self.handle_received(link, buffer),
            // Its connection misses a page, or loses its link.
            TransportEvent::SharedOverflow { .. } => {}
            TransportEvent::Completed { link, context: token } => {
                let now = self.io.now;
                match self.touch(link).map(|channel| &mut channel.kind) {
                    Some(Kind::Raw(raw)) => raw.handle_finished(token),
                    Some(Kind::Messages(messages)) if token != 0 => {
                        messages.transfers.handle_finished(&mut messages.session, token, now)
                    }
                    _ => {}
                }
            }
            TransportEvent::Closed { link, cause } => {
                match self.touch(link).map(|channel| &mut channel.kind) {
                    Some(Kind::Raw(raw)) => raw.handle_link_closed(cause),
                    Some(Kind::Messages(messages)) => messages.handle_link_closed(link, cause),
                    None => self.handle_opening_closed(link, &cause),
                }
                self.owners.remove(&link).map(|(_, token)| self.tokens.remove(&token));
            }
        }
    }

    /// The link's connection, which will be served after this batch of events.
    fn touch(&mut self, link: Id) -> Option<&mut Channel> {
        let (id, _) = *self.owners.get(&link)?;
        let channel = self.channels.get_mut(id)?;
        if !std::mem::replace(&mut channel.books.is_touched, true) {
            self.touched.push(id);
        }
        Some(channel)
    }

    fn handle_received(&mut self, link: Option<Id>, buffer: SpanMut) {
        let page = &buffer[..];
        let decoded = Header::decode(page);
        // On a shared context, a page whose token names nobody cannot even be blamed on anyone.
        let Some(link) = link.or_else(|| self.tokens.get(&decoded.as_ref().ok()?.0.token).copied()) else { return };
        let Some(&(_, token)) = self.owners.get(&link) else { return self.handle_opening_page(link, page) };
        let now = self.io.now;
        if page.len() > LONE_PAGE {
            self.alarm.press(self.is_attended, now);
        }
        if page.len() >= LARGE_MESSAGE {
            self.transferring_until = now + TRANSFER_LASTS;
        }
        match (self.touch(link).map(|channel| &mut channel.kind), decoded) {
            (Some(Kind::Raw(raw)), _) => raw.handle_message(page),
            (Some(Kind::Messages(messages)), Ok((header, body))) if header.token == token => {
                messages.handle_page(link, &header, body, now)
            }
            (Some(Kind::Messages(messages)), _) => messages
                .session
                .fail(Error::new(ErrorKind::Protocol, "the peer broke the protocol: a page has no valid header")),
            (None, _) => {}
        }
    }

    /// Lets a connection do what it can, and notes what has changed.
    pub(super) fn serve(&mut self, id: Id) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        channel.books.is_touched = false;
        if !channel.is_closed {
            let is_pressing = match &mut channel.kind {
                Kind::Messages(messages) => {
                    messages.advance(&mut self.io, id, channel.forming.is_none());
                    let awaits_peer = channel.loans.is_open() || channel.need.is_some();
                    let is_transferring = awaits_peer || messages.landing.is_landing() || !messages.transfers.is_idle();
                    if is_transferring {
                        self.transferring_until = self.io.now + TRANSFER_LASTS;
                    }
                    // The provider may not have taken all of a large page.
                    let sent = messages.session.outbound.bytes;
                    let has_sent_much = sent - std::mem::replace(&mut channel.books.seen_sent, sent) > LONE_PAGE as u64;
                    is_transferring || has_sent_much || messages.needs_polling()
                }
                Kind::Raw(raw) => {
                    raw.advance(&mut *self.io.transport);
                    true
                }
            };
            if is_pressing {
                self.alarm.press(self.is_attended, self.io.now);
            }
            channel.settle_loans();
            if !channel.has_links() {
                self.finish(id);
            } else if channel.forming.is_some() {
                self.advance_forming(id);
            }
        }
        self.note(id);
    }

    pub(super) fn note(&mut self, id: Id) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        let timeout = channel.messages().and_then(|messages| messages.next_timeout());
        let timeout = timeout.into_iter().chain(channel.forming.as_ref().and_then(|forming| forming.deadline)).min();
        // A timer that would now be later may stay and find nothing to do, unless that would wake a sleeping thread.
        let moves = |due, set| due < set || (due > set && !self.is_attended);
        if let Some(due) = timeout.filter(|due| channel.books.timer.is_none_or(|set| moves(*due, set))) {
            channel.books.timer.replace(due).map(|set| self.timers.remove(&(set, Timer::Connection(id))));
            self.timers.insert((due, Timer::Connection(id)));
        }
        let changes = channel.changes();
        if channel.waits_for_shared_pool() && !std::mem::replace(&mut channel.books.is_in_line, true) {
            self.line.push_back(id);
        }
        self.notify(id, changes);
    }

    pub(super) fn notify(&mut self, id: Id, changes: u8) {
        if let Some(channel) = self.channels.get_mut(id).filter(|channel| changes != 0 && channel.forming.is_none()) {
            if channel.books.notices == 0 {
                self.noticed.push(id);
            }
            channel.books.notices |= changes;
        }
    }

    fn finish(&mut self, id: Id) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        let error = channel.closed_error();
        tracing::debug!(%error, "a connection closed");
        channel.is_closed = true;
        if let Some(messages) = channel.messages() {
            if messages.landing.keeps_regions_open {
                self.io.transport.registration_cache().close_regions_open_to(id);
            }
            messages.tear_down(&error)
        }
        channel.settle_loans();
        // JavaScript may keep the pool mapped until its next garbage collection, but need not keep it locked.
        if let Some(buffers) = channel.buffers.as_ref().filter(|buffers| !buffers.is_shared) {
            buffers.pool.unregister()
        }
        channel.books.timer.take().map(|set| self.timers.remove(&(set, Timer::Connection(id))));
        if let Some(forming) = channel.forming.as_mut() {
            forming.deadline = None;
        }
        self.leave_listener(id);
        if self.channels.get(id).is_some_and(|channel| channel.is_released) {
            self.channels.remove(id);
        }
    }

    fn run_timers(&mut self) {
        if self.timers.first().is_some_and(|(due, _)| *due + STALL <= self.io.now) {
            (0..POLLS_AFTER_STALL).all(|_| {
                // This posts again the buffers that the last poll emptied.
                self.serve_touched();
                self.poll_transport(true)
            });
        }
        let now = self.io.now;
        while let Some(&(_, timer)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            match timer {
                Timer::Opening(link) => self.handle_opening_timeout(link),
                Timer::Connection(id) => {
                    let Some(channel) = self.channels.get_mut(id) else { continue };
                    channel.books.timer = None;
                    if channel
                        .forming
                        .as_mut()
                        .is_some_and(|forming| forming.deadline.take_if(|due| *due <= now).is_some())
                    {
                        channel.fail(Error::new(ErrorKind::TimedOut, "the peer did not finish its handshake in time"));
                    }
                    if let Some(messages) = channel.messages() {
                        messages.handle_timeout(&self.io)
                    }
                    self.serve(id);
                }
            }
        }
    }

    fn serve_line(&mut self, caller: Caller, is_tick: bool) {
        let Some(pool) = self.shared_send.as_ref().filter(|_| !self.line.is_empty()) else { return };
        // Only the owner can take back an open page, so the background thread has it try.
        let chances = pool.available().max(usize::from(caller == Caller::Background && !self.lanes.is_empty()));
        if is_tick && pool.is_stuck() {
            // Each that is shut out now has its reserve. The rest wait for their own buffers, and stay in line.
            self.line.clone().into_iter().for_each(|id| self.note(id));
            self.line.retain(|id| {
                let Some(channel) = self.channels.get_mut(*id) else { return false };
                channel.books.is_in_line = channel.waits_for_shared_pool();
                channel.books.is_in_line
            });
        }
        for _ in 0..chances {
            let Some(id) = self.line.pop_front() else { break };
            if let Some(channel) = self.channels.get_mut(id) {
                (channel.books.is_in_line, channel.need, channel.wants_buffer) = (false, None, false);
                self.notify(id, Notice::WRITABLE);
            }
        }
    }

    /// Starts watching the queues and sets the timer, if there is nothing to do until then.
    pub fn prepare_to_sleep(&mut self) -> bool {
        if !self.touched.is_empty() || !self.io.wakeups.is_empty() {
            return false;
        }
        let nap = match self.io.transport.prepare_to_sleep() {
            Sleep::NotYet => return false,
            Sleep::AtMost(nap) => Some(nap),
            Sleep::UntilWoken => None,
        };
        let has_buffers_for_line =
            !self.line.is_empty() && self.shared_send.as_ref().is_some_and(|pool| pool.available() > 0);
        let look = (self.lanes_need_look || has_buffers_for_line).then_some(TICK);
        let now = Instant::now();
        let stuck = (!self.line.is_empty()).then_some(STUCK_TIME);
        let waits = [nap, look, stuck].into_iter().flatten().map(|wait| now + wait);
        self.alarm.set(waits.chain(self.timers.first().map(|(due, _)| *due)).min(), now);
        true
    }

    /// Whether a thread has said that it will go on polling.
    pub fn is_attended(&self) -> bool {
        self.is_attended
    }

    /// Stops watching the queues. The descriptor now wakes its sleeper only if the polling stops.
    #[inline]
    pub fn attend(&mut self) {
        if !std::mem::replace(&mut self.is_attended, true) {
            self.io.transport.stop_watching();
            self.alarm.wind(Instant::now());
        }
    }

    /// [`Self::prepare_to_sleep`] must follow.
    pub fn leave(&mut self) {
        self.is_attended = false;
    }

    pub fn has_notices(&self) -> bool {
        !self.noticed.is_empty() || !self.noticed_listeners.is_empty()
    }

    /// Passes on up to `most` connections that have changed, each with its [`Notice`] bits, oldest first.
    pub fn take_notices(&mut self, most: usize, mut take: impl FnMut(Id, u8)) {
        for id in self.noticed.drain(..most.min(self.noticed.len())) {
            if let Some(channel) = self.channels.get_mut(id) {
                take(id, std::mem::take(&mut channel.books.notices))
            }
        }
    }

    /// The listeners that have news.
    pub fn take_noticed_listeners(&mut self) -> Vec<Id> {
        std::mem::take(&mut self.noticed_listeners)
    }

    pub fn has_noticed_listeners(&self) -> bool {
        !self.noticed_listeners.is_empty()
    }

    /// Changes a connection, and lets it act on that.
    pub(super) fn update<T>(&mut self, id: Id, change: impl FnOnce(&mut Channel) -> T) -> Option<T> {
        let result = change(self.channels.get_mut(id)?);
        self.io.now = Instant::now();
        self.serve(id);
        Some(result)
    }

    pub(super) fn channel(&mut self, id: Id) -> Result<&mut Channel> {
        self.channels.get_mut(id).ok_or_else(|| closed("the connection is closed"))
    }
}
