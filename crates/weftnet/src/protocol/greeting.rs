//! The private data of a connection request, and of its acceptance. Each names its sender's version of the protocol.

use super::{MAX_RAILS, PREAMBLE, Refusal, VERSION, split_preamble};
use crate::tls::TlsMode;

const HAS_SECRET: u8 = 1;
const JOINS: u8 = 2;
const DEMANDS_MOVE: u8 = 4;
const ENCRYPTS: u8 = 8;
const USES_CERTIFICATES: u8 = 16;

/// It is kept as its bytes, so that the proofs cover every bit that was sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting([u8; Self::SIZE]);

impl Greeting {
    pub const SIZE: usize = 48;
    const FLAGS: usize = 6;
    const RAIL: usize = 7;
    const COOKIE: usize = 8;
    const JOINED_COOKIE: usize = 16;
    const NONCE: usize = 24;

    /// A dialler's. `random` must be fresh and unpredictable.
    pub fn new(random: [u8; 32], has_secret: bool, rail: u8, joins: Option<u64>) -> Self {
        let flags = if has_secret { HAS_SECRET } else { 0 } | if joins.is_some() { JOINS } else { 0 };
        let mut bytes = [0; Self::SIZE];
        bytes[..Self::FLAGS].copy_from_slice(&PREAMBLE);
        bytes[Self::FLAGS..Self::COOKIE].copy_from_slice(&[flags, rail]);
        bytes[Self::COOKIE..Self::JOINED_COOKIE].copy_from_slice(&random[..8]);
        bytes[Self::JOINED_COOKIE..Self::NONCE].copy_from_slice(&joins.unwrap_or(0).to_le_bytes());
        bytes[Self::NONCE..].copy_from_slice(&random[8..]);
        Self(bytes)
    }

    /// The acceptor's answer to this greeting.
    pub fn answer(&self, random: [u8; 32], has_secret: bool) -> Self {
        Self::new(random, has_secret, self.rail(), None)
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

    /// For a further rail, the acceptor's cookie of the first.
    pub fn joins(&self) -> Option<u64> {
        (self.0[Self::FLAGS] & JOINS != 0).then(|| self.u64_at(Self::JOINED_COOKIE))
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
