//! `fabricInfo`, and what else `weftnet info` shows.

use napi::{Env, Result};
use napi_derive::napi;
use rustix::process::{Resource, getrlimit};

use crate::values::OrThrow;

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

#[napi(object)]
pub struct ConnectionlessProvider {
    pub provider: String,
    pub is_automatic: bool,
    pub devices: Vec<String>,
    pub why_unusable: Option<String>,
}

#[napi(catch_unwind)]
pub fn connectionless_providers(env: Env) -> Result<Vec<ConnectionlessProvider>> {
    let convert = |weftnet::ConnectionlessProvider { provider, is_automatic, devices, why_unusable, .. }| {
        ConnectionlessProvider { provider, is_automatic, devices, why_unusable }
    };
    Ok(weftnet::connectionless_providers().or_throw(&env)?.into_iter().map(convert).collect())
}

/// Why the provider could not be used even with a device, or `null` if libfabric has it and may use it.
#[napi(catch_unwind)]
pub fn why_absent(env: Env, provider: String) -> Result<Option<String>> {
    weftnet::internals::why_absent(&provider).or_throw(&env)
}

/// In bytes, or nothing if there is none.
#[napi(catch_unwind)]
pub fn locked_memory_limit() -> Option<f64> {
    getrlimit(Resource::Memlock).current.map(|bytes| bytes as f64)
}

/// `null` if this process may use it.
#[napi(catch_unwind)]
pub fn why_no_shared_memory() -> Option<String> {
    weftnet::internals::check_shared_memory().err().map(|error| error.to_string())
}
