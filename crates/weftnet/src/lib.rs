//! RDMA-class messaging over libfabric: verbs on InfiniBand and RoCE, tcp anywhere, and shared memory on one host.
//!
//! Messages arrive whole, once and in order. Small ones are packed, a slow reader slows its sender, and a dead peer is
//! noticed. Once [`Connection::close`] has succeeded, the peer's library has every message that was sent. The same
//! protocol is spoken by the `weftnet` package for Node.js.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> weftnet::Result<()> {
//! let listener = weftnet::listen("127.0.0.1:0").await?;
//! let client = weftnet::connect(listener.address()).await?;
//! let server = listener.accept().await?;
//!
//! client.send(b"hello").await?;
//! client.close().await?;
//! assert_eq!(server.recv().await?.unwrap().data, "hello");
//! assert!(server.recv().await?.is_none());
//! # Ok(())
//! # }
//! ```
//!
//! Start with [`listen`] and [`connect`], or with a [`Manager`] for options. Every type may be used from many threads.
//! For request and reply see [`RpcServer`], and for publish and subscribe [`Publisher`]; these two need a tokio runtime.
//! To send from your own memory, see [`Region`]. For libfabric messages with no protocol on top, see [`endpoint`]. The
//! `blocking` feature adds calls that need no executor.
//!
//! Each future says what dropping it does. That is for one that has been polled: until then it has done nothing.
//!
//! Any executor will do: a background thread sleeps on the network, and wakes the task. On tokio, sparse messages come sooner
//! with [`ManagerOptions::runtime_has_io`]. The crate leaves the program's signal handlers, panic hook and environment as it
//! finds them, though a vendor's provider may set variables of its own.
//!
//! libfabric 1.17 or newer is loaded at run time: the file that `WEFTNET_LIBFABRIC` names, or else the system's. A
//! thread of its own loads it, so a first use from the initialiser of a shared library deadlocks.
//!
//! The crate logs through `tracing`. In a program with no subscriber, `WEFTNET_LOG=debug` prints that log.
#![deny(unsafe_code)]
#![cfg_attr(
    not(feature = "unstable-internals"),
    deny(missing_docs, missing_debug_implementations, clippy::return_self_not_must_use),
    allow(dead_code, unused_imports)
)]

mod address;
mod api;
#[cfg(feature = "blocking")]
pub mod blocking;
mod calls;
mod channels;
mod connection;
mod control;
pub mod endpoint;
mod engine;
mod error;
mod fabric;
mod link;
mod log;
mod memory;
mod options;
mod patterns;
mod platform;
mod progress;
mod protocol;
mod remote_error;
mod rma;
#[cfg(test)]
mod seeded;
mod table;
mod thread_number;
mod tls;
mod topics;
pub mod value;
mod worklist;

pub use address::{Address, ToAddresses};
pub use api::{
    Batch, ByteStream, Caller, Capabilities, Connection, Exposure, ListenOptions, Listener, Manager, Mesh, Message,
    MessageSink, Messages, Permit, ReceiveHalf, SendBuffer, SendHalf, TransferOptions, connect, listen,
};
pub use calls::CallCounts;
pub use connection::{ConnectionStats, RailChange, RailStats, Token, TransferRange, WaitingFor};
pub use control::{ConnectOptions, ManagerStats};
pub use error::{Error, ErrorKind, Result};
pub use fabric::{FabricInfo, LibrarySource, ProviderInfo, fabric_info};
pub use link::{ConnectionlessProvider, connectionless_providers};
pub use memory::{Buffers, PoolSize, Region, RegionSlice, RegistrationCacheStats};
pub use options::{ConnectionOptions, ManagerOptions, Protocol};
pub use patterns::{
    Answer, Call, CallContext, ClientStats, CloseReport, IncomingCall, ItemSender, Items, Method, MethodName, Next,
    PeerEvent, PublishOptions, Publisher, Reply, Request, RequestSender, RpcClient, RpcServer, ServeOptions,
    ServerStats, ServerStatus, Service, SubscribeOptions, Subscriber, Subscription,
};
pub use remote_error::{MethodError, RemoteError};
pub use rma::Access;
pub use tls::TlsOptions;
pub use topics::{Delivery, Gap, Publication, SubscriberStats, SubscriptionEvent, Topic, TopicFilter, WhenSlow};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct RustGuide;

/// What the Node bindings and the fuzz targets need. It may change in any release.
#[cfg(feature = "unstable-internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::connection::{
        Connection, Local, NoticeBoard, Notices, Outgoing, Overflow, PageCursor, Ranges, RemoteMemory,
        SharedConnection, Staged, StallSubject, StallWatch, Status, StreamMessage, Streams,
    };
    pub use crate::control::{
        CallerLimits, Control, DIAL_TIMEOUT, ListenerEvent, SharedControl, connect, listen, look_up, reach_member,
        renew_certificates,
    };
    pub use crate::engine::{BackgroundThread, Engine, Tasks};
    pub use crate::fabric::{set_carried_library, why_absent};
    pub use crate::link::ring::check as check_shared_memory;
    pub use crate::link::ring::fuzzing::ring as fuzz_ring;
    pub use crate::link::{PollScope, load};
    pub use crate::memory::{
        Exposable, JsMemory, Memory, Part, SharedBlock, Span, SpanMut, Staging, Target, VolatileSlice, VolatileSliceMut,
    };
    pub use crate::patterns::fuzzing::patterns as fuzz_patterns;
    pub use crate::progress::{PagePolicy, PollOutcome, Poller};
    pub use crate::protocol::{Delivery, LARGE_MESSAGE, MemberId, Pattern, fuzzing};
    pub use crate::table::{Id, IdMap};
    pub use crate::value::fuzzing::values as fuzz_values;
}
