//! When the open page's records are sent, and when the page is given back.
//!
//! A message on its own is sent at once. In a burst the page is corked: it fills until it is full or the engine is polled.

use std::sync::Arc;

use super::{PageCursor, PageWriter};
use crate::connection::framed::Framed;
use crate::connection::{Connection, Io, Kind};
use crate::memory::Memory;
use crate::protocol::LARGE_MESSAGE;

/// What a poll may do to open pages. In Node that depends on whether its thread is their writer. In Rust a page has a
/// lock, so every thread counts as its writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PagePolicy {
    /// For their writer, between bursts: send them, and give them back to their pools.
    Release,
    /// For their writer, in mid-burst.
    KeepFilling,
    /// For any other thread: send them, but leave them open, as the writer may be using one at this moment.
    SendOnly,
}

/// What a poll has done with an open page.
pub struct PageFlush {
    /// Records were sent, or the page was given back.
    pub has_changed: bool,
    /// The writer may have relied on the cork just as it was removed. See [`PageCursor`].
    pub needs_second_look: bool,
}

#[derive(Default)]
pub struct Batching {
    /// The page has been used since a poll last finished with it.
    pub(super) is_active: bool,
    messages_at_poll: u64,
    /// Several messages were sent between the writer's last two polls.
    is_bursty: bool,
}

impl Framed {
    /// Hands the session what has been packed.
    pub fn queue_packed(&mut self) {
        if self.session.outbound.ended || self.session.ending().is_some() {
            return;
        }
        match self.page.take_records() {
            Ok(Some((records, totals))) => self.session.outbound.push_records(records, totals),
            Ok(None) => {}
            Err(error) => self.session.fail(error),
        }
    }

    /// For the writer. Gives the open page back.
    pub fn release_page(&mut self) {
        self.page.allow(0);
        self.queue_packed();
        self.has_lost_send |= self.page.has_records();
        self.page.replace(None);
    }

    /// Tells the writer how much more the peer's page size and window allow.
    pub fn publish_limit(&self) {
        if self.is_send_closed || self.session.ending().is_some() {
            self.page.block_writes();
        } else if self.session.streams.has_waiting_records() {
            // Any thread may give the window to those records, so none of it can be promised to the writer.
            self.page.cursor().set_limit(0);
        } else {
            let outbound = &self.session.outbound;
            self.page.allow(outbound.max_payload().min(outbound.room() as usize));
        }
    }
}

impl Connection {
    /// For a writer that packs by itself: the cursor, and the memory that it points into.
    pub fn page_cursor(&self) -> Option<(Arc<PageCursor>, Arc<Memory>)> {
        let memory = self.sender.buffers.as_ref()?.pool().memory();
        Some((self.as_framed()?.page.cursor().clone(), memory.clone()))
    }

    /// For Rust. A raw connection packs nothing.
    pub fn page_writer(&self) -> Option<PageWriter> {
        Some(self.as_framed()?.page.writer(self.description.max_message.min(LARGE_MESSAGE - 1)))
    }

    pub fn is_corked(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.page.is_corked())
    }

    /// Sends what has been packed. Unless messages have been coming one at a time, it then corks the page.
    pub fn send_packed(&mut self, io: &mut Io) {
        let Some(framed) = self.as_framed_mut() else { return };
        framed.transmit(io);
        let (outbound, batching) = (&framed.session.outbound, &mut framed.batching);
        if batching.is_bursty || outbound.has_queued() || outbound.messages - batching.messages_at_poll > 1 {
            framed.page.cursor().cork();
        }
        framed.page.shared().lock().note_sent(io.platform.now());
        batching.is_active = true;
    }

    /// For a writer that knows of a burst before its first message.
    pub fn cork(&mut self) {
        let Some(framed) = self.as_framed_mut() else { return };
        framed.page.cursor().cork();
        framed.batching.is_active = true;
    }

    /// Whether the next poll is to call [`Self::flush_page`].
    pub fn has_active_page(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.batching.is_active)
    }

    /// Sends what has been packed. The writer also gives the page back, if it has nothing more to send.
    pub fn flush_page(&mut self, io: &mut Io, page_policy: PagePolicy) -> PageFlush {
        let Some(framed) = self.as_framed_mut() else {
            return PageFlush { has_changed: false, needs_second_look: false };
        };
        // Its writer is between two pages of a burst. With the cork gone, the next message would leave alone.
        if page_policy == PagePolicy::KeepFilling && !framed.page.is_open() && framed.page.is_corked() {
            return PageFlush { has_changed: false, needs_second_look: false };
        }
        let was_corked = framed.page.uncork();
        let mut has_changed = framed.page.has_records();
        if has_changed {
            framed.transmit(io);
        }
        let (outbound, batching) = (&framed.session.outbound, &mut framed.batching);
        if page_policy == PagePolicy::Release {
            batching.is_bursty = outbound.messages - batching.messages_at_poll > 1;
            batching.messages_at_poll = outbound.messages;
        }
        batching.is_active = framed.page.is_open() && (page_policy == PagePolicy::SendOnly || outbound.has_queued());
        if !batching.is_active {
            has_changed |= self.release_page_after_burst();
        }
        PageFlush { has_changed, needs_second_look: was_corked && page_policy == PagePolicy::SendOnly }
    }

    /// For the writer, after a burst. A pool of its own keeps a page open, so that the next message finds one, unless
    /// something waits for a buffer. Returns whether a page was given back.
    fn release_page_after_burst(&mut self) -> bool {
        let (Kind::Framed(framed), Some(buffers)) = (&mut self.kind, &self.sender.buffers) else { return false };
        let keeps_one = !buffers.is_shared() && !self.sender.is_acquiring && !self.is_closed;
        if !framed.page.is_open() || (keeps_one && framed.page.is_worth_keeping(buffers.page_size())) {
            return false;
        }
        framed.release_page();
        if keeps_one {
            framed.page.replace(buffers.take().map(|buffer| buffers.cut_to_page(buffer)));
        }
        true
    }

    /// A page that is only kept ready is as good as free.
    pub(super) fn release_idle_page(&mut self) {
        if let Some(framed) = self.as_framed_mut().filter(|framed| !framed.batching.is_active) {
            framed.release_page();
        }
    }
}
