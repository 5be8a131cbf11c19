//! The private data of a connection request, and of its acceptance. Each names its sender's version of the protocol.

use super::{MAX_RAILS, PREAMBLE, Refusal, VERSION, split_preamble};
use crate::tls::TlsMode;

const HAS_SECRET: u8 = 1;
const JOINS: u8 = 2;
const DEMANDS_MOVE: u8 = 4;
const ENCRYPTS: u8 = 8;
const USES_CERTIFICATES: u8 = 16;

/// The connection that a further rail asks to join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JoinTarget {
    /// The random name of the listener that accepted the first rail.
    pub listener: u64,
    /// That listener's cookie of the first rail.
    pub cookie: u64,
}

/// It is kept as its bytes, so that the proofs cover every bit that was sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting([u8; Self::SIZE]);

impl Greeting {
    pub const SIZE: usize = 48;
    const FLAGS: usize = 6;
    const RAIL: usize = 7;
    const COOKIE: usize = 8;
    const JOINED_COOKIE: usize = 16;
    const LISTENER: usize = 24;
    const NONCE: usize = 32;

    /// A dialler's. `random` must be fresh and unpredictable.
    pub fn new(random: [u8; 24], has_secret: bool, rail: u8, joins: Option<JoinTarget>) -> Self {
        let flags = if has_secret { HAS_SECRET } else { 0 } | if joins.is_some() { JOINS } else { 0 };
        let mut bytes = [0; Self::SIZE];
        bytes[..Self::FLAGS].copy_from_slice(&PREAMBLE);
        bytes[Self::FLAGS..Self::COOKIE].copy_from_slice(&[flags, rail]);
        bytes[Self::COOKIE..Self::JOINED_COOKIE].copy_from_slice(&random[..8]);
        if let Some(JoinTarget { listener, cookie }) = joins {
            bytes[Self::JOINED_COOKIE..Self::LISTENER].copy_from_slice(&cookie.to_le_bytes());
            bytes[Self::LISTENER..Self::NONCE].copy_from_slice(&listener.to_le_bytes());
        }
        bytes[Self::NONCE..].copy_from_slice(&random[8..]);
        Self(bytes)
    }

    /// The answer to this greeting, from the listener of this name.
    pub fn answer(&self, random: [u8; 24], has_secret: bool, listener: u64) -> Self {
        let mut answer = Self::new(random, has_secret, self.rail(), None);
        answer.0[Self::LISTENER..Self::NONCE].copy_from_slice(&listener.to_le_bytes());
        answer
    }

    /// For an acceptor whose address names a transport to move onto.
    pub fn demand_move(&mut self) {
        self.0[Self::FLAGS] |= DEMANDS_MOVE;
    }

    pub fn with_tls(mut self, mode: Option<TlsMode>) -> Self {
        self.0[Self::FLAGS] |= match mode {
            None => 0,
            Some(TlsMode::Anonymous) => ENCRYPTS,
            Some(TlsMode::Certificates) => ENCRYPTS | USES_CERTIFICATES,
        };
        self
    }

    pub fn tls(&self) -> Option<TlsMode> {
        let flags = self.0[Self::FLAGS];
        let mode = if flags & USES_CERTIFICATES == 0 { TlsMode::Anonymous } else { TlsMode::Certificates };
        (flags & ENCRYPTS != 0).then_some(mode)
    }

    pub fn demands_move(&self) -> bool {
        self.0[Self::FLAGS] & DEMANDS_MOVE != 0
    }

    pub fn encode(&self) -> Vec<u8> {
        self.0.to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let (version, _) = split_preamble(bytes).ok_or(Refusal::Malformed)?;
        if version != VERSION {
            return Err(Refusal::Version(version));
        }
        let greeting = bytes.first_chunk().copied().map(Self);
        greeting.filter(|greeting| usize::from(greeting.rail()) < MAX_RAILS).ok_or(Refusal::Malformed)
    }

    pub fn has_secret(&self) -> bool {
        self.0[Self::FLAGS] & HAS_SECRET != 0
    }

    pub fn rail(&self) -> u8 {
        self.0[Self::RAIL]
    }

    /// What the other end must put in each page. On shared receives it is all that names the rail.
    pub fn cookie(&self) -> u64 {
        self.u64_at(Self::COOKIE)
    }

    /// `None` from an acceptor, and for a first rail.
    pub fn joins(&self) -> Option<JoinTarget> {
        let target = JoinTarget { listener: self.u64_at(Self::LISTENER), cookie: self.u64_at(Self::JOINED_COOKIE) };
        (self.0[Self::FLAGS] & JOINS != 0).then_some(target)
    }

    /// How further rails name the connection that this answer of an acceptor has opened.
    pub fn join_target(&self) -> JoinTarget {
        JoinTarget { listener: self.u64_at(Self::LISTENER), cookie: self.cookie() }
    }

    fn u64_at(&self, offset: usize) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[offset + index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_refused_with_both_versions_and_the_remedy() {
        for theirs in [VERSION - 1, VERSION + 1] {
            // Only the preamble is the same in every version.
            let refusal = Greeting::decode(&[b'W', b'E', b'F', b'T', 1, theirs]).unwrap_err();
            let words = format!("version {theirs}, and this end version {VERSION}; upgrade both ends");
            assert!(refusal.error().to_string().contains(&words), "{}", refusal.error());
            assert_eq!(Refusal::decode(&refusal.encode()), Some(Refusal::Version(VERSION)));
        }
    }
}
