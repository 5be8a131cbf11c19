//! What each end tells the other about itself.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::{Buf, BufMut};

use super::wire::{CONTROL_PAGE, HEADER, MAX_RAILS, take};
use super::{FRAME_OVERHEAD, MAX_MESSAGE, Member, MemberId, Pattern, require};
use crate::Result;

pub const MAX_METADATA: usize = 4096;
/// The receive buffers of the handshake. Each holds a hello with its metadata, or a TLS page.
pub const HANDSHAKE_PAGE: usize = HEADER + 480 + MAX_METADATA;
/// Credits are counted modulo 2^16, which leaves no doubt up to this.
pub const MAX_CREDITS: u16 = 1024;

const SENDS: u8 = 1;
const RECEIVES: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub sends: bool,
    pub receives: bool,
    /// From the dialler, how many rails it will try to open.
    pub rails: u8,
    /// The sequenced pages that may be in flight to it on this rail.
    pub credits: u16,
    /// The largest page that it can receive.
    pub max_page: usize,
    pub window: u64,
    pub max_message: usize,
    /// It gives up on a peer that is silent for this long.
    pub timeout: Option<Duration>,
    pub member: Option<Member>,
    pub metadata: Vec<u8>,
    /// From the dialler, a number that is higher than in any earlier try to open this rail.
    pub generation: u32,
    pub pattern: Pattern,
    /// How long it would have the connection outlive its last rail.
    pub resume_timeout: Option<Duration>,
    /// The sequenced pages that it has had by this rail's earlier links, modulo 2^16.
    pub pages_received: u16,
}

/// An IPv6 or IPv4-mapped address, and a port.
pub(super) fn put_socket(out: &mut Vec<u8>, socket: SocketAddr) {
    let ip = match socket.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    out.put_slice(&ip.octets());
    out.put_u16_le(socket.port());
}

fn to_milliseconds(timeout: Option<Duration>) -> u32 {
    timeout.map_or(0, |timeout| timeout.as_millis().clamp(1, u32::MAX.into()) as u32)
}

fn from_milliseconds(timeout: u32) -> Option<Duration> {
    (timeout != 0).then(|| Duration::from_millis(timeout.into()))
}

impl Hello {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u8(if self.sends { SENDS } else { 0 } | if self.receives { RECEIVES } else { 0 });
        out.put_u8(self.rails);
        out.put_u16_le(self.credits);
        out.put_u32_le(self.max_page as u32);
        out.put_u32_le(self.window as u32);
        out.put_u32_le(self.max_message as u32);
        out.put_u32_le(to_milliseconds(self.timeout));
        out.put_u32_le(to_milliseconds(self.resume_timeout));
        out.put_u32_le(self.generation);
        out.put_u16_le(self.pages_received);
        out.put_u8(self.pattern as u8);
        let Member { id, address } =
            self.member.unwrap_or(Member { id: MemberId::default(), address: (Ipv6Addr::UNSPECIFIED, 0).into() });
        out.put_slice(&id);
        put_socket(&mut out, address);
        out.put_slice(&self.metadata);
        out
    }

    pub(super) fn decode(mut body: &[u8]) -> Result<Self> {
        let (abilities, rails, credits) = (body.try_get_u8()?, body.try_get_u8()?, body.try_get_u16_le()?);
        let (page, window, max_message) = (body.try_get_u32_le()?, body.try_get_u32_le()?, body.try_get_u32_le()?);
        let (timeout, resume_timeout) = (body.try_get_u32_le()?, body.try_get_u32_le()?);
        let (generation, pages_received, pattern) =
            (body.try_get_u32_le()?, body.try_get_u16_le()?, body.try_get_u8()?);
        let (id, ip, port) = (take(&mut body)?, Ipv6Addr::from(take::<16>(&mut body)?), body.try_get_u16_le()?);
        require((1..=MAX_RAILS).contains(&rails.into()), "its number of rails is out of range")?;
        require((1..=MAX_CREDITS).contains(&credits), "its number of credits is out of range")?;
        require(page as usize >= CONTROL_PAGE, "its pages are too small")?;
        require((1..=MAX_MESSAGE).contains(&(window as usize)), "its window is out of range")?;
        require(max_message as usize <= MAX_MESSAGE + FRAME_OVERHEAD, "its largest message is out of range")?;
        require(body.len() <= MAX_METADATA, "its metadata is too long")?;
        Ok(Self {
            sends: abilities & SENDS != 0,
            receives: abilities & RECEIVES != 0,
            rails,
            credits,
            max_page: page as usize,
            window: window.into(),
            max_message: max_message as usize,
            timeout: from_milliseconds(timeout),
            member: (id != MemberId::default())
                .then_some(Member { id, address: SocketAddr::new(ip.to_canonical(), port) }),
            metadata: body.to_vec(),
            generation,
            pattern: Pattern::from_code(pattern),
            resume_timeout: from_milliseconds(resume_timeout),
            pages_received,
        })
    }

    /// The lower of the two ends', if they can resume at all.
    pub fn resume_timeout_with(&self, peer: &Self) -> Option<Duration> {
        self.resume_timeout.min(peer.resume_timeout)
    }

    pub fn can_send_to(&self, peer: &Self) -> bool {
        self.sends && peer.receives
    }
}
