use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::background::{Background, CLOSE_TIME, Signal};
use super::carrier::Session;
use super::pacer::Sampler;
use super::redialling::{self, Dialler};
use super::waiting::{try_wait, wait};
use crate::channels::{Frame, FrameLimit, Open, Outbox};
use crate::control::{DIAL_TIMEOUT, timeout_while_running};
use crate::protocol::{Pattern, Ticket};
use crate::topics::{self, Inboxes, SubscriptionId, Terms};
use crate::{Address, ConnectOptions, Delivery, Error, ErrorKind, Manager, Result, ToAddresses, TopicFilter, WhenSlow};

/// Settings for one subscription.
#[derive(Clone, Debug)]
#[must_use]
pub struct SubscribeOptions {
    queue_bytes: usize,
    when_slow: WhenSlow,
    timeout: Duration,
}

impl Default for SubscribeOptions {
    fn default() -> Self {
        Self { queue_bytes: 4 << 20, when_slow: WhenSlow::Wait, timeout: DIAL_TIMEOUT }
    }
}

impl SubscribeOptions {
    /// How much may be unread, up to 1 GiB. A message counts for at least 64 bytes, and one larger message is let in
    /// when nothing else waits. The default is 4 MiB.
    pub fn queue_bytes(self, queue_bytes: usize) -> Self {
        Self { queue_bytes, ..self }
    }

    /// What happens if the reader cannot keep up.
    pub fn when_slow(self, when_slow: WhenSlow) -> Self {
        Self { when_slow, ..self }
    }

    /// How long subscribing may take. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

#[derive(Default)]
struct Shared {
    inboxes: Mutex<Inboxes>,
    is_closed: AtomicBool,
    stopped: Signal,
}

/// Subscribes to the topics of one [`Publisher`](crate::Publisher), in Rust or in Node.js. It redials a lost, closed or
/// restarted one, and subscribes again. `max_message_size` limits each message; a larger one is a gap.
///
/// Clones are handles to the same subscriber. It closes when they and its subscriptions have all been dropped.
#[derive(Clone)]
pub struct Subscriber {
    shared: Arc<Shared>,
    background: Arc<Background>,
}

impl Subscriber {
    /// Connects. Several addresses are the publisher's rails. Dropping the future gives the dial up.
    pub async fn connect(
        manager: &Manager,
        publisher: impl ToAddresses,
        options: impl Into<ConnectOptions>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared::default());
        let background = redialling::connect(shared.clone(), manager, vec![publisher.to_addresses()?], options.into());
        Ok(Self { background: background.await?.into(), shared })
    }

    /// Returns once the publisher has it, so that it covers everything published after that. Dropping the future
    /// unsubscribes.
    pub async fn subscribe(
        &self,
        topics: impl IntoIterator<Item = impl Into<TopicFilter>>,
        options: SubscribeOptions,
    ) -> Result<Subscription> {
        let filters = topics.into_iter().map(Into::into).collect::<BTreeSet<_>>().into_iter().collect();
        let terms = Terms { filters, when_slow: options.when_slow, window: options.queue_bytes as u64 };
        let id = self.shared.inboxes.lock().subscribe(terms)?;
        let subscription =
            Subscription { subscriber: self.clone(), id, sampler: Sampler::default(), at_hand: VecDeque::new() };
        let subscribed = try_wait(|waker| self.shared.inboxes.lock().poll_subscribed(id, waker));
        let late =
            || Error::new(ErrorKind::TimedOut, format!("could not subscribe in {} ms", options.timeout.as_millis()));
        timeout_while_running(options.timeout, subscribed).await.ok_or_else(late)??;
        Ok(subscription)
    }

    /// Whether it has its publisher now.
    pub fn is_connected(&self) -> bool {
        self.shared.inboxes.lock().outbox.is_some()
    }

    /// Ends its subscriptions, dropping what is unread, and closes its connection. If the future is dropped, the close goes on.
    pub async fn close(&self) {
        self.shared.is_closed.store(true, Relaxed);
        self.shared.inboxes.lock().close();
        self.background.close(CLOSE_TIME).await;
    }
}

/// Each matching message once, in the order in which the publisher took them, and a gap wherever any is missing.
/// Dropping it unsubscribes.
pub struct Subscription {
    subscriber: Subscriber,
    id: SubscriptionId,
    sampler: Sampler,
    /// A quick loop takes several deliveries at a time, and so spares the lock, the clock and the scheduler.
    at_hand: VecDeque<Delivery>,
}

impl Subscription {
    /// The next message or gap, or `None` once the feed is over or the subscriber is closed. Dropping the future loses
    /// nothing.
    #[inline]
    pub async fn recv(&mut self) -> Option<Delivery> {
        let Shared { inboxes, is_closed, .. } = &*self.subscriber.shared;
        if !is_closed.load(Relaxed)
            && let Some(delivery) = self.at_hand.pop_front()
        {
            return Some(delivery);
        }
        let delivery = wait(|waker| inboxes.lock().poll_delivery(self.id, Instant::now(), waker)).await;
        let stride = self.sampler.next_stride();
        if stride > 1 {
            inboxes.lock().take_several(self.id, stride as usize - 1, &mut self.at_hand);
        }
        delivery
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscriber.shared.inboxes.lock().unsubscribe(self.id);
    }
}

impl Dialler for Shared {
    type Session = SubscriberSession;
    const PATTERN: Pattern = Pattern::Topics;
    const FRAME_LIMIT: FrameLimit = topics::frame_limit;

    fn add_session(
        self: &Arc<Self>,
        _: &Address,
        outbox: Outbox,
        open: Open,
        retired: Signal,
    ) -> Result<SubscriberSession> {
        self.inboxes.lock().handle_open(outbox, &open.additions)?;
        Ok(SubscriberSession { shared: self.clone(), retired })
    }

    fn handle_dial_error(&self, error: &Error) {
        tracing::debug!(%error, "a subscriber could not reach its publisher");
    }

    fn stopped(&self) -> &Signal {
        &self.stopped
    }

    async fn run(&self, closing: Signal) {
        closing.wait().await;
    }

    fn finish_sessions(&self) {
        self.inboxes.lock().outbox.iter_mut().for_each(Outbox::finish);
    }

    fn handle_tasks_ended(&self) {
        let mut inboxes = self.inboxes.lock();
        inboxes.handle_close(false);
        inboxes.has_ended = true;
    }
}

struct SubscriberSession {
    shared: Arc<Shared>,
    retired: Signal,
}

impl Session for SubscriberSession {
    fn handle_frames(&self, mut frames: impl Iterator<Item = Frame>) -> Result<()> {
        let (mut inboxes, now) = (self.shared.inboxes.lock(), Instant::now());
        frames.try_for_each(|frame| inboxes.handle_frame(frame, now))
    }

    fn handle_sent(&self, tickets: &[Ticket]) {
        self.shared.inboxes.lock().outbox.iter_mut().for_each(|outbox| outbox.handle_sent(tickets));
    }

    fn handle_close(&self, error: Option<&Error>) {
        let mut inboxes = self.shared.inboxes.lock();
        inboxes.handle_close(error.is_none());
        if inboxes.has_ended {
            self.shared.stopped.raise();
        }
        self.retired.raise();
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Subscriber").field("is_connected", &self.is_connected()).finish()
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Subscription({})", self.id)
    }
}
