//! Optional parts of the protocol. Each end offers some in its hello, and a connection has those that both offered.

use std::ops::BitAnd;

/// A set of feature bits. Version 1 has none, as nothing there would show that one had been stripped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub(super) u64);

impl Features {
    pub const NONE: Self = Self(0);
    /// A rail may join at any time, also in place of one that was lost.
    pub const LATE_RAILS: Self = Self(1);
    /// An end may expose memory that its engine serves, in frames.
    pub const SERVED_MEMORY: Self = Self(2);
    /// Everything that this end can do.
    pub const ALL: Self = Self(Self::LATE_RAILS.0 | Self::SERVED_MEMORY.0);

    pub fn contains(self, wanted: Self) -> bool {
        self & wanted == wanted
    }
}

impl BitAnd for Features {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}
