//! The loop: takes the transport's events to their connections, and runs the timers.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::Engine;
use super::link_move::LinkMove;
use super::timers::Timer;
use crate::connection::{ConnectionId, Notices, PagePolicy, SMALL_PAGE, Urgency};
use crate::memory::SpanMut;
use crate::protocol::{Header, LARGE_MESSAGE};
use crate::transport::{LinkId, PollScope, TransportEvent};
use crate::{Error, ErrorKind};

/// How often a thread that keeps polling also looks for links that have come or gone, and sends every half-filled page.
pub const TICK: Duration = Duration::from_millis(1);
/// How long after the last sign of a transfer more of it is expected.
pub const TRANSFER_LASTS: Duration = Duration::from_millis(2);
/// A timer this late means that the process was stopped. What came meanwhile is read before any deadline is enforced.
const STOPPED: Duration = Duration::from_millis(50);
const POLLS_AFTER_STOP: usize = 64;

impl Engine {
    /// Makes progress once, without blocking. Returns whether the transport had anything.
    pub fn poll(&mut self, page_policy: PagePolicy, scope: PollScope) -> bool {
        self.io.read_clock();
        let is_tick = self.io.now >= self.next_tick;
        if is_tick {
            self.next_tick = self.io.now + TICK;
            self.watchdog.reset(self.io.now);
        }
        let scope = if is_tick { PollScope::All } else { scope };

        self.advance_dirty();
        if page_policy != PagePolicy::KeepFilling || is_tick {
            self.flush_pages(page_policy);
        }
        if scope == PollScope::All {
            for id in self.io.wakeups.take() {
                self.advance(id);
            }
        }
        let has_found = self.poll_transport(scope);
        self.run_timers();
        self.share_out_buffers(page_policy, is_tick);
        has_found
    }

    /// For a host that traffic has woken. It does only what the message waits for, so a full poll must follow.
    pub fn poll_when_woken(&mut self) {
        self.io.read_clock();
        let has_found = self.poll_transport(PollScope::Data);
        if !has_found {
            self.was_woken_for_nothing = true;
            self.poll_transport(PollScope::All);
        }
    }

    fn poll_transport(&mut self, scope: PollScope) -> bool {
        let mut events = std::mem::take(&mut self.events);
        self.io.transport.poll(scope, &mut events);
        let has_found = !events.is_empty();
        let is_one_event = events.len() == 1;
        let mut bytes_received = 0;
        for event in events.drain(..) {
            bytes_received += self.handle_event(event);
        }
        let is_one_small_page = is_one_event && (1..=SMALL_PAGE).contains(&bytes_received);
        self.events = events;
        if has_found {
            let has_notified = self.notify_before_advancing(is_one_small_page);
            if !has_notified {
                self.advance_dirty();
            }
        }
        has_found
    }

    /// When the host has the lease and there are events for just one connection, two things reach its user before the
    /// connection is advanced:
    ///
    /// - A request or a reply. Posting its buffer again can wait for the answer.
    /// - The end of a zero-copy send. On tcp the next transfer blocks this thread until it is through, and this way the
    ///   user's next offer goes first and is answered meanwhile.
    ///
    /// Returns whether it gave such a notice. The next poll then advances the connection.
    fn notify_before_advancing(&mut self, is_one_small_page: bool) -> bool {
        let Some(id) = self.connections.dirty.only().filter(|_| self.watchdog.is_leased()) else { return false };
        let Some(entry) = self.connections.get_mut(id) else { return false };
        if is_one_small_page {
            let is_readable = entry.connection.take_readable_notice();
            if is_readable {
                self.connections.notify(id, Notices { readable: true, ..Notices::default() });
                return true;
            }
        }
        let has_completions = entry.connection.count_zero_copy_completions();
        if has_completions {
            self.sync_timer_and_notices(id);
        }
        has_completions
    }

    pub(super) fn advance_dirty(&mut self) {
        self.io.transport.post_shared_receives();
        // The newest is still in the processor's cache, and none is left over.
        while let Some(id) = self.connections.dirty.pop_newest() {
            self.advance(id);
        }
    }

    /// Returns how many bytes it has brought a connection.
    fn handle_event(&mut self, event: TransportEvent) -> usize {
        match event {
            TransportEvent::Received { link, buffer, .. } => return self.handle_received(link, buffer),
            TransportEvent::Readable(link) => return self.handle_readable(link),
            TransportEvent::Writable(link) => _ = self.connections.mark_dirty(link),
            TransportEvent::Request { socket, request, data } => self.handle_request(socket, *request, &data),
            TransportEvent::CannotAccept { socket, error } => self.listeners.handle_cannot_accept(socket, error),
            TransportEvent::SocketClosed(socket) => self.listeners.handle_socket_closed(socket),
            TransportEvent::Connected { link, local, data } => self.handle_connected(link, local, &data),
            TransportEvent::Transferring => self.apply_urgency(Urgency::Transferring),
            TransportEvent::EndpointOpened(opened) => self.handle_endpoint_opened(*opened),
            // Its connection misses a page, or loses its link.
            TransportEvent::SharedOverflow { .. } => {}
            TransportEvent::Completed { link, context } => {
                let connection = self.connections.mark_dirty(link);
                if let Some(connection) = connection {
                    connection.handle_completion(link, context, self.io.now);
                }
            }
            TransportEvent::Closed { link, cause } => {
                let connection = self.connections.mark_dirty(link);
                match connection {
                    Some(connection) => connection.handle_link_closed(link, &cause, self.io.now),
                    None => self.handle_handshake_closed(link, &cause),
                }
                self.connections.remove_link(link);
                self.handshakes.forget_link(link);
            }
        }
        0
    }

    fn handle_received(&mut self, link: Option<LinkId>, page: SpanMut) -> usize {
        // On shared receives, a page whose cookie names no link cannot even be blamed on anyone.
        let by_cookie = || self.handshakes.link_with_cookie(Header::decode(&page).ok()?.0.cookie);
        let Some(link) = link.or_else(by_cookie) else { return 0 };
        let connection = self.connections.mark_dirty(link);
        let Some(connection) = connection else {
            self.handle_handshake_page(link, &page);
            return 0;
        };
        let len = page.len();
        connection.handle_message(&self.io, link, page);
        self.is_peer_local = false;
        self.expect_more_after(len);
        len
    }

    fn handle_readable(&mut self, link: LinkId) -> usize {
        let connection = self.connections.mark_dirty(link);
        let Some(connection) = connection else {
            self.receive_handshake_page(link);
            return 0;
        };
        let (now, mut len) = (self.io.now, 0);
        self.io.transport.receive_in_place(link, &mut |page, payload| {
            len += page.len() + payload.len();
            connection.handle_page_in_place(link, page, payload, now);
            ControlFlow::Continue(())
        });
        self.is_peer_local = true;
        self.expect_more_after(len);
        len
    }

    /// One at a time, as the next may be for the connection that this one makes.
    fn receive_handshake_page(&mut self, link: LinkId) {
        let mut copy = None;
        self.io.transport.receive_in_place(link, &mut |page, _| {
            copy = Some(page.to_vec());
            ControlFlow::Break(())
        });
        if let Some(page) = copy {
            self.handle_handshake_page(link, &page);
        }
    }

    /// So many bytes at once are part of a stream.
    fn expect_more_after(&mut self, len: usize) {
        if len >= LARGE_MESSAGE {
            self.apply_urgency(Urgency::Transferring);
        } else if len > SMALL_PAGE {
            self.apply_urgency(Urgency::AwaitsPoll);
        }
    }

    fn run_timers(&mut self) {
        let Some(first) = self.timers.next().filter(|due| *due <= self.io.now) else { return };
        if first + STOPPED <= self.io.now {
            self.catch_up();
        }
        let now = self.io.now;
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Handshake(link) => self.handle_handshake_timeout(link),
                Timer::Probe(link) => self.step_move(link, LinkMove::handle_probe_timeout),
                Timer::Connection(id) => self.handle_connection_timeout(id, now),
            }
        }
    }

    /// Takes what has reached this host, and then says whether a connection can still carry a message. A process that was
    /// frozen has not heard yet that its peer gave up on it.
    pub fn is_live_after_polling(&mut self, id: ConnectionId) -> bool {
        self.io.read_clock();
        self.catch_up();
        self.connection(id).is_ok_and(|connection| connection.is_live())
    }

    fn catch_up(&mut self) {
        for _ in 0..POLLS_AFTER_STOP {
            // This also posts again the buffers that the last poll filled.
            self.advance_dirty();
            let has_found = self.poll_transport(PollScope::All);
            if !has_found {
                break;
            }
        }
    }

    fn handle_connection_timeout(&mut self, id: ConnectionId, now: Instant) {
        let Some(entry) = self.connections.get_mut(id) else { return };
        if let Some(setup) = entry.setup.as_mut().filter(|setup| setup.deadline.is_some_and(|due| due <= now)) {
            setup.deadline = None;
            entry.connection.fail(Error::new(ErrorKind::TimedOut, "the peer did not finish its handshake in time"));
        }
        entry.connection.handle_timeout(&self.io);
        self.advance(id);
    }

    /// When it last read the clock.
    pub fn now(&self) -> Instant {
        self.io.now
    }

    /// Whether large amounts are in flight, which show nothing until they are through.
    pub fn is_transferring(&self) -> bool {
        self.io.now < self.transferring_until
    }

    /// Whether the peer that was heard last shares memory, and so processors, with this end.
    pub fn is_peer_local(&self) -> bool {
        self.is_peer_local
    }
}
