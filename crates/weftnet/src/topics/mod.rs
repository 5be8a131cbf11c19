//! The rules of topics: routing, windows and gaps. `docs/patterns-protocol.md` specifies their frames. No I/O and no
//! clock: frames and the time come in as arguments, and frames to send are polled out.
#![forbid(unsafe_code)]

mod feed;
mod inbox;
mod remote_subscription;
mod routes;
#[cfg(test)]
mod simulation;
mod topic;
mod wire;

pub use feed::{Feed, PublishId, SubscriberId, SubscriberStats, SubscriptionEvent};
pub use inbox::{Delivery, Gap, Inboxes, Publication, SubscriptionId};
pub use topic::{Topic, TopicFilter};
pub use wire::{Terms, WhenSlow, frame_limit};
