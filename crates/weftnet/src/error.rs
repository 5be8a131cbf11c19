use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use crate::{Address, RemoteError};

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address, option or argument has the wrong form.
    InvalidInput,
    /// A number is outside its limits.
    OutOfRange,
    /// Nothing listens at the address.
    Refused,
    /// The host or its network cannot be reached.
    Unreachable,
    /// The connection broke, or the peer dropped it without a goodbye.
    Reset,
    /// A deadline passed, or the peer fell silent.
    TimedOut,
    /// Something else listens at the address.
    AddressInUse,
    /// The address is not one of this host's.
    AddressNotAvailable,
    /// The system does not permit it.
    PermissionDenied,
    /// The host name has no address.
    NotFound,
    /// A message is larger than its receiver accepts.
    MessageSize,
    /// Memory could not be allocated or registered.
    OutOfMemory,
    /// The endpoint has no buffer or queue entry free just now.
    NoResources,
    /// The process has no descriptors left.
    TooManyFiles,
    /// The connection, listener or manager is closed.
    Closed,
    /// The two ends do not hold the same secret.
    Auth,
    /// The listener turned the caller down.
    Rejected,
    /// The peer broke the protocol, or speaks another.
    Protocol,
    /// The connection was opened without what this needs.
    Capability,
    /// The peer has not exposed this memory for this access.
    RemoteAccess,
    /// libfabric has no such provider for the address.
    NoProvider,
    /// libfabric could not be loaded.
    NoLibfabric,
    /// libfabric failed in another way.
    Fabric,
    /// The method of a call failed, or its request or reply did not suit. [`Error::remote`] says how.
    Remote,
    /// The server has no such method, or it streams where no stream was expected, or the reverse.
    NoMethod,
    /// A call was never sent, as no server was connected in time or for long enough.
    Unavailable,
    /// A tagged receive cannot be served, as unread messages with other tags fill the window.
    WouldDeadlock,
    /// A call has not run, as the server holds too many calls to its method, such as those that were given up and still run.
    Overloaded,
}

impl ErrorKind {
    /// The name that the Node.js package gives it, such as `ECONNRESET`.
    pub fn code(self) -> &'static str {
        match self {
            Self::InvalidInput => "ERR_INVALID_ARG_VALUE",
            Self::OutOfRange => "ERR_OUT_OF_RANGE",
            Self::Refused => "ECONNREFUSED",
            Self::Unreachable => "EHOSTUNREACH",
            Self::Reset => "ECONNRESET",
            Self::TimedOut => "ETIMEDOUT",
            Self::AddressInUse => "EADDRINUSE",
            Self::AddressNotAvailable => "EADDRNOTAVAIL",
            Self::PermissionDenied => "EACCES",
            Self::NotFound => "ENOTFOUND",
            Self::MessageSize => "EMSGSIZE",
            Self::OutOfMemory => "ENOMEM",
            Self::NoResources => "EAGAIN",
            Self::TooManyFiles => "EMFILE",
            Self::Closed => "ERR_CLOSED",
            Self::Auth => "ERR_AUTH",
            Self::Rejected => "ERR_REJECTED",
            Self::Protocol => "ERR_PROTOCOL",
            Self::Capability => "ERR_CAPABILITY",
            Self::RemoteAccess => "ERR_REMOTE_ACCESS",
            Self::Remote => "ERR_REMOTE",
            Self::NoMethod => "ERR_NO_METHOD",
            Self::Unavailable => "ERR_UNAVAILABLE",
            Self::Overloaded => "ERR_OVERLOADED",
            Self::WouldDeadlock => "ERR_WOULD_DEADLOCK",
            Self::NoProvider => "ERR_NO_PROVIDER",
            Self::NoLibfabric => "ERR_NO_LIBFABRIC",
            Self::Fabric => "ERR_FABRIC",
        }
    }

    pub(crate) fn of_errno(errno: i32) -> Self {
        match errno {
            libc::ECONNREFUSED => Self::Refused,
            libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ENETDOWN | libc::EHOSTDOWN => Self::Unreachable,
            libc::ECONNRESET | libc::ECONNABORTED | libc::ENOTCONN | libc::EPIPE | libc::ECANCELED => Self::Reset,
            libc::ETIMEDOUT => Self::TimedOut,
            libc::EADDRINUSE => Self::AddressInUse,
            libc::EADDRNOTAVAIL => Self::AddressNotAvailable,
            libc::EACCES | libc::EPERM => Self::PermissionDenied,
            libc::EMSGSIZE => Self::MessageSize,
            libc::ENOMEM => Self::OutOfMemory,
            libc::EMFILE | libc::ENFILE => Self::TooManyFiles,
            _ => Self::Fabric,
        }
    }
}

/// A failure: its kind, its cause in words, and the address that it concerns.
#[derive(Clone)]
pub struct Error(Box<Details>);

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(address) = &self.0.address {
            write!(out, "{}: ", address.authority())?;
        }
        out.write_str(&self.0.cause)
    }
}

/// This is what a `main` that returns one prints.
impl fmt::Debug for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Error").field("kind", &self.kind()).field("message", &self.to_string()).finish()
    }
}

impl std::error::Error for Error {
    /// The [`io::Error`] of the system or of libfabric, if one of them has failed.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.source.as_ref()?.0)
    }
}

/// It keeps the error, for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::OutOfRange | ErrorKind::MessageSize => io::ErrorKind::InvalidInput,
            ErrorKind::Refused | ErrorKind::Rejected => io::ErrorKind::ConnectionRefused,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Reset => io::ErrorKind::ConnectionReset,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::AddressNotAvailable => io::ErrorKind::AddrNotAvailable,
            ErrorKind::PermissionDenied | ErrorKind::Auth | ErrorKind::RemoteAccess => io::ErrorKind::PermissionDenied,
            ErrorKind::NotFound | ErrorKind::NoMethod => io::ErrorKind::NotFound,
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            ErrorKind::NoResources => io::ErrorKind::WouldBlock,
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            ErrorKind::Unavailable => io::ErrorKind::NotConnected,
            ErrorKind::Overloaded => io::ErrorKind::ResourceBusy,
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::WouldDeadlock => io::ErrorKind::Deadlock,
            ErrorKind::Capability | ErrorKind::NoProvider | ErrorKind::NoLibfabric => io::ErrorKind::Unsupported,
            ErrorKind::TooManyFiles | ErrorKind::Fabric | ErrorKind::Remote => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    cause: String,
    address: Option<Address>,
    is_refusal: bool,
    remote: Option<RemoteError>,
    /// Nothing can change it, so an `Error` stays safe to unwind past.
    source: Option<Arc<AssertUnwindSafe<io::Error>>>,
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            cause: cause.into(),
            address: None,
            is_refusal: false,
            remote: None,
            source: None,
        }))
    }

    /// One end has turned the other down, so dialling again or by another way would change nothing.
    pub(crate) fn refusal(kind: ErrorKind, cause: impl Into<String>) -> Self {
        let mut error = Self::new(kind, cause);
        error.0.is_refusal = true;
        error
    }

    /// `what` says what became of the method, as in "threw".
    pub(crate) fn of_method(method: &str, what: &str, thrown: RemoteError) -> Self {
        Self::of_remote(format!("the method {method:?} {what} {thrown}"), thrown)
    }

    pub(crate) fn of_remote(cause: String, thrown: RemoteError) -> Self {
        let mut error = Self::new(ErrorKind::Remote, cause);
        error.0.remote = Some(thrown);
        error
    }

    pub(crate) fn with_source(mut self, source: io::Error) -> Self {
        self.0.source = Some(Arc::new(AssertUnwindSafe(source)));
        self
    }

    /// Says it in other words, with the same source.
    pub(crate) fn reworded(&self, kind: ErrorKind, cause: impl Into<String>) -> Self {
        let mut error = Self::new(kind, cause);
        error.0.source = self.0.source.clone();
        error
    }

    pub(crate) fn is_refusal(&self) -> bool {
        self.0.is_refusal
    }

    pub(crate) fn system(doing: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let kind = ErrorKind::of_errno(error.raw_os_error().unwrap_or(0));
        let fix = match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => "; raise `ulimit -n`",
            Some(libc::EFBIG) => "; raise `ulimit -f`",
            _ => "",
        };
        Self::new(kind, format!("cannot {doing}: {error}{fix}")).with_source(error)
    }

    pub(crate) fn no_thread(error: io::Error) -> Self {
        let cause = format!("cannot start a thread: {error}; raise `ulimit -u`, or the container's limit on processes");
        Self::new(ErrorKind::OutOfMemory, cause).with_source(error)
    }

    /// Names the address, unless a more exact one is named already.
    pub(crate) fn at(mut self, address: &Address) -> Self {
        self.0.address.get_or_insert_with(|| address.clone());
        self
    }

    /// Names the address as the user gave it, with the provider that was tried.
    pub(crate) fn instead_at(mut self, address: &Address) -> Self {
        let provider = self.0.address.as_ref().and_then(Address::provider);
        self.0.address = Some(provider.into_iter().fold(address.clone(), Address::with_provider));
        self
    }

    pub(crate) fn cause(&self) -> &str {
        &self.0.cause
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer's address, or the one that was to be listened on.
    pub fn address(&self) -> Option<&Address> {
        self.0.address.as_ref()
    }

    /// What the method failed with, if the kind is [`ErrorKind::Remote`].
    pub fn remote(&self) -> Option<&RemoteError> {
        self.0.remote.as_ref()
    }
}

/// A peer's text, with its control characters shown and not obeyed.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() }).collect()
}

pub(crate) fn closed(why: &str) -> Error {
    Error::new(ErrorKind::Closed, why)
}

pub(crate) fn incapable(why: &str) -> Error {
    Error::new(ErrorKind::Capability, why)
}

/// Refuses an option that is outside its limits, by name.
#[inline]
pub(crate) fn check_range(name: &str, value: usize, least: usize, most: usize) -> Result<()> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::OutOfRange, format!("{name} must be from {least} to {most}, not {value}")))
}
