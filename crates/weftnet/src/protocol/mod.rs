//! The weftnet protocol, as `docs/protocol.md` gives it. No I/O and no clock: pages and the time come in as arguments,
//! and pages to send are polled out.
#![forbid(unsafe_code)]

mod delivery_rate;
mod fragments;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod fuzzing;
mod greeting;
mod handshake;
mod hello;
mod inbound;
mod inbox;
mod moving;
mod outage;
mod outbound;
mod pattern;
mod rails;
pub mod record;
mod refusal;
mod roster;
mod served;
mod session;
mod silence;
mod stream_credit;
mod streams;
mod wire;

#[cfg(test)]
mod simulation;

pub use delivery_rate::{DeliveryRate, InFlight};
pub use fragments::{OutgoingMessage, Payload};
pub use greeting::{Greeting, JoinTarget};
pub use handshake::{Handshake, Secret, Side, Step};
pub use hello::{HANDSHAKE_PAGE, Hello, MAX_CREDITS, MAX_METADATA};
pub use inbound::{Offer, Place};
pub use inbox::{Delivery, Inbox};
pub use moving::{Declined, MoveAnswer, MoveKeys, MoveRequest};
pub use outbound::LARGE_MESSAGE;
pub use pattern::Pattern;
pub use rails::{PageCounts, RailBytes, RailId, RailTerms, Transmit};
pub use refusal::Refusal;
pub use roster::{Member, MemberId, Roster, Verdict};
pub use served::MAX_REQUESTED_RANGES;
pub use session::{Ending, Session, UpperLayer};
pub use silence::Silence;
pub use streams::{Content, Ticket};
pub use wire::{
    CONTROL_PAGE, Exposed, ExposureId, Frame, HEADER, Header, Keys, ListedRange, MAX_RAILS, PAGE_OVERHEAD, Reach,
    StreamId, payload_in,
};

const MAGIC: [u8; 4] = *b"WEFT";
/// Two ends talk only if theirs are equal. Raise it in each release that changes the wire, calls and topics included.
const VERSION: u8 = 4;
/// How every greeting and refusal begins, in any version: the magic, and the lowest and highest version of its sender.
const PREAMBLE: [u8; 6] = [MAGIC[0], MAGIC[1], MAGIC[2], MAGIC[3], VERSION, VERSION];
/// The largest message, and the largest window.
pub const MAX_MESSAGE: usize = 1 << 31;
/// What a frame of a call may have beside its value.
pub const FRAME_OVERHEAD: usize = 128 << 10;
/// The most bytes in a frame of a call or a topic that carries no value or publication.
pub const MAX_CONTROL_FRAME: usize = 16 << 20;
/// The largest tag, which is the largest integer that JavaScript holds exactly.
pub const MAX_TAG: u64 = (1 << 53) - 1;

use crate::{Error, ErrorKind};

/// The sender's highest version, and what follows the preamble. `None` if the bytes are not weftnet's.
fn split_preamble(bytes: &[u8]) -> Option<(u8, &[u8])> {
    let (&[_, version], rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
    Some((version, rest))
}

pub fn violation(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: {what}"))
}

#[inline]
pub fn require(holds: bool, otherwise: &str) -> crate::Result<()> {
    if holds { Ok(()) } else { Err(violation(otherwise)) }
}

impl From<bytes::TryGetError> for Error {
    fn from(_: bytes::TryGetError) -> Self {
        violation("a page is cut short")
    }
}
