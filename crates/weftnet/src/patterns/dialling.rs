//! Keeps a client's servers, or a subscriber's publishers, connected: the tasks that look names up, dial, and dial again.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce, broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::background::{Background, CLOSE_TIME, Signal, current_runtime};
use super::carrier::{Carrier, Opening, Session};
use super::peer_table::{Destination, EntryKey, PeerOwner, PeerStatus, PeerTable, Retirement};
use crate::channels::{FrameLimit, Open, Outbox};
use crate::control::{Backoff, DIAL_TIMEOUT, look_up, timeout_while_running};
use crate::error::{check_range, closed};
use crate::protocol::Pattern;
use crate::{Address, ConnectOptions, Error, Manager, Result, TlsOptions, ToAddresses};

const MOST_ENTRIES: usize = 1 << 16;
const EVENTS_KEPT: usize = 1024;
const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);
/// Hundreds of peers can fail at once, and one lookup serves them all.
const SHORTEST_LOOKUP_INTERVAL: Duration = Duration::from_secs(1);
/// How long the peers of a new list get to answer, before [`Dialler::new_peers_tried`] goes on without them.
pub const FIRST_DIALS_TIME: Duration = Duration::from_millis(250);

/// What has become of a client's server, or of a subscriber's publisher.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// It has connected.
    Connected(Address),
    /// Its connection is lost or closing, or it has been left out.
    Disconnected(Address),
    /// A dial or a lookup has failed, for another reason than the last. With nobody to receive this, a refusal such as
    /// [`Auth`](crate::ErrorKind::Auth) is logged as a warning.
    DialFailed(Error),
}

/// The end of a pattern that dials.
pub trait DiallingEnd: PeerOwner + Send + Sync + 'static {
    type Session: Session;
    const PATTERN: Pattern;
    const FRAME_LIMIT: FrameLimit;

    /// The session sets `retired` when its connection takes nothing new.
    fn add_session(
        self: &Arc<Self>,
        peer: &Self::State,
        address: &Address,
        outbox: Outbox,
        open: Open,
        retired: Arc<SetOnce<Retirement>>,
    ) -> Result<Self::Session>;
    fn handle_dial_error(&self, _error: &Error) {}
    /// Keeps its timers, and is ready when `closing` has been raised and the connections may close.
    fn run(&self, closing: Signal) -> impl Future<Output = ()> + Send;
    /// Has each session close after what waits to be sent.
    fn finish_sessions(&self);
    /// Nothing more will happen: it has closed, its feed is over, or its runtime has stopped.
    fn handle_tasks_ended(&self);
}

pub fn list_of(peers: impl IntoIterator<Item = impl ToAddresses>) -> Result<Vec<Vec<Address>>> {
    let list = peers.into_iter().map(|rails| rails.to_addresses()).collect::<Result<Vec<_>>>()?;
    check_range("the number of peers", list.len(), 0, MOST_ENTRIES)?;
    let check = |rails: &Vec<_>| check_range("the number of addresses", rails.len(), 1, crate::protocol::MAX_RAILS);
    list.iter().try_for_each(check)?;
    Ok(list)
}

/// A first lookup or dial, until it has ended. The default is for the addresses that a later lookup finds, which nobody waits for.
#[derive(Clone, Default)]
struct FirstAttempt {
    /// Until when it may take, and whether it tries again. The user sets those for the attempts that `connect` waits for.
    terms: Option<(Instant, bool)>,
    _under_way: Option<watch::Receiver<()>>,
}

pub struct Dialler<E: DiallingEnd> {
    pub end: Arc<E>,
    pub events: broadcast::Sender<PeerEvent>,
    manager: Manager,
    runtime: Handle,
    opening: Opening,
    options: Mutex<ConnectOptions>,
    table: Mutex<PeerTable<E>>,
    /// The tasks of the connections. A connection outlives the destination that has dialled it, if its peer has another.
    carriers: Mutex<JoinSet<()>>,
    /// Each first attempt that is under way holds a receiver.
    first_attempts: watch::Sender<()>,
    listed_at: Mutex<Instant>,
    last_error: Mutex<Option<Error>>,
    connected: Signal,
    feed_over: Signal,
}

impl<E: DiallingEnd> Dialler<E> {
    /// Returns once one peer is connected, and fails once the first dial of each has. With `expands_names`, a host name stands for
    /// all of its addresses.
    pub async fn connect(
        end: Arc<E>,
        manager: &Manager,
        list: Vec<Vec<Address>>,
        expands_names: bool,
        mut options: ConnectOptions,
    ) -> Result<(Arc<Self>, Background)> {
        check_range("the number of peers", list.len(), 1, MOST_ENTRIES)?;
        let (runtime, schedule) = (current_runtime()?, options.schedule());
        let dialler = Arc::new(Self {
            opening: Opening::new(&mut options.connection, E::PATTERN, E::FRAME_LIMIT)?,
            table: PeerTable::new(end.clone()).into(),
            end,
            events: broadcast::Sender::new(EVENTS_KEPT),
            manager: manager.clone(),
            runtime: runtime.clone(),
            options: options.into(),
            carriers: Mutex::default(),
            first_attempts: watch::Sender::new(()),
            listed_at: Instant::now().into(),
            last_error: Mutex::default(),
            connected: Signal::default(),
            feed_over: Signal::default(),
        });
        // A timeout of centuries would not fit an `Instant`.
        let deadline = Instant::now() + schedule.timeout.min(Duration::from_secs(u32::MAX.into()));
        dialler.apply(list, expands_names, Some((deadline, schedule.retries)));
        let background = Background::spawn(runtime, CLOSE_TIME, |closing| dialler.clone().supervise(closing));
        tokio::select! {
            biased;
            () = dialler.connected.wait() => {}
            () = dialler.first_attempts.closed() => {
                return Err(dialler.last_error.lock().take().unwrap_or_else(|| closed("the manager is closed")));
            }
        }
        Ok((dialler, background))
    }

    /// Dropping the future ends every task, even before the first poll.
    fn supervise(self: Arc<Self>, closing: Signal) -> impl Future<Output = ()> + Send {
        let dialler = scopeguard::guard(self, |dialler| {
            dialler.table.lock().stop();
            dialler.carriers.lock().abort_all();
            dialler.end.handle_tasks_ended();
        });
        async move {
            let close_with_manager = async {
                dialler.manager.closing().await;
                closing.raise();
                std::future::pending().await
            };
            tokio::select! {
                () = dialler.end.run(closing.clone()) => {}
                () = dialler.feed_over.wait() => {}
                () = close_with_manager => {}
            }
            dialler.table.lock().stop();
            dialler.end.finish_sessions();
            let carriers = std::mem::take(&mut *dialler.carriers.lock());
            carriers.join_all().await;
        }
    }

    pub fn set_peers(self: &Arc<Self>, list: Vec<Vec<Address>>) {
        self.apply(list, true, None);
        *self.listed_at.lock() = Instant::now();
    }

    pub fn peers(&self) -> Vec<PeerStatus<E::State>> {
        self.table.lock().statuses()
    }

    pub fn set_secure_context(&self, tls: TlsOptions) -> Result<()> {
        let mut options = self.options.lock();
        options.connection = options.connection.renewed(tls)?;
        Ok(())
    }

    /// Returns when the peers of the last list have all been dialled once, or after a moment.
    pub async fn new_peers_tried(&self) {
        let deadline = *self.listed_at.lock() + FIRST_DIALS_TIME;
        timeout_at(deadline, self.first_attempts.closed()).await.ok();
    }

    fn apply(self: &Arc<Self>, list: Vec<Vec<Address>>, expands_names: bool, terms: Option<(Instant, bool)>) {
        let keys = list.into_iter().map(|rails| EntryKey::new(rails, expands_names));
        let mut table = self.table.lock();
        for (key, failed) in table.set_entries(keys.collect()) {
            let first = FirstAttempt { terms, _under_way: Some(self.first_attempts.subscribe()) };
            if key.is_name {
                let task = self.runtime.spawn(self.clone().watch_name(key.clone(), failed, first));
                table.set_lookup_task(&key, task.abort_handle());
            } else {
                self.set_hosts(&mut table, &key, vec![key.rails[0].host().into()], &first);
            }
        }
        self.check_feed_over(&table);
    }

    fn set_hosts(self: &Arc<Self>, table: &mut PeerTable<E>, key: &EntryKey, hosts: Vec<String>, first: &FirstAttempt) {
        table.set_hosts(key, hosts, |destination| {
            self.runtime.spawn(self.clone().keep_connected(destination, first.clone())).abort_handle()
        });
    }

    fn check_feed_over(&self, table: &PeerTable<E>) {
        if table.have_all_ended() {
            self.feed_over.raise();
        }
    }

    fn options_for(&self, first: Option<&FirstAttempt>) -> ConnectOptions {
        let options = self.options.lock().clone();
        match first.and_then(|first| first.terms) {
            Some((deadline, retries)) => {
                // Whole milliseconds, so that an error states the timeout that the user gave.
                let left = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
                options.retry(retries).timeout(Duration::from_millis(left as u64))
            }
            None => options.retry(false).timeout(DIAL_TIMEOUT),
        }
    }

    async fn watch_name(self: Arc<Self>, key: EntryKey, failed: Arc<Notify>, first: FirstAttempt) {
        let (mut first, mut reported) = (Some(first), None);
        loop {
            let began = Instant::now();
            let attempt = first.take().unwrap_or_default();
            match look_up(key.rails[0].clone(), self.options_for(Some(&attempt))).await {
                Ok(hosts) => {
                    let mut table = self.table.lock();
                    self.set_hosts(&mut table, &key, hosts, &attempt);
                    self.check_feed_over(&table);
                    reported = None;
                }
                Err(error) => {
                    self.table.lock().handle_lookup_error(&key, &error);
                    self.report(error, &mut reported);
                }
            }
            drop(attempt);
            sleep_until(began + SHORTEST_LOOKUP_INTERVAL).await;
            timeout_at(began + LOOKUP_INTERVAL, failed.notified()).await.ok();
        }
    }

    async fn keep_connected(self: Arc<Self>, destination: Destination, first: FirstAttempt) {
        let (mut first, mut backoff, mut reported) = (Some(first), Backoff::default(), None);
        loop {
            match self.dial(&destination, self.options_for(first.as_ref())).await {
                Ok(None) => return,
                Ok(Some(released)) => {
                    (first, backoff, reported) = (None, Backoff::default(), None);
                    released.wait().await;
                }
                Err(error) => {
                    self.table.lock().handle_dial_error(&destination, &error);
                    self.report(error, &mut reported);
                    first = None;
                }
            }
            sleep(backoff.next_wait()).await;
            if !self.table.lock().is_wanted(&destination) {
                return;
            }
        }
    }

    fn report(&self, error: Error, reported: &mut Option<String>) {
        self.end.handle_dial_error(&error);
        *self.last_error.lock() = Some(error.clone());
        let reason = error.to_string();
        if !self.connected.is_raised() || reported.as_ref() == Some(&reason) {
            return;
        }
        let is_received = self.events.send(PeerEvent::DialFailed(error.clone())).is_ok();
        // Nobody awaits a redial, and a refusal such as that of another version lasts until a person acts.
        if !is_received && error.is_refusal() {
            tracing::warn!(%error, "a peer refuses to be dialled");
        }
        *reported = (is_received || error.is_refusal()).then_some(reason);
    }

    /// Returns the signal that the peer's connection has retired, or `None` if the destination is not to be dialled again.
    async fn dial(self: &Arc<Self>, destination: &Destination, options: ConnectOptions) -> Result<Option<Signal>> {
        let Destination { entry, host } = destination;
        let (schedule, options) = (options.schedule(), if entry.is_name { options.pinned_to(host) } else { options });
        let connection = self.manager.connect(&entry.rails[..], options).await?;
        let peer = connection.remote_address().clone();
        // The peer's library answers a dial even while its user is stuck.
        let opened = timeout_while_running(schedule.timeout, self.opening.open(connection)).await;
        let (carrier, open) = opened.unwrap_or(Err(schedule.deadline_error(None))).map_err(|error| error.at(&peer))?;
        self.adopt(destination, carrier, open)
    }

    /// A connection that is not needed is dropped, which closes it.
    fn adopt(self: &Arc<Self>, destination: &Destination, carrier: Carrier, open: Open) -> Result<Option<Signal>> {
        let (connection, mut table) = (carrier.link.connection.clone(), self.table.lock());
        let Some((id, peer)) = table.identify(destination, connection.shared().description.listener) else {
            return Ok(None);
        };
        if let Some(in_use) = &peer.connection {
            return Ok(Some(in_use.released.clone()));
        }
        let (address, retired) = (connection.remote_address().clone(), Arc::<SetOnce<Retirement>>::default());
        let session =
            self.end.add_session(&peer.state, &address, Outbox::new(carrier.link.clone()), open, retired.clone());
        let running = carrier.run(session.inspect_err(|_| connection.destroy())?);
        let released = peer.handle_connection(&address, retired.clone());
        self.connected.raise();
        self.events.send(PeerEvent::Connected(address.clone())).ok();
        let dialler = self.clone();
        let release = async move {
            let retirement = retired.wait().await;
            let mut table = dialler.table.lock();
            table.handle_retired(id, retirement);
            dialler.events.send(PeerEvent::Disconnected(address)).ok();
            dialler.check_feed_over(&table);
        };
        let mut carriers = self.carriers.lock();
        while carriers.try_join_next().is_some() {}
        carriers.spawn(async move { _ = tokio::join!(running, release) });
        Ok(Some(released))
    }
}
