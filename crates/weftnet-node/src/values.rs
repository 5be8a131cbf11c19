//! Plain data that crosses to and from JavaScript, and errors.

use std::time::Duration;

use napi::bindgen_prelude::{Buffer, Either, FunctionRef, Unknown};
use napi::{Env, Result};
use napi_derive::napi;
use weftnet::internals::Id;
use weftnet::{Buffers, ConnectOptions, ConnectionOptions, ManagerOptions, Protocol};

/// Ids have 48 bits, so they cross as numbers.
pub fn id(number: f64) -> Id {
    Id(number as u64)
}

#[napi(object)]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub provider: String,
}

impl From<&weftnet::Address> for Address {
    fn from(address: &weftnet::Address) -> Self {
        Self {
            host: address.host().into(),
            port: address.port(),
            provider: address.provider().unwrap_or("auto").into(),
        }
    }
}

#[napi(object)]
pub struct AddressParts {
    pub host: String,
    pub port: u16,
    pub provider: Option<String>,
}

pub type AddressLike = Either<String, AddressParts>;

fn parse(address: AddressLike) -> weftnet::Result<weftnet::Address> {
    match address {
        Either::A(text) => text.parse(),
        Either::B(parts) => weftnet::Address::new(&parts.host, parts.port, parts.provider.as_deref()),
    }
}

pub fn addresses(all: Vec<AddressLike>) -> weftnet::Result<Vec<weftnet::Address>> {
    all.into_iter().map(parse).collect()
}

#[napi(catch_unwind)]
pub fn parse_address(env: Env, #[napi(ts_arg_type = "string | AddressParts")] address: AddressLike) -> Result<Address> {
    parse(address).map(|address| (&address).into()).or_throw(&env)
}

#[napi(object)]
pub struct Failure {
    pub code: String,
    pub message: String,
    pub address: Option<Address>,
}

impl From<weftnet::Error> for Failure {
    fn from(error: weftnet::Error) -> Self {
        Self {
            code: error.kind().code().into(),
            message: error.to_string(),
            address: error.address().map(Address::from),
        }
    }
}

type MakeError = FunctionRef<Failure, Unknown<'static>>;

/// Sets the function that turns a failure into the error to throw. It is kept with the environment, not in a static.
/// `carried` is the platform package's libfabric.
#[napi(catch_unwind)]
pub fn install(
    env: Env,
    #[napi(ts_arg_type = "(failure: Failure) => Error")] make_error: MakeError,
    carried: Option<String>,
) -> Result<()> {
    if let Some(path) = carried {
        weftnet::internals::carry(path.into());
    }
    env.set_instance_data(make_error, (), |_| ())
}

pub trait OrThrow<T> {
    /// This runs JavaScript, so no lock may be held and no view used afterwards.
    fn or_throw(self, env: &Env) -> Result<T>;
}

impl<T> OrThrow<T> for weftnet::Result<T> {
    fn or_throw(self, env: &Env) -> Result<T> {
        self.or_else(|error| {
            let make_error =
                env.get_instance_data::<MakeError>()?.ok_or_else(|| napi::Error::from_reason(error.to_string()))?;
            env.throw(make_error.borrow_back(env)?.call(error.into())?)?;
            Err(napi::Error::from_status(napi::Status::PendingException))
        })
    }
}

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
    pub spin_microseconds: Option<f64>,
    pub shared_send_buffers: Option<PoolSize>,
    pub shared_receive_buffers: Option<PoolSize>,
    pub registration_cache_bytes: Option<f64>,
}

impl From<ManagerSettings> for ManagerOptions {
    fn from(given: ManagerSettings) -> Self {
        let options = with(Self::default(), given.provider.as_deref(), Self::provider);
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
pub struct ConnectionSettings {
    pub is_raw: bool,
    /// `true` is the shared pool, and `false` is none.
    pub send_buffers: Option<Either<bool, PoolSize>>,
    pub receive_buffers: Option<Either<bool, PoolSize>>,
    pub receive_window_bytes: Option<f64>,
    pub max_message_size: Option<f64>,
    pub peer_timeout_ms: Option<f64>,
    pub secret: Option<Buffer>,
    pub metadata: Option<Buffer>,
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
        let options = with(options, given.send_buffers.map(buffers), Self::send_buffers);
        let options = with(options, given.receive_buffers.map(buffers), Self::receive_buffers);
        let options = with(options, given.receive_window_bytes.map(|bytes| bytes as usize), Self::receive_window_bytes);
        let options = with(options, given.max_message_size.map(|bytes| bytes as usize), Self::max_message_size);
        let options = with(options, given.peer_timeout_ms.map(milliseconds), Self::peer_timeout);
        let options = with(options, given.secret.as_deref(), Self::secret);
        with(options, given.metadata.as_deref(), Self::metadata)
    }
}

#[napi(object)]
pub struct DialSettings {
    pub timeout_ms: Option<f64>,
    pub retry: Option<bool>,
    pub local_host: Option<String>,
}

impl DialSettings {
    pub fn and(self, connection: ConnectionSettings) -> ConnectOptions {
        let options = ConnectOptions::from(ConnectionOptions::from(connection));
        let options = with(options, self.timeout_ms.map(milliseconds), ConnectOptions::timeout);
        let options = with(options, self.retry, ConnectOptions::retry);
        with(options, self.local_host.as_deref(), ConnectOptions::local_host)
    }
}

#[napi(object)]
pub struct ProviderInfo {
    pub provider: String,
    pub domain: String,
    pub host: String,
    pub max_message_size: f64,
}

#[napi(object)]
pub struct FabricInfo {
    pub version: String,
    pub library: String,
    #[napi(ts_type = "'environment' | 'system' | 'carried'")]
    pub source: String,
    pub providers: Vec<ProviderInfo>,
}

#[napi(catch_unwind)]
pub fn fabric_info(env: Env) -> Result<FabricInfo> {
    const MAX_SAFE_INTEGER: usize = (1 << 53) - 1;
    let info = weftnet::fabric_info().or_throw(&env)?;
    let provider = |entry: weftnet::ProviderInfo| ProviderInfo {
        max_message_size: entry.max_message_size.min(MAX_SAFE_INTEGER) as f64,
        provider: entry.provider,
        domain: entry.domain,
        host: entry.host,
    };
    let providers = info.providers.into_iter().map(provider).collect();
    Ok(FabricInfo {
        version: info.version,
        library: info.library.to_string_lossy().into(),
        source: format!("{:?}", info.source).to_lowercase(),
        providers,
    })
}
