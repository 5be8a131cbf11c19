//! The rules of topics: routing, windows and gaps. `docs/patterns-protocol.md` specifies their frames. No I/O and no
//! clock: frames and the time come in as arguments, and frames to send go to an outbox.
#![forbid(unsafe_code)]

mod audience;
mod deliveries;
mod feed;
mod inbox;
mod inflow;
mod kept;
mod remote_subscription;
mod retained;
mod routes;
#[cfg(test)]
mod simulation;
mod subscriber;
mod topic;
mod watch;
mod wire;

pub use deliveries::{Delivery, Gap, Publication};
pub use feed::{Feed, PublishId, SubscriberId, SubscriptionEvent};
pub use inbox::{FeedLinkId, Inboxes, LeavingCause, SourceId, SubscriptionId};
pub use subscriber::SubscriberStats;
pub use topic::{Topic, TopicFilter};
pub use watch::{Finding, LinkProgress};
pub use wire::{Terms, WhenSlow, frame_limit, publisher_additions};
