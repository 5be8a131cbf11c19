//! What two ends say, and derive, to move a link onto shared memory.

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// In MOVE, the transport that is asked for.
pub(super) const SHARED_MEMORY: u8 = 1;

/// The acceptor's answer to MOVE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveAnswer {
    /// It has called at the dialler's socket, with the memory.
    Offered = 0,
    NotOffered = 1,
    OutOfReach = 2,
    Failed = 3,
}

impl MoveAnswer {
    pub(super) fn decode(body: &[u8]) -> Self {
        let is_it = |answer: &Self| body.first() == Some(&(*answer as u8));
        [Self::Offered, Self::NotOffered, Self::OutOfReach].into_iter().find(is_it).unwrap_or(Self::Failed)
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Offered => "it was not asked for",
            Self::NotOffered => "the listener's address names tcp",
            Self::OutOfReach => "a proxy or NAT is between the two ends, or they are in different network namespaces",
            Self::Failed => "the listener could not make it; it may be short of memory or descriptors",
        }
    }
}

/// Nobody can derive these who has not seen both greetings, or who lacks the secret.
pub struct MoveKeys {
    /// Of the dialler's socket. Any process on the host can see it, which tells nothing of the proof.
    pub name: [u8; 16],
    pub(super) proof: Hmac<Sha256>,
}

impl MoveKeys {
    pub fn proof(&self) -> [u8; 32] {
        self.proof.clone().finalize().into_bytes().into()
    }

    /// The comparison takes constant time.
    pub fn is_proof(&self, proof: &[u8]) -> bool {
        self.proof.clone().verify_slice(proof).is_ok()
    }
}
