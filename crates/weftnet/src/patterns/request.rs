//! What a method can take.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::items::{CallEnd, Items};
use crate::value::decode_with_footprint;
use crate::{Error, ErrorKind, Result};

/// A request that has not been given its type yet.
pub struct Incoming {
    pub(super) call: Arc<dyn CallEnd>,
    /// `None` if it is streamed.
    pub(super) value: Option<Bytes>,
}

impl fmt::Debug for Incoming {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Incoming")
    }
}

/// What a method can take: any `Deserialize` type, or [`Items`] of one if its callers stream.
pub trait Request: Sized {
    #[doc(hidden)]
    fn of(incoming: Incoming) -> Result<Self>;
}

impl<T: DeserializeOwned> Request for T {
    fn of(incoming: Incoming) -> Result<Self> {
        let frame = incoming.value.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the method takes no stream"))?;
        let (request, footprint) = decode_with_footprint(&frame)?;
        incoming.call.hold_request(footprint);
        Ok(request)
    }
}

impl<T: DeserializeOwned> Request for Items<T> {
    fn of(incoming: Incoming) -> Result<Self> {
        match incoming.value {
            None => Ok(Self::new(incoming.call)),
            Some(_) => Err(Error::new(ErrorKind::InvalidInput, "the method takes a stream")),
        }
    }
}
