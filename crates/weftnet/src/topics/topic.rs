use std::fmt;
use std::sync::Arc;

use crate::error::printable;

/// What a message is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Topic {
    /// A name of up to 255 bytes.
    Name(Arc<str>),
    /// Any id. In JavaScript it is a bigint.
    Id(u64),
}

/// Which topics a subscription is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TopicFilter {
    /// This one.
    Topic(Topic),
    /// Those whose names start so. The empty prefix is every named topic.
    Prefix(Arc<str>),
}

impl TopicFilter {
    /// The topics whose names start with `prefix`.
    pub fn prefix(prefix: &str) -> Self {
        Self::Prefix(prefix.into())
    }
}

impl From<&str> for Topic {
    fn from(name: &str) -> Self {
        Self::Name(name.into())
    }
}

impl From<String> for Topic {
    fn from(name: String) -> Self {
        Self::Name(name.into())
    }
}

impl From<u64> for Topic {
    fn from(id: u64) -> Self {
        Self::Id(id)
    }
}

impl From<&Topic> for Topic {
    fn from(topic: &Topic) -> Self {
        topic.clone()
    }
}

impl<T: Into<Topic>> From<T> for TopicFilter {
    fn from(topic: T) -> Self {
        Self::Topic(topic.into())
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => printable(name).fmt(out),
            Self::Id(id) => id.fmt(out),
        }
    }
}
