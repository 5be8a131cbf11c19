//! Tells a provider that libfabric lacks, or may not use, from a provider that only finds no device.

use std::ffi::CStr;
use std::{env, ptr};

use libfabric_sys as sys;

use super::{Info, cxi, efa, load};
use crate::Result;

/// libfabric may leave a provider that finds no device out of its list. Each of these calls a function that no other does.
const TELLING_IMPORTS: [(&str, &CStr); 3] =
    [("verbs", c"rdma_create_id"), (efa::NAME, c"efadv_query_device"), (cxi::NAME, c"cxil_open_device")];

/// Why the provider could not be used even with a device. `None` if libfabric has it and may use it.
pub fn why_absent(provider: &str) -> Result<Option<String>> {
    if !is_installed(provider)? {
        return Ok(Some("this libfabric does not have it. Set WEFTNET_LIBFABRIC to your site's libfabric.so.1".into()));
    }
    let filter = env::var("FI_PROVIDER").ok().filter(|filter| !allows(filter, provider));
    Ok(filter.map(|filter| format!("FI_PROVIDER={filter} leaves it out")))
}

fn is_installed(provider: &str) -> Result<bool> {
    let library = load()?;
    let listed = Info::hints()?.query(ptr::null(), ptr::null(), sys::FI_PROV_ATTR_ONLY)?;
    // A provider can also be built as a plug-in, which libfabric unloads again if it finds no device.
    let folders = env::var_os("FI_PROVIDER_PATH").unwrap_or_else(|| library.path.with_file_name("libfabric").into());
    Ok(listed.iter().any(|info| info.provider() == provider)
        || TELLING_IMPORTS.iter().any(|(name, function)| *name == provider && library.imports(function))
        || env::split_paths(&folders).any(|folder| folder.join(format!("lib{provider}-fi.so")).exists()))
}

/// The filter lists the providers to use or, after a `^`, the providers not to use. `tcp;ofi_rxm` in the first kind of list
/// lets tcp be used too.
fn allows(filter: &str, provider: &str) -> bool {
    let is_provider = |name: &str| name.eq_ignore_ascii_case(provider);
    match filter.strip_prefix('^') {
        Some(excluded) => !excluded.split(',').any(is_provider),
        None => filter.is_empty() || filter.split([',', ';']).any(is_provider),
    }
}
