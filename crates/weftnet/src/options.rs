//! The options of managers and connections, with their defaults and limits.

use std::time::Duration;

use crate::address::parse_provider;
use crate::error::{check_range, incapable};
use crate::link::Devices;
use crate::memory::{Buffers, PoolSize};
use crate::protocol::{FRAME_OVERHEAD, MAX_CONTROL_FRAME, MAX_MESSAGE, MAX_METADATA, Pattern, Secret};
use crate::tls::{Tls, TlsMode};
use crate::{Address, Error, ErrorKind, Result, TlsOptions};

/// The most that a hello can say, which is 49 days.
const LONGEST_TIMEOUT: Duration = Duration::from_millis(u32::MAX as u64);

/// How long a thread goes on polling while it finds nothing.
#[derive(Clone, Copy, Debug)]
pub struct SpinBudget {
    pub usual: Duration,
    /// For large pages and writes, which show nothing until they are through, and for a peer that has to wake.
    pub longest: Duration,
}

impl SpinBudget {
    pub fn at_most(longest: Duration) -> Self {
        Self { usual: longest, longest }
    }
}

/// Settings for everything that one manager opens.
#[derive(Clone, Debug)]
#[must_use]
pub struct ManagerOptions {
    pub(crate) provider: String,
    pub(crate) devices: Devices,
    pub(crate) spin: SpinBudget,
    pub(crate) shared_send: Option<PoolSize>,
    pub(crate) shared_receive: Option<PoolSize>,
    pub(crate) registration_cache_bytes: usize,
    pub(crate) runtime_has_io: bool,
}

impl Default for ManagerOptions {
    fn default() -> Self {
        Self {
            provider: "auto".into(),
            devices: Devices::default(),
            spin: SpinBudget { usual: Duration::from_micros(200), longest: Duration::from_millis(1) },
            shared_send: None,
            shared_receive: None,
            registration_cache_bytes: 1 << 30,
            runtime_has_io: false,
        }
    }
}

impl ManagerOptions {
    /// Gives the manager's provider to the addresses that name none.
    pub(crate) fn with_provider(&self, addresses: Vec<Address>) -> Vec<Address> {
        addresses.into_iter().map(|address| address.or_provider(&self.provider)).collect()
    }

    /// The provider for addresses that name none. The default, `auto`, is verbs where both ends have it, else shared
    /// memory on one host, else efa or cxi, else tcp.
    pub fn provider(self, provider: &str) -> Self {
        Self { provider: provider.into(), ..self }
    }

    /// Uses only these devices, named as `weftnet info` lists them, for verbs and the connectionless providers. With an
    /// unknown one, listening and dialling fail with [`NoProvider`](crate::ErrorKind::NoProvider).
    pub fn devices(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { devices: Devices::named(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// The longest that a waiting task polls before it sleeps. Zero never spins. By default it is mostly 200 µs, and
    /// at most 1 ms.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin: SpinBudget::at_most(spin), ..self }
    }

    /// Says that each tokio runtime that waits on this manager has I/O enabled, as that of `#[tokio::main]` has. The runtime
    /// then sleeps on the network itself, so a message that follows a pause wakes one thread and not two.
    ///
    /// It is off by default because tokio cannot be asked. On a runtime without I/O, tokio panics once. That panic is caught, but
    /// the program's panic hook sees it.
    pub fn runtime_has_io(self, runtime_has_io: bool) -> Self {
        Self { runtime_has_io, ..self }
    }

    /// The pool that connections with [`Buffers::Shared`] send from. Each may hold a quarter of it.
    pub fn shared_send_buffers(self, size: PoolSize) -> Self {
        Self { shared_send: Some(size), ..self }
    }

    /// The pool that connections with [`Buffers::Shared`] receive into. Each device gets one.
    pub fn shared_receive_buffers(self, size: PoolSize) -> Self {
        Self { shared_receive: Some(size), ..self }
    }

    /// Idle registrations are dropped, least recently used first, beyond this. The default is 1 GiB.
    pub fn registration_cache_bytes(self, registration_cache_bytes: usize) -> Self {
        Self { registration_cache_bytes, ..self }
    }

    #[doc(hidden)]
    pub fn checked(self) -> Result<Self> {
        self.shared_send.map_or(Ok(()), |size| size.check("`shared_send_buffers`"))?;
        self.shared_receive.map_or(Ok(()), |size| size.check("`shared_receive_buffers`"))?;
        Ok(Self { provider: parse_provider(&self.provider)?, ..self })
    }
}

/// What is on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// The weftnet protocol.
    #[default]
    Messages,
    /// One send is one libfabric message and nothing else is on the wire, to talk to any `FI_EP_MSG` program.
    Raw,
}

/// Settings for one end of a connection. The two ends' sizes need not match.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionOptions {
    pub(crate) protocol: Protocol,
    pub(crate) pattern: Pattern,
    pub(crate) send: Buffers,
    pub(crate) receive: Buffers,
    pub(crate) window: usize,
    pub(crate) max_message: usize,
    /// `None` until it is set.
    peer_timeout: Option<Duration>,
    resume_timeout: Duration,
    pub(crate) secret: Option<Secret>,
    pub(crate) tls: Option<Tls>,
    pub(crate) metadata: Vec<u8>,
    pub(crate) keeps_regions_open: bool,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            protocol: Protocol::Messages,
            pattern: Pattern::Plain,
            send: Buffers::Default,
            receive: Buffers::Default,
            window: 4 << 20,
            max_message: 64 << 20,
            peer_timeout: None,
            resume_timeout: Duration::ZERO,
            secret: None,
            tls: None,
            metadata: Vec::new(),
            keeps_regions_open: false,
        }
    }
}

impl ConnectionOptions {
    /// What is on the wire.
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// The buffers to send from. [`Buffers::None`] makes this end receive-only.
    pub fn send_buffers(self, send: Buffers) -> Self {
        Self { send, ..self }
    }

    /// The buffers to receive into. [`Buffers::None`] makes this end send-only.
    pub fn receive_buffers(self, receive: Buffers) -> Self {
        Self { receive, ..self }
    }

    /// How much the peer may send that has not been read. One larger message is let in when nothing else waits. The
    /// default is 4 MiB. For calls and topics, `docs/limits.md` says what it bounds.
    pub fn receive_window_bytes(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// The largest message accepted, up to 2 GiB. The default is 64 MiB.
    pub fn max_message_size(self, max_message: usize) -> Self {
        Self { max_message, ..self }
    }

    /// A peer that is silent for this long is lost. The default is 10 s, and zero turns it off.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long the connection outlives its last rail while the dialler dials again. Calls wait meanwhile, and nothing is
    /// lost, repeated or reordered. The lower of the two ends' values holds, and the default is zero.
    ///
    /// A lost rail beside a live one is redialled whatever this is. Both need the peer's listener to be still open.
    pub fn resume_timeout(self, resume_timeout: Duration) -> Self {
        Self { resume_timeout, ..self }
    }

    /// Both ends prove that they hold this before anything else passes. Without [`tls`](Self::tls), nothing is encrypted.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Some(Secret(secret.as_ref().into())), ..self }
    }

    /// Seals everything after the greeting with TLS 1.3 keys, metadata and remote memory included. Both ends must set it,
    /// or the dial fails with [`ErrorKind::Auth`], as does a certificate that does not verify. A `secret` must match too.
    pub fn tls(self, tls: TlsOptions) -> Self {
        Self { tls: Some(Tls::new(&tls)), ..self }
    }

    /// Up to 4 KiB for the peer to see.
    pub fn metadata(self, metadata: impl Into<Vec<u8>>) -> Self {
        Self { metadata: metadata.into(), ..self }
    }

    /// On verbs, keeps a region that [`recv_into`](crate::Connection::recv_into) has used registered, so that later messages
    /// into it register nothing. The peer then holds a key that can write the whole region at any time. So this applies only to a
    /// region on which you have called the unsafe [`Region::trust_peers`](crate::Region::trust_peers). For any other region,
    /// and by default, a key covers one message and ends with it.
    pub fn keep_regions_open(self, keeps_regions_open: bool) -> Self {
        Self { keeps_regions_open, ..self }
    }

    #[doc(hidden)]
    pub fn pattern(self, pattern: Pattern) -> Self {
        Self { pattern, ..self }
    }

    /// These options with renewed certificates. Fails if a part cannot be used.
    #[doc(hidden)]
    pub fn renewed(&self, parts: TlsOptions) -> Result<Self> {
        Ok(Self { tls: Some(Tls::renewed(self.tls.as_ref(), parts)?), ..self.clone() })
    }

    /// A subscription counts a small message without its record's header. With twice the window, a default one is full before its
    /// connection is, so that its messages are packed where they are sent from.
    pub(crate) fn effective_window(&self) -> usize {
        if self.pattern == Pattern::Topics { MAX_MESSAGE.min(2 * self.window) } else { self.window }
    }

    /// For calls and topics, the option limits a value or a publication. Their frames may be larger, and their rules check the option.
    pub(crate) fn effective_max_message(&self) -> usize {
        match self.pattern {
            Pattern::Plain => self.max_message,
            _ => MAX_CONTROL_FRAME.max(self.max_message + FRAME_OVERHEAD),
        }
    }

    /// `None` if a silent peer is never given up.
    pub(crate) fn effective_peer_timeout(&self) -> Option<Duration> {
        Some(self.peer_timeout.unwrap_or(Duration::from_secs(10)))
            .filter(|timeout| !timeout.is_zero() && *timeout <= LONGEST_TIMEOUT)
    }

    /// `None` if the connection ends with its last rail.
    pub(crate) fn effective_resume_timeout(&self) -> Option<Duration> {
        Some(self.resume_timeout.min(LONGEST_TIMEOUT)).filter(|timeout| !timeout.is_zero())
    }

    /// Refuses what cannot work, before anything is opened.
    pub(crate) fn check(&self, manager: &ManagerOptions, rails: usize) -> Result<()> {
        check_range("the number of addresses", rails, 1, crate::protocol::MAX_RAILS)?;
        check_range("`receive_window_bytes`", self.window, 1, MAX_MESSAGE)?;
        check_range("`max_message_size`", self.max_message, 0, MAX_MESSAGE)?;
        check_range("the length of metadata", self.metadata.len(), 0, MAX_METADATA)?;
        self.secret
            .as_ref()
            .map_or(Ok(()), |secret| check_range("the length of secret", secret.0.len(), 1, 1 << 20))?;
        self.send.check("`send_buffers`", manager.shared_send)?;
        self.receive.check("`receive_buffers`", manager.shared_receive)?;
        if (self.send, self.receive) == (Buffers::None, Buffers::None) {
            return Err(incapable("with neither send nor receive buffers, a connection can do nothing"));
        }
        let needs_protocol = [
            (self.receive == Buffers::Shared, "shared receive buffers, as they cannot tell senders apart"),
            (self.peer_timeout.is_some_and(|timeout| !timeout.is_zero()), "heartbeats, so `peer_timeout` must be 0"),
            (!self.resume_timeout.is_zero(), "resuming, so `resume_timeout` must be 0"),
            (self.secret.is_some(), "secret"),
            (self.tls.is_some(), "tls"),
            (!self.metadata.is_empty(), "metadata"),
            (rails > 1, "rails"),
        ];
        if let Some((_, what)) = needs_protocol.iter().find(|(is_asked, _)| *is_asked && self.protocol == Protocol::Raw)
        {
            return Err(incapable(&format!("a raw connection has no {what}")));
        }
        if self.secret.is_none() && self.tls.as_ref().is_some_and(|tls| tls.mode == TlsMode::Anonymous) {
            let cause = "tls with no certificates needs a secret, or someone in the middle could read everything";
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        Ok(())
    }
}
