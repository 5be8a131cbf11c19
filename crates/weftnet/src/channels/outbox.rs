//! Hands frames to a connection, and keeps account of the frames that wait there.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Body, BodyRef, Head};
use crate::protocol::{LARGE_MESSAGE, Ticket};
use crate::{Error, ErrorKind, Result};

const MOST_QUEUED_FRAMES: usize = 1 << 21;
/// What a frame counts for at least, so that a bound on bytes is one on frames too.
const LEAST_BYTES: usize = 64;

/// All that the rules of calls and topics know of a connection. No call on it waits or calls back.
pub trait Link: Send + Sync {
    /// Copies a small frame into the open page, if that has room. The frame overtakes any frame that waits.
    fn try_pack(&self, head: Head, body: &[u8]) -> bool;
    /// Returns whether the frame has left. Otherwise its ticket comes to [`Outbox::handle_sent`], unless the link closes first.
    fn send(&self, head: Head, ticket: Ticket, body: BodyRef<'_>) -> bool;
    /// The frames of a channel from this ticket on have not wholly left.
    fn first_unsent(&self, channel: u32) -> Option<Ticket>;
    /// Withdraws the frames that have not wholly left on a channel. Returns what `first_unsent` would have.
    fn withdraw(&self, channel: u32) -> Option<Ticket>;
    /// Takes what has reached this host, so that a link that has ended refuses the next frame.
    fn check_ended(&self);
    /// Whether it has no rail, and waits to be resumed.
    fn is_in_outage(&self) -> bool;
    /// Whether the peer reads staged bytes where they lie.
    fn shares_memory(&self) -> bool;
    /// While it is paused it hands over no frames, and so its peer's frames wait at the peer.
    fn set_paused(&self, is_paused: bool);
    /// Delivers what has been sent, for as long as the peer lives, and closes.
    fn close(&self);
}

struct QueuedFrame {
    head: Head,
    bytes: usize,
    /// The method whose reply it is part of.
    method: Option<u16>,
    /// A large body stays here too, so that its last owner is never dropped under the connection's lock.
    body: Option<Body>,
}

/// Bytes by key. It has no key with 0.
#[derive(Default)]
struct Tally<Key>(FxHashMap<Key, usize>);

impl<Key: Copy + Eq + Hash> Tally<Key> {
    #[inline]
    fn get(&self, key: Key) -> usize {
        if self.0.is_empty() { 0 } else { self.0.get(&key).copied().unwrap_or(0) }
    }

    fn add(&mut self, key: Key, bytes: isize) {
        let total = self.0.entry(key).or_default();
        *total = total.saturating_add_signed(bytes);
        if *total == 0 {
            self.0.remove(&key);
        }
    }
}

pub struct Outbox {
    pub link: Arc<dyn Link>,
    queued: FxHashMap<Ticket, QueuedFrame>,
    queued_bytes: usize,
    by_channel: Tally<u32>,
    by_method: Tally<u16>,
    last_ticket: Ticket,
    is_finishing: bool,
}

impl Outbox {
    pub fn new(link: Arc<dyn Link>) -> Self {
        let (queued, by_channel, by_method) = Default::default();
        Self { link, queued, queued_bytes: 0, by_channel, by_method, last_ticket: 0, is_finishing: false }
    }

    #[inline]
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    #[inline]
    pub fn queued_bytes_on(&self, channel: u32) -> usize {
        self.by_channel.get(channel)
    }

    pub fn queued_bytes_of(&self, method: u16) -> usize {
        self.by_method.get(method)
    }

    /// How many of the queued frames are of these kinds.
    pub fn count(&self, kinds: &[u8]) -> usize {
        self.queued.values().filter(|frame| kinds.contains(&frame.head.kind)).count()
    }

    /// Whether somebody's memory is waiting to be sent. It looks at every frame.
    pub fn holds_lent(&self) -> bool {
        self.queued.values().flat_map(|frame| &frame.body).any(|body| BodyRef::from(body).has_lent())
    }

    /// Fails if the peer goes on asking for frames, and does not read them.
    #[inline]
    pub fn check_backlog(&self) -> Result<()> {
        if self.queued.len() <= MOST_QUEUED_FRAMES {
            return Ok(());
        }
        Err(Error::new(ErrorKind::OutOfMemory, format!("{MOST_QUEUED_FRAMES} frames are waiting for the peer")))
    }

    /// Returns the frame's ticket if it has been queued.
    #[inline]
    pub fn send<'a>(&mut self, head: Head, body: impl Into<BodyRef<'a>>) -> Option<Ticket> {
        self.send_for(None, head, body.into())
    }

    /// As [`Self::send`]. While the frame is queued, it counts for the method.
    #[inline]
    pub fn send_for(&mut self, method: Option<u16>, head: Head, body: BodyRef<'_>) -> Option<Ticket> {
        let packable = body.as_slice().filter(|_| self.queued_bytes_on(head.channel) == 0);
        let is_over = self.is_finishing || packable.is_some_and(|bytes| self.link.try_pack(head, bytes));
        if is_over { None } else { self.send_unpacked(method, head, body) }
    }

    fn send_unpacked(&mut self, method: Option<u16>, head: Head, body: BodyRef<'_>) -> Option<Ticket> {
        self.last_ticket += 1;
        let large = (body.len() >= LARGE_MESSAGE).then(|| body.to_body());
        let has_left = self.link.send(head, self.last_ticket, large.as_ref().map_or(body, Into::into));
        if has_left {
            return None;
        }
        let frame = QueuedFrame { head, bytes: body.len().max(LEAST_BYTES), method, body: large };
        self.tally(&frame, 1);
        self.queued.insert(self.last_ticket, frame);
        Some(self.last_ticket)
    }

    fn tally(&mut self, frame: &QueuedFrame, sign: isize) {
        let change = sign * frame.bytes as isize;
        self.queued_bytes = self.queued_bytes.saturating_add_signed(change);
        self.by_channel.add(frame.head.channel, change);
        frame.method.into_iter().for_each(|method| self.by_method.add(method, change));
    }

    /// Keeps a queued frame's body for [`Self::unsent`].
    pub fn keep(&mut self, ticket: Ticket, body: Body) {
        self.queued.entry(ticket).and_modify(|frame| frame.body = Some(body));
    }

    /// The body that was kept for a frame, if the frame has not wholly left.
    pub fn unsent(&self, ticket: Ticket) -> Option<&Body> {
        let frame = self.queued.get(&ticket)?;
        frame.body.as_ref().filter(|_| self.link.first_unsent(frame.head.channel).is_some_and(|first| first <= ticket))
    }

    /// Withdraws what waits on a channel. The frames from the ticket that it returns will never arrive.
    pub fn withdraw(&self, channel: u32) -> Option<Ticket> {
        (self.queued_bytes_on(channel) > 0).then(|| self.link.withdraw(channel))?
    }

    /// These frames have left or been withdrawn, and their memory is no longer used.
    pub fn handle_sent(&mut self, tickets: &[Ticket]) {
        for ticket in tickets {
            self.queued.remove(ticket).inspect(|frame| self.tally(frame, -1));
        }
        self.close_if_finished();
    }

    /// Takes no more frames, and closes the link after the frames that wait.
    pub fn finish(&mut self) {
        self.is_finishing = true;
        self.close_if_finished();
    }

    fn close_if_finished(&self) {
        if self.is_finishing && self.queued.is_empty() {
            self.link.close();
        }
    }

    /// The link has closed. Lets go of what was queued, and takes no more frames.
    pub fn handle_close(&mut self) {
        *self = Self { is_finishing: true, ..Self::new(self.link.clone()) };
    }
}
