//! The manager and its listeners.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};

use super::dropped::DroppedBuffers;
use super::state::{QueuedEvent, State};
use super::{ActiveEndpoint, Config, Event, Parameters};
use crate::address::parse_provider;
use crate::link::{Candidate, Devices, LinkRequest, ListenPlan, Queue, candidates};
use crate::platform::{Reactor, Readiness};
use crate::table::Id;
use crate::{Address, Result};

const NO_ENDPOINT: u64 = u64::MAX;

pub(super) struct Shared {
    state: Mutex<State>,
    reactor: Arc<Reactor>,
    descriptor: Arc<OwnedFd>,
    pub dropped: Arc<DroppedBuffers>,
    config: Config,
    /// The endpoint whose lone message has been handled, or [`NO_ENDPOINT`]. Its buffer is posted at the next poll, so that a
    /// reply does not wait for that.
    unposted: AtomicU64,
}

impl Shared {
    pub fn inspect<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.lock())
    }

    /// For the driving thread. It posts what it has put off.
    fn lock_to_drive(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let unposted = self.unposted.load(Relaxed);
        if unposted != NO_ENDPOINT {
            state.post_receives(Id(self.unposted.swap(NO_ENDPOINT, Relaxed)));
        }
        state
    }

    fn post_receives(&self, id: Option<Id>, may_put_off: bool) {
        match id {
            None => self.change(|state| state.queue.post_shared_receives()),
            Some(id) if may_put_off => {
                let earlier = self.unposted.swap(id.0, Relaxed);
                if earlier != NO_ENDPOINT {
                    self.post_receives(Some(Id(earlier)), false);
                }
            }
            Some(id) => self.change(|state| state.post_receives(id)),
        }
    }

    /// Wakes the driving thread afterwards, as the change may have left a completion for it.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if state.is_asleep {
            state.is_asleep = false;
            self.reactor.wake();
        }
        result
    }
}

/// Opens listeners and endpoints, and reports their [`Event`]s. Clones are handles to the same manager.
///
/// Everything closes when the last handle to the manager, or to any of its sockets and endpoints, is dropped.
#[derive(Clone)]
pub struct ConnectionManager(Arc<Shared>);

impl ConnectionManager {
    /// A manager with nothing open. Devices are opened as they are first used.
    pub fn new(mut config: Config) -> Result<Self> {
        config.check()?;
        config.provider = config.provider.as_deref().map(parse_provider).transpose()?;
        let reactor = Arc::new(Reactor::new()?);
        let state = State::new(&config, reactor.clone())?;
        Ok(Self(Arc::new(Shared {
            descriptor: reactor.descriptor()?,
            reactor,
            dropped: state.dropped.clone(),
            state: state.into(),
            unposted: NO_ENDPOINT.into(),
            config,
        })))
    }

    fn prepare(&self, address: &Address, parameters: &Parameters) -> Result<Address> {
        parameters.check(&self.0.config)?;
        Ok(address.clone().or_provider(self.0.config.provider.as_deref().unwrap_or("auto")))
    }

    /// Listens, and accepts every caller with these parameters. This blocks while a host name is looked up.
    pub fn listen(&self, address: &Address, parameters: Parameters) -> Result<ListenSocket> {
        let plan = ListenPlan::resolve(&self.prepare(address, &parameters)?, true, &Devices::default())?;
        self.0.change(|state| {
            let (sockets, address) = state.queue.listen(plan, 0)?;
            let id = sockets.first().copied().unwrap_or(Id(0));
            state.sockets.extend(sockets.into_iter().map(|socket| (socket, (id, parameters.clone()))));
            Ok(ListenSocket { shared: self.0.clone(), id, address })
        })
    }

    /// Dials. [`Event::Established`] or [`Event::Refused`] follows. This blocks while a host name is looked up.
    pub fn connect(&self, address: &Address, parameters: Parameters) -> Result<ActiveEndpoint> {
        let address = self.prepare(address, &parameters)?;
        let connect = || {
            let routes = find_routes(&candidates(&address, None)?)?;
            self.0.change(|state| state.connect(routes, parameters))
        };
        connect().map(|id| self.endpoint(id)).map_err(|error| error.at(&address))
    }

    fn endpoint(&self, id: Id) -> ActiveEndpoint {
        ActiveEndpoint { shared: self.0.clone(), id }
    }

    /// Makes progress once, without blocking, and passes each event to `handle`. Returns how many there were. If
    /// `handle` panics, the events after that one come at the next call.
    pub fn poll(&self, mut handle: impl FnMut(Event<'_>)) -> usize {
        let mut events = scopeguard::guard(VecDeque::new(), |rest| {
            if !rest.is_empty() {
                self.0.change(|state| state.unhandled.extend(rest));
            }
        });
        self.0.lock_to_drive().poll(&mut events);
        let count = events.len();
        while let Some(event) = events.pop_front() {
            self.report(event, count == 1, &mut handle);
        }
        count
    }

    /// What must follow an event is done by a guard, and so even if the handler panics.
    fn report(&self, event: QueuedEvent, is_lone: bool, handle: &mut impl FnMut(Event<'_>)) {
        let forget = |id| drop(self.0.state.lock().entries.remove(id));
        match event {
            QueuedEvent::Established(id) => handle(Event::Established(self.endpoint(id))),
            QueuedEvent::Writable(id) => handle(Event::Writable(self.endpoint(id))),
            QueuedEvent::SendCompleted(id, key) => handle(Event::SendCompleted { endpoint: self.endpoint(id), key }),
            QueuedEvent::Failed(id, error) => handle(Event::Failed { endpoint: id.map(|id| self.endpoint(id)), error }),
            QueuedEvent::Refused(id, error) => {
                let _forget = scopeguard::guard(id, forget);
                handle(Event::Refused { endpoint: self.endpoint(id), error });
            }
            QueuedEvent::Closed { id, error, pending_keys, unfinished_sends } => {
                let _forget = scopeguard::guard(id, forget);
                handle(Event::Closed { endpoint: self.endpoint(id), error, pending_keys, unfinished_sends });
            }
            QueuedEvent::Data(id, buffer, remote_data) => {
                let buffer = scopeguard::guard(buffer, |buffer| {
                    drop(buffer);
                    self.0.post_receives(id, is_lone);
                });
                let data = &buffer[..];
                handle(Event::Data { endpoint: id.map(|id| self.endpoint(id)), data, remote_data });
            }
        }
    }

    /// Call this before waiting for the manager's descriptor to be readable. If it returns false, poll again instead.
    pub fn prepare_to_wait(&self) -> bool {
        let was_woken = self.0.reactor.clear();
        let mut state = self.0.lock_to_drive();
        state.schedule.require_full_poll();
        if was_woken { false } else { state.prepare_to_wait() }
    }

    /// Drives the manager on the current tokio runtime, until the future is dropped. That loses no event.
    pub async fn run(&self, mut handle: impl FnMut(Event<'_>)) -> Result<std::convert::Infallible> {
        let readiness = Readiness::of(self)?;
        loop {
            let handled = self.poll(&mut handle);
            let may_wait = if handled == 0 { self.prepare_to_wait() } else { false };
            if may_wait {
                readiness.wait().await?;
            } else {
                tokio::task::coop::consume_budget().await;
            }
        }
    }
}

/// The routes that exist, or if none does, why the last does not. This blocks, so it is called with no lock.
fn find_routes(candidates: &[Candidate]) -> Result<Vec<LinkRequest>> {
    let (found, failed): (Vec<_>, Vec<_>) =
        candidates.iter().map(|candidate| candidate.find_route(&Devices::default())).partition(Result::is_ok);
    if found.is_empty() { failed.into_iter().rev().collect() } else { found.into_iter().collect() }
}

impl AsFd for ConnectionManager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor.as_fd()
    }
}

/// A listener. Dropping it stops it, and closes the endpoints that it accepted.
pub struct ListenSocket {
    shared: Arc<Shared>,
    id: Id,
    address: Address,
}

/// Names a [`ListenSocket`] among those of its manager. None is ever mistaken for a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenSocketId(pub(super) Id);

impl ListenSocket {
    /// What [`ActiveEndpoint::accepted_by`] gives for its endpoints.
    pub fn id(&self) -> ListenSocketId {
        ListenSocketId(self.id)
    }

    /// Where it listens. The provider is `auto` if it takes both verbs and tcp callers.
    pub fn address(&self) -> &Address {
        &self.address
    }
}

impl Drop for ListenSocket {
    fn drop(&mut self) {
        self.shared.change(|state| state.close_listener(self.id));
    }
}

impl fmt::Debug for ConnectionManager {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("ConnectionManager").field(&self.0.config).finish()
    }
}

impl fmt::Debug for ListenSocket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "ListenSocket({})", self.address)
    }
}
