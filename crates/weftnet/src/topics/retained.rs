//! The last retained message of each topic, which a publisher gives to every later subscription.

use std::collections::HashMap;

use bytes::Bytes;

use super::routes::Routes;
use super::wire::{MOST_RETAINED_BYTES, MOST_RETAINED_TOPICS, cost};
use super::{Topic, TopicFilter};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct RetainedMessages {
    /// Each with where it stands among the publishes.
    by_topic: HashMap<Topic, (u64, Bytes)>,
    bytes: u64,
    next_order: u64,
}

impl RetainedMessages {
    /// Fails if a message cannot take its topic's place.
    pub fn check_room(&self, topic: &Topic, len: usize) -> Result<()> {
        let earlier = self.by_topic.get(topic).map(|(_, data)| cost(data.len()));
        let bytes = self.bytes + cost(len) - earlier.unwrap_or(0);
        let why = if bytes > MOST_RETAINED_BYTES {
            format!("retained messages may have {MOST_RETAINED_BYTES} bytes in all, not {bytes}")
        } else if earlier.is_none() && self.by_topic.len() == MOST_RETAINED_TOPICS {
            format!("{MOST_RETAINED_TOPICS} topics have a retained message")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::OutOfMemory, format!("{why}; `forget` some of them")))
    }

    pub fn keep(&mut self, topic: &Topic, data: Bytes) {
        self.forget(topic);
        self.bytes += cost(data.len());
        self.by_topic.insert(topic.clone(), (self.next_order, data));
        self.next_order += 1;
    }

    pub fn forget(&mut self, topic: &Topic) {
        self.bytes -= self.by_topic.remove(topic).map_or(0, |(_, data)| cost(data.len()));
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<(&Topic, &Bytes)> {
        in_order(self.by_topic.iter())
    }

    /// Oldest first, and each once.
    pub fn matching(&self, filters: &[TopicFilter]) -> Vec<(&Topic, &Bytes)> {
        let exact =
            filters.iter().map(|filter| if let TopicFilter::Topic(topic) = filter { Some(topic) } else { None });
        if let Some(topics) = exact.collect::<Option<Vec<_>>>() {
            return in_order(topics.into_iter().filter_map(|topic| self.by_topic.get_key_value(topic)));
        }
        let mut routes = Routes::default();
        routes.add(0, filters);
        in_order(self.by_topic.iter().filter(|(topic, _)| !routes.matching(topic).is_empty()))
    }
}

fn in_order<'a>(messages: impl Iterator<Item = (&'a Topic, &'a (u64, Bytes))>) -> Vec<(&'a Topic, &'a Bytes)> {
    let mut messages: Vec<_> = messages.collect();
    messages.sort_unstable_by_key(|(_, (order, _))| *order);
    messages.dedup_by_key(|(_, (order, _))| *order);
    messages.into_iter().map(|(topic, (_, data))| (topic, data)).collect()
}
