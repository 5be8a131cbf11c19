//! When the open page's records are sent, and when the page is given back.
//!
//! A message on its own is sent at once. In a burst the page is corked: it fills until it is full or its poller polls.
//!
//! A Rust writer that serves several connections in turn is in a *round*, and keeps its corks until a poll finds that it has
//! stopped. Otherwise each poll would be followed by one lone message on every connection, and with many connections those
//! would take all the time until the next poll. JavaScript loses its cork at each poll, as it reads no clock that would show it a pause.

use std::time::Duration;

use super::Framed;
use crate::connection::io::Io;
use crate::connection::send::Sender;
use crate::memory::{Span, VolatileSlice};
use crate::progress::PagePolicy;
use crate::protocol::record::{Record, RecordTotals};

/// A writer that takes no lock has its record visible to other threads well within this time.
const STORES_SETTLE: Duration = Duration::from_micros(20);

impl Framed {
    fn take_packed(&mut self) -> Option<(Span, RecordTotals)> {
        if self.session.has_queued_end() || self.session.ending().is_some() {
            return None;
        }
        self.page.take_records().map_err(|error| self.session.fail(error)).ok()?
    }

    /// Hands the session what has been packed. That takes the page's lock, so a record that is being written is waited for.
    #[inline]
    pub fn queue_packed(&mut self) {
        if let Some((records, totals)) = self.take_packed() {
            self.session.push_records(records, totals);
        }
    }

    /// Sends what has been packed without queueing it, if it is little and nothing waits ahead of it.
    #[inline]
    pub(super) fn send_packed_now(&mut self, io: &Io) {
        let Some((records, totals)) =
            (self.page.has_records() && !self.session.has_queued()).then(|| self.take_packed()).flatten()
        else {
            return;
        };
        let nothing = VolatileSlice::from(&[][..]);
        if !self.send_records_now(io, [records.as_volatile(), nothing, nothing], totals) {
            self.session.push_records(records, totals);
        }
    }

    /// Returns whether the records have left. The parts are a page's records, one after another.
    #[inline]
    fn send_records_now(
        &mut self,
        io: &Io,
        [first, second, third]: [VolatileSlice<'_>; 3],
        totals: RecordTotals,
    ) -> bool {
        let len = first.len() + second.len() + third.len();
        let [rail] = &mut self.rails.links[..] else { return false };
        let Some(header) = (rail.is_ready() && len <= rail.longest_small_page())
            .then(|| self.session.transmit_records(len, totals, io.now))
            .flatten()
        else {
            return false;
        };
        let outcome = rail.send_small_page(io, &[header[..].into(), first, second, third]);
        if outcome.is_err() {
            self.handle_send_outcome(io, 0, outcome);
        }
        true
    }

    /// Sends a small message from where it lies, past the open page. Returns false, having done nothing, if anything waits ahead of
    /// the message. The caller holds the page's lock, as the message takes some of the window that the page was allowed.
    #[inline]
    pub fn send_alone(&mut self, io: &Io, data: &[u8], tag: u64) -> bool {
        let record = Record { len: data.len(), tag };
        let (header, padding) = (record.header(), &[0; 8][..data.len().next_multiple_of(8) - data.len()]);
        let parts = [header[..record.header_size()].into(), data.into(), padding.into()];
        let totals = RecordTotals { messages: 1, bytes: data.len() as u64, shortest: data.len(), longest: data.len() };
        if self.is_send_closed || self.page.has_records() || !self.send_records_now(io, parts, totals) {
            return false;
        }
        self.allow_window();
        self.page.shared().note_packed(1);
        self.cork_if_in_burst(io);
        true
    }

    /// Sends what has been packed.
    pub fn send_packed(&mut self, io: &Io) {
        self.transmit(io);
        self.cork_if_in_burst(io);
    }

    /// Follows a send that has not waited for a poll. Unless messages have been coming one at a time, the next ones will wait.
    #[inline]
    fn cork_if_in_burst(&mut self, io: &Io) {
        let bursts = &io.poller.bursts;
        let has_come_back = self.page.shared().note_sent(bursts.join(io.now));
        bursts.extend(io.poller.platform.now());
        let batching = &mut self.batching;
        let is_outrunning_polls = batching.is_bursty || self.session.sent().messages - batching.messages_at_poll > 1;
        // A round of many connections takes so long that another thread polls between any two of this page's messages.
        batching.is_in_round = bursts.note_sent_at_once(io.id.0) && has_come_back;
        if is_outrunning_polls || batching.is_in_round || self.session.has_queued() {
            self.page.cursor().cork();
        }
        (batching.is_active, batching.needs_second_look) = (true, true);
    }

    /// For a writer that knows of a burst before its first message.
    pub fn cork(&mut self, io: &Io) {
        self.page.shared().note_sent(io.poller.bursts.join(io.now));
        self.page.cursor().cork();
        (self.batching.is_active, self.batching.needs_second_look) = (true, true);
    }

    /// For a poll. Sends what has been packed. The writer also gives the page back, if it has nothing more to send.
    /// `has_sent_at_once` says that some connection has sent by itself since the last poll. Returns whether anything has changed.
    pub fn flush_page(&mut self, io: &Io, sender: &Sender, page_policy: PagePolicy, has_sent_at_once: bool) -> bool {
        // Its writer is between two pages of a burst. With the cork gone, the next message would leave alone.
        if page_policy == PagePolicy::KeepFilling && !self.page.is_open() && self.page.is_corked() {
            self.batching.needs_second_look = true;
            return false;
        }
        let (bursts, is_writer) =
            (&io.poller.bursts, page_policy != PagePolicy::SendOnly && !self.page.has_sole_writer);
        let has_packed = self.page.shared().note_flushed(bursts.latest());
        let keeps_cork = self.batching.is_in_round && self.page.is_corked() && (has_packed || has_sent_at_once);
        let has_uncorked = !keeps_cork && self.page.is_corked() && self.page.uncork();
        let has_records = self.page.has_records();
        if has_records {
            self.transmit(io);
        }
        if has_packed {
            bursts.extend(io.poller.platform.now());
        }
        let batching = &mut self.batching;
        if page_policy == PagePolicy::Release {
            batching.is_bursty = self.session.sent().messages - batching.messages_at_poll > 1;
            batching.messages_at_poll = self.session.sent().messages;
        }
        batching.is_in_round = keeps_cork;
        if has_uncorked && !is_writer {
            batching.settles_at = Some(io.poller.platform.now() + STORES_SETTLE);
        }
        batching.settles_at.take_if(|settles_at| *settles_at <= io.now);
        batching.needs_second_look = keeps_cork || batching.settles_at.is_some();
        let keeps_page = self.page.is_open() && (!is_writer || self.session.has_queued());
        // JavaScript's own poll will come and give the page back. A sole writer in Rust keeps its page until that is full.
        batching.is_active = batching.needs_second_look || (keeps_page && !self.page.has_sole_writer);
        has_records | (!keeps_page && self.release_page_after_burst(sender))
    }

    /// For the writer, after a burst. A pool of its own keeps a page open, so that the next message finds one, unless
    /// something waits for a buffer. Returns whether a page was given back.
    fn release_page_after_burst(&mut self, sender: &Sender) -> bool {
        let Some(buffers) = &sender.buffers else { return false };
        let keeps_one = !buffers.is_shared() && !sender.is_acquiring && self.session.ending().is_none();
        if !self.page.is_open() || (keeps_one && self.page.is_worth_keeping(buffers.page_size())) {
            return false;
        }
        self.release_page();
        if keeps_one {
            self.page.replace(buffers.take().map(|buffer| buffers.cut_to_page(buffer)));
        }
        true
    }

    /// For the writer. Gives the open page back.
    pub fn release_page(&mut self) {
        self.page.allow(0);
        self.queue_packed();
        self.has_lost_send |= self.page.has_records();
        self.page.replace(None);
    }

    /// For a call that is not a send, and so may not be a sole writer's own.
    pub fn release_page_unless_sole(&mut self) {
        if !self.page.has_sole_writer {
            self.release_page();
        }
    }

    /// Tells the writer how much more the peer's page size and window allow.
    pub fn publish_limit(&self) {
        if self.is_send_closed || self.session.ending().is_some() {
            self.page.block_writes();
        } else if self.session.has_waiting_records() {
            // Any thread may give the window to those records, so none of it can be promised to the writer.
            self.page.cursor().set_limit(0);
        } else {
            self.allow_window();
        }
    }

    #[inline]
    fn allow_window(&self) {
        self.page.allow(self.session.max_payload().min(self.session.free_window() as usize));
    }
}
