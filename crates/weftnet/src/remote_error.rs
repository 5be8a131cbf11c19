use std::any::Any;
use std::fmt;

use crate::Error;
use crate::error::printable;

/// What a method fails with, and what its caller is told. `?` makes one of any error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteError {
    /// The kind of error, as JavaScript names them: by default `Error`.
    pub name: String,
    /// Its cause in words.
    pub message: String,
    /// For the caller to match on. A number from JavaScript is given in decimal.
    pub code: Option<String>,
}

impl RemoteError {
    /// One with no code.
    pub fn new(message: impl Into<String>) -> Self {
        Self { name: "Error".into(), message: message.into(), code: None }
    }

    /// The same, with a code.
    #[must_use]
    pub fn with_code(self, code: impl Into<String>) -> Self {
        Self { code: Some(code.into()), ..self }
    }
}

impl fmt::Display for RemoteError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", printable(&self.name), printable(&self.message))
    }
}

impl<E: std::error::Error + 'static> From<E> for RemoteError {
    fn from(error: E) -> Self {
        let code = (&error as &dyn Any).downcast_ref::<Error>().map(|own| own.kind().code().into());
        Self { code, ..Self::new(error.to_string()) }
    }
}
