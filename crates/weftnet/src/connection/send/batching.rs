//! When the open page's records are sent, and when the page is given back.
//!
//! A message on its own is sent at once. In a burst the page is corked: it fills until it is full or the engine is polled.
//!
//! A Rust writer that serves several connections in turn is in a *round*, and keeps its corks until a poll finds that it has
//! stopped. Otherwise each poll would be followed by one lone message on every connection, and with many connections those
//! would take all the time until the next poll. JavaScript keeps no cork, as it reads no clock that would show it a pause.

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
    /// The page is still corked, or the writer may have relied on the cork just as it was removed. See [`PageCursor`].
    pub needs_second_look: bool,
}

#[derive(Default)]
pub struct Batching {
    /// The page has been used since a poll last finished with it.
    pub(super) is_active: bool,
    messages_at_poll: u64,
    /// Several messages were sent between the writer's last two polls.
    is_bursty: bool,
    /// The page was corked in a round.
    is_in_round: bool,
}

impl Framed {
    /// Hands the session what has been packed.
    pub fn queue_packed(&mut self) {
        if self.session.has_queued_end() || self.session.ending().is_some() {
            return;
        }
        match self.page.take_records() {
            Ok(Some((records, totals))) => self.session.push_records(records, totals),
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
        } else if self.session.has_waiting_records() {
            // Any thread may give the window to those records, so none of it can be promised to the writer.
            self.page.cursor().set_limit(0);
        } else {
            self.page.allow(self.session.max_payload().min(self.session.free_window() as usize));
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
    pub fn page_writer(&self, io: &Io) -> Option<PageWriter> {
        Some(self.as_framed()?.page.writer(io.bursts.clone(), self.description.max_message.min(LARGE_MESSAGE - 1)))
    }

    pub fn is_corked(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.page.is_corked())
    }

    /// Sends what has been packed. Unless messages have been coming one at a time, it then corks the page.
    /// `follows_another` says that the writer's last send was on another connection.
    pub fn send_packed(&mut self, io: &mut Io, follows_another: bool) {
        let Some(framed) = self.as_framed_mut() else { return };
        let burst = io.bursts.join(io.now);
        let has_come_back = {
            let mut page = framed.page.shared().lock();
            let has_come_back = page.has_packed_in(burst);
            page.note_sent(burst);
            has_come_back
        };
        framed.transmit(io);
        io.bursts.extend(io.platform.now());
        let (session, batching) = (&framed.session, &mut framed.batching);
        let is_outrunning_polls = batching.is_bursty || session.sent().messages - batching.messages_at_poll > 1;
        // A round of many connections takes so long that another thread polls between any two of this page's messages.
        batching.is_in_round = has_come_back && follows_another;
        if is_outrunning_polls || batching.is_in_round || session.has_queued() {
            framed.page.cursor().cork();
        }
        batching.is_active = true;
    }

    /// For a writer that knows of a burst before its first message.
    pub fn cork(&mut self, io: &Io) {
        let Some(framed) = self.as_framed_mut() else { return };
        framed.page.shared().lock().note_sent(io.bursts.join(io.now));
        framed.page.cursor().cork();
        framed.batching.is_active = true;
    }

    /// Whether the next poll is to call [`Self::flush_page`].
    pub fn has_active_page(&self) -> bool {
        self.as_framed().is_some_and(|framed| framed.batching.is_active)
    }

    /// Sends what has been packed. The writer also gives the page back, if it has nothing more to send.
    /// `has_sent_at_once` says that [`Self::send_packed`] has been called on some connection since the last poll.
    pub fn flush_page(&mut self, io: &mut Io, page_policy: PagePolicy, has_sent_at_once: bool) -> PageFlush {
        let Some(framed) = self.as_framed_mut() else {
            return PageFlush { has_changed: false, needs_second_look: false };
        };
        // Its writer is between two pages of a burst. With the cork gone, the next message would leave alone.
        if page_policy == PagePolicy::KeepFilling && !framed.page.is_open() && framed.page.is_corked() {
            return PageFlush { has_changed: false, needs_second_look: true };
        }
        let has_packed = framed.page.shared().lock().note_flushed(io.bursts.latest());
        let keeps_cork = framed.batching.is_in_round && framed.page.is_corked() && (has_packed || has_sent_at_once);
        framed.batching.is_in_round = keeps_cork;
        let has_uncorked = if keeps_cork { false } else { framed.page.uncork() };
        let mut has_changed = framed.page.has_records();
        if has_changed {
            framed.transmit(io);
        }
        if has_packed {
            io.bursts.extend(io.platform.now());
        }
        let (session, batching) = (&framed.session, &mut framed.batching);
        if page_policy == PagePolicy::Release {
            batching.is_bursty = session.sent().messages - batching.messages_at_poll > 1;
            batching.messages_at_poll = session.sent().messages;
        }
        let keeps_page = framed.page.is_open() && (page_policy == PagePolicy::SendOnly || session.has_queued());
        batching.is_active = keeps_page || keeps_cork;
        if !keeps_page {
            has_changed |= self.release_page_after_burst();
        }
        PageFlush {
            has_changed,
            needs_second_look: keeps_cork || (has_uncorked && page_policy == PagePolicy::SendOnly),
        }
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
