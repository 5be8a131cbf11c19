//! The manager, its settings and its events.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::state::{Happening, State};
use super::{ActiveEndpoint, Binding, Reactor, Readiness, candidates};
use crate::address::parse_provider;
use crate::memory::{Buffers, PoolSize};
use crate::table::Id;
use crate::{Address, Error, ErrorKind, Result};

const DEFAULT_HEADERS: PoolSize = PoolSize { count: 64, size: 256 };
/// A loop that never waits reads connection events at one poll in this many.
const POLLS_PER_THOROUGH: u32 = 64;

/// Settings for a [`ConnectionManager`]. By default the provider is `auto`, and there are no shared pools.
#[derive(Clone, Debug, Default)]
pub struct Config {
    provider: Option<String>,
    pub(super) shared_send: Option<PoolSize>,
    pub(super) shared_headers: Option<PoolSize>,
    pub(super) shared_receive: Option<PoolSize>,
}

impl Config {
    /// The provider for addresses that name none.
    pub fn provider(self, provider: &str) -> Self {
        Self { provider: Some(provider.into()), ..self }
    }

    /// The shared pool for buffered sends.
    pub fn shared_send_buffers(self, size: PoolSize) -> Self {
        Self { shared_send: Some(size), ..self }
    }

    /// The shared pool for the headers of zero-copy sends.
    pub fn shared_header_buffers(self, size: PoolSize) -> Self {
        Self { shared_headers: Some(size), ..self }
    }

    /// The shared pool for receives. What arrives in it does not say which endpoint it came by.
    pub fn shared_receive_buffers(self, size: PoolSize) -> Self {
        Self { shared_receive: Some(size), ..self }
    }
}

/// What an endpoint can do, and with which buffers. By default it does everything, with pools of its own.
#[derive(Clone, Debug)]
pub struct Parameters {
    pub(super) send: Buffers,
    zero_copy: Buffers,
    pub(super) receive: Buffers,
    pub(super) connect_timeout: Duration,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            send: Buffers::Default,
            zero_copy: Buffers::Default,
            receive: Buffers::Default,
            connect_timeout: Duration::from_secs(10),
        }
    }
}

impl Parameters {
    /// The buffers of its [`SendEndpointBuffered`](super::SendEndpointBuffered), if any.
    pub fn send_buffers(self, send: Buffers) -> Self {
        Self { send, ..self }
    }

    /// The header buffers of its [`SendEndpointZeroCopy`](super::SendEndpointZeroCopy), if any. The default is 64 of
    /// 256 bytes.
    pub fn header_buffers(self, zero_copy: Buffers) -> Self {
        Self { zero_copy, ..self }
    }

    /// The buffers of its [`ReceiveEndpoint`](super::ReceiveEndpoint), if any.
    pub fn receive_buffers(self, receive: Buffers) -> Self {
        Self { receive, ..self }
    }

    /// How long a dial may take. The default is 10 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    pub(super) fn headers(&self) -> Buffers {
        if self.zero_copy == Buffers::Default { Buffers::Own(DEFAULT_HEADERS) } else { self.zero_copy }
    }

    fn check(&self, config: &Config) -> Result<()> {
        self.send.check("send_buffers", config.shared_send)?;
        self.zero_copy.check("header_buffers", config.shared_headers)?;
        self.receive.check("receive_buffers", config.shared_receive)?;
        if [self.send, self.zero_copy, self.receive] == [Buffers::None; 3] {
            return Err(Error::new(ErrorKind::Capability, "with no buffers at all, an endpoint can do nothing"));
        }
        Ok(())
    }
}

/// Something that has happened.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A dialled or accepted endpoint is ready.
    Established(ActiveEndpoint),
    /// A dial has failed, and left nothing behind.
    #[non_exhaustive]
    Refused {
        /// What [`ConnectionManager::connect`] returned.
        endpoint: ActiveEndpoint,
        /// Why.
        error: Error,
    },
    /// An established endpoint has closed. This is its last event.
    #[non_exhaustive]
    Closed {
        /// Which.
        endpoint: ActiveEndpoint,
        /// What failed, unless one of the ends closed it. A peer that died looks like one that closed.
        error: Option<Error>,
        /// The keys of the zero-copy sends that never completed, in order. Their memory is free again.
        pending_keys: Vec<u64>,
    },
    /// A zero-copy send is done with its memory.
    #[non_exhaustive]
    SendCompleted {
        /// Its endpoint.
        endpoint: ActiveEndpoint,
        /// Its key.
        key: u64,
    },
    /// The endpoint failed with [`ErrorKind::NoResources`], and a send has completed since: try again.
    Writable(ActiveEndpoint),
    /// A message has arrived.
    #[non_exhaustive]
    Data {
        /// Its endpoint, unless it came through the shared pool.
        endpoint: Option<ActiveEndpoint>,
        /// The receive buffer itself, which is posted again when the handler returns.
        data: &'a [u8],
        /// The sender's remote completion data, if it gave any.
        remote_data: Option<u64>,
    },
}

pub(super) struct Shared {
    state: Mutex<State>,
    reactor: Arc<Reactor>,
    config: Config,
    polls: AtomicU32,
}

impl Shared {
    pub fn inspect<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.lock())
    }

    /// Wakes the driving thread afterwards, as the change may have left a completion for it.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if std::mem::take(&mut state.is_asleep) {
            self.reactor.bell.ring();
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
        let pools = [config.shared_send, config.shared_headers, config.shared_receive];
        pools.into_iter().flatten().try_for_each(|size| size.check("a shared pool"))?;
        config.provider = config.provider.as_deref().map(parse_provider).transpose()?;
        let state = State::new(config.clone())?;
        Ok(Self(Arc::new(Shared {
            reactor: state.transport.reactor.clone(),
            state: state.into(),
            config,
            polls: 0.into(),
        })))
    }

    fn prepare(&self, address: &Address, parameters: &Parameters) -> Result<Address> {
        parameters.check(&self.0.config)?;
        Ok(address.clone().or_provider(self.0.config.provider.as_deref().unwrap_or("auto")))
    }

    /// Listens, and accepts every caller with these parameters. This blocks while a host name is looked up.
    pub fn listen(&self, address: &Address, parameters: Parameters) -> Result<ListenSocket> {
        let binding = Binding::plan(&self.prepare(address, &parameters)?)?;
        self.0.change(|state| {
            let (sockets, address) = binding.open(&mut state.transport)?;
            let id = sockets.first().copied().unwrap_or(Id(0));
            state.sockets.extend(sockets.into_iter().map(|socket| (socket, (id, parameters.clone()))));
            Ok(ListenSocket { shared: self.0.clone(), id, address })
        })
    }

    /// Dials. [`Event::Established`] or [`Event::Refused`] follows. This blocks while a host name is looked up.
    pub fn connect(&self, address: &Address, parameters: Parameters) -> Result<ActiveEndpoint> {
        let address = self.prepare(address, &parameters)?;
        let connect = || {
            let ways = State::ways(&candidates(&address, None)?)?;
            self.0.change(|state| state.connect(ways, parameters))
        };
        connect().map(|id| self.endpoint(id)).map_err(|error| error.at(&address))
    }

    fn endpoint(&self, id: Id) -> ActiveEndpoint {
        ActiveEndpoint { shared: self.0.clone(), id }
    }

    /// Makes progress once, without blocking, and passes each event to `handle`. Returns how many there were.
    pub fn poll(&self, mut handle: impl FnMut(Event<'_>)) -> usize {
        let mut happenings = Vec::new();
        let thorough = self.0.polls.fetch_add(1, Ordering::Relaxed).is_multiple_of(POLLS_PER_THOROUGH);
        self.0.state.lock().poll(thorough, &mut happenings);
        let count = happenings.len();
        for happening in happenings {
            match happening {
                Happening::Established(id) => handle(Event::Established(self.endpoint(id))),
                Happening::Writable(id) => handle(Event::Writable(self.endpoint(id))),
                Happening::SendCompleted(id, key) => handle(Event::SendCompleted { endpoint: self.endpoint(id), key }),
                Happening::Refused(id, error) => {
                    handle(Event::Refused { endpoint: self.endpoint(id), error });
                    self.0.state.lock().entries.remove(id);
                }
                Happening::Closed(id, error, pending_keys) => {
                    handle(Event::Closed { endpoint: self.endpoint(id), error, pending_keys });
                    self.0.state.lock().entries.remove(id);
                }
                Happening::Data(id, buffer, remote_data) => {
                    let data = buffer.bytes().unwrap_or_default();
                    handle(Event::Data { endpoint: id.map(|id| self.endpoint(id)), data, remote_data });
                    drop(buffer);
                    self.0.change(|state| match id {
                        Some(id) => state.repost(id),
                        None => _ = state.transport.refill_shared(),
                    });
                }
            }
        }
        count
    }

    /// Call this before waiting for the manager's descriptor to be readable. If it returns false, poll again instead.
    pub fn prepare_to_wait(&self) -> bool {
        self.0.polls.store(0, Ordering::Relaxed);
        !self.0.reactor.clear() && self.0.state.lock().prepare_to_wait()
    }

    /// Drives the manager on the current tokio runtime, until the future is dropped.
    pub async fn run(&self, mut handle: impl FnMut(Event<'_>)) -> Result<std::convert::Infallible> {
        let readiness = Readiness::of(&self.0.reactor)?;
        loop {
            if self.poll(&mut handle) == 0 && self.prepare_to_wait() {
                readiness.wait().await?;
            } else {
                tokio::task::coop::consume_budget().await;
            }
        }
    }
}

impl AsFd for ConnectionManager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.reactor.as_fd()
    }
}

/// A listener. Dropping it stops it, and closes the endpoints that it accepted.
pub struct ListenSocket {
    shared: Arc<Shared>,
    id: Id,
    address: Address,
}

impl ListenSocket {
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
