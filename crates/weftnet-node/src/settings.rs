//! Options, from JavaScript's objects to the crate's builders.

use napi::bindgen_prelude::{Buffer, Either};
use napi::{Env, Result};
use napi_derive::napi;
use std::time::Duration;
use weftnet::internals::Pattern;
use weftnet::{Buffers, ConnectOptions, ConnectionOptions, ManagerOptions, Protocol, TlsOptions};

use crate::values::OrThrow;

#[napi(object)]
#[derive(Clone, Copy)]
pub struct PoolSize {
    pub count: f64,
    pub size: f64,
}

impl From<PoolSize> for weftnet::PoolSize {
    fn from(size: PoolSize) -> Self {
        Self { count: size.count as usize, size: size.size as usize }
    }
}

fn milliseconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count / 1e3).unwrap_or(Duration::MAX)
}

/// Applies a builder method if the option was given.
fn with<O, T>(options: O, value: Option<T>, set: impl Fn(O, T) -> O) -> O {
    value.into_iter().fold(options, set)
}

#[napi(object)]
pub struct ManagerSettings {
    pub provider: Option<String>,
    pub devices: Option<Vec<String>>,
    pub spin_microseconds: Option<f64>,
    pub shared_send_buffers: Option<PoolSize>,
    pub shared_receive_buffers: Option<PoolSize>,
    pub registration_cache_bytes: Option<f64>,
}

impl From<ManagerSettings> for ManagerOptions {
    fn from(given: ManagerSettings) -> Self {
        let options = with(Self::default(), given.provider.as_deref(), Self::provider);
        let options = with(options, given.devices, Self::devices);
        let options = with(options, given.spin_microseconds.map(|spin| milliseconds(spin / 1e3)), Self::spin);
        let options = with(options, given.shared_send_buffers.map(Into::into), Self::shared_send_buffers);
        let options = with(options, given.shared_receive_buffers.map(Into::into), Self::shared_receive_buffers);
        with(options, given.registration_cache_bytes.map(|bytes| bytes as usize), Self::registration_cache_bytes)
    }
}

#[napi(catch_unwind)]
pub fn check_manager_settings(env: Env, settings: ManagerSettings) -> Result<()> {
    ManagerOptions::from(settings).checked().map(drop).or_throw(&env)
}

#[napi(object)]
pub struct TlsSettings {
    pub uses_certificates: bool,
    pub cert: Option<Buffer>,
    pub key: Option<Buffer>,
    pub ca: Option<Buffer>,
    pub servername: Option<String>,
}

impl From<TlsSettings> for TlsOptions {
    fn from(given: TlsSettings) -> Self {
        let options = if given.uses_certificates { Self::certificates() } else { Self::from_secret() };
        let options = with(options, given.cert.zip(given.key), |options, (cert, key)| options.identity(cert, key));
        let options = with(options, given.ca, Self::ca);
        with(options, given.servername, Self::server_name)
    }
}

/// Throws if a dialler with the settings `in_use` cannot renew these parts.
#[napi(catch_unwind)]
pub fn check_renewal(env: Env, in_use: ConnectionSettings, parts: TlsSettings) -> Result<()> {
    ConnectionOptions::from(in_use).renewed(parts.into()).map(drop).or_throw(&env)
}

#[napi(object)]
pub struct ConnectionSettings {
    pub is_raw: bool,
    /// Its code in the hello. None is a plain connection.
    pub pattern: Option<u8>,
    /// `true` is the shared pool, and `false` is none.
    pub send_buffers: Option<Either<bool, PoolSize>>,
    pub receive_buffers: Option<Either<bool, PoolSize>>,
    pub receive_window_bytes: Option<f64>,
    pub max_message_size: Option<f64>,
    pub peer_timeout_ms: Option<f64>,
    pub resume_timeout_ms: Option<f64>,
    pub secret: Option<Buffer>,
    pub tls: Option<TlsSettings>,
    pub metadata: Option<Buffer>,
    pub keep_regions_open: Option<bool>,
}

fn buffers(given: Either<bool, PoolSize>) -> Buffers {
    match given {
        Either::A(true) => Buffers::Shared,
        Either::A(false) => Buffers::None,
        Either::B(size) => Buffers::Own(size.into()),
    }
}

impl From<ConnectionSettings> for ConnectionOptions {
    fn from(given: ConnectionSettings) -> Self {
        let options = Self::default().protocol(if given.is_raw { Protocol::Raw } else { Protocol::Messages });
        let options = with(options, given.pattern.map(Pattern::from_code), Self::pattern);
        let options = with(options, given.send_buffers.map(buffers), Self::send_buffers);
        let options = with(options, given.receive_buffers.map(buffers), Self::receive_buffers);
        let options = with(options, given.receive_window_bytes.map(|bytes| bytes as usize), Self::receive_window_bytes);
        let options = with(options, given.max_message_size.map(|bytes| bytes as usize), Self::max_message_size);
        let options = with(options, given.peer_timeout_ms.map(milliseconds), Self::peer_timeout);
        let options = with(options, given.resume_timeout_ms.map(milliseconds), Self::resume_timeout);
        let options = with(options, given.secret.as_deref(), Self::secret);
        let options = with(options, given.tls.map(Into::into), Self::tls);
        let options = with(options, given.keep_regions_open, Self::keep_regions_open);
        with(options, given.metadata.as_deref(), Self::metadata)
    }
}

#[napi(object)]
pub struct DialSettings {
    pub timeout_ms: Option<f64>,
    pub retry: Option<bool>,
    pub local_host: Option<String>,
    /// The one IP address of the first rail's name that is to be dialled.
    pub pinned_host: Option<String>,
}

impl DialSettings {
    pub fn into_options(self, connection: ConnectionOptions) -> ConnectOptions {
        let options = with(connection.into(), self.pinned_host.as_deref(), ConnectOptions::pinned_to);
        let options = with(options, self.timeout_ms.map(milliseconds), ConnectOptions::timeout);
        let options = with(options, self.retry, ConnectOptions::retry);
        with(options, self.local_host.as_deref(), ConnectOptions::local_host)
    }
}
