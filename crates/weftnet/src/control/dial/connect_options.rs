use std::time::Duration;

use super::retry::Schedule;
use crate::ConnectionOptions;

/// The default for [`ConnectOptions::timeout`].
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Settings for dialling.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) connection: ConnectionOptions,
    timeout: Duration,
    retry: bool,
    pub(super) local_host: Option<String>,
    pub(super) pinned_host: Option<String>,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        ConnectionOptions::default().into()
    }
}

impl From<ConnectionOptions> for ConnectOptions {
    fn from(connection: ConnectionOptions) -> Self {
        Self { connection, timeout: DIAL_TIMEOUT, retry: false, local_host: None, pinned_host: None }
    }
}

impl ConnectOptions {
    /// How long it may take in all. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether to keep trying until the timeout, with backoff, while the name is unknown or the address is refused,
    /// unreachable or silent. A listener's own refusal is final.
    pub fn retry(self, retry: bool) -> Self {
        Self { retry, ..self }
    }

    /// The address of the local interface to leave by.
    pub fn local_host(self, host: &str) -> Self {
        Self { local_host: Some(host.into()), ..self }
    }

    /// Dials only this one of the first rail's IP addresses. A certificate must still have the rail's name.
    #[doc(hidden)]
    pub fn pinned_to(self, host: &str) -> Self {
        Self { pinned_host: Some(host.into()), ..self }
    }

    pub(crate) fn with_connection(self, connection: ConnectionOptions) -> Self {
        Self { connection, ..self }
    }

    pub(crate) fn schedule(&self) -> Schedule {
        Schedule { timeout: self.timeout, retries: self.retry, peer_timeout: self.connection.effective_peer_timeout() }
    }
}
