//! The numbers that JavaScript and Rust must agree on. The build copies them into `ts/binding.d.ts` as `const enum`s.

use napi_derive::napi;
use weftnet::internals::{self, LARGE_MESSAGE, Notices, PageCursor};

/// Places in the results array, where the fast calls leave numbers so that they need not build objects.
#[napi]
pub enum Slot {
    /// After a poll: a listener has events, or a task has ended.
    HasEvents,
    /// After `busyPoll`: it need not be called again until this thread is woken.
    IsPaused,
    /// After `busyPoll`: how long other threads have had the core.
    MicrosecondsYielded,
    /// After `takeDelivery`.
    DeliveryKind,
    DeliveryLength,
    DeliveryTag,
    DeliveryCharge,
    /// How long ago the delivery reached this host, or 0 if that is not known.
    DeliveryAgeNanoseconds,
    HasMoreDeliveries,
    /// After `status`: the fields of the crate's `Status`.
    Acknowledged,
    ZeroCopyCompleted,
    PeerEnded,
    PeerBlocked,
    EndAcknowledged,
    Closed,
    /// After a poll: from here on, pairs of a connection's id and its `Notice` bits.
    FirstNotice,
}

#[napi]
pub enum DeliveryKind {
    Nothing,
    /// One small message, with its record header.
    Record,
    /// Several records, which the addon keeps until `forgetBatch`.
    Batch,
    /// One message, with no header.
    Message,
    /// A message that is in the target which was named for it.
    Placed,
}

/// The fields of the crate's `Notices`, as bits.
#[napi]
pub enum Notice {
    Readable = 1,
    Writable = 2,
    Status = 4,
    RemoteMemory = 8,
    Idle = 16,
    Rails = 32,
    Streams = 64,
}

pub fn notice_bits(Notices { readable, writable, status, remote_memory, idle, rails, streams }: Notices) -> u64 {
    let bit = |is_set: bool, notice: Notice| if is_set { notice as u64 } else { 0 };
    bit(readable, Notice::Readable)
        | bit(writable, Notice::Writable)
        | bit(status, Notice::Status)
        | bit(remote_memory, Notice::RemoteMemory)
        | bit(idle, Notice::Idle)
        | bit(rails, Notice::Rails)
        | bit(streams, Notice::Streams)
}

/// What a send does with bytes that the pool has no room for. The crate's `Overflow` describes each.
#[napi]
#[allow(clippy::enum_variant_names)]
pub enum Overflow {
    StageUpToLimit,
    StageAll,
    StageWithoutBuffer,
}

impl From<Overflow> for internals::Overflow {
    fn from(overflow: Overflow) -> Self {
        match overflow {
            Overflow::StageUpToLimit => Self::StageUpToLimit,
            Overflow::StageAll => Self::StageAll,
            Overflow::StageWithoutBuffer => Self::StageWithoutBuffer,
        }
    }
}

/// What a send returns in place of the number of bytes that it has taken.
#[napi]
pub enum Taken {
    NoRoom = -1,
}

pub fn bytes_taken(bytes: Option<usize>) -> f64 {
    bytes.map_or(f64::from(Taken::NoRoom as i32), |bytes| bytes as f64)
}

/// The 32-bit words of the crate's `PageCursor`.
#[napi]
pub enum CursorWord {
    Position,
    Limit,
    Corked,
}

/// In bytes.
#[napi]
pub enum Size {
    /// A delivery up to this size is copied into its connection's slab, which is cheaper than an ArrayBuffer of its own.
    SmallDelivery = 4096,
    /// Smaller messages are packed and copied. The others may be placed.
    LargeMessage = 131072,
}

// napi-rs exports only literals, so the compiler checks those that the crate defines.
const _: () = {
    assert!(Size::LargeMessage as usize == LARGE_MESSAGE);
    assert!(CursorWord::Position as usize * 4 == PageCursor::POSITION_OFFSET);
    assert!(CursorWord::Limit as usize * 4 == PageCursor::LIMIT_OFFSET);
    assert!(CursorWord::Corked as usize * 4 == PageCursor::CORKED_OFFSET);
};
