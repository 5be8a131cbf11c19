use crate::protocol::ExposureId;
use crate::rma::Access;
use crate::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"WFT1";

/// Names exposed memory to the peer of one connection. It holds no address and no key, and is of no use on any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub(crate) id: ExposureId,
    pub(crate) size: u64,
    pub(crate) access: Access,
}

impl Token {
    /// The bytes to send to the peer.
    pub fn to_bytes(&self) -> [u8; 32] {
        let mut bytes = [0; 32];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4] = self.access.to_byte();
        bytes[8..16].copy_from_slice(&self.size.to_le_bytes());
        bytes[16..].copy_from_slice(&self.id);
        bytes
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let (&[access, 0, 0, 0], rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()? else { return None };
            let (size, id) = rest.split_first_chunk()?;
            Some(Self { id: id.try_into().ok()?, size: u64::from_le_bytes(*size), access: Access::from_byte(access)? })
        };
        read().ok_or_else(|| Error::new(ErrorKind::RemoteAccess, "these bytes are not a token from `expose`"))
    }

    /// How many bytes are exposed.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// What may be done to them.
    pub fn access(&self) -> Access {
        self.access
    }
}
