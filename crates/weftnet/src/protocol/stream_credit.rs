//! How much may be unread on the streams other than stream 0: on each, and on all of them together.

use super::wire::{Frame, STREAMS_IN_A_CREDIT, StreamId};
use super::{Hello, Pattern, require};
use crate::Result;

/// What a receiver allows. Both ends work it out from the receiver's hello.
#[derive(Clone, Copy, Debug)]
pub struct StreamLimits {
    /// A message with a larger charge is bulk. Any other is medium.
    pub window: u64,
    /// A stream may begin a message while it has less than this unread.
    pub share: u64,
    pub for_medium: u64,
    /// Two of the largest messages, so that one can cross while the reader takes the other.
    pub for_bulk: u64,
}

impl StreamLimits {
    pub fn of(receiver: &Hello) -> Self {
        let window = receiver.window;
        Self { window, share: 4 * window, for_medium: 8 * window, for_bulk: 2 * receiver.max_message.max(256) as u64 }
    }

    pub fn total(self) -> u64 {
        self.for_medium + self.for_bulk
    }
}

/// A receiver's account of its streams.
#[derive(Debug)]
pub struct StreamCredit {
    /// `None` on a plain connection, which has only stream 0.
    limits: Option<StreamLimits>,
    unread: u64,
    unreported: Vec<(StreamId, u32)>,
}

impl StreamCredit {
    pub fn new(ours: &Hello) -> Self {
        let limits = (ours.pattern != Pattern::Plain).then(|| StreamLimits::of(ours));
        Self { limits, unread: 0, unreported: Vec::new() }
    }

    /// Only the total protects memory. A sender that overruns one stream's share delays only its own other streams.
    pub fn charge(&mut self, charge: u64) -> Result<()> {
        self.unread += charge;
        require(self.limits.is_some_and(|limits| self.unread <= limits.total()), "it overran the credit of its streams")
    }

    /// Returns a CREDIT once there is enough to report. What is held back is too little to stop the sender.
    pub fn free(&mut self, stream: StreamId, charge: u64) -> Option<Frame> {
        let limits = self.limits?;
        self.unread -= charge;
        self.unreported.push((stream, charge as u32));
        let unreported: u64 = self.unreported.iter().map(|(_, charge)| u64::from(*charge)).sum();
        let is_due =
            4 * unreported >= limits.share.min(limits.for_bulk) || self.unreported.len() == STREAMS_IN_A_CREDIT;
        is_due.then(|| Frame::Credit(std::mem::take(&mut self.unreported).into()))
    }
}
