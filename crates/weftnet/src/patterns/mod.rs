//! Calls and topics for Rust's tasks: the rules of `calls` and `topics`, run on connections.
#![forbid(unsafe_code)]

mod background;
mod burst_splitter;
mod carrier;
#[cfg(any(test, feature = "unstable-internals"))]
pub mod fuzzing;
mod items;
mod link;
mod listening;
mod pacer;
mod publisher;
mod redialling;
mod rpc_client;
mod rpc_server;
mod service;
mod subscriber;
#[cfg(test)]
mod traces;
mod waiting;

pub use items::{ItemSender, Items, RequestSender};
pub use publisher::{PublishOptions, Publisher};
pub use rpc_client::{Call, Reply, RpcClient};
pub use rpc_server::{CloseReport, RpcServer, ServeOptions};
pub use service::{CallContext, Request, Service};
pub use subscriber::{SubscribeOptions, Subscriber, Subscription};
