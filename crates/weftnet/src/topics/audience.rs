//! A publisher's subscribers and their subscriptions, and how one message is given to those on its route.

use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::remote_subscription::RemoteSubscription;
use super::retained::RetainedMessages;
use super::routes::Route;
use super::subscriber::Subscriber;
use super::{PublishId, Topic};
use crate::channels::{Body, BodyRef};
use crate::memory::Staging;

#[derive(Default)]
pub struct Audience {
    pub(super) subscribers: Slab<Subscriber>,
    pub(super) subscriptions: Slab<RemoteSubscription>,
    /// What a new subscription is owed.
    pub(super) retained: RetainedMessages,
    /// Where a large message is copied to, once for all of its subscribers.
    pub staging: Arc<Staging>,
}

impl Audience {
    /// All that hold it up are told, so that their timeouts run side by side.
    #[inline]
    pub fn find_blocker(
        &mut self,
        route: &Route,
        len: usize,
        order: PublishId,
        now: impl Fn() -> Instant,
    ) -> Option<usize> {
        let mut blocker = None;
        for &key in route.subscriptions.iter() {
            if self.holds_up(key, len, order) {
                self.handle_holding_up(key, len, now());
                blocker = blocker.or(Some(key));
            }
        }
        blocker
    }

    #[inline]
    pub fn holds_up(&self, key: usize, len: usize, order: PublishId) -> bool {
        let subscription = &self.subscriptions[key];
        subscription.holds_up(&self.subscribers[subscription.subscriber], len, order)
    }

    pub fn handle_holding_up(&mut self, key: usize, len: usize, now: Instant) {
        let subscription = &mut self.subscriptions[key];
        subscription.handle_holding_up(&mut self.subscribers[subscription.subscriber], len, now);
    }

    /// Lent memory goes only to subscriptions that are waited for, on other hosts. The others share one copy: they may keep a
    /// message, or can read it where it is staged.
    #[inline]
    pub fn deliver(&mut self, topic: &Topic, route: &Route, body: BodyRef<'_>) {
        let (mut copy, has_lent) = (None, body.has_lent());
        for &key in route.subscriptions.iter() {
            let subscription = &mut self.subscriptions[key];
            let subscriber = &mut self.subscribers[subscription.subscriber];
            let body = if has_lent && (!subscription.is_waited_for || subscriber.outbox.link.shares_memory()) {
                let on_heap = |_| Body::Whole(body.to_body().to_bytes());
                BodyRef::Shared(copy.get_or_insert_with(|| body.stage(&self.staging).unwrap_or_else(on_heap)))
            } else {
                body
            };
            subscription.offer(subscriber, topic, route.topic_id, body, &self.retained);
        }
    }
}
