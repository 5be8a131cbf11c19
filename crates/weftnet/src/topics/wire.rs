use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut};

use super::{Topic, TopicFilter};
use crate::Result;
use crate::channels::Body;
use crate::error::check_range;
use crate::protocol::{MAX_CONTROL_FRAME, require, violation};

pub const SUBSCRIBE: u8 = 1;
pub const SUBSCRIBED: u8 = 2;
pub const UNSUBSCRIBE: u8 = 3;
pub const UNSUBSCRIBED: u8 = 4;
pub const TOPIC: u8 = 5;
pub const MESSAGE: u8 = 6;
pub const CREDIT: u8 = 7;
pub const STALLED: u8 = 8;
pub const GAP: u8 = 9;
pub const END: u8 = 10;
pub const WIDEN: u8 = 11;
pub const LIST: u8 = 12;
pub const LISTED: u8 = 13;

/// The causes of a GAP.
pub const SLOW: u16 = 0;
pub const TOO_LARGE: u16 = 1;

const NAME: u8 = 0;
const ID: u8 = 1;
const PREFIX: u8 = 2;

pub const MAX_SUBSCRIPTIONS: usize = 1 << 14;
pub const MAX_FILTERS: usize = 1 << 16;
const MAX_WINDOW: usize = 1 << 30;
const MAX_NAME_BYTES: usize = 255;
/// Under [`WhenSlow::Latest`], each end keeps the newest message of so many topics, and of so many bytes in all.
pub const MOST_KEPT_TOPICS: usize = 1 << 18;
pub const MOST_KEPT_BYTES: u64 = 1 << 31;
/// Bounds on a publisher's retained messages.
pub const MOST_RETAINED_TOPICS: usize = 1 << 16;
pub const MOST_RETAINED_BYTES: u64 = 256 << 20;

#[inline]
pub fn frame_limit(kind: u8, max_bytes: usize) -> Option<usize> {
    (kind == MESSAGE).then_some(max_bytes)
}

#[inline]
pub fn cost(len: usize) -> u64 {
    len.max(64) as u64
}

pub fn counts<const N: usize>(values: [u64; N]) -> Body {
    values.map(u64::to_le_bytes).concat().into()
}

/// What a publisher adds to its OPEN. A timeout that is too long to state is none.
pub fn publisher_additions(slow_timeout: Option<Duration>) -> Vec<u8> {
    let millis = slow_timeout.and_then(|timeout| u32::try_from(timeout.as_micros().div_ceil(1000)).ok());
    millis.unwrap_or(0).to_le_bytes().into()
}

/// Returns the publisher's slow subscriber timeout.
pub fn read_publisher_additions(mut additions: &[u8]) -> Result<Option<Duration>> {
    let millis = additions.try_get_u32_le()?;
    Ok((millis > 0).then(|| Duration::from_millis(millis.into())))
}

/// What happens to a reader that cannot keep up. A slow subscription holds up no other topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenSlow {
    /// Nothing is lost: when the queue is full, its topics are slowed at the publisher.
    #[default]
    Wait,
    /// When the queue is full, messages are dropped. Each topic gets its turn.
    Drop,
    /// It skips to the newest message of each topic once the reader is 100 ms behind, or the link is a queue behind.
    /// The newest messages are kept beside the queue, up to 2 GiB.
    Latest,
}

/// What a subscription asks for.
#[derive(Clone, Debug)]
pub struct Terms {
    pub filters: Arc<[TopicFilter]>,
    pub when_slow: WhenSlow,
    pub window: u64,
}

impl Terms {
    pub fn check(&self) -> Result<()> {
        check_range("`queue_bytes`", self.window as usize, 1, MAX_WINDOW)?;
        check_range("the number of topics", self.filters.len(), 1, MAX_FILTERS)?;
        self.filters.iter().try_for_each(|filter| match filter {
            TopicFilter::Topic(topic) => check_topic(topic),
            TopicFilter::Prefix(prefix) => check_range("the length of a prefix", prefix.len(), 0, MAX_NAME_BYTES),
        })?;
        check_range("the length of the topics in all", self.encode(0).len(), 0, MAX_CONTROL_FRAME)
    }

    pub fn encode(&self, unread: u64) -> Body {
        let mut out = [self.window.to_le_bytes(), unread.to_le_bytes()].concat();
        self.filters.iter().for_each(|filter| put_filter(&mut out, filter));
        out.into()
    }

    /// Also returns what is unread from an earlier connection.
    pub fn decode(when_slow: u16, mut body: &[u8], most_filters: usize) -> Result<(Self, u64)> {
        let (window, unread) = (body.try_get_u64_le()?, body.try_get_u64_le()?);
        let when_slow = [WhenSlow::Wait, WhenSlow::Drop, WhenSlow::Latest].get(usize::from(when_slow)).copied();
        let when_slow = when_slow.filter(|_| (1..=MAX_WINDOW as u64).contains(&window) && unread < 1 << 40);
        let when_slow = when_slow.ok_or_else(|| violation("SUBSCRIBE is malformed"))?;
        let mut filters = Vec::new();
        while !body.is_empty() {
            require(filters.len() < most_filters, "it has sent too many filters")?;
            filters.push(take_filter(&mut body)?);
        }
        Ok((Self { filters: filters.into(), when_slow, window }, unread))
    }
}

#[inline]
pub fn check_topic(topic: &Topic) -> Result<()> {
    let len = if let Topic::Name(name) = topic { name.len() } else { 0 };
    check_range("the length of a topic's name", len, 0, MAX_NAME_BYTES)
}

pub fn put_filter(out: &mut Vec<u8>, filter: &TopicFilter) {
    let (filter_type, content) = match filter {
        TopicFilter::Topic(Topic::Name(name)) => (NAME, name.as_bytes()),
        TopicFilter::Topic(Topic::Id(id)) => (ID, &id.to_le_bytes()[..]),
        TopicFilter::Prefix(prefix) => (PREFIX, prefix.as_bytes()),
    };
    out.put_slice(&[filter_type, content.len() as u8]);
    out.put_slice(content);
}

pub fn take_filter(rest: &mut &[u8]) -> Result<TopicFilter> {
    let (filter_type, len) = (rest.try_get_u8()?, rest.try_get_u8()?);
    let filter = rest.split_off(..len.into()).and_then(|content| match filter_type {
        NAME => str::from_utf8(content).ok().map(TopicFilter::from),
        ID => content.try_into().ok().map(|id| u64::from_le_bytes(id).into()),
        PREFIX => str::from_utf8(content).ok().map(TopicFilter::prefix),
        _ => None,
    });
    filter.ok_or_else(|| violation("a filter is malformed"))
}
