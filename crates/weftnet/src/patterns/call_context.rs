use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::SetOnce;

use crate::calls::{Headers, expired};
use crate::{Address, Caller, Error};

/// What a method is told of its call. `S` is the [state](crate::Service::with_state) of its service.
#[derive(Clone, Debug)]
pub struct CallContext<S = ()> {
    pub(super) state: S,
    pub(super) method: Arc<str>,
    pub(super) extensions: Vec<Arc<dyn Any + Send + Sync>>,
    pub(super) caller: Arc<Caller>,
    pub(super) headers: Headers,
    pub(super) deadline: Option<Instant>,
    pub(super) abort: Arc<SetOnce<Error>>,
}

impl<S> CallContext<S> {
    pub(super) fn with_state<T>(self, state: T) -> CallContext<T> {
        let Self { method, extensions, caller, headers, deadline, abort, .. } = self;
        CallContext { state, method, extensions, caller, headers, deadline, abort }
    }

    /// What all of the service's calls share.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The method's name.
    pub fn method(&self) -> &str {
        &self.method
    }

    /// The last value of this type that a layer has [inserted](crate::IncomingCall::insert_extension).
    pub fn extension<T: 'static>(&self) -> Option<&T> {
        self.extensions.iter().rev().find_map(|value| value.downcast_ref())
    }

    /// The caller's headers.
    pub fn headers(&self) -> &BTreeMap<String, String> {
        &self.headers
    }

    /// The client's address.
    pub fn remote_address(&self) -> &Address {
        &self.caller.remote_address
    }

    /// The client's [`metadata`](crate::ConnectionOptions::metadata).
    pub fn peer_metadata(&self) -> &[u8] {
        &self.caller.metadata
    }

    /// The certificate that the client has proved, as DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        self.caller.certificate.as_deref()
    }

    /// When the caller stops waiting, counted from when the call reached this host's library.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Waits until the caller cancels, its deadline passes, its connection is lost or the method has returned, and
    /// says which. The method's future is then polled once more, and dropped. So hand the context to a task of its own for
    /// cleaning up that has to wait. Dropping this future changes nothing.
    pub async fn aborted(&self) -> Error {
        aborted(&self.abort, self.deadline).await
    }
}

pub(super) async fn aborted(abort: &SetOnce<Error>, deadline: Option<Instant>) -> Error {
    if let Some(deadline) = deadline {
        let outcome = tokio::time::timeout_at(deadline.into(), abort.wait()).await;
        if outcome.is_err() {
            abort.set(expired()).ok();
        }
    }
    abort.wait().await.clone()
}
