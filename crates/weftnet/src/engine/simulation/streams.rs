//! A user's sending on streams, as calls and topics do it. Messages overtake each other, stall half sent, and are cancelled.

use std::collections::BTreeMap;

use super::ledger::{SharedDirection, UserMemory, pick_bytes};
use super::user::Handle;
use crate::connection::{StreamMessage, Streams};
use crate::link::PollScope;
use crate::memory::{Part, Span};
use crate::progress::PagePolicy;
use crate::protocol::{LARGE_MESSAGE, StreamId, Ticket};
use crate::seeded::{Random, cover};
use crate::{ErrorKind, Result};

/// A message of this length is a record on the smallest page.
const TINY: usize = 32;

/// A message that the engine has yet to report as done.
struct Queued {
    stream: StreamId,
    unsupplied: &'static [u8],
    lent: Vec<UserMemory>,
}

pub struct StreamSender {
    direction: SharedDirection,
    messages_left: usize,
    last_ticket: Ticket,
    queued: BTreeMap<Ticket, Queued>,
    starved: Vec<Ticket>,
    /// A `streams` notice has yet to be followed up.
    pub has_notice: bool,
}

impl StreamSender {
    pub fn new(direction: SharedDirection, messages: usize) -> Self {
        let (queued, starved) = Default::default();
        Self { direction, messages_left: messages, last_ticket: 0, queued, starved, has_notice: false }
    }

    pub fn is_done(&self) -> bool {
        self.messages_left == 0 && self.queued.is_empty()
    }

    pub fn can_act(&self) -> bool {
        self.messages_left > 0 || self.has_notice || (!self.starved.is_empty() && !self.stalls())
    }

    /// A starved message gets no more bytes while a tiny message is first on its stream. So the run hangs if a stalled stream
    /// can hold up another.
    fn stalls(&self) -> bool {
        let (direction, mut first_lens) = (self.direction.borrow(), BTreeMap::new());
        direction.on_streams.values().for_each(|(stream, bytes)| _ = first_lens.entry(stream).or_insert(bytes.len()));
        !direction.is_unwanted && first_lens.into_values().any(|len| len <= TINY)
    }

    pub fn act(&mut self, handle: &mut Handle<'_>) {
        if self.has_notice {
            self.follow_up(handle);
        } else if !self.starved.is_empty() && self.stalls() && handle.random.one_in(2) {
            cover("a stream stalls");
        } else if let Some(ticket) = (!self.stalls()).then(|| self.starved.pop()).flatten() {
            let Some(message) = self.queued.get_mut(&ticket) else { return };
            let spans = message.next_spans(handle, usize::MAX).unwrap();
            handle.update(|connection| Streams(connection).supply(ticket, spans));
        } else if handle.random.one_in(12) {
            self.cancel(handle);
        } else if self.messages_left > 0 {
            self.messages_left -= 1;
            if let Err(error) = self.send(handle) {
                let is_refused = error.kind() == ErrorKind::Closed && self.direction.borrow().is_unwanted;
                assert!(is_refused || handle.scenario.is_fatal, "a send failed: {error}");
                self.messages_left = 0;
            }
        }
    }

    fn send(&mut self, handle: &mut Handle<'_>) -> Result<()> {
        self.last_ticket += 1;
        let (ticket, stream) = (self.last_ticket, pick_stream(handle.random));
        let len = pick_len(handle.random, handle.scenario.largest_message);
        let (bytes, message) = (pick_bytes(handle.random, len), StreamMessage { stream, tag: ticket, ticket });
        let mut queued = Queued { stream, unsupplied: bytes, lent: Vec::new() };
        let has_left = if len < LARGE_MESSAGE {
            let has_left = handle.shared.send_on_stream(message, &[bytes.into()])?;
            handle.shared.poller().poll(PagePolicy::KeepFilling, PollScope::Data);
            has_left
        } else {
            let most = handle.random.pick(&[1000, usize::MAX]);
            let spans = queued.next_spans(handle, most)?;
            handle.update(|connection| Streams(connection).queue_large(message, len, spans))?;
            false
        };
        self.queued.extend((!has_left).then_some((ticket, queued)));
        self.direction.borrow_mut().on_streams.insert(ticket, (stream, bytes));
        Ok(())
    }

    fn cancel(&mut self, handle: &mut Handle<'_>) {
        let stream = pick_stream(handle.random);
        let Some(first) = handle.update(|connection| Streams(connection).cancel(stream)) else { return };
        cover("a stream is cancelled");
        self.forget_from(first, stream);
    }

    /// The reader fails the run if one of these messages arrives.
    fn forget_from(&self, first: Ticket, stream: StreamId) {
        let on_streams = &mut self.direction.borrow_mut().on_streams;
        assert!(on_streams.contains_key(&first), "a message that had arrived was said to be unsent");
        on_streams.retain(|ticket, (on, _)| *on != stream || *ticket < first);
    }

    fn follow_up(&mut self, handle: &mut Handle<'_>) {
        let news = Streams(&mut handle.connection()).take_news();
        for ticket in news.done {
            self.queued.remove(&ticket).expect("a message was done twice").lent.iter().for_each(UserMemory::reuse);
        }
        (self.starved, self.has_notice) = (news.starved, false);
    }

    /// The connection has closed. Returns whether a message never left.
    pub fn finish(&mut self, handle: &mut Handle<'_>) -> bool {
        self.follow_up(handle);
        for (&ticket, &Queued { stream, .. }) in &self.queued {
            let first = Streams(&mut handle.connection()).first_unsent(stream).filter(|first| *first <= ticket);
            if first.expect("a message was neither done nor unsent") == ticket {
                self.forget_from(ticket, stream);
            }
        }
        !self.queued.is_empty()
    }
}

impl Queued {
    /// Up to `most` more bytes, either staged or lent.
    fn next_spans(&mut self, handle: &mut Handle<'_>, most: usize) -> Result<Vec<Span>> {
        let len = handle.random.pick(&[100_000, most, most]).min(most).min(self.unsupplied.len());
        let bytes = self.unsupplied.split_off(..len).unwrap();
        if handle.random.one_in(2) {
            return handle.engine.open_staging(false).stage(&[Part::Copied(bytes.into())]);
        }
        let memory = UserMemory::holding(bytes);
        let span = memory.target().freeze();
        self.lent.push(memory);
        Ok(vec![span])
    }
}

fn pick_stream(random: &mut Random) -> StreamId {
    1 + random.below(5) as StreamId
}

/// Where a run has large messages, a few are long enough to be placed.
fn pick_len(random: &mut Random, largest: usize) -> usize {
    if largest > LARGE_MESSAGE && random.one_in(15) {
        return (1 << 20) + random.below(300_000);
    }
    let sizes = [random.below(TINY), random.below(3000), random.below(70_000), LARGE_MESSAGE + random.below(170_000)];
    random.pick(&sizes) % largest
}
