//! Finds libfabric, once for the process.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::OnceLock;

use libfabric_sys::Library;
use parking_lot::{RwLock, RwLockReadGuard};

use super::Info;
use crate::address::host_of;
use crate::{Error, ErrorKind, Result};

const OVERRIDE: &str = "WEFTNET_LIBFABRIC";
const CACHE_MONITOR: &str = "FI_MR_CACHE_MONITOR";

static CARRIED: OnceLock<PathBuf> = OnceLock::new();

/// Where libfabric was found, in the order that it is looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LibrarySource {
    /// At the path in `WEFTNET_LIBFABRIC`.
    Environment,
    /// By the dynamic linker.
    System,
    /// In the npm platform package.
    Carried,
}

/// The libfabric in use, and what it offers on this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FabricInfo {
    /// Its major and minor version, such as `1.17`.
    pub version: String,
    /// The file that was loaded.
    pub library: PathBuf,
    /// How it was found.
    pub source: LibrarySource,
    /// One entry for each provider at each local address.
    pub providers: Vec<ProviderInfo>,
}

/// A provider at one local address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// Its name, such as `tcp` or `verbs`.
    pub provider: String,
    /// The device or network interface.
    pub domain: String,
    /// The local IP address.
    pub host: String,
    /// The largest single libfabric message. weftnet's own messages may be larger.
    pub max_message_size: usize,
}

/// Loads libfabric if need be, and describes it.
pub fn fabric_info() -> Result<FabricInfo> {
    let (library, found_by) = loaded()?;
    let mut providers = Vec::new();
    for info in Info::all()? {
        let Some(source) = info.source() else { continue };
        let entry = ProviderInfo {
            provider: info.provider(),
            domain: info.domain_name(),
            host: host_of(source),
            max_message_size: info.limits().max_message,
        };
        if !providers.contains(&entry) {
            providers.push(entry);
        }
    }
    let version = format!("{}.{}", library.version >> 16, library.version & 0xffff);
    Ok(FabricInfo { version, library: library.path.clone(), source: *found_by, providers })
}

/// Names the libfabric that a package carries, for hosts that have none.
pub fn carry(path: PathBuf) {
    CARRIED.set(path).ok();
}

pub fn load() -> Result<&'static Library> {
    loaded().map(|(library, _)| library)
}

fn loaded() -> Result<&'static (Library, LibrarySource)> {
    static LIBRARY: OnceLock<Result<(Library, LibrarySource)>> = OnceLock::new();
    LIBRARY.get_or_init(find).as_ref().map_err(Error::clone)
}

fn open(name: &OsStr, fix: &str) -> Result<Library> {
    // SAFETY: the name is libfabric's, or one that the user or the package gave for it.
    let library = without_registration_cache(|| unsafe { Library::open(name) });
    library
        .map_err(|error| Error::new(ErrorKind::NoLibfabric, format!("cannot load {}: {error}; {fix}", name.display())))
}

/// The system's comes before the carried one, because a site's own build knows its hardware.
fn find() -> Result<(Library, LibrarySource)> {
    let install = format!(
        "install it with `apt-get install libfabric1` or `dnf install libfabric`, or set {OVERRIDE} to the path of a libfabric.so.1"
    );
    let found = if let Some(path) = env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
        (
            open(&path, &format!("{OVERRIDE} must be the path of a libfabric.so.1; unset it to use the system's"))?,
            LibrarySource::Environment,
        )
    } else {
        match (open("libfabric.so.1".as_ref(), &install), CARRIED.get()) {
            (Err(_), Some(path)) => (open(path.as_os_str(), &install)?, LibrarySource::Carried),
            (system, _) => (system?, LibrarySource::System),
        }
    };
    // SAFETY: the handler is a plain function, in a library that is never unloaded.
    unsafe { libc::atexit(stop_entering) };
    tracing::debug!(path = %found.0.path.display(), "loaded libfabric");
    Ok(found)
}

/// libfabric's own registration cache patches libc's memory functions, and we have our own. Only an environment
/// variable, read as the providers start, turns it off.
fn without_registration_cache<T>(start: impl FnOnce() -> T) -> T {
    if env::var_os(CACHE_MONITOR).is_some() {
        return start();
    }
    // SAFETY: this races only with C code that reads the environment at this moment, once in the process's life.
    unsafe { env::set_var(CACHE_MONITOR, "disabled") };
    let started = start();
    // SAFETY: as above. Child processes should not inherit our choice.
    unsafe { env::remove_var(CACHE_MONITOR) };
    started
}

static PROVIDERS: RwLock<()> = RwLock::new(());

/// Hold this around calls that read libfabric's global state. Its destructor frees that state at `exit`, while other
/// threads still run.
pub(super) fn delay_exit() -> RwLockReadGuard<'static, ()> {
    PROVIDERS.read()
}

extern "C" fn stop_entering() {
    std::mem::forget(PROVIDERS.write());
}
