//! Page headers and frames.

use arrayvec::ArrayVec;
use bytes::Buf;

use super::{require, violation};
use crate::Result;
use crate::memory::{VolatileSlice, VolatileSliceMut};
use crate::rma::{Access, RemoteAddress};

pub const HEADER: usize = 32;
/// The most that precedes the bytes of a message in a page.
pub const PAGE_OVERHEAD: usize = HEADER + 16;
/// What a WRITE has beyond that.
pub const WRITE_EXTRA_OVERHEAD: usize = 8;
/// Every frame that has no payload fits this.
pub const CONTROL_PAGE: usize = 256;
pub const MAX_RAILS: usize = 8;

/// The sender has the receiver's END, and everything before it.
pub const END_SEEN: u8 = 1;
/// The sender needs nothing more.
pub const DONE: u8 = 2;
/// The sender's reader names places for large messages, so they should be offered first.
pub const PLACING: u8 = 4;

/// A header and a frame, encoded.
pub type Head = ArrayVec<u8, CONTROL_PAGE>;
/// Where the same memory is, by rail.
pub type Keys = [Option<RemoteAddress>; MAX_RAILS];
pub type ExposureId = [u8; 16];
/// A stream's messages keep their order, and those of different streams do not. Stream 0 is the one of a plain connection.
pub type StreamId = u32;
/// In a fragmented message's number, says that it is on a stream other than 0. Such streams have their own count.
pub const ON_STREAM: u32 = 1 << 31;
/// The most streams that one CREDIT names.
pub const STREAMS_IN_A_CREDIT: usize = 24;

/// The most bytes of messages in a page of this size.
pub fn payload_in(page: usize) -> usize {
    page.saturating_sub(PAGE_OVERHEAD) / 8 * 8
}

/// Its counters only grow, so any page may repeat or overtake another's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The receiver's random name for this rail.
    pub cookie: u64,
    pub kind: u8,
    pub flags: u8,
    /// Sequenced pages received on this rail.
    pub pages_received: u16,
    pub sequence: u32,
    pub messages_received: u64,
    /// Window bytes that the reader has taken.
    pub consumed: u64,
}

impl Header {
    /// Returns the rest of the page too.
    pub fn decode(mut page: &[u8]) -> Result<(Self, &[u8])> {
        let header = Self {
            cookie: page.try_get_u64_le()?,
            kind: page.try_get_u8()?,
            flags: page.try_get_u8()?,
            pages_received: page.try_get_u16_le()?,
            sequence: page.try_get_u32_le()?,
            messages_received: page.try_get_u64_le()?,
            consumed: page.try_get_u64_le()?,
        };
        Ok((header, page))
    }

    /// Decodes a copy of a page's first bytes.
    #[inline]
    pub fn read(page: VolatileSlice<'_>) -> Option<Self> {
        Self::decode(&page.read_at::<HEADER>(0)?).ok().map(|(header, _)| header)
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER] {
        let small_fields = u64::from(self.kind)
            | u64::from(self.flags) << 8
            | u64::from(self.pages_received) << 16
            | u64::from(self.sequence) << 32;
        bytemuck::cast([self.cookie, small_fields, self.messages_received, self.consumed].map(u64::to_le_bytes))
    }

    pub fn encode(&self) -> Head {
        let mut head = Head::new();
        head.put(self.to_bytes());
        head
    }

    /// Whether its page may hold whole messages.
    pub fn may_fill_a_delivery(&self) -> bool {
        self.kind == kind::RECORDS || self.kind == kind::FIRST
    }

    pub fn is_sequenced(&self) -> bool {
        self.kind >= kind::RECORDS
    }
}

trait Put {
    fn put<const N: usize>(&mut self, bytes: [u8; N]) -> &mut Self;
}

impl Put for Head {
    #[inline]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) -> &mut Self {
        let fits = self.try_extend_from_slice(&bytes);
        debug_assert!(fits.is_ok(), "a frame is larger than a control page");
        self
    }
}

pub fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N]> {
    let mut taken = [0; N];
    bytes.try_copy_to_slice(&mut taken)?;
    Ok(taken)
}

pub mod kind {
    pub const PROOF: u8 = 0x01;
    pub const HELLO: u8 = 0x02;
    pub const REFUSE: u8 = 0x03;
    pub const MOVE: u8 = 0x04;
    pub const MOVED: u8 = 0x05;
    pub const PROBE: u8 = 0x06;
    pub const TLS: u8 = 0x07;
    pub const STATE: u8 = 0x10;
    pub const LOST: u8 = 0x11;
    pub const RESET: u8 = 0x12;
    pub const RECORDS: u8 = 0x20;
    pub const FIRST: u8 = 0x21;
    pub const OFFER: u8 = 0x22;
    pub const MORE: u8 = 0x23;
    pub const PLACED: u8 = 0x24;
    pub const GRANT: u8 = 0x25;
    pub const ABANDON: u8 = 0x26;
    pub const CREDIT: u8 = 0x27;
    pub const FLUSH: u8 = 0x30;
    pub const BLOCKED: u8 = 0x31;
    pub const STOP: u8 = 0x32;
    pub const END: u8 = 0x33;
    pub const JOINED: u8 = 0x40;
    pub const KEEP: u8 = 0x41;
    pub const EXPOSE: u8 = 0x50;
    pub const ASK: u8 = 0x51;
    pub const REVOKE: u8 = 0x52;
    pub const REVOKED: u8 = 0x53;
    pub const UNKNOWN: u8 = 0x54;
    pub const SERVE: u8 = 0x55;
    pub const READ: u8 = 0x56;
    pub const WRITE: u8 = 0x57;
    pub const DATA: u8 = 0x58;
    pub const WRITTEN: u8 = 0x59;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exposed {
    pub id: ExposureId,
    pub len: u64,
    pub access: Access,
    pub reach: Reach,
}

/// How exposed memory is read and written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    /// By the transport. No keys at all mean that the owner could not register the memory.
    Keys(Box<Keys>),
    /// By its owner's engine, which is asked in frames.
    Served,
}

/// A range of an exposure, as the payload of a READ or a WRITE lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListedRange {
    pub offset: u64,
    pub len: u32,
}

impl ListedRange {
    pub const SIZE: usize = 12;

    pub fn encode(self) -> [u8; Self::SIZE] {
        let bytes = (u128::from(self.offset) | u128::from(self.len) << 64).to_le_bytes();
        std::array::from_fn(|index| bytes[index])
    }

    /// Decodes a copy of each.
    pub fn all_in(list: VolatileSlice<'_>) -> Result<impl Iterator<Item = Self>> {
        require(!list.is_empty() && list.len().is_multiple_of(Self::SIZE), "a list of ranges is cut short")?;
        Ok((0..).step_by(Self::SIZE).map_while(move |at| {
            Some(Self { offset: u64::from_le_bytes(list.read_at(at)?), len: u32::from_le_bytes(list.read_at(at + 8)?) })
        }))
    }

    /// Its offset and length, if it has bytes and they lie within memory of this size.
    pub fn within(self, size: usize) -> Result<(usize, usize)> {
        let is_inside = self.offset.checked_add(self.len.into()).is_some_and(|end| end <= size as u64);
        require(is_inside && self.len > 0, "it asked for a range that is empty, or outside its exposure")?;
        Ok((self.offset as usize, self.len as usize))
    }

    /// Takes off up to `most` bytes.
    pub fn take_front(&mut self, most: usize) -> Self {
        let front = Self { len: most.min(self.len as usize) as u32, ..*self };
        *self = Self { offset: self.offset + u64::from(front.len), len: self.len - front.len };
        front
    }
}

/// What follows the header once the handshake is over. A `number` is that of a fragmented message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    State,
    Lost { rail: u8, generation: u32, pages_received: u16 },
    Reset,
    Records,
    First { len: u32, stream: StreamId, tag: u64 },
    Offer { len: u32, stream: StreamId, tag: u64 },
    More { number: u32 },
    Placed { number: u32, len: u32 },
    Grant { number: u32, keys: Option<Box<Keys>> },
    Abandon { number: u32 },
    Credit(Box<[(StreamId, u32)]>),
    Flush { messages: u64 },
    Blocked { charged: u64, needed: u64 },
    Stop,
    End,
    Joined,
    Keep,
    Expose(Box<Exposed>),
    Ask(ExposureId),
    Revoke(ExposureId),
    Revoked(ExposureId),
    Unknown(ExposureId),
    Read(ExposureId),
    Write { id: ExposureId, range_count: u32 },
    Data,
    Written { bytes: u64 },
}

impl Access {
    pub(crate) fn to_byte(self) -> u8 {
        match self {
            Self::Read => 1,
            Self::Write => 2,
            Self::ReadWrite => 3,
        }
    }

    pub(crate) fn from_byte(byte: u8) -> Option<Self> {
        [Self::Read, Self::Write, Self::ReadWrite].into_iter().find(|access| access.to_byte() == byte)
    }
}

fn put_keys<'a>(head: &'a mut Head, keys: &Keys) -> &'a mut Head {
    head.put([keys.iter().rev().fold(0, |rails, key| rails << 1 | u8::from(key.is_some()))]);
    for key in keys.iter().flatten() {
        head.put(key.address.to_le_bytes()).put(key.key.to_le_bytes());
    }
    head
}

fn take_keys(body: &mut &[u8]) -> Result<Keys> {
    let (rails, mut keys) = (body.try_get_u8()?, Keys::default());
    for (_, key) in keys.iter_mut().enumerate().filter(|(rail, _)| rails >> rail & 1 == 1) {
        *key = Some(RemoteAddress { address: body.try_get_u64_le()?, key: body.try_get_u64_le()? });
    }
    Ok(keys)
}

impl Frame {
    fn kind(&self) -> u8 {
        match self {
            Self::State => kind::STATE,
            Self::Lost { .. } => kind::LOST,
            Self::Reset => kind::RESET,
            Self::Records => kind::RECORDS,
            Self::First { .. } => kind::FIRST,
            Self::Offer { .. } => kind::OFFER,
            Self::More { .. } => kind::MORE,
            Self::Placed { .. } => kind::PLACED,
            Self::Grant { .. } => kind::GRANT,
            Self::Abandon { .. } => kind::ABANDON,
            Self::Credit(_) => kind::CREDIT,
            Self::Flush { .. } => kind::FLUSH,
            Self::Blocked { .. } => kind::BLOCKED,
            Self::Stop => kind::STOP,
            Self::End => kind::END,
            Self::Joined => kind::JOINED,
            Self::Keep => kind::KEEP,
            Self::Expose(exposed) if exposed.reach == Reach::Served => kind::SERVE,
            Self::Expose(_) => kind::EXPOSE,
            Self::Ask(_) => kind::ASK,
            Self::Revoke(_) => kind::REVOKE,
            Self::Revoked(_) => kind::REVOKED,
            Self::Unknown(_) => kind::UNKNOWN,
            Self::Read(_) => kind::READ,
            Self::Write { .. } => kind::WRITE,
            Self::Data => kind::DATA,
            Self::Written { .. } => kind::WRITTEN,
        }
    }

    /// Sets the header's kind, and encodes both.
    pub fn encode(&self, header: Header) -> Head {
        let mut head = Header { kind: self.kind(), ..header }.encode();
        match self {
            Self::State
            | Self::Reset
            | Self::Records
            | Self::Stop
            | Self::End
            | Self::Joined
            | Self::Keep
            | Self::Data => &mut head,
            Self::Lost { rail, generation, pages_received } => {
                head.put([*rail]).put(pages_received.to_le_bytes()).put(generation.to_le_bytes())
            }
            Self::First { len, stream, tag } | Self::Offer { len, stream, tag } => {
                head.put(len.to_le_bytes()).put(stream.to_le_bytes()).put(tag.to_le_bytes())
            }
            Self::More { number } => head.put(number.to_le_bytes()).put([0; 4]),
            Self::Placed { number, len } => head.put(number.to_le_bytes()).put(len.to_le_bytes()),
            Self::Grant { number, keys } => {
                put_keys(head.put(number.to_le_bytes()), keys.as_deref().unwrap_or(&Keys::default()))
            }
            Self::Abandon { number } => head.put(number.to_le_bytes()),
            Self::Credit(freed) => freed
                .iter()
                .fold(&mut head, |head, (stream, charge)| head.put(stream.to_le_bytes()).put(charge.to_le_bytes())),
            Self::Flush { messages } => head.put(messages.to_le_bytes()),
            Self::Blocked { charged, needed } => head.put(charged.to_le_bytes()).put(needed.to_le_bytes()),
            Self::Expose(exposed) => {
                head.put(exposed.id).put(exposed.len.to_le_bytes()).put([exposed.access.to_byte()]);
                match &exposed.reach {
                    Reach::Keys(keys) => put_keys(&mut head, keys),
                    Reach::Served => &mut head,
                }
            }
            Self::Ask(id) | Self::Revoke(id) | Self::Revoked(id) | Self::Unknown(id) | Self::Read(id) => head.put(*id),
            Self::Write { id, range_count } => head.put(*id).put(range_count.to_le_bytes()).put([0; 4]),
            Self::Written { bytes } => head.put(bytes.to_le_bytes()),
        };
        head
    }

    /// Decodes a copy of the frame's fields. Returns the length of the payload too.
    #[inline]
    pub fn read(kind: u8, body: VolatileSlice<'_>) -> Result<(Self, usize)> {
        if kind == kind::RECORDS {
            return Ok((Self::Records, body.len()));
        }
        let mut front = [0; CONTROL_PAGE];
        let copied = VolatileSliceMut::from(&mut front[..]).fill(body);
        let (frame, rest) = Self::decode(kind, &front[..copied])?;
        Ok((frame, body.len() - copied + rest.len()))
    }

    /// Returns the payload too.
    pub fn decode(kind: u8, mut body: &[u8]) -> Result<(Self, &[u8])> {
        let from = &mut body;
        let frame = match kind {
            kind::STATE => Self::State,
            kind::RESET => Self::Reset,
            kind::RECORDS => Self::Records,
            kind::STOP => Self::Stop,
            kind::END => Self::End,
            kind::JOINED => Self::Joined,
            kind::KEEP => Self::Keep,
            kind::FIRST | kind::OFFER => {
                let (len, stream, tag) = (from.try_get_u32_le()?, from.try_get_u32_le()?, from.try_get_u64_le()?);
                require(tag <= super::MAX_TAG, "a tag is too large")?;
                if kind == kind::FIRST { Self::First { len, stream, tag } } else { Self::Offer { len, stream, tag } }
            }
            kind::LOST => {
                let (rail, pages_received, generation) =
                    (from.try_get_u8()?, from.try_get_u16_le()?, from.try_get_u32_le()?);
                Self::Lost { rail, generation, pages_received }
            }
            kind::MORE => Self::More { number: from.try_get_u64_le()? as u32 },
            kind::PLACED => Self::Placed { number: from.try_get_u32_le()?, len: from.try_get_u32_le()? },
            kind::ABANDON => Self::Abandon { number: from.try_get_u32_le()? },
            kind::CREDIT => {
                let count = (from.len() / 8).clamp(1, STREAMS_IN_A_CREDIT);
                let freed = (0..count).map(|_| Ok((from.try_get_u32_le()?, from.try_get_u32_le()?)));
                Self::Credit(freed.collect::<Result<_>>()?)
            }
            kind::FLUSH => Self::Flush { messages: from.try_get_u64_le()? },
            kind::BLOCKED => Self::Blocked { charged: from.try_get_u64_le()?, needed: from.try_get_u64_le()? },
            kind::ASK => Self::Ask(take(from)?),
            kind::REVOKE => Self::Revoke(take(from)?),
            kind::REVOKED => Self::Revoked(take(from)?),
            kind::UNKNOWN => Self::Unknown(take(from)?),
            kind::GRANT => {
                let (number, keys) = (from.try_get_u32_le()?, take_keys(from)?);
                Self::Grant { number, keys: (keys != Keys::default()).then(|| Box::new(keys)) }
            }
            kind::EXPOSE | kind::SERVE => Self::Expose(Box::new(Exposed {
                id: take(from)?,
                len: from.try_get_u64_le()?,
                access: Access::from_byte(from.try_get_u8()?).ok_or_else(|| violation("an access is unknown"))?,
                reach: if kind == kind::SERVE { Reach::Served } else { Reach::Keys(take_keys(from)?.into()) },
            })),
            kind::READ => Self::Read(take(from)?),
            kind::WRITE => Self::Write { id: take(from)?, range_count: from.try_get_u64_le()? as u32 },
            kind::DATA => Self::Data,
            kind::WRITTEN => Self::Written { bytes: from.try_get_u64_le()? },
            _ => return Err(violation(&format!("frame kind {kind:#04x} is unknown"))),
        };
        let has_payload = matches!(
            frame,
            Self::Records | Self::First { .. } | Self::More { .. } | Self::Read(_) | Self::Write { .. } | Self::Data
        );
        require(has_payload || body.is_empty(), "a frame has bytes left over")?;
        Ok((frame, body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_has_the_documented_layout() {
        let header =
            Header { cookie: 1, kind: 0, flags: 3, pages_received: 4, sequence: 5, messages_received: 6, consumed: 7 };
        let expected = b"\x01\0\0\0\0\0\0\0\x21\x03\x04\0\x05\0\0\0\x06\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\
                         \x08\0\0\0\x0a\0\0\0\x09\0\0\0\0\0\0\0";
        assert_eq!(&Frame::First { len: 8, stream: 10, tag: 9 }.encode(header)[..], expected);
    }

    #[test]
    fn every_frame_survives_encoding_and_no_shorter_one_decodes() {
        let keys = [Some(RemoteAddress { address: u64::MAX, key: 7 }); MAX_RAILS];
        let mut some_keys = Keys::default();
        some_keys[2] = keys[0];
        for frame in [
            Frame::State,
            Frame::Lost { rail: 7, generation: 1, pages_received: 65535 },
            Frame::Reset,
            Frame::Records,
            Frame::First { len: 1 << 31, stream: 0, tag: super::super::MAX_TAG },
            Frame::Offer { len: 3, stream: 5, tag: 4 },
            Frame::Abandon { number: 6 },
            Frame::Credit([(7, 8)].into()),
            Frame::More { number: u32::MAX },
            Frame::Placed { number: 1, len: 2 },
            Frame::Grant { number: 1, keys: None },
            Frame::Grant { number: 1, keys: Some(Box::new(some_keys)) },
            Frame::Flush { messages: 9 },
            Frame::Blocked { charged: 1, needed: 2 },
            Frame::Stop,
            Frame::End,
            Frame::Joined,
            Frame::Keep,
            Frame::Expose(Box::new(Exposed {
                id: [1; 16],
                len: 5,
                access: Access::ReadWrite,
                reach: Reach::Keys(keys.into()),
            })),
            Frame::Expose(Box::new(Exposed { id: [1; 16], len: 5, access: Access::Read, reach: Reach::Served })),
            Frame::Ask([2; 16]),
            Frame::Revoke([3; 16]),
            Frame::Revoked([4; 16]),
            Frame::Unknown([5; 16]),
            Frame::Read([6; 16]),
            Frame::Write { id: [7; 16], range_count: 1 << 20 },
            Frame::Data,
            Frame::Written { bytes: 1 << 40 },
        ] {
            let head = frame.encode(Header::default());
            let (header, body) = Header::decode(&head).unwrap();
            assert_eq!(Frame::decode(header.kind, body).unwrap(), (frame, &[][..]));
            assert!((0..body.len()).all(|len| Frame::decode(header.kind, &body[..len]).is_err()));
        }
    }
}
