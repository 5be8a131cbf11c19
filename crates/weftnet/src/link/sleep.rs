//! How much a poll looks at, and how long a thread may sleep.

use std::time::Duration;

/// How much a poll looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollScope {
    /// Messages and completions. This is the poll of a thread that spins.
    Data,
    /// Also links that have come or gone, which costs a system call more.
    All,
}

/// Whether a thread that has nothing to do may sleep on the reactor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// No: it must poll again.
    NotYet,
    /// This long, and not on its descriptors: they would wake it for nothing.
    ByTheClock(Duration),
    /// No longer than this, as something may come that no descriptor shows.
    AtMost(Duration),
    UntilWoken,
}

impl Sleep {
    pub fn limit(self) -> Option<Duration> {
        match self {
            Self::NotYet => Some(Duration::ZERO),
            Self::ByTheClock(limit) | Self::AtMost(limit) => Some(limit),
            Self::UntilWoken => None,
        }
    }

    pub fn uses_descriptors(self) -> bool {
        matches!(self, Self::AtMost(_) | Self::UntilWoken)
    }

    /// The sleep that suits both.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        match self.limit().into_iter().chain(other.limit()).min() {
            _ if self == Self::NotYet || other == Self::NotYet => Self::NotYet,
            Some(limit) if self.uses_descriptors() && other.uses_descriptors() => Self::AtMost(limit),
            Some(limit) => Self::ByTheClock(limit),
            None => Self::UntilWoken,
        }
    }
}
