//! The last retained message of each topic, which a publisher gives to every later subscription.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use bytes::Bytes;

use super::routes::Routes;
use super::wire::{MOST_RETAINED_BYTES, MOST_RETAINED_TOPICS, cost};
use super::{Topic, TopicFilter};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct RetainedMessages {
    /// By where each stands among the publishes.
    by_order: BTreeMap<u64, (Topic, Bytes)>,
    orders: HashMap<Topic, u64>,
    bytes: u64,
    next_order: u64,
}

impl RetainedMessages {
    /// Fails if a message cannot take its topic's place.
    pub fn check_room(&self, topic: &Topic, len: usize) -> Result<()> {
        let earlier = self.orders.get(topic).map(|order| cost(self.by_order[order].1.len()));
        let bytes = self.bytes + cost(len) - earlier.unwrap_or(0);
        let why = if bytes > MOST_RETAINED_BYTES {
            format!("retained messages may have {MOST_RETAINED_BYTES} bytes in all, not {bytes}")
        } else if earlier.is_none() && self.orders.len() == MOST_RETAINED_TOPICS {
            format!("{MOST_RETAINED_TOPICS} topics have a retained message")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::OutOfMemory, format!("{why}; `forget` some of them")))
    }

    pub fn keep(&mut self, topic: &Topic, data: Bytes) {
        self.forget(topic);
        self.bytes += cost(data.len());
        self.orders.insert(topic.clone(), self.next_order);
        self.by_order.insert(self.next_order, (topic.clone(), data));
        self.next_order += 1;
    }

    pub fn forget(&mut self, topic: &Topic) {
        let forgotten = self.orders.remove(topic).and_then(|order| self.by_order.remove(&order));
        self.bytes -= forgotten.map_or(0, |(_, data)| cost(data.len()));
    }

    /// Oldest first.
    pub fn all(&self) -> impl Iterator<Item = &(Topic, Bytes)> {
        self.by_order.values()
    }

    /// What a new subscription is owed, if anything.
    pub fn matching(&self, filters: &[TopicFilter]) -> Option<Owed> {
        self.by_order.first_key_value()?;
        let exact =
            filters.iter().map(|filter| if let TopicFilter::Topic(topic) = filter { Some(topic) } else { None });
        let later = if let Some(topics) = exact.collect::<Option<Vec<_>>>() {
            let orders: BTreeSet<_> = topics.into_iter().filter_map(|topic| self.orders.get(topic)).collect();
            Later::Listed(Vec::from_iter(orders.into_iter().map(|order| self.by_order[order].clone())).into_iter())
        } else {
            let mut routes = Box::<Routes>::default();
            routes.add(0, filters);
            Later::Scanned { routes, orders: 0..self.next_order }
        };
        later.into_owed(self)
    }
}

/// The retained messages that a subscription has yet to be offered, oldest first and each once.
pub struct Owed {
    pub topic: Topic,
    pub data: Bytes,
    pub later: Later,
}

/// The messages after the next.
pub enum Later {
    Listed(std::vec::IntoIter<(Topic, Bytes)>),
    /// A prefix can match any number. They are found one by one, so a subscription that is behind costs no memory for them.
    Scanned {
        routes: Box<Routes>,
        orders: Range<u64>,
    },
}

impl Later {
    pub fn into_owed(mut self, retained: &RetainedMessages) -> Option<Owed> {
        let (topic, data) = match &mut self {
            Self::Listed(messages) => messages.next()?,
            Self::Scanned { routes, orders } => {
                let mut unseen = retained.by_order.range(orders.clone());
                let (order, message) = unseen.find(|(_, (topic, _))| !routes.matching(topic).is_empty())?;
                orders.start = order + 1;
                message.clone()
            }
        };
        Some(Owed { topic, data, later: self })
    }
}
