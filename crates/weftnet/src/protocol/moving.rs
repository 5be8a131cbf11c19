//! What two ends say, and derive, to move a link onto shared memory or a connectionless fabric.

use std::io;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::Error;
use crate::address::parse_provider;

const SHARED_MEMORY: u8 = 1;
const FABRIC: u8 = 2;

/// It passes only as a name, so it is safe to print.
fn read_provider(bytes: &[u8]) -> Option<String> {
    parse_provider(str::from_utf8(bytes).ok()?).ok()
}

/// The body of MOVE.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MoveRequest {
    SharedMemory,
    Fabric {
        provider: String,
        path: [u8; 16],
        endpoint: Vec<u8>,
    },
    /// It asks which transport the acceptor demands.
    Other,
}

impl MoveRequest {
    pub(super) fn encode(&self) -> Vec<u8> {
        match self {
            Self::SharedMemory => vec![SHARED_MEMORY],
            Self::Fabric { provider, path, endpoint } => {
                [&[FABRIC][..], path, &[provider.len() as u8], provider.as_bytes(), endpoint].concat()
            }
            Self::Other => vec![0],
        }
    }

    pub(super) fn decode(body: &[u8]) -> Self {
        let fabric = |rest: &[u8]| {
            let (&path, rest) = rest.split_first_chunk()?;
            let (&len, rest) = rest.split_first()?;
            let (provider, endpoint) = rest.split_at_checked(len.into())?;
            Some(Self::Fabric { provider: read_provider(provider)?, path, endpoint: endpoint.into() })
        };
        match body.split_first() {
            Some((&SHARED_MEMORY, _)) => Self::SharedMemory,
            Some((&FABRIC, rest)) => fabric(rest).unwrap_or(Self::Other),
            _ => Self::Other,
        }
    }
}

/// The body of MOVED.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MoveAnswer {
    /// For shared memory it has called at the dialler's socket, and has no endpoint to name.
    Offered {
        device_count: u8,
        endpoint: Vec<u8>,
    },
    Declined(Declined),
    /// Its address names this other transport.
    Demanded(String),
}

/// Why an acceptor offers nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declined {
    NotOffered,
    OutOfReach,
    /// With the errno of the call that failed, or 0.
    Failed(u8),
    NoDevice,
    TooManyEndpoints,
}

impl MoveAnswer {
    pub(super) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Offered { device_count, endpoint } => [&[0, *device_count], &endpoint[..]].concat(),
            Self::Demanded(transport) => [&[1], transport.as_bytes()].concat(),
            Self::Declined(Declined::NotOffered) => vec![1],
            Self::Declined(Declined::OutOfReach) => vec![2],
            Self::Declined(Declined::Failed(errno)) => vec![3, *errno],
            Self::Declined(Declined::NoDevice) => vec![4],
            Self::Declined(Declined::TooManyEndpoints) => vec![5],
        }
    }

    pub(super) fn decode(body: &[u8]) -> Self {
        use Declined::*;
        match body {
            [0, device_count, endpoint @ ..] => {
                Self::Offered { device_count: *device_count, endpoint: endpoint.into() }
            }
            [1, transport @ ..] => read_provider(transport).map_or(Self::Declined(NotOffered), Self::Demanded),
            [2] => Self::Declined(OutOfReach),
            [3, errno] => Self::Declined(Failed(*errno)),
            [4] => Self::Declined(NoDevice),
            [5] => Self::Declined(TooManyEndpoints),
            _ => Self::Declined(Failed(0)),
        }
    }
}

impl Declined {
    pub fn reason(self) -> String {
        let reason = match self {
            Self::NotOffered => "the listener's address names tcp",
            Self::OutOfReach => "a proxy or NAT is between the two ends, or they are in different network namespaces",
            Self::Failed(0) => "the listener could not make its end, and reports why among its rejections",
            Self::Failed(errno) => {
                let error = Error::system("make its end", io::Error::from_raw_os_error(errno.into()));
                return format!("the listener {error}");
            }
            Self::NoDevice => "the listener has no device for it; `weftnet info` there says why",
            Self::TooManyEndpoints => {
                "the listener has as many endpoints as it opens unless its address names the provider"
            }
        };
        reason.into()
    }
}

/// Nobody can derive these who has not seen both greetings, or who lacks the secret.
pub struct MoveKeys {
    /// Of the dialler's socket. Any process on the host can see it, which tells nothing of the proof.
    pub name: [u8; 16],
    /// Shows a fabric's acceptor that both ends see the same two addresses.
    pub path: [u8; 16],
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
