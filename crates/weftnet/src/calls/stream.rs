//! The flow control of one stream of items, at its sender and at its receiver.
//!
//! A server may go into debt by its last item, as its caller has chosen how many streams to read. A client may not, so the server
//! holds no more unread items than it has given credit for.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use super::wire::{CREDIT, ITEM, NEED};
use crate::Result;
use crate::channels::{Body, Head, Outbox, Waiter};
use crate::protocol::require;

const LEAST_COST: i64 = 1024;
const FIRST_WINDOW: i64 = 32 << 10;
const LARGEST_WINDOW: i64 = 4 << 20;

/// `needed` is what the last NEED has said, if no item has come since.
fn cost(len: usize, needed: i64) -> i64 {
    (len as i64).max(LEAST_COST).max(needed)
}

/// What the sender may still send.
#[derive(Default)]
pub struct Credit {
    left: i64,
    needed: i64,
    pub has_sent: bool,
    pub sender: Waiter,
}

impl Credit {
    pub fn of_request() -> Self {
        Self::default()
    }

    pub fn of_reply() -> Self {
        Self { left: FIRST_WINDOW, ..Self::default() }
    }

    /// For a request that is to be sent on another connection.
    pub fn restart(&mut self) {
        (self.left, self.needed) = (0, 0);
    }

    pub fn has_some(&self) -> bool {
        self.left > 0
    }

    pub fn spend(&mut self, len: usize) {
        self.left -= cost(len, std::mem::take(&mut self.needed));
        self.has_sent = true;
    }

    /// Returns whether the credit has covered the item. If there is only too little, the server is told how much is needed.
    pub fn try_send_request(&mut self, item: &Body, outbox: &mut Outbox, channel: u32) -> bool {
        let cost = cost(item.len(), self.needed);
        let is_covered = cost <= self.left;
        if is_covered {
            self.spend(item.len());
            outbox.send(Head::new(ITEM, channel), item);
        } else if self.has_some() && cost > self.needed {
            self.needed = cost;
            outbox.send(Head::new(NEED, channel), &(cost as u32).to_le_bytes()[..]);
        }
        is_covered
    }

    pub fn handle_credit(&mut self, mut frame: Bytes) -> Result<()> {
        self.left = self.left.saturating_add(frame.try_get_u32_le()?.into());
        self.sender.wake();
        Ok(())
    }
}

/// The items that have come and wait for their reader.
#[derive(Default)]
pub struct ItemQueue {
    items: VecDeque<Bytes>,
    unread: i64,
    window: i64,
    /// The sender's, as of the last item.
    credit: i64,
    needed: i64,
    allows_debt: bool,
    /// The reader has found no item, and none has come since.
    is_awaited: bool,
    has_waited_since_grant: bool,
    pub has_ended: bool,
    pub has_received: bool,
    pub reader: Waiter,
}

impl ItemQueue {
    pub fn of_request() -> Self {
        Self { window: FIRST_WINDOW, ..Self::default() }
    }

    pub fn of_reply() -> Self {
        Self { credit: FIRST_WINDOW, allows_debt: true, ..Self::of_request() }
    }

    /// The cost of what it holds, and of what it has promised to take.
    pub fn committed(&self) -> i64 {
        self.unread + if self.has_ended { 0 } else { self.credit }
    }

    pub fn push(&mut self, item: Bytes) -> Result<()> {
        if self.has_ended {
            return Ok(());
        }
        let charge = cost(item.len(), std::mem::take(&mut self.needed));
        require(self.credit >= if self.allows_debt { 1 } else { charge }, "it has sent an item without credit")?;
        self.credit -= charge;
        self.unread += cost(item.len(), 0);
        (self.has_received, self.is_awaited) = (true, false);
        self.items.push_back(item);
        self.reader.wake();
        Ok(())
    }

    pub fn handle_need(&mut self, mut frame: Bytes) -> Result<()> {
        self.needed = self.needed.max(frame.try_get_u32_le()?.into());
        Ok(())
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        let item = self.items.pop_front();
        self.unread -= item.as_ref().map_or(0, |item| cost(item.len(), 0));
        self.is_awaited = item.is_none();
        self.has_waited_since_grant |= self.is_awaited;
        item
    }

    /// No more items are taken.
    pub fn end(&mut self) {
        self.has_ended = true;
        self.reader.wake();
    }

    /// Drops what is unread, too.
    pub fn clear(&mut self) {
        (self.items, self.unread) = (VecDeque::new(), 0);
        self.end();
    }

    /// Gives credit once half of the window is free, and widens the window if the reader has had to wait. It takes a quarter at
    /// most of the bytes that its connection has to `spare`. A reader that waits gets its next item whatever is spare.
    pub fn top_up(&mut self, outbox: &mut Outbox, channel: u32, spare: i64) {
        let (room, mut credit) = (self.window - self.committed(), 0);
        if 2 * room >= self.window {
            let has_waited = std::mem::take(&mut self.has_waited_since_grant);
            let widening = if has_waited { self.window.min(LARGEST_WINDOW - self.window) } else { 0 };
            self.window += widening;
            credit = (room + widening).min(spare / 4);
        }
        let lack = self.needed.max(if self.is_awaited { LEAST_COST } else { 0 }) - self.credit;
        if self.is_awaited || (self.unread == 0 && lack <= spare) {
            credit = credit.max(lack);
        }
        if credit > 0 && !self.has_ended {
            self.credit += credit;
            outbox.send(Head::new(CREDIT, channel), &(credit as u32).to_le_bytes()[..]);
        }
    }
}
