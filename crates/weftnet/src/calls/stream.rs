//! The flow control of one stream, at its sender and at its receiver.

use std::collections::VecDeque;
use std::task::Waker;

use bytes::{Buf, Bytes};

use super::wire::{CREDIT, ITEM, check_size};
use crate::Result;
use crate::frames::{Body, FrameWriter, Head, Waiter};
use crate::protocol::require;

const FIRST_WINDOW: i64 = 32 << 10;
const LARGEST_WINDOW: i64 = 4 << 20;
/// Each stream has credit of its own. While this much waits for their connection, each may queue only one item.
const MOST_STREAMED_AHEAD: usize = 16 << 20;

fn cost(len: usize) -> i64 {
    len.max(1024) as i64
}

/// What the sender may still send. It can be in debt by its last item.
pub struct Credit {
    left: i64,
    pub has_sent: bool,
    pub sender: Waiter,
}

impl Default for Credit {
    fn default() -> Self {
        Self { left: FIRST_WINDOW, has_sent: false, sender: Waiter::default() }
    }
}

impl Credit {
    /// Returns whether an item may be sent now. If only the connection lacks room, `waker` is woken when it has some.
    pub fn poll_room(&self, writer: &mut FrameWriter, channel: u32, waker: &Waker) -> bool {
        self.left > 0 && (writer.queued_bytes() < MOST_STREAMED_AHEAD || writer.poll_sent(channel, waker))
    }

    pub fn send(&mut self, item: Body, most: usize, writer: &mut FrameWriter, channel: u32) -> Result<()> {
        check_size("item", item.len(), most)?;
        self.left -= cost(item.len());
        self.has_sent = true;
        writer.send(Head::new(ITEM, channel), item);
        Ok(())
    }

    /// What is still queued on its channel cannot have been read.
    pub fn handle_credit(&mut self, mut frame: Bytes, queued_bytes: usize) -> Result<()> {
        self.left += i64::from(frame.try_get_u32_le()?);
        self.sender.wake();
        // The last 64 KiB are for the small frames among what is queued.
        require(self.left + queued_bytes as i64 <= LARGEST_WINDOW + (64 << 10), "it has given too much credit")
    }
}

/// The items that have come and wait for their reader.
pub struct ItemQueue {
    items: VecDeque<Bytes>,
    window: i64,
    /// The sender's, as of the last item.
    credit: i64,
    read_since_grant: i64,
    has_waited_since_grant: bool,
    pub has_received: bool,
    pub reader: Waiter,
}

impl Default for ItemQueue {
    fn default() -> Self {
        Self {
            items: VecDeque::new(),
            window: FIRST_WINDOW,
            credit: FIRST_WINDOW,
            read_since_grant: 0,
            has_waited_since_grant: false,
            has_received: false,
            reader: Waiter::default(),
        }
    }
}

impl ItemQueue {
    pub fn push(&mut self, item: Bytes) -> Result<()> {
        require(self.credit > 0, "it has sent an item without credit")?;
        self.credit -= cost(item.len());
        self.has_received = true;
        self.items.push_back(item);
        self.reader.wake();
        Ok(())
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        let item = self.items.pop_front();
        self.read_since_grant += item.as_ref().map_or(0, |item| cost(item.len()));
        self.has_waited_since_grant |= item.is_none();
        item
    }

    pub fn clear(&mut self) {
        self.items.clear();
        self.reader.wake();
    }

    /// Gives credit once half of the window has been read. A reader that has had to wait gets a wider window.
    pub fn grant_if_due(&mut self, writer: &mut FrameWriter, channel: u32) {
        if self.read_since_grant < self.window / 2 {
            return;
        }
        let has_waited = std::mem::take(&mut self.has_waited_since_grant);
        let widening = if has_waited { self.window.min(LARGEST_WINDOW - self.window) } else { 0 };
        let credit = std::mem::take(&mut self.read_since_grant) + widening;
        self.window += widening;
        self.credit += credit;
        writer.send(Head::new(CREDIT, channel), (credit as u32).to_le_bytes().to_vec().into());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    #[test]
    fn streams_whose_connection_is_backed_up_queue_one_item_each_and_then_go_on() {
        let (mut writer, item, woken) = (FrameWriter::default(), Body::from(vec![0; 1000]), Arc::<Woken>::default());
        let waker = Waker::from(woken.clone());
        for channel in 1..=2000 {
            let mut credit = Credit::default();
            while credit.poll_room(&mut writer, channel, &waker) {
                credit.send(item.clone(), 1000, &mut writer, channel).unwrap();
            }
        }
        assert!(writer.queued_bytes() < MOST_STREAMED_AHEAD + 2000 * 1000 && !woken.0.load(SeqCst));
        assert_eq!(writer.queued_bytes_on(2000), 1000);
        while writer.queued_bytes_on(2000) > 0 {
            writer.poll_transmits(Waker::noop());
        }
        assert!(woken.0.load(SeqCst));
    }
}
