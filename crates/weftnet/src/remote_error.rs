use std::any::Any;
use std::fmt;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::printable;
use crate::{Error, ErrorKind, Result, value};

const MOST_DETAIL_BYTES: usize = 1 << 20;

/// What a method fails with, and what its caller is told. `?` makes one of any error, an `anyhow::Error` or a `Box<dyn Error>`.
/// When `?` passes on the failure of another call's method, the caller gets the original, however many hops away.
///
/// ```
/// let error = weftnet::RemoteError::new("over quota").with_code("E_QUOTA").with_details(&("retry in seconds", 30));
/// assert_eq!(error.details::<(String, u32)>()?, Some(("retry in seconds".into(), 30)));
/// # Ok::<(), weftnet::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RemoteError {
    /// The kind of error, as JavaScript names them: by default `Error`.
    pub name: String,
    /// Its cause in words.
    pub message: String,
    /// For the caller to match on. A number from JavaScript is given in decimal.
    pub code: Option<String>,
    pub(crate) payload: Box<Payload>,
}

/// What an error carries beside its texts. A gateway passes all of it on without reading it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Payload {
    /// The code, if JavaScript gave it as a number.
    pub numeric_code: Option<f64>,
    /// Encoded.
    pub details: Option<Bytes>,
    /// Why the details were left out.
    pub unsent: Option<String>,
}

impl RemoteError {
    /// An error with no code and no details.
    pub fn new(message: impl Into<String>) -> Self {
        Self { name: "Error".into(), message: message.into(), code: None, payload: Box::default() }
    }

    /// Gives the error a code.
    #[must_use]
    pub fn with_code(mut self, code: impl Into<String>) -> Self {
        (self.code, self.payload.numeric_code) = (Some(code.into()), None);
        self
    }

    /// Gives the error a [value](crate::value) for its caller to read. Details that cannot be encoded, or have more than 1 MiB,
    /// are left out, and the caller's error says why.
    #[must_use]
    pub fn with_details(mut self, details: &(impl Serialize + ?Sized)) -> Self {
        (self.payload.details, self.payload.unsent) = match value::encode(details) {
            Ok(bytes) if bytes.len() <= MOST_DETAIL_BYTES => (Some(bytes), None),
            Ok(bytes) => (None, Some(format!("they have {} bytes, and may have {MOST_DETAIL_BYTES}", bytes.len()))),
            Err(error) => (None, Some(error.to_string())),
        };
        self
    }

    /// The error's details, or `None` if it was given none. Fails if they are no `T`, or were left out.
    pub fn details<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        match &self.payload.unsent {
            Some(why) => Err(Error::new(ErrorKind::Remote, format!("the details are left out: {}", printable(why)))),
            None => self.payload.details.clone().map(value::decode).transpose(),
        }
    }
}

/// Equal details can be encoded in several ways, so details are not compared.
impl PartialEq for RemoteError {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.message, &self.code) == (&other.name, &other.message, &other.code)
    }
}

impl Eq for RemoteError {}

impl fmt::Display for RemoteError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", printable(&self.name), printable(&self.message))?;
        self.payload.unsent.iter().try_for_each(|why| write!(out, " (its details are left out: {})", printable(why)))
    }
}

/// If `error` is this crate's own, however it is boxed: what a caller is to be told of it.
fn of_own_error(error: &dyn Any) -> Option<RemoteError> {
    type Plain = dyn std::error::Error;
    type Shared = dyn std::error::Error + Send + Sync;
    if let Some(wrapper) = error.downcast_ref::<anyhow::Error>()
        && let Some(given) = wrapper.downcast_ref::<RemoteError>()
    {
        // anyhow finds it beneath a context too, and then prints that context in its place.
        return (wrapper.to_string() == given.to_string()).then(|| given.clone());
    }
    let own: &Error = (error.downcast_ref())
        .or_else(|| error.downcast_ref::<Box<Plain>>()?.downcast_ref())
        .or_else(|| error.downcast_ref::<Box<Shared>>()?.downcast_ref())
        // An error that has been given a context is passed on as that context, and its cause stays here.
        .or_else(|| error.downcast_ref::<anyhow::Error>()?.chain().next()?.downcast_ref())?;
    Some(own.remote().cloned().unwrap_or_else(|| RemoteError::new(own.to_string()).with_code(own.kind().code())))
}

impl<E: Into<Box<dyn std::error::Error>> + 'static> From<E> for RemoteError {
    fn from(error: E) -> Self {
        of_own_error(&error).unwrap_or_else(|| Self::new(error.into().to_string()))
    }
}

/// For a tower layer that refuses a call. The box holds an [`Error`], whose [`remote`](Error::remote) is this.
impl From<RemoteError> for Box<dyn std::error::Error + Send + Sync> {
    fn from(thrown: RemoteError) -> Self {
        Box::new(Error::of_remote(thrown.to_string(), thrown))
    }
}

/// What a declared [`Method`](crate::Method) fails with. `?` and `into` make one of anything that can be printed: a [`RemoteError`],
/// any error type, an `anyhow::Error`, either kind of `Box<dyn Error>`, or text. The caller gets a `RemoteError`.
///
/// `RemoteError` cannot take `Box<dyn Error + Send + Sync>` as well as `Box<dyn Error>`, as Rust forbids those two conversions side by side.
#[derive(Debug)]
pub struct MethodError(pub(crate) RemoteError);

impl<E: fmt::Display + 'static> From<E> for MethodError {
    fn from(error: E) -> Self {
        let given = (&error as &dyn Any).downcast_ref::<RemoteError>().cloned();
        Self(given.or_else(|| of_own_error(&error)).unwrap_or_else(|| RemoteError::new(error.to_string())))
    }
}
