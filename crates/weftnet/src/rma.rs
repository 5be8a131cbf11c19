//! The words of remote memory access that every layer shares.

/// What a peer may do to exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The peer may read it.
    Read,
    /// The peer may write it.
    Write,
    /// The peer may do both.
    ReadWrite,
}

impl Access {
    pub(crate) fn allows(self, wanted: Self) -> bool {
        self == wanted || self == Self::ReadWrite
    }
}

/// Where a peer's memory is, and the key that opens it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: u64,
}

impl RemoteAddress {
    pub fn plus(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }
}

/// Names a device. A key that was made for one link holds for every link of the same device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId(pub u64);
