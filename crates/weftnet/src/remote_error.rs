use std::any::Any;
use std::fmt;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::printable;
use crate::{Error, ErrorKind, Result, value};

const MOST_DETAIL_BYTES: usize = 1 << 20;

/// What a method fails with, and what its caller is told. `?` makes one of any error. When `?` passes on the failure of another
/// call's method, the caller gets the original, however many hops away.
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

impl<E: std::error::Error + 'static> From<E> for RemoteError {
    fn from(error: E) -> Self {
        match (&error as &dyn Any).downcast_ref::<Error>() {
            Some(own) => {
                own.remote().cloned().unwrap_or_else(|| Self::new(own.to_string()).with_code(own.kind().code()))
            }
            None => Self::new(error.to_string()),
        }
    }
}
