//! The private data of a connection request, and of its acceptance. The two settle the protocol's version.

use super::{MAGIC, MAX_RAILS, NEWEST_VERSION, OLDEST_VERSION, Refusal};
use crate::tls::TlsMode;

const HAS_SECRET: u8 = 1;
const JOINS: u8 = 2;
const DEMANDS_MOVE: u8 = 4;
const ENCRYPTS: u8 = 8;
const USES_CERTIFICATES: u8 = 16;

/// It is kept as its bytes, so that the proofs cover flags that this end does not know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting([u8; Self::SIZE]);

impl Greeting {
    pub const SIZE: usize = 48;
    const OLDEST: usize = 4;
    const NEWEST: usize = 5;
    const FLAGS: usize = 6;
    const RAIL: usize = 7;
    const COOKIE: usize = 8;
    const JOINED_COOKIE: usize = 16;
    const NONCE: usize = 24;

    /// A dialler's, which offers every version. `random` must be fresh and unpredictable.
    pub fn new(random: [u8; 32], has_secret: bool, rail: u8, joins: Option<u64>) -> Self {
        let flags = if has_secret { HAS_SECRET } else { 0 } | if joins.is_some() { JOINS } else { 0 };
        let mut bytes = [0; Self::SIZE];
        bytes[..Self::OLDEST].copy_from_slice(&MAGIC);
        bytes[Self::OLDEST..Self::COOKIE].copy_from_slice(&[OLDEST_VERSION, NEWEST_VERSION, flags, rail]);
        bytes[Self::COOKIE..Self::JOINED_COOKIE].copy_from_slice(&random[..8]);
        bytes[Self::JOINED_COOKIE..Self::NONCE].copy_from_slice(&joins.unwrap_or(0).to_le_bytes());
        bytes[Self::NONCE..].copy_from_slice(&random[8..]);
        Self(bytes)
    }

    /// The acceptor's answer to this one, which names the chosen version.
    pub fn answer(&self, random: [u8; 32], has_secret: bool) -> Self {
        let mut answer = Self::new(random, has_secret, self.rail(), None);
        answer.0[Self::OLDEST..=Self::NEWEST].fill(self.version());
        answer
    }

    /// For an acceptor whose address names a transport to move onto. Version 1 would take the flag for a wrong secret.
    pub fn demand_move(&mut self) {
        if self.version() > 1 {
            self.0[Self::FLAGS] |= DEMANDS_MOVE;
        }
    }

    pub fn with_tls(mut self, mode: Option<TlsMode>) -> Self {
        self.0[Self::FLAGS] |= match mode {
            None => 0,
            Some(TlsMode::Anonymous) => ENCRYPTS,
            Some(TlsMode::Certificates) => ENCRYPTS | USES_CERTIFICATES,
        };
        self
    }

    /// Version 1 has none. Its hellos have no MAC, so nothing would show that a greeting had been lowered to it.
    pub fn tls(&self) -> Option<TlsMode> {
        let flags = self.0[Self::FLAGS];
        let mode = if flags & USES_CERTIFICATES == 0 { TlsMode::Anonymous } else { TlsMode::Certificates };
        (flags & ENCRYPTS != 0 && self.version() > 1).then_some(mode)
    }

    pub fn demands_move(&self) -> bool {
        self.0[Self::FLAGS] & DEMANDS_MOVE != 0
    }

    pub fn encode(&self) -> Vec<u8> {
        self.0.to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let &[oldest, newest] = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk).ok_or(Refusal::Malformed)?;
        if oldest.max(OLDEST_VERSION) > newest.min(NEWEST_VERSION) {
            return Err(Refusal::Version(oldest, newest));
        }
        let greeting = bytes.first_chunk().copied().map(Self);
        greeting.filter(|greeting| usize::from(greeting.rail()) < MAX_RAILS).ok_or(Refusal::Malformed)
    }

    /// The newest version that both its sender and this end speak.
    pub fn version(&self) -> u8 {
        self.0[Self::NEWEST].min(NEWEST_VERSION)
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
    fn a_version_mismatch_names_both_versions() {
        let mut request = Greeting::new([0; 32], false, 0, None).encode();
        assert_eq!(request.len(), Greeting::SIZE);
        request[4..6].copy_from_slice(&[3, 4]);
        let refusal = Greeting::decode(&request).unwrap_err();
        assert!(refusal.error().to_string().contains("versions 3 to 4, and this end version 1"));
        assert_eq!(Refusal::decode(&refusal.encode()), Some(Refusal::Version(1, 2)));
        request[4] = 1;
        assert_eq!(Greeting::decode(&request).unwrap().encode(), request);
    }

    #[test]
    fn the_answer_names_the_newest_version_that_both_speak() {
        for (offered, chosen) in [([1, 1], 1), ([1, 2], 2), ([2, 9], 2), ([0, 1], 1)] {
            let mut request = Greeting::new([0; 32], false, 0, None).encode();
            request[4..6].copy_from_slice(&offered);
            assert_eq!(Greeting::decode(&request).unwrap().answer([1; 32], false).encode()[4..6], [chosen; 2]);
        }
    }
}
