//! Finds libfabric, once for the process.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::OnceLock;

use libfabric_sys::Library;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustix::event::{EventfdFlags, eventfd};

use super::{Info, provider_cache};
use crate::address::host_of;
use crate::{Error, ErrorKind, Result};

const OVERRIDE: &str = "WEFTNET_LIBFABRIC";
/// The dynamic linker and the providers each open a few files at once as they start.
const DESCRIPTORS_TO_START: usize = 8;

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
pub fn set_carried_library(path: PathBuf) {
    CARRIED.set(path).ok();
}

pub fn load() -> Result<&'static Library> {
    loaded().map(|(library, _)| library)
}

/// A failure is not kept, as its cause may pass.
fn loaded() -> Result<&'static (Library, LibrarySource)> {
    static LIBRARY: OnceLock<(Library, LibrarySource)> = OnceLock::new();
    static LOADING: Mutex<()> = Mutex::new(());
    if let Some(loaded) = LIBRARY.get() {
        return Ok(loaded);
    }
    let _alone = LOADING.lock();
    if let Some(loaded) = LIBRARY.get() {
        return Ok(loaded);
    }
    require_descriptors("load libfabric")?;
    let (library, source) = find()?;
    provider_cache::disable(&library);
    // SAFETY: the handler is a plain function, in a library that is never unloaded.
    unsafe { libc::atexit(stop_entering) };
    tracing::debug!(path = %library.path.display(), "loaded libfabric");
    Ok(LIBRARY.get_or_init(|| (library, source)))
}

/// A provider that starts without descriptors finds no devices, says nothing, and never looks again.
pub fn require_descriptors(doing: &str) -> Result<()> {
    let spare: Result<Vec<_>, _> = (0..DESCRIPTORS_TO_START).map(|_| eventfd(0, EventfdFlags::CLOEXEC)).collect();
    spare.map(drop).map_err(|error| Error::system(doing, error))
}

/// The error says why it cannot be loaded.
fn open(name: &OsStr) -> Result<Library, String> {
    // SAFETY: the name is libfabric's, or one that the user or the package gave for it.
    unsafe { Library::open(name) }.map_err(|error| format!("cannot load {}: {error}", name.display()))
}

/// The system's comes before the carried one, because a site's own build knows its hardware.
fn find() -> Result<(Library, LibrarySource)> {
    if let Some(path) = env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
        let fix = format!("{OVERRIDE} must be the path of a libfabric.so.1; unset it to use the system's");
        let library = open(&path).map_err(|why| Error::new(ErrorKind::NoLibfabric, format!("{why}; {fix}")))?;
        return Ok((library, LibrarySource::Environment));
    }
    let mut why = match open("libfabric.so.1".as_ref()) {
        Ok(library) => return Ok((library, LibrarySource::System)),
        Err(why) => why,
    };
    match CARRIED.get().map(|path| open(path.as_os_str())) {
        Some(Ok(library)) => return Ok((library, LibrarySource::Carried)),
        Some(Err(also)) => why = format!("{why}; {also}"),
        None => {}
    }
    let fix = format!(
        "install it with `apt-get install libfabric1` or `dnf install libfabric`, or set {OVERRIDE} to the path of a libfabric.so.1"
    );
    Err(Error::new(ErrorKind::NoLibfabric, format!("{why}; {fix}")))
}

/// For an error that a site's settings may have caused: a clause that names libfabric's variables, if any is set.
pub fn environment_hint() -> String {
    let mut settings: Vec<_> = env::vars_os()
        .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FI_"))
        .map(|(name, value)| format!("{}={value:?}", name.to_string_lossy().escape_debug()))
        .collect();
    settings.sort();
    if settings.is_empty() { String::new() } else { format!("; the environment has {}", settings.join(" ")) }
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
