use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, broadcast};
use tokio::time::sleep;

use super::background::{Background, Signal, current_runtime};
use super::carrier::{Carrier, Opening, Session};
use super::listening::{renew_certificates, serve_callers};
use super::pacer::{Pacer, Sampler};
use super::waiting::wait;
use crate::channels::{Body, BodyRef, Frame, Link, Open, Outbox, Part, loans_of};
use crate::protocol::{LARGE_MESSAGE, MAX_MESSAGE, Pattern, Ticket};
use crate::topics::{self, Feed, Finding, LinkProgress, SubscriberId};
use crate::{
    Address, Connection, Error, ListenOptions, Listener, Manager, RegionSlice, Result, SubscriberStats,
    SubscriptionEvent, TlsOptions, ToAddresses, Topic,
};

const EVENTS_KEPT: usize = 1024;

/// Settings for a [`Publisher`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PublishOptions {
    listening: ListenOptions,
    slow_subscriber_timeout: Duration,
}

impl<T: Into<ListenOptions>> From<T> for PublishOptions {
    fn from(listening: T) -> Self {
        Self { listening: listening.into(), slow_subscriber_timeout: Duration::ZERO }
    }
}

impl Default for PublishOptions {
    fn default() -> Self {
        ListenOptions::default().into()
    }
}

impl PublishOptions {
    /// A subscription that is waited for, and stands still for this long, has messages dropped until it has caught up.
    /// Only time in which the subscriber reads nothing and its link moves nothing counts. An outage that the connection
    /// can resume from does not count.
    ///
    /// The default is zero, which means never. Then a subscriber that holds the publisher up for 10 s is named in a warning.
    pub fn slow_subscriber_timeout(self, slow_subscriber_timeout: Duration) -> Self {
        Self { slow_subscriber_timeout, ..self }
    }
}

struct Shared {
    feed: Mutex<Feed>,
    events: broadcast::Sender<SubscriptionEvent>,
    /// Set by the first close.
    is_feed_over: SetOnce<bool>,
    /// Raised when it is closing, and no publish waits.
    finishing: Signal,
    /// Why the close has left a living subscriber without some of its messages.
    close_failure: SetOnce<Error>,
    pacer: Pacer,
    sampler: Sampler,
}

/// Sends messages to the [`Subscriber`](crate::Subscriber)s that have asked for their topics, in Rust or in Node.js, from
/// tasks on the current tokio runtime. A subscriber that leaves or dies never fails a publish. Clones are handles to the same
/// publisher, and dropping the last closes it in the background.
///
/// ```
/// use weftnet::{ConnectOptions, Delivery, Manager, PublishOptions, Publisher, SubscribeOptions, Subscriber};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> weftnet::Result<()> {
/// let manager = Manager::new(Default::default())?;
/// let publisher = Publisher::listen(&manager, "127.0.0.1:0", PublishOptions::default()).await?;
/// let subscriber = Subscriber::connect(&manager, publisher.address(), ConnectOptions::default()).await?;
/// let mut hits = subscriber.subscribe(["hits"], SubscribeOptions::default()).await?;
///
/// publisher.publish("hits", b"1 2 3").await?;
/// publisher.end().await?;
/// assert!(matches!(hits.recv().await, Some(Delivery::Message(message)) if message.data == "1 2 3"));
/// assert_eq!(hits.recv().await, None);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Publisher {
    addresses: Vec<Address>,
    shared: Arc<Shared>,
    listener: Weak<Listener>,
    background: Arc<Background>,
}

impl Publisher {
    /// Listens. Several addresses are the rails of one publisher. Dropping the future leaves nothing open.
    pub async fn listen(
        manager: &Manager,
        address: impl ToAddresses,
        options: impl Into<PublishOptions>,
    ) -> Result<Self> {
        let (PublishOptions { mut listening, slow_subscriber_timeout }, runtime) = (options.into(), current_runtime()?);
        let mut opening = Opening::new(&mut listening.connection, Pattern::Topics, topics::frame_limit)?;
        let slow_timeout = Some(slow_subscriber_timeout).filter(|timeout| !timeout.is_zero());
        opening.open = Open { max_bytes: 0, additions: topics::publisher_additions(slow_timeout).into() };
        listening.connection.max_message = 0;
        let listener = Arc::new(manager.listen(address, listening).await?);
        let (addresses, weak_listener) = (listener.addresses().to_vec(), Arc::downgrade(&listener));
        let shared = Arc::new(Shared {
            feed: Feed::new(slow_timeout).into(),
            events: broadcast::Sender::new(EVENTS_KEPT),
            is_feed_over: SetOnce::new(),
            finishing: Signal::default(),
            close_failure: SetOnce::new(),
            pacer: Pacer::new(),
            sampler: Sampler::default(),
        });
        let (for_close, for_callers) = (shared.clone(), shared.clone());
        // A close waits for the subscribers that live, so it has no limit of its own.
        let background = Background::spawn(runtime, Duration::MAX, |closing| async move {
            let serve = move |carrier, open| for_callers.serve(carrier, open);
            tokio::join!(
                serve_callers(listener, move || opening.clone(), closing.clone(), serve),
                for_close.run_until_finishing(closing)
            );
        });
        Ok(Self { addresses, shared, listener: weak_listener, background: background.into() })
    }

    /// Where it listens, with the port that was picked.
    pub fn address(&self) -> &Address {
        &self.addresses[0]
    }

    /// The address of each rail.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Copies a message, waiting for those of the topic's subscriptions that asked for that to have room. If the future
    /// is dropped, the message has gone to all of them or to none.
    #[inline]
    pub async fn publish(&self, topic: impl Into<Topic>, data: impl AsRef<[u8]>) -> Result<()> {
        let (topic, data, Shared { feed, sampler, .. }) = (topic.into(), data.as_ref(), &*self.shared);
        let is_quick = data.len() < LARGE_MESSAGE && sampler.may_skip();
        let is_published = if is_quick { feed.lock().try_publish(&topic, data.into(), Instant::now)? } else { false };
        if is_published {
            return Ok(());
        }
        let staged = self.stage_if_large(&topic, data)?;
        Box::pin(self.publish_body(topic, staged.as_ref().map_or(data.into(), BodyRef::from), false)).await
    }

    /// As [`publish`](Self::publish), and the topic's last such message also goes to each later subscription, first and once. A
    /// subscription that redials gets it again. Past 256 MiB or 65,536 topics of retained messages, it fails with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) and publishes nothing. If the future is dropped, the message has been published
    /// and retained, or neither.
    pub async fn publish_retained(&self, topic: impl Into<Topic>, data: impl AsRef<[u8]>) -> Result<()> {
        let body = Body::Whole(Bytes::copy_from_slice(data.as_ref()));
        self.publish_body(topic.into(), (&body).into(), true).await
    }

    /// Drops a topic's retained message.
    pub fn forget(&self, topic: impl Into<Topic>) {
        let topic = topic.into();
        self.shared.feed.lock().forget(&topic);
    }

    /// As [`Listener::set_secure_context`].
    pub fn set_secure_context(&self, tls: TlsOptions) -> Result<()> {
        renew_certificates(&self.listener, tls)
    }

    /// Makes the one copy that all subscribers share, with no lock held.
    fn stage_if_large(&self, topic: &Topic, data: &[u8]) -> Result<Option<Body>> {
        let is_large = (LARGE_MESSAGE..=MAX_MESSAGE).contains(&data.len());
        let staging = is_large.then(|| self.shared.feed.lock().staging_for(topic)).flatten();
        staging.map(|staging| BodyRef::from(data).stage(&staging)).transpose()
    }

    /// To all of the topic's subscriptions or, returning false, to none. It also says false once if a loop has kept the
    /// publisher's own tasks from running for 200 ms, so that falling back on [`publish`](Self::publish) lets them run.
    pub fn try_publish(&self, topic: impl Into<Topic>, data: impl AsRef<[u8]>) -> Result<bool> {
        let (topic, data, Shared { feed, pacer, sampler, .. }) = (topic.into(), data.as_ref(), &*self.shared);
        let must_yield = !sampler.may_skip() && pacer.must_refuse(Instant::now());
        if must_yield {
            sampler.look_next();
        }
        if must_yield || data.len() >= LARGE_MESSAGE {
            // A message that can never be published fails here, even when the answer would be false.
            let has_room = feed.lock().has_room(&topic, data.len(), Instant::now())?;
            if must_yield || !has_room {
                return Ok(false);
            }
        }
        let staged = self.stage_if_large(&topic, data)?;
        feed.lock().try_publish(&topic, staged.as_ref().map_or(data.into(), BodyRef::from), Instant::now)
    }

    /// Publishes a copied header and uncopied parts as one message, and returns when the parts are no longer used.
    /// Subscriptions that are not waited for, or are on this host, share one copy. If a slow subscriber timeout is set, a
    /// subscriber that holds it up and stands still for so long is disconnected.
    ///
    /// If the future is dropped, the message goes to all of them or to none, and its regions can be written once it has.
    pub async fn publish_zero_copy(&self, topic: impl Into<Topic>, header: &[u8], parts: &[RegionSlice]) -> Result<()> {
        let (loans, released) = loans_of(parts);
        let body = Body::of_parts([Part::Bytes(Bytes::copy_from_slice(header))].into_iter().chain(loans).collect());
        self.publish_body(topic.into(), (&body).into(), false).await?;
        drop(body);
        released.await.ok();
        Ok(())
    }

    async fn publish_body(&self, topic: Topic, body: BodyRef<'_>, retains: bool) -> Result<()> {
        let (Shared { feed, pacer, .. }, now) = (&*self.shared, Instant::now());
        let waiting = feed.lock().publish(topic, body, retains, now)?;
        let Some(id) = waiting else {
            if pacer.must_yield(now) {
                tokio::task::yield_now().await;
            }
            tokio::task::coop::consume_budget().await;
            return Ok(());
        };
        scopeguard::defer!(feed.lock().withdraw(id, Instant::now()););
        wait(|waker| feed.lock().poll_published(id, waker)).await
    }

    /// The subscriptions that a publish would reach.
    pub fn subscriber_count(&self, topic: impl Into<Topic>) -> usize {
        let topic = topic.into();
        self.shared.feed.lock().subscriber_count(&topic)
    }

    /// The subscriptions that begin and end from now on. A reader that is 1,024 behind is told that it has lagged.
    pub fn subscription_events(&self) -> broadcast::Receiver<SubscriptionEvent> {
        self.shared.events.subscribe()
    }

    /// Its counters for each subscriber.
    pub fn stats(&self) -> Vec<SubscriberStats> {
        self.shared.feed.lock().stats()
    }

    /// Delivers what was published, then closes. Subscribers redial. If it succeeds, every subscriber that lives has been
    /// sent all that it was to get. If the future is dropped, the close goes on.
    ///
    /// It waits for a [`WhenSlow::Wait`](crate::WhenSlow::Wait) subscription as a publish does. A subscriber with no such
    /// subscription is given up after 10 s in which nothing moves, and then the close fails once the others are done.
    pub async fn close(&self) -> Result<()> {
        self.close_with(false).await
    }

    /// As [`close`](Self::close), and the feed is over: subscriptions end, and nobody redials. If the future is dropped,
    /// that goes on too.
    pub async fn end(&self) -> Result<()> {
        self.close_with(true).await
    }

    async fn close_with(&self, is_feed_over: bool) -> Result<()> {
        self.shared.is_feed_over.set(is_feed_over).ok();
        self.background.close(Duration::MAX).await;
        self.shared.close_failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Shared {
    async fn run_until_finishing(&self, closing: Signal) {
        tokio::select! {
            () = closing.wait() => {}
            () = self.pacer.answer() => {}
        }
        wait(|waker| self.feed.lock().poll_close(waker)).await;
        self.finishing.raise();
    }

    async fn serve(self: Arc<Self>, carrier: Carrier, open: Open) {
        let (connection, in_files) = (carrier.link.connection.clone(), carrier.link.shares_memory());
        let id = {
            let mut feed = self.feed.lock();
            if !feed.audience.staging.has_files() {
                feed.audience.staging = connection.engine().open_staging(in_files);
            }
            feed.add_subscriber(connection.remote_address(), Outbox::new(carrier.link.clone()), open.max_bytes)
        };
        let finish = async {
            self.finishing.wait().await;
            self.feed.lock().finish(id, self.is_feed_over.get() == Some(&true));
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = finish => {}
            () = carrier.run(PublisherSession { shared: self.clone(), id }) => {}
            () = self.watch(id, &connection) => {}
        }
    }

    /// Returns when the subscriber is to be disconnected.
    async fn watch(&self, id: SubscriberId, connection: &Connection) {
        loop {
            sleep(wait(|waker| self.feed.lock().poll_check_interval(id, waker)).await).await;
            let progress = connection.shared().lock().measure_progress();
            let link = LinkProgress { count: progress.count, time_to_notice_outage: progress.time_to_notice_outage };
            let finding = self.feed.lock().check(id, link, Instant::now());
            match finding {
                None => {}
                Some(Finding::LongHold) => {
                    let subscriber = connection.remote_address();
                    tracing::warn!(%subscriber, "a subscriber has held up its publisher for 10 s, and is still waited for");
                }
                Some(Finding::GivenUp(error)) => {
                    tracing::warn!(%error, "a subscriber was given up");
                    if self.is_feed_over.initialized() {
                        self.close_failure.set(error).ok();
                    }
                    return;
                }
            }
        }
    }

    fn announce(&self, events: impl IntoIterator<Item = SubscriptionEvent>) {
        for event in events {
            self.events.send(event).ok();
        }
    }
}

struct PublisherSession {
    shared: Arc<Shared>,
    id: SubscriberId,
}

impl Session for PublisherSession {
    fn handle_frames(&self, frames: impl Iterator<Item = Frame>, _: Option<Instant>) -> Result<()> {
        for frame in frames {
            let event = self.shared.feed.lock().handle_frame(self.id, frame, Instant::now())?;
            self.shared.announce(event);
        }
        Ok(())
    }

    fn handle_sent(&self, tickets: &[Ticket]) {
        self.shared.feed.lock().handle_sent(self.id, tickets, Instant::now());
    }

    fn handle_close(&self, _: Option<&Error>) {
        let events = self.shared.feed.lock().handle_close(self.id, Instant::now());
        self.shared.announce(events);
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Publisher({})", self.address())
    }
}
