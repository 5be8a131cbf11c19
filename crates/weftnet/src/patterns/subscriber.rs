use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_core::Stream;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{SetOnce, broadcast};

use super::background::{Background, CLOSE_TIME, Signal};
use super::carrier::Session;
use super::dialling::{Dialler, DiallingEnd, FIRST_DIALS_TIME, PeerEvent, list_of};
use super::pacer::Sampler;
use super::peer_table::{PeerOwner, Retirement};
use super::waiting::{Asker, try_wait};
use crate::channels::{Frame, FrameLimit, Open, Outbox, Wait};
use crate::control::{DIAL_TIMEOUT, timeout_while_running};
use crate::error::closed;
use crate::protocol::{Pattern, Ticket};
use crate::topics::{self, FeedLinkId, Inboxes, LeavingCause, SourceId, SubscriptionId, Terms};
use crate::{
    Address, ConnectOptions, Delivery, Error, ErrorKind, Manager, Result, TlsOptions, ToAddresses, TopicFilter,
    WhenSlow,
};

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
    /// How much of each publisher's messages may be unread, up to 1 GiB. A message counts for at least 64 bytes, and one larger message is let in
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
struct SubscriberEnd {
    inboxes: Mutex<Inboxes>,
    is_closed: AtomicBool,
}

/// Subscribes to the topics of [`Publisher`](crate::Publisher)s, in Rust or in Node.js. Every subscription covers them all. It redials
/// a lost, closed or restarted publisher, and subscribes again. The feed is over when every publisher has ended it.
/// `max_message_size` limits each message; a larger one is a gap.
///
/// Clones are handles to the same subscriber. It closes when they and its subscriptions have all been dropped.
#[derive(Clone)]
pub struct Subscriber {
    dialler: Arc<Dialler<SubscriberEnd>>,
    background: Arc<Background>,
}

impl Subscriber {
    /// Connects to one publisher. Several addresses are its rails. Dropping the future gives the dial up.
    pub async fn connect(
        manager: &Manager,
        publisher: impl ToAddresses,
        options: impl Into<ConnectOptions>,
    ) -> Result<Self> {
        Self::open(manager, list_of([publisher])?, false, options.into()).await
    }

    /// Connects to several publishers. Returns once one is connected. Dropping the future gives the dials up.
    ///
    /// A host name stands for every address that it has. It is looked up again every 5 s, and after a failure. A failed lookup keeps
    /// the publishers that are known. Two addresses of one publisher count once.
    pub async fn connect_to_all(
        manager: &Manager,
        publishers: impl IntoIterator<Item = impl ToAddresses>,
        options: impl Into<ConnectOptions>,
    ) -> Result<Self> {
        Self::open(manager, list_of(publishers)?, true, options.into()).await
    }

    async fn open(
        manager: &Manager,
        list: Vec<Vec<Address>>,
        expands_names: bool,
        options: ConnectOptions,
    ) -> Result<Self> {
        let (dialler, background) = Dialler::connect(Arc::default(), manager, list, expands_names, options).await?;
        Ok(Self { dialler, background: background.into() })
    }

    fn inboxes(&self) -> MutexGuard<'_, Inboxes> {
        self.dialler.end.inboxes.lock()
    }

    /// Returns once every connected publisher has it, so that it covers everything that they publish after that. Publishers that are
    /// being dialled for the first time get a quarter of a second to join in. One that connects later is covered from then on.
    /// Dropping the future unsubscribes.
    pub async fn subscribe(
        &self,
        topics: impl IntoIterator<Item = impl Into<TopicFilter>>,
        options: SubscribeOptions,
    ) -> Result<Subscription> {
        let filters = topics.into_iter().map(Into::into).collect::<BTreeSet<_>>().into_iter().collect();
        let terms = Terms { filters, when_slow: options.when_slow, window: options.queue_bytes as u64 };
        let id = self.inboxes().subscribe(terms)?;
        let (sampler, at_hand, last_publisher) = Default::default();
        let subscription = Subscription { subscriber: self.clone(), id, sampler, at_hand, last_publisher };
        let subscribed = async {
            if options.timeout > 2 * FIRST_DIALS_TIME {
                self.dialler.new_peers_tried().await;
            }
            try_wait(|waker| self.inboxes().poll_subscribed(id, waker)).await
        };
        let late =
            || Error::new(ErrorKind::TimedOut, format!("could not subscribe in {} ms", options.timeout.as_millis()));
        timeout_while_running(options.timeout, subscribed).await.ok_or_else(late)??;
        Ok(subscription)
    }

    /// Whether it has any publisher now.
    pub fn is_connected(&self) -> bool {
        self.inboxes().is_connected()
    }

    /// Dials the publishers that are new, and subscribes to them. One that is left out is closed, and its messages that have arrived
    /// can still be read. Host names are as in [`connect_to_all`](Self::connect_to_all).
    pub fn set_publishers(&self, publishers: impl IntoIterator<Item = impl ToAddresses>) -> Result<()> {
        list_of(publishers).map(|list| self.dialler.set_peers(list))
    }

    /// What becomes of its publishers from now on. A reader that is 1,024 behind is told that it has lagged.
    pub fn events(&self) -> broadcast::Receiver<PeerEvent> {
        self.dialler.events.subscribe()
    }

    /// As [`Listener::set_secure_context`](crate::Listener::set_secure_context), for the connections that it dials from now on.
    pub fn set_secure_context(&self, tls: TlsOptions) -> Result<()> {
        self.dialler.set_secure_context(tls)
    }

    /// Ends its subscriptions, dropping what is unread, and closes its connections. If the future is dropped, the close goes on.
    pub async fn close(&self) {
        self.dialler.end.is_closed.store(true, Relaxed);
        self.inboxes().close();
        self.background.close(CLOSE_TIME).await;
    }
}

/// Each matching message once, in the order in which its publisher took them, and a gap wherever any is missing. Publishers take
/// turns. It is a [`Stream`] too. Dropping it unsubscribes.
pub struct Subscription {
    subscriber: Subscriber,
    id: SubscriptionId,
    sampler: Sampler,
    /// A quick loop takes several deliveries at a time, and so spares the lock, the clock and the scheduler. They are all from
    /// `last_publisher`.
    at_hand: VecDeque<Delivery>,
    last_publisher: Option<Arc<Address>>,
}

impl Subscription {
    /// The next message or gap, or `None` once the feed is over or the subscriber is closed. Dropping the future loses
    /// nothing.
    #[inline]
    pub async fn recv(&mut self) -> Option<Delivery> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// The publisher of the last message or gap that it has given.
    pub fn last_publisher(&self) -> Option<&Address> {
        self.last_publisher.as_deref()
    }

    fn take_deliveries(&mut self, waker: &Waker) -> Wait<Option<Delivery>> {
        let mut inboxes = self.subscriber.inboxes();
        let publisher = inboxes.next_publisher(self.id).cloned();
        let polled = inboxes.poll_delivery(self.id, Instant::now(), waker);
        let Some(publisher) = publisher else { return polled };
        let stride = self.sampler.next_stride();
        if stride > 1 && inboxes.next_publisher(self.id).is_some_and(|next| Arc::ptr_eq(next, &publisher)) {
            inboxes.take_several(self.id, stride as usize - 1, &mut self.at_hand);
        }
        self.last_publisher = Some(publisher);
        polled
    }
}

impl Stream for Subscription {
    type Item = Delivery;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Delivery>> {
        if !self.subscriber.dialler.end.is_closed.load(Relaxed)
            && let Some(delivery) = self.at_hand.pop_front()
        {
            return Poll::Ready(Some(delivery));
        }
        Asker::default().poll(context, |waker| self.take_deliveries(waker))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscriber.inboxes().unsubscribe(self.id);
    }
}

impl PeerOwner for SubscriberEnd {
    type State = SourceId;

    fn add_peer(&self) -> SourceId {
        self.inboxes.lock().add_source()
    }

    fn leave_peer(&self, source: &SourceId, cause: LeavingCause) {
        self.inboxes.lock().leave(*source, cause);
    }

    fn forget_peer(&self, source: &SourceId) {
        self.inboxes.lock().forget_source(*source);
    }
}

impl DiallingEnd for SubscriberEnd {
    type Session = SubscriberSession;
    const PATTERN: Pattern = Pattern::Topics;
    const FRAME_LIMIT: FrameLimit = topics::frame_limit;

    fn add_session(
        self: &Arc<Self>,
        source: &SourceId,
        address: &Address,
        outbox: Outbox,
        open: Open,
        retired: Arc<SetOnce<Retirement>>,
    ) -> Result<SubscriberSession> {
        let link = self.inboxes.lock().handle_open(*source, address, outbox, &open.additions)?;
        Ok(SubscriberSession { end: self.clone(), link, retired })
    }

    async fn run(&self, closing: Signal) {
        closing.wait().await;
    }

    fn finish_sessions(&self) {
        self.inboxes.lock().end();
    }

    fn handle_tasks_ended(&self) {
        self.inboxes.lock().end();
    }
}

struct SubscriberSession {
    end: Arc<SubscriberEnd>,
    link: FeedLinkId,
    retired: Arc<SetOnce<Retirement>>,
}

impl Session for SubscriberSession {
    fn handle_frames(&self, mut frames: impl Iterator<Item = Frame>, _: Option<Instant>) -> Result<()> {
        let (mut inboxes, now) = (self.end.inboxes.lock(), Instant::now());
        frames.try_for_each(|frame| inboxes.handle_frame(self.link, frame, now))
    }

    fn handle_sent(&self, tickets: &[Ticket]) {
        self.end.inboxes.lock().handle_sent(self.link, tickets);
    }

    fn handle_close(&self, error: Option<&Error>) {
        let has_ended = self.end.inboxes.lock().handle_close(self.link, error.is_none());
        let error = error.cloned().unwrap_or_else(|| closed("the publisher has closed"));
        self.retired.set(Retirement { error, has_ended }).ok();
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
