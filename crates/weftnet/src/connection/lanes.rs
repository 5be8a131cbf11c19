//! The engine's side of packing: when what a lane holds is sent, and when its page is given back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::{Channel, Description, Kind};
use super::outbox::Outbox;
use super::{Caller, Engine, Lane};
use crate::memory::Memory;
use crate::protocol::record::Record;
use crate::protocol::{LARGE_MESSAGE, MAX_TAG};
use crate::table::Id;

/// A message that follows another by this much is on its own, not part of a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// After this many, it is a burst, and the clock is not asked again.
const PACKED_BY_THE_CLOCK: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packed {
    /// It needs [`Engine::send`].
    No,
    /// It needs [`Engine::kick`].
    First,
    /// It leaves with those before it.
    Behind,
}

/// Writes messages until the page has no room, or the peer may refuse one or want to place it. Returns how many.
#[inline]
fn write_allowed(outbox: &mut Outbox, description: &Description, all: &[&[u8]], tag: u64) -> usize {
    let longest = description.max_message.min(LARGE_MESSAGE - 1);
    let allowed = all.iter().take_while(|data| data.len() <= longest && tag <= MAX_TAG);
    outbox.write_each(allowed.map(|data| (Record { len: data.len(), tag }, [(*data).into()])))
}

impl Channel {
    /// Owner only, after a burst. A pool of its own keeps a page open, so that the next message finds one, unless
    /// something waits for a buffer. Returns whether a page was given back.
    fn retire_page(&mut self) -> bool {
        let (Kind::Messages(messages), Some(buffers)) = (&mut self.kind, &self.buffers) else { return false };
        let keeps_one = !buffers.is_shared && !self.wants_buffer && !self.is_closed;
        if !messages.outbox.is_open() || (keeps_one && !messages.outbox.is_worn(buffers)) {
            return false;
        }
        messages.close_page();
        messages.outbox.set_page(keeps_one.then(|| buffers.take()).flatten());
        true
    }
}

impl Engine {
    /// The lane and the memory that it points into, if the connection packs messages.
    pub fn lane(&mut self, id: Id) -> Option<(Arc<Lane>, Arc<Memory>)> {
        let channel = self.channels.get_mut(id)?;
        let memory = channel.buffers.as_ref()?.pool.memory().clone();
        Some((channel.messages()?.outbox.lane.clone(), memory))
    }

    /// What JavaScript does for itself: packs a message into the open page, with no system call.
    #[inline]
    pub fn pack(&mut self, id: Id, data: &[u8], tag: u64) -> Packed {
        let Some(Channel { kind: Kind::Messages(messages), description, books, .. }) = self.channels.get_mut(id) else {
            return Packed::No;
        };
        books.packed = books.packed.saturating_add(1);
        if books.packed <= PACKED_BY_THE_CLOCK && books.lane_sent_at.is_none_or(|at| at.elapsed() > BURST_GAP) {
            messages.outbox.disarm();
        }
        match write_allowed(&mut messages.outbox, description, &[data], tag) {
            0 => Packed::No,
            _ if messages.outbox.is_armed() => Packed::Behind,
            _ => Packed::First,
        }
    }

    /// Packs as many as can leave with what is packed already, and returns how many.
    pub fn pack_behind(&mut self, id: Id, all: &[&[u8]], tag: u64) -> usize {
        let Some(Channel { kind: Kind::Messages(messages), description, books, .. }) = self.channels.get_mut(id) else {
            return 0;
        };
        let count =
            if messages.outbox.is_armed() { write_allowed(&mut messages.outbox, description, all, tag) } else { 0 };
        books.packed = books.packed.saturating_add(count);
        count
    }

    /// Sends what the lane holds. Unless its messages have been coming one at a time, this arms it: what follows is packed
    /// until the next poll.
    pub fn kick(&mut self, id: Id) {
        (self.io.now, self.lanes_need_look) = (Instant::now(), true);
        let Some(channel) = self.channels.get_mut(id) else { return };
        if let Kind::Messages(messages) = &mut channel.kind {
            messages.pump(&mut self.io);
            let (outbound, books) = (&messages.session.outbound, &channel.books);
            if books.is_bursty || outbound.has_queued() || outbound.messages - books.sent_at_poll > 1 {
                messages.outbox.arm();
            }
        }
        (channel.books.lane_sent_at, channel.books.packed) = (Some(Instant::now()), 0);
        self.list_lane(id);
        self.serve(id);
    }

    /// Has the next poll look at its lane.
    pub(super) fn list_lane(&mut self, id: Id) {
        if self.channels.get_mut(id).is_some_and(|channel| !std::mem::replace(&mut channel.books.has_lane_listed, true))
        {
            self.lanes.push(id);
        }
    }

    /// Sends what has been packed, and lets the owner retire each page that has nothing more to send.
    pub(super) fn flush_lanes(&mut self, caller: Caller) {
        self.lanes_need_look = false;
        for index in (0..self.lanes.len()).rev() {
            let id = self.lanes[index];
            let (mut stays, mut has_changed) = (false, true);
            if let Some(channel) = self.channels.get_mut(id) {
                if let Kind::Messages(messages) = &mut channel.kind {
                    // The owner may have seen the flag set just before this, with its cursor not yet visible here.
                    self.lanes_need_look |= messages.outbox.disarm() && caller == Caller::Background;
                    has_changed = messages.outbox.has_packed();
                    if has_changed {
                        messages.pump(&mut self.io);
                    }
                    if caller == Caller::Owner {
                        let sent = messages.session.outbound.messages;
                        channel.books.is_bursty = sent - std::mem::replace(&mut channel.books.sent_at_poll, sent) > 1;
                    }
                    stays = messages.outbox.is_open()
                        && (caller == Caller::Background || messages.session.outbound.has_queued());
                }
                has_changed |= !stays && channel.retire_page();
                channel.books.has_lane_listed = stays;
            }
            if !stays {
                self.lanes.swap_remove(index);
            }
            if has_changed {
                self.serve(id);
            }
        }
    }
}
