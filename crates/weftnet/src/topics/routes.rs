//! Finds the subscriptions that a topic reaches, and numbers the topics that are in use.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Topic, TopicFilter};

const MAX_TOPIC_IDS: usize = 1 << 16;

/// What stands for a topic on the wire, until the ids run out and a new epoch begins.
#[derive(Clone, Copy)]
pub struct TopicId {
    pub id: u16,
    pub epoch: u64,
}

pub struct Route {
    pub topic_id: TopicId,
    pub subscriptions: Box<[usize]>,
    /// That of the filters when `subscriptions` was worked out.
    version: Option<u64>,
}

#[derive(Default)]
pub struct Routes {
    by_topic: HashMap<Topic, BTreeSet<usize>>,
    /// By length first, so that a topic is looked up once for each length in use.
    by_prefix: BTreeMap<usize, HashMap<Arc<str>, BTreeSet<usize>>>,
    ids: FxHashMap<Topic, u16>,
    /// By id.
    routes: Vec<Route>,
    epoch: u64,
    version: u64,
}

impl Routes {
    pub fn add(&mut self, subscription: usize, filters: &[TopicFilter]) {
        self.version += 1;
        for filter in filters {
            let set = match filter {
                TopicFilter::Topic(topic) => self.by_topic.entry(topic.clone()).or_default(),
                TopicFilter::Prefix(prefix) => {
                    self.by_prefix.entry(prefix.len()).or_default().entry(prefix.clone()).or_default()
                }
            };
            set.insert(subscription);
        }
    }

    pub fn remove(&mut self, subscription: usize, filters: &[TopicFilter]) {
        self.version += 1;
        for filter in filters {
            match filter {
                TopicFilter::Topic(topic) => remove_from(&mut self.by_topic, topic, subscription),
                TopicFilter::Prefix(prefix) => {
                    remove_from(self.by_prefix.entry(prefix.len()).or_default(), prefix, subscription)
                }
            }
        }
        self.by_prefix.retain(|_, of_length| !of_length.is_empty());
    }

    /// Its id holds until the next call.
    #[inline]
    pub fn find(&mut self, topic: &Topic) -> &Route {
        let id = usize::from(self.ids.get(topic).copied().unwrap_or_else(|| self.number(topic)));
        if self.routes[id].version != Some(self.version) {
            (self.routes[id].subscriptions, self.routes[id].version) = (self.matching(topic), Some(self.version));
        }
        &self.routes[id]
    }

    fn number(&mut self, topic: &Topic) -> u16 {
        if self.routes.len() == MAX_TOPIC_IDS {
            self.ids.clear();
            self.routes.clear();
            self.epoch += 1;
        }
        let topic_id = TopicId { id: self.routes.len() as u16, epoch: self.epoch };
        self.ids.insert(topic.clone(), topic_id.id);
        self.routes.push(Route { topic_id, subscriptions: Box::default(), version: None });
        topic_id.id
    }

    /// Works the topic's subscriptions out anew.
    pub fn matching(&self, topic: &Topic) -> Box<[usize]> {
        let mut matches = self.by_topic.get(topic).cloned().unwrap_or_default();
        if let Topic::Name(name) = topic {
            matches.extend(
                self.by_prefix.iter().filter_map(|(len, of_length)| of_length.get(name.get(..*len)?)).flatten(),
            );
        }
        matches.into_iter().collect()
    }
}

fn remove_from<Key: Eq + std::hash::Hash>(sets: &mut HashMap<Key, BTreeSet<usize>>, key: &Key, subscription: usize) {
    let Some(set) = sets.get_mut(key) else { return };
    set.remove(&subscription);
    if set.is_empty() {
        sets.remove(key);
    }
}
